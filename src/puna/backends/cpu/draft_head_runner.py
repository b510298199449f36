"""The CPU runner of a model that has a draft head.

An MTP head's KV cache is one more layer in the sequence's blocks. Its entry for a token is computed from that token and
the hidden state before it, so it depends only on the prefix, and is forked, truncated and saved with the rest.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.backends.common.batch_sampler import BatchSampler
from puna.backends.cpu.attention import get_key_spans, get_rope_positions
from puna.backends.cpu.context import LoweringContext
from puna.backends.cpu.kernels.copy_rows import CopyRowsArgs, copy_rows
from puna.backends.cpu.lowering import lower_ops, split_at_output_gather
from puna.backends.cpu.runner import CpuRunner
from puna.backends.interface import RunnerOptions, ScheduledSequence, SequenceOutput
from puna.formats.tensor import Tensor
from puna.graph.draft_head import FINAL_HIDDEN, PREVIOUS_HIDDEN, Concatenate, DraftHeadGraph
from puna.graph.ops import Linear, Op
from puna.jit import Isa
from puna.jit.records import PackedRecords

# The reduced LM head is used while it has nearly all recent tokens. It lacks most of those of other scripts than Latin.
_RECENT_TOKEN_COUNT = 32
_MAX_MISSING_TOKEN_COUNT = 3


class _HiddenStates(NamedTuple):
    end_position: int
    rows: NDArray[np.float32]  # of the positions just before `end_position`


class CpuDraftHeadRunner(CpuRunner):
    """A `ModelRunner` and a `DraftHeadRunner`."""

    def __init__(
        self, graph: DraftHeadGraph, tensors: Mapping[str, Tensor], options: RunnerOptions, isa: Isa | None = None
    ) -> None:
        self._target_graph = graph.target
        self._head = graph.head
        super().__init__(graph, tensors, options, isa)
        context = self._make_context(is_gathered=False)
        hidden_size = graph.buffer_widths[FINAL_HIDDEN]
        self._previous_hidden = context.get_buffer(PREVIOUS_HIDDEN)[:, :hidden_size]
        self._final_hidden = context.get_buffer(FINAL_HIDDEN)[:, :hidden_size]
        self._rope_positions = get_rope_positions(context)
        self._key_spans = get_key_spans(context)
        self._latest_states: dict[int, _HiddenStates] = {}  # by sequence id, for the output rows of its latest step
        self._draft_states: dict[int, NDArray[np.float32]] = {}  # by sequence id, from the latest draft step
        self._cache_programs: dict[bool, PackedRecords] = {}
        self._draft_programs: dict[tuple[bool, bool], PackedRecords] = {}
        lm_heads = [self._head.lm_head, *filter(None, [self._head.reduced_lm_head])]
        self._draft_logits = [self._get_logits(lm_head) for lm_head in lm_heads]
        self._draft_samplers = [BatchSampler(logits.shape[1], self._pool) for logits in self._draft_logits]
        # Lowering reads the head's norm weights, so corruption in one of them fails the load.
        self._get_draft_program(is_multi_token=False, is_reduced=False)

    def execute_model(self, batch: Sequence[ScheduledSequence]) -> list[SequenceOutput]:
        outputs = super().execute_model(batch)
        first_row = 0
        for scheduled in batch:
            end_row = first_row + len(scheduled.tokens)
            length = self._sequences[scheduled.sequence_id].length
            if self._head.cache_ops:
                previous_position = length - len(scheduled.tokens) - 1
                self._previous_hidden[first_row] = self._get_hidden_state(scheduled.sequence_id, previous_position)
                self._previous_hidden[first_row + 1 : end_row] = self._final_hidden[first_row : end_row - 1]
            rows = self._final_hidden[end_row - max(scheduled.output_count, 1) : end_row]
            self._latest_states[scheduled.sequence_id] = _HiddenStates(length, rows.copy())
            first_row = end_row
        if self._head.cache_ops:
            self._pool.run(self._get_cache_program(is_multi_token=first_row > 1))
        return outputs

    def execute_draft_head(self, batch: Sequence[ScheduledSequence]) -> list[SequenceOutput]:
        sequences = [self._sequences[scheduled.sequence_id] for scheduled in batch]
        lengths = [sequence.length for sequence in sequences]
        for row, (scheduled, sequence) in enumerate(zip(batch, sequences, strict=True)):
            draft_length = len(scheduled.history) - 1 - sequence.length
            assert len(scheduled.tokens) == scheduled.output_count == 1 and draft_length >= 0 and sequence.length
            is_allocated = self._cache.allocate_slots(sequence, draft_length + 1)
            assert is_allocated, "allocate_slots must succeed before execute_draft_head"
            if draft_length:
                self._previous_hidden[row] = self._draft_states[scheduled.sequence_id]
            else:
                self._previous_hidden[row] = self._get_hidden_state(scheduled.sequence_id, sequence.length - 1)
        # The batch places each token at its sequence's length: in the head's next slot, or else on the last key.
        for scheduled, sequence in zip(batch, sequences, strict=True):
            sequence.length = len(scheduled.history) - 1 if self._head.cache_ops else sequence.length - 1
        self._batch.write(batch, sequences)
        for sequence, length in zip(sequences, lengths, strict=True):
            sequence.length = length
        self._rope_positions[: len(batch), 0] = lengths
        self._key_spans[: len(batch)] = 1, 0  # from position 1 to the token's own
        is_reduced = self._suits_reduced_vocabulary(batch)
        self._pool.run(self._get_draft_program(len(batch) > 1, is_reduced))
        states = self._final_hidden[: len(batch)].copy()
        self._draft_states = {scheduled.sequence_id: state for scheduled, state in zip(batch, states, strict=True)}
        positions = [len(scheduled.history) for scheduled in batch]
        return self._draft_samplers[is_reduced].sample_batch(self._draft_logits[is_reduced], batch, positions)

    def free_sequence(self, sequence_id: int) -> None:
        self._latest_states.pop(sequence_id, None)
        super().free_sequence(sequence_id)

    def _split_forward_ops(self) -> tuple[tuple[Op, ...], tuple[Op, ...]]:
        return split_at_output_gather(self._target_graph)

    def _get_hidden_state(self, sequence_id: int, position: int) -> NDArray[np.float32] | float:
        """Return zero if the sequence's latest step did not output `position`, as at its start or after a fork."""
        states = self._latest_states.get(sequence_id)
        if states is None or not 0 < states.end_position - position <= len(states.rows):
            return 0.0
        state: NDArray[np.float32] = states.rows[position - states.end_position]
        return state

    def _suits_reduced_vocabulary(self, batch: Sequence[ScheduledSequence]) -> bool:
        if self._head.reduced_lm_head is None:
            return False
        size = self._draft_logits[1].shape[1]
        return all(
            sum(token >= size for token in scheduled.history[-_RECENT_TOKEN_COUNT:]) <= _MAX_MISSING_TOKEN_COUNT
            for scheduled in batch
        )

    def _get_logits(self, lm_head: Linear) -> NDArray[np.float32]:
        (buffer,) = lm_head.output_buffers
        return self._make_context(is_gathered=True).get_buffer(buffer)[:, : self._graph.buffer_widths[buffer]]

    def _get_cache_program(self, is_multi_token: bool) -> PackedRecords:
        if is_multi_token not in self._cache_programs:
            context = self._make_context(is_gathered=False, is_multi_token=is_multi_token)
            phases = list(_lower_head_ops(context, self._head.cache_ops))
            self._cache_programs[is_multi_token] = PackedRecords.concatenate(phases)
        return self._cache_programs[is_multi_token]

    def _get_draft_program(self, is_multi_token: bool, is_reduced: bool) -> PackedRecords:
        """Every token of a draft step is an output, so the LM head needs no gather."""
        key = is_multi_token, is_reduced
        if key not in self._draft_programs:
            lm_head = self._head.reduced_lm_head if is_reduced else self._head.lm_head
            assert lm_head is not None
            phases = list(_lower_head_ops(self._make_context(False, is_multi_token), self._head.ops))
            phases += lower_ops(self._make_context(True, is_multi_token), (lm_head,))
            self._draft_programs[key] = PackedRecords.concatenate(phases)
        return self._draft_programs[key]


def _lower_head_ops(context: LoweringContext, ops: tuple[Op, ...]) -> Iterator[PackedRecords]:
    for _, group in groupby(ops, key=lambda op: isinstance(op, Concatenate) and op):
        first_op, *other_ops = group
        if isinstance(first_op, Concatenate):
            yield from _lower_concatenate(context, first_op)
        else:
            yield from lower_ops(context, (first_op, *other_ops))


def _lower_concatenate(context: LoweringContext, op: Concatenate) -> Iterator[PackedRecords]:
    """Copy from left to right, since a copy may overrun its width by part of a vector."""
    target = context.get_buffer(op.target)
    column = 0
    for name in op.sources:
        source = context.get_buffer(name)
        width = context.buffer_widths[name]
        arguments = CopyRowsArgs.pack(
            source=source,
            source_stride=source.shape[1],
            source_rows=np.arange(context.rows.capacity, dtype=np.int64),
            target=target[:, column:],
            target_stride=target.shape[1],
            width=width,
        )
        yield context.make_row_phase(copy_rows.compile(context.isa), arguments, width)
        column += width
