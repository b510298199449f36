"""API keys and `cache_salt` partition the prefix cache on every route, in memory and on disk."""

import pytest

from tests.support.server import run_server

TEXT = "the thin line " * 60
MESSAGES = [{"role": "user", "content": TEXT}]
ROUTES = {
    "/api/generate": ({"prompt": TEXT, "stream": False}, ["prompt_cached_count"]),
    "/api/chat": ({"messages": MESSAGES, "stream": False}, ["prompt_cached_count"]),
    "/api/logits": ({"tokens": [7, 8] * 40}, ["cached_tokens"]),
    "/v1/completions": ({"prompt": TEXT}, ["usage", "prompt_tokens_details", "cached_tokens"]),
    "/v1/chat/completions": ({"messages": MESSAGES}, ["usage", "prompt_tokens_details", "cached_tokens"]),
    "/v1/responses": ({"input": TEXT}, ["usage", "input_tokens_details", "cached_tokens"]),
    "/v1/messages": ({"messages": MESSAGES, "max_tokens": 1}, ["usage", "cache_read_input_tokens"]),
}


@pytest.fixture(scope="module")
def keyed_server(store, tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("keyed"), PUNA_MODELS=store, PUNA_API_KEY="one, two") as server:
        yield server


def get_cached_count(server, path, api_key, **fields):
    body, count_path = ROUTES[path]
    body = {"model": "hello", "options": {"num_predict": 1}} | body | fields
    response = server.http.post(path, json=body, headers={"x-api-key": api_key})
    assert response.status_code == 200, response.text
    value = response.json()
    for name in count_path:
        value = value.get(name, 0)
    return value


@pytest.mark.parametrize("path", ROUTES)
def test_each_key_and_salt_has_its_own_cache(keyed_server, path):
    clients = [("one", path), ("two", path), ("one", f"{path} other")]

    counts = [get_cached_count(keyed_server, path, key, cache_salt=salt) for key, salt in clients * 2]

    assert [count > 0 for count in counts] == [False] * 3 + [True] * 3


def test_salt_cannot_impersonate_another_key(keyed_server):
    get_cached_count(keyed_server, "/api/generate", "one")

    assert get_cached_count(keyed_server, "/api/generate", "two") == 0
    assert get_cached_count(keyed_server, "/api/generate", "two", cache_salt="one") == 0


def test_saved_prompts_are_isolated_by_key_and_reported_rounded(store, tmp_path):
    variables = {"PUNA_API_KEY": "one,two", "PUNA_PROMPT_STORE": "10M", "PUNA_CACHE": tmp_path / "cache"}
    with run_server(tmp_path, PUNA_MODELS=store, PUNA_PREFIX_CACHE=0, **variables) as server:
        counts = [get_cached_count(server, "/api/generate", key) for key in ("one", "two", "one")]
        partial_count = get_cached_count(server, "/api/generate", "one", prompt=TEXT[:-20] + "other")

    assert counts[:2] == [0, 0] and counts[2] > 256
    assert partial_count >= 256 and partial_count % 32 == 0
