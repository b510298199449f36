"""Collects a graph's ops, and validates the presence and shape of every tensor that they name."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.errors import ModelFileError, UnsupportedError
from puna.formats.gguf import keys
from puna.formats.tensor import Tensor
from puna.graph.model_graph import HIDDEN
from puna.graph.ops import LinearWeight, Norm, Op
from puna.graph.state import KVCacheSpec, RecurrentStateSpec
from puna.models.families import get_family
from puna.models.family import Family
from puna.models.hparams import HParams

# Tensors of vision towers, audio towers and MTP heads, which the text model does not use.
NON_TEXT_PREFIXES = ("v.", "vision_tower.", "mm.", "a.", "mtp.")


def get_origin(tensors: Mapping[str, Tensor]) -> str:
    return next((tensor.origin for tensor in tensors.values()), "the model")


def make_unexpected_tensors_error(origin: str, architecture: str, names: Collection[str]) -> UnsupportedError:
    listed = ", ".join(sorted(names)[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
    return UnsupportedError(
        f"{origin}: unexpected tensors for architecture {architecture!r}: {listed}. Ignoring them would give "
        "incorrect output, so this variant is not supported. Choose another model."
    )


class GraphBuilder:
    def __init__(
        self, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], family: Family | None = None
    ) -> None:
        """`require_*` and `find_tensor` mark a tensor as used; `require_all_used` rejects the others."""
        self.hparams = HParams(metadata, get_origin(tensors))
        self.family = family or get_family(self.hparams)
        self.tensors = tensors
        self.hidden_size = self.hparams.hidden_size
        self.ops: list[Op] = []
        self.layer_index: int | None = None  # of the ops that are added next
        self.buffer_widths = {HIDDEN: self.hidden_size}
        self._used_tensors: set[str] = set()

    def add_ops(self, *ops: Op) -> None:
        self.ops += [replace(op, layer_index=self.layer_index) for op in ops]

    def declare_buffer(self, name: str, width: int) -> str:
        """Return the name of a buffer of `width` floats. Layers that declare the same name and width share it."""
        if self.buffer_widths.get(name, width) != width:
            name = f"{name}{width}"
        self.buffer_widths[name] = width
        return name

    def count_kv_caches(self) -> int:
        """Return the `cache_index` for a new cache."""
        return len({op.state_spec.cache_index for op in self.ops if isinstance(op.state_spec, KVCacheSpec)})

    def count_recurrent_states(self) -> int:
        """Return the `state_index` for a new state."""
        return sum(isinstance(op.state_spec, RecurrentStateSpec) for op in self.ops)

    def has_weight(self, stem: str) -> bool:
        return f"{stem}.weight" in self.tensors

    def get_shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise ModelFileError(
                f"{self.hparams.origin}: tensor {name} is missing, and a {self.family.architecture} model needs it. "
                "The model is incomplete; fetch or convert it again."
            )
        return self.tensors[name].shape

    def require_tensor(self, name: str, *shape: int) -> str:
        actual_shape = self.get_shape(name)
        # GGUF writers differ in whether they keep axes of length 1.
        if _squeeze_shape(actual_shape) != _squeeze_shape(shape) or actual_shape[-1:] != shape[-1:] or 0 in shape:
            raise ModelFileError(
                f"{self.tensors[name].origin}: tensor {name} has shape {actual_shape}, but the hyperparameters imply "
                f"{shape}. The weights and the config are from different models; fetch or convert the model again."
            )
        self._used_tensors.add(name)
        return name

    def find_tensor(self, name: str, *shape: int) -> str | None:
        return self.require_tensor(name, *shape) if name in self.tensors else None

    def read_values(self, name: str, length: int) -> NDArray[np.float64]:
        """Read a vector of `length` finite values, for use as constants in the graph."""
        tensor = self.tensors[self.require_tensor(name, length)]
        values = tensor.read_floats().reshape(-1).astype(np.float64)
        if not np.isfinite(values).all():
            raise ModelFileError(f"{tensor.origin}: tensor {name} holds a NaN or an infinity. Fetch the file again.")
        return values

    def require_linear(self, stem: str, *shape: int, rows: range | None = None) -> LinearWeight:
        weight = self.require_tensor(f"{stem}.weight", *shape)
        return LinearWeight(weight, self.find_tensor(f"{stem}.bias", *shape[:-1]), rows)

    def require_fused_linear(
        self, stem: str, output_sizes: list[int], input_size: int, expert_axes: tuple[int, ...] = ()
    ) -> list[LinearWeight]:
        """Return the matrices that a fused tensor concatenates along its output axis."""
        shape = (*expert_axes, sum(output_sizes), input_size)
        row_bounds = pairwise(accumulate(output_sizes, initial=0))
        return [self.require_linear(stem, *shape, rows=range(start, stop)) for start, stop in row_bounds]

    def require_projections(
        self, prefix: str, fused_name: str, row_counts: Mapping[str, int], input_size: int
    ) -> list[LinearWeight]:
        """Return the matrices in `row_counts`, which llama.cpp's converter may have concatenated into `fused_name`."""
        if self.has_weight(f"{prefix}.{fused_name}"):
            return self.require_fused_linear(f"{prefix}.{fused_name}", list(row_counts.values()), input_size)
        return [self.require_linear(f"{prefix}.{name}", count, input_size) for name, count in row_counts.items()]

    def require_norm(self, stem: str, *shape: int) -> Norm:
        shape = shape or (self.hidden_size,)
        weight = self.require_tensor(f"{stem}.weight", *shape)
        get_bias = self.require_tensor if self.family.requires_norm_biases else self.find_tensor
        bias = get_bias(f"{stem}.bias", *shape)
        return Norm(self.epsilon, weight, bias, self.family.use_layer_norm)

    @property
    def epsilon(self) -> float:
        infix = "" if self.family.use_layer_norm else "_rms"
        return self.hparams.get_positive_float(f"attention.layer_norm{infix}_epsilon")

    @property
    def residual_scale(self) -> float:
        """Multiplies each block's output before it is added to the residual stream."""
        return self.hparams.get_float("residual_scale", 0.0) or 1.0

    def ignore_tensors(self, *names: str) -> None:
        self._used_tensors.update(name for name in names if name in self.tensors)

    def require_all_used(self) -> None:
        mtp_layers = range(self.hparams.layer_count, self.hparams.get_int(keys.BLOCK_COUNT))
        unused = [
            name
            for name in self.tensors
            if name not in self._used_tensors
            and not name.startswith(NON_TEXT_PREFIXES)
            and keys.parse_layer_index(name) not in mtp_layers
        ]
        if unused:
            raise make_unexpected_tensors_error(self.hparams.origin, self.family.architecture, unused)

    def require_consistent_biases(self) -> None:
        """Biases are optional, but a bias that only some layers have is reported as missing from the others."""
        local_names = {keys.split_layer_name(name)[1] for name in self._used_tensors}
        for name in sorted(self._used_tensors):
            if name.endswith(".weight"):
                bias_name = name.removesuffix("weight") + "bias"
                if keys.split_layer_name(bias_name)[1] in local_names:
                    self.get_shape(bias_name)  # raises if the bias is missing


def _squeeze_shape(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
