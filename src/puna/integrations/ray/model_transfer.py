"""Copies a model's files from the head's store to a node that does not have them."""

import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ray
from msgspec import structs
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from puna.errors import ModelFileError, PunaError, RequestError
from puna.formats.gguf import read_gguf_set
from puna.store import Layer, MediaType, ModelConfig, ModelName, ResolvedModel, Store, open_store_writer
from puna.store.layout import parse_blob_digest, translate_disk_errors
from puna.store.manifest import DIGEST_PATTERN, is_safe_file_name
from puna.store.store import compute_file_digest
from puna.store.writer import require_disk_space

_CHUNK_BYTES = 16 << 20
_MAX_CHUNKS_IN_FLIGHT = 3


class HeadNode(NamedTuple):
    node_id: str  # as assigned by Ray
    store_root: str


def pin_to_head(head: HeadNode, function_or_class: Any, **options: Any) -> Any:
    strategy = NodeAffinitySchedulingStrategy(head.node_id, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=strategy, **options)(function_or_class)


def list_weight_paths(resolved_model: ResolvedModel) -> list[str]:
    paths = (resolved_model.weights, resolved_model.draft, *resolved_model.adapters, *resolved_model.projectors)
    return [path for path in paths if path]


def has_local_files(resolved_model: ResolvedModel) -> bool:
    return all(Path(path).exists() for path in list_weight_paths(resolved_model))


def localize_model(resolved_model: ResolvedModel, head: HeadNode, store: Store) -> ResolvedModel:
    """Return `resolved_model` with paths on this node. Missing files are fetched and verified against their digests."""
    if str(store.root) == head.store_root and has_local_files(resolved_model):
        return resolved_model
    try:
        return _fetch_model(resolved_model, head, store)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, PunaError):
            raise error.cause from None
        raise PunaError(f"{resolved_model.name}: a node could not fetch it from the head: {error}") from error


def _fetch_model(resolved_model: ResolvedModel, head: HeadNode, store: Store) -> ResolvedModel:
    paths = list_weight_paths(resolved_model)
    files: dict[Layer, Path] = ray.get(pin_to_head(head, _build_layers).remote(paths))
    with open_store_writer(store, keep_blobs=True) as writer:
        missing = {layer.digest: layer for layer in files if not writer.has_valid_blob(layer.digest)}.values()
        require_disk_space(store.layout.blobs, sum(layer.size for layer in missing), resolved_model.name)
        for layer in missing:
            try:
                writer.add_chunks(_iterate_chunks(head, files[layer], layer.size), layer.digest)
            except RequestError as error:
                raise ModelFileError(
                    f"{resolved_model.name}: {layer.digest} is corrupt in the head's store. "
                    "Pull or create the model again."
                ) from error
        # A separate namespace, so that a model that the node's user stored is never replaced.
        name = ModelName(host="cluster", namespace="cache", model=re.sub(r"[^\w.-]", "-", resolved_model.name)[:80])
        model = writer.save_layers(name, list(files), ResolvedModel(name=str(name), weights=""), ModelConfig())
    directory = store.create_link_directory(model.manifest)
    local_paths = {path: str(directory / str(index)) for index, path in enumerate(paths)}
    return structs.replace(
        resolved_model,
        weights=local_paths[resolved_model.weights],
        draft=local_paths.get(resolved_model.draft, ""),
        adapters=tuple(local_paths[path] for path in resolved_model.adapters),
        projectors=tuple(local_paths[path] for path in resolved_model.projectors),
    )


def _iterate_chunks(head: HeadNode, path: Path, size: int) -> Iterator[bytes]:
    read_chunk = pin_to_head(head, _read_chunk)
    pending_chunks: deque[Any] = deque()
    for offset in range(0, size, _CHUNK_BYTES):
        pending_chunks.append(read_chunk.remote(path, offset))
        if len(pending_chunks) == _MAX_CHUNKS_IN_FLIGHT:
            yield ray.get(pending_chunks.popleft())
    yield from map(ray.get, pending_chunks)


def _build_layers(paths: list[str]) -> dict[Layer, Path]:
    """Runs on the head. Return a layer for every file. The file or directory at `paths[n]` is named `n`."""
    files = {}
    for index, path in enumerate(map(Path, paths)):
        with translate_disk_errors(path):
            for name, file in _list_model_files(path).items():
                digest = parse_blob_digest(file) or compute_file_digest(file)
                files[Layer(MediaType.FILE, digest, file.stat().st_size, name=f"{index}{name}")] = file
    return files


def _list_model_files(path: Path) -> dict[str, Path]:
    if path.is_dir():
        files = {file.relative_to(path).as_posix(): file for file in path.rglob("*") if file.is_file()}
        return {f"/{name}": file for name, file in files.items() if is_safe_file_name(f"0/{name}")}
    parts = [] if re.match(DIGEST_PATTERN, path.name) else read_gguf_set(path).parts
    return {f"/{part.path.name}": part.path for part in parts} or {"": path}


def _read_chunk(path: Path, offset: int) -> bytes:
    with translate_disk_errors(path), path.open("rb") as file:
        file.seek(offset)
        return file.read(_CHUNK_BYTES)
