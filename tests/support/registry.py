"""A mock OCI registry and Hugging Face Hub on loopback, with fault injection."""

import base64
import hashlib
import json
import os
import re
import sys
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

LOGIN = "user:pass:word"
COMMIT = "c" * 40
_CHUNK_BYTES = 1 << 20
_BASIC_AUTHORIZATION = f"Basic {base64.b64encode(LOGIN.encode()).decode()}"


def compute_digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class RecordedRequest(NamedTuple):
    is_storage: bool  # whether the storage server received it
    method: str
    path: str
    headers: dict


class MockRegistry:
    """Two servers: the registry at 127.0.0.1, and the storage that it redirects to, under the name localhost.

    `faults` is a queue with one item for each next download of a large blob: `stall`, `hang`, `slow`, `drop`,
    `corrupt`, `ignore_range`, or an HTTP status. `upload_faults` does the same for parts of uploads.
    """

    def __init__(self, *, redirect=None, auth=None, tls=None):
        self.redirect = redirect  # the status with which blob downloads are redirected
        self.auth = auth  # "basic", "bearer" or "key"
        self.scheme = "https" if tls else "http"
        self._tls = tls

        self.manifests = {}
        self.blobs = {}  # bytes or a path, by digest
        self.uploads = {}
        self.hub = {}  # files by repository
        self.gated = {}  # the required token by repository

        self.faults = deque()
        self.upload_faults = deque()
        self.ignore_ranges = False
        self.token_uses = self.link_uses = self.max_downloads = self.pause_after_bytes = None
        self.rate = None  # bytes per second of each download

        self.requests = []
        self.public_keys = set()
        self.remaining_token_uses = {}
        self.sent_bytes = self.issued_token_count = self.active_downloads = 0
        self.paused = threading.Event()
        self.closing = threading.Event()
        self.lock = threading.Lock()

    def __enter__(self):
        self._stack = ExitStack()
        self.host, self.storage = f"127.0.0.1:{self._listen(False)}", f"localhost:{self._listen(True)}"
        self.url = f"{self.scheme}://{self.host}"
        self._stack.callback(self.closing.set)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _listen(self, storage):
        server = self._stack.enter_context(_Server(("127.0.0.1", 0), _Handler))
        server.registry = self
        server.storage = storage
        if self._tls:
            server.socket = self._tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._stack.callback(server.shutdown)
        return server.server_address[1]

    def publish(self, store, model, repository="team/model", tag="latest"):
        """Serve a stored model, and return the name under which it can be pulled."""
        self.manifests[repository, tag] = model.data
        self.blobs |= {layer.digest: store.get_blob_path(model, layer) for layer in model.manifest.blobs}
        return f"{self.host}/{repository}:{tag}"

    def issue_token(self, uses):
        text = os.urandom(8).hex()
        self.remaining_token_uses[text] = uses or 1 << 60
        return text

    def consume_token(self, text):
        with self.lock:
            self.remaining_token_uses[text] = self.remaining_token_uses.get(text, 0) - 1
            return self.remaining_token_uses[text] >= 0


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # tests disconnect clients deliberately
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _handle(self):
        self.registry = registry = self.server.registry
        url = urlsplit(self.path)
        self.query = {key: values[0] for key, values in parse_qs(url.query).items()}
        registry.requests.append(RecordedRequest(self.server.storage, self.command, self.path, dict(self.headers)))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.storage:
            self._serve_storage(url.path[1:])
        elif url.path == "/token":
            self._serve_token()
        elif not url.path.startswith("/v2/"):
            self._serve_hub(unquote(url.path))
        elif self._check_authorization():
            repository, kind, key = re.fullmatch(r"/v2/(.+?)/(manifests|blobs/uploads|blobs)/(.*)", url.path).groups()
            {"manifests": self._serve_manifest, "blobs": self._serve_blob, "blobs/uploads": self._serve_upload}[kind](
                repository, key
            )

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = _handle

    def _send_response(self, status, body=b"", headers=(), length=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body) if length is None else length, **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _check_authorization(self):
        registry = self.registry
        authorization = self.headers.get("Authorization", "")
        if registry.auth == "basic":
            if authorization == _BASIC_AUTHORIZATION:
                return True
            challenge = 'Basic realm="models"'
        else:
            if not registry.auth or registry.consume_token(authorization.removeprefix("Bearer ")):
                return True
            challenge = f'Bearer realm="{registry.url}/token",service="models",scope="repository:team/model:pull,push"'
        self._send_response(401, b'{"errors":[{"code":"UNAUTHORIZED"}]}', {"WWW-Authenticate": challenge})
        return False

    def _serve_token(self):
        registry = self.registry
        authorization = self.headers.get("Authorization", "")
        if not (self._is_signed(authorization) if registry.auth == "key" else authorization == _BASIC_AUTHORIZATION):
            return self._send_response(401, b"wrong login")
        registry.issued_token_count += 1
        self._send_response(200, json.dumps({"token": registry.issue_token(registry.token_uses)}).encode())

    def _is_signed(self, authorization):
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.serialization import load_ssh_public_key

        key, _, signature = authorization.partition(":")
        empty_body_digest = base64.b64encode(hashlib.sha256(b"").hexdigest().encode()).decode()
        with suppress(InvalidSignature, ValueError):
            signed = f"GET,{self.registry.url}{self.path},{empty_body_digest}".encode()
            load_ssh_public_key(f"ssh-ed25519 {key}".encode()).verify(base64.b64decode(signature), signed)
            self.registry.public_keys.add(key)
            return True
        return False

    def _serve_manifest(self, repository, tag):
        registry = self.registry
        if self.command == "PUT":
            manifest = json.loads(self.body)
            descriptors = manifest.get("manifests") or (*manifest["layers"], manifest["config"])
            if any(descriptor["digest"] not in registry.blobs for descriptor in descriptors):
                return self._send_response(400, b"MANIFEST_BLOB_UNKNOWN")
            registry.manifests[repository, tag] = self.body
            return self._send_response(201)
        data = registry.manifests.get((repository, tag))
        self._send_response(200 if data else 404, data or b"MANIFEST_UNKNOWN")

    def _serve_blob(self, _, digest):
        registry = self.registry
        if digest not in registry.blobs:
            self._send_response(404, b"BLOB_UNKNOWN")
        elif registry.redirect and self.command == "GET":
            target = f"{registry.scheme}://{registry.storage}/{digest}?pass={registry.issue_token(registry.link_uses)}"
            self._send_response(registry.redirect, headers={"Location": target})
        else:
            self._serve_download(registry.blobs[digest])

    def _serve_storage(self, key):
        if self.command == "PUT":
            self._append_part(key)
            self._send_response(200)
        elif self.registry.consume_token(self.query["pass"]):
            self._serve_download(self.registry.blobs[key])
        else:
            self._send_response(403, b"the link has expired")

    def _serve_download(self, blob):
        registry = self.registry
        size = blob.stat().st_size if isinstance(blob, Path) else len(blob)
        if self.command == "HEAD":
            return self._send_response(200, length=size)
        with registry.lock:
            fault = registry.faults.popleft() if registry.faults and size > 100_000 else None
            if registry.active_downloads == registry.max_downloads:
                fault = 429
            registry.active_downloads += not isinstance(fault, int)
        if isinstance(fault, int):
            return self._send_response(fault, b"slow down", {"Retry-After": 0})
        try:
            if fault == "hang":
                registry.closing.wait()
            range_match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if range_match and not registry.ignore_ranges and fault != "ignore_range":
                start = int(range_match[1])
                stop = min(int(range_match[2]) + 1, size)
                self._send_response(
                    206, headers={"Content-Range": f"bytes {start}-{stop - 1}/{size}"}, length=stop - start
                )
            else:
                start = 0
                stop = size
                self._send_response(200, length=size)
            fault_offset = (start + stop) // 2 if fault in ("stall", "slow", "drop", "corrupt") else stop
            self._send_range(blob, start, fault_offset)
            if fault == "corrupt":
                self.wfile.write(b"corrupt")
                self._send_range(blob, fault_offset + len(b"corrupt"), stop)
            while fault == "slow" and fault_offset < stop and not registry.closing.wait(0.02):
                self._send_range(blob, fault_offset, fault_offset + 1)
                fault_offset += 1
            if fault == "stall":
                registry.closing.wait()
            self.close_connection |= fault == "drop"
        finally:
            with registry.lock:
                registry.active_downloads -= 1

    def _send_range(self, blob, start, stop):
        registry = self.registry
        with blob.open("rb") if isinstance(blob, Path) else ExitStack() as file:
            for offset in range(start, stop, _CHUNK_BYTES):
                count = min(_CHUNK_BYTES, stop - offset)
                if registry.pause_after_bytes is not None and registry.sent_bytes >= registry.pause_after_bytes:
                    registry.paused.set()
                    registry.closing.wait()
                with registry.lock:
                    registry.sent_bytes += count
                if isinstance(blob, Path):
                    self.connection.sendfile(file, offset, count)
                else:
                    self.wfile.write(blob[offset : offset + count])
                if registry.rate:
                    time.sleep(count / registry.rate)

    def _serve_upload(self, repository, key):
        registry = self.registry
        if self.command == "POST":
            if self.query.get("mount") in registry.blobs:
                return self._send_response(201)
            key = os.urandom(8).hex()
            registry.uploads[key] = []
        if key not in registry.uploads:
            return self._send_response(404, b"BLOB_UPLOAD_UNKNOWN")
        upload_url = f"{registry.url}/v2/{repository}/blobs/uploads/{key}?state=1"
        parts = registry.uploads[key]
        received_bytes = sum(map(len, parts))
        if self.command == "GET":
            return self._send_response(
                204, headers={"Location": upload_url, "Range": f"0-{max(received_bytes - 1, 0)}"}
            )
        if self.command == "PUT":
            data = b"".join(parts)
            md5 = hashlib.md5(b"".join(hashlib.md5(part).digest() for part in parts)).hexdigest()
            if compute_digest(data) != self.query["digest"] or (
                registry.redirect and self.query["etag"] != f"{md5}-{len(parts)}"
            ):
                return self._send_response(400, b"DIGEST_INVALID")
            registry.blobs[compute_digest(data)] = data
            return self._send_response(201)
        if self.command == "PATCH":
            fault = registry.upload_faults.popleft() if registry.upload_faults and len(self.body) > 100_000 else None
            if fault == "drop":
                parts.append(self.body[: len(self.body) // 2])
                self.close_connection = True
                return None
            if fault or int(self.headers["Content-Range"].partition("-")[0]) != received_bytes:
                return self._send_response(fault or 416)
            if registry.redirect and self.headers.get("X-Redirect-Uploads"):
                target = f"{registry.scheme}://{registry.storage}/{key}"
                return self._send_response(307, headers={"Location": target, "Docker-Upload-Location": upload_url})
            self._append_part(key)
        self._send_response(202, headers={"Location": upload_url})

    def _append_part(self, key):
        self.registry.uploads[key].append(self.body)

    def _serve_hub(self, path):
        registry = self.registry
        repository, action, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(\w+)/(.*)", path).groups()
        if repository not in registry.hub:
            return self._send_response(401, b"Repository not found", {"X-Error-Code": "RepoNotFound"})
        files = registry.hub[repository]
        is_denied = (
            repository in registry.gated and self.headers["Authorization"] != f"Bearer {registry.gated[repository]}"
        )
        if action == "revision":
            self._send_response(200, json.dumps({"sha": COMMIT}).encode())
        elif action == "tree":
            cursor = int(self.query.get("cursor", 0))
            page = [build_tree_entry(name, files[name], is_denied) for name in sorted(files)[cursor : cursor + 4]]
            link_header = (
                {"Link": f'<{registry.url}{path}?cursor={cursor + 4}>; rel="next"'} if cursor + 4 < len(files) else {}
            )
            self._send_response(200, json.dumps(page).encode(), link_header)
        elif is_denied:
            self._send_response(401, b"Access is restricted", {"X-Error-Code": "GatedRepo"})
        else:
            data = files[rest.removeprefix(f"{COMMIT}/")]
            registry.blobs[compute_digest(data)] = data
            self._serve_blob(repository, compute_digest(data))


def build_tree_entry(name, data, is_masked):
    entry = {"type": "file", "path": name, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
    if name.endswith((".gguf", ".safetensors", ".bin")):
        entry["lfs"] = {"oid": "*" * 64 if is_masked else compute_digest(data).removeprefix("sha256:")}
    return entry
