"""The contract of Tokenizer, for every source format."""

import json
import random
import subprocess
import sys

import pytest
import tokenizers

from puna.errors import ModelFileError, RequestError, UnsupportedError
from puna.tokenizer import PromptSegment, Tokenizer
from tests.support.texts import generate_mixed_texts
from tests.support.tiny import write_tiny_gguf, write_tokenizer
from tests.support.vocabularies import copy_packaged_vocabulary


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request, smollm_directory, tmp_path_factory):
    is_smol = request.param == "byte-level"
    return Tokenizer.from_directory(
        smollm_directory if is_smol else copy_packaged_vocabulary("mistral-v3", tmp_path_factory.mktemp("v3")).parent
    )


@pytest.fixture
def tiny_tokenizer(tmp_path):
    write_tokenizer(tmp_path)
    return Tokenizer.from_directory(tmp_path)


def test_encode_bytes_is_exact_for_partial_utf8(tokenizer):
    rng = random.Random(0)
    for text in generate_mixed_texts(200, extra=[tokenizer.get_token_text(1)]):
        # SmolLM2 has no token for a few control characters.
        data = text.replace("\x00", "").encode()
        data = data[rng.randint(0, 2) : rng.randint(0, len(data) + 20)]
        ids = tokenizer.encode_bytes(data)
        assert b"".join(map(tokenizer.token_bytes, ids)) == data
        assert not tokenizer.control_ids.intersection(ids)


def test_only_trusted_text_yields_control_tokens(tokenizer):
    name = tokenizer.get_token_text(2)
    assert 2 not in tokenizer.encode(f"a{name}b")
    for user_segments in ([PromptSegment(f"say {name}!")], [PromptSegment(name[:2]), PromptSegment(name[2:], True)]):
        segments = [PromptSegment(f"user{name}", True), *user_segments, PromptSegment(f"{name}end", True)]
        ids = tokenizer.encode_segments(segments)
        assert ids.count(2) == 2
        assert tokenizer.decode(ids).replace(" ", "") == "".join(segment.text for segment in segments).replace(" ", "")
    segments = [PromptSegment(f"{name}us", True), PromptSegment("er words "), PromptSegment(name, True)]
    assert tokenizer.encode_segments(segments) == tokenizer.encode(f"{name}user words {name}", special=True)


def test_lone_surrogate_raises_request_error(tiny_tokenizer):
    with pytest.raises(RequestError, match="surrogate"):
        tiny_tokenizer.encode("a\ud800")


def test_truncation_matches_tokenizers_library(download_tokenizer):
    directory = download_tokenizer("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer = Tokenizer.from_directory(directory)
    reference = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    reference.no_padding()
    for limit in (8, 9, 30):
        reference.enable_truncation(limit)
        for first, second in [(20, None), (20, 2), (2, 20), (20, 21), (21, 20), (20, 20)]:
            texts = ("one " * first, second and "two " * second)
            assert tokenizer.encode_input(*texts, max_length=limit).ids == reference.encode(*texts).ids


def test_vocabulary_is_resized_to_embedding_rows(tiny_tokenizer, tmp_path):
    longer = tiny_tokenizer.resize_to_embeddings(len(tiny_tokenizer) + 5)
    assert longer.unused_ids == set(range(len(tiny_tokenizer), len(tiny_tokenizer) + 5))
    assert longer.token_bytes(len(tiny_tokenizer)) == b""
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<pad>": len(tiny_tokenizer)}))
    padded = Tokenizer.from_directory(tmp_path)
    assert padded.resize_to_embeddings(len(tiny_tokenizer)).encode("<pad>", special=True) == tiny_tokenizer.encode(
        "<pad>"
    )
    with pytest.raises(ModelFileError, match=f"'<pad>'.*{len(padded)} tokens.*{len(tiny_tokenizer)} rows"):
        padded.resize_to_embeddings(len(tiny_tokenizer), "{{ '<pad>' }}")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("ggml.model", "rwkv", "rwkv"),
        ("ggml.pre", "unheard-of", "unheard-of"),
        ("ggml.tokens", [], "no tokenizer"),
        ("ggml.tokens", [1, 2], "wrong type"),
        ("ggml.token_type", [1], "1 items"),
        ("ggml.merges", ["no such"], "cannot be built"),
        ("ggml.merges", ["three part merge"], "cannot be built"),
        ("ggml.eos_token_id", "2", "wrong type"),
        ("puna.rules", "{", "cannot be read"),
        ("puna.rules", '{"normalizer": {}}', "malformed"),
    ],
)
def test_invalid_metadata_error_names_file_and_cause(tiny_tokenizer, key, value, cause):
    metadata = {key: value for key, value in tiny_tokenizer.to_gguf().items() if ".puna." not in key}
    with pytest.raises((ModelFileError, UnsupportedError), match=f"^my.gguf: .*{cause}"):
        Tokenizer.from_gguf(metadata | {f"tokenizer.{key}": value}, "my.gguf").encode("a")


def run_tokenize(*arguments, data):
    command = [sys.executable, "-m", "puna", "tokenize", *map(str, arguments)]
    return subprocess.run(command, input=data, capture_output=True)


def test_tokenize_command_reads_exact_bytes(tiny_tokenizer, tmp_path, round_trip_gguf):
    text = "\ufeff the\r\n<|im_end|>é\n"
    expected = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    round_trip_gguf(tiny_tokenizer)
    for model in (tmp_path, tmp_path / "vocabulary.gguf", write_tiny_gguf(tmp_path / "model.gguf")):
        assert json.loads(run_tokenize(model, data=text.encode()).stdout) == expected
    assert 2 not in json.loads(run_tokenize(tmp_path, "--no-special", data=text.encode()).stdout)
    failed = run_tokenize(tmp_path, data=b"ab\xff")
    assert (failed.returncode, b"not UTF-8 at byte 2" in failed.stderr) == (1, True)
