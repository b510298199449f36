"""Resolves a model name or path to local files. This module never uses the network."""

import hashlib
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec import structs

from puna.errors import ModelFileError, ModelNotFoundError, RegistryError
from puna.formats.json_file import read_json
from puna.formats.model_directory import ADAPTER_CONFIG, find_weights, read_adapter_base, resolve_snapshot
from puna.store.draft_head_files import find_draft_head
from puna.store.hub_files import find_cached_model
from puna.store.layout import list_directory, translate_disk_errors
from puna.store.names import DEFAULT_REVISION, ModelName, is_hub_address
from puna.store.notices import log_source, log_stored_source, warn_once
from puna.store.projector_files import find_projector, select_repository_projector
from puna.store.resolution_cache import resolve_with_cache
from puna.store.resolved_model import ResolvedModel
from puna.store.store import Store

_MODEL_SUFFIXES = (".gguf", ".safetensors", ".bin")
_CACHE_PATH = re.compile(r"[/\\]models--([\w-]+?)--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})?")


def resolve_local_model(
    text: str, store: Store | None = None, *, allow_paths: bool = True, with_base: bool = True
) -> ResolvedModel:
    """Resolve `text` as a path, then as a stored model, then in the Hub's cache. Paths need `allow_paths`.

    With `with_base`, a LoRA adapter directory is applied to the base model that its config names.
    """
    store = store or Store()
    resolve = partial(_resolve_uncached, text, store, allow_paths, with_base)
    return resolve() if allow_paths or not with_base else resolve_with_cache(text, store, resolve)


def _resolve_uncached(text: str, store: Store, allow_paths: bool, with_base: bool) -> ResolvedModel:
    resolved_model = find_local_model(text, store, allow_paths)
    if resolved_model is None:
        raise ModelNotFoundError(f"model '{text}' not found")
    return attach_base_model(resolved_model, store, allow_paths and is_path(text)) if with_base else resolved_model


