"""Fetches a model's blobs into the store: verifies the stored ones, and downloads each missing one once."""

import errno
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from puna.errors import ModelFileError, RegistryError
from puna.protocol import Progress
from puna.registry.download import BlobDownload, RateLimiter, RemoteBlob
from puna.registry.partial_blob import PartialBlob, delete_partial_blob, read_part_progress
from puna.store import Layer, StoreWriter
from puna.store.layout import get_blob_name, translate_disk_errors
from puna.store.locks import create_file_lock, try_acquire_lock
from puna.store.writer import build_disk_space_error, require_disk_space

MAX_DOWNLOAD_ATTEMPTS = 3  # per blob, after a digest mismatch
_POLL_SECONDS = 0.1


class BlobRequest(NamedTuple):
    layer: Layer
    remote: RemoteBlob
    local_path: Path | None = None  # a local file that may have the same contents
    preload: Callable[[], bytes] | None = None  # fetches a small blob before all others; it may raise to stop the pull


def fetch_blobs(writer: StoreWriter, blobs: Sequence[BlobRequest], description: str, rate_limiter: RateLimiter) -> None:
    layout = writer.store.layout
    with translate_disk_errors(layout.root):
        directory = layout.create_staging_directory(layout.blobs, "downloads")
        missing = [blob for blob in blobs if not _is_stored_and_valid(writer, blob.layer)]

        def count_required_bytes() -> int:
            layers = {blob.layer.digest: blob.layer for blob in missing}.values()
            return sum(
                layer.size - sum(read_part_progress(directory / get_blob_name(layer.digest), layer.size))
                for layer in layers
            )

        require_disk_space(directory, count_required_bytes(), description)
        preloaded = {blob.layer.digest: blob.preload() for blob in missing if blob.preload}
        while missing:
            layer = missing[0].layer
            try:
                if layer.digest in preloaded:
                    writer.add_chunks([preloaded[layer.digest]], layer.digest)
                    _report_progress(writer, layer, layer.size)
                else:
                    _fetch_blob(writer, missing[0], directory / get_blob_name(layer.digest), rate_limiter)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise build_disk_space_error(
                        directory, count_required_bytes(), f"the rest of {description} ({error.strerror})"
                    ) from error
                raise
            missing.pop(0)


def _report_progress(writer: StoreWriter, layer: Layer, completed: int) -> None:
    writer.report(Progress(f"pulling {layer.digest[7:19]}", layer.digest, layer.size, completed))


def _report_unverified_progress(writer: StoreWriter, layer: Layer, completed: int) -> None:
    """Report at most `layer.size - 1` bytes. A layer is reported as complete only after its digest is verified."""
    _report_progress(writer, layer, min(completed, layer.size - 1))


def _is_stored_and_valid(writer: StoreWriter, layer: Layer) -> bool:
    if not writer.pin_blob(layer.digest):
        return False
    if not writer.has_valid_blob(layer.digest, partial(_report_unverified_progress, writer, layer)):
        writer.report(Progress(f"the {layer.label} layer, {layer.digest[7:19]}, is corrupt; downloading it again"))
        return False
    _report_progress(writer, layer, layer.size)
    return True


def _fetch_blob(writer: StoreWriter, blob: BlobRequest, path: Path, rate_limiter: RateLimiter) -> None:
    layer = blob.layer
    lock = create_file_lock(path.with_suffix(".lock"))
    while not try_acquire_lock(lock):
        # Another pull is downloading this blob. If that process dies, this one resumes its download.
        _report_unverified_progress(writer, layer, sum(read_part_progress(path, layer.size)))
        time.sleep(_POLL_SECONDS)
    try:
        if not writer.has_valid_blob(layer.digest) and not _try_copy_local_blob(writer, blob):
            _download_blob(writer, blob, path, rate_limiter)
            writer.install_blob(path, layer.digest)
        delete_partial_blob(path)
    finally:
        lock.release()
    _report_progress(writer, layer, layer.size)


def _try_copy_local_blob(writer: StoreWriter, blob: BlobRequest) -> bool:
    source = blob.local_path or writer.store.find_blob(blob.layer.digest)
    if source is None or not source.is_file() or source.parent == writer.store.layout.blobs:
        return False
    try:
        writer.copy_file(source, blob.layer.digest)
    except ModelFileError:
        return False
    return True


def _download_blob(writer: StoreWriter, blob: BlobRequest, path: Path, rate_limiter: RateLimiter) -> None:
    layer = blob.layer
    for attempt in range(MAX_DOWNLOAD_ATTEMPTS):
        if attempt:
            writer.report(Progress(f"{layer.digest[7:19]} failed digest verification; downloading it again"))
        with closing(PartialBlob(path, layer.size)) as partial_blob:
            download = BlobDownload(blob.remote, partial_blob, rate_limiter)
            digest = download.run(partial(_report_unverified_progress, writer, layer))
        if digest == layer.digest:
            return
        delete_partial_blob(path)
    raise RegistryError(
        f"digest mismatch: the {layer.label} layer from {blob.remote.session.host} did not match {layer.digest} in "
        f"{MAX_DOWNLOAD_ATTEMPTS} attempts. The registry's copy may be corrupt, or a proxy alters it. "
        "The model was not stored."
    )
