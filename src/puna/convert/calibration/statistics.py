"""Collects the second moments of each matrix's inputs: their diagonal, the importance, and optionally the Hessian."""

from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from puna.convert.calibration.layerwise import Activations, Floats, LayerwiseModel, Samples, Stage, StageRunner
from puna.convert.imatrix import normalize_importance
from puna.graph.ops import Elementwise, GatedActivation, Linear, MoE, Normalize, Op
from puna.protocol import Progress
from puna.store import ProgressCallback

_MAX_SEGMENT_WIDTH = 4096  # a wider input's Hessian is approximated by diagonal blocks
_MAX_HESSIAN_BYTES = 512 << 20  # per stage
_SEGMENT_ALIGNMENT = 256  # the largest block size
_ROWS_PER_TASK = 192  # of a Hessian


class InputStatistics:
    """Sums over the inputs of a matrix. `square_sums` and `counts` have one row per expert."""

    def __init__(self, width: int, expert_count: int = 1, segment_width: int = 0) -> None:
        """With a `segment_width`, also sum the outer products within column segments of at most that width."""
        self.square_sums = np.zeros((expert_count, width))
        self.counts = np.zeros(expert_count, np.int64)
        self.segments: list[slice] = []
        if segment_width:
            segment_count = -(-width // segment_width)
            step = -(-width // (segment_count * _SEGMENT_ALIGNMENT)) * _SEGMENT_ALIGNMENT
            self.segments = [slice(*bounds) for bounds in pairwise([*range(0, width, step), width])]
        # Each task's rows are summed only up to the end of their diagonal block, because a Hessian is symmetric.
        self._lower_sums = [np.zeros((columns.stop - columns.start,) * 2, np.float32) for columns in self.segments]

    @property
    def importance(self) -> Floats:
        return normalize_importance(self.square_sums)

    def add_inputs(self, inputs: Floats, expert: int = 0) -> None:
        self.square_sums[expert] += np.einsum("ij,ij->j", inputs, inputs)
        self.counts[expert] += len(inputs)

    def submit_outer_products(self, inputs: Floats, pool: Executor) -> list[Future[None]]:
        """Add `inputs` to the Hessians. They must not change until the returned futures are done."""

        def add_rows(sums: Floats, segment: Floats, start: int) -> None:
            stop = start + _ROWS_PER_TASK
            sums[start:stop, :stop] += segment[:, start:stop].T @ segment[:, :stop]

        return [
            pool.submit(add_rows, sums, inputs[:, columns], start)
            for columns, sums in zip(self.segments, self._lower_sums, strict=True)
            for start in reversed(range(0, len(sums), _ROWS_PER_TASK))
        ]

    def build_hessian(self, segment_index: int) -> Floats:
        hessian = self._lower_sums[segment_index].copy()
        for start in range(_ROWS_PER_TASK, len(hessian), _ROWS_PER_TASK):
            rows = slice(start, start + _ROWS_PER_TASK)
            hessian[:start, rows] = hessian[rows, :start].T
        return hessian

    def add_expert_inputs(self, inputs: Floats, experts: NDArray[np.int64], rows: NDArray[np.int64]) -> None:
        """For each index i, expert `experts[i]` receives `inputs[rows[i]]`."""
        for expert in np.unique(experts).tolist():
            self.add_inputs(inputs[rows[experts == expert]], expert)


def iterate_statistics(
    model: LayerwiseModel, samples: Samples, report: ProgressCallback, hessian_pool: Executor | None = None
) -> Iterator[dict[str, InputStatistics]]:
    """Yield each stage's statistics by tensor name. Matrices with one input share an object.

    Hessians are summed only if there is a `hessian_pool` to do it.
    """
    stages = [*model.stages, model.head]
    # The embedding is only looked up, so its size says nothing about its duration.
    sizes = [0, *map(model.count_weight_bytes, stages[1:])]
    status = f"calibrating on {sum(map(len, samples)):,} tokens"
    activations: Activations = {}
    for index, stage in enumerate(stages):
        report(Progress(status, total=sum(sizes), completed=sum(sizes[:index])))
        yield collect_statistics(model, stage, samples, activations, hessian_pool)
    report(Progress(status, total=sum(sizes), completed=sum(sizes)))


def collect_statistics(
    model: LayerwiseModel,
    stage: Stage,
    samples: Samples,
    activations: Activations,
    hessian_pool: Executor | None = None,
) -> dict[str, InputStatistics]:
    """Run `stage` and update `activations` in place. For the head, nothing is updated and no logits are computed."""
    ops: list[Op] = []
    taps: dict[str, Linear | GatedActivation | MoE] = {}  # each matmul, by the name of a buffer that keeps its input
    for op in stage.ops:
        if isinstance(op, Linear | GatedActivation | MoE):
            buffer = f"input {len(taps)}"
            taps[buffer] = op
            ops.append(Normalize(op.source, buffer, op.norm) if op.norm else Elementwise(op.source, buffer))
        if model.graph.output_buffer not in op.output_buffers:
            ops.append(op)
    widths = {buffer: model.graph.buffer_widths[op.source] for buffer, op in taps.items()}
    segment_width = _choose_segment_width(list(widths.values())) if hessian_pool else 0
    statistics: dict[str, InputStatistics] = {}
    # The runner keeps the routing of only its last MoE op. No family has two in a stage.
    moe_ops = [op for op in taps.values() if isinstance(op, MoE)][-1:]
    taps = {buffer: op for buffer, op in taps.items() if not isinstance(op, MoE) or op in moe_ops}
    for buffer, op in taps.items():
        if isinstance(op, MoE):
            expert_count, _, intermediate_size = model.tensors[op.down.weight].shape
            shared = InputStatistics(widths[buffer], expert_count)
            statistics[op.down.weight] = InputStatistics(intermediate_size, expert_count)
        else:
            shared = InputStatistics(widths[buffer], segment_width=segment_width)
        statistics = {matrix.weight: shared for matrix in op.matrices} | statistics
    tapped = replace(stage, ops=tuple(ops), output_buffers=() if stage is model.head else stage.output_buffers)
    token_count = sum(map(len, samples))
    with closing(StageRunner(model, tapped, samples, extra_widths=widths)) as runner:
        for rows in runner.iterate_batches(activations):
            for buffer, values in runner.read_outputs(rows).items():
                if buffer not in activations:
                    activations[buffer] = np.empty((token_count, values.shape[1]), np.float32)
                activations[buffer][rows] = values
            futures: list[Future[None]] = []
            for buffer, op in reversed(taps.items()):  # the widest input is usually the last
                inputs = runner.cpu_runner.get_intermediate(buffer, rows.stop - rows.start)
                if not isinstance(op, MoE):
                    entry = statistics[op.matrices[0].weight]
                    if hessian_pool:
                        futures += entry.submit_outer_products(inputs, hessian_pool)
                    entry.add_inputs(inputs)
                    continue
                experts, slots, activated = runner.cpu_runner.get_expert_activations(op, len(inputs))
                statistics[op.up.weight].add_expert_inputs(inputs, experts, np.arange(len(experts)) // op.top_k)
                statistics[op.down.weight].add_expert_inputs(activated, experts, slots)
            for future in futures:
                future.result()
    return statistics


def _choose_segment_width(widths: list[int]) -> int:
    segment_width = _MAX_SEGMENT_WIDTH
    while segment_width > _SEGMENT_ALIGNMENT:
        if sum(4 * width * min(width, segment_width) for width in widths) <= _MAX_HESSIAN_BYTES:
            break
        segment_width //= 2
    return segment_width
