"""Caches the resolution of stored models' names, which a server repeats for every request.

An entry is valid while the status of every file that it was resolved from is unchanged, so it is never stale.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from puna.errors import PunaError
from puna.formats.file_version import get_file_state
from puna.store.names import ModelName
from puna.store.resolved_model import ResolvedModel
from puna.store.store import Store
from puna.system.file_io import stat_file

MIN_FILE_AGE_NS = 2_000_000_000  # a newer file could be written again without a change in its timestamps
_MAX_ENTRIES = 256

_FileStates = dict[str, tuple[int, ...] | None]  # by path; None for a missing file


class _Entry(NamedTuple):
    resolved_model: ResolvedModel
    file_states: _FileStates


_entries: dict[tuple[Path, str], _Entry] = {}


def resolve_with_cache(text: str, store: Store, resolve: Callable[[], ResolvedModel]) -> ResolvedModel:
    """Return the result of `resolve`, which resolves the name `text` in `store`."""
    key = store.root, text
    entry = _entries.get(key)
    if entry and _read_states(entry.file_states) == entry.file_states:
        return entry.resolved_model
    max_ctime_ns = time.time_ns() - MIN_FILE_AGE_NS
    resolved_model = resolve()
    with suppress(OSError, PunaError):
        states = _read_states(_list_source_paths(ModelName.parse(text), store, resolved_model))
        if states and all(state is None or state[-1] < max_ctime_ns for state in states.values()):
            if len(_entries) >= _MAX_ENTRIES:
                _entries.clear()
            _entries[key] = _Entry(resolved_model, states)
    return resolved_model


def _list_source_paths(name: ModelName, store: Store, resolved_model: ResolvedModel) -> list[str]:
    """Return the files that determine `resolved_model`, or none if it also depends on a directory listing."""
    entry_paths = store.layout.list_entry_paths(name)
    model = store.find_model(name)
    if not model or model.path not in entry_paths or model.list_data or model.digest != resolved_model.digest:
        return []
    blob_paths = [str(store.get_blob_path(model, layer)) for layer in model.manifest.blobs]
    if resolved_model.weights not in blob_paths or str(model.name) != resolved_model.name:
        return []
    return [*map(str, entry_paths), *blob_paths]


def _read_states(paths: Iterable[str]) -> _FileStates:
    states: _FileStates = {}
    for path in paths:
        try:
            states[path] = get_file_state(stat_file(path))
        except OSError:
            states[path] = None
    return states
