"""An incremental text scanner. Its parsing methods are generators that yield when they need more input."""

import re
from collections.abc import Callable, Generator

from puna.chat.formats import CALL_ID

type ParseCoroutine[T] = Generator[None, None, T]

_WORD = re.compile(r"[\w-]+")
_JSON_DELIMITERS = re.compile(r'[{}\[\]"\\]')


class MismatchError(Exception):
    """The input does not match the expected syntax, or ended early."""


class Scanner:
    """The caller appends input to `pending`, and sets `is_ended` after the last chunk."""

    def __init__(self) -> None:
        self.pending = ""
        self.is_ended = False
        self._consumed: list[str] = []

    def consume(self, count: int) -> str:
        text = self.pending[:count]
        self.pending = self.pending[count:]
        self._consumed.append(text)
        return text

    def pop_consumed(self) -> str:
        """Return all text consumed since the previous call."""
        text = "".join(self._consumed)
        self._consumed = []
        return text

    def has_more(self) -> ParseCoroutine[bool]:
        while not self.pending and not self.is_ended:
            yield
        return bool(self.pending)

    def skip(self, characters: str | None = None) -> ParseCoroutine[None]:
        """Consume a run of `characters`, or of whitespace by default."""
        while (yield from self.has_more()):
            count = len(self.pending) - len(self.pending.lstrip(characters))
            if not count:
                return
            self.consume(count)

    def starts_with(self, text: str) -> ParseCoroutine[bool]:
        while len(self.pending) < len(text) and text.startswith(self.pending) and not self.is_ended:
            yield
        return self.pending.startswith(text)

    def accept(self, text: str) -> ParseCoroutine[bool]:
        is_present = yield from self.starts_with(text)
        if is_present:
            self.consume(len(text))
        return is_present

    def expect(self, text: str) -> ParseCoroutine[None]:
        """Consume `text`, ignoring whitespace between its characters, or raise `MismatchError`."""
        for character in "".join(text.split()):
            yield from self.skip()
            if character == CALL_ID:
                yield from self.read_run(_WORD)
            elif not (yield from self.accept(character)):
                raise MismatchError

    def stream_until(self, markers: tuple[str, ...], emit: Callable[[str], None]) -> ParseCoroutine[str | None]:
        """Pass the text before the first of `markers` to `emit`. Return that marker, unconsumed, or None at the end."""
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while True:
            match = pattern.search(self.pending)
            count = match.start() if match else len(self.pending) - self._count_partial_marker(markers)
            if count:
                emit(self.consume(count))
            if match or self.is_ended:
                return match[0] if match else None
            yield

    def read_until(self, *markers: str) -> ParseCoroutine[str]:
        parts: list[str] = []
        if (yield from self.stream_until(markers, parts.append)) is None:
            raise MismatchError
        return "".join(parts)

    def read_run(self, pattern: re.Pattern[str]) -> ParseCoroutine[str]:
        """Consume the longest run that `pattern`, a repeated character class, matches."""
        parts = []
        while (yield from self.has_more()):
            match = pattern.match(self.pending)
            if not match:
                break
            parts.append(self.consume(match.end()))
        return "".join(parts)

    def read_json_object(self) -> ParseCoroutine[str]:
        """Consume and return the text from an opening brace to its matching closing brace."""
        yield from self.skip()
        if not (yield from self.starts_with("{")):
            raise MismatchError
        parts: list[str] = []
        depth = position = 0
        is_in_string = False
        while (yield from self.has_more()):
            while match := _JSON_DELIMITERS.search(self.pending, position):
                position = match.end() + (match[0] == "\\")
                if match[0] == '"':
                    is_in_string = not is_in_string
                elif not is_in_string and match[0] != "\\":
                    depth += 1 if match[0] in "{[" else -1
                    if depth == 0:
                        return "".join([*parts, self.consume(position)])
            position = max(0, position - len(self.pending))  # 1 if the chunk ends between a backslash and its character
            parts.append(self.consume(len(self.pending)))
        raise MismatchError

    def _count_partial_marker(self, markers: tuple[str, ...]) -> int:
        """Return the length of the longest suffix of `pending` that is a prefix of one of `markers`."""
        partial_length = 0
        for marker in () if self.is_ended else markers:
            start = self.pending.find(marker[0], max(0, len(self.pending) - len(marker)))
            while start >= 0 and not marker.startswith(self.pending[start:]):
                start = self.pending.find(marker[0], start + 1)
            partial_length = max(partial_length, len(self.pending) - start if start >= 0 else 0)
        return partial_length
