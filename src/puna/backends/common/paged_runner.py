"""The base class of the runners that use puna's paged KV cache."""

from collections.abc import Callable

from puna.backends.common.base_runner import BaseRunner
from puna.backends.interface import RunnerOptions
from puna.kv_cache.blocks import KVBlock
from puna.kv_cache.config import KVCacheConfig
from puna.kv_cache.paged import PagedKVCache, SequenceState
from puna.kv_cache.recurrent import HybridKVCache


class PagedRunner(BaseRunner[SequenceState]):
    _cache: PagedKVCache

    def __init__(
        self, cache_config: KVCacheConfig, options: RunnerOptions, allocate_block: Callable[[int], KVBlock]
    ) -> None:
        """`allocate_block` returns a block of the given size in bytes, on the runner's device."""
        cache_class = HybridKVCache if cache_config.state_bytes else PagedKVCache
        super().__init__(cache_class(cache_config, options.cache_bytes, allocate_block), options)

    def allocate_rollback_state(self, sequence_id: int, length: int) -> bool:
        """A runner that can replay tokens on its recurrent layers overrides this."""
        return not self._cache.config.state_bytes
