"""The mark phase of garbage collection: every blob that something in the store may reference.

Ollama changes its layout without notice. So each file under a directory named `manifests*` must parse as a manifest,
and any other unknown file is searched for digests. A file that allows neither is a problem, and stops all deletion.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from puna.errors import ModelFileError
from puna.store.layout import StoreLayout, list_directory, parse_blob_digest
from puna.store.manifest import (
    MANIFEST_TYPE,
    MAX_MANIFEST_BYTES,
    OCI_MANIFEST_TYPE,
    Manifest,
    MediaType,
    parse_manifest,
)
from puna.store.manifest_list import is_manifest_list, parse_manifest_list, read_manifest_blob
from puna.store.store import read_manifest_file
from puna.system.file_io import open_shared

MAX_UNKNOWN_ENTRIES = 10_000
_MAX_SYMLINK_DEPTH = 40  # the limit of Linux

_HEX_DIGEST = re.compile(rb"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")
# `metadata` is Ollama's cache of GGUF headers, which it deletes with their blobs.
_IGNORED_ROOT_ENTRIES = {"blobs", "puna", "metadata", "lost+found"}
# What file systems, file managers and backup tools keep at the root of a volume.
_VOLUME_METADATA = re.compile(
    r"\.(Trash.*|Spotlight-V100|fseventsd|TemporaryItems|DocumentRevisions-V100|VolumeIcon\.icns|zfs|snapshots?|nfs.+"
    r"|stversions)|\$RECYCLE\.BIN|System Volume Information"
)
_IGNORED_NAME = re.compile(r"\.puna|\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")
_MODEL_SUFFIXES = (".gguf", ".safetensors", ".tar")
_LEAF_TYPES = {*MediaType, "application/vnd.ollama.image.tensor", "application/vnd.ollama.image.json"}


def _list_link_digests(path: Path) -> list[str]:
    """Return the digests in the names along the chain of symlinks that starts at `path`."""
    digests = []
    for _ in range(_MAX_SYMLINK_DEPTH):
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
        if digest := parse_blob_digest(path):
            digests.append(digest)
    return digests


class References:
    def __init__(self, layout: StoreLayout) -> None:
        self.digests: set[str] = set()
        self.manifests: list[Manifest] = []
        self.problems: list[str] = []  # if there is one, `digests` may be incomplete
        self._layout = layout
        self._parsed_digests: set[str] = set()
        self._searched_digests: set[str] = set()
        self._visited_directories: set[tuple[Path, bool]] = set()
        self._unknown_entry_count = 0

    def mark_store(self) -> None:
        root = self._layout.root
        # If `blobs` is a symlink into another store, that store's manifests use the same files.
        sharing_root = self._layout.blobs.resolve().parent
        with self._record_problems(root):
            for path in list_directory(root):
                if path.name.startswith("manifests"):
                    self._mark_tree(path, depth=0, is_manifest_tree=True)
                elif path.name not in _IGNORED_ROOT_ENTRIES and not _VOLUME_METADATA.fullmatch(path.name):
                    self._mark_tree(path, depth=0, is_manifest_tree=False)
            if sharing_root != root.resolve():
                for path in sharing_root.glob("manifests*"):
                    self._mark_tree(path, depth=0, is_manifest_tree=True)

    def mark_entry(self, path: Path) -> None:
        """Mark everything that is reachable from the manifest at `path`."""
        name = self._layout.parse_entry_name(path)
        next_step = f"Pull or create the model again, or remove it with `puna rm {name}`." if name else None
        with self._record_problems(path, next_step):
            self._mark_link_target(path)
            self._mark_manifest(read_manifest_file(path), f"{name} ({path})" if name else str(path))

    def _mark_tree(self, path: Path, depth: int, is_manifest_tree: bool) -> None:
        if _IGNORED_NAME.fullmatch(path.name):
            return
        # No part of a name starts with a dot, and `manifests/` has its manifests at depth 4.
        is_manifest_tree &= not path.name.startswith(".")
        is_stray_file = 0 < depth < 4 and path.parents[depth - 1].name == "manifests"
        with self._record_problems(path):
            if not is_manifest_tree:
                self._unknown_entry_count += 1
                if self._unknown_entry_count == MAX_UNKNOWN_ENTRIES:
                    raise ModelFileError(f"{path}: the store has over {MAX_UNKNOWN_ENTRIES} unknown files.")
                if self._unknown_entry_count > MAX_UNKNOWN_ENTRIES:
                    return
            self._mark_embedded_digests(os.fsencode(path.name))
            if path.is_symlink() and not path.exists():
                raise ModelFileError(f"{path} is a symlink to {path.readlink()}, which does not exist.")
            if path.is_dir():
                key = (path.resolve(), is_manifest_tree)
                if key not in self._visited_directories:
                    self._visited_directories.add(key)
                    for entry in list_directory(path):
                        self._mark_tree(entry, depth + 1, is_manifest_tree)
            elif is_manifest_tree and not is_stray_file:
                self.mark_entry(path)
            else:
                self._mark_unknown_file(path)

    def _mark_unknown_file(self, path: Path) -> None:
        if self._mark_link_target(path) or path.suffix.lower() in _MODEL_SUFFIXES or not path.is_file():
            return
        with open_shared(path) as file:
            data = file.read(MAX_MANIFEST_BYTES + 1)
        if len(data) > MAX_MANIFEST_BYTES or b"\0" in data:
            raise ModelFileError(f"{path} has an unknown format, and may reference any blob.")
        self._mark_embedded_digests(data)

    def _mark_link_target(self, path: Path) -> bool:
        digests = _list_link_digests(path)
        for digest in digests:
            self._mark_unknown_blob(digest)
        return bool(digests)

    def _mark_manifest(self, data: bytes, origin: str) -> None:
        if is_manifest_list(data):
            for child in parse_manifest_list(data, origin):
                if child.inline_data:
                    self._mark_manifest(child.inline_data, origin)
                else:
                    self._mark_manifest_blob(child.digest, origin)
        else:
            manifest = parse_manifest(data, origin)
            if manifest.schema_version != 2 or manifest.media_type not in ("", MANIFEST_TYPE, OCI_MANIFEST_TYPE):
                raise ModelFileError(
                    f"{origin}: unknown manifest type {manifest.media_type[:100]!r}, "
                    f"schemaVersion {manifest.schema_version}."
                )
            self.manifests.append(manifest)
            for layer in (*(manifest.layers or ()), manifest.config):
                if "manifest" in layer.media_type or "image.index" in layer.media_type:
                    self._mark_manifest_blob(layer.digest, origin)
                elif layer.media_type in _LEAF_TYPES:
                    self._mark_blob(layer.digest)
        self._mark_embedded_digests(data)  # layers of unknown types, and unknown fields

    def _mark_manifest_blob(self, digest: str, origin: str) -> None:
        self._mark_blob(digest)
        if digest not in self._parsed_digests:
            self._parsed_digests.add(digest)
            if data := read_manifest_blob(self._layout, digest):
                self._mark_manifest(data, f"{origin}, blob {digest}")

    def _mark_embedded_digests(self, data: bytes) -> None:
        """Mark every 64-digit hex string in `data` as a digest."""
        for hex_digest in _HEX_DIGEST.findall(data.lower()):
            digest = f"sha256:{hex_digest.decode()}"
            if digest not in self.digests:
                self._mark_unknown_blob(digest)

    def _mark_unknown_blob(self, digest: str) -> None:
        """Mark a blob of unknown type. If it is JSON, it may be a manifest, so mark the digests in it too."""
        path = self._mark_blob(digest)
        if path and digest not in self._searched_digests:
            self._searched_digests.add(digest)
            with open_shared(path) as file:
                if file.peek().lstrip().startswith((b"{", b"[")):
                    self._mark_embedded_digests(file.read(MAX_MANIFEST_BYTES))

    def _mark_blob(self, digest: str) -> Path | None:
        self.digests.add(digest)
        path = self._layout.find_blob(digest)
        if path:
            self.digests.update(_list_link_digests(path))
        return path

    @contextmanager
    def _record_problems(self, path: Path, next_step: str | None = None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.problems.append(f"{error.filename or path}: cannot read it: {error.strerror}. Check its permissions.")
        except RecursionError:
            self.problems.append(f"{path}: its references are nested too deeply. Move it out of the store.")
        except ModelFileError as error:
            self.problems.append(f"{error} {next_step or 'Restore it, move it out of the store, or upgrade puna.'}")