def find_local_model(text: str, store: Store, allow_paths: bool) -> ResolvedModel | None:
    """Return None for a name that is not on this machine. Raise ModelNotFoundError for a path that does not exist."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    if allow_paths and _is_existing_model_path(text):
        return resolve_path(path, text)
    if not allow_paths or ModelName.match(text) or not has_path_syntax(text):
        name = ModelName.parse(text)
        if model := store.find_model(name):
            log_stored_source(text, model.name)
            return store.resolve_model(model)
        if allow_paths and os.path.exists(path):  # noqa: PTH110
            return resolve_path(path, text)
        hub_name = name if name.is_on_hub else name.hub_alias
        cached_path = find_cached_model(hub_name) if hub_name else None
        if cached_path:
            if not name.is_on_hub:
                log_source(text, f"{hub_name} in the Hub's cache, {cached_path}")
            return resolve_path(cached_path, str(hub_name))
    if allow_paths and has_path_syntax(text):
        raise ModelNotFoundError(
            f"{text}: no such file or directory. Check the path, or see `puna list` for stored models."
        )
    return None


def is_hub_copy_local(name: ModelName, store: Store) -> bool:
    """Whether `find_local_model` resolves `name` to its Hub alias. An unreadable manifest counts as present."""
    hub_alias = name.hub_alias
    if hub_alias is None:
        return False
    location = store.locate_entry(name)
    return location.name.host.lower() == hub_alias.host if location else find_cached_model(hub_alias) is not None


def attach_base_model(
    resolved_model: ResolvedModel,
    store: Store,
    allow_paths: bool,
    fetch: Callable[[ModelName], ResolvedModel] | None = None,
) -> ResolvedModel:
    """If the weights of `resolved_model` are an adapter, return its base model with the adapter applied.

    `fetch` downloads a missing base model from the Hub. Set `allow_paths` only for an adapter that the user gave as a
    path: a downloaded config must not reference local files.
    """
    adapter = Path(resolved_model.weights)
    with translate_disk_errors(adapter):
        base_reference = read_adapter_base(adapter)
    if base_reference is None:
        return resolved_model
    base = _find_base(base_reference, adapter, store, allow_paths, fetch)
    if base is None:
        raise ModelNotFoundError(
            f"{resolved_model.name} is an adapter for {base_reference[:200]!r}, which is not on this machine. "
            "Pull that model, or specify another copy of it with `puna create NAME --from BASE --adapter PATH`."
        )
    if read_adapter_base(Path(base.weights)):
        raise ModelFileError(
            f"{resolved_model.name} names another adapter, {base_reference[:200]!r}, as its base. "
            "Specify the full base model with `puna create NAME --from BASE --adapter PATH`."
        )
    combined_model = structs.replace(
        base,
        name=resolved_model.name,
        digest=hashlib.sha256(f"{base.digest}{resolved_model.digest}".encode()).hexdigest(),
        adapters=(*base.adapters, resolved_model.weights, *resolved_model.adapters),
    )
    return combined_model.apply_modelfile(resolved_model.to_modelfile())


def _find_base(
    base_reference: str,
    adapter: Path,
    store: Store,
    allow_paths: bool,
    fetch: Callable[[ModelName], ResolvedModel] | None,
) -> ResolvedModel | None:
    if allow_paths:
        directory = adapter if adapter.is_dir() else adapter.parent
        for search_directory in (Path(), directory.parent, directory):
            path = search_directory / os.path.expanduser(base_reference)  # noqa: PTH111
            if os.path.exists(path) and _has_model_files(path):  # noqa: PTH110
                return resolve_path(path, base_reference)
    # A path into the training machine's Hub cache identifies the repository and the commit.
    cache_match = _CACHE_PATH.search(base_reference)
    name = ModelName.match(f"{cache_match[1]}/{cache_match[2]}" if cache_match else base_reference)
    if name is None:
        return None
    hub_name = name if name.is_on_hub else name.hub_alias
    if hub_name is None:
        return find_local_model(name.full_name, store, allow_paths=False)
    revision = (cache_match and cache_match[3]) or _read_base_revision(adapter)
    if revision != DEFAULT_REVISION:
        if base := _find_pinned_base(hub_name, revision, store, fetch):
            return base
        warn_once(
            f"warning: the adapter was trained on revision {revision[:100]!r} of {hub_name}, which is not available, "
            f"so it runs on {DEFAULT_REVISION!r}. Run `puna pull {hub_name}@REVISION` to download that revision."
        )
    # The config names a Hub repository, so it takes precedence over a registry's model of the same name.
    for candidate in (hub_name, name):
        if local_model := find_local_model(candidate.full_name, store, allow_paths=False):
            return local_model
    return fetch(hub_name) if fetch else None


def _read_base_revision(adapter: Path) -> str:
    directory = resolve_snapshot(adapter) if adapter.is_dir() else adapter.parent
    revision = read_json(directory / ADAPTER_CONFIG).get("revision")
    return revision if revision and isinstance(revision, str) else DEFAULT_REVISION


def _find_pinned_base(
    name: ModelName, revision: str, store: Store, fetch: Callable[[ModelName], ResolvedModel] | None
) -> ResolvedModel | None:
    pinned = name.pin_revision(revision)
    if pinned is None:
        return None
    try:
        return find_local_model(pinned.full_name, store, allow_paths=False) or (fetch(pinned) if fetch else None)
    except ModelNotFoundError, RegistryError:
        return None


def is_path(text: str) -> bool:
    """Whether `text` is an existing model path or has path syntax. Such a model is never requested from a server."""
    return _is_existing_model_path(text) or has_path_syntax(text)


def has_path_syntax(text: str) -> bool:
    """Whether `text` is written like a file path, and so must not be looked up in a registry."""
    if name := ModelName.match(text):
        return not name.is_on_hub and text.lower().endswith(_MODEL_SUFFIXES) and ":" not in text
    if "://" in text or is_hub_address(text):
        return False
    return "/" in text or "\\" in text or text.startswith((".", "~")) or text.lower().endswith(_MODEL_SUFFIXES)


def resolve_path(path: Path, name: str) -> ResolvedModel:
    """Resolve a file or directory that runs in place, with any projector and draft head beside it.

    The digest covers the sizes and mtimes of its files.
    """
    path = path.absolute()
    with translate_disk_errors(path):
        projectors = _find_projectors(path)
        draft_head = find_draft_head(path)
        siblings = [*projectors, draft_head] if draft_head else projectors
        files = [file for file in (path, *list_directory(path), *siblings) if file.is_file()]
        state = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    digest = hashlib.sha256(ascii((path, state)).encode()).hexdigest()
    return ResolvedModel(
        name=name, weights=str(path), digest=digest, projectors=tuple(map(str, projectors)), draft=str(draft_head or "")
    )


def _find_projectors(path: Path) -> list[Path]:
    snapshot_match = _CACHE_PATH.search(str(path))
    if snapshot_match and snapshot_match[3] and path.suffix.lower() == ".gguf" and "mmproj" not in path.name.lower():
        snapshot = Path(str(path)[: snapshot_match.end()])
        files = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]
        projector_file = select_repository_projector(path.relative_to(snapshot).as_posix(), files)
        return [snapshot / projector_file] if projector_file else []
    projector = find_projector(path)
    # A Hugging Face directory has its own tower, even if GGUFs that were converted from it are there too.
    return [projector] if projector and not (path.is_dir() and find_weights(path)) else []


def _is_existing_model_path(text: str) -> bool:
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    exists = bool(text) and os.path.exists(path)  # noqa: PTH110
    return exists and (ModelName.match(text) is None or _has_model_files(path))


def _has_model_files(path: Path) -> bool:
    """Whether `path` is a file or contains weights. Any other directory must not shadow a stored model's name."""
    with translate_disk_errors(path):
        return not path.is_dir() or any(
            entry.name.lower().endswith(_MODEL_SUFFIXES) or entry.name == "snapshots" for entry in list_directory(path)
        )
