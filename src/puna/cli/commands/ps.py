"""`puna ps`."""

from datetime import datetime
from typing import Annotated

from cyclopts import Parameter

from puna.cli.output import format_relative_time, print_json, print_table
from puna.client.selection import select_client
from puna.protocol import Json
from puna.units import format_size

_HEADER = ("NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL")


def command(prefix: str = "", /, *, json: Annotated[bool, Parameter(negative=())] = False) -> None:
    """List the models that the server has loaded, with their measured memory usage.

    Parameters
    ----------
    prefix
        Show only the names that start with this.
    json
        Print a JSON list with an object for each model.
    """
    running_models = select_client().list_running_models()
    models = [model for model in running_models if model["name"].lower().startswith(prefix.lower())]
    if json:
        print_json(models)
    else:
        print_table([_HEADER, *map(_format_row, models)])


def _format_row(model: Json) -> tuple[str, ...]:
    until = format_relative_time(datetime.fromisoformat(model["expires_at"]))
    return (
        model["name"],
        model["digest"][:12],
        format_size(model["size"]),
        _format_processor(model),
        str(model.get("context_length", "")),
        "Stopping..." if until.endswith("ago") else until,
    )


def _format_processor(model: Json) -> str:
    backend: str = model.get("backend", "cpu")
    gpu_percent = round(100 * model.get("size_vram", 0) / max(model["size"], 1))
    split = {0: "100% CPU", 100: "100% GPU"}.get(gpu_percent, f"{100 - gpu_percent}%/{gpu_percent}% CPU/GPU")
    return split if backend in ("cpu", "cuda") else f"{split} ({backend})"
