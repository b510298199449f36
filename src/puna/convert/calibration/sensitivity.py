"""Measures the KL divergence that quantizing each tensor causes, and predicts it for every candidate type.

Running the whole model once per tensor would be too slow. Instead, each tensor is quantized alone to find the error
that it adds to its own layer's output. The errors of one op, such as the query, key and value projection, in a range of
layers are then added to a copy of the residual stream, which runs to the logits. Its KL divergence is divided among
them by their magnitudes.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from puna.convert.calibration.layerwise import Activations, Floats, LayerwiseModel, Samples, Stage, StageRunner
from puna.convert.calibration.statistics import collect_statistics
from puna.convert.quantize import QuantizedTensor, build_overflow_error
from puna.evaluation.metrics import compute_kl_divergences
from puna.formats.gguf import keys
from puna.formats.tensor import Tensor
from puna.graph.model_graph import HIDDEN
from puna.protocol import Progress
from puna.quant.dequantize import dequantize
from puna.quant.quantize import quantize
from puna.quant.types import GgmlType
from puna.store import ProgressCallback

_PROBE_TYPE = GgmlType.Q4_0
_PROBE_TOKEN_COUNT = 256
_PREFIX_TOKEN_COUNT = 4  # of a shortened sample: the attention sink
_MIN_PROBE_SAMPLE_COUNT = 4
_DEPTH_RANGE_COUNT = 3
_HEAD_BATCH_TOKENS = 64
_SAMPLED_ROW_RUNS = 8
_ROWS_PER_RUN = 8
_MAX_IMPORTANCE_RATIO = 16  # to the median column, when types are compared

_Probe = tuple[str, int]  # the role of an op's first matrix, and a depth range


def predict_divergences(
    model: LayerwiseModel, samples: Samples, candidates: Mapping[str, Sequence[GgmlType]], report: ProgressCallback
) -> dict[str, list[float]]:
    """Return, for each tensor of `candidates`, the KL divergence that each of its types would add to the model's."""
    names = {name for name, types in candidates.items() if len(types) > 1}
    measurement = _Measurement(model, _select_probe_samples(samples), names)
    measurement.run_probes(report)
    weight_counts = {name: math.prod(model.tensors[name].shape) for name in candidates}
    # A matrix that the graph does not run may still be used elsewhere, so it counts as typical, not as harmless.
    typical_rate = float(
        np.median([value / weight_counts[name] for name, value in measurement.divergences.items()] or 1)
    )
    predictions = {}
    for name, types in candidates.items():
        errors = [0.0] * len(types)
        if name in names:
            divergence = measurement.divergences.get(name, typical_rate * weight_counts[name])
            importance = measurement.importance.get(name)
            probe_error, *errors = _measure_errors(name, model.tensors[name], [_PROBE_TYPE, *types], importance)
            errors = [divergence * error / (probe_error or 1) for error in errors]
        predictions[name] = errors
    return predictions


