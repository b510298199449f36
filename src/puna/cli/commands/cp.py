"""`puna cp`."""

from puna.cli.output import print_warnings
from puna.client.selection import select_client


def command(source: str, destination: str, /) -> None:
    """Copy a stored model to a new name. The two share their blobs.

    Parameters
    ----------
    source
        A stored model.
    destination
        The new name. An existing model of that name is replaced, and its blobs remain until `puna prune`.
    """
    warnings = select_client().copy_model(source, destination)
    print(f"copied '{source}' to '{destination}'")
    print_warnings(warnings)
