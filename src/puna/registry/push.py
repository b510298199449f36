"""Pushes a stored model to an OCI registry, with resumable chunked blob uploads."""

import hashlib
import re
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlencode

from puna.errors import ModelFileError, RegistryError
from puna.protocol import Progress
from puna.registry import http
from puna.registry.download import RateLimiter
from puna.registry.http import Response, TransientError
from puna.registry.oci import OciRepository
from puna.store import Layer, ModelName, ProgressCallback, Store, StoredModel
from puna.store.layout import translate_disk_errors
from puna.store.manifest_list import MANIFEST_LIST_TYPE, list_child_blobs
from puna.store.store import build_layer_error, compute_file_digest

# The part sizes that Ollama's client uses.
MIN_PART_BYTES = 100_000_000
MAX_PART_BYTES = 1_000_000_000
COMMIT_TIMEOUT_SECONDS = 600.0  # a registry may hash the whole blob before it responds
_PROGRESS_INTERVAL_SECONDS = 0.05
_UPLOAD_LOCATION_HEADERS = ("Docker-Upload-Location", "Location")
_OCTET_STREAM_HEADERS = {"Content-Type": "application/octet-stream"}


class _BlobRejectedError(RegistryError):
    """The registry rejected a completely uploaded blob."""


def push_to_repository(
    repository: OciRepository, store: Store, model: StoredModel, report: ProgressCallback, limit_rate: int | None
) -> None:
    layers, media_type, data = _select_upload(store, model)
    files = [(layer, store.get_blob_path(model, layer)) for layer in layers]
    rate_limiter = RateLimiter(limit_rate)
    for layer, path in files:
        try:
            _BlobUpload(repository, layer, path, report, rate_limiter).run()
        except _BlobRejectedError as error:
            if compute_file_digest(path) != layer.digest:
                raise build_layer_error(model, layer, "is corrupt") from error
            raise
    report(Progress("pushing manifest"))
    headers = {"Content-Type": media_type}
    http.call_with_retries(
        lambda: _require_success(repository, repository.request("PUT", repository.manifest_url, headers, data))
    )
    report(Progress("success"))


def _select_upload(store: Store, model: StoredModel) -> tuple[list[Layer], str, bytes]:
    """Return the blobs to push, and the media type and bytes of the manifest.

    A list with one child is pushed as that child, which any registry and any version of Ollama accepts.
    """
    children = store.read_children(model)
    if model.list_data is None or len(children) == 1:
        return model.manifest.blobs, model.manifest.media_type, model.data
    layers: dict[str, Layer] = {}
    for child, data in children:
        if data is None:
            raise ModelFileError(
                f"{model.name}: its {child.runner} variant is not in the store, so a push would remove it from the "
                "tag. Use `puna cp` to name a copy that has only the local variants, and push that."
            )
        layers |= {layer.digest: layer for layer in list_child_blobs(child, data, str(model.name))}
    return list(layers.values()), MANIFEST_LIST_TYPE, model.list_data


def _require_success(repository: OciRepository, response: Response, *allowed_statuses: int) -> Response:
    if response.status // 100 != 2 and response.status not in allowed_statuses:
        raise repository.build_status_error(response)
    response.close()
    return response


