"""Prints a streamed reply: unmodified to a pipe, and word-wrapped without control characters to a terminal."""

import re
import shutil
import sys

from rich.cells import cell_len

from puna.protocol import Delta

_GREY, _RESET = "\x1b[90m", "\x1b[0m"
# Escape sequences in a reply could move the cursor, set the window title or write to the clipboard.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TAB_STOP = 8


class ReplyPrinter:
    def __init__(self, *, wrap: bool, hide_thinking: bool) -> None:
        self._is_terminal = sys.stdout.isatty()
        self._wrapper = WordWrapper(shutil.get_terminal_size().columns - 1) if wrap and self._is_terminal else None
        self._hide_thinking = hide_thinking
        self._is_thinking = False
        self._is_line_open = False

    def print_delta(self, delta: Delta) -> None:
        if delta.thinking and not self._hide_thinking:
            if not self._is_thinking:
                self._is_thinking = True
                self._set_color(_GREY)
                self._write("Thinking...\n")
            self._write(delta.thinking)
        if delta.content:
            self._end_thinking()
            self._write(delta.content)
        sys.stdout.flush()

    def finish(self) -> None:
        self._end_thinking()
        self._end_line()
        sys.stdout.flush()

    def _end_thinking(self) -> None:
        if self._is_thinking:
            self._is_thinking = False
            self._end_line()
            self._write("...done thinking.\n\n")
            self._set_color(_RESET)

    def _end_line(self) -> None:
        if self._is_line_open:
            self._write("\n")

    def _set_color(self, escape_code: str) -> None:
        if self._is_terminal:
            sys.stdout.write(escape_code)

    def _write(self, text: str) -> None:
        self._is_line_open = not text.endswith("\n")
        if self._is_terminal:
            text = _CONTROL_CHARACTERS.sub("", text)
        sys.stdout.write(self._wrapper.feed(text) if self._wrapper else text)


class WordWrapper:
    """Wraps text without buffering: a word that overflows the line is erased and rewritten on the next one."""

    def __init__(self, max_columns: int) -> None:
        self._max_columns = max_columns
        self._column = 0
        self._word = ""

    def feed(self, text: str) -> str:
        return "".join(map(self._wrap_character, text))

    def _wrap_character(self, character: str) -> str:
        if character == "\n":
            self._column = 0
            self._word = ""
            return character
        width = _TAB_STOP - self._column % _TAB_STOP if character == "\t" else cell_len(character)
        is_break_point = character.isspace() or width > 1  # CJK text may break after any character
        output = character
        if self._column + width > self._max_columns:
            if character.isspace():
                return self._wrap_character("\n")
            word_width = sum(map(cell_len, self._word))
            if is_break_point or not 0 < word_width < self._column:
                output = self._wrap_character("\n") + character
            else:
                output = f"\x1b[{word_width}D\x1b[K\n{self._word}{character}"  # cursor left, erase to end of line
                self._column = word_width
        self._column += width
        self._word = "" if is_break_point else self._word + character
        return output
