"""Model removal and blob garbage collection. `references` implements the mark phase."""

import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from puna.errors import ModelFileError, ModelNotFoundError, RequestError
from puna.files import remove_stale_partial_files
from puna.store.layout import list_directory, parse_blob_digest, translate_disk_errors
from puna.store.locks import create_store_lock, list_writer_directories
from puna.store.names import ModelName
from puna.store.notices import log_stored_source
from puna.store.references import References
from puna.store.store import Store, get_link_directory_name
from puna.store.weight_cache_files import remove_orphaned_files
from puna.system.paths import remove_file

GRACE_PERIOD_SECONDS = 3600  # Ollama takes no locks, and writes a manifest only after its blobs


class DeletionResult(Struct):
    file_count: int = 0
    byte_count: int = 0
    problems: tuple[str, ...] = ()  # errors of the mark phase; if there is one, no blob was deleted


def delete_unreferenced_blobs(store: Store, digests: Iterable[str], *, dry_run: bool = False) -> DeletionResult:
    """Delete each of `digests` that no model references and no writer has pinned. The caller holds the store lock."""
    layout = store.layout
    references = References(layout)
    references.mark_store()
    if references.problems:
        return DeletionResult(problems=tuple(references.problems))
    active_directories, _ = list_writer_directories(layout)
    pinned_digests = {
        parse_blob_digest(entry) for directory in active_directories for entry in list_directory(directory)
    }
    result = DeletionResult()
    for digest in set(digests) - references.digests - pinned_digests:
        if blob := layout.find_blob(digest):
            result.file_count += 1
            result.byte_count += blob.stat().st_size
            if not dry_run:
                remove_file(blob)
                store.get_checksum_path(digest).unlink(missing_ok=True)
    if not dry_run:
        used_directories = {
            layout.link_directories / get_link_directory_name(manifest) for manifest in references.manifests
        }
        for directory in {*list_directory(layout.link_directories)} - used_directories:
            shutil.rmtree(directory, ignore_errors=True)
        remove_stale_partial_files(layout.blobs)  # of an interrupted `remove_file`
        remove_orphaned_files()
    return result


def remove_model(store: Store, text: str) -> DeletionResult:
    """Remove the model named `text`, even if its manifest is unreadable, and the blobs that only it references."""
    name = ModelName.parse(text)
    layout = store.layout
    location = store.locate_entry(name)
    if location is None:
        raise ModelNotFoundError(f"model '{text}' not found")
    if location.layout is not layout:
        raise RequestError(
            f"{text} is in the store of Ollama's service ({location.path}), which puna only reads. "
            f"Remove it with `ollama rm {text}`."
        )
    log_stored_source(text, location.name)
    with translate_disk_errors(store.root), create_store_lock(layout):
        paths = layout.find_entries(location.name)
        references = References(layout)
        for path in paths:
            references.mark_entry(path)
        remove_entries(paths)
        return delete_unreferenced_blobs(store, references.digests)


def remove_entries(paths: Sequence[Path]) -> None:
    """Remove manifest entries, given in lookup order. The first goes last, so a crash never exposes a shadowed one."""
    for path in reversed(paths):
        remove_file(path)
        with suppress(OSError):  # raised at the first directory that is not empty
            for directory in path.parents[:3]:
                directory.rmdir()


def prune_store(store: Store, *, dry_run: bool = False) -> DeletionResult:
    """Delete unreferenced blobs and stale writer directories older than the grace period. Keep partial downloads."""
    layout = store.layout
    if not layout.blobs.is_dir():
        if not dry_run:
            remove_orphaned_files()  # models that are run by path are cached too
        return DeletionResult()
    cutoff = time.time() - GRACE_PERIOD_SECONDS
    with translate_disk_errors(store.root), create_store_lock(layout):
        expired_digests = (
            parse_blob_digest(blob)
            for blob in list_directory(layout.blobs)
            if blob.is_file() and blob.stat().st_mtime < cutoff
        )
        result = delete_unreferenced_blobs(store, filter(None, expired_digests), dry_run=dry_run)
        if result.problems:
            raise ModelFileError(
                "nothing was pruned, because an entry that puna cannot read may reference any blob:\n"
                + "\n".join(result.problems)
            )
        _, stale_directories = list_writer_directories(layout)
        for directory in stale_directories:
            file_stats = [file.lstat() for file in directory.rglob("*") if file.is_file() and file.lstat().st_size]
            if all(file_stat.st_mtime < cutoff for file_stat in file_stats):
                result.file_count += len(file_stats)
                result.byte_count += sum(file_stat.st_size for file_stat in file_stats)
                if not dry_run:
                    shutil.rmtree(directory)
        return result
