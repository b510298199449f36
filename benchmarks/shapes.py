"""The models of the benchmark matrix. A missing one is generated and saved in PEERS/models."""

import subprocess

import numpy as np

from benchmarks.random_models import write_random_gguf
from puna.formats.gguf import read_gguf_set, write_gguf
from puna.formats.views import ComputedTensor
from puna.quant.types import GgmlType
from tests.support.blocks import make_random_rows


def _make_config(layers, hidden_size, intermediate_size, heads, kv_heads, head_size, **overrides):
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip(names, (layers, hidden_size, intermediate_size, heads, kv_heads), strict=True))
    return sizes | {"head_dim": head_size, "max_position_embeddings": 32768} | overrides


_FULL = "full_attention"
# Fewer experts and n-gram rows than the released model, which a token reads only some of.
_QWEN4 = {"num_experts": 64, "ple_layer_ids": [2], "ngram_vocab_size_base": 10_000, "split_ngram_parts": 1}
_QWEN4 |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_compress_ratio": 4}
_QWEN4 |= {"indexer_budget": 2048, "output_gate_type": "sigmoid", "eos_token_id": 2}
_QWEN4["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
_NEMOTRON_H = {"mamba_num_heads": 96, "mamba_head_dim": 80}
_NEMOTRON_H["layers_block_type"] = ["linear_attention", "mlp", "linear_attention", _FULL, "linear_attention"]

# Name -> (model type, config, vocabulary). Real widths with fewer layers, which changes rates but barely their ratios.
SHAPES = {
    "llama-8b": ("llama", _make_config(6, 4096, 14336, 32, 8, 128), "llama-bpe"),
    "llama-1b": ("llama", _make_config(3, 2048, 8192, 32, 8, 64, tie_word_embeddings=True), "llama-spm"),
    "gemma-4b": ("gemma3_text", _make_config(6, 2560, 10240, 8, 4, 256, sliding_window=1024), "gemma-4"),
    "qwen-moe": (
        "qwen3_moe",
        _make_config(3, 2048, 6144, 32, 4, 128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
        "qwen2",
    ),
    "qwen3.5-4b": ("qwen3_5_text", _make_config(4, 2560, 9216, 16, 4, 256), "llama-spm"),
    "qwen4-moe": ("qwen4_exp_text", _make_config(4, 2048, 512, 16, 2, 256, **_QWEN4), "llama-spm"),
    "nemotron-h": ("nemotron_h", _make_config(5, 3136, 12544, 40, 8, 128, **_NEMOTRON_H), "llama-spm"),
    "lfm2": ("lfm2", _make_config(4, 2048, 12288, 32, 8, 64, layer_types=["conv"] * 3 + [_FULL]), "llama-spm"),
    "glm-4.7-flash": ("glm4_moe_lite", _make_config(3, 2048, 10240, 20, 20, 64, n_routed_experts=32), "llama-spm"),
}


def get_model_file(peers, name):
    path = peers / "models" / f"{name}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if name in SHAPES:
            model_type, settings, vocab_name = SHAPES[name]
            write_random_gguf(
                partial, model_type, settings, peers / f"llama.cpp/models/ggml-vocab-{vocab_name}.gguf", "q4_k_m"
            )
        elif name.startswith("format-"):
            _write_with_type(get_model_file(peers, "llama-1b"), partial, GgmlType[name.removeprefix("format-")])
        else:
            stem, _, preset = name.rpartition("-")
            command = [peers / "build/bin/llama-quantize", path.with_name(f"{stem}-f16.gguf"), partial, preset]
            subprocess.run(command, check=True, capture_output=True)
        partial.rename(path)
    return path


def _write_with_type(source, path, type):
    """Replace every matrix by random blocks of `type`, since no available quantizer supports all types."""
    blocks = make_random_rows(type, 1 << 16 if type.block_weights == 1 else 1024, type.block_weights)
    rng = np.random.default_rng(0)
    blocks = blocks.view(np.float32) if type is GgmlType.F32 else blocks

    def make_matrix(shape):
        blocks_per_row = shape[-1] // type.block_weights
        return ComputedTensor(
            shape, "random", lambda _, count: blocks[rng.integers(len(blocks), size=count * blocks_per_row)], type
        )

    model = read_gguf_set(source)
    tensors = {
        name: make_matrix(tensor.shape) if len(tensor.shape) == 2 else tensor for name, tensor in model.tensors.items()
    }
    with path.open("wb") as file:
        write_gguf(file, model.metadata, tensors)
