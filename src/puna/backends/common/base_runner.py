"""Sequence bookkeeping for every runner that has a cache of its own: maps sequence ids to cache entries."""

import itertools
from collections.abc import Sequence
from typing import Protocol

from puna.backends.interface import RunnerOptions, ScheduledSequence


class CachedSequence(Protocol):
    length: int  # the tokens whose state is in the cache


class SequenceCache[SequenceT: CachedSequence](Protocol):
    """The sequence methods of `ModelRunner`, on sequence objects instead of ids. Truncation to 0 frees a sequence."""

    @property
    def used_bytes(self) -> int: ...

    def create_sequence(self, adapter_id: int, long_rope: bool) -> SequenceT:
        """An `adapter_id` of 0 selects the base model."""

    def fork_sequence(self, parent: SequenceT, length: int) -> SequenceT: ...

    def truncate_sequence(self, sequence: SequenceT, length: int) -> None: ...

    def allocate_slots(self, sequence: SequenceT, token_count: int) -> bool: ...

    def export_state(self, sequence: SequenceT, length: int) -> bytes: ...

    def import_state(self, sequence: SequenceT, data: memoryview) -> None: ...


class BaseRunner[SequenceT: CachedSequence]:
    """Implements the sequence methods of `ModelRunner`. A subclass adds adapters and `execute_model`."""

    def __init__(self, cache: SequenceCache[SequenceT], options: RunnerOptions) -> None:
        self.options = options
        self._cache = cache
        self._sequences: dict[int, SequenceT] = {}
        self._sequence_ids = itertools.count()

    def create_sequence(self, adapter_id: int | None = None, long_rope: bool = False) -> int:
        return self._register_sequence(self._cache.create_sequence(adapter_id or 0, long_rope))

    def fork_sequence(self, sequence_id: int, length: int) -> tuple[int, int]:
        child = self._cache.fork_sequence(self._sequences[sequence_id], length)
        return self._register_sequence(child), child.length

    def truncate_sequence(self, sequence_id: int, length: int) -> int:
        self._cache.truncate_sequence(self._sequences[sequence_id], length)
        return self._sequences[sequence_id].length

    def free_sequence(self, sequence_id: int) -> None:
        self._cache.truncate_sequence(self._sequences.pop(sequence_id), 0)

    def allocate_slots(self, sequence_id: int, token_count: int) -> bool:
        return self._cache.allocate_slots(self._sequences[sequence_id], token_count)

    def allocate_rollback_state(self, sequence_id: int, length: int) -> bool:
        return True  # a KV cache needs none

    def export_state(self, sequence_id: int, length: int) -> bytes:
        return self._cache.export_state(self._sequences[sequence_id], length)

    def import_state(self, sequence_id: int, data: bytes | memoryview) -> int:
        try:
            self._cache.import_state(self._sequences[sequence_id], memoryview(data))
        except MemoryError:
            return self.truncate_sequence(sequence_id, 0)
        return self._sequences[sequence_id].length

    def get_used_cache_bytes(self) -> int:
        return self._cache.used_bytes

    def _register_sequence(self, sequence: SequenceT) -> int:
        sequence_id = next(self._sequence_ids)
        self._sequences[sequence_id] = sequence
        return sequence_id

    def _get_allocated_sequences(self, batch: Sequence[ScheduledSequence]) -> list[SequenceT]:
        """Return the sequences of `batch`, after asserting that it is safe to run: kernels do not check bounds."""
        sequences = [self._sequences[scheduled.sequence_id] for scheduled in batch]
        for scheduled, sequence in zip(batch, sequences, strict=True):
            assert scheduled.tokens and min(scheduled.tokens) >= 0 and scheduled.output_count <= len(scheduled.tokens)
            is_allocated = self._cache.allocate_slots(sequence, len(scheduled.tokens))
            assert is_allocated, "allocate_slots must succeed before execute_model"
        return sequences
