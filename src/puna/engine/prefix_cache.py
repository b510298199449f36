"""Prefix caching: keeps the KV cache of finished sequences, so that a prompt with the same prefix skips its prefill.

For sliding-window and recurrent models it also keeps snapshots: forks of a sequence, taken during its prefill.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from puna.backends.interface import ModelRunner
from puna.engine.snapshots import MIN_SNAPSHOT_LENGTH, choose_snapshot_lengths
from puna.kv_cache.config import SNAPSHOT_MARGIN

MAX_CACHED_SEQUENCES = 64
MAX_CACHED_SNAPSHOTS = 32
REPORTING_BLOCK_TOKENS = 32  # the granularity at which a partial prefix match is observable
_COMPARE_CHUNK_SIZE = 128


@dataclass(eq=False, slots=True)
class SequenceHandle:
    """A ModelRunner's sequence. Its KV cache holds `tokens[:length]`."""

    sequence_id: int
    tokens: list[int]
    length: int
    adapter_id: int | None
    long_rope: bool
    prompt_length: int
    cache_salt: str = ""  # only sequences with equal salts share a prefix
    reported_length: int = 0  # the part of the prefix-cache hit that a client may learn; see `round_match_length`
    is_snapshot: bool = False
    pending_snapshot_lengths: list[int] = field(default_factory=list)  # ascending

    def limit_chunk_size(self, token_count: int) -> int:
        """Return how many of the next `token_count` tokens one step may compute without passing a pending snapshot."""
        for length in self.pending_snapshot_lengths:
            # A runner can truncate its latest step by SNAPSHOT_MARGIN tokens, so the last chunk is not split for that.
            if self.length < length < self.prompt_length - SNAPSHOT_MARGIN:
                return min(token_count, length - self.length)
        return token_count


@dataclass(frozen=True)
class CacheBudget:
    get_sequence_bytes: Callable[[int], int]  # the KV cache size of one sequence, from its token count
    max_bytes: int  # for all sequences
    max_cached_bytes: int  # for finished sequences; the most recent one is kept regardless of its size
    # Whether the system currently has the memory for a KV cache of this total size.
    can_allocate: Callable[[int], bool] = lambda byte_count: True


def count_common_prefix(first: list[int], second: list[int], limit: int) -> int:
    """Return the length of the common prefix of `first` and `second`, at most `limit`."""
    limit = min(limit, len(first), len(second))
    count = 0
    while (
        count + _COMPARE_CHUNK_SIZE <= limit
        and first[count : count + _COMPARE_CHUNK_SIZE] == second[count : count + _COMPARE_CHUNK_SIZE]
    ):
        count += _COMPARE_CHUNK_SIZE
    while count < limit and first[count] == second[count]:
        count += 1
    return count


def round_match_length(match_length: int, limit: int, *boundaries: int) -> int:
    """Return the part of a prefix match that a client may observe, at most `limit`.

    An exact `match_length` would let a client guess a cached text one token at a time. The result is therefore a
    multiple of the block size, or one of `boundaries` (the ends of a cached prompt and output) that the match reaches.
    """
    block_aligned = min(match_length, limit) // REPORTING_BLOCK_TOKENS * REPORTING_BLOCK_TOKENS
    return max([block_aligned, *(min(boundary, limit) for boundary in boundaries if boundary <= match_length)])


