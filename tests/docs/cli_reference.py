"""Generates docs/cli.md from the commands' help: python -m tests.docs.cli_reference"""

import re
from pathlib import Path

from puna.cli.main import app

REFERENCE_PAGE = Path(__file__).parents[2] / "docs/cli.md"
_HEADER = (
    "# Commands\n\n`python -m tests.docs.cli_reference` generates this page from the output of `puna COMMAND --help`.\n"
)
_REDUNDANT_MARKUP = r' \*\[default: (False|"")\]\*| \*\*\[required\]\*\*|(?<=\n)\*\*(Arguments|Parameters)\*\*:\n\n'


def generate_reference():
    commands = app.generate_docs().partition("**Commands**:\n")[2]
    return _HEADER + re.sub(_REDUNDANT_MARKUP, "", commands).replace("```console", "```text").rstrip() + "\n"


if __name__ == "__main__":
    REFERENCE_PAGE.write_text(generate_reference())
