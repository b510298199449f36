"""A corrupt SentencePiece normalization table is an error, not an abort or a panic in `tokenizers`."""

import struct

import pytest

from puna.errors import ModelFileError
from puna.tokenizer import Tokenizer
from puna.tokenizer.sentencepiece import read_sentencepiece


def encode_field(number, payload):
    return bytes([number << 3 | 2, len(payload)]) + payload


@pytest.mark.parametrize(
    ("charsmap", "message"),
    [
        (struct.pack("<I", 0xFFFFFFFC), "declares a trie of 4,294,967,292 bytes"),
        (struct.pack("<I", 0), "declares a trie of 0 bytes"),
        (struct.pack("<II", 4, 0xFFFFFFFF), "its tokenizer failed"),
    ],
)
def test_corrupt_charsmap_is_reported(charsmap, message):
    pieces = encode_field(1, encode_field(1, b"<unk>") + b"\x18\x02") + encode_field(1, encode_field(1, b"a"))
    model = pieces + encode_field(2, b"\x18\x01") + encode_field(3, encode_field(2, charsmap))

    with pytest.raises(ModelFileError, match=f"tokenizer.model: .*{message}"):
        Tokenizer(read_sentencepiece(model, "tokenizer.model")).encode("a")
