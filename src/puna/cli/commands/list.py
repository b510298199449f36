"""`puna list`."""

from datetime import datetime
from typing import Annotated

from cyclopts import Parameter

from puna.cli.output import format_relative_time, print_json, print_table, print_warnings
from puna.client.selection import select_client
from puna.protocol import Json
from puna.units import format_size


def command(prefix: str = "", /, *, json: Annotated[bool, Parameter(negative=())] = False) -> None:
    """List the stored models, newest first.

    Parameters
    ----------
    prefix
        Show only the names that start with this.
    json
        Print a JSON list with an object for each model.
    """
    response = select_client().list_models()
    models = [model for model in response.get("models") or () if model["name"].lower().startswith(prefix.lower())]
    if json:
        print_json(models)
    else:
        print_table([("NAME", "ID", "SIZE", "MODIFIED"), *map(_format_row, models)])
    print_warnings(response.get("warnings", ()))


def _format_row(model: Json) -> tuple[str, ...]:
    modified = format_relative_time(datetime.fromisoformat(model["modified_at"]))
    return model["name"], model["digest"][:12], format_size(model["size"]), modified
