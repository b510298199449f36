"""Child processes: how they are started, what ties them to their parent, and how their exit is described."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

if sys.platform == "win32":
    from puna.system import win32

    # A console sends Ctrl-Break to all of its processes.
    TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGBREAK)
else:
    TERMINATION_SIGNALS = (signal.SIGTERM,)

_FIRST_NTSTATUS_ERROR = 0xC0000000


def get_child_options(command: Sequence[str], environment: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """Return the `Popen` arguments for a child that does not receive the terminal's Ctrl-C."""
    if sys.platform != "win32":
        return {"env": dict(environment), "start_new_session": True}
    options = {"env": dict(environment), "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    if command[0] == sys.executable != sys._base_executable:
        # A virtual environment's python.exe is a launcher, whose process id would not be the interpreter's.
        options["executable"] = sys._base_executable
        options["env"] = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
    return options


def bind_to_parent(pid: int) -> None:
    """On Windows, have the child `pid` and its descendants killed when this process exits, however it exits."""
    if sys.platform == "win32":
        win32.add_to_job(pid)


def take_standard_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Return stdin and stdout for exclusive use. Libraries then read the null device, and write to stderr.

    On Windows, loading a DLL inspects stdin, and so would block while another thread reads it.
    """
    input_pipe = os.fdopen(os.dup(0), "rb")
    output_pipe = os.fdopen(os.dup(1), "wb")
    null_descriptor = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null_descriptor, 0)
    os.close(null_descriptor)
    os.dup2(2, 1)
    return input_pipe, output_pipe


def describe_exit(return_code: int) -> str:
    """Return a predicate such as "exited with status 1"."""
    if return_code >= _FIRST_NTSTATUS_ERROR:
        return f"crashed with status {return_code:#x}"
    if return_code >= 0:
        return f"exited with status {return_code}"
    name = next((candidate.name for candidate in signal.Signals if candidate == -return_code), f"signal {-return_code}")
    if name == "SIGKILL":
        return "was killed by SIGKILL, probably by the system's out-of-memory killer"
    return f"was terminated by {name}"


def format_command(arguments: Sequence[str]) -> str:
    """Return `arguments` as a line for the user's shell."""
    return subprocess.list2cmdline(arguments) if sys.platform == "win32" else shlex.join(arguments)
