"""The processor's name, and how many of its logical cores are worth a compute thread."""

import os
import platform
import sys

from puna.system import procfs
from puna.system.cpu import count_usable_cores

_MIN_THREAD_COUNT = 4  # a small virtual machine's SMT siblings are all that it has
_MIN_RELATIVE_CAPACITY = 0.5  # a slower core would finish its first chunk of a phase after the others finish the phase


def count_compute_threads() -> int:
    """Return the default thread count of a runner: one for each usable physical core, except much slower ones."""
    usable_count = count_usable_cores()
    if usable_count <= _MIN_THREAD_COUNT:
        return usable_count
    return min(usable_count, max(_count_fast_cores() or usable_count, _MIN_THREAD_COUNT))


def get_processor_name() -> str:
    if sys.platform == "darwin":
        from puna.system import darwin

        return darwin.read_sysctl_string("machdep.cpu.brand_string")
    lines = procfs.read_lines(procfs.ROOT / "proc/cpuinfo")
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, "") or platform.processor() or platform.machine()


def _count_fast_cores() -> int:
    """Return 0 if the topology is unknown."""
    if sys.platform == "darwin":
        from puna.system import darwin

        return darwin.count_performance_cores()
    if sys.platform != "linux":
        import psutil

        return psutil.cpu_count(logical=False) or 0
    capacities = {}  # by physical core
    for cpu in os.sched_getaffinity(0):
        directory = procfs.ROOT / f"sys/devices/system/cpu/cpu{cpu}"
        siblings = "".join(procfs.read_words(directory / "topology/thread_siblings_list")) or str(cpu)
        capacities[siblings] = procfs.read_min_integer(directory / "cpu_capacity") or 0
    min_capacity = _MIN_RELATIVE_CAPACITY * max(capacities.values())
    return sum(capacity >= min_capacity for capacity in capacities.values())
