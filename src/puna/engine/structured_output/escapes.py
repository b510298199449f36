r"""Supports the JSON escapes that llguidance's grammars reject: `\/`, and `\uXXXX` beyond the control characters.

The reply keeps the escape that the model wrote, and the matcher receives the character that it denotes. An incomplete
escape is buffered in between.
"""

import json
import re
from functools import cached_property
from typing import Protocol

from llguidance import LLMatcher

from puna.engine.structured_output.matchers import MatcherFactory
from puna.sampling.params import TokenMask

_ESCAPE = re.compile(
    rb"\\(?:[^u]|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
_HEX_DIGITS = re.compile(rb"[0-9a-fA-F]*")
_UNICODE_ESCAPE_PREFIX = re.compile(rb"\\(?:u[0-9a-fA-F]{0,3}|u[0-9a-fA-F]{4}.*)?", re.DOTALL)
_REJECTED_ESCAPE = re.compile(rb"\\/|\\u(?:[0-9a-fA-F]{4}|[0-9a-fA-F]*\Z)")
_ESCAPE_LENGTH = len(r"\u0000")
_HIGH_SURROGATE = 0xD800
_LOW_SURROGATE = 0xDC00
_FIRST_ASTRAL = 0x10000


class TokenValidator(Protocol):
    """The read-only part of an LLMatcher."""

    def validate_tokens(self, tokens: list[int]) -> int:
        """Return the length of the prefix of `tokens` that the grammar allows next."""


def decode_escape(data: bytes) -> tuple[bytes, bytes] | None:
    """Return llguidance's form of the escape that starts `data` and the remaining bytes. None if incomplete."""
    match = _ESCAPE.match(data)
    if match is None:
        return None
    encoded = _encode_json_character(json.loads(b'"%s"' % match[0])) if match[0][1] in b"u/" else match[0]
    return encoded, data[match.end() :]


class EscapeDecoder:
    """The token masks and matcher queries for escapes, for one vocabulary."""

    def __init__(self, matchers: MatcherFactory) -> None:
        self._matchers = matchers
        table = matchers.tokenizer.byte_table
        special_ids = matchers.tokenizer.control_ids | matchers.end_ids
        self._tokens = {token: data for token, data in enumerate(table) if data and token not in special_ids}
        self._byte_tokens = {data[0]: token for token, data in self._tokens.items() if len(data) == 1}
        self._continuation_masks: dict[int, TokenMask] = {}
        self.non_ascii_mask = matchers.build_mask(token for token, data in self._tokens.items() if data[0] >= 0xC2)
        self.start_mask = matchers.build_mask(
            token for token, data in self._tokens.items() if data == b"\\" or _REJECTED_ESCAPE.search(data)
        )

    @cached_property
    def short_token_mask(self) -> TokenMask:
        """The tokens of one byte, which can continue any escape without extending past its end."""
        return self._matchers.build_mask(self._byte_tokens.values())

    def get_continuation_mask(self, pending: bytes) -> TokenMask:
        r"""Return a superset of the tokens that continue `pending` as `\/` or `\uXXXX`."""
        length = len(pending) % _ESCAPE_LENGTH
        if length not in self._continuation_masks:
            prefix = rb"\u0000"[:length]
            self._continuation_masks[length] = self._matchers.build_mask(
                token
                for token, data in self._tokens.items()
                if _UNICODE_ESCAPE_PREFIX.fullmatch(prefix + data) or (length == 1 and data.startswith(b"/"))
            )
        return self._continuation_masks[length]

    def consume_bytes(self, matcher: LLMatcher, data: bytes) -> bool:
        tokens = self._encode_bytes(data)
        return tokens is not None and (not tokens or matcher.try_consume_tokens(tokens) == len(tokens))

    def accepts_bytes(self, matcher: TokenValidator, data: bytes) -> bool:
        tokens = self._encode_bytes(data)
        return tokens is not None and (not tokens or matcher.validate_tokens(tokens) == len(tokens))

    def is_in_json_string(self, matcher: TokenValidator) -> bool:
        """Distinguish an unrestricted JSON string from raw text, in which a backslash is an ordinary character."""
        return self.accepts_bytes(matcher, rb"\u001f") and not self.accepts_bytes(matcher, rb"\q")

    def can_complete_escape(self, matcher: TokenValidator, pending: bytes) -> bool:
        """Return whether `matcher` accepts a character whose escape starts with `pending`."""
        return any(self._accepts_range(matcher, low, high) for low, high in _list_code_point_ranges(pending))

    def _accepts_range(self, matcher: TokenValidator, low: int, high: int) -> bool:
        """Bisect the code points from `low` to `high`, pruning each range whose common UTF-8 prefix is rejected."""
        if low == high:
            return self.accepts_bytes(matcher, _encode_json_character(chr(low)))
        first = chr(low).encode()
        last = chr(high).encode()
        common_length = next(index for index, byte in enumerate(first) if byte != last[index])
        if not self.accepts_bytes(matcher, first[:common_length]):
            return False
        shift = (low ^ high).bit_length() - 1
        boundary = high >> shift << shift
        return self._accepts_range(matcher, low, boundary - 1) or self._accepts_range(matcher, boundary, high)

    def _encode_bytes(self, data: bytes) -> list[int] | None:
        if all(byte in self._byte_tokens for byte in data):
            return [self._byte_tokens[byte] for byte in data]
        tokenizer = self._matchers.tokenizer
        tokens = tokenizer.encode_bytes(data)
        return tokens if b"".join(map(tokenizer.token_bytes, tokens)) == data else None


def _encode_json_character(character: str) -> bytes:
    return json.dumps(character, ensure_ascii=False)[1:-1].replace("\x7f", r"\u007f").encode()


def _parse_code_unit_range(escape: bytes) -> tuple[int, int]:
    r"""Return the bounds of the UTF-16 code units whose `\uXXXX` starts with `escape`. They are reversed if none."""
    digits = escape[2:]
    if not rb"\u".startswith(escape[:2]) or len(digits) > 4 or not _HEX_DIGITS.fullmatch(digits):
        return 1, 0
    return int(digits.ljust(4, b"0"), 16), int(digits.ljust(4, b"f"), 16)


def _list_code_point_ranges(pending: bytes) -> list[tuple[int, int]]:
    """Return the inclusive ranges of the code points whose escape starts with `pending`. Lone surrogates have none."""
    low, high = _parse_code_unit_range(pending[:_ESCAPE_LENGTH])
    ranges = [(low, min(high, _HIGH_SURROGATE - 1)), (max(low, _LOW_SURROGATE + 0x400), high)]
    first_lead = max(low - _HIGH_SURROGATE, 0)
    last_lead = min(high - _HIGH_SURROGATE, 0x3FF)
    low, high = _parse_code_unit_range(pending[_ESCAPE_LENGTH:])
    first_trail = max(low - _LOW_SURROGATE, 0)
    last_trail = min(high - _LOW_SURROGATE, 0x3FF)
    if first_lead <= last_lead and first_trail <= last_trail:
        ranges.append(
            (_FIRST_ASTRAL + (first_lead << 10) + first_trail, _FIRST_ASTRAL + (last_lead << 10) + last_trail)
        )
    return [(low, high) for low, high in ranges if low <= high]
