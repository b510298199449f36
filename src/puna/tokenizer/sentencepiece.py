"""Reads SentencePiece's `tokenizer.model`, a protocol buffer of which puna needs about a dozen fields."""

import struct
from collections.abc import Iterator
from typing import Any

import msgspec

from puna.errors import ModelFileError, UnsupportedError
from puna.tokenizer import presets
from puna.tokenizer.vocabulary import PostProcessor, TokenType, Vocabulary

# Field numbers and enum values of sentencepiece_model.proto.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3  # ModelProto
_NAME, _SCORE, _TYPE = 1, 2, 3  # SentencePiece
_MODEL_TYPE, _SPACE_AS_SUFFIX = 3, 24  # TrainerSpec
_ROLE_FIELDS = {"unk": (40, 0), "bos": (41, 1), "eos": (42, 2), "pad": (43, -1)}  # TrainerSpec: (number, default)
_CHARSMAP, _ADD_DUMMY_PREFIX, _REMOVE_EXTRA_WHITESPACES = 2, 3, 4  # NormalizerSpec
_UNIGRAM, _BPE = 1, 2  # ModelType

_WIRE_VARINT = 0
_WIRE_LENGTH_DELIMITED = 2
_FIXED_SIZE_BY_WIRE_TYPE = {1: 8, 5: 4}


def read_sentencepiece(data: bytes, source: str) -> Vocabulary:
    try:
        fields = list(_parse_fields(data))
        pieces = [dict(_parse_fields(value)) for number, value in fields if number == _PIECE]
        tokens = [piece[_NAME].decode() for piece in pieces]
        scores = [struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces]
        types = [TokenType(piece.get(_TYPE, TokenType.NORMAL)) for piece in pieces]
        # The trainer spec follows the pieces, so a truncated file lacks it.
        trainer = dict(_parse_fields(dict(fields)[_TRAINER]))
        normalizer = dict(_parse_fields(dict(fields)[_NORMALIZER]))
        role_ids = {role: int(trainer.get(*field)) for role, field in _ROLE_FIELDS.items()}
        charsmap = normalizer.get(_CHARSMAP, b"") + b""  # raises TypeError for a varint field
    except LookupError, ValueError, TypeError, AttributeError, struct.error:
        raise ModelFileError(
            f"{source}: this is neither a complete SentencePiece model nor a tiktoken file. Download it again."
        ) from None
    roles = {role: token for role, token in role_ids.items() if 0 <= token < len(tokens)}
    add_space_prefix = bool(normalizer.get(_ADD_DUMMY_PREFIX, 1))
    remove_extra_whitespaces = bool(normalizer.get(_REMOVE_EXTRA_WHITESPACES, 1))
    model_type = trainer.get(_MODEL_TYPE, _UNIGRAM)
    if model_type not in (_UNIGRAM, _BPE) or trainer.get(_SPACE_AS_SUFFIX):
        feature = "treat_whitespace_as_suffix" if model_type in (_UNIGRAM, _BPE) else "a word or character model"
        raise UnsupportedError(f"{source}: {feature} is unsupported. Save the tokenizer as tokenizer.json.")
    if model_type == _BPE:
        unk_token = tokens[roles["unk"]] if "unk" in roles else None
        rules = presets.build_sentencepiece_bpe_rules(
            unk_token,
            add_space_prefix=add_space_prefix,
            remove_extra_whitespaces=remove_extra_whitespaces,
            charsmap=charsmap,
        )
        post_processor = PostProcessor(before=(roles["bos"],) if "bos" in roles else ())
    else:
        byte_fallback = TokenType.BYTE in types
        rules = presets.build_unigram_rules(
            roles.get("unk"),
            add_space_prefix=add_space_prefix,
            remove_extra_whitespaces=remove_extra_whitespaces,
            charsmap=charsmap,
            byte_fallback=byte_fallback,
        )
        eos_ids = (roles["eos"],) if "eos" in roles else ()
        post_processor = PostProcessor(after=eos_ids, between=eos_ids)
    rules = msgspec.structs.replace(rules, post_processor=post_processor)
    return Vocabulary(source=source, tokens=tokens, types=types, scores=scores, roles=roles, rules=rules)


def _parse_fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Yield (field number, value) for each field of a protobuf message. A value is an int or bytes."""
    offset = 0
    while offset < len(data):
        key, offset = _read_varint(data, offset)
        field_number, wire_type = divmod(key, 8)
        if wire_type == _WIRE_VARINT:
            value, offset = _read_varint(data, offset)
            yield field_number, value
            continue
        if wire_type == _WIRE_LENGTH_DELIMITED:
            size, offset = _read_varint(data, offset)
        else:
            size = _FIXED_SIZE_BY_WIRE_TYPE[wire_type]
        if offset + size > len(data):
            raise ValueError("truncated field")
        yield field_number, data[offset : offset + size]
        offset += size


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[offset] & 0x7F) << shift
        offset += 1
        if data[offset - 1] < 0x80:
            return value, offset
    raise ValueError("varint longer than 10 bytes")
