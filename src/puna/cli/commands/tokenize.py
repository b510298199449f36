"""`puna tokenize`."""

import json
import sys
from pathlib import Path

from puna.cli.arguments import ModelArgument
from puna.errors import RequestError
from puna.tokenizer import Tokenizer


def command(model: ModelArgument, /, *, special: bool = True) -> None:
    """Print the token ids of standard input as a JSON list, with no BOS or EOS added.

    Parameters
    ----------
    model
        A stored model, a Hub name, a directory or a GGUF. The last two may contain only a vocabulary.
    special
        Parse special tokens in the text, such as <|im_start|>.
    """
    tokenizer = _open_tokenizer(model)
    try:
        text = sys.stdin.buffer.read().decode()
    except UnicodeDecodeError as error:
        raise RequestError(f"standard input is not UTF-8 at byte {error.start}. Convert it with iconv.") from None
    print(json.dumps(tokenizer.encode(text, special)))


def _open_tokenizer(model: str) -> Tokenizer:
    from puna.checkpoint import open_checkpoint
    from puna.cli.output import print_warnings
    from puna.cli.progress import show_progress
    from puna.registry import resolve_or_pull
    from puna.tokenizer.directory import find_vocabulary_file

    with show_progress() as report:
        resolved_model = resolve_or_pull(model, report)
    weights = Path(resolved_model.weights)
    if not resolved_model.adapters and weights.is_dir() and find_vocabulary_file(weights):
        return Tokenizer.from_directory(weights)  # works even if the directory has no weights
    checkpoint = open_checkpoint(weights, [Path(adapter) for adapter in resolved_model.adapters])
    print_warnings(checkpoint.notes)
    return checkpoint.tokenizer
