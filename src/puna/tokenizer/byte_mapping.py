"""Maps vocabulary strings to the bytes that they decode to, including GPT-2's byte-to-Unicode alphabet."""

import codecs

from puna.tokenizer.vocabulary import SPACE_MARK, TokenType, Vocabulary


def _build_byte_alphabet() -> str:
    # Printable Latin-1 bytes map to themselves, and the others to consecutive code points from U+0100.
    unused_code_points = iter(range(256, 512))
    return "".join(
        chr(b if 0x20 < b < 0x7F or (b > 0xA0 and b != 0xAD) else next(unused_code_points)) for b in range(256)
    )


_BYTE_ALPHABET = _build_byte_alphabet()
_ENCODING_MAP = codecs.charmap_build(_BYTE_ALPHABET)
BYTE_FALLBACK_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}


def bytes_to_token(data: bytes) -> str:
    return codecs.charmap_decode(data, "strict", _BYTE_ALPHABET)[0]


def token_to_bytes(vocabulary: Vocabulary, token_id: int) -> bytes:
    name = vocabulary.tokens[token_id]
    token_type = vocabulary.types[token_id]
    token_format = vocabulary.rules.token_format
    if token_type == TokenType.UNUSED:
        return b""
    if token_type in (TokenType.CONTROL, TokenType.UNKNOWN):
        return name.encode()
    if token_format == "marked":
        return BYTE_FALLBACK_TOKENS.get(name) or name.replace(SPACE_MARK, " ").encode()
    if token_format == "wordpiece":
        return (name[2:] if name.startswith("##") and len(name) > 2 else " " + name).encode()
    if token_type == TokenType.USER_DEFINED:
        return name.encode()
    try:
        return codecs.charmap_encode(name, "strict", _ENCODING_MAP)[0]
    except UnicodeEncodeError:
        return name.encode()  # an added token that the file marks as NORMAL
