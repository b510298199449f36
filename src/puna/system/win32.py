"""The Windows API functions that the standard library lacks. Import this module only on Windows."""

import ctypes
import functools
import os
import sys
from collections.abc import Buffer
from typing import Any

assert sys.platform == "win32"

import msvcrt  # noqa: E402
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID  # noqa: E402

_GENERIC_READ = 0x80000000
_GENERIC_WRITE = 0x40000000
_FILE_READ_ATTRIBUTES = 0x80
_FILE_WRITE_ATTRIBUTES = 0x100
_FILE_SHARE_ALL = 7  # read, write and delete
_CREATE_NEW = 1
_OPEN_EXISTING = 3
_OPEN_ALWAYS = 4
_FILE_FLAG_BACKUP_SEMANTICS = 0x02000000  # allows opening a directory
_INVALID_HANDLE = HANDLE(-1).value
_ERROR_HANDLE_EOF = 38
_LOCKFILE_FAIL_IMMEDIATELY = 1
_LOCKFILE_EXCLUSIVE_LOCK = 2
_LOCK_OFFSET = 1 << 62  # a lock is mandatory, so it must be beyond any data
_FSCTL_SET_SPARSE = 0x900C4
_FILE_END_OF_FILE_INFO = 6
_JOB_OBJECT_EXTENDED_LIMIT_INFORMATION = 9
_JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE = 0x2000
_PROCESS_SET_QUOTA_AND_TERMINATE = 0x101
_ENABLE_VIRTUAL_TERMINAL_PROCESSING = 4
_SIO_TCP_INITIAL_RTO = 0x98000011
_NO_SYN_RETRANSMISSIONS = b"\xff\xff\xfe\x00"  # TCP_INITIAL_RTO_PARAMETERS, with an unspecified round-trip time
_WINDOWS_11_BUILD = 22000


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", LPVOID * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on 64-bit Windows."""

    _fields_ = (("time_limits", ctypes.c_int64 * 2), ("flags", DWORD), ("other_limits", ctypes.c_uint64 * 15))


_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _declare_function(name: str, result_type: Any, *argument_types: Any) -> Any:
    function = _kernel32[name]
    function.restype = result_type
    function.argtypes = argument_types
    return function


