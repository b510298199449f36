"""Finds the manual's pages, and parses their code blocks into the steps of an example session."""

import re
import shlex
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")))}
CODE_BLOCK = re.compile(r"(?:[Ss]ave this as\s`([^`]+)`:\n\n)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Step(NamedTuple):
    kind: Literal["file", "shell", "python", "log"]
    source: str  # the file's name, the command or the program
    text: str  # the file's content, or the expected output


def find_code_blocks(page, *languages):
    return [code for _, language, code in CODE_BLOCK.findall(PAGES[page].read_text()) if language in languages]


def read_prose(page):
    return CODE_BLOCK.sub("", PAGES[page].read_text())


def find_unrun_commands(page):
    return [line for block in find_code_blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]


def parse_steps(page):
    steps = []
    blocks = [*CODE_BLOCK.findall(PAGES[page].read_text()), ("", "", "")]
    for (file_name, language, code), (_, next_language, next_code) in pairwise(blocks):
        if file_name:
            steps.append(Step("file", file_name, code))
        elif language == "console":
            steps += [_parse_command(text) for text in re.split(r"^\$ ", code, flags=re.MULTILINE)[1:]]
        elif language == "log":
            steps.append(Step("log", "", code))
        elif language == "python" and code.startswith(("import ", "from ")):
            steps.append(Step("python", code, next_code if next_language == "text" else ""))
    return steps


def _parse_command(text):
    """Split `text` into a command, which continues while a quote is open, and its output."""
    lines = text.splitlines()
    line_count = next(count for count in range(1, len(lines) + 1) if _is_complete("\n".join(lines[:count])))
    return Step("shell", "\n".join(lines[:line_count]), "\n".join(lines[line_count:]))


def _is_complete(command):
    try:
        shlex.split(command)
    except ValueError:
        return False
    return True
