"""Runs a model stage by stage on all samples, so that only one layer's weights are in memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu.calibration_runner import CalibrationRunner
from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.checkpoint import Checkpoint
from puna.errors import InferenceError
from puna.formats.tensor import Tensor
from puna.graph.liveness import find_live_buffers
from puna.graph.model_graph import HIDDEN, ModelGraph
from puna.graph.ops import GatherOutputs, Op
from puna.graph.partition import LayerPartitioner
from puna.models.build import build_graph
from puna.quant.types import GgmlType

Floats = NDArray[np.float32]
Activations = dict[str, Floats]  # by buffer name, with one row per token of all samples
Samples = Sequence[Sequence[int]]

_MAX_BATCH_TOKENS = 2048
_MAX_BATCH_BYTES = 256 << 20  # of activation buffers
_UNLIMITED_CACHE_BYTES = 1 << 40  # a sequence is freed after its only step


@dataclass(frozen=True)
class Stage:
    """The embedding, the output head, or a layer. Layers that share a KV cache are one stage."""

    ops: tuple[Op, ...]
    output_buffers: tuple[str, ...]  # those that it writes and later stages read

    @property
    def matrix_names(self) -> list[str]:
        return list(dict.fromkeys(matrix.weight for op in self.ops for matrix in op.matrices))


class LayerwiseModel:
    """The model of `checkpoint`, with its LoRA weights merged. It always runs on the CPU."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.origin = checkpoint.origin
        self.tensors = dict(checkpoint.tensors)
        for name, lora in checkpoint.lora_weights.items():
            self.tensors[name] = lora.merge_into(self.tensors[name], self.tensors[name].type is GgmlType.F32)
        self.graph = build_graph(checkpoint.metadata, self.tensors)
        ops = [op for op in self.graph.ops if not isinstance(op, GatherOutputs)]
        layer_indices = [op.layer_index for op in ops]
        head_start = 1 + max(index for index, layer in enumerate(layer_indices) if layer is not None)
        starts = [layer_indices.index(layer) for layer in LayerPartitioner(self.graph).split_points]
        self.stages = []
        for start, stop in pairwise([0, *starts, head_start]):
            written = {buffer for op in ops[start:stop] for buffer in op.output_buffers}
            live = tuple(buffer for buffer in find_live_buffers(ops[stop:]) if buffer in written)
            self.stages.append(Stage(tuple(ops[start:stop]), live))
        self.head = Stage(tuple(ops[head_start:]), (self.graph.output_buffer,))

    def count_weight_bytes(self, stage: Stage) -> int:
        return sum(self.tensors[name].nbytes for name in stage.matrix_names)

    def run_stage(
        self, stage: Stage, samples: Samples, inputs: Activations, replacements: Mapping[str, Tensor]
    ) -> Activations:
        """Load `stage` with `replacements` for some of its tensors, and return the activations after it."""
        with closing(StageRunner(self, stage, samples, replacements)) as runner:
            return runner.compute_activations(inputs)


class StageRunner:
    """Holds one stage's weights. `extra_widths` declares buffers that the caller has added to the stage's ops."""

    def __init__(
        self,
        model: LayerwiseModel,
        stage: Stage,
        samples: Samples,
        replacements: Mapping[str, Tensor] | None = None,
        extra_widths: Mapping[str, int] | None = None,
    ) -> None:
        self._origin = model.origin
        self._stage = stage
        self._samples = samples
        self._input_buffers = find_live_buffers(stage.ops)
        widths = {**model.graph.buffer_widths, **(extra_widths or {})}
        graph: ModelGraph = replace(
            model.graph, ops=(*stage.ops, GatherOutputs(())), buffer_widths=widths, output_buffer=HIDDEN
        )
        token_bytes = 4 * sum(widths[buffer] for buffer in {name for op in stage.ops for name in op.output_buffers})
        batch_size = min(_MAX_BATCH_TOKENS, _MAX_BATCH_BYTES // token_bytes, sum(map(len, samples)))
        self._batch_size = max(batch_size, *map(len, samples))
        options = RunnerOptions(_UNLIMITED_CACHE_BYTES, self._batch_size, max_output_rows=1)
        self.cpu_runner = CalibrationRunner(graph, {**model.tensors, **(replacements or {})}, options)

    def compute_activations(self, inputs: Activations) -> Activations:
        activations = dict(inputs)
        batches = [self.read_outputs(rows) for rows in self.iterate_batches(inputs)]
        for buffer in self._stage.output_buffers:
            activations[buffer] = np.concatenate([batch[buffer] for batch in batches])
        return activations

    def iterate_batches(self, inputs: Activations) -> Iterator[slice]:
        """Run each batch of samples and yield its rows. The runner's buffers hold its results until the next one."""
        runner = self.cpu_runner
        first_row = 0
        for samples in self._split_into_batches():
            token_count = sum(map(len, samples))
            rows = slice(first_row, first_row + token_count)
            batch = [ScheduledSequence(runner.create_sequence(), tokens) for tokens in samples]
            for buffer in self._input_buffers:
                runner.get_intermediate(buffer, token_count)[:] = inputs[buffer][rows]
            runner.execute_model(batch)
            for scheduled in batch:
                runner.free_sequence(scheduled.sequence_id)
            yield rows
            first_row = rows.stop

    def read_outputs(self, rows: slice) -> Activations:
        """Return copies of the stage's output buffers for the current batch, which has `rows`."""
        outputs = {
            buffer: self.cpu_runner.get_intermediate(buffer, rows.stop - rows.start).copy()
            for buffer in self._stage.output_buffers
        }
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise InferenceError(
                f"{self._origin}: its activations are not finite on the calibration text. "
                "Run `puna check` to detect corruption."
            )
        return outputs

    def close(self) -> None:
        self.cpu_runner.close()

    def _split_into_batches(self) -> Iterator[Samples]:
        batch: list[Sequence[int]] = []
        for tokens in self._samples:
            if sum(map(len, batch)) + len(tokens) > self._batch_size:
                yield batch
                batch = []
            batch.append(tokens)
        yield batch
