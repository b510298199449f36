"""HTTP requests to Ollama's native API: JSON, NDJSON streams and blob uploads.

It uses urllib, as the registry does. Importing httpx2 would add over 0.1 s to every command that calls a server.
"""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import msgspec

from puna import settings
from puna.errors import ModelNotFoundError, PunaError
from puna.protocol import Json, Progress
from puna.server.address import Address

if TYPE_CHECKING:
    from puna.store import ProgressCallback


class Transport:
    """Every failure raises a PunaError. Status 404 raises ModelNotFoundError."""

    def __init__(self, address: Address) -> None:
        self.address = address

    def request_json(self, method: str, path: str, body: Json | None = None, *, timeout: float | None = None) -> Json:
        content = None if body is None else msgspec.json.encode(body)
        with self.send_request(method, path, content, timeout) as response:
            return self._decode_json(response.read() or b"{}")

    def stream_json(self, path: str, body: Json) -> Generator[Json]:
        """POST `body`, and yield each line of the NDJSON response. Closing the generator closes the connection."""
        with self.send_request("POST", path, msgspec.json.encode(body)) as response:
            for line in response:
                yield self._decode_json(line)

    def stream_progress(self, path: str, body: Json, report: ProgressCallback) -> None:
        """Run a pull, push or create, and pass each status line to `report`. The last must be `success`."""
        progress = Progress("")
        for line in self.stream_json(path, body):
            progress = msgspec.convert({"status": ""} | line, Progress)
            report(progress)
        if progress.status != "success":
            raise self.build_truncation_error()

    def upload_blob(self, file: Path, digest: str) -> None:
        """Send `file`, whose digest is `sha256:HEX`, unless the server already has it."""
        try:
            self.request_json("HEAD", f"/api/blobs/{digest}")
        except ModelNotFoundError:
            with file.open("rb") as content, self.send_request("POST", f"/api/blobs/{digest}", content):
                pass

    def build_truncation_error(self) -> PunaError:
        return PunaError(f"{self.address}: the response ended early. See the server's log, and try again.")

    @contextmanager
    def send_request(
        self, method: str, path: str, content: bytes | BinaryIO | None = None, timeout: float | None = None
    ) -> Iterator[HTTPResponse]:
        """Yield a successful response whose body is unread. A `timeout` of None waits indefinitely."""
        request = Request(f"{self.address}{path}", content, {"Content-Type": "application/json"}, method=method)
        if api_key := settings.get_client_api_key():
            request.add_unredirected_header("Authorization", f"Bearer {api_key}")
        opener = build_opener(ProxyHandler({} if self.address.is_loopback else None))
        try:
            with opener.open(request, timeout=timeout) as response:
                yield response
        except HTTPError as error:
            with error:
                raise self._build_status_error(error.code, error.read()) from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise PunaError(
                f"{self.address}: the connection failed: {cause}. Check that the server is running, "
                "or unset PUNA_HOST and OLLAMA_HOST to work on this machine."
            ) from error

    def _build_status_error(self, status: int, body: bytes) -> PunaError:
        try:
            message = str(msgspec.json.decode(body, type=Json)["error"])
        except msgspec.DecodeError, KeyError:
            message = f"{self.address} responded with status {status}."
        return ModelNotFoundError(message) if status == 404 else PunaError(message)

    def _decode_json(self, data: bytes) -> Json:
        try:
            body = msgspec.json.decode(data, type=Json)
        except msgspec.DecodeError:
            raise PunaError(f"{self.address} does not respond like puna or Ollama. Check PUNA_HOST.") from None
        if "error" in body:
            raise PunaError(str(body["error"]))
        return body
