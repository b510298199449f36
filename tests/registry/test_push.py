"""Push and pull round trips: through the mock registry, through Debian's docker-registry, and with Ollama."""

import base64
import datetime
import ipaddress
import json
import os
import select
import shutil
import socket
import socketserver
import ssl
import threading
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from puna.errors import RegistryError
from puna.registry import http, pull_model, push_model
from tests.support import tiny
from tests.support.processes import find_free_port, run_process
from tests.support.registry import LOGIN, MockRegistry
from tests.support.stores import list_verified_blobs, make_random_bytes, put_model, run_ollama_server, run_puna

REGISTRY_CONFIGS = [
    {},
    *({"redirect": status} for status in (301, 302, 303, 307, 308)),
    *({"auth": auth, "redirect": status} for auth in ("basic", "bearer", "key") for status in (None, 307)),
]


def assert_round_trip(store, other, host, insecure=True):
    name = f"{host}/team/model:v1"
    model = put_model(store, name, make_random_bytes(1_000_000), system="Be brief.")
    push_model(name, insecure=insecure)

    assert pull_model(name, store=other, insecure=insecure).digest == model.digest
    assert list_verified_blobs(other) == list_verified_blobs(store)
    return name


@pytest.mark.parametrize("registry", REGISTRY_CONFIGS, indirect=True, ids=str)
def test_round_trip_sends_no_credentials_to_storage(store, other_store, registry, monkeypatch):
    if registry.auth != "key":
        monkeypatch.setenv("PUNA_REGISTRY_LOGIN", f"{LOGIN}@{registry.host}")
    assert_round_trip(store, other_store, registry.host)

    storage_requests = [request for request in registry.requests if request.is_storage]
    assert bool(storage_requests) == bool(registry.redirect)
    assert not any("Authorization" in request.headers for request in storage_requests)


@pytest.mark.parametrize("registry", [{"auth": "basic"}, {"auth": "bearer"}], indirect=True, ids=str)
@pytest.mark.parametrize("transfer", [pull_model, push_model])
def test_login_errors_name_registry(store, registry, transfer, monkeypatch):
    name = str(put_model(store, f"{registry.host}/team/model").name)
    monkeypatch.setenv("PUNA_REGISTRY_LOGIN", f"{LOGIN}@elsewhere.test")
    with pytest.raises(RegistryError, match=f"{registry.host} needs a login"):
        transfer(name, insecure=True)

    monkeypatch.setenv("PUNA_REGISTRY_LOGIN", f"user:secret@{registry.host}")
    with pytest.raises(RegistryError, match=f"{registry.host} rejected the login") as error_info:
        transfer(name, insecure=True)
    assert "secret" not in str(error_info.value)


@pytest.mark.parametrize("registry", [{"auth": "bearer"}], indirect=True)
def test_docker_login_is_used_and_tokens_are_renewed(store, other_store, registry):
    config = Path.home() / ".docker/config.json"
    config.parent.mkdir(parents=True)
    config.write_text(json.dumps({"auths": {registry.host: {"auth": base64.b64encode(LOGIN.encode()).decode()}}}))
    registry.token_uses = 3
    assert_round_trip(store, other_store, registry.host)


@pytest.mark.parametrize("faults", [["drop"], [None, "drop", "drop"], [503, 429], [None, 404]], ids=str)
def test_push_recovers_from_faults(store, other_store, registry, faults):
    registry.upload_faults.extend(faults)
    assert_round_trip(store, other_store, registry.host)
    assert not registry.upload_faults


def test_second_push_sends_no_blob(store, other_store, registry):
    name = assert_round_trip(store, other_store, registry.host)
    registry.requests.clear()
    events = []
    push_model(name, events.append, insecure=True)

    assert {request.method for request in registry.requests[:-1]} == {"HEAD"}
    assert [events[0].status, *(line.status for line in events[-2:])] == [
        "retrieving manifest",
        "pushing manifest",
        "success",
    ]


def test_corrupt_model_is_not_pushed(store, registry):
    model = put_model(store, f"{registry.host}/team/model")
    store.get_blob_path(model, model.manifest.layers[0]).write_bytes(b"WEIGHTS")

    result = run_puna(store, "push", "--insecure", model.name)
    assert result.returncode == 1 and f"{model.manifest.layers[0].digest}, is corrupt" in result.stderr
    assert not registry.manifests


