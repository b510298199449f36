"""Locates an adapter, and detects when it is applied to a model other than the base that its config names."""

import os
import re
from pathlib import Path, PureWindowsPath

import numpy as np

from puna import registry
from puna.checkpoint import Checkpoint, open_checkpoint
from puna.checkpoint.lora.adapter_weights import AdapterWeights
from puna.errors import ModelNotFoundError, PunaError
from puna.formats.gguf import keys
from puna.quant.types import GgmlType
from puna.store import ModelName, ProgressCallback, ResolvedModel, Store
from puna.store.resolver import attach_base_model

_FLOAT_TYPES = {GgmlType.F32, GgmlType.F16, GgmlType.BF16}
# Tolerances on the relative L2 error of a row. Unrelated rows differ by about 1.4.
_ROUNDING_TOLERANCE = 2**-8  # covers a conversion to BF16
_QUANTIZATION_TOLERANCE = 0.9
_NAME_KEYS = (keys.NAME, "general.source.repo_url", "general.source.huggingface.repository")
_HUB_CACHE_PATH = re.compile(r"models--[\w-]+?--([\w.-]+)")
# Words in a model's name that describe its file format or quantization, not its weights.
_PACKAGING_WORDS = re.compile(
    r"(?<![a-z0-9])(gguf|safetensors|hf|meta|latest|unsloth|bnb|mlx|ud|\d+bit|b?fp?(16|32)|mxfp4|i?q\d(_[a-z01]+)*)"
    r"(?![a-z0-9])"
)


def resolve_adapter(reference: str, store: Store, report: ProgressCallback, allow_paths: bool) -> str:
    """Return the absolute path of the adapter `reference`, after pulling it if it is on the Hub."""
    if allow_paths:
        path = os.path.expanduser(reference)  # noqa: PTH111
        if os.path.exists(path):  # noqa: PTH110
            return str(Path(path).absolute())
    name = ModelName.match(reference)
    if name is None or not name.is_on_hub:
        raise ModelNotFoundError(
            f"{reference}: no such adapter. Specify its directory, its weight file, or hf.co/ORG/REPO."
        )
    return registry.resolve_or_pull(reference, report, store=store, allow_paths=False, with_base=False).weights


def record_base_mismatch(
    adapter: AdapterWeights, path: Path, base: Checkpoint, base_name: str, store: Store, allow_paths: bool
) -> None:
    """Set `adapter.base_warning` if the adapter at `path` declares a base other than `base`.

    `base_name` is what the user called `base`. `allow_paths` lets the adapter's config refer to a local path.
    """
    if not adapter.declared_base or adapter.base_warning:
        return
    candidates = (base_name, *map(base.metadata.get, _NAME_KEYS))
    names = [name for name in candidates if name and isinstance(name, str)]
    has_same_name = _normalize_name(adapter.declared_base) in map(_normalize_name, names)
    declared_model = _open_declared_base(path, store, allow_paths)
    is_name_match = has_same_name or not names
    is_match = _has_same_weights(declared_model, base, has_same_name) if declared_model else is_name_match
    if not is_match:
        actual_name = _format_name(names[0]) if names else "an uploaded model"
        adapter.base_warning = (
            f"the adapter's config names the base {_format_name(adapter.declared_base)}, but it is applied to "
            f"{actual_name}{', whose weights differ' if declared_model else ''}. "
            "On the wrong base, its output is wrong. Use the named base or, if the two are the same model, correct "
            "base_model_name_or_path in adapter_config.json and import the adapter again."
        )


def _format_name(name: str) -> str:
    """Omit the directories of an absolute path, because the warning is stored in a model that may be published."""
    path = PureWindowsPath(name)  # It accepts both separators.
    if cache_path := _HUB_CACHE_PATH.search(name):
        name = cache_path[1]
    elif path.root:
        name = path.name
    return repr(name[:200])


def _open_declared_base(adapter_path: Path, store: Store, allow_paths: bool) -> Checkpoint | None:
    """Return the base that the adapter's config names, if it is on this machine."""
    try:
        adapter_model = ResolvedModel(name=str(adapter_path), weights=str(adapter_path))
        resolved_model = attach_base_model(adapter_model, store, allow_paths)
        return open_checkpoint(Path(resolved_model.weights)) if resolved_model.adapters else None
    except PunaError:
        return None


def _has_same_weights(first: Checkpoint, second: Checkpoint, has_same_name: bool) -> bool:
    """Compare the first row of each tensor in the layers, allowing for rounding and quantization.

    A bitsandbytes or MLX matrix is decoded to a float type, so with `has_same_name` any matrix may be quantized.
    """
    for name, tensor in first.tensors.items():
        if keys.parse_layer_index(name) < 0:
            continue
        other = second.tensors.get(name)
        if other is None or other.shape != tensor.shape:
            return False
        is_quantized = not {tensor.type, other.type} <= _FLOAT_TYPES or (has_same_name and len(tensor.shape) > 1)
        tolerance = _QUANTIZATION_TOLERANCE if is_quantized else _ROUNDING_TOLERANCE
        row = tensor.read_floats(0, 1)
        if np.linalg.norm(row - other.read_floats(0, 1)) > tolerance * np.linalg.norm(row) + 1e-5:
            return False
    return True


def _normalize_name(name: str) -> str:
    """Reduce a path, repository id, URL or model name to the part that identifies the weights."""
    cache_path = _HUB_CACHE_PATH.search(name)
    last_component = cache_path[1] if cache_path else re.split(r"[/\\]", name.rstrip("/\\"))[-1]
    stem = re.sub(r"@.*|-\d{5}-of-\d{5}", "", last_component.lower())
    return re.sub(r"[\W_]", "", _PACKAGING_WORDS.sub("", stem))
