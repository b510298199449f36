"""Line editing and persistent input history for the REPL."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import History
from prompt_toolkit.shortcuts import CompleteStyle
from prompt_toolkit.utils import is_dumb_terminal

from puna import settings
from puna.cli.inputs import decode_argument
from puna.errors import DiskError
from puna.files import atomic_write

MAX_HISTORY_LINES = 1000
_QUOTES = '"""'


class InputHistory(History):
    """The typed lines, in a file that only the user can read."""

    def __init__(self) -> None:
        super().__init__()
        self.is_enabled = settings.is_history_enabled()
        self._path = settings.get_cache_directory() / "history"

    def load_history_strings(self) -> Iterable[str]:
        return reversed(self._read_lines() if self.is_enabled else [])

    def append_string(self, string: str) -> None:
        if self.is_enabled and string.strip():
            super().append_string(string)

    def store_string(self, string: str) -> None:
        """The file is read again first, since another process may have appended to it."""
        lines = [*self._read_lines(), *string.splitlines()][-MAX_HISTORY_LINES:]
        with suppress(OSError, DiskError):  # an unwritable history file must not end the chat
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._path, mode=0o600) as file:
                file.write("".join(f"{line}\n" for line in lines).encode(errors="replace"))

    def _read_lines(self) -> list[str]:
        try:
            return self._path.read_text("utf-8", "replace").splitlines()
        except OSError:
            return []


class LineEditor:
    def __init__(self, commands: Sequence[str]) -> None:
        self.history = InputHistory()
        self._prompt: Callable[[str], str] = self._prompt_without_editing
        if not is_dumb_terminal():
            self._prompt = PromptSession[str](
                history=self.history,
                completer=WordCompleter(list(commands), sentence=True),
                complete_style=CompleteStyle.READLINE_LIKE,
                complete_while_typing=False,
                enable_suspend=True,
            ).prompt

    def read_message(self) -> str:
        """Read one line, or all the lines between triple quotes. Raises EOFError on Ctrl-D."""
        line = self._read_line(">>> ")
        # The quotes may follow a command, as in `/set system """...`.
        prefix, delimiter, rest = line.partition(_QUOTES)
        if not delimiter or (prefix and not prefix.startswith("/")):
            return line
        lines = [rest]
        while not lines[-1].rstrip().endswith(_QUOTES):
            lines.append(self._read_line("... "))
        return prefix + "\n".join(lines).rstrip().removesuffix(_QUOTES).strip("\n")

    def _read_line(self, prompt: str) -> str:
        return decode_argument(self._prompt(prompt))

    def _prompt_without_editing(self, prompt: str) -> str:
        line = input(prompt)
        self.history.append_string(line)
        return line
