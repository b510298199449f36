"""Keeps recent /v1/responses conversations in memory, for `previous_response_id` and `item_reference`."""

from collections import OrderedDict

_MAX_BYTES = 128 << 20
_ENTRY_OVERHEAD_BYTES = 400  # the key and the dictionary's node, so that small entries are bounded too


class ResponseStore:
    """An LRU cache of serialized items, bounded by size. An entry is visible only to the API key that stored it."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._entries: OrderedDict[tuple[str | None, str], bytes] = OrderedDict()
        self._free_bytes = max_bytes

    def add_entry(self, api_key_hash: str | None, entry_id: str, data: bytes) -> None:
        """Store `data` under the new `entry_id`, and evict the least recently used entries that no longer fit."""
        self._entries[api_key_hash, entry_id] = data
        self._free_bytes -= len(data) + _ENTRY_OVERHEAD_BYTES
        while self._free_bytes < 0:
            _, evicted_data = self._entries.popitem(last=False)
            self._free_bytes += len(evicted_data) + _ENTRY_OVERHEAD_BYTES

    def get_entry(self, api_key_hash: str | None, entry_id: str) -> bytes | None:
        data = self._entries.get((api_key_hash, entry_id))
        if data is not None:
            self._entries.move_to_end((api_key_hash, entry_id))
        return data
