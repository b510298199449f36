"""What puna infers from a header: the task, a guessed pre-tokenizer and a dropped sliding window."""

import numpy as np
import pytest

from puna.backends.llamacpp.graph import build_header_graph
from puna.checkpoint import open_checkpoint
from puna.formats.tensor import ArrayTensor
from puna.graph.model_graph import Task
from puna.models.build import build_graph
from puna.models.sliding_window import find_window_warning
from puna.tokenizer.gguf import RULES_KEY, find_pre_tokenizer_warning
from puna.tools.show import show_model
from tests.support.corruption import rewrite_gguf
from tests.support.tiny import write_tiny_directory, write_tiny_gguf

MISTRAL_7B = {
    "general.architecture": "llama",
    "llama.block_count": 32,
    "llama.context_length": 32768,
    "llama.embedding_length": 4096,
    "llama.feed_forward_length": 14336,
    "llama.attention.head_count_kv": 8,
    "llama.rope.freq_base": 10000.0,
}


@pytest.mark.parametrize(
    ("metadata", "has_classifier", "task", "capability"),
    [
        ({}, False, Task.GENERATE, "completion"),
        ({"llama.pooling_type": 0}, False, Task.GENERATE, "completion"),
        ({"llama.pooling_type": 3}, False, Task.EMBED, "embedding"),
        ({"llama.attention.causal": False}, False, Task.EMBED, "embedding"),
        ({}, True, Task.RANK, "rerank"),
        ({"llama.pooling_type": 4}, True, Task.RANK, "rerank"),
    ],
)
def test_show_and_back_ends_detect_the_same_task(q8_gguf, tmp_path, metadata, has_classifier, task, capability):
    tensors = {"cls.output.weight": ArrayTensor(np.ones((1, 256), np.float32))} if has_classifier else {}
    path = rewrite_gguf(q8_gguf, tmp_path / "model.gguf", metadata, tensors)
    checkpoint = open_checkpoint(path)

    assert build_graph(checkpoint.metadata, checkpoint.tensors).task is task
    assert build_header_graph(checkpoint).task is task
    assert show_model(str(path), allow_paths=True)["capabilities"] == [capability]


@pytest.mark.parametrize(
    ("metadata", "tensor_name", "expected"),
    [
        ({"general.architecture": "bert"}, None, ["embedding"]),
        ({"general.architecture": "bert"}, "cls.weight", ["rerank"]),
        ({"general.architecture": "gemma3"}, "dense.0.weight", ["embedding"]),
        ({"llama.pooling_type": 9}, None, None),
    ],
)
def test_show_detects_the_task_without_a_valid_pooling_type(q8_gguf, tmp_path, metadata, tensor_name, expected):
    tensors = {tensor_name: ArrayTensor(np.ones((4, 256), np.float32))} if tensor_name else {}
    path = rewrite_gguf(q8_gguf, tmp_path / "model.gguf", metadata, tensors)

    assert show_model(str(path), allow_paths=True).get("capabilities") == expected


@pytest.mark.parametrize(
    ("architecture", "pre", "expected"),
    [("llama", "default", "'default'"), ("llama", "", "'default'"), ("qwen2", "default", "'qwen2'")],
)
def test_a_guessed_pre_tokenizer_is_named(q8_gguf, tmp_path, architecture, pre, expected):
    metadata = {"general.architecture": architecture, "tokenizer.ggml.pre": pre, RULES_KEY: "{}"}

    (warning,) = open_checkpoint(rewrite_gguf(q8_gguf, tmp_path / "model.gguf", metadata)).notes
    assert f"puna guesses {expected}" in warning


def test_a_guess_made_by_dialect_translation_is_reported(q8_gguf, tmp_path):
    metadata = {"general.architecture": "mistral3", "tokenizer.ggml.pre": "default", RULES_KEY: "{}"}

    (warning,) = open_checkpoint(rewrite_gguf(q8_gguf, tmp_path / "model.gguf", metadata)).notes
    assert "puna guesses 'tekken'" in warning


def test_a_declared_or_identified_pre_tokenizer_gives_no_warning(q8_gguf):
    llama3 = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": ["a"] * 128000 + ["<|begin_of_text|>"]}

    assert open_checkpoint(q8_gguf).notes == ()
    assert find_pre_tokenizer_warning(llama3, llama3, "llama3.gguf") is None


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        (MISTRAL_7B, "--set llama.attention.sliding_window=4096"),
        (MISTRAL_7B | {"llama.rope.freq_base": 1e6}, None),
        (MISTRAL_7B | {"llama.context_length": 4096}, None),
        (MISTRAL_7B | {"llama.attention.sliding_window": 0}, None),
        ({"general.architecture": "phi3", "phi3.context_length": 4096}, "--set phi3.attention.sliding_window=2047"),
        ({"general.architecture": "phi3", "phi3.context_length": 131072}, None),
        ({"general.architecture": "cohere2"}, "cohere2 models use a sliding window"),
    ],
)
def test_a_dropped_sliding_window_is_detected(metadata, expected):
    warning = find_window_warning(metadata)

    assert warning is None if expected is None else expected in warning


def test_check_reports_a_dropped_sliding_window(q8_gguf, tmp_path, run_cli):
    path = rewrite_gguf(q8_gguf, tmp_path / "model.gguf", {"general.architecture": "phi3", "phi3.context_length": 4096})

    assert "phi3.attention.sliding_window is missing" in run_cli("check", path).out


def test_a_config_that_declares_full_attention_gives_no_warning(tmp_path):
    path = write_tiny_gguf(tmp_path / "model.gguf", model_type="phi3", max_position_embeddings=4096)

    assert open_checkpoint(path).notes == ()


@pytest.mark.parametrize(("window", "is_reported"), [(64, True), (None, False)])
def test_convert_reports_a_window_that_llama_cpp_ignores(tmp_path, run_cli, window, is_reported):
    directory = write_tiny_directory(tmp_path / "model", model_type="mistral", sliding_window=window)
    result = run_cli("convert", directory, tmp_path / "model.gguf")

    assert result.code == 0
    assert ("llama.cpp ignores this model's sliding window" in result.out + result.err) == is_reported
