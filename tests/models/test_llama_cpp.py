"""GGUF interoperability with llama.cpp, in both directions. transformers is the oracle where the two disagree."""

import shutil

import numpy as np
import pytest

from puna.checkpoint.loader import open_checkpoint
from puna.errors import ModelFileError
from tests.models import llama_cpp_oracle
from tests.models.outputs import convert_to_gguf, run_reference, write_model_gguf
from tests.models.test_on_cpu import compute_logits
from tests.support.model_configs import (
    DECODERS,
    ENCODERS,
    MODEL_NAMES,
    MULTIMODAL,
    RENAMED_LAYER_TYPES,
    TOKENS,
    VOCAB_SIZE,
    make_jais,
    write_published_layer_types,
)

# llama.cpp does not implement these models' settings, and ignores them.
IGNORED = {"mistral", "ministral", "qwen2-windowed", "qwen3-moe-unnormalized", "gpt-oss", "starcoder2-windowed"}
# llama.cpp's converter rejects these, or writes a file with a missing or incorrect tensor.
NOT_CONVERTED = {"llama-longrope", "gemma4-unified", "qwen3-vl-moe", "qwen3-reranker", "stablelm-parallel"}
NOT_CONVERTED |= {"qwen4", "qwen4-moe", "nemotron-h", "mpnet"}
WITHOUT_POOLER = {"bert-reranker", "bert-two-labels"}
# llama.cpp ignores Phi-3's sliding window, and expects QK norms only in a Command R of 64 layers.
# It also applies EXAONE 4's window only in a model of 64 layers, and knows DeepSeek V2 Lite by its 27.
NOT_RUN = {"phi3", "command-r-plus", "exaone4-windowed", "deepseek-v2-lite-moe"}
# conda-forge's build predates these. tests/backends/llamacpp runs them on the newer llama.cpp of the Python bindings.
NOT_RUN |= {name for name in MODEL_NAMES if name.startswith(("flint", "laguna", "muse-glimmer", "qwen4", "lfm3"))}
NOT_RUN |= {"embedding-gemma2", "mpnet"}  # no llama.cpp has MPNet


@pytest.fixture(scope="module")
def jais_directory(tmp_path_factory):
    return make_jais(tmp_path_factory.mktemp("tiny_models") / "jais")


@pytest.fixture(scope="module")
def converted_ggufs(peers_directory, tiny_model, jais_directory, tmp_path_factory):
    directories = {name: tiny_model(name).directory for name in MODEL_NAMES if name not in IGNORED | NOT_CONVERTED}
    for name in directories.keys() & RENAMED_LAYER_TYPES:
        directories[name] = shutil.copytree(directories[name], tmp_path_factory.mktemp("published") / name)
        write_published_layer_types(directories[name])
    directories["jais"] = jais_directory
    llama_cpp_oracle.convert_directories(peers_directory, directories.values())
    return {name: directory.with_name(f"{directory.name}.peer.gguf") for name, directory in directories.items()}


def compute_log_softmax(logits):
    return logits - np.log(np.exp(logits).sum())


@pytest.mark.parametrize("name", [name for name in MODEL_NAMES if name not in IGNORED | NOT_CONVERTED | WITHOUT_POOLER])
def test_gguf_from_llama_cpp_matches_transformers(name, tiny_model, converted_ggufs):
    np.testing.assert_allclose(run_reference(converted_ggufs[name]), tiny_model(name).expected, atol=3e-4)


def test_fused_delta_rule_projections_run_on_the_cpu(tiny_model, converted_ggufs):
    assert {"blk.0.attn_qkv_gate.weight", "blk.0.ssm_beta_alpha.weight"} <= set(
        open_checkpoint(converted_ggufs["qwen3.5"]).tensors
    )

    np.testing.assert_allclose(
        compute_logits(converted_ggufs["qwen3.5"]), compute_logits(tiny_model("qwen3.5").directory), atol=1e-3
    )


@pytest.mark.parametrize("name", sorted(WITHOUT_POOLER))
def test_reranker_without_pooler_is_rejected(name, converted_ggufs):
    with pytest.raises(ModelFileError, match="pooler is missing"):
        run_reference(converted_ggufs[name])


@pytest.mark.parametrize("name", [name for name in DECODERS | MULTIMODAL if name not in IGNORED | NOT_RUN])
def test_converted_decoder_runs_in_llama_cpp(name, peers_directory, tiny_model, tmp_path):
    model = tiny_model(name)

    logprobs = llama_cpp_oracle.fetch_logprobs(
        peers_directory, convert_to_gguf(model.directory, tmp_path / "model.gguf"), TOKENS, VOCAB_SIZE
    )

    # llama.cpp uses a 16-bit lookup table for GELU. For gpt-oss, it rounds YaRN's ramp and quantizes MXFP4's inputs.
    tolerance = {"gpt-oss-mxfp4": 0.2, "gemma4-unified": 0.03}.get(name, 0.01)
    np.testing.assert_allclose(logprobs, compute_log_softmax(model.expected[-1]), atol=tolerance)


@pytest.mark.parametrize(
    "name", [name for name in (*ENCODERS, "bert-reranker", "xlm-roberta-reranker") if name not in NOT_RUN]
)
def test_converted_encoder_runs_in_llama_cpp(name, peers_directory, tiny_model, tmp_path):
    model = tiny_model(name)

    rows = llama_cpp_oracle.fetch_embedding(
        peers_directory, convert_to_gguf(model.directory, tmp_path / "model.gguf"), TOKENS
    )

    np.testing.assert_allclose(rows[:, : model.expected.shape[1]], model.expected, atol=1e-3)


def test_granite_without_rope_matches_llama_cpp(peers_directory, tiny_model, tmp_path):
    model = open_checkpoint(tiny_model("granite").directory)
    path = write_model_gguf(
        tmp_path / "g.gguf", model.metadata | {"granite.rope.scaling.finetuned": False}, model.tensors
    )

    np.testing.assert_allclose(
        compute_log_softmax(run_reference(path)[-1]),
        llama_cpp_oracle.fetch_logprobs(peers_directory, path, TOKENS, VOCAB_SIZE),
        atol=1e-4,
    )


def test_jais_matches_llama_cpp_both_ways(peers_directory, jais_directory, converted_ggufs, tmp_path):
    expected = llama_cpp_oracle.fetch_logprobs(peers_directory, converted_ggufs["jais"], TOKENS, VOCAB_SIZE)
    puna_gguf = convert_to_gguf(jais_directory, tmp_path / "jais.gguf")

    for source in (jais_directory, puna_gguf, converted_ggufs["jais"]):
        np.testing.assert_allclose(compute_log_softmax(run_reference(source)[-1]), expected, atol=1e-4)
    np.testing.assert_allclose(
        llama_cpp_oracle.fetch_logprobs(peers_directory, puna_gguf, TOKENS, VOCAB_SIZE), expected, atol=1e-4
    )