def _select_probe_samples(samples: Samples) -> Samples:
    """A long sample loses its start, which in a chat is often a system prompt that every sample repeats."""
    max_length = _PROBE_TOKEN_COUNT // min(_MIN_PROBE_SAMPLE_COUNT, len(samples))
    stride = max(1, len(samples) // _MIN_PROBE_SAMPLE_COUNT)
    selected: list[Sequence[int]] = []
    for index in sorted(range(len(samples)), key=lambda index: index % stride):
        if sum(map(len, selected)) < _PROBE_TOKEN_COUNT:
            tokens = list(samples[index])
            del tokens[_PREFIX_TOKEN_COUNT : _PREFIX_TOKEN_COUNT + max(len(tokens) - max_length, 0)]
            selected.append(tokens)
    return selected


class _Measurement:
    def __init__(self, model: LayerwiseModel, samples: Samples, names: set[str]) -> None:
        self._model = model
        self._samples = samples
        self._names = names
        self._baseline: Activations = {}
        self._streams: dict[_Probe, Activations] = {}
        self._local_errors: dict[_Probe, dict[str, float]] = defaultdict(dict)
        self.importance: dict[str, Floats] = {}
        self.divergences: dict[str, float] = defaultdict(float)  # with the tensor in `_PROBE_TYPE`

    def run_probes(self, report: ProgressCallback) -> None:
        model = self._model
        layer_count = len(model.stages) - 1
        depths = [-1, *(index * _DEPTH_RANGE_COUNT // layer_count for index in range(layer_count))]
        status = "measuring sensitivity"
        for index, depth in enumerate(depths):
            report(Progress(status, total=len(depths) + 1, completed=index, unit="stages"))
            self._run_stage(index, depth)
        self._run_head()
        report(Progress(status, total=len(depths) + 1, completed=len(depths) + 1, unit="stages"))

    def _run_stage(self, index: int, depth: int) -> None:
        model = self._model
        stage = model.stages[index]
        inputs = self._baseline
        self._record_importance(stage, inputs)
        floats = self._dequantize_matrices(stage)
        with closing(StageRunner(model, stage, self._samples, floats)) as runner:
            self._baseline = runner.compute_activations(inputs)
            self._streams = {probe: runner.compute_activations(stream) for probe, stream in self._streams.items()}
        names_by_role = defaultdict(list)
        for name in filter(self._names.__contains__, stage.matrix_names):
            names_by_role[keys.split_layer_name(name)[1]].append(name)
        first_names = {matrix.weight: op.matrices[0].weight for op in stage.ops for matrix in op.matrices}
        for names in names_by_role.values():
            probe = keys.split_layer_name(first_names[names[0]])[1], depth
            replacements = floats | {name: self._make_probe_tensor(name) for name in names}
            outputs = model.run_stage(stage, self._samples, inputs, replacements)
            stream = self._streams.setdefault(probe, dict(self._baseline))
            for buffer in stage.output_buffers:
                stream[buffer] = stream[buffer] + (outputs[buffer] - self._baseline[buffer])
            hidden = self._baseline[HIDDEN]
            error = np.mean(np.square(outputs[HIDDEN] - hidden).sum(axis=1) / (np.square(hidden).sum(axis=1) + 1e-30))
            self._local_errors[probe] |= dict.fromkeys(names, float(error) / len(names) + 1e-30)

    def _run_head(self) -> None:
        model = self._model
        head = model.head
        self._record_importance(head, self._baseline)
        floats = self._dequantize_matrices(head)
        token_count = len(self._baseline[HIDDEN])
        # The head's ops are row-wise, so it can run on any rows, few enough that their logits are small.
        rows = np.resize(np.arange(token_count), -(-token_count // _HEAD_BATCH_TOKENS) * _HEAD_BATCH_TOKENS)
        batches = rows.reshape(-1, _HEAD_BATCH_TOKENS)
        placeholder = [[0] * _HEAD_BATCH_TOKENS]

        def compute_logits(runner: StageRunner, stream: Activations, batch: NDArray[np.intp]) -> Floats:
            logits = runner.compute_activations({HIDDEN: stream[HIDDEN][batch]})[model.graph.output_buffer]
            logits -= logits.max(axis=1, keepdims=True)
            return logits

        probes = {name: self._make_probe_tensor(name) for name in head.matrix_names if name in self._names}
        with (
            closing(StageRunner(model, head, placeholder, floats)) as runner,
            closing(StageRunner(model, head, placeholder, floats | probes)) as quantized_runner,
        ):
            runs = [(runner, stream, self._local_errors[probe]) for probe, stream in self._streams.items()]
            runs.append((quantized_runner, self._baseline, dict.fromkeys(probes, 1.0)))
            for batch in batches:
                expected = compute_logits(runner, self._baseline, batch)
                for run_runner, stream, local_errors in runs:
                    divergence = compute_kl_divergences(expected, compute_logits(run_runner, stream, batch)).sum()
                    for name, error in local_errors.items():
                        self.divergences[name] += float(divergence) / len(rows) * error / sum(local_errors.values())

    def _record_importance(self, stage: Stage, inputs: Activations) -> None:
        copies = {buffer: values.copy() for buffer, values in inputs.items()}
        statistics = collect_statistics(self._model, stage, self._samples, copies)
        self.importance |= {name: entry.importance for name, entry in statistics.items()}

    def _dequantize_matrices(self, stage: Stage) -> dict[str, Tensor]:
        """A quantized matmul also rounds its inputs, which would add noise to every stream."""
        tensors = self._model.tensors
        names = [name for name in stage.matrix_names if tensors[name].type.block_weights > 1]
        return {name: QuantizedTensor(name, tensors[name], GgmlType.F16, None) for name in names}

    def _make_probe_tensor(self, name: str) -> Tensor:
        return QuantizedTensor(name, self._model.tensors[name], _PROBE_TYPE, self.importance.get(name))


def _measure_errors(name: str, tensor: Tensor, types: Sequence[GgmlType], importance: Floats | None) -> list[float]:
    """Return the importance-weighted squared error of a sample of `tensor`'s rows in each of `types`."""
    run_length = min(_ROWS_PER_RUN, tensor.row_count)
    starts = np.linspace(0, tensor.row_count - run_length, _SAMPLED_ROW_RUNS, dtype=int).tolist()
    values = np.concatenate([tensor.read_floats(start, run_length) for start in starts])
    weights = np.ones(values.shape[1], np.float32) if importance is None else importance.mean(axis=0)
    # A few tokens' massive activations can give one column nearly all the importance. A type with offsets fits that
    # column exactly, which says nothing about its error for the other tokens.
    weights = np.minimum(weights, _MAX_IMPORTANCE_RATIO * np.median(weights))
    errors: list[float] = []
    for type in types:
        if type.block_weights == 1 or (type is tensor.type and errors):
            errors.append(0.0)
            continue
        try:
            rows = quantize(type, GgmlType.F32, values.view(np.uint8), weights)
        except OverflowError:
            raise build_overflow_error(name, tensor, type) from None
        errors.append(float((np.square(dequantize(type, rows) - values) @ weights).sum()))
    return errors
