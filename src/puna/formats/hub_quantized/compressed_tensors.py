"""Decodes compressed-tensors, and transformers' FP8 layout, which differs from its FP8 only in the scales' names."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np

from puna.formats import views
from puna.formats.hub_quantized.codes import FP4_VALUES, FP8_VALUES, read_values, unpack_bits
from puna.formats.hub_quantized.ggml_blocks import repack_mxfp4
from puna.formats.hub_quantized.pending import PendingTensors, make_unsupported_method_error
from puna.formats.hub_quantized.scaled_weight import ScaledWeight, Values, find_group_size, read_column_groups
from puna.formats.hub_tensor import HubTensor
from puna.formats.tensor import Tensor
from puna.formats.views import Floats

_FORMATS = (
    *(None, "dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
# These parameters quantize activations and the KV cache. The weights do not depend on them.
_ACTIVATION_PARAMETER = re.compile(r"[._]activation_scale$|\.(input|output|[qkv]|kv)_(global_scale|scale|zero_point)$")


class _WeightScheme(msgspec.Struct):
    num_bits: Annotated[int, msgspec.Meta(ge=1, le=16)] = 8
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None


class _ConfigGroup(msgspec.Struct):
    weights: _WeightScheme | None = None
    format: str | None = None


class _Sparsity(msgspec.Struct):
    format: str | None = None


class _TransformTarget(msgspec.Struct):
    location: str


class _TransformGroup(msgspec.Struct):
    apply: list[_TransformTarget] = []


class _Transforms(msgspec.Struct):
    config_groups: dict[str, _TransformGroup] = {}


class _Settings(msgspec.Struct):
    format: str | None = None
    config_groups: dict[str, _ConfigGroup] = {}
    sparsity_config: _Sparsity | None = None
    transform_config: _Transforms | None = None


class _Fp8Settings(msgspec.Struct):
    weight_block_size: tuple[int, int] | None = None


@dataclass(frozen=True)
class _Codes:
    shape: tuple[int, ...]
    read_rows: Callable[[int, int], Values]
    bits: int | None = None  # of signed integer codes; None for float codes


def decode_fp8(pending: PendingTensors, settings: Mapping[str, Any], keep_f32: bool) -> None:
    scheme = _WeightScheme(block_structure=pending.parse_settings(settings, _Fp8Settings).weight_block_size)
    _drop_activation_parameters(pending)
    decoder = _Decoder(pending, [scheme], keep_f32)
    for name, tensor in list(pending.tensors.items()):
        if isinstance(tensor, HubTensor) and tensor.dtype in FP8_VALUES:
            # Despite its name, `scale_inv` multiplies the codes.
            scale_name = f"{name}_scale" if f"{name}_scale" in pending.tensors else f"{name}_scale_inv"
            pending.tensors[name] = decoder.decode_weight(name, pending.pop(scale_name))


def decode_compressed_tensors(pending: PendingTensors, settings: Mapping[str, Any], keep_f32: bool) -> None:
    parsed = pending.parse_settings(settings, _Settings)
    if feature := _find_unsupported_feature(parsed):
        raise make_unsupported_method_error(pending.directory, f"{feature} of compressed-tensors")
    _drop_activation_parameters(pending)
    decoder = _Decoder(pending, [group.weights for group in parsed.config_groups.values() if group.weights], keep_f32)
    names = [
        name.removesuffix("_packed").removesuffix("_scale")
        for name in pending.tensors
        if name.endswith((".weight_packed", ".weight_scale", "_proj_scale"))
    ]
    for name in dict.fromkeys(names):
        pending.tensors[name] = decoder.decode_weight(name, pending.pop(f"{name}_scale"))


def _find_unsupported_feature(settings: _Settings) -> str | None:
    sparsity = settings.sparsity_config or _Sparsity()
    for format in (settings.format, sparsity.format, *(group.format for group in settings.config_groups.values())):
        if format not in _FORMATS:
            return f"the {format} format"
    # Transforms at the other locations are already multiplied into the weights.
    for group in (settings.transform_config or _Transforms()).config_groups.values():
        if any(target.location not in ("weight_input", "weight_output") for target in group.apply):
            return "the run-time transforms"
    return None


def _drop_activation_parameters(pending: PendingTensors) -> None:
    for name in list(filter(_ACTIVATION_PARAMETER.search, pending.tensors)):
        del pending.tensors[name]


@dataclass(frozen=True)
class _Decoder:
    """A weight's scheme is found from its tensors' shapes, because `targets` refers to PyTorch's module classes."""

    pending: PendingTensors
    schemes: list[_WeightScheme]
    keep_f32: bool

    def decode_weight(self, name: str, scales: HubTensor) -> Tensor:
        pending = self.pending
        stored = pending.pop_optional(f"{name}_packed") or pending.pop(name)
        self._require_layout(name, len(stored.shape) > 1 and stored.nbytes > 0 and scales.nbytes > 0)
        if stored.dtype == scales.dtype == "U8":
            self._require_layout(name, stored.shape == (*scales.shape[:-1], 16 * scales.shape[-1]))
            return repack_mxfp4(views.reshape(stored, (*scales.shape, 16)), scales)
        codes = self._open_codes(name, stored)
        *stack_shape, height, width = codes.shape
        # Per-tensor and per-channel scales may omit their trailing axes.
        *scale_stack_shape, row_group_count, column_group_count = (*scales.shape, 1, 1)[: len(codes.shape)]
        table_shape = (math.prod(stack_shape) * row_group_count, column_group_count)
        self._require_layout(name, scale_stack_shape == stack_shape and len(scales.shape) <= len(codes.shape))
        block_shapes = [scheme.block_structure or (1, scheme.group_size or width) for scheme in self.schemes]
        rows_per_group = find_group_size(pending, name, height, row_group_count, [shape[0] for shape in block_shapes])
        global_scale = self._pop_global_scale(name)

        def read_scales() -> Floats:
            return read_values(scales).reshape(table_shape) / global_scale

        weight = ScaledWeight(
            name,
            codes.shape,
            stored.origin,
            codes.read_rows,
            read_scales,
            self._open_zero_points(name, codes, table_shape),
            self._pop_column_groups(name, width, column_group_count, [shape[1] for shape in block_shapes]),
            rows_per_group,
            (-(1 << (codes.bits - 1)), (1 << (codes.bits - 1)) - 1) if codes.bits else None,
        )
        return weight.to_tensor(pending, scales.type, self.keep_f32)

    def _require_layout(self, name: str, is_valid: bool) -> None:
        if not is_valid:
            raise self.pending.make_corruption_error(
                f"the codes, scales and zero points of {name} do not match each other or config.json"
            )

    def _open_codes(self, name: str, stored: HubTensor) -> _Codes:
        if stored.dtype in FP8_VALUES:
            return _Codes(stored.shape, partial(read_values, stored))
        if stored.dtype == "U8":
            shape = (*stored.shape[:-1], 2 * stored.shape[-1])
            return _Codes(shape, lambda *rows: FP4_VALUES.take(unpack_bits(stored.read(*rows), 4)))
        bit_widths = {scheme.num_bits for scheme in self.schemes if scheme.num_bits <= 8}
        if stored.dtype == "I8":
            return _Codes(stored.shape, lambda *rows: stored.read(*rows).view(np.int8), max(bit_widths, default=8))
        if stored.dtype != "I32":
            raise make_unsupported_method_error(self.pending.directory, f"scales on the {stored.dtype} tensor {name}")
        saved_shape = self.pending.pop(f"{name}_shape")
        self._require_layout(name, saved_shape.shape == (len(stored.shape),) and saved_shape.dtype in ("I32", "I64"))
        shape = tuple(map(int, saved_shape.read_floats()[0]))
        bit_widths = {bits for bits in bit_widths if -(-shape[-1] * bits // 32) == stored.shape[-1]}
        self._require_layout(name, len(bit_widths) == 1 and shape[:-1] == stored.shape[:-1])
        bits = bit_widths.pop()
        return _Codes(shape, lambda *rows: _unpack_signed(stored.read(*rows), bits, shape[-1]), bits)

    def _open_zero_points(self, name: str, codes: _Codes, table_shape: tuple[int, int]) -> Callable[[], Values]:
        zero_points = self.pending.pop_optional(f"{name}_zero_point")
        if zero_points is None:
            if not any(scheme.symmetric for scheme in self.schemes):
                raise self.pending.make_corruption_error(f"tensor {name}_zero_point is missing")
            return lambda: np.zeros(1, np.int8)
        bits = codes.bits
        if zero_points.dtype != "I32" or bits is None:
            self._require_layout(name, math.prod(zero_points.shape) == math.prod(table_shape))
            self._require_layout(name, bits is None or zero_points.dtype == "I8")
            return lambda: read_values(zero_points).reshape(table_shape)
        *stack_shape, height, _ = codes.shape
        group_count = table_shape[1]
        self._require_layout(name, zero_points.shape == (*stack_shape, -(-height * bits // 32), group_count))
        self._require_layout(name, table_shape[0] == math.prod(codes.shape[:-1]))

        def read_packed_columns() -> Values:
            columns = _unpack_signed(views.transpose(zero_points).read(), bits, height)
            return columns.reshape(-1, group_count, height).swapaxes(1, 2).reshape(table_shape)

        return read_packed_columns

    def _pop_global_scale(self, name: str) -> np.float32:
        """Return NVFP4's divisor of all the scales, or 1."""
        scale = self.pending.pop_optional(f"{name}_global_scale")
        if scale is None:
            return np.float32(1)
        self._require_layout(name, math.prod(scale.shape) == 1)
        return np.float32(scale.read_floats().item())

    def _pop_column_groups(self, name: str, width: int, group_count: int, declared_sizes: list[int]) -> Values:
        group_index = self.pending.pop_optional(f"{name}_g_idx")
        if group_index and (group_index.read_floats() != -1).any():  # -1 means that it was never initialized
            return read_column_groups(self.pending, name, group_index, width, group_count)
        return np.arange(width) // find_group_size(self.pending, name, width, group_count, declared_sizes)


def _unpack_signed(rows: views.Bytes, bits: int, code_count: int) -> Values:
    return unpack_bits(rows, bits)[:, :code_count].astype(np.int16) - (1 << (bits - 1))
