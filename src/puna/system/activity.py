"""Samples whether a process is running, sleeping or stopped."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from puna.system import procfs


class ProcessActivity(NamedTuple):
    cpu_seconds: float = 0.0  # of the process and its descendants
    is_stopped: bool = False  # by a signal such as SIGSTOP
    is_sleeping: bool = False  # no thread of the process or of a descendant is runnable or waits for the disk


def sample_process_activity(pid: int) -> ProcessActivity:
    """Return the activity of `pid`. A process that cannot be inspected is reported as neither stopped nor sleeping."""
    import psutil

    try:
        process = psutil.Process(pid)
        processes = [process, *map(psutil.Process, list_descendants(pid))]
        return ProcessActivity(
            cpu_seconds=sum(sum(member.cpu_times()[:4]) for member in processes),
            is_stopped=process.status() == psutil.STATUS_STOPPED,
            is_sleeping=not any(_has_active_thread(member.pid) for member in processes),
        )
    except psutil.Error, OSError:
        return ProcessActivity()


def list_descendants(pid: int) -> list[int]:
    """Return the process ids below `pid`, or none if it has exited."""
    if sys.platform == "linux" and Path("/proc/thread-self/children").exists():
        children = []
        with suppress(OSError):
            children = [
                int(child)
                for task in Path(f"/proc/{pid}/task").iterdir()
                for child in procfs.read_words(task / "children")
            ]
        return [member for child in children for member in (child, *list_descendants(child))]
    import psutil

    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]  # slower: it scans every process
    except psutil.Error:
        return []


def _has_active_thread(pid: int) -> bool:
    if sys.platform != "linux":
        return False  # thread states are unavailable, so only CPU time shows activity
    # The state follows the thread's name, which is in parentheses and may contain any character.
    stat_lines = ("".join(procfs.read_lines(path)) for path in Path(f"/proc/{pid}/task").glob("*/stat"))
    return any(line.rpartition(") ")[2].startswith(("R", "D")) for line in stat_lines)
