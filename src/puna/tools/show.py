"""`puna show`: describes a model in the format of Ollama's `/api/show` response."""

import ctypes
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import to_builtins

from puna.chat import TemplateSources, detect_capabilities
from puna.chat.reasoning_effort import detect_effort_levels
from puna.chat.sources import select_template
from puna.errors import ModelFileError, PunaError
from puna.formats.gguf import Metadata, keys, read_gguf_set
from puna.formats.model_directory import MODEL_CONFIG, find_weights, read_adapter_base, resolve_snapshot
from puna.formats.modelfile import format_modelfile, iterate_parameters
from puna.graph.model_graph import Task
from puna.message_parts import serialize_message
from puna.models.hparams import HParams
from puna.models.sampling_defaults import resolve_sampling_defaults
from puna.models.task import TASK_CAPABILITIES, detect_task
from puna.protocol import Json
from puna.store import ModelName, ResolvedModel, Store, resolve_local_model
from puna.store.details import TensorDescriptor, build_config_from_tensors, build_model_details, format_timestamp
from puna.store.layout import translate_disk_errors

if TYPE_CHECKING:
    from puna.checkpoint import Checkpoint


class _WeightHeaders(NamedTuple):
    format: str
    metadata: Metadata
    tensors: Mapping[str, TensorDescriptor]
    checkpoint: Checkpoint | None = None  # of a model directory


def show_model(reference: str, *, verbose: bool = False, allow_paths: bool = False, store: Store | None = None) -> Json:
    """Describe a model from its headers. `reference` may be a path only with `allow_paths`.

    Metadata arrays are null unless `verbose` is set.
    """
    store = store or Store()
    resolved_model = resolve_local_model(reference, store, allow_paths=allow_paths, with_base=False)
    candidate = store.find_model(resolved_model.name) if ModelName.match(resolved_model.name) else None
    # The digest differs if `reference` is a path that has the name of a stored model.
    stored = candidate if candidate and candidate.digest == resolved_model.digest else None
    weights = _read_headers(Path(resolved_model.weights))
    jinja = weights.metadata.get(keys.CHAT_TEMPLATE)
    jinja = jinja if isinstance(jinja, str) else ""
    with translate_disk_errors(store.root):
        modified = stored.modified if stored else Path(resolved_model.weights).stat().st_mtime
    projector, projector_error = _read_projector(resolved_model, weights)
    sources = TemplateSources.from_model(resolved_model, weights.metadata)
    capabilities = _detect_capabilities(resolved_model, weights)
    if "completion" in capabilities and projector and not projector_error:
        capabilities.insert(1, "vision")
    response = {
        "modelfile": _render_modelfile(resolved_model, stored is not None),
        "parameters": "\n".join(
            f"{key:<30} {json.dumps(value, ensure_ascii=False)}"
            for key, value in iterate_parameters(resolved_model.parameters)
        ),
        "generation_defaults": to_builtins(
            resolve_sampling_defaults(weights.metadata, resolved_model.generation_defaults)
        ),
        "template": _to_json_value(resolved_model.template or jinja),
        "system": resolved_model.system,
        "license": "\n".join(resolved_model.licenses),
        "licenses": list(resolved_model.licenses),
        "messages": list(map(serialize_message, resolved_model.messages)),
        "renderer": resolved_model.renderer,
        "parser": resolved_model.parser,
        "template_source": _get_template_source(sources),
        "requires": resolved_model.requires,
        "details": build_model_details(
            build_config_from_tensors(weights.format, weights.metadata, weights.tensors.values())
        ),
        "model_info": _build_model_info(weights, verbose),
        "projector_info": _build_model_info(projector, verbose) if projector else None,
        "projector_error": projector_error,
        "adapters": [Path(adapter).name for adapter in resolved_model.adapters],
        "tensors": [
            {"name": _to_json_value(name), "type": tensor.type.name, "shape": tensor.shape[::-1]}
            for name, tensor in weights.tensors.items()
        ],
        "capabilities": capabilities,
        "thinking": _describe_thinking(sources) if "thinking" in capabilities else None,
        "modified_at": format_timestamp(modified),
    }
    return {key: value for key, value in response.items() if value}


def _get_template_source(sources: TemplateSources) -> str:
    """Return Ollama's name for the template that `select_template` uses."""
    if sources.uses_go:
        return "go_template"
    if sources.jinja:
        return "gguf_chat_template"
    if sources.renderer:
        return "renderer_parser" if sources.parser else "renderer"
    return "none"


