"""Collects a vision tower's ops into stages, and validates the tensors that they name."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from puna.errors import ModelFileError
from puna.formats.tensor import Tensor
from puna.graph.model_graph import HIDDEN
from puna.graph.ops import Activation, Elementwise, GatedActivation, Linear, LinearWeight, Norm, Normalize
from puna.graph.vision import Clamp, StageInput, VisionStage
from puna.models.builder import GraphBuilder, make_unexpected_tensors_error
from puna.models.families import LLAMA
from puna.models.layers.activation import parse_activation
from puna.models.vision.config import EPSILON, VisionConfig, get_tower_metadata

QUICK_GELU = "quick_gelu"

_QUICK_GELU_FACTOR = 1.702
_AUDIO_PREFIXES = ("a.", "mm.a.")


class TowerBuilder(GraphBuilder):
    def __init__(self, config: VisionConfig, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        tower = config.tower
        family = replace(
            LLAMA,
            architecture=tower.projector_type,
            use_layer_norm=tower.use_layer_norm,
            requires_norm_biases=tower.use_layer_norm,
        )
        self.graph_tensors = dict(tensors)  # with a view in place of each tensor that is not stored as a matrix
        super().__init__(get_tower_metadata(metadata), self.graph_tensors, family)
        self.config = config
        self.tower = tower
        self.stages: list[VisionStage] = []

    @property
    def epsilon(self) -> float:
        return self.hparams.get_positive_float(EPSILON, self.tower.epsilon)

    def end_stage(
        self,
        input: StageInput = StageInput.PATCHES,
        source: str = HIDDEN,
        target: str = HIDDEN,
        output_index: int | None = None,
        is_windowed: bool = False,
    ) -> None:
        """Make a stage of the ops that were added since the previous one."""
        self.stages.append(VisionStage(input, source, tuple(self.ops), target, output_index, is_windowed))
        self.ops = []

    def require_linear(self, stem: str, *shape: int, rows: range | None = None) -> LinearWeight:
        if self.tower.has_biases and stem.startswith("v.blk."):
            self.require_tensor(f"{stem}.bias", *shape[:-1])
        return super().require_linear(stem, *shape, rows=rows)

    def get_row_count(self, stem: str) -> int:
        return self.get_shape(f"{stem}.weight")[0]

    def add_linear(
        self,
        source: str,
        outputs: Sequence[tuple[str, LinearWeight]],
        norm: Norm | None = None,
        accumulate: bool = False,
    ) -> None:
        """Add a `Linear`. If its matrices have clipping bounds, clamp the input and the output of each."""
        if accumulate or not any(self._has_bounds(matrix) for _, matrix in outputs):
            self.add_ops(Linear(source, tuple(outputs), norm, accumulate=accumulate))
            return
        width = self.buffer_widths[source]
        if norm:
            normed = self.declare_buffer("normed", width)
            self.add_ops(Normalize(source, normed, norm))
            source = normed
        clamped = self.declare_buffer("clamped", width)
        for target, matrix in outputs:
            self.add_ops(
                Clamp(source, clamped, *self._read_bounds(matrix, "input")),
                Linear(clamped, ((target, matrix),)),
                Clamp(target, target, *self._read_bounds(matrix, "output")),
            )

    def add_activation(
        self, source: str, norm: Norm | None, up_stem: str, activation_name: str, gate_stem: str | None = None
    ) -> str:
        """Add the first half of an MLP, and return its buffer."""
        shape = self.get_row_count(up_stem), self.buffer_widths[source]
        up = self.require_linear(up_stem, *shape)
        gate = self.require_linear(gate_stem, *shape) if gate_stem else None
        activated = self.declare_buffer("activated", shape[0])
        # x * sigmoid(k * x) is silu(k * x) / k.
        is_quick_gelu = activation_name == QUICK_GELU
        factor = _QUICK_GELU_FACTOR if is_quick_gelu else 1.0
        activation = Activation.SILU if is_quick_gelu else parse_activation(activation_name, self.hparams.origin)
        if not is_quick_gelu and not self._has_bounds(up):
            self.add_ops(GatedActivation(source, activated, up, activation, gate, norm))
            return activated
        multiplier = self.declare_buffer("up", shape[0]) if gate else None
        self.add_linear(
            source, [(activated, gate), (multiplier, up)] if gate and multiplier else [(activated, up)], norm
        )
        self.add_ops(Elementwise(activated, activated, activation, factor, 1 / factor, multiplier))
        return activated

    def require_all_used(self) -> None:
        unused = [name for name in self.tensors.keys() - self._used_tensors if not name.startswith(_AUDIO_PREFIXES)]
        if unused:
            raise make_unexpected_tensors_error(self.hparams.origin, self.tower.projector_type, unused)

    def _has_bounds(self, matrix: LinearWeight) -> bool:
        return matrix.weight.removesuffix("weight") + "input_max" in self.tensors

    def _read_bounds(self, matrix: LinearWeight, side: str) -> tuple[float, float]:
        """Return the clipping bounds of a matrix's `input` or `output`. They may be infinite."""
        stem = matrix.weight.removesuffix(".weight")
        low, high = (self.read_scalar(f"{stem}.{side}_{bound}") for bound in ("min", "max"))
        return low, high

    def read_scalar(self, name: str) -> float:
        value = float(self.tensors[self.require_tensor(name, 1)].read_floats().item())
        if math.isnan(value):
            raise ModelFileError(f"{self.hparams.origin}: tensor {name} is NaN. Fetch the file again.")
        return value
