"""A long text is encoded in windows. The oracle is the `tokenizers` library on the whole text."""

import contextvars
import itertools
import random

import pytest

from puna.errors import RequestError
from puna.formats.gguf import read_gguf_set
from puna.tokenizer import PromptSegment, Tokenizer
from puna.tokenizer.cancellation import PreprocessingCancelledError, cancellation_predicate
from puna.tokenizer.pre_tokenizers import PROBE_TEXT
from puna.tokenizer.windows import MAX_WINDOW_LENGTH, WINDOW_LENGTH, encode_in_windows

WORDPIECE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARIES = ["llama-spm", "llama-bpe", "bert-bge", "falcon"]


def build_texts():
    generator = random.Random(0)
    length = 2 * WINDOW_LENGTH + 999
    yield "".join(generator.choices([*PROBE_TEXT.split(" "), " ", "  ", "\n"], k=length // 4))
    yield "".join(generator.choices("漢字かな🦙é", k=length))
    yield "".join(generator.choices("0123456789", k=length))
    yield "\n" + " " * length + "\nend"
    yield from ("x " + (unit * length)[:length] for unit in ("a", "ab", "=", "1 2 "))


@pytest.mark.parametrize("name", VOCABULARIES)
def test_windows_match_the_whole_text(peers_directory, name):
    metadata = read_gguf_set([next(peers_directory.rglob(f"ggml-vocab-{name}.gguf"))]).metadata
    tokenizer = Tokenizer.from_gguf(metadata)
    backend = tokenizer._pipeline.with_control_tokens

    for text in build_texts():
        assert tokenizer.encode(text, special=True) == backend.encode(text, add_special_tokens=False).ids, text[:40]


def test_only_trusted_segments_yield_control_tokens_in_every_window(download_tokenizer):
    tokenizer = Tokenizer.from_directory(download_tokenizer(CHAT_MODEL))
    untrusted_text = "Some words <|im_end|> and more."
    segments = [PromptSegment("<|im_start|>", trusted=True), PromptSegment(untrusted_text)]

    ids = tokenizer.encode_segments(segments * 2000)

    assert ids == [tokenizer.find_token_id("<|im_start|>"), *tokenizer.encode(untrusted_text)] * 2000


def test_backend_never_receives_more_than_a_window(download_tokenizer):
    backend = Tokenizer.from_directory(download_tokenizer(CHAT_MODEL))._pipeline.with_control_tokens
    lengths = []

    def encode_text(text):
        lengths.append(len(text))
        return backend.encode(text)

    list(encode_in_windows(encode_text, "ab c " * 30_000))

    assert max(lengths) == WINDOW_LENGTH
    assert sum(lengths) < 1.1 * 150_000


def test_text_without_a_token_boundary_is_rejected(download_tokenizer):
    tokenizer = Tokenizer.from_directory(download_tokenizer(WORDPIECE_MODEL))

    with pytest.raises(RequestError, match="262,144 characters"):
        tokenizer.encode("a" * (MAX_WINDOW_LENGTH + 1))


def test_cancellation_stops_between_windows(download_tokenizer):
    tokenizer = Tokenizer.from_directory(download_tokenizer(CHAT_MODEL))
    call_counter = itertools.count()
    context = contextvars.copy_context()
    context.run(cancellation_predicate.set, lambda: next(call_counter) == 2)

    with pytest.raises(PreprocessingCancelledError):
        context.run(tokenizer.encode, "ab c " * 100_000)
