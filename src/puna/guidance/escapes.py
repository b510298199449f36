r"""Preserves the character of a `\uXXXX` or `\/` escape that a model starts inside a JSON string.

llguidance allows `\u` only for control characters, so its masks would turn `\u00f6` into another character. The rest of
such an escape is sampled without those masks, and the parser receives the character that it denotes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from llguidance import LLInterpreter
from numpy.typing import NDArray

from puna.engine.structured_output.escapes import decode_escape
from puna.errors import InferenceError
from puna.guidance.sources import LogitsSource

# Takes the tokens that follow the parser's, and the allowed ids. Yields samples without replacement.
TokenDrawer = Callable[[list[int], NDArray[np.bool_]], Iterator[int]]

_ESCAPE_LETTERS = b'"\\/bfnrtu'
_HEX_DIGITS = b"0123456789abcdefABCDEF"


@dataclass(frozen=True)
class _ParserLookahead:
    """A TokenValidator for the state of `parser` after `prefix`, which is not committed."""

    parser: LLInterpreter
    prefix: list[int]

    def validate_tokens(self, tokens: list[int]) -> int:
        return self.parser.validate_tokens_raw(self.prefix + tokens) - len(self.prefix)


def resolve_escapes(source: LogitsSource, parser: LLInterpreter, token: int, draw_tokens: TokenDrawer) -> bytes:
    """If the sampled `token` ends inside a JSON escape, sample its rest, and return the text to commit instead.

    Return b"" if `token` itself is to be committed.
    """
    tokenizer = source.chat.tokenizer
    if token >= len(tokenizer) or token in tokenizer.control_ids:
        return b""
    data = tokenizer.token_bytes(token)
    text, pending = _decode_escapes(data)
    if not pending:
        return b""
    decoder = source.escape_decoder

    def create_lookahead(prefix: bytes) -> _ParserLookahead:
        return _ParserLookahead(parser, tokenizer.encode_bytes(prefix) if prefix else [])

    def is_viable(data: bytes) -> bool:
        text, pending = _decode_escapes(data)
        if not decoder.accepts_bytes(create_lookahead(b""), text):
            return False
        return not pending or decoder.can_complete_escape(create_lookahead(text), pending)

    lookahead = create_lookahead(text)
    # A grammar that accepts this escape as it is, such as a regex, gives the backslash no special meaning.
    if not decoder.is_in_json_string(lookahead) or decoder.accepts_bytes(lookahead, rb"\u00f6"):
        return b""
    sampled_tokens = [token]
    while pending:
        first_bytes = _ESCAPE_LETTERS if pending.endswith(b"\\") else _HEX_DIGITS + b"\\"
        # The last entry is llguidance's end token.
        allowed = np.array([*(bool(entry) and entry[0] in first_bytes for entry in tokenizer.byte_table), False])
        allowed[list(tokenizer.control_ids | source.end_ids)] = False
        for candidate in draw_tokens(sampled_tokens, allowed):
            if is_viable(data + tokenizer.token_bytes(candidate)):
                break
        else:
            raise InferenceError(f"The grammar failed: no token completes the escape {pending!r}. Try another seed.")
        sampled_tokens.append(candidate)
        data += tokenizer.token_bytes(candidate)
        text, pending = _decode_escapes(data)
    return text


def _decode_escapes(data: bytes) -> tuple[bytes, bytes]:
    """Return `data` with its complete escapes in llguidance's form, and the incomplete escape that ends it."""
    text = b""
    while b"\\" in data:
        start = data.index(b"\\")
        text += data[:start]
        decoded = decode_escape(data[start:])
        if decoded is None:
            return text, data[start:]
        character, data = decoded
        text += character
    return text + data, b""
