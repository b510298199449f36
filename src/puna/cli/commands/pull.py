"""`puna pull`."""

from typing import Annotated

from cyclopts import Parameter

from puna.cli.inputs import parse_rate_limit
from puna.cli.progress import show_progress
from puna.client.selection import select_transfer_client


def command(
    model: str, /, *, insecure: Annotated[bool, Parameter(negative=())] = False, limit_rate: str | None = None
) -> None:
    """Download or update a model, and replace any corrupt blobs. An interrupted pull resumes.

    Parameters
    ----------
    model
        [HOST/][NAMESPACE/]MODEL[:TAG], or hf.co/ORG/REPO[:QUANT][@REVISION].
    insecure
        Connect to the registry over plain HTTP.
    limit_rate
        The maximum rate in bytes per second, such as 500K or 10M.
    """
    bytes_per_second = parse_rate_limit(limit_rate)
    client = select_transfer_client()
    with show_progress() as report:
        client.pull_model(model, report, insecure=insecure, limit_rate=bytes_per_second)
