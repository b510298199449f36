"""Ids and bytes compared with the model authors' tokenizers and with llama.cpp's test vectors."""

import pytest

from puna.checkpoint import open_checkpoint
from puna.tokenizer import Tokenizer
from tests.support.texts import generate_mixed_texts
from tests.support.vocabularies import PACKAGED_VOCABULARIES, copy_packaged_vocabulary

TEST_SEPARATOR = "\n__ggml_vocab_test__\n"
TEXTS = generate_mixed_texts(400)


def load_reference(name, path):
    """Return the encode and decode functions of the reference tokenizer `name`."""
    if name == "llama3":
        from llama_models.llama3.tokenizer import Tokenizer as Reference
    elif name == "tekken":
        from mistral_common.tokens.tokenizers.tekken import Tekkenizer

        Reference = Tekkenizer.from_file
    else:
        from mistral_common.tokens.tokenizers.sentencepiece import SentencePieceTokenizer as Reference
    reference = Reference(path)
    return lambda text: reference.encode(text, bos=False, eos=False), reference.decode


@pytest.mark.parametrize("name", PACKAGED_VOCABULARIES)
def test_ids_and_bytes_match_reference(name, tmp_path, round_trip_gguf):
    path = copy_packaged_vocabulary(name, tmp_path)
    encode, decode = load_reference(name, path)
    original = Tokenizer.from_directory(tmp_path)
    for tokenizer in (
        (original, round_trip_gguf(original)) if name.startswith("mistral") else (round_trip_gguf(original),)
    ):
        for text in TEXTS:
            ids = tokenizer.encode(text)
            assert ids == encode(text), text
            space = " " if ids and name.startswith("mistral") else ""
            assert b"".join(map(tokenizer.token_bytes, ids)).decode() == space + decode(ids)
            assert tokenizer.decode(ids) == decode(ids)


def test_llama_cpp_gguf_matches_reference(peers_directory, tmp_path):
    encode, _ = load_reference("llama3", copy_packaged_vocabulary("llama3", tmp_path))
    tokenizer = open_checkpoint(peers_directory / "llama.cpp/models/ggml-vocab-llama-bpe.gguf").tokenizer
    assert [text for text in TEXTS if tokenizer.encode(text) != encode(text)] == []


def test_llama_cpp_test_vectors_match(peers_directory):
    inputs = sorted(peers_directory.glob("llama.cpp/models/ggml-vocab-*.gguf.inp"))
    for path in inputs:
        tokenizer = open_checkpoint(path.with_suffix("")).tokenizer
        texts = path.read_bytes().decode().removesuffix(TEST_SEPARATOR).split(TEST_SEPARATOR)
        expected = [list(map(int, line.split())) for line in path.with_suffix(".out").read_text().splitlines()]
        assert [tokenizer.encode(text) for text in texts] == expected, path.name
    assert len(inputs) >= 15
