"""`puna imatrix`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from puna.cli.arguments import ModelArgument
from puna.cli.progress import show_progress


def command(
    model: ModelArgument,
    out: Path,
    /,
    *,
    text: Path | None = None,
    max_tokens: Annotated[int | None, Parameter(validator=validators.Number(gt=0))] = None,
) -> None:
    """Measure how much each matrix's columns matter, for --imatrix or llama-quantize.

    Parameters
    ----------
    model
        A file, a directory, a stored model or a Hub name.
    out
        The GGUF file to write. It must not exist.
    text
        Plain text, or chats in JSON Lines. By default the model generates text.
    max_tokens
        The most tokens to run. The default is 16384 of a file, or 8192 of generated text.
    """
    from puna.tools.imatrix import write_imatrix

    with show_progress() as report:
        write_imatrix(model, out, text, max_tokens, report)
