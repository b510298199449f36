"""Operating system interfaces: memory, CPU and file I/O. All platform-specific calls are in this package."""

from puna.system.activity import ProcessActivity, sample_process_activity
from puna.system.cpu import count_usable_cores, detect_arm_features, get_yield_address
from puna.system.file_io import drop_page_cache, lock_file, raise_descriptor_limit
from puna.system.memory import (
    MemoryLimit,
    get_memory_limits,
    get_resident_bytes,
    get_tree_resident_bytes,
    limit_malloc_arenas,
    map_anonymous_memory,
    set_oom_score_adj,
    trim_heap,
)

__all__ = [
    "MemoryLimit",
    "ProcessActivity",
    "count_usable_cores",
    "detect_arm_features",
    "drop_page_cache",
    "get_memory_limits",
    "get_resident_bytes",
    "get_tree_resident_bytes",
    "get_yield_address",
    "limit_malloc_arenas",
    "lock_file",
    "map_anonymous_memory",
    "raise_descriptor_limit",
    "sample_process_activity",
    "set_oom_score_adj",
    "trim_heap",
]