@pytest.fixture
def tls_context(tmp_path, monkeypatch):
    """A server SSLContext whose certificate this process trusts."""
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    names = [x509.DNSName("localhost"), x509.DNSName("models.test"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(x509.SubjectAlternativeName(names), False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    path = tmp_path / "server.pem"
    private_key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private_key_pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    http._get_ssl_context.cache_clear()
    yield context
    http._get_ssl_context.cache_clear()


def test_https_round_trips_and_needs_a_trusted_certificate(store, other_store, tls_context, monkeypatch):
    with MockRegistry(tls=tls_context, redirect=307, auth="key") as registry:
        name = assert_round_trip(store, other_store, registry.host, insecure=False)
        monkeypatch.delenv("SSL_CERT_FILE")
        http._get_ssl_context.cache_clear()
        with pytest.raises(RegistryError, match="certificate is not trusted"):
            pull_model(name)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_all_requests_use_proxy(store, other_store, tls_context, scheme, monkeypatch):
    """Only the proxy can resolve models.test."""

    class Proxy(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", int(registry.host.partition(":")[2]))) as upstream:
                if scheme == "https":
                    with self.request.makefile("rb") as request_head:
                        assert request_head.readline().startswith(b"CONNECT models.test:443")
                        while request_head.readline().strip():
                            pass
                    self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                peer_sockets = {self.request: upstream, upstream: self.request}
                while True:
                    source = select.select(list(peer_sockets), [], [])[0][0]
                    data = source.recv(1 << 16)
                    if not data:
                        break
                    peer_sockets[source].sendall(data)

    with (
        MockRegistry(tls=tls_context if scheme == "https" else None) as registry,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv(f"{scheme.upper()}_PROXY", f"http://127.0.0.1:{proxy.server_address[1]}")
        registry.url = f"{scheme}://models.test"
        try:
            assert_round_trip(store, other_store, "models.test", insecure=scheme == "http")
        finally:
            proxy.shutdown()


@pytest.mark.skipif(not shutil.which("docker-registry"), reason="needs Debian's docker-registry")
@pytest.mark.parametrize("login", [False, True], ids=["open", "basic"])
def test_models_round_trip_through_docker_registry(store, other_store, registry, tmp_path, login, monkeypatch):
    host = f"127.0.0.1:{find_free_port()}"
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(tmp_path / "data")}},
        "http": {"addr": host},
    }
    if login:
        (tmp_path / "users").write_text("user:$2b$04$n7gSiSm.hRDJDdTDCxassOilcSpWrV3CXB7xMEiV9keFXQkX.SQYO\n")
        config["auth"] = {"htpasswd": {"realm": "models", "path": str(tmp_path / "users")}}
        monkeypatch.setenv("PUNA_REGISTRY_LOGIN", f"{LOGIN}@{host}")
    (tmp_path / "config.yml").write_text(json.dumps(config))

    with run_process(["docker-registry", "serve", tmp_path / "config.yml"], url=f"http://{host}"):
        assert_round_trip(store, other_store, host)


@pytest.mark.parametrize("registry", [{"redirect": 307, "auth": "key"}], indirect=True)
def test_ollama_and_puna_each_pull_what_the_other_pushed(store, other_store, registry, peers_directory, tmp_path):
    puna_name = f"{registry.host}/team/ours:latest"
    ollama_name = f"{registry.host}/team/theirs:latest"
    weights = tiny.write_tiny_gguf(tmp_path / "tiny.gguf")
    tiny.write_tiny_gguf(tmp_path / "second.gguf", seed=1)
    (tmp_path / "Modelfile").write_text("FROM ./second.gguf\nSYSTEM Made by Ollama.\nPARAMETER top_k 7\n")
    Path.home().mkdir()

    with run_ollama_server(peers_directory, other_store, Path.home()) as ollama:
        model = put_model(store, puna_name, weights.read_bytes(), system="Made by puna.")
        push_model(puna_name, insecure=True)
        ollama("pull", "--insecure", puna_name)
        assert other_store.get_model(puna_name).data == model.data
        assert ollama("show", "--system", puna_name).strip() == "Made by puna."

        ollama("create", ollama_name, "-f", tmp_path / "Modelfile")
        ollama("push", "--insecure", ollama_name)
    resolved_model = store.resolve_model(pull_model(ollama_name, insecure=True))

    assert (resolved_model.system, resolved_model.parameters.top_k) == ("Made by Ollama.", 7)
    assert (
        Path(resolved_model.weights).read_bytes()
        == Path(other_store.resolve_model(other_store.get_model(ollama_name)).weights).read_bytes()
    )
    assert len(registry.public_keys) == 1  # puna signed with the key that Ollama made
