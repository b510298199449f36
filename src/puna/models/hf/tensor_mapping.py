"""Maps a Hugging Face tensor to its GGUF name, and to the permutation or transform that its values need."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.errors import ModelFileError, UnsupportedError
from puna.formats import views
from puna.formats.gguf import keys
from puna.formats.tensor import Tensor
from puna.models.families import get_family
from puna.models.family import TokenMixer
from puna.models.hparams import HParams

Permutation = NDArray[np.int64]

_WRAPPER_PREFIXES = re.compile(
    r"((base_model|backbone|model|language_model|text_model|transformer|encoder"
    r"|bert|roberta|nomic_bert|distilbert|mpnet)\.)*"
)
_LAYER = re.compile(r"(?:layers|layer|h)\.(\d{1,9})\.")
_SUFFIXES = {"weight": "weight", "bias": "bias", "gamma": "weight", "beta": "bias"}
_MAMBA2_HEAD_COUNT_KEYS = {
    "ssm_a": keys.SSM_TIME_STEP_RANK,
    "ssm_d": keys.SSM_TIME_STEP_RANK,
    "ssm_norm": keys.SSM_GROUP_COUNT,
}
_MAX_PERMUTATION_LENGTH = 1 << 24


@dataclass(frozen=True)
class TensorMapping:
    """gguf = transform(hf[row_permutation][:, column_permutation]), where `hf` has shape (outputs, inputs)."""

    name: str
    row_permutation: Permutation | None = None
    column_permutation: Permutation | None = None
    transposed: bool = False  # the checkpoint stores (inputs, outputs)
    transform: Callable[[NDArray[np.float32]], NDArray[np.floating]] | None = None
    fused_row_count: int | None = None  # of `hf`, if `row_permutation` selects only some of its rows
    head_count: int | None = None  # the rows are divided among this many heads, along a new first axis
    transposed_heads: bool = False  # each head's matrix is then transposed

    def get_hf_shape(self, gguf_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of `hf` that gives a tensor of `gguf_shape`."""
        if not self.fused_row_count:
            return gguf_shape
        column_axis = -2 if self.transposed_heads else -1
        return (self.fused_row_count, gguf_shape[column_axis]) if len(gguf_shape) > 1 else (self.fused_row_count,)

    def convert(self, tensor: Tensor) -> Tensor:
        if len(tensor.shape) == 3 and tensor.shape[1] == 1:  # a depthwise convolution
            tensor = views.reshape(tensor, tensor.shape[::2])
        if self.transposed:
            tensor = views.transpose(tensor)
        for permutation, axis in ((self.row_permutation, 0), (self.column_permutation, -1)):
            if permutation is None:
                continue
            expected_length = len(permutation) if axis else self.fused_row_count or len(permutation)
            if expected_length != tensor.shape[axis]:
                raise ModelFileError(
                    f"{tensor.origin}: tensor {self.name} has shape {tensor.shape}, but the hyperparameters imply "
                    f"{expected_length} {'columns' if axis else 'rows'}. The weights and the config are from "
                    "different models; check both."
                )
        if self.row_permutation is not None:
            tensor = views.take_rows(tensor, self.row_permutation)
        if (columns := self.column_permutation) is not None:
            tensor = views.map_values(tensor, lambda rows: rows[:, columns])
        if self.head_count:
            tensor = views.reshape(tensor, (self.head_count, tensor.shape[0] // self.head_count, *tensor.shape[1:]))
        if self.transposed_heads:
            tensor = views.transpose(tensor)
        return views.map_values(tensor, self.transform) if self.transform else tensor


def split_layer_prefix(hf_name: str) -> tuple[str, str]:
    """Return the GGUF layer prefix (`blk.N.`, or "" outside the layers) and the rest of `hf_name`."""
    name = _WRAPPER_PREFIXES.sub("", hf_name, count=1)
    match = _LAYER.match(name)
    if match is None:
        return "", name
    return f"{keys.format_layer_name(int(match[1]))}.", name[match.end() :]


def get_adapter_tensor_mappings(metadata: Mapping[str, Any], hf_name: str, origin: str) -> list[TensorMapping]:
    """Map an adapter's target onto the GGUF model with `metadata`. `hf_name` includes a suffix such as `.weight`."""
    hparams = HParams(metadata, origin)
    mappings = find_tensor_mappings(hparams, hf_name)
    is_folded = get_family(hparams).hf_layout.folded_scales
    if not mappings or (is_folded and mappings[0].name in (keys.TOKEN_EMBD_WEIGHT, keys.OUTPUT_WEIGHT)):
        raise UnsupportedError(
            f"{origin}: {hf_name} cannot be applied to a {hparams.architecture} model. "
            "Check that this is the right base; if it is, merge the adapter into the base with PEFT first."
        )
    return mappings


def find_tensor_mappings(hparams: HParams, hf_name: str) -> list[TensorMapping]:
    """Return one mapping, several if GGUF splits the tensor, or none if the family has no such tensor."""
    layout = get_family(hparams).hf_layout
    prefix, local_name = split_layer_prefix(hf_name)
    module, _, suffix = local_name.rpartition(".")
    if local_name in layout.names:
        name = layout.names[local_name]
    elif module in layout.names and suffix in _SUFFIXES:
        name = f"{layout.names[module]}.{_SUFFIXES[suffix]}"
    else:
        return []
    if local_name.startswith("shared_mlp.") and not hparams.get(keys.EXPERT_COUNT):
        name = name.replace("_shexp", "")  # without routed experts, Granite's shared MLP is a dense one
    stem = name.removesuffix(".weight").removesuffix(".bias")
    transform = None
    if stem == "ssm_a":
        transform = _negate_exp
    elif layout.zero_centered_gamma and "norm" in stem and name.endswith(".weight") and stem not in layout.plain_norms:
        transform = _add_one
    transposed = layout.transposed and bool(prefix) and suffix == "weight" and not stem.endswith("norm")
    mapping = TensorMapping(prefix + name, transposed=transposed, transform=transform)
    if stem == "attn_kv_b":
        return split_kv_up_projection(hparams, prefix)
    if get_family(hparams).attention.recurrent_mixer is TokenMixer.MAMBA2 and stem in _MAMBA2_HEAD_COUNT_KEYS:
        return [replace(mapping, head_count=hparams.get_int(_MAMBA2_HEAD_COUNT_KEYS[stem]))]
    if parts := _find_fused_parts(hparams, local_name, stem):
        fused_row_count = sum(map(len, parts.values()))
        return [
            replace(mapping, name=f"{prefix}{part}.{suffix}", row_permutation=rows, fused_row_count=fused_row_count)
            for part, rows in parts.items()
        ]
    rows, columns = _find_permutations(hparams, keys.parse_layer_index(prefix, 0), local_name, stem)
    return [replace(mapping, row_permutation=rows, column_permutation=columns)]


def _find_fused_parts(hparams: HParams, local_name: str, stem: str) -> dict[str, Permutation]:
    """Return the stem and the rows of each part, for a tensor that GGUF splits."""
    if local_name.startswith("linear_attn.in_proj_qkvz."):
        return split_qkvz_rows(hparams)
    if stem == "indexer.qk_proj":
        head_size = hparams.get_int(keys.INDEXER_KEY_LENGTH)
        query, key = _deinterleave_rows(hparams, 1, [hparams.get_int(keys.INDEXER_HEAD_COUNT) * head_size, head_size])
        return {"indexer.q_proj": query, "indexer.k_proj": key}
    if stem.startswith("ffn_gate_up"):
        gate, up = _deinterleave_rows(hparams, 1, [hparams.get_int(keys.EXPERT_SHARED_FEED_FORWARD_LENGTH)] * 2)
        return {stem.replace("gate_up", "gate"): gate, stem.replace("gate_up", "up"): up}
    return {}


def split_kv_up_projection(hparams: HParams, prefix: str) -> list[TensorMapping]:
    """Split MLA's up-projection, whose rows are each head's key and value in turn, into two stacks of matrices."""
    head_count = hparams.get_head_count()
    rope_size = hparams.get_int(keys.ROPE_DIMENSION_COUNT)
    key_size = hparams.get_int(keys.KEY_LENGTH_MLA, minimum=rope_size + 1) - rope_size
    key_rows, value_rows = _deinterleave_rows(hparams, head_count, [key_size, hparams.get_int(keys.VALUE_LENGTH_MLA)])
    values = TensorMapping(
        f"{prefix}attn_v_b.weight", value_rows, fused_row_count=len(key_rows) + len(value_rows), head_count=head_count
    )
    return [replace(values, name=f"{prefix}attn_k_b.weight", row_permutation=key_rows, transposed_heads=True), values]


def split_qkvz_rows(hparams: HParams) -> dict[str, Permutation]:
    """Split Qwen3-Next's input projection, whose rows are each key head's query, key, values and gates in turn."""
    key_head_count = hparams.get_int(keys.SSM_GROUP_COUNT)
    key_size = hparams.get_int(keys.SSM_STATE_SIZE)
    group_size = hparams.get_int(keys.SSM_INNER_SIZE) // key_head_count
    *qkv, gate = _deinterleave_rows(hparams, key_head_count, [key_size, key_size, group_size, group_size])
    return {"attn_qkv": np.concatenate(qkv), "attn_gate": gate}


def _find_permutations(
    hparams: HParams, layer: int, local_name: str, stem: str
) -> tuple[Permutation | None, Permutation | None]:
    """Return the row and column permutations."""
    family = get_family(hparams)
    if stem in ("attn_q", "attn_k"):
        head_count = hparams.get_head_count(layer) if stem == "attn_q" else hparams.get_kv_head_count(layer)
        head_size = hparams.get_head_size()
        if family.hf_layout.permute_qk:
            return _make_axis_swap(hparams, head_count, 2, head_size // 2, 1), None
        if family.attention.neox_with_mrope and keys.ROPE_DIMENSION_SECTIONS in hparams:
            rotary_dim = hparams.get_int(keys.ROPE_DIMENSION_COUNT, head_size) // 2 * 2
            rows = _make_axis_swap(hparams, head_count, 1, 1, head_size).reshape(head_count, head_size)
            return np.hstack([rows[:, :rotary_dim:2], rows[:, 1:rotary_dim:2], rows[:, rotary_dim:]]).ravel(), None
    if family.hf_layout.qkv_interleaved_by_head and stem == "attn_qkv":
        kv_head_count = hparams.get_kv_head_count(layer)
        head_size = hparams.get_head_size()
        sizes = [hparams.get_head_count(layer) // kv_head_count * head_size, head_size, head_size]
        return np.concatenate(_deinterleave_rows(hparams, kv_head_count, sizes)), None
    if local_name.startswith("linear_attn.") and not family.attention.grouped_value_heads:
        return _make_value_head_permutations(hparams, stem)
    return None, None


def _deinterleave_rows(hparams: HParams, group_count: int, sizes: list[int]) -> list[Permutation]:
    """Return each part's rows, in a tensor of `group_count` groups that each have `sizes[i]` rows of part i."""
    rows = _make_axis_swap(hparams, group_count, 1, 1, sum(sizes)).reshape(group_count, -1)
    return [part.ravel() for part in np.split(rows, np.cumsum(sizes[:-1]), axis=1)]


def _make_axis_swap(hparams: HParams, outer: int, first: int, second: int, inner: int) -> Permutation:
    """Return the row permutation that swaps the middle axes of shape (outer, first, second, inner)."""
    length = outer * first * second * inner
    if not 0 < length <= _MAX_PERMUTATION_LENGTH:
        raise hparams.make_invalid_value_error(
            keys.KEY_LENGTH, f"small enough for at most {_MAX_PERMUTATION_LENGTH} rows"
        )
    return np.arange(length).reshape(outer, first, second, inner).swapaxes(1, 2).ravel()


def _make_value_head_permutations(hparams: HParams, stem: str) -> tuple[Permutation | None, Permutation | None]:
    """Return row and column permutations. Value head h has key head h // ratio in Hugging Face, h % count in GGUF."""
    key_head_count = hparams.get_int(keys.SSM_GROUP_COUNT)
    value_head_count = hparams.get_int(keys.SSM_TIME_STEP_RANK)
    if value_head_count == key_head_count or stem == "ssm_norm":
        return None, None
    entries_per_head = 1
    if stem in ("attn_qkv", "ssm_conv1d", "attn_gate", "ssm_out"):
        entries_per_head = hparams.get_int(keys.SSM_INNER_SIZE) // value_head_count
    permutation = _make_axis_swap(hparams, 1, key_head_count, value_head_count // key_head_count, entries_per_head)
    if stem in ("attn_qkv", "ssm_conv1d"):
        queries_and_keys = _make_axis_swap(hparams, 2, 1, key_head_count, hparams.get_int(keys.SSM_STATE_SIZE))
        permutation = np.concatenate([queries_and_keys, len(queries_and_keys) + permutation])
    return (None, permutation) if stem == "ssm_out" else (permutation, None)


def _add_one(values: NDArray[np.float32]) -> NDArray[np.floating]:
    return values + 1


def _negate_exp(values: NDArray[np.float32]) -> NDArray[np.floating]:
    return -np.exp(values)
