"""`puna rm`."""

from puna.cli.output import print_warnings
from puna.client.selection import select_client
from puna.errors import ModelNotFoundError


def command(model: str, /, *more: str) -> None:
    """Remove stored models, and the blobs that no other model references.

    Parameters
    ----------
    model
        A stored model.
    more
        Further models.
    """
    client = select_client()
    not_found_errors = []
    for name in dict.fromkeys((model, *more)):
        try:
            problems = client.remove_model(name)
        except ModelNotFoundError as error:
            not_found_errors.append(str(error))
            continue
        print(f"deleted '{name}'")
        if problems:
            print_warnings([*problems, f"the files of {name} were kept. Fix the above, then run `puna prune`."])
    if not_found_errors:
        raise ModelNotFoundError("; ".join(not_found_errors))
