"""Decodes GPTQ and AWQ. Both store a module as `qweight`, `qzeros` and `scales`, with the outputs on the last axis."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from puna.formats import views
from puna.formats.hub_quantized.codes import unpack_bits
from puna.formats.hub_quantized.pending import FLOAT_TYPES, PendingTensors, make_unsupported_method_error
from puna.formats.hub_quantized.scaled_weight import ScaledWeight, find_group_size, read_column_groups
from puna.formats.views import Bytes

_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)  # the position of each of a word's eight outputs


class _Settings(msgspec.Struct):
    bits: int = 4
    group_size: int = -1
    checkpoint_format: str | None = None
    format: str | None = None
    version: str | None = None
    is_marlin_format: bool = False
    meta: dict[str, Any] | None = None


class _PackedModule:
    """The tensors of one module. The bit width comes from their shapes, because it may differ between modules."""

    def __init__(self, pending: PendingTensors, name: str) -> None:
        self.pending = pending
        self.name = name
        self.codes = pending.pop(f"{name}.qweight")
        self.zero_points = pending.pop(f"{name}.qzeros")
        self.scales = pending.pop(f"{name}.scales")
        tensors = (self.codes, self.zero_points, self.scales)
        self.require_layout(all(len(tensor.shape) == 2 and tensor.nbytes for tensor in tensors))
        self.require_layout(self.codes.dtype == self.zero_points.dtype == "I32" and self.scales.type in FLOAT_TYPES)
        self.group_count, self.height = self.scales.shape
        self.bits, remainder = divmod(32 * self.zero_points.shape[1], self.height)
        self.require_layout(2 <= self.bits <= 8 and not remainder and self.zero_points.shape[0] == self.group_count)

    def require_layout(self, is_valid: bool) -> None:
        if not is_valid:
            raise self.pending.make_corruption_error(f"the qweight, qzeros and scales of {self.name} do not match")

    def store_weight(
        self,
        width: int,
        group_size: int,
        read_codes: Callable[[int, int], Bytes],
        read_zero_points: Callable[[], Bytes],
        keep_f32: bool,
    ) -> None:
        """Add the decoded `weight` to the pending tensors."""
        pending = self.pending
        if group_index := pending.pop_optional(f"{self.name}.g_idx"):
            column_groups = read_column_groups(pending, self.name, group_index, width, self.group_count)
        else:
            column_groups = np.arange(width) // find_group_size(
                pending, self.name, width, self.group_count, [group_size]
            )
        weight = ScaledWeight(
            self.name,
            (self.height, width),
            self.codes.origin,
            read_codes,
            lambda: self.scales.read_floats().T,
            read_zero_points,
            column_groups,
            code_range=(0, (1 << self.bits) - 1),
        )
        pending.tensors[f"{self.name}.weight"] = weight.to_tensor(pending, self.scales.type, keep_f32)
        # AutoGPTQ saves a bias of zeros for a module that has none.
        bias = pending.tensors.get(f"{self.name}.bias")
        if bias and not bias.read().any():
            del pending.tensors[f"{self.name}.bias"]


def decode_gptq(pending: PendingTensors, settings: Mapping[str, Any], keep_f32: bool) -> None:
    parsed = pending.parse_settings(settings, _Settings)
    layout = "marlin" if parsed.is_marlin_format else (parsed.checkpoint_format or parsed.format or "gptq").lower()
    if layout not in ("gptq", "gptq_v2"):
        raise make_unsupported_method_error(pending.directory, f"GPTQ in the {layout} layout")
    is_version_1 = layout == "gptq"
    # GPTQModel has its own layouts for other widths, and its own offset for the 3-bit zero points of version 1.
    supported_bits = (2, 4, 8) if is_version_1 and "gptqmodel" in str(parsed.meta) else (2, 3, 4, 8)
    for name in _list_packed_modules(pending):
        module = _PackedModule(pending, name)
        if module.bits not in supported_bits:
            raise make_unsupported_method_error(pending.directory, f"a {module.bits}-bit variant of GPTQ")
        _decode_gptq_module(module, parsed.group_size, is_version_1, keep_f32)


def decode_awq(pending: PendingTensors, settings: Mapping[str, Any], keep_f32: bool) -> None:
    parsed = pending.parse_settings(settings, _Settings)
    layout = (parsed.version or parsed.format or "gemm").lower()
    if layout != "gemm" or parsed.bits != 4:
        raise make_unsupported_method_error(pending.directory, f"{parsed.bits}-bit AWQ in the {layout} layout")
    for name in _list_packed_modules(pending):
        _decode_awq_module(_PackedModule(pending, name), parsed.group_size, keep_f32)


def _list_packed_modules(pending: PendingTensors) -> list[str]:
    return [name.removesuffix(".qweight") for name in pending.tensors if name.endswith(".qweight")]


def _decode_gptq_module(module: _PackedModule, group_size: int, is_version_1: bool, keep_f32: bool) -> None:
    """Each column of `qweight` is the bit stream of one output. Version 1 stores each zero point minus one."""
    bits = module.bits
    width, remainder = divmod(32 * module.codes.shape[0], bits)
    module.require_layout(module.codes.shape[1] == module.height and not remainder)
    rows = views.transpose(module.codes)

    def read_codes(first_row: int, row_count: int) -> Bytes:
        return unpack_bits(rows.read(first_row, row_count), bits)

    def read_zero_points() -> Bytes:
        packed = module.zero_points.read()
        if not is_version_1:
            return unpack_bits(packed, bits).T
        if 32 % bits:
            return (unpack_bits(packed, bits).T + 1) & ((1 << bits) - 1)
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next field.
        words = packed.view(np.uint32) + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
        return unpack_bits(words.view(np.uint8), bits).T

    module.store_weight(width, group_size, read_codes, read_zero_points, keep_f32)


def _decode_awq_module(module: _PackedModule, group_size: int, keep_f32: bool) -> None:
    """Each word of `qweight` holds eight outputs for one input."""
    width = module.codes.shape[0]
    module.require_layout(module.bits == 4 and 8 * module.codes.shape[1] == module.height)
    word_rows = views.transpose(module.codes)

    def read_codes(first_row: int, row_count: int) -> Bytes:
        first_word, skipped_count = divmod(first_row, 8)
        words = word_rows.read(first_word, -(-(skipped_count + row_count) // 8)).view(np.uint32)
        return _unpack_awq_words(words)[skipped_count : skipped_count + row_count]

    def read_zero_points() -> Bytes:
        return _unpack_awq_words(module.zero_points.read().view(np.uint32).T)

    module.store_weight(width, group_size, read_codes, read_zero_points, keep_f32)


def _unpack_awq_words(words: NDArray[np.uint32]) -> Bytes:
    """Expand each row of `words` to eight rows of codes."""
    codes = (words[:, None, :] >> (4 * _AWQ_NIBBLES[:, None])).astype(np.uint8) & np.uint8(15)
    return codes.reshape(-1, words.shape[1])
