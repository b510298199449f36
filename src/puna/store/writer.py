"""Atomic store writes: a kill, a full disk or a concurrent writer never corrupts a stored model.

Each blob is written under `puna/`, synced, and renamed into `blobs/`. The manifest is committed last.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec import structs

from puna.errors import DiskError, ModelFileError, RequestError
from puna.files import atomic_write
from puna.message_parts import serialize_message
from puna.protocol import Options, Progress
from puna.store.blob_links import get_relative_link_target
from puna.store.garbage_collection import delete_unreferenced_blobs, remove_entries
from puna.store.layout import get_blob_name, parse_blob_digest, translate_disk_errors
from puna.store.locks import acquire_writer_directory, create_store_lock
from puna.store.manifest import (
    Layer,
    Manifest,
    MediaType,
    ModelConfig,
    compute_digest,
    is_safe_file_name,
    parse_manifest,
)
from puna.store.manifest_list import build_anchor, encode_manifest_list, list_child_blobs
from puna.store.names import ModelName
from puna.store.resolved_model import ResolvedModel
from puna.store.store import PROGRESS_INTERVAL_BYTES, Store, StoredModel, compute_file_digest, read_model
from puna.system.file_io import open_shared, sync_path
from puna.system.paths import create_symlink, replace_file
from puna.units import format_size

ProgressCallback = Callable[[Progress], None]
COPY_CHUNK_BYTES = 1 << 20
REPLACED_PREFIX = "replaced model "  # starts the status line that reports a replacement
_DEFAULT_SPACE_REMEDY = "set PUNA_MODELS to a larger disk"


def ignore_progress(progress: Progress) -> None:
    """The default ProgressCallback, which discards `progress`."""


def read_file_chunks(path: Path) -> Iterator[bytes]:
    with translate_disk_errors(path), open_shared(path) as file:
        yield from iter(partial(file.read, COPY_CHUNK_BYTES), b"")


def require_disk_space(
    directory: Path, required_bytes: int, description: str, remedy: str = _DEFAULT_SPACE_REMEDY
) -> None:
    if required_bytes > shutil.disk_usage(directory).free:
        raise build_disk_space_error(directory, required_bytes, description, remedy)


def build_disk_space_error(
    directory: Path, required_bytes: int, description: str, remedy: str = _DEFAULT_SPACE_REMEDY
) -> DiskError:
    free_bytes = shutil.disk_usage(directory).free
    return DiskError(
        f"not enough disk space for {description}: it needs {format_size(required_bytes)} more "
        f"({required_bytes} bytes), and {directory} has {format_size(free_bytes)} free ({free_bytes} bytes). "
        f"Free some space, or {remedy}."
    )


@contextmanager
def open_store_writer(
    store: Store, report: ProgressCallback = ignore_progress, *, keep_blobs: bool = False
) -> Iterator[StoreWriter]:
    """Yield a writer for one transaction. On exit, unreferenced new blobs are deleted unless `keep_blobs`."""
    with ExitStack() as stack:
        with translate_disk_errors(store.root):
            writer = StoreWriter(store, stack.enter_context(acquire_writer_directory(store.layout)), report)
        try:
            yield writer
        finally:
            stack.close()
            if not keep_blobs and writer.added_digests:
                with translate_disk_errors(store.root), create_store_lock(store.layout):
                    delete_unreferenced_blobs(store, writer.added_digests)


class StoreWriter:
    def __init__(self, store: Store, directory: Path, report: ProgressCallback) -> None:
        self.store = store
        self.report = report
        self.added_digests: set[str] = set()
        self._directory = directory

    def create_temp_directory(self) -> Path:
        """Return an empty directory on the store's device, which is deleted when the transaction ends."""
        with translate_disk_errors(self.store.root):
            return Path(tempfile.mkdtemp(dir=self._directory))

    def pin_blob(self, digest: str) -> Path | None:
        """Protect blob `digest` from deletion until the transaction ends. Return its path, or None if it is absent."""
        with translate_disk_errors(self.store.root), create_store_lock(self.store.layout):
            (self._directory / get_blob_name(digest)).touch()
            return self.store.layout.find_blob(digest)

    def has_valid_blob(self, digest: str, on_progress: Callable[[int], None] | None = None) -> bool:
        """Pin blob `digest`, and return whether it exists and its contents match `digest`."""
        blob = self.pin_blob(digest)
        return blob is not None and compute_file_digest(blob, on_progress) == digest

    def install_blob(self, source: Path, digest: str) -> Path:
        """Rename `source`, whose digest is `digest`, into `blobs/`. An existing valid blob is kept instead."""
        layout = self.store.layout
        existing_blob = self.pin_blob(digest)
        with translate_disk_errors(layout.root):
            if existing_blob and compute_file_digest(existing_blob) == digest:
                source.unlink()
                return existing_blob
            sync_path(source)
            source.chmod(0o644)
            os.utime(source)  # Ollama keeps an unreferenced blob only while its mtime is recent
            self.store.get_checksum_path(digest).unlink(missing_ok=True)
            if not existing_blob:
                self.added_digests.add(digest)
            blob = existing_blob or layout.blobs / get_blob_name(digest)
            replace_file(source, blob)
            return blob

    def add_chunks(self, chunks: Iterable[bytes], expected_digest: str | None = None) -> Path:
        """Store `chunks` as a blob. If its digest differs from `expected_digest`, raise and store nothing."""
        path = self.create_temp_directory() / "blob"
        hasher = hashlib.sha256()
        with atomic_write(path) as file:
            for chunk in chunks:
                hasher.update(chunk)
                file.write(chunk)
        digest = f"sha256:{hasher.hexdigest()}"
        if expected_digest and get_blob_name(expected_digest) != get_blob_name(digest):
            path.unlink()
            raise RequestError(f'digest mismatch, expected "{expected_digest}", got "{digest}"')
        return self.install_blob(path, digest)

    def add_bytes(self, media_type: str, data: bytes, name: str = "") -> Layer:
        self.add_chunks([data])
        return Layer(media_type, compute_digest(data), len(data), name=name)

    def add_file(self, media_type: str, path: Path, name: str = "") -> Layer:
        """Add `path` as a layer: reuse a stored blob, move a file from `create_temp_directory`, or copy any other."""
        with translate_disk_errors(path):
            size = path.stat().st_size
            digest = parse_blob_digest(path)
            blob = self.pin_blob(digest) if digest else None
            if blob is None or not blob.samefile(path):
                if path.is_relative_to(self._directory) and not path.is_symlink():
                    blob = self.install_blob(path, self._hash_file(path, size))
                else:
                    require_disk_space(self.store.root, size, str(path))
                    blob = self.copy_file(path, digest)
        return Layer(media_type, blob.name, size, name=name)

    def _hash_file(self, path: Path, size: int) -> str:
        def report_progress(completed_bytes: int) -> None:
            if size > PROGRESS_INTERVAL_BYTES:
                self.report(Progress(f"hashing {path.name[:40]}", total=size, completed=completed_bytes))

        digest = compute_file_digest(path, report_progress)
        report_progress(size)
        return digest

    def copy_file(self, path: Path, digest: str | None = None) -> Path:
        """Copy `path` into the store. Raise ModelFileError if `digest` is given and the contents do not match it."""
        size = path.stat().st_size

        def read_chunks() -> Iterator[bytes]:
            completed_bytes = 0
            for chunk in read_file_chunks(path):
                completed_bytes += len(chunk)
                self.report(Progress(f"copying {path.name[:40]}", total=size, completed=completed_bytes))
                yield chunk

        try:
            return self.add_chunks(read_chunks(), digest)
        except RequestError as error:
            raise ModelFileError(
                f"{path} is corrupt: its contents do not match the digest {digest}. Download it again."
            ) from error

    def save_model(self, name: ModelName, resolved_model: ResolvedModel, config: ModelConfig) -> StoredModel:
        """Store the files (see `add_file`) and the settings of `resolved_model` as the model `name`."""
        weights = Path(resolved_model.weights)
        if weights.is_dir():
            files = {file.relative_to(weights).as_posix(): file for file in weights.rglob("*") if file.is_file()}
            layers = [
                self.add_file(MediaType.FILE, files[file], file) for file in sorted(filter(is_safe_file_name, files))
            ]
        else:
            layers = [self.add_file(MediaType.MODEL, weights)]
        paths = {
            MediaType.PROJECTOR: resolved_model.projectors,
            MediaType.ADAPTER: resolved_model.adapters,
            MediaType.DRAFT: (resolved_model.draft,),
        }
        layers += [self.add_file(media_type, Path(path)) for media_type in paths for path in paths[media_type] if path]
        return self.save_layers(name, layers, resolved_model, config)

    def save_layers(
        self, name: ModelName, layers: list[Layer], resolved_model: ResolvedModel, config: ModelConfig
    ) -> StoredModel:
        """Store the weight `layers` and the settings of `resolved_model` as the model `name`."""
        messages = list(map(serialize_message, resolved_model.messages))
        text_layers = [
            (MediaType.TEMPLATE, resolved_model.template.encode()),
            (MediaType.SYSTEM, resolved_model.system.encode()),
            *((MediaType.LICENSE, text.encode()) for text in resolved_model.licenses),
            (
                MediaType.PARAMETERS,
                b"" if resolved_model.parameters == Options() else msgspec.json.encode(resolved_model.parameters),
            ),
            (MediaType.MESSAGES, msgspec.json.encode(messages) if messages else b""),
        ]
        layers = [*layers, *(self.add_bytes(media_type, data) for media_type, data in text_layers if data)]
        # Registries require a platform. Ollama writes linux/amd64 on every machine.
        config = structs.replace(
            config,
            renderer=resolved_model.renderer,
            parser=resolved_model.parser,
            requires=resolved_model.requires,
            generation_defaults=msgspec.to_builtins(resolved_model.generation_defaults) or None,
            architecture="amd64",
            os="linux",
        )
        root_fs = {"rootfs": {"type": "layers", "diff_ids": [layer.digest for layer in layers]}}
        config_layer = self.add_bytes(MediaType.CONFIG, msgspec.json.encode(msgspec.to_builtins(config) | root_fs))
        return self.commit_manifest(name, msgspec.json.encode(Manifest(config=config_layer, layers=tuple(layers))))

    def commit_manifest(self, name: ModelName, manifest: bytes, list_data: bytes | None = None) -> StoredModel:
        """Point `name` at `manifest`, or at `list_data`, a manifest list that has it as a stored child.

        A replaced model is reported, and its blobs stay until `prune`. A plain manifest goes to `manifests/` alone,
        which every version of Ollama reads. A list goes to `manifests-v2/`, with an anchor in `manifests/`.
        """
        layout = self.store.layout
        list_blob = self.add_chunks([list_data]) if list_data else None
        self.report(Progress("writing manifest"))
        with translate_disk_errors(layout.root), create_store_lock(layout):
            for layer in parse_manifest(manifest, str(name)).blobs:
                blob = layout.find_blob(layer.digest)
                if blob is None or blob.stat().st_size != layer.size:
                    raise ModelFileError(
                        f"{name} was not stored: its {layer.label} layer, {layer.digest}, is missing or does not have "
                        f"the manifest's size of {layer.size} bytes. If another program removed it, try again."
                    )
            sync_path(layout.blobs)
            old_paths = layout.find_entries(name)
            old_model = None
            with suppress(ModelFileError):
                old_model = read_model(layout, old_paths[0]) if old_paths else None
            v2_path, legacy_path = layout.choose_entry_paths(name)
            self._write_entry(legacy_path, build_anchor(layout, list_data, str(name)) if list_data else manifest)
            if list_blob:
                self._link_entry(v2_path, list_blob)
            new_paths = [v2_path, legacy_path] if list_blob else [legacy_path]
            remove_entries([path for path in old_paths if not _is_any_entry(path, new_paths)])
            model = read_model(layout, new_paths[0])
            self.added_digests -= {layer.digest for layer in model.manifest.blobs}
            # The store may be read-only by the time that the model runs.
            self.store.create_link_directory(model.manifest)
        if old_paths and (old_model is None or (old_model.data, old_model.list_data) != (model.data, list_data)):
            old_version = f"ID {old_model.digest[:12]}" if old_model else "unreadable manifest"
            self.report(Progress(f"{REPLACED_PREFIX}'{model.name}' ({old_version}); its blobs stay until `puna prune`"))
        return model

    def _write_entry(self, path: Path, data: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        staging_directory = self.store.layout.create_staging_directory(path.parents[3], "manifests")
        with atomic_write(path, staging_directory=staging_directory, mode=0o644) as file:
            file.write(data)
        sync_path(path.parent)

    def _link_entry(self, path: Path, blob: Path) -> None:
        """Make `path` a relative symlink to `blob`, or a copy on a file system without symlinks."""
        path.parent.mkdir(parents=True, exist_ok=True)
        link = self.store.layout.create_staging_directory(path.parents[3], "manifests") / os.urandom(8).hex()
        try:
            create_symlink(link, get_relative_link_target(blob, path))
        except OSError:
            link.write_bytes(blob.read_bytes())
        replace_file(link, path)
        sync_path(path.parent)


def copy_model(store: Store, source: str, destination: str) -> list[str]:
    """Copy model `source` to the name `destination`, and return warnings. A list keeps only its local children."""
    name = ModelName.parse(destination)
    model = store.get_model(source)
    children = store.read_children(model)
    local_children = [(child, data) for child, data in children if data]
    layers = [layer for child, data in local_children for layer in list_child_blobs(child, data, str(model.name))]
    list_data = model.list_data
    if len(local_children) < len(children):
        list_data = encode_manifest_list([child for child, _ in local_children])
    events: list[Progress] = []
    with open_store_writer(store, events.append) as writer:
        for layer in layers or model.manifest.blobs:
            if not writer.pin_blob(layer.digest):
                writer.add_file(layer.media_type, store.get_blob_path(model, layer), layer.name)
        writer.commit_manifest(name, model.data, list_data)
    warnings = [
        f"the copy omits the {child.runner} variant, which was not pulled" for child, data in children if not data
    ]
    return warnings + [event.status for event in events if event.status.startswith(REPLACED_PREFIX)]


def _is_any_entry(path: Path, entry_paths: list[Path]) -> bool:
    """Whether `path` is one of `entry_paths`, possibly through a symlinked directory or in another letter case."""
    return any(os.path.samestat(path.lstat(), entry_path.lstat()) for entry_path in entry_paths)