class _BlobUpload:
    def __init__(
        self, repository: OciRepository, layer: Layer, path: Path, report: ProgressCallback, rate_limiter: RateLimiter
    ) -> None:
        self._repository = repository
        self._layer = layer
        self._path = path
        self._report = report
        self._rate_limiter = rate_limiter
        self._url: str | None = None  # of the upload in progress
        self._offset = 0
        self._restart_count = 0
        self._part_md5s: list[bytes] = []
        self._is_interrupted = False
        self._last_report_time = 0.0

    def run(self) -> None:
        self._report_progress(0)
        while not http.call_with_retries(self._run_step):
            pass
        self._report_progress(self._layer.size)

    def _run_step(self) -> bool:
        """Start the upload, send one part, or finish the upload. Return True once the registry has the blob."""
        if self._url is None:
            return self._start_upload()
        if self._is_interrupted:
            self._url = self._sync_offset(self._url)
        self._is_interrupted = True
        if self._offset < self._layer.size:
            self._send_part(self._url)
            self._is_interrupted = False
            return False
        return self._finish_upload(self._url)

    def _start_upload(self) -> bool:
        repository = self._repository
        layer = self._layer
        response = repository.request("HEAD", repository.get_blob_url(layer.digest))
        if _require_success(repository, response, 404).status != 404:
            return True
        source = ModelName.match(layer.source)
        mount = f"?{urlencode({'mount': layer.digest, 'from': source.repository})}" if source else ""
        url = f"{repository.url}/blobs/uploads/"
        response = repository.request("POST", url + mount, body=b"")
        if mount and response.status // 100 == 4:
            response.close()
            response = repository.request("POST", url, body=b"")
        if _require_success(repository, response).status == 201:
            return True
        self._url = http.resolve_location(response, *_UPLOAD_LOCATION_HEADERS)
        self._offset = 0
        self._part_md5s = []
        self._is_interrupted = False
        return False

    def _sync_offset(self, url: str) -> str:
        """Query the upload's offset after a failure. Ollama's registry reports none, and accepts the part again."""
        with self._repository.request("GET", url) as response:
            received_range = re.fullmatch(r"(?:bytes=)?0-(\d{1,18})", response.getheader("Range", ""))
            if response.status == 204 and received_range:
                last_byte = int(received_range[1])
                self._offset = last_byte + 1 if last_byte else 0  # an empty upload also reports 0-0
                if any(map(response.getheader, _UPLOAD_LOCATION_HEADERS)):
                    return http.resolve_location(response, *_UPLOAD_LOCATION_HEADERS)
        return url

    def _send_part(self, url: str) -> None:
        start = self._offset
        part_size = min(max(self._layer.size // 16, MIN_PART_BYTES), MAX_PART_BYTES)
        stop = min(start + part_size, self._layer.size)
        part_md5 = b""

        def generate_body() -> Iterator[bytes]:
            nonlocal part_md5
            hasher = hashlib.md5(usedforsecurity=False)
            for chunk in self._read_range(start, stop):
                hasher.update(chunk)
                yield chunk
            part_md5 = hasher.digest()

        headers = _OCTET_STREAM_HEADERS | {"Content-Length": str(stop - start)}
        patch_headers = headers | {"Content-Range": f"{start}-{stop - 1}", "X-Redirect-Uploads": "1"}
        response = self._repository.request("PATCH", url, patch_headers, generate_body, follow_redirects=False)
        self._require_accepted(response, 307)
        if response.status == 307:
            storage_url = http.resolve_location(response, "Location")
            storage_response = http.send_request("PUT", storage_url, headers, generate_body)
            if storage_response.status // 100 != 2:
                raise TransientError(f"{http.describe_response(storage_response)} Try again.")
            storage_response.close()
        location_headers = _UPLOAD_LOCATION_HEADERS[:1] if response.status == 307 else _UPLOAD_LOCATION_HEADERS
        has_location = any(map(response.getheader, location_headers))
        self._url = http.resolve_location(response, *location_headers) if has_location else url
        self._offset = stop
        self._part_md5s.append(part_md5)

    def _finish_upload(self, url: str) -> bool:
        combined_md5 = hashlib.md5(b"".join(self._part_md5s), usedforsecurity=False)
        etag = f"{combined_md5.hexdigest()}-{len(self._part_md5s)}"  # the format of an S3 multipart upload
        url += ("&" if "?" in url else "?") + urlencode({"digest": self._layer.digest, "etag": etag})
        response = self._repository.request("PUT", url, _OCTET_STREAM_HEADERS, b"", timeout=COMMIT_TIMEOUT_SECONDS)
        if response.status == 400:
            raise _BlobRejectedError(
                f"{self._layer.digest} was not accepted: {http.describe_response(response)} Try again."
            )
        self._require_accepted(response)
        return True

    def _require_accepted(self, response: Response, *allowed_statuses: int) -> Response:
        if response.status in (404, 416):
            self._url = None
            self._restart_count += 1
            if self._restart_count < http.MAX_ATTEMPTS:
                raise TransientError(f"{http.describe_response(response)} The upload session was lost; try again.")
        return _require_success(self._repository, response, *allowed_statuses)

    def _read_range(self, start: int, stop: int) -> Iterator[bytes]:
        with translate_disk_errors(self._path), self._path.open("rb") as file:
            file.seek(start)
            while start < stop:
                chunk = file.read(min(self._rate_limiter.read_bytes, stop - start))
                if not chunk:
                    raise ModelFileError(f"{self._path} was truncated during the push. Run `puna check`.")
                start += len(chunk)
                self._rate_limiter.throttle(len(chunk))
                if time.monotonic() - self._last_report_time > _PROGRESS_INTERVAL_SECONDS:
                    self._report_progress(min(start, self._layer.size - 1))
                yield chunk

    def _report_progress(self, completed: int) -> None:
        self._last_report_time = time.monotonic()
        layer = self._layer
        self._report(Progress(f"pushing {layer.digest[7:19]}", layer.digest, layer.size, completed))