def _describe_thinking(sources: TemplateSources) -> Json:
    """Return the values of `think` that the model distinguishes, and its default."""
    template = select_template(sources, {"bos_token": "", "eos_token": ""})
    assert template is not None
    levels = detect_effort_levels(template)
    switches = [False] if levels.default else [False, True]
    return {"values": [*switches, *levels.names], "default": levels.default or True}


def _read_headers(path: Path) -> _WeightHeaders:
    """A GGUF's header is returned untranslated, so that an unsupported model can still be inspected."""
    with translate_disk_errors(path):
        if base := read_adapter_base(path):
            return _WeightHeaders("adapter", Metadata({keys.TYPE: "adapter", keys.BASE_MODEL_NAME: base}), {})
        path = resolve_snapshot(path) if path.is_dir() else path
        files = find_weights(path) if path.is_dir() or path.suffix.lower() in (".safetensors", ".bin") else None
        if files is None or not (files.paths[0].parent / MODEL_CONFIG).exists():
            gguf = read_gguf_set(path)
            return _WeightHeaders("gguf", gguf.metadata, gguf.tensor_infos)
    from puna.checkpoint import open_checkpoint

    checkpoint = open_checkpoint(path)
    file_format = "safetensors" if files.paths[0].suffix.lower() == ".safetensors" else "pytorch"
    return _WeightHeaders(file_format, checkpoint.metadata, checkpoint.tensors, checkpoint)


def _read_projector(resolved_model: ResolvedModel, weights: _WeightHeaders) -> tuple[_WeightHeaders | None, str]:
    """Return the vision tower's headers, if they are readable, and the reason if the tower is unusable."""
    projector_path = resolved_model.projector_path
    checkpoint = weights.checkpoint
    if not (projector_path or checkpoint or any(name.startswith("v.") for name in weights.tensors)):
        return None, ""
    from puna.checkpoint import open_checkpoint
    from puna.checkpoint.projector import find_projector_error

    try:
        if projector_path or checkpoint is None:
            checkpoint = open_checkpoint(Path(resolved_model.weights), projector=projector_path)
    except PunaError as error:
        return None, str(error)
    projector = checkpoint.projector
    headers = _WeightHeaders("gguf", projector.metadata, projector.tensors) if projector else None
    return headers, find_projector_error(checkpoint)


def _render_modelfile(resolved_model: ResolvedModel, is_stored: bool) -> str:
    hint = f"# To build on this model, replace FROM with:\n# FROM {resolved_model.name}\n" if is_stored else ""
    return f"# Modelfile generated by `puna show`\n{hint}\n{format_modelfile(resolved_model.to_modelfile())}"


def _build_model_info(weights: _WeightHeaders, verbose: bool) -> Json:
    metadata = weights.metadata.without(keys.NAME, keys.CHAT_TEMPLATE)
    info = {
        _to_json_value(key): _to_json_value(metadata[key]) if verbose or metadata.get_length(key) is None else None
        for key in metadata
    }
    parameter_count = sum(math.prod(tensor.shape) for tensor in weights.tensors.values())
    return dict(sorted((info | {"general.parameter_count": parameter_count}).items()))


def _to_json_value(value: Any) -> Any:
    """Convert what JSON cannot encode: invalid UTF-8, non-finite floats and NumPy values."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="surrogateescape").decode(errors="replace")
    if isinstance(value, list | tuple | bytes):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float):
        return _round_float32(value) if math.isfinite(value) else None
    return _to_json_value(value.tolist()) if hasattr(value, "tolist") else value


def _round_float32(value: float) -> float:
    """Return the shortest decimal that rounds to the same float32: 1e-05 for 9.999999747378752e-06."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((candidate for candidate in candidates if ctypes.c_float(candidate).value == value), value)


def _detect_capabilities(resolved_model: ResolvedModel, weights: _WeightHeaders) -> list[str]:
    metadata = weights.metadata
    if metadata.get(keys.TYPE) == "adapter":
        return []
    try:
        task = detect_task(HParams(metadata, resolved_model.name), weights.tensors)
    except ModelFileError:  # A header that cannot be loaded has no capabilities, but can still be shown.
        return []
    if task is not Task.GENERATE:
        return [TASK_CAPABILITIES[task]]
    return [TASK_CAPABILITIES[task], *detect_capabilities(TemplateSources.from_model(resolved_model, metadata))]
