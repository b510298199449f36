"""Open files: positional I/O, durability, page cache control, locks and the file descriptor limit."""

import errno
import os
import stat
import sys
from collections.abc import Buffer
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    from puna.system import win32

_MAX_READ_BYTES = 1 << 30  # macOS and Windows reject a read of 2 GB or 4 GB


def open_descriptor(path: Path | str, flags: int = os.O_RDONLY, mode: int = 0o666) -> int:
    """Open a regular file in binary mode, so that it can be renamed or deleted while it is open.

    `flags` has an access mode, and may have O_CREAT and O_EXCL. Opening a named pipe does not wait for a writer.
    """
    if sys.platform == "win32":
        return win32.open_descriptor(os.fspath(path), flags)
    return os.open(path, flags | os.O_NONBLOCK, mode)


def open_shared(path: Path) -> BufferedReader:
    """Open `path` for reading. Unlike with `open` on Windows, it can be renamed or deleted meanwhile."""
    return open(path, "rb", opener=open_descriptor if sys.platform == "win32" else None)


def stat_file(path: Path | str) -> os.stat_result:
    """Return what `os.fstat` would for `path`, so that `st_ctime` is the time of the last change on every system."""
    if sys.platform == "win32":
        return win32.stat_file(os.fspath(path))
    return Path(path).stat()


def read_into(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Read at `offset`, and return the byte count, which may be short. Thread-safe, but may move the file position."""
    if sys.platform == "win32":
        return win32.read_into(descriptor, buffer[:_MAX_READ_BYTES], offset)
    return os.preadv(descriptor, [buffer[:_MAX_READ_BYTES]], offset)


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """Like `read_into`, but return up to `size` bytes."""
    if sys.platform == "win32":
        buffer = memoryview(bytearray(size))
        return bytes(buffer[: read_into(descriptor, buffer, offset)])
    return os.pread(descriptor, size, offset)


def write_at(descriptor: int, data: Buffer, offset: int) -> int:
    """Write at `offset`, and return the byte count, which may be short. Thread-safe, but may move the file position."""
    if sys.platform == "win32":
        return win32.write_at(descriptor, data, offset)
    return os.pwrite(descriptor, data, offset)


def sync_file(descriptor: int) -> None:
    """Wait until the file's data is on the disk. On Windows, `descriptor` must be writable."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # `fsync` leaves the data in the drive's volatile cache
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # as on some network file systems
                raise
    os.fsync(descriptor)


def sync_path(path: Path) -> None:
    """Like `sync_file`. For a directory, this makes the renames into it survive a power failure."""
    if sys.platform == "win32" and path.is_dir():
        return  # NTFS journals renames in order
    descriptor = open_descriptor(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


def extend_sparse_file(file: BinaryIO, size: int) -> None:
    """Extend an empty `file` to `size` zero bytes that use no disk space."""
    if sys.platform == "win32":
        win32.extend_sparse_file(file.fileno(), size)
    else:
        file.truncate(size)


def allocate_file(file: BinaryIO, size: int) -> None:
    """Extend an empty `file` to `size` zero bytes. Except on macOS, a full disk fails here, not on a later write."""
    file.truncate(size)
    if sys.platform == "linux":
        os.posix_fallocate(file.fileno(), 0, size)


def set_access_time(descriptor: int, time_ns: int) -> None:
    """Set the file's access time, and keep its modification time."""
    if sys.platform == "win32":
        win32.set_access_time(descriptor, time_ns)
    else:
        os.utime(descriptor, ns=(time_ns, os.fstat(descriptor).st_mtime_ns))


def copy_permissions(source_stat: os.stat_result, descriptor: int) -> None:
    """Apply the mode of `source_stat`, and its owner if allowed. On Windows, a file inherits its directory's ACL."""
    if sys.platform != "win32":
        with suppress(PermissionError):
            os.fchown(descriptor, source_stat.st_uid, source_stat.st_gid)
        os.fchmod(descriptor, stat.S_IMODE(source_stat.st_mode))


def start_writeback(descriptor: int, offset: int, size: int) -> None:
    """On Linux, start writing a range to the disk, and evict its clean pages."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def drop_page_cache(file: BinaryIO) -> None:
    """On Linux, evict the clean pages of `file` and start writeback of the dirty ones. On macOS, stop caching it."""
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
    elif sys.platform != "win32":
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def lock_file(descriptor: int, *, is_shared: bool = False, blocking: bool = True) -> bool:
    """Lock a file until `descriptor` is closed. Return false if it is locked, or its file system has no locks."""
    if sys.platform == "win32":
        return win32.lock_file(descriptor, is_shared, blocking)
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | (0 if blocking else fcntl.LOCK_NB))
    except OSError:
        return False
    return True


def raise_descriptor_limit(descriptor_count: int) -> int:
    """Raise the soft limit on open files toward `descriptor_count`. Return how many of those may be open."""
    if sys.platform == "win32":
        return descriptor_count
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit != resource.RLIM_INFINITY:
        descriptor_count = min(descriptor_count, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < descriptor_count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptor_count, hard_limit))
    return descriptor_count
