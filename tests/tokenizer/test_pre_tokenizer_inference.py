"""The pre-tokenizer of a byte-level GGUF whose `tokenizer.ggml.pre` is missing or `custom`."""

from dataclasses import replace

import msgspec
import pytest

from puna.tokenizer.gguf import find_pre_tokenizer_warning, read_vocabulary, write_vocabulary
from puna.tokenizer.pre_tokenizers import build_byte_level_config

DEEPSEEK_BOS = "<\uff5cbegin▁of▁sentence\uff5c>"


def make_metadata(architecture, token_id=0, special_token="<s>"):
    return {
        "general.architecture": architecture,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": [*map(str, range(token_id)), special_token, "a", "b", "ab"],
        "tokenizer.ggml.merges": ["a b"],
    }


@pytest.mark.parametrize(
    ("architecture", "token_id", "special_token", "expected_name"),
    [
        ("starcoder2", 1, "<fim_prefix>", "starcoder"),
        ("llama", 1, "<fim_prefix>", "starcoder"),
        ("llama", 32013, DEEPSEEK_BOS, "deepseek-coder"),
        ("deepseek2", 0, DEEPSEEK_BOS, "deepseek-v3"),
        ("stablelm", 1, "<|padding|>", "olmo"),
        ("nemotron_h", 999, "<SPECIAL_999>", "tekken"),
    ],
)
def test_a_special_token_identifies_the_pre_tokenizer(architecture, token_id, special_token, expected_name):
    metadata = make_metadata(architecture, token_id, special_token)
    expected = read_vocabulary(metadata | {"tokenizer.ggml.pre": expected_name}, "model.gguf")

    assert read_vocabulary(metadata, "model.gguf").rules == expected.rules
    assert find_pre_tokenizer_warning(metadata, metadata, "model.gguf") is None


@pytest.mark.parametrize(("architecture", "expected_name"), [("falcon", "falcon"), ("stablelm", "stablelm2")])
def test_the_architecture_gives_a_guess(architecture, expected_name):
    metadata = make_metadata(architecture)

    assert f"puna guesses {expected_name!r}" in find_pre_tokenizer_warning(metadata, metadata, "model.gguf")


@pytest.mark.parametrize("architecture", ["qwen2", "mistral3", "glm4"])
def test_a_custom_pre_tokenizer_takes_no_rules_from_the_architecture(architecture):
    vocabulary = read_vocabulary(make_metadata("llama"), "model.gguf")
    rules = msgspec.structs.replace(vocabulary.rules, pre_tokenizer=build_byte_level_config(r"\S{1,2}"))
    metadata = write_vocabulary(replace(vocabulary, rules=rules)) | {"general.architecture": architecture}

    assert metadata["tokenizer.ggml.pre"] == "custom"
    assert read_vocabulary(metadata, "model.gguf").rules == rules
