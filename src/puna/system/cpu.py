"""CPU count, feature detection and thread yielding."""

import os
import sys

from puna.system import procfs

_AT_HWCAP = 16
_AT_HWCAP2 = 26
_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43


def count_usable_cores() -> int:
    """Return the number of cores in the affinity mask, capped by the cgroup CPU quota rounded down. At least 1."""
    if sys.platform == "win32":
        from puna.system import win32

        return win32.count_usable_processors()
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for cgroup in procfs.list_cgroups("cpu"):
        words = procfs.read_words(cgroup / "cpu.max")
        if not words:
            words = procfs.read_words(cgroup / "cpu.cfs_quota_us") + procfs.read_words(cgroup / "cpu.cfs_period_us")
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quota, period = map(int, words)
            core_count = min(core_count, quota // period)
    return max(core_count, 1)


def get_yield_address() -> int:
    """Return the address of `sched_yield`, or of its Windows equivalent, for kernels to call."""
    import ctypes

    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value or 0
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


def detect_arm_features() -> set[str]:
    """Return which of neon, dotprod and i8mm this Arm CPU supports."""
    import ctypes

    if sys.platform == "linux":
        getauxval = ctypes.CDLL(None).getauxval
        features = {"dotprod": getauxval(_AT_HWCAP) >> 20 & 1, "i8mm": getauxval(_AT_HWCAP2) >> 13 & 1}
    elif sys.platform == "win32":
        features = {"dotprod": ctypes.windll.kernel32.IsProcessorFeaturePresent(_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE)}
    elif sys.platform == "darwin":
        from puna.system import darwin

        features = {"dotprod": True, "i8mm": darwin.read_sysctl_integer("hw.optional.arm.FEAT_I8MM")}
    else:
        features = {}
    return {"neon", *(name for name, is_present in features.items() if is_present)}
