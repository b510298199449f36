"""Export and import of one model as a tar archive in the OCI image layout. Both stream, so they work on pipes.

Entry names are never used as paths: each entry must have exactly the name that the manifest specifies next.
"""

import hashlib
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

import msgspec
from msgspec import Struct

from puna.errors import ModelFileError, RequestError
from puna.formats.file_type import wrong_file_type_error
from puna.protocol import Progress
from puna.store.manifest import MAX_MANIFEST_BYTES, Layer, compute_digest, decode_json, parse_manifest
from puna.store.names import ModelName
from puna.store.store import Store, StoredModel, build_layer_error, read_model
from puna.store.writer import (
    COPY_CHUNK_BYTES,
    ProgressCallback,
    ignore_progress,
    open_store_writer,
    read_file_chunks,
    require_disk_space,
)

MAX_INDEX_BYTES = 64 << 10

_BLOCK_SIZE = tarfile.BLOCKSIZE
_END_MARKER = bytes(2 * _BLOCK_SIZE)
_LAYOUT_FILE = "oci-layout"
_INDEX_FILE = "index.json"
_NAME_ANNOTATION = "org.opencontainers.image.ref.name"
_NAME_DIGEST_ANNOTATION = "puna.name.digest"  # no other digest covers the name


class _IndexEntry(Layer, frozen=True):
    annotations: dict[str, str] = {}  # noqa: RUF012


class _Index(Struct, rename="camel"):
    schema_version: int
    manifests: tuple[_IndexEntry]


def export_model(
    store: Store, model: StoredModel, output: BinaryIO, report: ProgressCallback = ignore_progress
) -> None:
    """Write `model` to `output`, verifying each blob. A corrupt blob raises, and leaves an unimportable archive."""
    files = [(layer, store.get_blob_path(model, layer)) for layer in model.manifest.blobs]
    for child, child_data in store.read_children(model):
        if child_data not in (None, model.data):
            report(Progress(f"warning: the archive omits the {child.runner} variant of {model.name}"))
    annotations = {
        _NAME_ANNOTATION: model.name.full_name,
        _NAME_DIGEST_ANNOTATION: compute_digest(model.name.full_name.encode()),
    }
    entry = _IndexEntry(model.manifest.media_type, compute_digest(model.data), len(model.data), annotations=annotations)
    for name, data in (
        (_LAYOUT_FILE, b'{"imageLayoutVersion":"1.0.0"}'),
        (_INDEX_FILE, msgspec.json.encode(_Index(2, (entry,)))),
        (_get_blob_entry_name(entry), model.data),
    ):
        output.write(_build_tar_header(name, len(data)) + data + bytes(-len(data) % _BLOCK_SIZE))
    total_bytes = sum(layer.size for layer, _ in files)
    completed_bytes = 0
    for layer, path in files:
        output.write(_build_tar_header(_get_blob_entry_name(layer), layer.size))
        hasher = hashlib.sha256()
        for chunk in read_file_chunks(path):
            hasher.update(chunk)
            output.write(chunk)
            completed_bytes += len(chunk)
            report(Progress(f"exporting {model.name}", total=total_bytes, completed=completed_bytes))
        if f"sha256:{hasher.hexdigest()}" != layer.digest:
            raise build_layer_error(model, layer, "is corrupt")
        output.write(bytes(-layer.size % _BLOCK_SIZE))
    output.write(_END_MARKER)
    output.flush()


def import_model(
    store: Store,
    source: BinaryIO,
    origin: str,
    name: ModelName | None = None,
    report: ProgressCallback = ignore_progress,
) -> StoredModel:
    """Atomically store the model in the archive `source`. An existing model is replaced only if `name` is given."""
    archive = _ArchiveReader(source, origin)
    archive.read_small_entry(_LAYOUT_FILE, MAX_INDEX_BYTES)
    index_data = archive.read_small_entry(_INDEX_FILE, MAX_INDEX_BYTES)
    (entry,) = decode_json(index_data, _Index, f"{origin}: {_INDEX_FILE}").manifests
    data = archive.read_small_entry(_get_blob_entry_name(entry), MAX_MANIFEST_BYTES)
    if compute_digest(data) != entry.digest:
        raise archive.build_corruption_error("its manifest does not match its digest")
    layers = parse_manifest(data, origin).blobs
    list_data = None
    if name is None:
        name = _read_name(archive, entry)
        list_data = _require_no_replacement(store, name, data, origin)
    total_bytes = sum(layer.size for layer in layers)
    completed_bytes = 0

    def report_chunks(chunks: Iterator[bytes]) -> Iterator[bytes]:
        nonlocal completed_bytes
        for chunk in chunks:
            completed_bytes += len(chunk)
            report(Progress(f"importing {name}", total=total_bytes, completed=completed_bytes))
            yield chunk

    with open_store_writer(store, report) as writer:
        valid_digests = {layer.digest for layer in layers if writer.has_valid_blob(layer.digest)}
        required_bytes = sum(layer.size for layer in layers if layer.digest not in valid_digests)
        require_disk_space(store.layout.blobs, required_bytes, origin)
        for layer in layers:
            size = archive.read_entry_header(_get_blob_entry_name(layer))
            if size != layer.size:
                raise archive.build_corruption_error(f"its {layer.label} layer has {size} bytes, expected {layer.size}")
            chunks = report_chunks(archive.read_chunks(layer.size))
            if layer.digest in valid_digests:
                hasher = hashlib.sha256()
                for chunk in chunks:
                    hasher.update(chunk)
                if f"sha256:{hasher.hexdigest()}" != layer.digest:
                    raise archive.build_digest_error(layer)
                continue
            try:
                writer.add_chunks(chunks, layer.digest)
            except RequestError as error:
                raise archive.build_digest_error(layer) from error
        if archive.read_exactly(len(_END_MARKER)) != _END_MARKER:
            raise archive.build_corruption_error("it has data after the last blob of its manifest")
        return writer.commit_manifest(name, data, list_data)


