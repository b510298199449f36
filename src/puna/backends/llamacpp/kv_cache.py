"""Accounts for the cells and slots that sequences use in llama.cpp's KV cache, which has no reservation API."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from puna.backends.llamacpp.context import CacheCapacity, LlamaContext
from puna.backends.llamacpp.memory_estimate import CELL_BLOCK_SIZE, GROWTH_OVERHEAD, count_cell_blocks

_MAX_SLOTS = 256  # llama.cpp's limit
_MIN_CELLS = 512
_LENGTH_BYTES = 8  # exported state starts with the token count


@dataclass(eq=False)
class LlamaSequence:
    adapter_id: int
    slot: int | None = None  # llama.cpp's sequence id, held only while the sequence has cells allocated
    length: int = 0
    blocks: list[int] = field(default_factory=list)  # block ids; only full blocks are shared


@dataclass(frozen=True)
class CacheCosts:
    cell_bytes: int
    slot_bytes: int
    max_bytes: int

    def get_bytes(self, capacity: CacheCapacity) -> int:
        return int(GROWTH_OVERHEAD * (self.cell_bytes * capacity.cell_count + self.slot_bytes * capacity.slot_count))

    def choose_capacity(self, required: CacheCapacity, current: CacheCapacity) -> CacheCapacity | None:
        """Double each count that is below `required`, as far as `max_bytes` allows. Return None if it cannot fit."""
        cell_count = current.cell_count
        if required.cell_count > cell_count:
            cell_count = max(required.cell_count, 2 * cell_count, _MIN_CELLS)
        doubled_slot_count = current.slot_count
        if required.slot_count > current.slot_count:
            doubled_slot_count = min(max(required.slot_count, 2 * current.slot_count), _MAX_SLOTS)
        for slot_count in (doubled_slot_count, max(required.slot_count, current.slot_count)):
            max_cell_count = int(self.max_bytes / GROWTH_OVERHEAD + 1 - self.slot_bytes * slot_count) // self.cell_bytes
            if required.slot_count <= slot_count <= _MAX_SLOTS and required.cell_count <= max_cell_count:
                return CacheCapacity(min(cell_count, max_cell_count), slot_count)
        return None


class LlamaKVCache:
    """The `SequenceCache` of `LlamaCppRunner`. Its blocks are only counters: llama.cpp decides where cells are."""

    def __init__(self, context: LlamaContext, costs: CacheCosts) -> None:
        self._context = context
        self._costs = costs
        self._ref_counts: Counter[int] = Counter()  # by block id
        self._used_slots: set[int] = set()
        self._block_ids = itertools.count()

    @property
    def used_bytes(self) -> int:
        return self._costs.get_bytes(CacheCapacity(CELL_BLOCK_SIZE * len(self._ref_counts), len(self._used_slots)))

    def create_sequence(self, adapter_id: int, long_rope: bool) -> LlamaSequence:
        return LlamaSequence(adapter_id)

    def allocate_slots(self, sequence: LlamaSequence, token_count: int) -> bool:
        new_block_count = max(count_cell_blocks(sequence.length + token_count) - len(sequence.blocks), 0)
        is_new = sequence.slot is None
        block_count = len(self._ref_counts) + new_block_count
        required = CacheCapacity(CELL_BLOCK_SIZE * block_count, len(self._used_slots) + is_new)
        current = self._context.capacity
        if required.cell_count > current.cell_count or required.slot_count > current.slot_count:
            larger = self._costs.choose_capacity(required, current)
            if larger is None or not self._context.grow_cache(larger):
                return False
        if is_new:
            sequence.slot = next(slot for slot in itertools.count() if slot not in self._used_slots)
            self._used_slots.add(sequence.slot)
        self._acquire_blocks(sequence, list(itertools.islice(self._block_ids, new_block_count)))
        return True

    def fork_sequence(self, parent: LlamaSequence, length: int) -> LlamaSequence:
        child = LlamaSequence(parent.adapter_id)
        length = min(length, parent.length)
        # The tokens after the last full block need a private block.
        if parent.slot is None or not length or not self.allocate_slots(child, length % CELL_BLOCK_SIZE):
            return child
        assert child.slot is not None
        private_blocks = child.blocks
        child.blocks = []
        self._acquire_blocks(child, parent.blocks[: length // CELL_BLOCK_SIZE])
        child.blocks += private_blocks
        self._context.copy_sequence(parent.slot, child.slot)
        child.length = parent.length
        self.truncate_sequence(child, length)
        return child

    def truncate_sequence(self, sequence: LlamaSequence, length: int) -> None:
        if sequence.slot is None:
            return
        length = min(length, sequence.length)
        if length < sequence.length and not self._context.truncate_sequence(sequence.slot, length):
            length = 0
        kept_block_count = count_cell_blocks(length)
        if length % CELL_BLOCK_SIZE and self._ref_counts[sequence.blocks[kept_block_count - 1]] > 1:
            # Copy on write: this sequence will append to the last block, whose old tokens other sequences still use.
            if CELL_BLOCK_SIZE * (len(self._ref_counts) + 1) > self._context.capacity.cell_count:
                self.truncate_sequence(sequence, length - length % CELL_BLOCK_SIZE)
                return
            self._release_blocks(sequence, kept_block_count - 1)
            self._acquire_blocks(sequence, [next(self._block_ids)])
        self._release_blocks(sequence, kept_block_count)
        sequence.length = length
        if not length:
            self._context.truncate_sequence(sequence.slot, 0)
            self._used_slots.remove(sequence.slot)
            sequence.slot = None

    def export_state(self, sequence: LlamaSequence, length: int) -> bytes:
        prefix = self.fork_sequence(sequence, length)
        header = prefix.length.to_bytes(_LENGTH_BYTES)
        state = b"" if prefix.slot is None else self._context.export_state(prefix.slot)
        self.truncate_sequence(prefix, 0)
        return header + state

    def import_state(self, sequence: LlamaSequence, data: memoryview) -> None:
        length = int.from_bytes(data[:_LENGTH_BYTES])
        self.truncate_sequence(sequence, 0)
        if length and self.allocate_slots(sequence, length):
            assert sequence.slot is not None
            if self._context.import_state(sequence.slot, data[_LENGTH_BYTES:]):
                sequence.length = length
            self.truncate_sequence(sequence, sequence.length)

    def _acquire_blocks(self, sequence: LlamaSequence, blocks: list[int]) -> None:
        sequence.blocks += blocks
        self._ref_counts.update(blocks)

    def _release_blocks(self, sequence: LlamaSequence, kept_block_count: int) -> None:
        for block in sequence.blocks[kept_block_count:]:
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                del self._ref_counts[block]
        del sequence.blocks[kept_block_count:]
