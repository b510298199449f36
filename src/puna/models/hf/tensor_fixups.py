"""Edits of a Hugging Face checkpoint's tensors that no mapping of single names can express.

Each function is the `prepare_tensors` of an `HfModelType`.
"""

import re

import numpy as np
from numpy.typing import NDArray

from puna.errors import ModelFileError
from puna.formats import views
from puna.formats.gguf import keys
from puna.formats.tensor import ArrayTensor, Tensor
from puna.models.hf.model_type import LAYER_COUNT_KEY
from puna.models.hf.rope import GgufKeys
from puna.models.hf.tensor_mapping import split_layer_prefix
from puna.models.hparams import ConfigReader
from puna.quant.types import GgmlType

_HEAD_NORM = re.compile(r"(.*\.self_attn\.[qk])_layernorm\.norms\.(\d{1,9})\.weight")
_NGRAM_SHARD = re.compile(r"(.*\.ngram_embedding)\.shard_(\d{1,9})\.weight")
_HASH_CONSTANTS = {
    "layer_multipliers": keys.PLE_MULTIPLIERS,
    "ngram_heads_offsets": keys.PLE_HEAD_OFFSETS,
    "ngram_heads_vocab_sizes": keys.PLE_HEAD_SIZES,
}


def drop_mtp_layers(config: ConfigReader, tensors: dict[str, Tensor]) -> GgufKeys:
    """Remove the multi-token prediction layers, which are numbered after the model's own."""
    layer_count = config.get_int(LAYER_COUNT_KEY)
    mtp_layers = range(layer_count, layer_count + config.get_int("num_nextn_predict_layers", 0, minimum=0))
    for name in list(tensors):
        if keys.parse_layer_index(split_layer_prefix(name)[0]) in mtp_layers:
            del tensors[name]
    return {}


def stack_head_norms(config: ConfigReader, tensors: dict[str, Tensor]) -> GgufKeys:
    """Stack StableLM's query and key norms, which are one tensor per head."""
    for name, parts in _pop_numbered_parts(tensors, _HEAD_NORM).items():
        rows = [views.reshape(part, (1, part.shape[-1])) for part in parts]
        tensors[f"{name}_norm.weight"] = views.concatenate(rows)
    return {}


def add_qk_norm_weights(config: ConfigReader, tensors: dict[str, Tensor]) -> GgufKeys:
    """Give Muse Glimmer's weightless query and key norms the weights in which GGUF stores `qk_scale_factor`."""
    scales = {"q": config.get_positive_float("qk_scale_factor"), "k": 1.0}
    for name in [name for name in tensors if name.endswith("self_attn.q_proj.weight")]:
        head_size = min(config.get_int("head_dim"), tensors[name].row_count)
        for part, scale in scales.items():
            zero_centered = np.full(head_size, scale - 1)
            tensors[name.replace("q_proj", f"{part}_norm")] = ArrayTensor(zero_centered, config.origin)
    return {}


def merge_ngram_tables(config: ConfigReader, tensors: dict[str, Tensor]) -> GgufKeys:
    """Concatenate the shards of Qwen 4's n-gram tables into one tensor, and return the hash constants as keys."""
    for name, shards in _pop_numbered_parts(tensors, _NGRAM_SHARD).items():
        tensors[f"{name}.weight"] = views.concatenate(shards)
    table_names = [name for name in tensors if name.endswith(".ple_embedding.ngram_embedding.weight")]
    if not table_names:
        return {}
    tables: list[Tensor] = []
    constants: dict[str, list[NDArray[np.uint64]]] = {key: [] for key in _HASH_CONSTANTS.values()}
    for table_name in sorted(table_names, key=lambda name: keys.parse_layer_index(split_layer_prefix(name)[0])):
        for suffix, key in _HASH_CONSTANTS.items():
            name = table_name.replace("ngram_embedding.weight", suffix)
            tensor = tensors.pop(name, None)
            if tensor is None or tensor.type is not GgmlType.I64:
                raise ModelFileError(f"{config.origin}: tensor {name} is missing or not int64. Fetch the model again.")
            constants[key].append(tensor.read().view(np.uint64).ravel())
        constants[keys.PLE_HEAD_OFFSETS][-1] += sum(table.row_count for table in tables)
        tables.append(tensors.pop(table_name))
    tensors["ngram_embedding.weight"] = views.concatenate(tables)
    entries: GgufKeys = {key: np.concatenate(parts) for key, parts in constants.items()}
    return entries | {keys.PER_LAYER_INPUT_LENGTH: tables[0].shape[-1]}


def _pop_numbered_parts(tensors: dict[str, Tensor], pattern: re.Pattern[str]) -> dict[str, list[Tensor]]:
    """Remove the tensors that match `pattern`, and return them by its first group, in the order of its second."""
    groups: dict[str, dict[int, Tensor]] = {}
    for match in filter(None, map(pattern.fullmatch, list(tensors))):
        groups.setdefault(match[1], {})[int(match[2])] = tensors.pop(match[0])
    for name, parts in groups.items():
        if missing := set(range(len(parts))) - parts.keys():
            origin = next(iter(parts.values())).origin
            raise ModelFileError(f"{origin}: part {min(missing)} of {name} is missing. Fetch the model again.")
    return {name: [parts[index] for index in range(len(parts))] for name, parts in groups.items()}
