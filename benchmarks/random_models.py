"""Writes GGUFs of any family and size with Gaussian weights, which use the same memory and time as trained ones."""

import copy
import zlib
from functools import cache

import numpy as np

from puna.convert.presets import choose_tensor_types, get_quant_preset
from puna.formats.gguf import Metadata, read_gguf_set, write_gguf
from puna.formats.views import ComputedTensor
from puna.models.hf.convert import convert_hf_checkpoint
from puna.models.hparams import ConfigReader
from puna.models.vision.hf_config import convert_vision_config
from puna.models.vision.hf_tensors import convert_vision_tensors
from puna.quant.quantize import quantize
from puna.quant.types import GgmlType

_POOL_WEIGHT_COUNT = 1 << 22  # matrices sample blocks from this pool, as generating billions of weights takes minutes


@cache
def _get_block_pool(type):
    values = np.random.default_rng(0).standard_normal((_POOL_WEIGHT_COUNT // 256, 256), np.float32) / 50
    return quantize(type, GgmlType.F32, values.view(np.uint8)).reshape(-1, type.block_bytes)


def _make_random_tensor(name, shape, type=GgmlType.F32):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    blocks_per_row = shape[-1] // type.block_weights

    def read_rows(first, count):
        if type is GgmlType.F16:  # sampling each weight separately takes minutes
            pool = _get_block_pool(type).ravel()
            return np.resize(pool[2 * rng.integers(1 << 16) :], type.count_bytes(count * shape[-1]))
        blocks = _get_block_pool(type)[rng.integers(len(_get_block_pool(type)), size=count * blocks_per_row)]
        return blocks.view(np.float32) + ("norm" in name) if type is GgmlType.F32 else blocks

    return ComputedTensor(shape, "random", read_rows, type)


def _make_hash_constants(model):
    """Return the int64 buffers of each n-gram embedding, which have no values on the meta device."""
    constants = {}
    for name, module in model.named_modules():
        if name.endswith("ple_embedding"):
            constants[f"{name}.layer_multipliers"] = [3**25 + 2 * index for index in range(module.ngram_size)]
            constants[f"{name}.ngram_heads_offsets"] = module.head_offsets
            constants[f"{name}.ngram_heads_vocab_sizes"] = module.head_vocab_sizes
    return {
        name: ComputedTensor((len(values),), "random", lambda *_, values=values: np.int64(values), GgmlType.I64)
        for name, values in constants.items()
    }


def write_random_gguf(path, model_type, settings, vocab_path, preset="q4_0", auto="AutoModelForCausalLM"):
    """Write a model with the transformers config fields `settings`, and the tokenizer of the GGUF `vocab_path`."""
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    source = read_gguf_set(vocab_path).metadata
    tokenizer = source.without(*(key for key in source if not key.startswith("tokenizer.ggml.")))
    vocab_size = tokenizer.get_length("tokenizer.ggml.tokens")
    settings = copy.deepcopy(
        settings | {key: vocab_size for key in ("vocab_size", *settings) if key.startswith("vocab_size")}
    )
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        model = getattr(transformers, auto).from_config(config)
    shapes = {name: tuple(values.shape) for name, values in revert_weight_conversion(model, model.state_dict()).items()}
    if getattr(config, "tie_word_embeddings", False):
        shapes.pop("lm_head.weight", None)
    fields = config.to_dict() | {"architectures": [type(model).__name__]}
    hf_tensors = {name: _make_random_tensor(name, shape) for name, shape in shapes.items()}
    metadata, tensors = convert_hf_checkpoint(fields, hf_tensors | _make_hash_constants(model))
    for name, target_type in choose_tensor_types(metadata, tensors, get_quant_preset(preset), False).items():
        if target_type is not GgmlType.F32:
            tensors[name] = _make_random_tensor(name, tensors[name].shape, target_type)
    with path.open("wb") as file:
        write_gguf(file, Metadata(metadata) | tokenizer, tensors)
    return path


def write_random_mmproj(path, model_type, vision_settings, embedding_size):
    """Write an F16 vision tower with the fields `vision_settings` of a transformers `vision_config`."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(model_type, vision_config=vision_settings)
    with torch.device("meta"):
        weights = transformers.AutoModelForImageTextToText.from_config(config).state_dict()
    metadata = convert_vision_config(
        ConfigReader(config.to_dict(), "random"), ConfigReader({}, "random"), embedding_size
    )
    tensors = {
        name: _make_random_tensor(name, tuple(values.shape), GgmlType.F16 if values.ndim == 2 else GgmlType.F32)
        for name, values in weights.items()
    }
    with path.open("wb") as file:
        write_gguf(file, Metadata(metadata), convert_vision_tensors(metadata, tensors, "random"))
