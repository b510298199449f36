import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from puna.client.transport import Transport
from puna.errors import ModelNotFoundError, PunaError
from puna.server.address import Address


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.request_headers = self.headers
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(self.server.body)


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status = 200
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def transport(server):
    return Transport(Address(port=server.server_port))


def test_stream_splits_only_at_line_feeds(server, transport):
    expected = [{"response": "a\u2028b\x85c"}, {"response": "語" * 100_000}, {"done": True}]
    server.body = "\n".join(json.dumps(line, ensure_ascii=False) for line in expected).encode()

    assert list(transport.stream_json("/api/generate", {})) == expected


def test_progress_stream_without_success_is_an_error(server, transport):
    server.body = b'{"status": "pulling manifest"}\n'
    updates = []

    with pytest.raises(PunaError, match="ended early"):
        transport.stream_progress("/api/pull", {}, updates.append)
    assert [update.status for update in updates] == ["pulling manifest"]


@pytest.mark.parametrize(
    ("status", "body", "error_type", "message"),
    [
        (404, b'{"error": "no such model"}', ModelNotFoundError, "no such model"),
        (502, b"<html>", PunaError, "status 502"),
        (200, b"<html>", PunaError, "does not respond like puna or Ollama"),
        (200, b'{"error": "worker died"}', PunaError, "worker died"),
    ],
)
def test_failed_response_raises_its_message(server, transport, status, body, error_type, message):
    server.status = status
    server.body = body

    with pytest.raises(error_type, match=message):
        transport.request_json("POST", "/api/show", {})


def test_loopback_request_sends_the_api_key_and_ignores_proxies(server, transport, monkeypatch):
    for variable in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(variable, f"socks5://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("PUNA_API_KEY", "secret")
    server.body = b"{}"

    assert transport.request_json("POST", "/api/show", {}) == {}
    assert server.request_headers["Authorization"] == "Bearer secret"
