"""The paged KV cache: each sequence's keys and values in blocks, which forked sequences share with copy-on-write."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from puna.kv_cache.blocks import KVBlock
from puna.kv_cache.config import KV_BLOCK_SIZE, WINDOW_SLACK, KVCacheConfig, count_blocks

_MAX_FREE_POOL_BYTES = 128 << 20  # freed blocks are reused, because allocating new memory is slow
_HEADER_BYTES = 8  # of an exported state: the sequence length, little-endian


@dataclass(slots=True)
class BlockTable:
    """One sequence's blocks in one group. Those before index `first_block` have left the sliding window.

    `addresses` is the array that kernels read. It is indexed from block 0.
    """

    blocks: list[KVBlock] = field(default_factory=list)
    first_block: int = 0
    addresses: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def end_block(self) -> int:
        return self.first_block + len(self.blocks)


class SequenceState:
    def __init__(self, group_count: int, adapter_id: int, long_rope: bool) -> None:
        self.adapter_id = adapter_id
        self.long_rope = long_rope
        self.length = 0
        self.writable_length = 0  # up to this length, unshared slots are already allocated
        self.block_tables = [BlockTable() for _ in range(group_count)]
        self.table_pointers = np.zeros(max(group_count, 1), np.int64)  # the address of each table's `addresses`
        self.table_pointers_address: int = self.table_pointers.ctypes.data


class PagedKVCache:
    """Allocates blocks to sequences, up to `max_bytes`. `allocate_block` takes a size, and may raise MemoryError."""

    def __init__(self, config: KVCacheConfig, max_bytes: int, allocate_block: Callable[[int], KVBlock]) -> None:
        self.config = config
        self._max_bytes = max_bytes
        self._allocate_block = allocate_block
        self.used_bytes = 0
        self._free_blocks: list[KVBlock] = []

    def create_sequence(self, adapter_id: int, long_rope: bool) -> SequenceState:
        return SequenceState(len(self.config.window_sizes), adapter_id, long_rope)

    def fork_sequence(self, parent: SequenceState, length: int) -> SequenceState:
        """Return a sequence that shares the blocks of `parent`, truncated to `length` as by `truncate_sequence`."""
        child = self.create_sequence(parent.adapter_id, parent.long_rope)
        child.length = parent.length
        parent.writable_length = 0
        for index, table in enumerate(parent.block_tables):
            child.block_tables[index].first_block = table.first_block
            for block in table.blocks:
                block.ref_count += 1
                self._append_block(child, index, block)
        self.truncate_sequence(child, length)
        return child

    def truncate_sequence(self, sequence: SequenceState, length: int) -> None:
        """Keep the first `length` tokens, or none if a block that they need has left the sliding window."""
        length = min(length, sequence.length)
        if any(
            table.first_block > self.config.get_first_block(i, length) for i, table in enumerate(sequence.block_tables)
        ):
            length = 0
        for table in sequence.block_tables:
            while table.blocks and table.end_block > count_blocks(length):
                self._release_block(table.blocks.pop())
            table.first_block = min(table.first_block, count_blocks(length))
        sequence.length = length
        sequence.writable_length = 0

    def allocate_slots(self, sequence: SequenceState, token_count: int) -> bool:
        """Make `token_count` more slots writable, and free blocks that have left the sliding window.

        Return False if the cache limit or the device's memory does not allow it.
        """
        length = sequence.length
        if length + token_count <= sequence.writable_length:
            return True
        block_bytes = self.config.block_bytes
        end = count_blocks(length + token_count)
        required_bytes = 0
        for index, table in enumerate(sequence.block_tables):
            expired_count = max(0, self.config.get_first_block(index, length - WINDOW_SLACK) - table.first_block)
            freed_count = sum(block.ref_count == 1 for block in table.blocks[:expired_count])
            written_blocks = table.blocks[length // KV_BLOCK_SIZE - table.first_block :]
            copied_count = sum(block.ref_count > 1 for block in written_blocks)
            new_count = max(0, end - table.end_block)
            required_bytes += block_bytes[index] * (new_count + copied_count - freed_count)
        if self.used_bytes + required_bytes > self._max_bytes:
            return False
        for index, table in enumerate(sequence.block_tables):
            while table.first_block < self.config.get_first_block(index, length - WINDOW_SLACK):
                self._release_block(table.blocks.pop(0))
                table.first_block += 1
        try:
            for index, table in enumerate(sequence.block_tables):
                for block_index in range(length // KV_BLOCK_SIZE, table.end_block):
                    self._copy_on_write(table, block_index)
                while table.end_block < end:
                    self._append_block(sequence, index, self._acquire_block(block_bytes[index]))
        except MemoryError:
            return False
        sequence.writable_length = end * KV_BLOCK_SIZE
        return True

    def export_state(self, sequence: SequenceState, length: int) -> bytes:
        """Serialize the state needed to continue after `length` tokens: an empty one if the window has passed it."""
        copy = self.fork_sequence(sequence, length)
        try:
            header = copy.length.to_bytes(_HEADER_BYTES, "little")
            return b"".join([header, *(block.read_bytes() for block in self._iterate_live_blocks(copy))])
        finally:
            self.truncate_sequence(copy, 0)

    def import_state(self, sequence: SequenceState, data: memoryview) -> None:
        """Load `data` from `export_state`. `sequence` is left empty if `data` has the wrong size or does not fit."""
        self.truncate_sequence(sequence, 0)
        length = int.from_bytes(data[:_HEADER_BYTES], "little")
        block_bytes = self.config.block_bytes
        first_blocks = [self.config.get_first_block(index, length) for index in range(len(block_bytes))]
        required_bytes = sum(
            (count_blocks(length) - first) * size for first, size in zip(first_blocks, block_bytes, strict=True)
        )
        if required_bytes != len(data) - _HEADER_BYTES or self.used_bytes + required_bytes > self._max_bytes:
            return
        for index, table in enumerate(sequence.block_tables):
            table.first_block = first_blocks[index]
            while table.end_block < count_blocks(length):
                self._append_block(sequence, index, self._acquire_block(block_bytes[index]))
        sequence.length = length
        start = _HEADER_BYTES
        for block in self._iterate_live_blocks(sequence):
            block.fill(data[start : start + block.size])
            start += block.size

    def _iterate_live_blocks(self, sequence: SequenceState) -> Iterator[KVBlock]:
        """Yield the blocks that the sequence's next token reads, in the order of an exported state."""
        for index, table in enumerate(sequence.block_tables):
            yield from table.blocks[self.config.get_first_block(index, sequence.length) - table.first_block :]

    def _append_block(self, sequence: SequenceState, index: int, block: KVBlock) -> None:
        table = sequence.block_tables[index]
        if table.end_block >= len(table.addresses):
            table.addresses = np.concatenate([table.addresses, np.zeros(table.end_block + 16, np.int64)])
            sequence.table_pointers[index] = table.addresses.ctypes.data
        table.addresses[table.end_block] = block.address
        table.blocks.append(block)

    def _copy_on_write(self, table: BlockTable, block_index: int) -> None:
        shared = table.blocks[block_index - table.first_block]
        if shared.ref_count > 1:
            private_block = self._acquire_block(shared.size)
            table.blocks[block_index - table.first_block] = private_block
            private_block.fill(shared)
            table.addresses[block_index] = private_block.address
            self._release_block(shared)

    def _acquire_block(self, size: int) -> KVBlock:
        """Return a block of `size` bytes with undefined contents, from the free pool if it has one."""
        block = next((block for block in self._free_blocks if block.size == size), None)
        if block:
            self._free_blocks.remove(block)
            block.ref_count = 1
        else:
            self._free_blocks.clear()
            block = self._allocate_block(size)
        self.used_bytes += size
        return block

    def _release_block(self, block: KVBlock) -> None:
        block.ref_count -= 1
        if not block.ref_count:
            self.used_bytes -= block.size
            if (len(self._free_blocks) + 1) * block.size <= _MAX_FREE_POOL_BYTES:
                self._free_blocks.append(block)
