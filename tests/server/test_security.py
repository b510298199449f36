"""Host, Origin and API key checks, path traversal, and address parsing."""

import hashlib
import json

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from puna.errors import RequestError
from puna.server.access_control import AccessControlMiddleware
from puna.server.address import parse_address
from tests.support.server import run_server


def create_client(*, allowed_hosts=(), origins=()):
    middleware = AccessControlMiddleware(
        PlainTextResponse("in"), allowed_hosts=allowed_hosts, origins=origins, api_keys=()
    )
    return TestClient(middleware, base_url="http://localhost:11434")


@pytest.mark.parametrize(
    "host", ["localhost:1", "127.0.0.1", "[::1]:5", "10.0.0.2", "0.0.0.0", "box.local", "A.Internal"]
)
def test_local_hosts_are_served(host):
    assert create_client().get("/", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("host", ["example.com", "localhost.example.com", "127.0.0.1.example.com:11434"])
def test_other_hosts_are_served_only_when_allowed(host):
    assert create_client().get("/", headers={"Host": host}).status_code == 403
    assert (
        create_client(allowed_hosts=["example.com", "*.example.com"]).get("/", headers={"Host": host}).status_code
        == 200
    )


@pytest.mark.parametrize(
    ("origin", "allowed"),
    [
        ("http://localhost:3000", True),
        ("vscode-webview://abc", True),
        ("https://chat.example.org", True),
        ("https://example.org.example.com", False),
        ("http://localhost.example.com", False),
        ("null", False),
    ],
)
def test_origins(origin, allowed):
    client = create_client(origins=["https://*.example.org"])

    response = client.post("/api/chat", headers={"Origin": origin})
    preflight = client.options(
        "/api/chat", headers={"Origin": origin, "Access-Control-Request-Headers": "x-stainless-os"}
    )

    assert (response.status_code, preflight.status_code) == ((200, 204) if allowed else (403, 403))
    assert response.headers.get("access-control-allow-origin") == (origin if allowed else None)
    assert ("x-stainless-os" in preflight.headers.get("access-control-allow-headers", "")) == allowed


def test_host_and_origin_checks_are_enabled_by_default(server):
    assert server.http.get("/api/tags", headers={"Host": "example.com"}).status_code == 403
    assert server.http.get("/api/tags", headers={"Origin": "https://example.com"}).status_code == 403


def test_api_key_is_required_except_for_health_routes(tmp_path):
    with run_server(tmp_path, PUNA_API_KEY="sesame") as server:

        def get_status(path, **headers):
            return server.http.get(path, headers=headers).status_code

        assert {get_status(path) for path in ("/api/tags", "/v1/models", "/metrics", "/ui/../api/ps")} == {401}
        assert get_status("/api/tags", authorization="Bearer sesam") == 401
        assert (
            get_status("/api/tags", authorization="bearer sesame")
            == get_status("/v1/models", **{"x-api-key": "sesame"})
            == 200
        )
        assert get_status("/health") == get_status("/") == 200
        assert server.http.get("/v1/models", headers={"x-api-key": "sesame"}).json()["data"] == []


def test_file_path_is_rejected_as_a_model_name(server, server_directory):
    path = str(server_directory / "hello")
    for route in ("/api/generate", "/api/show", "/api/check", "/api/embed", "/api/tokenize", "/api/pull", "/api/push"):
        response = server.http.post(route, json={"model": path, "prompt": "Hi", "input": "Hi"})
        assert (response.status_code, "invalid model name" in response.text) == (400, True), route
    for fields in ({"from": path}, {"from": "hello", "draft": path}, {"from": "hello", "model": "../../out"}):
        assert server.http.post("/api/create", json={"model": "new"} | fields).status_code == 400
    assert server.http.post("/api/copy", json={"source": "hello", "destination": "../out"}).status_code == 400


def upload_blob(server, data):
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    assert server.http.post(f"/api/blobs/{digest}", content=data).status_code in (200, 201)
    return digest


def test_uploaded_files_cannot_point_outside_the_store(server, server_directory):
    source = server_directory / "hello"
    files = {path.name: upload_blob(server, path.read_bytes()) for path in source.iterdir()}
    index = {"weight_map": {"lm_head.weight": str(source / "model.safetensors")}}
    adapter = {"peft_type": "LORA", "base_model_name_or_path": str(source)}

    def create_model(files):
        return server.http.post("/api/create", json={"model": "new", "files": files, "stream": False, "trial": False})

    assert create_model(files | {"../escaped.json": files["config.json"]}).status_code == 400
    assert create_model(files | {str(server_directory / "escaped.json"): files["config.json"]}).status_code == 400
    weights = files.pop("model.safetensors")
    assert create_model(
        files | {"model.safetensors.index.json": upload_blob(server, json.dumps(index).encode())}
    ).is_client_error
    assert create_model(
        {"adapter_config.json": upload_blob(server, json.dumps(adapter).encode()), "adapter_model.safetensors": weights}
    ).is_client_error
    assert not list(server_directory.rglob("escaped.json"))
    assert create_model(files | {"model.safetensors": weights}).json() == {"status": "success"}


def test_a_blob_must_match_its_digest(server):
    path = f"/api/blobs/sha256:{hashlib.sha256(b'right').hexdigest()}"

    assert "digest mismatch" in server.http.post(path, content=b"wrong").json()["error"]
    assert server.http.head(path).status_code == 404
    assert [server.http.post(path, content=b"right").status_code for _ in range(2)] == [201, 200]
    assert server.http.head(path).status_code == 200


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("0.0.0.0", "http://0.0.0.0:11434"),
        (":8080", "http://0.0.0.0:8080"),
        ("https://example.com/llm/", "https://example.com:443/llm"),
        ("http://example.com", "http://example.com:80"),
        ("[::1]:9", "http://[::1]:9"),
        ("::1", "http://[::1]:11434"),
    ],
)
def test_address_parsing_matches_ollama(text, url):
    assert str(parse_address(text)) == url


@pytest.mark.parametrize("text", ["localhost:99999", "localhost:port", "ftp://host", "a b"])
def test_invalid_address_error_names_the_variable(text):
    with pytest.raises(RequestError, match="PUNA_HOST"):
        parse_address(text)