_CreateFileW = _declare_function("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
_CloseHandle = _declare_function("CloseHandle", BOOL, HANDLE)
_ReadFile = _declare_function("ReadFile", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
_WriteFile = _declare_function("WriteFile", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
_LockFileEx = _declare_function("LockFileEx", BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, LPVOID)
_ReOpenFile = _declare_function("ReOpenFile", HANDLE, HANDLE, DWORD, DWORD, DWORD)
_SetFileTime = _declare_function("SetFileTime", BOOL, HANDLE, LPVOID, LPVOID, LPVOID)
_DeviceIoControl = _declare_function(
    "DeviceIoControl", BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID, DWORD, LPVOID, LPVOID
)
_SetFileInformationByHandle = _declare_function("SetFileInformationByHandle", BOOL, HANDLE, DWORD, LPVOID, DWORD)
_PeekNamedPipe = _declare_function("PeekNamedPipe", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID, LPVOID)
_CreateJobObjectW = _declare_function("CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
_SetInformationJobObject = _declare_function("SetInformationJobObject", BOOL, HANDLE, DWORD, LPVOID, DWORD)
_AssignProcessToJobObject = _declare_function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
_OpenProcess = _declare_function("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
_GetCurrentProcess = _declare_function("GetCurrentProcess", HANDLE)
_GetProcessAffinityMask = _declare_function("GetProcessAffinityMask", BOOL, HANDLE, LPVOID, LPVOID)
_GetConsoleMode = _declare_function("GetConsoleMode", BOOL, HANDLE, LPVOID)
_SetConsoleMode = _declare_function("SetConsoleMode", BOOL, HANDLE, DWORD)


def _build_os_error(path: str | None = None) -> OSError:
    error = ctypes.WinError(ctypes.get_last_error())
    error.filename = path
    return error


def _open_handle(path: str, access: int, disposition: int) -> int:
    if "\0" in path:
        raise ValueError("embedded null character")
    handle = _CreateFileW(path, access, _FILE_SHARE_ALL, None, disposition, _FILE_FLAG_BACKUP_SEMANTICS, None)
    if handle == _INVALID_HANDLE:
        raise _build_os_error(path)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def open_descriptor(path: str, flags: int) -> int:
    """Open `path` in binary mode, and allow other handles to rename or delete it. `flags` are those of `os.open`."""
    access_by_mode = {
        os.O_RDONLY: _GENERIC_READ,
        os.O_WRONLY: _GENERIC_WRITE,
        os.O_RDWR: _GENERIC_READ | _GENERIC_WRITE,
    }
    disposition = _OPEN_EXISTING
    if flags & os.O_CREAT:
        disposition = _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS
    return _open_handle(path, access_by_mode[flags & (os.O_WRONLY | os.O_RDWR)], disposition)


def stat_file(path: str) -> os.stat_result:
    """`os.stat` gives the creation time as `st_ctime`, whereas `os.fstat` gives the time of the last change."""
    descriptor = _open_handle(path, _FILE_READ_ATTRIBUTES, _OPEN_EXISTING)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def set_access_time(descriptor: int, time_ns: int) -> None:
    handle = _ReOpenFile(msvcrt.get_osfhandle(descriptor), _FILE_WRITE_ATTRIBUTES, _FILE_SHARE_ALL, 0)
    if handle == _INVALID_HANDLE:
        raise _build_os_error()
    file_time = ctypes.c_uint64(time_ns // 100 + 116_444_736_000_000_000)  # in units of 100 ns since 1601
    try:
        if not _SetFileTime(handle, None, ctypes.byref(file_time), None):
            raise _build_os_error()
    finally:
        _CloseHandle(handle)


def read_into(descriptor: int, buffer: memoryview, offset: int) -> int:
    memory = (ctypes.c_char * buffer.nbytes).from_buffer(buffer)
    byte_count = DWORD()
    position = ctypes.byref(_Overlapped(offset=offset))
    is_read = _ReadFile(msvcrt.get_osfhandle(descriptor), memory, len(memory), ctypes.byref(byte_count), position)
    if not is_read and ctypes.get_last_error() != _ERROR_HANDLE_EOF:
        raise _build_os_error()
    return byte_count.value


def write_at(descriptor: int, data: Buffer, offset: int) -> int:
    memory = bytes(data)
    byte_count = DWORD()
    position = ctypes.byref(_Overlapped(offset=offset))
    if not _WriteFile(msvcrt.get_osfhandle(descriptor), memory, len(memory), ctypes.byref(byte_count), position):
        raise _build_os_error()
    return byte_count.value


def lock_file(descriptor: int, is_shared: bool, blocking: bool) -> bool:
    flags = (0 if is_shared else _LOCKFILE_EXCLUSIVE_LOCK) | (0 if blocking else _LOCKFILE_FAIL_IMMEDIATELY)
    position = ctypes.byref(_Overlapped(offset=_LOCK_OFFSET))
    return bool(_LockFileEx(msvcrt.get_osfhandle(descriptor), flags, 0, 1, 0, position))


def extend_sparse_file(descriptor: int, size: int) -> None:
    """`os.ftruncate` would write `size` zeros. A file system without sparse files only reserves the space."""
    handle = msvcrt.get_osfhandle(descriptor)
    _DeviceIoControl(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(DWORD()), None)
    end = ctypes.c_int64(size)
    if not _SetFileInformationByHandle(handle, _FILE_END_OF_FILE_INFO, ctypes.byref(end), ctypes.sizeof(end)):
        raise _build_os_error()


def is_pipe_readable(descriptor: int) -> bool:
    """Return whether a read would not block, because the pipe has data or its writer has closed it."""
    byte_count = DWORD()
    is_open = _PeekNamedPipe(msvcrt.get_osfhandle(descriptor), None, 0, None, ctypes.byref(byte_count), None)
    return not is_open or byte_count.value > 0


@functools.cache
def _get_job() -> int:
    """Return a job object whose processes are killed when this process, which has its only handle, exits."""
    job = _CreateJobObjectW(None, None)
    limits = _JobLimits(flags=_JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE)
    _SetInformationJobObject(job, _JOB_OBJECT_EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits))
    return job


def add_to_job(pid: int) -> None:
    if process := _OpenProcess(_PROCESS_SET_QUOTA_AND_TERMINATE, False, pid):
        _AssignProcessToJobObject(_get_job(), process)
        _CloseHandle(process)


def count_usable_processors() -> int:
    """Return the number of logical processors on which this process's threads are scheduled.

    An affinity mask covers one processor group, of up to 64. From Windows 11, threads span all groups by default.
    """
    process_mask = ctypes.c_size_t()
    group_mask = ctypes.c_size_t()
    _GetProcessAffinityMask(_GetCurrentProcess(), ctypes.byref(process_mask), ctypes.byref(group_mask))
    spans_groups = process_mask.value == group_mask.value and sys.getwindowsversion().build >= _WINDOWS_11_BUILD
    return process_mask.value.bit_count() if process_mask.value and not spans_groups else os.cpu_count() or 1


def enable_escape_sequences(descriptor: int) -> None:
    """Make the console interpret ANSI escape sequences. Does nothing if `descriptor` is not a console."""
    handle = msvcrt.get_osfhandle(descriptor)
    mode = DWORD()
    if _GetConsoleMode(handle, ctypes.byref(mode)):
        _SetConsoleMode(handle, mode.value | _ENABLE_VIRTUAL_TERMINAL_PROCESSING)


def disable_syn_retransmissions(socket_handle: int) -> None:
    """Windows otherwise retries a refused connection for two seconds."""
    parameters = _NO_SYN_RETRANSMISSIONS
    arguments = HANDLE(socket_handle), DWORD(_SIO_TCP_INITIAL_RTO), parameters, len(parameters)
    ctypes.WinDLL("ws2_32").WSAIoctl(*arguments, None, 0, ctypes.byref(DWORD()), None, None)
