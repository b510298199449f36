"""`puna stop`."""

import sys

from puna.cli.arguments import ModelArgument
from puna.client.selection import select_client


def command(model: ModelArgument, /) -> None:
    """Unload a model from the server after its running requests finish.

    Parameters
    ----------
    model
        A model that `puna ps` lists.
    """
    if notice := select_client().unload_model(model):
        print(notice, file=sys.stderr)
