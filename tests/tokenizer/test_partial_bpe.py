"""Partial BPE models and the tokenizer cache. The oracle is the full model, which other tests compare with peers."""

from dataclasses import replace

import msgspec
import pytest

from puna import settings
from puna.checkpoint import tokenizer_cache
from puna.checkpoint.checkpoint import Checkpoint
from puna.errors import ModelFileError
from puna.formats.gguf import Metadata
from puna.tokenizer import PromptSegment, Tokenizer, partial_bpe, presets
from puna.tokenizer.vocabulary import TokenType, Vocabulary
from tests.support.texts import generate_mixed_texts


@pytest.fixture(scope="module")
def byte_level_vocabulary(smollm_directory):
    return Tokenizer.from_directory(smollm_directory).vocabulary


@pytest.fixture(scope="module")
def sentencepiece_vocabulary(byte_level_vocabulary):
    """It has scores instead of merges, byte fallback, and no pre-tokenizer."""
    pieces = [text.replace("Ġ", "▁") for text in byte_level_vocabulary.tokens[17:6000]]
    tokens = ["<unk>", "<|im_end|>", *(f"<0x{byte:02X}>" for byte in range(0xF0)), *pieces]
    return Vocabulary(
        source="test",
        tokens=tokens,
        types=[TokenType.UNKNOWN, TokenType.CONTROL] + [TokenType.BYTE] * 0xF0 + [TokenType.NORMAL] * len(pieces),
        scores=[-float(token // 3) for token in range(len(tokens))],
        rules=presets.build_sentencepiece_bpe_rules("<unk>", add_space_prefix=True),
    )


@pytest.fixture(scope="module")
def whole_word_vocabulary(byte_level_vocabulary):
    """It has `ignore_merges`, and a token with a character that is not a token itself."""
    vocabulary = byte_level_vocabulary
    rules = msgspec.structs.replace(vocabulary.rules, model=vocabulary.rules.model | {"ignore_merges": True})
    tokens = ["zzqx" if text == "Ġthe" else text for text in vocabulary.tokens]
    merges = [merge for merge in vocabulary.merges if "Ġthe" not in (merge.replace(" ", ""), *merge.split(" "))]
    assert "Ą" not in tokens
    return replace(vocabulary, tokens=[*tokens, "ĄĄ"], types=[*vocabulary.types, 1], merges=merges, rules=rules)


@pytest.mark.parametrize("name", ["byte_level", "sentencepiece", "whole_word"])
def test_partial_model_encodes_like_the_full_model(request, monkeypatch, name):
    monkeypatch.setattr(partial_bpe, "CHARACTER_BUDGET", 10**9)
    full = Tokenizer(request.getfixturevalue(f"{name}_vocabulary"))
    indexes = []
    full.after_warm_up = indexes.append
    full.warm_up()
    deferred = Tokenizer(full.vocabulary, *indexes)
    for text in ["", "zzqx", "\x04\x04", " " * 90, *generate_mixed_texts(100, extra=["<|im_end|>"])]:
        segments = [PromptSegment("<|im_end|>", True), PromptSegment(f"{text}<|im_end|>")]
        assert deferred.encode(text) == full.encode(text)
        assert deferred.encode_segments(segments) == full.encode_segments(segments)
        assert deferred.encode_bytes(text.encode()) == full.encode_bytes(text.encode())
    assert deferred.is_deferred


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PUNA_WEIGHT_CACHE", "1G")
    monkeypatch.setattr(settings, "get_tokenizer_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(tokenizer_cache, "MIN_CACHED_TOKENS", 1)
    return tmp_path


@pytest.fixture(scope="module")
def metadata(sentencepiece_vocabulary):
    return Metadata(Tokenizer(sentencepiece_vocabulary).to_gguf())


def open_tokenizer(metadata):
    tokenizer = Checkpoint("model", (), metadata, {}).tokenizer
    tokenizer.warm_up(may_defer=True)
    return tokenizer


def test_cached_tokenizer_builds_its_full_model_only_for_a_long_text(cache_directory, metadata):
    first = open_tokenizer(metadata)
    second = open_tokenizer(metadata)
    assert second.vocabulary == first.vocabulary
    segments = [PromptSegment("<|im_end|>", True), PromptSegment("the end<|im_end|>")]
    assert second.encode_segments(segments) == first.encode_segments(segments)
    assert second.is_deferred and not first.is_deferred
    long_text = "".join(generate_mixed_texts(50)) * 20
    assert second.encode(long_text) == first.encode(long_text)
    assert not second.is_deferred
    assert second.encode_segments(segments) == first.encode_segments(segments)


def test_corrupt_cache_file_is_rewritten(cache_directory, metadata):
    open_tokenizer(metadata)
    (path,) = cache_directory.iterdir()
    contents = path.read_bytes()
    path.write_bytes(contents.replace(b"<|im_end|>", b"<|im_enD|>"))
    assert open_tokenizer(metadata).get_token_text(1) == "<|im_end|>"
    assert path.read_bytes() == contents


def test_invalid_tokenizer_fails_every_load(cache_directory, metadata):
    open_tokenizer(metadata)
    for _ in range(2):
        with pytest.raises(ModelFileError, match="cannot be built"):
            open_tokenizer(metadata | {"tokenizer.ggml.merges": ["missing tokens"]})


def test_file_count_is_bounded(cache_directory, metadata, monkeypatch):
    monkeypatch.setattr(tokenizer_cache, "MAX_FILE_COUNT", 2)
    for token in range(4):
        assert open_tokenizer(metadata | {"tokenizer.ggml.eos_token_id": token}).eos_id == token
    assert len(list(cache_directory.iterdir())) == 2
