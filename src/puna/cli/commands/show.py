"""`puna show`."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any

from cyclopts import Parameter

from puna.cli.output import print_json, print_table, sanitize_text
from puna.client.selection import select_client
from puna.errors import RequestError
from puna.protocol import Json

_Flag = Annotated[bool, Parameter(negative=())]
_PREVIEW_LINES = 2
_PREVIEW_CHARACTERS = 100


def command(
    model: str,
    /,
    *,
    json: _Flag = False,
    license: _Flag = False,
    modelfile: _Flag = False,
    parameters: _Flag = False,
    system: _Flag = False,
    template: _Flag = False,
    verbose: Annotated[bool, Parameter(name=("--verbose", "-v"), negative=())] = False,
) -> None:
    """Show a model's details without loading it.

    Parameters
    ----------
    model
        A stored model, a GGUF or a directory.
    json
        Print every detail as JSON, as in /api/show.
    license
        Print its license.
    modelfile
        Print a Modelfile from which `puna create` makes the same model.
    parameters
        Print its parameters.
    system
        Print its system message.
    template
        Print its chat template.
    verbose
        Add its metadata and tensors.
    """
    flags = {
        "json": json,
        "license": license,
        "modelfile": modelfile,
        "parameters": parameters,
        "system": system,
        "template": template,
    }
    sections = [name for name, is_set in flags.items() if is_set]
    if len(sections) > 1:
        raise RequestError(f"give only one of --{' and --'.join(sections)}.")
    response = select_client(model).show_model(model, verbose=verbose)
    if json:
        print_json(response)
    else:
        print_model(response, sections[0] if sections else "info", verbose)


def print_model(response: Json, section: str = "info", verbose: bool = False) -> None:
    """Print the field `section` of an /api/show `response`, or a summary if `section` is `info`."""
    if section == "info":
        _print_summary(response, verbose)
    elif text := response.get(section, ""):
        if sys.stdout.isatty():
            print(sanitize_text(text).rstrip("\n"))
        else:
            print(text, end="\n" if section in ("license", "parameters") else "")


def _print_summary(response: Json, verbose: bool) -> None:
    info = response.get("model_info") or {}
    details = response.get("details") or {}
    architecture = info.get("general.architecture") or details.get("family")
    properties = {
        "architecture": architecture,
        "parameters": details.get("parameter_size") if response.get("tensors") else None,
        "context length": info.get(f"{architecture}.context_length"),
        "embedding length": info.get(f"{architecture}.embedding_length"),
        "quantization": details.get("quantization_level") if response.get("tensors") else None,
        "adapter for": info.get("general.base_model.0.name") if info.get("general.type") == "adapter" else None,
        "adapters": len(response.get("adapters", ())),
        "requires": response.get("requires"),
    }
    _print_section("Model", [(name, str(value)) for name, value in properties.items() if value])
    _print_section("Capabilities", [(name,) for name in response.get("capabilities") or ()])
    _print_section("Projector", _list_projector_properties(response))
    pairs = (line.partition(" ") for line in response.get("parameters", "").splitlines())
    parameters = [(key, value.strip()) for key, _, value in pairs]
    _print_section("Parameters", parameters)
    defaults = response.get("generation_defaults", {})
    parameter_names = {name for name, _ in parameters}
    effective_defaults = [(name, str(value)) for name, value in defaults.items() if name not in parameter_names]
    _print_section("Sampling defaults", effective_defaults)
    if verbose:
        _print_section("Metadata", [(key, _format_preview(value)) for key, value in info.items()])
        tensors = response.get("tensors") or ()
        _print_section(
            "Tensors",
            [(tensor["name"], tensor["type"], f"[{' '.join(map(str, tensor['shape']))}]") for tensor in tensors],
        )
    for title in ("System", "License"):
        lines = [line.strip() for line in response.get(title.lower(), "").splitlines() if line.strip()]
        preview = lines[:_PREVIEW_LINES]
        if len(lines) > _PREVIEW_LINES:
            preview.append("...")
        _print_section(title, [(_format_preview(line),) for line in preview])


def _list_projector_properties(response: Json) -> list[tuple[str, str]]:
    from puna.store.details import format_parameter_count

    info = response.get("projector_info") or {}
    properties = {
        "architecture": info.get("general.architecture"),
        "type": info.get("clip.vision.projector_type") or info.get("clip.projector_type"),
        "parameters": info and format_parameter_count(info.get("general.parameter_count", 0)),
        "embedding length": info.get("clip.vision.embedding_length"),
        "dimensions": info.get("clip.vision.projection_dim"),
        "unusable": response.get("projector_error"),
    }
    return [(name, str(value)) for name, value in properties.items() if value]


def _format_preview(value: Any) -> str:
    if isinstance(value, list):
        more = f" ...+{len(value) - 3} more" if len(value) > 3 else ""
        return f"[{' '.join(map(_format_preview, value[:3]))}{more}]"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if len(text) <= _PREVIEW_CHARACTERS else f"{text[: _PREVIEW_CHARACTERS - 3]}..."


def _print_section(title: str, rows: Sequence[Sequence[str]]) -> None:
    if rows:
        print(f"  {title}")
        print_table(rows, indent=4)
        print()
