"""Runs a small random Llama on the CPU back end and in NumPy, and prints the relative error of its logits.

`puna doctor` runs this module in a subprocess, because a wrong kernel may crash.
"""

import sys
from collections.abc import Mapping
from contextlib import closing

import gguf
import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu.runner import CpuRunner
from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.errors import PunaError
from puna.formats.tensor import ArrayTensor, Tensor
from puna.formats.views import ComputedTensor
from puna.models.build import build_graph
from puna.quant.types import GgmlType

Floats = NDArray[np.floating]

_WIDTH = 256  # of every matrix, and the size of the vocabulary
_HEAD_SIZE = 64
_EPSILON = 1e-5
_ROPE_BASE = 10000.0
_PROMPT = list(range(1, 41))
_NEXT_TOKEN = 99
_METADATA = {
    "general.architecture": "llama",
    "llama.block_count": 1,
    "llama.context_length": 64,
    "llama.embedding_length": _WIDTH,
    "llama.feed_forward_length": _WIDTH,
    "llama.attention.head_count": _WIDTH // _HEAD_SIZE,
    "llama.attention.layer_norm_rms_epsilon": _EPSILON,
    "llama.rope.freq_base": _ROPE_BASE,
}
# The types of a Q4_K_M model, and those of most other files.
_MATRIX_TYPES = {
    "token_embd": GgmlType.Q8_0,
    "blk.0.attn_q": GgmlType.Q4_K,
    "blk.0.attn_k": GgmlType.Q4_K,
    "blk.0.attn_v": GgmlType.Q6_K,
    "blk.0.attn_output": GgmlType.Q8_0,
    "blk.0.ffn_gate": GgmlType.Q4_K,
    "blk.0.ffn_up": GgmlType.Q4_K,
    "blk.0.ffn_down": GgmlType.F16,
    "output": GgmlType.Q6_K,
}
_NORM_NAMES = ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm")
# The gguf package cannot quantize to these types. Their blocks are random bytes with these F16 scales, by word index.
_BLOCK_SCALES = {GgmlType.Q4_K: {0: 2e-4, 1: 1.5e-3}, GgmlType.Q6_K: {-1: 4e-5}}


def measure_logit_error() -> float:
    """Return the largest relative error of any token's logits, over a prefill step and a decode step."""
    rng = np.random.default_rng(0)
    tensors = {f"{name}.weight": _make_matrix(type, rng) for name, type in _MATRIX_TYPES.items()}
    tensors |= {f"{name}.weight": ArrayTensor(np.ones(_WIDTH)) for name in _NORM_NAMES}
    expected = _compute_reference_logits(tensors, [*_PROMPT, _NEXT_TOKEN])
    logits = []
    with closing(CpuRunner(build_graph(_METADATA, tensors), tensors, RunnerOptions(1 << 20, 64, 64))) as runner:
        sequence_id = runner.create_sequence()
        for tokens in (_PROMPT, [_NEXT_TOKEN]):
            runner.allocate_slots(sequence_id, len(tokens))
            (output,) = runner.execute_model([ScheduledSequence(sequence_id, tokens, len(tokens))])
            logits.append(np.array(output.rows))
    errors = np.linalg.norm(np.concatenate(logits) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return float(errors.max())


def _make_matrix(type: GgmlType, rng: np.random.Generator) -> Tensor:
    if scales := _BLOCK_SCALES.get(type):
        rows = rng.integers(0, 256, (_WIDTH, type.block_bytes), np.uint8)
        rows.view(np.float16)[:, list(scales)] = list(scales.values())
    else:
        values = rng.standard_normal((_WIDTH, _WIDTH), np.float32) / 16
        rows = gguf.quantize(values, gguf.GGMLQuantizationType[type.name]).view(np.uint8)
    return ComputedTensor((_WIDTH, _WIDTH), "self-test", lambda first, count: rows[first : first + count], type)


def _compute_reference_logits(tensors: Mapping[str, Tensor], tokens: list[int]) -> Floats:
    def dequantize_matrix(name: str) -> Floats:
        tensor = tensors[f"{name}.weight"]
        return np.asarray(gguf.dequantize(tensor.read(), gguf.GGMLQuantizationType[tensor.type.name]), np.float64)

    def project(rows: Floats, name: str) -> Floats:
        return np.asarray(rows @ dequantize_matrix(name).T)

    hidden = dequantize_matrix("token_embd")[tokens]
    queries, keys, values = (_split_heads(project(_normalize(hidden), f"blk.0.attn_{part}")) for part in "qkv")
    weights = np.tril(np.exp(_apply_rope(queries) @ _apply_rope(keys).mT / np.sqrt(_HEAD_SIZE)))
    attended = weights / weights.sum(-1, keepdims=True) @ values
    hidden = hidden + project(np.concatenate(attended, axis=1), "blk.0.attn_output")
    gate, up = (project(_normalize(hidden), f"blk.0.ffn_{part}") for part in ("gate", "up"))
    hidden = hidden + project(gate / (1 + np.exp(-gate)) * up, "blk.0.ffn_down")
    return project(_normalize(hidden), "output")


def _normalize(rows: Floats) -> Floats:
    return np.asarray(rows / np.sqrt(np.mean(rows**2, axis=1, keepdims=True) + _EPSILON))


def _split_heads(rows: Floats) -> Floats:
    return np.stack(np.split(rows, _WIDTH // _HEAD_SIZE, axis=1))


def _apply_rope(heads: Floats) -> Floats:
    """Rotate adjacent pairs, as complex numbers. `heads` has the shape (heads, tokens, head size)."""
    frequencies = _ROPE_BASE ** -(np.arange(0, _HEAD_SIZE, 2) / _HEAD_SIZE)
    rotations = np.exp(1j * np.outer(np.arange(heads.shape[1]), frequencies))
    return np.asarray(heads.view(np.complex128) * rotations).view(np.float64)


if __name__ == "__main__":
    try:
        print(measure_logit_error())
    except PunaError as error:
        sys.exit(str(error))
