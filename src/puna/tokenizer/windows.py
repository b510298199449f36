"""Encodes a long text in overlapping windows, since `tokenizers` allocates about 200 bytes for each byte of input.

Tokens near a window's edges can differ from those of the whole text. Two windows are therefore joined only in the
middle of their overlap, and only if both have the same ids at the same offsets there.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from puna.errors import RequestError

WINDOW_LENGTH = 16_384  # in characters, like the other lengths
MAX_WINDOW_LENGTH = 262_144
_MARGIN_LENGTH = 256  # an overlap has a margin, the compared range and another margin
# A prefix space changes the alignment of tokens in a run of one character. Moving the window's start restores it.
_MAX_START_SHIFT = 16


class TokenRange(NamedTuple):
    """The tokens at `indices` of `encoding`, which encodes the text from the character at `offset`."""

    encoding: Any
    offset: int
    indices: range

    @property
    def ids(self) -> list[int]:
        ids: list[int] = self.encoding.ids
        return ids[self.indices.start : self.indices.stop]

    def get_span(self, index: int) -> tuple[int, int]:
        """Return the start and end, in the whole text, of the token at `index` of `encoding`."""
        start, end = self.encoding.token_to_chars(index)
        return self.offset + start, self.offset + end

    def select_tokens(self, start: int, end: int) -> TokenRange:
        """Return the tokens whose first character is in `text[start:end]`."""
        first = bisect_left(self.indices, start, key=lambda index: self.get_span(index)[0])
        last = bisect_left(self.indices, end, key=lambda index: self.get_span(index)[0])
        return self._replace(indices=self.indices[first:last])

    def has_same_tokens(self, other: TokenRange) -> bool:
        spans = list(map(self.get_span, self.indices))
        return spans == list(map(other.get_span, other.indices)) and self.ids == other.ids


def encode_in_windows(encode: Callable[[str], Any], text: str) -> Iterator[TokenRange]:
    """Yield consecutive ranges of the tokens of `text`. `encode` returns a `tokenizers.Encoding`."""

    def encode_window(start: int, length: int) -> TokenRange:
        encoding = encode(text[start : start + length])
        return TokenRange(encoding, start, range(len(encoding)))

    length = WINDOW_LENGTH
    window = encode_window(0, length)
    while (end := window.offset + length) < len(text):
        # A pre-tokenizer can look ahead to the end of a run of whitespace or digits.
        overlap = text[end - 3 * _MARGIN_LENGTH : end]
        should_extend = length < MAX_WINDOW_LENGTH and (overlap.isspace() or overlap.isdecimal())
        next_window = None if should_extend else _find_next_window(window, end, encode_window)
        if next_window is not None:
            yield window.select_tokens(0, end - 2 * _MARGIN_LENGTH)
            window = next_window
            length = WINDOW_LENGTH
        elif length < MAX_WINDOW_LENGTH:
            length *= 2
            first_start = window.get_span(window.indices.start)[0] if window.indices.start else 0
            window = encode_window(window.offset, length).select_tokens(first_start, len(text))
        else:
            raise RequestError(
                f"The text from character {window.offset:,} has no token boundary at which to split it within the "
                f"limit of {MAX_WINDOW_LENGTH:,} characters. Remove the long word or the run of whitespace."
            )
    yield window


def _find_next_window(
    window: TokenRange, end: int, encode_window: Callable[[int, int], TokenRange]
) -> TokenRange | None:
    """Return the tokens that continue `window` from two margins before its `end`, or None if no window matches it."""
    compared_start = end - 2 * _MARGIN_LENGTH
    compared_end = end - _MARGIN_LENGTH
    expected = window.select_tokens(compared_start, compared_end)
    margin = window.select_tokens(compared_start - _MARGIN_LENGTH, compared_start)
    if not expected.indices or not margin.indices:
        return None
    start = margin.get_span(margin.indices.start)[0]
    for shift in range(_MAX_START_SHIFT + 1):
        candidate = encode_window(start - shift, WINDOW_LENGTH)
        if candidate.select_tokens(compared_start, compared_end).has_same_tokens(expected):
            return candidate.select_tokens(compared_start, end + WINDOW_LENGTH)
    return None
