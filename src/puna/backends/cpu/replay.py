"""Rolls back rejected draft tokens on recurrent layers, without a copy of the state for each token.

A step that verifies drafts saves the state before the first draft token, and logs each recurrent op's input rows for
the draft tokens. A rollback restores that state, and reruns only the recurrent ops on the accepted tokens' rows.

This works for any op with a `RecurrentStateSpec` whose kernels write the snapshot in `RecurrentStatePointers`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from puna.backends.cpu.context import LoweringContext
from puna.backends.cpu.kernels.batch_layout import get_row_stride
from puna.backends.cpu.kernels.copy_rows import CopyRowsArgs, copy_rows
from puna.backends.cpu.lowering import lower_ops
from puna.backends.interface import ScheduledSequence
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import Op
from puna.graph.state import RecurrentStateSpec
from puna.jit.memory import allocate_array
from puna.jit.pool import ThreadPool, make_phase
from puna.jit.records import PackedRecords
from puna.kv_cache.paged import SequenceState
from puna.kv_cache.recurrent import HybridKVCache, RecurrentSequenceState


def list_recurrent_ops(graph: ModelGraph) -> list[Op]:
    return [op for op in graph.ops if isinstance(op.state_spec, RecurrentStateSpec)]


def get_log_row_floats(graph: ModelGraph) -> int:
    """Return the size of one draft token's inputs to all recurrent ops."""
    return sum(
        get_row_stride(graph.buffer_widths[buffer]) for op in list_recurrent_ops(graph) for buffer in op.input_buffers
    )


class ReplayLog:
    """The draft tokens of the latest step. `context` is the runner's, for the ops on all tokens."""

    def __init__(self, graph: ModelGraph, cache: HybridKVCache, context: LoweringContext) -> None:
        self._cache = cache
        self._context = context
        capacity = context.batch.outputs.capacity  # every draft token has an output row
        self._log = allocate_array((capacity, get_log_row_floats(graph)), np.float32, use_huge_pages=True)
        self._columns: dict[Op, list[int]] = {}  # in `_log`, of each of an op's input buffers
        column = 0
        for op in list_recurrent_ops(graph):
            self._columns[op] = []
            for buffer in op.input_buffers:
                self._columns[op].append(column)
                column += get_row_stride(graph.buffer_widths[buffer])
        # The operands of the copy phases, which either save rows to the log or restore them from it.
        self._row_count = np.zeros(1, np.int64)
        self._source_rows = np.zeros(capacity, np.int64)
        self._entries: dict[SequenceState, tuple[int, Sequence[int]]] = {}  # the first log row, and the draft tokens

    def lower_logged_ops(self, context: LoweringContext, ops: tuple[Op, ...]) -> list[PackedRecords]:
        """Lower `ops`, with phases that log the inputs of each recurrent op before it runs."""
        phases = []
        start = 0
        for index, op in enumerate(ops):
            if op in self._columns:
                phases += lower_ops(context, ops[start:index])
                phases += self._lower_copies(op, is_restore=False)
                start = index
        return phases + lower_ops(context, ops[start:])

    def begin_step(self, batch: Sequence[ScheduledSequence], sequences: Sequence[SequenceState]) -> None:
        """Select the rows of `batch` to log: each sequence's tokens from its `rollback_length` on."""
        self._entries.clear()
        rows: list[int] = []
        end_row = 0
        for scheduled, sequence in zip(batch, sequences, strict=True):
            assert isinstance(sequence, RecurrentSequenceState)
            end_row += len(scheduled.tokens)
            verified_count = sequence.rollback_length - sequence.length
            if 0 < verified_count < len(scheduled.tokens):
                draft = scheduled.tokens[verified_count:]
                self._entries[sequence] = len(rows), draft
                rows += range(end_row - len(draft), end_row)
        self._select_rows(rows)

    def roll_back(self, sequence: SequenceState, length: int, pool: ThreadPool) -> bool:
        """Truncate `sequence` to `length` and return True, if that is the position of one of its logged tokens."""
        assert isinstance(sequence, RecurrentSequenceState)
        first_row, draft = self._entries.get(sequence, (0, ()))
        accepted_count = length - sequence.rollback_length
        if sequence.rollback_state is None or not 0 <= accepted_count < len(draft):
            return False
        del self._entries[sequence]
        self._cache.restore_rollback_state(sequence, length)
        if accepted_count:
            self._select_rows(range(first_row, first_row + accepted_count))
            sequence.length -= accepted_count
            self._context.batch.write([ScheduledSequence(0, draft[:accepted_count])], [sequence])
            pool.run(self._replay_program)
            sequence.length = length
        return True

    @cached_property
    def _replay_program(self) -> PackedRecords:
        context = replace(self._context, computed_rope_tables=set())
        phases: list[PackedRecords] = []
        for op in self._columns:
            phases += self._lower_copies(op, is_restore=True)
            phases += lower_ops(context, (op,))
        return PackedRecords.concatenate(phases)

    def _select_rows(self, rows: Sequence[int]) -> None:
        self._row_count[0] = len(rows)
        self._source_rows[: len(rows)] = rows

    def _lower_copies(self, op: Op, is_restore: bool) -> Iterator[PackedRecords]:
        kernel = copy_rows.compile(self._context.isa)
        for name, column in zip(op.input_buffers, self._columns[op], strict=True):
            buffer = self._context.get_buffer(name)
            log = self._log[:, column:]
            source, target = (log, buffer) if is_restore else (buffer, log)
            arguments = CopyRowsArgs.pack(
                source=source,
                source_stride=source.strides[0] // source.itemsize,
                source_rows=self._source_rows,
                target=target,
                target_stride=target.strides[0] // target.itemsize,
                width=self._context.buffer_widths[name],
            )
            yield make_phase(kernel, arguments, self._row_count, grain=len(self._log))
