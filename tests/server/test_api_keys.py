"""Named API keys: `puna keys`, reloading, scopes and fair queuing."""

import hashlib
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from puna.errors import RequestError
from puna.server.api_keys import ALL_SCOPES, KeyRing, add_key, read_keys, remove_key
from tests.server.test_concurrency import UNBOUNDED_REQUEST, open_request
from tests.support.processes import PUNA_COMMAND
from tests.support.server import run_server, wait_until


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    return tmp_path_factory.mktemp("keys") / "keys.json"


@pytest.fixture(scope="module")
def secrets(key_file):
    return {scope: add_key(key_file, f"only-{scope}", [scope]) for scope in ALL_SCOPES} | {"all": "full-access"}


@pytest.fixture(scope="module")
def keyed_server(store, key_file, secrets):
    variables = {"PUNA_API_KEYS_FILE": key_file, "PUNA_API_KEY": secrets["all"]}
    with run_server(key_file.parent, PUNA_MODELS=store, PUNA_NUM_PARALLEL=1, PUNA_MAX_QUEUE=4, **variables) as server:
        server.http.headers["x-api-key"] = secrets["all"]
        yield server


def run_keys_command(key_file, *arguments):
    environment = os.environ | {"PUNA_API_KEYS_FILE": str(key_file)}
    return subprocess.run([*PUNA_COMMAND, "keys", *arguments], env=environment, capture_output=True, text=True)


def test_a_running_server_follows_the_keys_command(keyed_server, key_file):
    secret = run_keys_command(key_file, "add", "ada", "--scope", "metrics", "--scope", "models").stdout.strip()

    assert keyed_server.http.get("/metrics", headers={"x-api-key": secret}).status_code == 200
    assert secret not in key_file.read_text()
    assert json.loads(key_file.read_text())["keys"][-1]["sha256"] == hashlib.sha256(secret.encode()).hexdigest()
    assert run_keys_command(key_file, "list").stdout.splitlines()[-1].split() == ["ada", "metrics,models"]
    assert run_keys_command(key_file, "remove", "ada").returncode == 0
    assert keyed_server.http.get("/metrics", headers={"x-api-key": secret}).status_code == 401


def test_a_stored_hash_is_not_a_key(keyed_server, key_file):
    assert keyed_server.http.get("/api/tags", headers={"x-api-key": read_keys(key_file)[0].sha256}).status_code == 401


@pytest.mark.parametrize(
    ("method", "path", "expected_scopes"),
    [
        *[("POST", path, {"inference"}) for path in ("/api/chat", "/api/embed", "/v1/messages", "/api/tokenize")],
        *[("POST", f"/api/{name}", {"models"}) for name in ("pull", "push", "create", "copy", "check", "blobs/x")],
        ("DELETE", "/api/delete", {"models"}),
        *[("GET", path, {"inference", "models"}) for path in ("/api/tags", "/api/ps", "/v1/models/hello")],
        *[("GET", path, {"metrics"}) for path in ("/metrics", "/api/stats")],
        *[("GET", path, set(ALL_SCOPES)) for path in ("/health", "/api/version")],
    ],
)
def test_a_route_accepts_only_its_scopes(keyed_server, secrets, method, path, expected_scopes):
    statuses = {
        scope: keyed_server.http.request(method, path, headers={"x-api-key": secret}).status_code
        for scope, secret in secrets.items()
    }

    assert {scope for scope, status in statuses.items() if status != 403} == expected_scopes | {"all"}
    assert 401 not in statuses.values()


def test_a_key_that_fills_the_queue_neither_excludes_nor_precedes_another(keyed_server, secrets):
    short_body = {"model": "tiny", "prompt": "Hi", "stream": False, "options": {"num_predict": 1}}

    def count_waiting_requests():
        return keyed_server.get_stats()["engine"]["waiting"]

    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:

        def open_unbounded_request(cache_salt):
            body = UNBOUNDED_REQUEST | {"cache_salt": cache_salt}
            return stack.enter_context(open_request(keyed_server, "/api/generate", body, secrets["all"]))

        running_connection = open_unbounded_request("")
        wait_until(lambda: keyed_server.get_stats()["engine"]["running"])
        for index in range(4):
            open_unbounded_request(str(index))
        wait_until(lambda: count_waiting_requests() == 4)
        assert keyed_server.http.post("/api/generate", json=short_body).status_code == 503
        headers = {"x-api-key": secrets["inference"]}
        future = pool.submit(keyed_server.http.post, "/api/generate", json=short_body, headers=headers)
        wait_until(lambda: count_waiting_requests() == 5)

        running_connection.close()

        assert future.result(60).json()["eval_count"] == 1


def test_an_invalid_edit_keeps_the_keys_and_deleting_the_file_revokes_them(tmp_path, caplog):
    path = tmp_path / "keys.json"
    secret = add_key(path, "ada", ["inference"]).encode()
    key_ring = KeyRing([], path)

    path.write_text("{")
    assert [key_ring.find_key(secret).name for _ in range(2)] == ["ada", "ada"]
    assert caplog.text.count("invalid API key file") == 1
    path.unlink()
    assert key_ring.find_key(secret) is None
    assert key_ring.requires_key


@pytest.mark.parametrize("content", [None, "", "[]", '{"keys": [{"name": "a", "sha256": "x", "scopes": ["models"]}]}'])
def test_a_missing_or_invalid_file_stops_the_server(tmp_path, content):
    if content is not None:
        (tmp_path / "keys.json").write_text(content)

    with pytest.raises(RequestError, match=r"keys\.json"):
        KeyRing([], tmp_path / "keys.json")


def test_invalid_edits_leave_the_file_unchanged(tmp_path):
    path = tmp_path / "keys.json"
    add_key(path, "ada", ["inference"])
    content = path.read_bytes()

    for name in ("ada", "", "a b", "a\n", "env:1"):
        with pytest.raises(RequestError, match="name"):
            add_key(path, name, ["models"])
    with pytest.raises(RequestError, match="no key is named"):
        remove_key(path, "bob")

    assert path.read_bytes() == content


def test_concurrent_edits_lose_no_key_and_keep_the_file_mode(tmp_path):
    path = tmp_path / "keys.json"
    add_key(path, "first", ["inference"])
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o640)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: add_key(path, f"key{index}", ["inference"]), range(8)))

    assert len(read_keys(path)) == 9
    assert path.stat().st_mode & 0o777 == 0o640
