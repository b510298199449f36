"""The cache of a hybrid model, whose recurrent state summarizes all previous tokens and cannot be truncated.

For prefix reuse, each prefill step writes a snapshot of the state SNAPSHOT_MARGIN tokens before its end. A chat's
next turn usually tokenizes the end of the previous prompt differently, and resumes from that snapshot. A step that
verifies draft tokens instead writes the state before the first of them, to the sequence's `rollback_state`.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from puna.jit import F32
from puna.jit.records import IntField, PointerField, Record
from puna.kv_cache.blocks import KVBlock
from puna.kv_cache.config import MAX_SNAPSHOTS, SNAPSHOT_MARGIN
from puna.kv_cache.paged import PagedKVCache, SequenceState


class RecurrentStatePointers(Record):
    """Stored in `table_pointers`, after the addresses of the block tables."""

    state = PointerField(F32)
    snapshot = PointerField(F32)
    snapshot_length = IntField()  # the step copies the state to `snapshot` at this sequence length; -1 for never


class RecurrentSequenceState(SequenceState):
    def __init__(self, group_count: int, adapter_id: int, long_rope: bool) -> None:
        super().__init__(group_count, adapter_id, long_rope)
        self.state: KVBlock | None = None
        self.snapshots: dict[int, KVBlock] = {}  # by length. One at or past `self.length` is not written yet
        self.rollback_state: KVBlock | None = None  # reused by consecutive steps that verify drafts
        self.rollback_length = -1
        self.table_pointers = np.zeros(group_count + len(RecurrentStatePointers.fields), np.int64)
        self.table_pointers_address = self.table_pointers.ctypes.data

    def set_state_pointers(self, snapshot_address: int, snapshot_length: int) -> None:
        assert self.state is not None
        pointers = self.state.address, snapshot_address, snapshot_length
        self.table_pointers[-len(RecurrentStatePointers.fields) :] = pointers


class HybridKVCache(PagedKVCache):
    """A paged KV cache whose sequences also have a recurrent state. Truncation rolls back to a snapshot, or to 0."""

    def create_sequence(self, adapter_id: int, long_rope: bool) -> SequenceState:
        return RecurrentSequenceState(len(self.config.window_sizes), adapter_id, long_rope)

    def fork_sequence(self, parent: SequenceState, length: int) -> SequenceState:
        child = super().fork_sequence(parent, parent.length)
        assert isinstance(parent, RecurrentSequenceState) and isinstance(child, RecurrentSequenceState)
        child.state = parent.state and _add_reference(parent.state)
        child.snapshots = {
            snapshot_length: _add_reference(block)
            for snapshot_length, block in parent.snapshots.items()
            if snapshot_length < parent.length
        }
        self.truncate_sequence(child, length)
        # A fork that the prefix cache keeps must hold one state, not its parent's snapshots as well.
        while child.snapshots:
            self._release_block(child.snapshots.popitem()[1])
        return child

    def truncate_sequence(self, sequence: SequenceState, length: int) -> None:
        assert isinstance(sequence, RecurrentSequenceState)
        if sequence.rollback_state:
            self._release_block(sequence.rollback_state)
        sequence.rollback_state = None
        sequence.rollback_length = -1
        old_length = sequence.length
        if length < old_length:
            length = max(
                (snapshot_length for snapshot_length in sequence.snapshots if snapshot_length <= length), default=0
            )
        super().truncate_sequence(sequence, length)
        if sequence.length < old_length or not old_length:
            if sequence.state:
                self._release_block(sequence.state)
            sequence.state = sequence.snapshots.pop(sequence.length, None)
        self._release_unwritten_snapshots(sequence)

    def allocate_slots(self, sequence: SequenceState, token_count: int) -> bool:
        assert isinstance(sequence, RecurrentSequenceState)
        old_state = sequence.state
        state_bytes = self.config.state_bytes
        required_bytes = state_bytes if old_state is None or old_state.ref_count > 1 else 0
        self.used_bytes += required_bytes  # reserved while the KV blocks are allocated
        fits = self.used_bytes <= self._max_bytes and super().allocate_slots(sequence, token_count)
        self.used_bytes -= required_bytes
        if not fits:
            return False
        if required_bytes:
            try:
                sequence.state = self._acquire_block(state_bytes)
            except MemoryError:
                return False
            sequence.state.fill(old_state)
            if old_state:
                self._release_block(old_state)
        sequence.set_state_pointers(*self._allocate_snapshot(sequence, token_count))
        return True

    def allocate_rollback_state(self, sequence: SequenceState, length: int) -> bool:
        """Make the next step save its state at `length` tokens. Return False if there is no memory for that."""
        assert isinstance(sequence, RecurrentSequenceState)
        sequence.rollback_state = sequence.rollback_state or self._try_acquire_state()
        sequence.rollback_length = length if sequence.rollback_state else -1
        return sequence.rollback_state is not None

    def restore_rollback_state(self, sequence: RecurrentSequenceState, length: int) -> None:
        """Truncate the KV cache to `length`, and return the recurrent state to `rollback_length`.

        The caller must advance that state to `length`.
        """
        discarded_state = sequence.state
        assert discarded_state is not None
        sequence.state = sequence.rollback_state
        sequence.rollback_state = discarded_state
        if discarded_state.ref_count > 1:
            self._release_block(discarded_state)
            sequence.rollback_state = None
        sequence.rollback_length = -1
        sequence.set_state_pointers(0, -1)
        super().truncate_sequence(sequence, length)

    def import_state(self, sequence: SequenceState, data: memoryview) -> None:
        assert isinstance(sequence, RecurrentSequenceState)
        state_bytes = self.config.state_bytes
        super().import_state(sequence, data[:-state_bytes])
        if sequence.length and self.used_bytes + state_bytes <= self._max_bytes:
            sequence.state = self._acquire_block(state_bytes)
            sequence.state.fill(data[-state_bytes:])
        else:
            self.truncate_sequence(sequence, 0)

    def _iterate_live_blocks(self, sequence: SequenceState) -> Iterator[KVBlock]:
        assert isinstance(sequence, RecurrentSequenceState)
        yield from super()._iterate_live_blocks(sequence)
        if sequence.state and sequence.length:
            yield sequence.state

    def _allocate_snapshot(self, sequence: RecurrentSequenceState, token_count: int) -> tuple[int, int]:
        """Return the address and length of the snapshot that the next step writes, or (0, -1) for none.

        A step of fewer than SNAPSHOT_MARGIN tokens writes none, and neither does one whose snapshot does not fit.
        """
        if sequence.rollback_state and sequence.rollback_length > sequence.length:
            self._release_unwritten_snapshots(sequence)
            return sequence.rollback_state.address, sequence.rollback_length
        snapshot_length = sequence.length + token_count - SNAPSHOT_MARGIN
        snapshots = sequence.snapshots
        if snapshot_length < max(sequence.length, 1):
            self._release_unwritten_snapshots(sequence)
            return 0, -1
        if snapshot_length not in snapshots:
            self._release_unwritten_snapshots(sequence)
            if len(snapshots) == MAX_SNAPSHOTS:
                self._release_block(snapshots.pop(min(snapshots)))
            if block := self._try_acquire_state():
                snapshots[snapshot_length] = block
        return (snapshots[snapshot_length].address, snapshot_length) if snapshot_length in snapshots else (0, -1)

    def _try_acquire_state(self) -> KVBlock | None:
        if self.used_bytes + self.config.state_bytes <= self._max_bytes:
            with suppress(MemoryError):
                return self._acquire_block(self.config.state_bytes)
        return None

    def _release_unwritten_snapshots(self, sequence: RecurrentSequenceState) -> None:
        unwritten_lengths = [length for length in sequence.snapshots if length >= sequence.length]
        for length in unwritten_lengths:
            self._release_block(sequence.snapshots.pop(length))


def _add_reference(block: KVBlock) -> KVBlock:
    block.ref_count += 1
    return block
