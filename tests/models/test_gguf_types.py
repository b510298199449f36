"""Q2_0, FP8 and Hadamard-folded weights, with llama.cpp's Python bindings as the oracle, and unknown tensor types."""

import ctypes
import struct
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from puna.backends import registry
from puna.backends.interface import RunnerOptions
from puna.checkpoint.loader import open_checkpoint
from puna.errors import UnsupportedError
from puna.formats.tensor import ArrayTensor
from puna.graph.image_inputs import ImageInputSpec, InputEmbeddings, insert_image_inputs
from puna.quant.dequantize import dequantize
from puna.quant.types import GgmlType
from puna.tools.check import check_models
from tests.models.outputs import load_graph, run_reference, write_model_gguf
from tests.models.test_on_cpu import compute_logits
from tests.support import runners
from tests.support.blocks import make_random_rows
from tests.support.corruption import RawTensor
from tests.support.interpreter import build_hadamard_matrix
from tests.support.model_configs import TOKENS
from tests.support.tiny import write_tiny_gguf

BLOCK_SIZE = 32
FOLDED_STEMS = ("attn_q", "attn_v", "attn_qkv", "attn_gate", "attn_output", "ffn_gate", "ffn_up", "ffn_down", "ssm_out")


def dequantize_with_ggml(type, rows):
    import llama_cpp

    library = ctypes.CDLL(next(Path(llama_cpp.__file__).parent.glob("lib/*ggml-base*")))
    values = np.empty((len(rows), rows.shape[1] // type.block_bytes * type.block_weights), np.float32)
    getattr(library, f"dequantize_row_{type.name.lower()}")(rows.ctypes, values.ctypes, ctypes.c_int64(values.size))
    return values


def compute_llama_cpp_logits(path, monkeypatch):
    monkeypatch.setenv("PUNA_BACKEND", "llamacpp")
    checkpoint = open_checkpoint(path)
    options = RunnerOptions(cache_bytes=64 << 20, max_num_batched_tokens=256, max_output_rows=128, thread_count=1)
    with closing(registry.create_runner(registry.build_model_graph(checkpoint), checkpoint.tensors, options)) as runner:
        return runners.compute_logits(runner, runner.create_sequence(), TOKENS)


def write_folded_model(directory, path, **changes):
    """Fold random signs and a Hadamard matrix into the weights of a Qwen 3.5 model. `changes` edit the keys."""
    checkpoint = open_checkpoint(directory)
    tensors = dict(checkpoint.tensors)
    names = [name for name in tensors if name.split(".")[-2] in (*FOLDED_STEMS, "output")]
    rng = np.random.default_rng(0)
    signs = {width: rng.choice([-1, 1], width) for width in sorted({tensors[name].shape[-1] for name in names})}
    for name in [*names, "token_embd.weight"]:
        weight = tensors[name].read_floats()
        if ".ssm_out." in name:  # from three tiles of two key heads, to each key head's three value heads
            weight = weight.reshape(len(weight), 3, 2, -1).swapaxes(1, 2).reshape(weight.shape)
        width = weight.shape[1]
        tensors[name] = ArrayTensor(weight * signs[width] @ build_hadamard_matrix(BLOCK_SIZE, width))
    settings = {
        "version": 1,
        "block_size": BLOCK_SIZE,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": np.array(list(signs), np.int32),
        "sign_values": np.concatenate(list(signs.values())).astype(np.int32),
        "weight_names": names,
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": True,
    }
    metadata = {f"prism.hadamard.{key}": value for key, value in (settings | changes).items()}
    return write_model_gguf(path, checkpoint.metadata | metadata, tensors)


def test_q2_0_matches_ggml():
    rows = make_random_rows(GgmlType.Q2_0, 8, 256)

    np.testing.assert_array_equal(dequantize(GgmlType.Q2_0, rows), dequantize_with_ggml(GgmlType.Q2_0, rows))


@pytest.mark.parametrize(("name", "scales"), [("attn_q", [0.003]), ("attn_k", None), ("ffn_up_exps", range(1, 7))])
def test_fp8_tensor_is_read_with_its_scales(name, scales, tiny_model, tmp_path):
    checkpoint = open_checkpoint(tiny_model("qwen3.5-moe").directory)
    stem = f"blk.3.{name}"
    source = checkpoint.tensors[f"{stem}.weight"]
    codes = np.random.default_rng(0).integers(0, 256, (source.row_count, source.shape[-1]), np.uint8)
    codes[codes % 128 == 127] = 0  # NaN
    changes = {f"{stem}.weight": RawTensor(codes, GgmlType.F8_E4M3, source.shape)}
    if scales:
        changes |= {f"{stem}.{suffix}": ArrayTensor(np.array(scales, float)) for suffix in ("scale", "input_scale")}
    path = write_model_gguf(tmp_path / "fp8.gguf", checkpoint.metadata, {**checkpoint.tensors, **changes})
    row_scales = np.repeat(scales or [1], len(codes) // len(scales or [1]))

    actual = open_checkpoint(path).tensors[f"{stem}.weight"].read_floats()

    expected = dequantize_with_ggml(GgmlType.F8_E4M3, codes) * row_scales[:, None]
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-7)
    assert load_graph(path).ops == load_graph(tiny_model("qwen3.5-moe").directory).ops


def test_hadamard_folded_model_matches_transformers_and_llama_cpp(tiny_model, tmp_path, monkeypatch):
    model = tiny_model("qwen3.5")
    path = write_folded_model(model.directory, tmp_path / "folded.gguf")

    np.testing.assert_allclose(run_reference(path), model.expected, atol=5e-4)
    np.testing.assert_allclose(compute_logits(path), model.expected, atol=0.02)
    np.testing.assert_allclose(compute_llama_cpp_logits(path, monkeypatch), model.expected, atol=0.03)
    # A vision tower's output is not rotated, so it replaces the rows after the embedding's inverse transform.
    _, inverse, image_rows, *_ = insert_image_inputs(load_graph(path).ops, ImageInputSpec())
    assert inverse.is_inverse and isinstance(image_rows, InputEmbeddings)


def test_unsupported_uses_of_hadamard_folding_are_rejected(tiny_model, tmp_path):
    directory = tiny_model("qwen3.5").directory
    path = write_folded_model(directory, tmp_path / "future.gguf", version=3)

    with pytest.raises(UnsupportedError, match="version set to 3"):
        load_graph(path)
    with pytest.raises(UnsupportedError, match="adapter cannot be applied to Hadamard-folded"):
        open_checkpoint(path, [tmp_path])
    with pytest.raises(UnsupportedError, match=r"ffn_up\.weight folded in a GatedActivation"):
        load_graph(write_folded_model(directory, tmp_path / "half.gguf", weight_names=["blk.0.ffn_up.weight"]))


@pytest.mark.parametrize(("type_id", "is_corrupt"), [(139, False), (1 << 20, True)])
def test_check_reports_an_unknown_type_as_unsupported(type_id, is_corrupt, tmp_path):
    path = write_tiny_gguf(tmp_path / "model.gguf")
    tensor_info = b"output_norm.weight" + struct.pack("<IQ", 1, 64)
    path.write_bytes(path.read_bytes().replace(tensor_info + bytes(4), tensor_info + struct.pack("<I", type_id)))

    (result,) = check_models([str(path)])

    assert bool(result.errors) == is_corrupt
    assert any("unsupported type 139" in message for message in result.unverified) != is_corrupt
