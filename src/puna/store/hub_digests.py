"""Verifies weights in the Hub's cache against their SHA-256. `huggingface_hub` checks only a download's size."""

import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from puna import settings
from puna.errors import DiskError, ModelFileError
from puna.files import atomic_write
from puna.store.layout import translate_disk_errors
from puna.store.manifest import decode_json
from puna.store.store import compute_file_digest
from puna.system.file_io import stat_file

_SHA256 = re.compile("[0-9a-f]{64}")

log = logging.getLogger("puna")


class _TreeEntry(Struct):
    lfs_sha256: str | None = None


class _Tree(Struct):
    files: dict[str, _TreeEntry]


def verify_cached_files(paths: Iterable[Path]) -> None:
    """Hash each of `paths` that is in a snapshot of the Hub's cache, unless it is unchanged since it last passed."""
    if not settings.is_verification_enabled():
        return
    for path in paths:
        snapshot = _find_snapshot(path)
        if not snapshot:
            continue
        expected = find_expected_sha256(path)
        if expected is None:
            log.warning("warning: %s cannot be verified: the Hub's cache does not record its SHA-256.", path)
            continue
        with translate_disk_errors(path):
            stat = stat_file(path)
        # No program can restore a file's ctime, so any write invalidates the record.
        state = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode()
        record = settings.get_cache_directory() / "verified" / expected
        with suppress(OSError):
            if record.read_bytes() == state:
                continue
        actual = compute_file_digest(path).removeprefix("sha256:")
        if actual != expected:
            repository = snapshot.parent.parent.name.removeprefix("models--").replace("--", "/")
            raise ModelFileError(
                f"{path} is corrupt: its SHA-256 is {actual}, expected {expected}. Download it again with "
                f"`hf download {repository} {path.absolute().relative_to(snapshot)} --revision {snapshot.name} "
                "--force-download`."
            )
        with suppress(OSError, DiskError):  # with a read-only cache, every load hashes the file
            record.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(record, sync=False) as file:
                file.write(state)


def find_expected_sha256(path: Path) -> str | None:
    """Return the SHA-256 that the Hub's cache records for `path`, or None if it has none."""
    snapshot = _find_snapshot(path)
    if not snapshot:
        return None
    # Only the first link counts: a blob may itself link to a shared file that is named by its Xet hash.
    blob_name = path.readlink().name if os.path.islink(path) else ""  # noqa: PTH114
    if _SHA256.fullmatch(blob_name):
        return blob_name
    # Where symlinks are unavailable, a snapshot holds copies, and only the tree listing has their digests.
    tree_path = snapshot.parent.parent / "trees" / f"{snapshot.name}.json"
    with suppress(OSError, ModelFileError, KeyError):
        files = decode_json(tree_path.read_bytes(), _Tree, str(tree_path)).files
        digest = files[path.absolute().relative_to(snapshot).as_posix()].lfs_sha256
        return digest if digest and _SHA256.fullmatch(digest) else None
    return None


def _find_snapshot(path: Path) -> Path | None:
    for directory in path.absolute().parents:
        if directory.parent.name == "snapshots" and directory.parent.parent.name.startswith("models--"):
            return directory
    return None