class PrefixCache:
    """Owns all sequences of `runner`. Finished ones are cached within `budget`, with LRU eviction.

    With `use_snapshots`, snapshots share that budget and that eviction order.
    """

    def __init__(self, runner: ModelRunner, budget: CacheBudget, *, use_snapshots: bool = False) -> None:
        self.runner = runner
        self.budget = budget
        self._use_snapshots = use_snapshots and budget.max_cached_bytes > 0
        self._active_sequences: list[SequenceHandle] = []
        self._cached_sequences: list[SequenceHandle] = []  # least recently used first

    @property
    def cached_sequence_count(self) -> int:
        return sum(not handle.is_snapshot for handle in self._cached_sequences)

    def acquire_sequence(
        self,
        tokens: list[int],
        adapter_id: int | None,
        long_rope: bool,
        cache_salt: str,
        max_length: int | None = None,
        message_boundaries: Sequence[int] = (),
    ) -> SequenceHandle:
        """Return a sequence that holds a cached prefix of `tokens`, of at most `max_length` tokens.

        The handle aliases `tokens`, which may grow. `message_boundaries` are candidate positions for snapshots.
        """
        # The KV cache holds no logits, so the last prompt token is always recomputed.
        limit = len(tokens) - 1 if max_length is None else max_length
        source = None
        reused_length = 0
        reported_length = -1
        snapshots = []
        for handle in (*reversed(self._cached_sequences), *self._active_sequences):
            if (handle.adapter_id, handle.long_rope, handle.cache_salt) != (adapter_id, long_rope, cache_salt):
                continue
            match_length = count_common_prefix(handle.tokens, tokens, handle.length)
            if handle.is_snapshot:
                if match_length == handle.length <= limit:
                    snapshots.append(handle)
                continue
            # The length of an active sequence moves with every token, so it is not a boundary.
            boundaries = (
                (handle.prompt_length,) if handle in self._active_sequences else (handle.prompt_length, handle.length)
            )
            rounded_length = round_match_length(match_length, limit, *boundaries)
            # Rank by the rounded length: the choice of source is observable, through what it replaces or rolls back.
            if rounded_length > reported_length:
                source = handle
                reused_length = min(match_length, limit)
                reported_length = rounded_length
        if source is None or not reused_length:
            sequence_id = self.runner.create_sequence(adapter_id, long_rope)
            length = 0
        elif source in self._cached_sequences and reused_length >= source.prompt_length - 1:
            # The next turn of a conversation, or a retry of the same turn, takes over the cached sequence.
            self._cached_sequences.remove(source)
            sequence_id = source.sequence_id
            length = reused_length
            if reused_length != source.length:
                length = self.runner.truncate_sequence(sequence_id, reused_length)
        else:
            sequence_id, length = self.runner.fork_sequence(source.sequence_id, reused_length)
        matched_length = reported_length
        snapshot = self._select_snapshot(snapshots)
        if snapshot and snapshot.length > length:
            self.runner.free_sequence(sequence_id)
            sequence_id, length = self.runner.fork_sequence(snapshot.sequence_id, snapshot.length)
            reported_length = max(reported_length, round_match_length(length, limit))
        reported_length = round_match_length(min(length, reported_length), limit, reported_length) if length else 0
        handle = SequenceHandle(
            sequence_id, tokens, length, adapter_id, long_rope, len(tokens), cache_salt, reported_length
        )
        self._active_sequences.append(handle)
        if self._use_snapshots:
            lengths = choose_snapshot_lengths(len(tokens), length, matched_length, message_boundaries)
            handle.pending_snapshot_lengths = lengths
            self.take_pending_snapshots(handle)
        return handle

    def take_pending_snapshots(self, handle: SequenceHandle) -> None:
        """Cache a fork of the active sequence `handle` at each pending length that its prefill has reached."""
        pending_lengths = handle.pending_snapshot_lengths
        while pending_lengths and pending_lengths[0] <= handle.length:
            sequence_id, length = self.runner.fork_sequence(handle.sequence_id, pending_lengths.pop(0))
            snapshot = replace(
                handle,
                sequence_id=sequence_id,
                tokens=handle.tokens[:length],
                length=length,
                prompt_length=length,
                is_snapshot=True,
                pending_snapshot_lengths=[],
            )
            if length < MIN_SNAPSHOT_LENGTH or self._has_snapshot(snapshot):
                self.runner.free_sequence(sequence_id)
            else:
                self._cached_sequences.append(snapshot)
                self._enforce_limits()

    def allocate_slots(self, handle: SequenceHandle, token_count: int) -> bool:
        """Reserve `token_count` more slots for `handle`, evicting cached sequences as needed. Return success."""
        runner = self.runner
        while True:
            # Reserved slots take no memory until a step writes to them, so the system's limit is checked afterward.
            is_reserved = runner.allocate_slots(handle.sequence_id, token_count)
            if is_reserved and self.budget.can_allocate(runner.get_used_cache_bytes()):
                return True
            if not self._cached_sequences:
                runner.truncate_sequence(handle.sequence_id, handle.length)  # releases the reservation
                return False
            self._evict_lru()

    def restore_state(self, handle: SequenceHandle, state: memoryview, length: int) -> None:
        """Load up to `length` tokens of the serialized `state` into `handle`, evicting cached sequences as needed.

        Do nothing if the result does not exceed `handle.length`, or does not fit.
        """
        runner = self.runner
        while not self._can_grow_by(len(state)):
            if not self._cached_sequences:
                return
            self._evict_lru()
        sequence_id = runner.create_sequence(handle.adapter_id, handle.long_rope)
        imported_length = runner.import_state(sequence_id, state)
        restored_length = runner.truncate_sequence(sequence_id, min(imported_length, length))
        if restored_length <= handle.length:
            runner.free_sequence(sequence_id)
            return
        runner.free_sequence(handle.sequence_id)
        handle.sequence_id = sequence_id
        handle.length = restored_length

    def truncate_sequence(self, handle: SequenceHandle, length: int) -> None:
        if length < handle.length:
            handle.length = self.runner.truncate_sequence(handle.sequence_id, length)

    def insert_prefix(self, handle: SequenceHandle) -> None:
        """Move the active sequence `handle` into the cache, and evict older ones that exceed the budget."""
        if not handle.length or not self.budget.max_cached_bytes:
            self.free_sequence(handle)
            return
        self._active_sequences.remove(handle)
        if self._use_snapshots:  # a recurrent model's sequence may hold a rollback state, which this releases
            self.runner.truncate_sequence(handle.sequence_id, handle.length)
        handle.tokens = handle.tokens[: handle.length]
        self._cached_sequences.append(handle)
        self._enforce_limits()

    def free_sequence(self, handle: SequenceHandle) -> None:
        self._active_sequences.remove(handle)
        self.runner.free_sequence(handle.sequence_id)

    def evict_adapter(self, adapter_id: int) -> None:
        for handle in [handle for handle in self._cached_sequences if handle.adapter_id == adapter_id]:
            self._evict_sequence(handle)

    def clear(self) -> None:
        while self._active_sequences:
            self.free_sequence(self._active_sequences[-1])
        while self._cached_sequences:
            self._evict_lru()

    def _select_snapshot(self, snapshots: list[SequenceHandle]) -> SequenceHandle | None:
        """Return the longest of `snapshots`. Mark it as used, and the shortest too: that one ends the system prompt."""
        if not snapshots:
            return None
        snapshots.sort(key=lambda snapshot: snapshot.length)
        for snapshot in (snapshots[-1], snapshots[0]):
            self._cached_sequences.remove(snapshot)
            self._cached_sequences.append(snapshot)
        return snapshots[-1]

    def _has_snapshot(self, snapshot: SequenceHandle) -> bool:
        def get_key(handle: SequenceHandle) -> tuple[object, ...]:
            return handle.length, handle.adapter_id, handle.long_rope, handle.cache_salt, handle.tokens

        return any(handle.is_snapshot and get_key(handle) == get_key(snapshot) for handle in self._cached_sequences)

    def _enforce_limits(self) -> None:
        """Evict sequences and snapshots beyond their counts, and then beyond `max_cached_bytes`."""
        cached = self._cached_sequences
        sequences = [handle for handle in cached if not handle.is_snapshot]
        snapshots = [handle for handle in cached if handle.is_snapshot]
        for handle in (*sequences[:-MAX_CACHED_SEQUENCES], *snapshots[:-MAX_CACHED_SNAPSHOTS]):
            self._evict_sequence(handle)
        for handle in [handle for handle in cached if handle not in sequences[-1:]]:
            if self._estimate_cached_bytes() <= self.budget.max_cached_bytes:
                break
            self._evict_sequence(handle)

    def _can_grow_by(self, byte_count: int) -> bool:
        total_bytes = self.runner.get_used_cache_bytes() + byte_count
        return total_bytes <= self.budget.max_bytes and self.budget.can_allocate(total_bytes)

    def _evict_lru(self) -> None:
        self._evict_sequence(self._cached_sequences[0])

    def _evict_sequence(self, handle: SequenceHandle) -> None:
        self._cached_sequences.remove(handle)
        self.runner.free_sequence(handle.sequence_id)

    def _estimate_cached_bytes(self) -> int:
        # Both are upper bounds: the first counts shared blocks repeatedly, and the second includes active sequences.
        return min(
            sum(self.budget.get_sequence_bytes(handle.length) for handle in self._cached_sequences),
            self.runner.get_used_cache_bytes(),
        )
