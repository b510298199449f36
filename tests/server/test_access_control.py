"""Host validation against DNS rebinding, API key lists, and push authorization."""

import socket

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from puna import settings
from puna.errors import RequestError
from puna.runtime.workers.supervisor import Supervisor
from puna.server import lifecycle as serving_module
from puna.server.access_control import AccessControlMiddleware
from puna.server.address import Address
from puna.server.app import build_app
from puna.store import Store

FOREIGN_HOST = "rebound.example:11434"


@pytest.fixture
def create_client(monkeypatch):
    """Return a factory of in-process clients for the middleware that `run_app` configures for a bind address."""

    def create(bind_host="0.0.0.0", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        apps = []
        monkeypatch.setattr(serving_module._Server, "run", lambda server, sockets: apps.append(server.config.app))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving_module.run_app(PlainTextResponse("ok"), Address(bind_host, 0), listener, None)
        return TestClient(apps[0])

    return create


@pytest.mark.parametrize("bind_host", ["127.0.0.1", "0.0.0.0", "::", "192.168.1.5"])
@pytest.mark.parametrize("host", [FOREIGN_HOST, "rebound.example.", "10.0.0.1.rebound.example", "a.local.example"])
def test_foreign_host_is_rejected_on_every_bind_address(create_client, bind_host, host):
    client = create_client(bind_host)

    for response in (
        client.get("/api/tags", headers={"Host": host}),
        client.post("/api/chat", headers={"Host": host, "Origin": f"http://{host}"}),
    ):
        assert response.status_code == 403
        assert "PUNA_ALLOWED_HOSTS" in response.json()["error"]


@pytest.mark.parametrize(
    "host", ["8.8.8.8:11434", "[2001:db8::1]:80", "puna:11434", "my_service", "host.docker.internal", "box.lan."]
)
def test_addresses_and_private_names_need_no_setting(create_client, host):
    assert create_client().post("/api/chat", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200


def test_the_machine_name_and_the_bind_name_are_allowed(create_client, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "GPU.example.org")
    client = create_client("llm.example.org")

    hosts = ["gpu.example.org", "llm.example.org:11434", "other.example.org"]
    assert [client.get("/", headers={"Host": host}).status_code for host in hosts] == [200, 200, 403]


def test_allowed_hosts_admit_a_reverse_proxy(create_client):
    client = create_client(PUNA_ALLOWED_HOSTS="LLM.example.com, *.example.org")

    hosts = ["llm.example.com", "a.example.org:8443", "llm.example.com.example", "notexample.org"]
    responses = [client.post("/api/chat", headers={"Host": host, "Origin": f"https://{host}"}) for host in hosts]
    assert [response.status_code for response in responses] == [200, 200, 403, 403]


def test_an_api_client_with_a_valid_key_may_use_any_host(create_client):
    client = create_client(PUNA_API_KEY="one", PUNA_ORIGINS="https://chat.example.org")

    def get_status(method, path, **headers):
        return client.request(method, path, headers={"Host": FOREIGN_HOST} | headers).status_code

    assert get_status("POST", "/api/chat", authorization="Bearer one") == 200
    assert get_status("OPTIONS", "/api/chat", origin="https://chat.example.org") == 204
    assert get_status("POST", "/api/chat", authorization="Bearer one", origin=f"http://{FOREIGN_HOST}") == 403
    assert get_status("POST", "/api/chat", authorization="Bearer two") == get_status("GET", "/health") == 403


def test_each_listed_key_is_accepted_and_clients_send_the_first(create_client):
    client = create_client(PUNA_API_KEY="one, two,")

    statuses = [
        client.get("/api/tags", headers={"x-api-key": key}).status_code for key in ("one", "two", "", "one,two")
    ]
    assert statuses == [200, 200, 401, 401]
    assert settings.get_client_api_key() == "one"


@pytest.mark.parametrize(("name", "value"), [("PUNA_API_KEY", " , "), ("PUNA_ALLOWED_HOSTS", "https://a.example")])
def test_an_invalid_setting_stops_the_server(create_client, name, value):
    with pytest.raises(RequestError, match=name):
        create_client(**{name: value})


@pytest.mark.parametrize(
    ("client_host", "headers", "api_keys", "is_allowed"),
    [
        ("127.0.0.1", {}, [], True),
        ("::1", {}, [], True),
        ("::ffff:127.0.0.1", {}, [], True),
        ("172.17.0.1", {}, [], False),
        ("172.17.0.1", {"X-Forwarded-For": "127.0.0.1"}, [], False),
        ("127.0.0.1", {"X-Forwarded-For": "10.0.0.2"}, [], False),
        ("127.0.0.1", {"Forwarded": "for=10.0.0.2"}, [], False),
        ("172.17.0.1", {"x-api-key": "one"}, [], False),
        ("172.17.0.1", {"x-api-key": "one"}, ["one"], True),
    ],
)
def test_without_a_key_only_loopback_clients_may_push(
    tmp_path, monkeypatch, client_host, headers, api_keys, is_allowed
):
    pushed_names = []
    monkeypatch.setattr("puna.registry.push_model", lambda name, report, **options: pushed_names.append(name))
    app = AccessControlMiddleware(
        build_app(Supervisor(), Store(tmp_path)), allowed_hosts=(), origins=(), api_keys=api_keys
    )

    response = TestClient(app, client=(client_host, 1234)).post("/api/push", json={"model": "a/b"}, headers=headers)

    assert (response.status_code, pushed_names) == ((200, ["a/b"]) if is_allowed else (403, []))
    assert ("PUNA_API_KEY" in response.text) != is_allowed
