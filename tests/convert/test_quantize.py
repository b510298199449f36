"""Quantization presets, compared with llama.cpp's, and importance weighting."""

import struct

import numpy as np
import pytest

from puna.convert.presets import QUANT_PRESETS, choose_tensor_types, get_quant_preset
from puna.convert.quantize import quantize_tensors
from puna.errors import ModelFileError, RequestError
from puna.formats.checksum_io import write_gguf_with_checksums
from puna.formats.gguf import read_gguf, write_gguf
from puna.formats.tensor import ArrayTensor
from puna.quant.types import GgmlType as T
from tests.support.corruption import dequantize_reference
from tests.support.tiny import write_tiny_gguf

UP = "blk.0.ffn_up.weight"
SHAPES = {
    "grouped": {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 1, "vocab_size": 264},
    "short rows": {"hidden_size": 64, "intermediate_size": 256, "tie_word_embeddings": True},
}


@pytest.fixture(scope="module", params=SHAPES)
def eight_layer_gguf(request, tmp_path_factory):
    return write_tiny_gguf(tmp_path_factory.mktemp("deep") / "f32.gguf", num_hidden_layers=8, **SHAPES[request.param])


def test_preset_tensor_types_match_llama_cpp(eight_layer_gguf, tmp_path, run_llama_cpp):
    source = read_gguf(eight_layer_gguf)
    for name in QUANT_PRESETS.keys() - {"Q2_K_S"}:  # llama.cpp requires an imatrix for Q2_K_S.
        run_llama_cpp("quantize", eight_layer_gguf, tmp_path / "expected.gguf", name, 1)
        expected = read_gguf(tmp_path / "expected.gguf")

        added_metadata, actual = quantize_tensors(source.metadata, source.tensors, get_quant_preset(name.lower()))

        assert {key: actual[key].type for key in actual} == {
            key: info.type for key, info in expected.tensor_infos.items()
        }, name
        assert added_metadata["general.file_type"] == expected.metadata["general.file_type"]


def test_indivisible_row_length_uses_fallback_type():
    tensors = {f"blk.0.w{width}.weight": ArrayTensor(np.ones((2, width))) for width in (512, 576, 40)}
    assert list(choose_tensor_types({}, tensors, get_quant_preset("q4_k"), False).values()) == [T.Q4_K, T.Q5_0, T.F16]


def test_a_sparse_attention_indexer_keeps_eight_bits():
    tensors = {f"blk.3.indexer.{part}_proj.weight": ArrayTensor(np.ones((2, 256))) for part in "qk"}
    assert list(choose_tensor_types({}, tensors, get_quant_preset("q2_k"), False).values()) == [T.Q8_0, T.Q8_0]


def test_unknown_preset_error_lists_choices():
    with pytest.raises(RequestError, match=r"iq9.*Q4_K_M"):
        get_quant_preset("iq9")


def test_output_is_independent_of_thread_count(monkeypatch):
    tensor = ArrayTensor(np.random.default_rng(0).standard_normal((3000, 512)))
    streamed = set()
    for threads in "13":
        monkeypatch.setenv("PUNA_THREADS", threads)
        quantized = quantize_tensors({}, {UP: tensor}, get_quant_preset("q4_k_m"))[1][UP]
        streamed.add(b"".join(chunk.tobytes() for _, chunk in quantized.iterate_chunks()))
    assert streamed == {quantized.read().tobytes()}


@pytest.mark.parametrize("name", ["q8_0", "q6_k", "q5_0", "q4_k_m", "q3_k_m", "q2_k"])
def test_a_quantized_model_passes_the_check(f32_gguf, tmp_path, run_cli, name):
    source = read_gguf(f32_gguf)
    added_metadata, tensors = quantize_tensors(source.metadata, source.tensors, get_quant_preset(name))
    with (tmp_path / "out.gguf").open("wb") as out:
        write_gguf_with_checksums(out, source.metadata | added_metadata, tensors)
    assert "21 of 21 tensors match" in run_cli("check", tmp_path / "out.gguf").out


def test_weights_too_large_for_the_type_name_their_tensor():
    with pytest.raises(ModelFileError, match=f"{UP} has weights that are too large for F16"):
        quantize_tensors({}, {UP: ArrayTensor(np.full((2, 32), 1e5))}, get_quant_preset("f16"))[1][UP].read()


def write_imatrix(path, sums, file_format):
    with path.open("wb") as out:
        if file_format == "gguf":
            write_gguf(out, {"general.type": "imatrix"}, {f"{UP}.in_sum2": ArrayTensor(sums)})
        else:
            out.write(
                struct.pack(f"<II{len(UP)}sII", 1, len(UP), UP.encode(), 5, sums.size) + np.float32(sums).tobytes()
            )
    return path


@pytest.mark.parametrize("file_format", ["gguf", "legacy"])
def test_imatrix_reduces_error_per_expert(tmp_path, file_format):
    values = np.random.default_rng(0).standard_normal((2, 300, 256))
    important = np.arange(256) % 16 == np.array([[0], [5]])
    imatrix = write_imatrix(tmp_path / "imatrix", np.where(important, 1000.0, 1.0), file_format)

    quantized = quantize_tensors({}, {UP: ArrayTensor(values)}, get_quant_preset("q4_k_s"), imatrix)[1][UP]

    errors = ((dequantize_reference(quantized) - values) ** 2).mean(axis=1)
    assert errors[important].max() < errors[~important].mean() / 2


def test_norm_importance_reduces_error_of_amplified_columns():
    values = np.random.default_rng(0).standard_normal((300, 256))
    amplified = np.arange(256) % 16 == 0
    tensors = {UP: ArrayTensor(values), "blk.0.ffn_norm.weight": ArrayTensor(np.where(amplified, -8.0, 1.0))}

    errors = (
        (dequantize_reference(quantize_tensors({}, tensors, get_quant_preset("q4_k_s"))[1][UP]) - values) ** 2
    ).mean(axis=0)

    assert errors[amplified].max() < errors[~amplified].mean() / 2


def test_invalid_imatrix_is_rejected(tmp_path):
    tensors = {UP: ArrayTensor(np.ones((2, 256)))}
    imatrix = write_imatrix(tmp_path / "i", np.ones((1, 128)), "gguf")
    with pytest.raises(ModelFileError, match=f"another model: it has 128 columns for {UP}, not 256"):
        quantize_tensors({}, tensors, get_quant_preset("q4_0"), imatrix)
    imatrix.write_text("some calibration text")
    with pytest.raises(ModelFileError, match="llama-imatrix"):
        quantize_tensors({}, tensors, get_quant_preset("q4_0"), imatrix)