def _read_name(archive: _ArchiveReader, entry: _IndexEntry) -> ModelName:
    text = entry.annotations.get(_NAME_ANNOTATION, "")
    name = ModelName.match(text)
    if name is None or entry.annotations.get(_NAME_DIGEST_ANNOTATION) != compute_digest(text.encode()):
        raise ModelFileError(
            f"{archive.origin}: the model name {text[:200]!r} is corrupt or invalid. "
            "Specify a name with `puna import FILE NAME`."
        )
    return name


def _require_no_replacement(store: Store, name: ModelName, manifest: bytes, origin: str) -> bytes | None:
    """Raise unless `name` is unused or already refers to `manifest`. Return the manifest list to keep, if any."""
    location = store.locate_entry(name)
    if location is None or location.name != name:
        return None
    with suppress(ModelFileError):  # an unreadable manifest may be a model in a newer format
        model = read_model(location.layout, location.path)
        if model.data == manifest:
            return model.list_data if location.layout is store.layout else None
    raise RequestError(
        f"{origin}: another model is already stored as {name}. Import this one under a new name with "
        f"`puna import FILE NAME`, or replace the other with `puna import FILE {name}`."
    )


def _get_blob_entry_name(layer: Layer) -> str:
    return f"blobs/{layer.digest.replace(':', '/')}"


def _build_tar_header(name: str, size: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = size
    return info.tobuf(tarfile.GNU_FORMAT)  # the GNU header is one block even for a size over 8 GiB


class _ArchiveReader:
    """Reads only regular file entries. `tarfile` would also follow links and read unbounded extended headers."""

    def __init__(self, source: BinaryIO, origin: str) -> None:
        self._source = source
        self.origin = origin

    def read_entry_header(self, name: str) -> int:
        """Read the header of the next entry, which must be the file `name`, and return its size."""
        block = self._read(_BLOCK_SIZE) if name == _LAYOUT_FILE else self.read_exactly(_BLOCK_SIZE)
        try:
            info = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
        except tarfile.HeaderError:
            if name == _LAYOUT_FILE and not block.startswith(f"{_LAYOUT_FILE}\0".encode()):
                raise wrong_file_type_error(self.origin, block, "an archive from `puna export`") from None
            raise self.build_corruption_error(f"the header of {name} is missing or unreadable") from None
        if info.name != name or info.type != tarfile.REGTYPE or info.size < 0:
            raise ModelFileError(
                f"{self.origin}: this is not an archive as `puna export` writes it: expected the regular file {name}, "
                f"found the entry {info.name!r}. Export the model again."
            )
        return info.size

    def read_small_entry(self, name: str, max_bytes: int) -> bytes:
        size = self.read_entry_header(name)
        if size > max_bytes:
            raise self.build_corruption_error(f"{name} has {size:,} bytes, and the limit is {max_bytes:,}")
        return b"".join(self.read_chunks(size))

    def read_chunks(self, size: int) -> Iterator[bytes]:
        for start in range(0, size, COPY_CHUNK_BYTES):
            yield self.read_exactly(min(COPY_CHUNK_BYTES, size - start))
        self.read_exactly(-size % _BLOCK_SIZE)

    def read_exactly(self, size: int) -> bytes:
        data = self._read(size)
        if len(data) < size:
            raise ModelFileError(f"{self.origin}: the archive is incomplete. Copy or export it again.")
        return data

    def build_digest_error(self, layer: Layer) -> ModelFileError:
        return self.build_corruption_error(f"its {layer.label} layer does not match its digest, {layer.digest}")

    def build_corruption_error(self, cause: str) -> ModelFileError:
        return ModelFileError(f"{self.origin}: the archive is corrupt: {cause}. Copy or export it again.")

    def _read(self, size: int) -> bytes:
        try:
            return self._source.read(size)
        except OSError as error:
            raise ModelFileError(f"{self.origin}: cannot read it: {error.strerror}. Check its disk.") from error
