"""`puna diff`: compares the settings, metadata and tensors of two models, ignoring split keys and checksums."""

import filecmp
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from puna.checkpoint.hf_directory import open_hf_directory
from puna.checkpoint.integrity.scan import format_row_range
from puna.checkpoint.loader import is_hf_model
from puna.formats import checksum
from puna.formats.gguf import Metadata, MetadataValue, read_gguf_set
from puna.formats.hub_adapter import find_adapter_weights
from puna.formats.json_file import read_json
from puna.formats.model_directory import ADAPTER_CONFIG, is_hub_adapter, resolve_snapshot
from puna.formats.tensor import Tensor
from puna.formats.weights import read_weight_file
from puna.store import ResolvedModel, resolve_local_model
from puna.store.layout import translate_disk_errors
from puna.tools.split_layout import is_split_key

_SETTINGS = ("template", "system", "parameters", "messages", "licenses", "renderer", "parser")


def diff_models(a: str, b: str) -> Iterator[str]:
    """Yield one line per difference. `a` and `b` are paths or stored model names, and may be corrupt."""
    a_model = resolve_local_model(a, with_base=False)
    b_model = resolve_local_model(b, with_base=False)
    a_metadata, a_tensors = _read_unverified(Path(a_model.weights))
    b_metadata, b_tensors = _read_unverified(Path(b_model.weights))
    yield from _diff_settings(a_model, b_model)
    yield from _diff_metadata(a_metadata, b_metadata)
    yield from _diff_tensors(a_tensors, b_tensors)


def get_content_metadata(metadata: Metadata) -> dict[str, MetadataValue]:
    """Return `metadata` without checksums and split keys."""
    return {
        key: value for key, value in metadata.list_entries() if key != checksum.METADATA_KEY and not is_split_key(key)
    }


def _read_unverified(path: Path) -> tuple[Metadata, Mapping[str, Tensor]]:
    """Open `path` without verification, because a compared model is often corrupt."""
    with translate_disk_errors(path):
        path = resolve_snapshot(path) if path.is_dir() else path
        if is_hub_adapter(path):
            weights = find_adapter_weights(path)
            config = read_json(weights.with_name(ADAPTER_CONFIG))
            return Metadata((key, json.dumps(value)) for key, value in config.items()), read_weight_file(weights)
        if is_hf_model(path):
            checkpoint = open_hf_directory([path])
            return checkpoint.metadata, checkpoint.tensors
    gguf_set = read_gguf_set(path)
    return gguf_set.metadata, gguf_set.tensors


def _diff_settings(a: ResolvedModel, b: ResolvedModel) -> Iterator[str]:
    for setting in _SETTINGS:
        if getattr(a, setting) != getattr(b, setting):
            yield f"Modelfile {setting}: differs; `puna show --modelfile` prints it"
    for kind in ("adapters", "projectors"):
        a_files = getattr(a, kind)
        b_files = getattr(b, kind)
        if len(a_files) != len(b_files) or not all(map(filecmp.cmp, a_files, b_files, strict=True)):
            yield f"{kind}: {len(a_files)} in A and {len(b_files)} in B, and they differ"


def _diff_metadata(a: Metadata, b: Metadata) -> Iterator[str]:
    a_values = get_content_metadata(a)
    b_values = get_content_metadata(b)
    for key in a_values | b_values:
        if key not in a_values or key not in b_values:
            yield f"metadata {key}: only in {'A' if key in a_values else 'B'}, as {(a_values | b_values)[key]}"
        elif a_values[key] != b_values[key]:
            yield f"metadata {key}: {_describe_value_difference(a_values[key], b_values[key])}"


def _diff_tensors(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> Iterator[str]:
    for name in {**a, **b}:
        if name not in a or name not in b:
            yield f"tensor {name}: only in {'A' if name in a else 'B'}"
            continue
        a_layout = checksum.format_layout(a[name])
        b_layout = checksum.format_layout(b[name])
        if a_layout != b_layout:
            yield f"tensor {name}: {a_layout} in A, {b_layout} in B"
        elif difference := _describe_byte_difference(a[name], b[name]):
            yield f"tensor {name}: {difference}"


def _describe_value_difference(a: MetadataValue, b: MetadataValue) -> str:
    if a.decoded == b.decoded:
        return f"the same value, as {a.item_type.name} in A and {b.item_type.name} in B"
    if a.type is b.type and isinstance(a.decoded, list | str) and len(a.decoded) + len(b.decoded) > 60:
        pairs = enumerate(zip(a.decoded, b.decoded, strict=False))
        index = next((position for position, (x, y) in pairs if x != y), min(len(a.decoded), len(b.decoded)))
        unit, preview_length = ("item", 2) if a.length is not None else ("character", 30)
        previews = [
            f"{value.decoded[index : index + preview_length]!r:.100} of {len(value.decoded):,}" for value in (a, b)
        ]
        return f"from {unit} {index:,} on, {previews[0]} in A, {previews[1]} in B"
    return f"{a} in A, {b} in B"


def _describe_byte_difference(a: Tensor, b: Tensor) -> str | None:
    byte_count = 0
    rows = []
    for (first_row, a_chunk), (_, b_chunk) in zip(a.iterate_chunks(), b.iterate_chunks(), strict=True):
        unequal = a_chunk != b_chunk
        if unequal.any():
            byte_count += int(np.count_nonzero(unequal))
            differing_rows = first_row + np.flatnonzero(unequal.any(axis=1))
            rows += [int(differing_rows[0]), int(differing_rows[-1])]
    if not byte_count:
        return None
    location = format_row_range(rows[0], rows[-1])
    return f"{byte_count:,} of {a.nbytes:,} bytes differ{'s' if byte_count == 1 else ''}, in {location}"
