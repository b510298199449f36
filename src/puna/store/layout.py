"""The directory layout of a model store: paths of blobs, manifest entries and puna's private files.

Ollama deletes unknown files in `blobs/`, so puna keeps its private files under `puna/`.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from puna.errors import DiskError, RequestError
from puna.store.blob_links import resolve_link
from puna.store.manifest import DIGEST_PATTERN
from puna.store.names import DEFAULT_HOST, V2_DEFAULT_HOST, ModelName
from puna.system.paths import is_valid_file_name


def get_blob_name(digest: str) -> str:
    if not re.match(DIGEST_PATTERN, digest):
        raise RequestError(f"invalid digest format {digest[:100]!r}. Expected sha256: and 64 lowercase hex digits.")
    return digest.replace(":", "-")


def parse_blob_digest(path: Path) -> str | None:
    """Return the digest in the name of `path` or of its link target, or None if neither is named like a blob."""
    names = (file.name for file in (path, resolve_link(path)) if re.match(DIGEST_PATTERN, file.name))
    return next((name.replace("-", ":") for name in names), None)


def list_directory(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, or an empty list if it is missing or is a file."""
    try:
        return [] if directory.is_file() else sorted(directory.iterdir())  # Wine reports a file as an invalid name
    except FileNotFoundError, NotADirectoryError:
        return []


@contextmanager
def translate_disk_errors(root: Path) -> Iterator[None]:
    """Convert OSError to DiskError. `root` is named if the error has no file name."""
    try:
        yield
    except OSError as error:
        raise DiskError(
            f"{error.filename or root}: {error.strerror or error}. Check the store's permissions and free space, "
            "or set PUNA_MODELS to another directory."
        ) from error


def _list_v2_parts(name: ModelName) -> list[str]:
    """Return the components of the path of `name` under `manifests-v2`."""
    host = V2_DEFAULT_HOST if name.host == DEFAULT_HOST else name.host.replace(":", "%3A")
    return [host, *name.parts[1:]]


def _match_letter_case(entry_path: Path) -> Path:
    """Return `entry_path` with each of its four name parts in the letter case on disk, where that part exists."""
    level = [entry_path.parents[3]]
    for part in entry_path.parts[-4:]:
        matches = [
            entry for directory in level for entry in list_directory(directory) if entry.name.lower() == part.lower()
        ]
        level = matches or [level[0] / part]
    return level[0]


class StoreLayout:
    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.blobs = self.root / "blobs"
        self.manifests = self.root / "manifests"
        self.manifests_v2 = self.root / "manifests-v2"
        self.private = self.root / "puna"
        self.checksums = self.private / "checksums"
        self.link_directories = self.private / "folders"

    def find_blob(self, digest: str) -> Path | None:
        name = get_blob_name(digest)
        candidates = (self.blobs / name, self.blobs / name.replace("-", ":"))  # early Ollama wrote `sha256:HEX`
        return next(filter(os.path.isfile, candidates), None)

    def find_entries(self, name: ModelName) -> list[Path]:
        """Return the manifest entries of `name` in Ollama's lookup order. Exact letter case is preferred."""
        if not all(map(is_valid_file_name, _list_v2_parts(name))):
            return []
        paths = self.list_entry_paths(name)
        is_case_insensitive = os.path.lexists(self.root / "BLOBS")  # then a path exists in any letter case
        if is_case_insensitive or not any(map(os.path.lexists, paths)):
            match = next(filter(os.path.lexists, map(_match_letter_case, paths)), None)
            stored_name = match and self.parse_entry_name(match)
            paths = [*self.list_entry_paths(stored_name), match] if match and stored_name else []
        existing = filter(os.path.lexists, dict.fromkeys(paths))
        return sorted(existing, key=lambda path: not os.path.exists(path))  # noqa: PTH110  # dangling symlinks last

    def list_entry_paths(self, name: ModelName) -> list[Path]:
        """Return the paths that can store `name`: in `manifests-v2`, then in `manifests` under each host alias."""
        v2_host = _list_v2_parts(name)[0]
        # Where a directory cannot be named `host:port`, `manifests` also uses the escaped form.
        legacy_hosts = dict.fromkeys([name.host, v2_host] if is_valid_file_name(name.host) else [v2_host])
        directories = [self.manifests_v2 / v2_host, *(self.manifests / host for host in legacy_hosts)]
        return [directory.joinpath(*name.parts[1:]) for directory in directories]

    def choose_entry_paths(self, name: ModelName) -> tuple[Path, Path]:
        """Return the v2 path and the legacy path to write `name` to. Each part keeps its stored letter case."""
        for part in _list_v2_parts(name):
            if not is_valid_file_name(part):
                raise RequestError(f"{name}: this system does not allow {part!r} as a file name. Use another name.")
        existing = self.find_entries(name)
        if not existing:
            legacy_path = _match_letter_case(self.list_entry_paths(name)[1])
            return self.list_entry_paths(self.parse_entry_name(legacy_path) or name)[0], legacy_path
        v2_path, legacy_path, *_ = self.list_entry_paths(self.parse_entry_name(existing[0]) or name)
        return v2_path, legacy_path

    def parse_entry_name(self, path: Path) -> ModelName | None:
        """Return the model name that the manifest entry `path` stores, or None if `path` is not a valid entry."""
        if path.parents[3:4] not in ((self.manifests,), (self.manifests_v2,)):
            return None
        host, namespace, model, tag = path.parts[-4:]
        name = ModelName.match(f"{re.sub('%3[Aa]', ':', host)}/{namespace}/{model}:{tag}")
        return name if name and name.parts[1:] == (namespace, model, tag) else None

    def walk_manifests(self) -> tuple[list[Path], list[str]]:
        """Return the paths of all manifest entries, and an error message for each unreadable directory."""
        if os.path.isfile(self.root):  # noqa: PTH113
            return [], [f"{self.root} is a file. Set PUNA_MODELS to a directory."]
        level = [self.manifests_v2, self.manifests]
        problems = []
        for _ in range(4):  # host, namespace, model, tag
            directories = level
            level = []
            for directory in directories:
                try:
                    # No part of a name starts with a dot, so these are files such as .DS_Store.
                    level += [entry for entry in list_directory(directory) if not entry.name.startswith(".")]
                    if directory.is_symlink() and not directory.exists():
                        problems.append(f"{directory} is a dangling symlink. Restore its target or remove it.")
                except OSError as error:
                    problems.append(f"{directory}: cannot read it: {error.strerror}. Check its permissions.")
        return [path for path in level if not os.path.isdir(path)], problems  # noqa: PTH112

    def create_staging_directory(self, destination: Path, purpose: str) -> Path:
        """Return a directory on the device of `destination`, so that a rename into `destination` is atomic."""
        for directory in (self.private, destination):
            directory.mkdir(parents=True, exist_ok=True)
        is_same_device = self.private.stat().st_dev == destination.stat().st_dev
        directory = (self.private if is_same_device else destination / ".puna") / purpose
        directory.mkdir(parents=True, exist_ok=True)
        return directory
