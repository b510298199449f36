"""`puna push`."""

from typing import Annotated

from cyclopts import Parameter

from puna.cli.transfer import transfer


def command(
    model: str, /, *, insecure: Annotated[bool, Parameter(negative=())] = False, limit_rate: str | None = None
) -> None:
    """Upload a stored model to the registry that its name gives.

    Parameters
    ----------
    model
        A stored model. Use `puna cp` to name it HOST/NAMESPACE/MODEL[:TAG] first.
    insecure
        Speak plain HTTP to the registry.
    limit_rate
        The most bytes per second, such as 500K or 10M.
    """
    transfer("push", model, insecure, limit_rate)
