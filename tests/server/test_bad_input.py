"""An invalid request gets a 4xx that names the field or the limit. What Ollama tolerates is accepted."""

import json
import socket
from compression import zstd

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puna.protocol import Options
from puna.server.app import ROUTES
from puna.server.schemas.parsing import MAX_BODY_BYTES
from tests.support.model_store import HELLO, WEATHER_TOOL

HI = [{"role": "user", "content": "Hi"}]
JSON_ROUTES = [(method, path) for method, path, _ in ROUTES if method in ("POST", "DELETE") and "blobs" not in path]
GENERATE = "/api/generate"
CHAT = "/api/chat"
OPENAI = "/v1/chat/completions"
VALID_BODIES = {
    GENERATE: {"prompt": "Hi", "stream": False},
    CHAT: {"messages": HI, "stream": False},
    OPENAI: {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 9},
}


def get_error_message(response):
    assert 400 <= response.status_code < 500, response.text
    error = response.json()["error"]
    return error if isinstance(error, str) else error["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "missing request body"),
        (b'{"model": ', "not valid JSON"),
        (b'{"model": "\xff"}', "not valid JSON"),
        (b"[1]", "Expected `object`"),
        (b"[" * 200 + b"]" * 200, "100 levels"),
        (b"[" * 200_000, "100 levels"),
        (b"[" + b"0," * 2_000_000 + b"0]", "2,000,000 values"),
    ],
    ids=["empty", "cut", "binary", "list", "deep", "very deep", "many"],
)
def test_every_route_rejects_a_malformed_body(server, body, cause):
    for method, path in JSON_ROUTES:
        assert cause in get_error_message(server.http.request(method, path, content=body)), path


@pytest.mark.parametrize(
    ("path", "fields", "expected_text"),
    [
        (GENERATE, {"model": ""}, "model is required"),
        (GENERATE, {"model": 7}, "`model`"),
        (GENERATE, {"model": "a b"}, "invalid model name"),
        (GENERATE, {"stream": "yes"}, "`stream`"),
        (GENERATE, {"format": "yaml"}, "`format`"),
        (GENERATE, {"format": {"$ref": "other.json"}}, "$ref"),
        (GENERATE, {"keep_alive": "soon"}, "keep_alive"),
        (GENERATE, {"options": {"temperature": "hot"}}, "`options.temperature`"),
        (GENERATE, {"options": {"num_ctx": 1.5}}, "`options.num_ctx`"),
        (GENERATE, {"options": {"seed": 1e30}}, "`options.seed`"),
        (GENERATE, {"raw": True, "system": "x"}, "raw mode"),
        (GENERATE, {"template": "{{ if }}"}, "template"),
        (GENERATE, {"context": [10**6]}, "1000000"),
        (GENERATE, {"top_logprobs": 21}, "`top_logprobs`"),
        (GENERATE, {"regex": "a", "format": "json"}, "more than one constraint"),
        (GENERATE, {"regex": "("}, "regex"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "`messages[0].content`"),
        (CHAT, {"tools": [{"function": {}}]}, "`tools[0]`"),
        (CHAT, {"think": 5}, "`think`"),
        (OPENAI, {"messages": []}, "`messages`"),
        (OPENAI, {"n": 0}, "`n`"),
        (OPENAI, {"logit_bias": {"x": 1}}, "logit_bias"),
        (OPENAI, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (OPENAI, {"tool_choice": "required"}, "tool"),
        (OPENAI, {"response_format": {"type": "xml"}}, "`response_format.type`"),
        ("/v1/completions", {"prompt": ["a", 1]}, "`prompt`"),
        ("/v1/responses", {"input": [{"type": "computer_call"}]}, "computer_call"),
        ("/v1/messages", {"max_tokens": None}, "`max_tokens`"),
        ("/api/detokenize", {"tokens": [10**6]}, "1000000"),
        ("/api/embed", {"input": {"a": 1}}, "`input`"),
        ("/api/rerank", {"documents": ["a"]}, "`query`"),
        ("/api/create", {}, "neither 'from' or 'files'"),
        ("/api/create", {"model": "new", "from": "hello", "template": "{{ end }}"}, "template"),
        ("/api/create", {"files": {"a.gguf": "sha256:12"}}, "invalid digest"),
        ("/api/copy", {"source": "hello"}, "`destination`"),
    ],
)
def test_error_names_the_invalid_field(server, path, fields, expected_text):
    assert expected_text in get_error_message(
        server.http.post(path, json={"model": "hello"} | VALID_BODIES.get(path, {}) | fields)
    )


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "name", "function", "role", "content", "text", "schema", "1"]), inner, max_size=3
        )
    ),
    max_leaves=5,
)
FIELDS = (
    "prompt suffix system template context messages tools tool_choice format think logprobs top_logprobs logit_bias "
    "stop seed temperature top_p top_k min_p max_tokens response_format input text reasoning thinking stop_sequences "
    "grammar structured_outputs json_schema num_ctx truncate shift presence_penalty repetition_penalty"
)


@settings(max_examples=250, deadline=None, derandomize=True, database=None)
@given(
    path=st.sampled_from(list(VALID_BODIES)),
    name=st.sampled_from(FIELDS.split()),
    option=st.none() | st.sampled_from(Options.__struct_fields__),
    value=VALUES,
)
def test_no_field_value_causes_a_server_error(server, path, name, option, value):
    overrides = {"options": {"num_predict": 9, option: value}} if option else {name: value}
    body = {"model": "thinker", "options": {"num_predict": 9}} | VALID_BODIES[path] | overrides

    response = server.http.post(path, json=body)

    assert response.status_code < 500, response.text


def test_oversized_body_is_rejected_by_content_length(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000000\r\n\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_size_limit_applies_to_chunked_and_compressed_bodies(server):
    zstd_headers = {"Content-Encoding": "zstd"}
    spaces = b" " * (MAX_BODY_BYTES + 1)

    assert "32 MB" in get_error_message(server.http.post(CHAT, content=iter([spaces])))
    assert "32 MB" in get_error_message(
        server.http.post("/v1/responses", content=zstd.compress(spaces), headers=zstd_headers)
    )
    valid_body = zstd.compress(b'{"model": "hello", "input": "Hi"}')
    assert HELLO in server.http.post("/v1/responses", content=valid_body, headers=zstd_headers).text


def test_parsing_is_as_lenient_as_ollama(server):
    body = {"MODEL": "hello", "Prompt": "Hi", "stream": False, "format": "", "images": [], "system": None, "colour": 1}
    body["options"] = {"mirostat": 2, "Num_Predict": 2.0, "stop": None}

    response = server.http.post(
        GENERATE, content=json.dumps(body).encode("utf-8-sig"), headers={"Content-Type": "text/plain"}
    )

    assert response.json()["response"] == "Hello there,"


@pytest.mark.parametrize(
    "text", ["cut \ud83d", "\ude00 cut", "\ud83d\n", "\ud83d\xe9", "\ud83d😀 \\ud83d \ud83d and on"]
)
def test_unpaired_surrogate_becomes_the_replacement_character(server, text):
    body = {"model": "hello", "prompt": text, "raw": True, "_debug_render_only": True}

    reply = server.http.post(GENERATE, content=json.dumps(body)).json()

    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert reply["_debug_info"]["rendered_template"] == expected


def test_unknown_route_error_uses_each_api_format(server):
    assert "not found" in server.http.get("/api/nothing").json()["error"]
    assert server.http.get("/v1/nothing").json()["error"]["type"] == "not_found_error"
    assert server.http.get("/v1/messages").status_code == 405


def test_a_tool_result_takes_the_name_of_its_call(server):
    call = {"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        *HI,
        {"role": "assistant", "tool_calls": [call, {"function": {"name": "time", "arguments": "null"}}]},
        {"role": "Tool", "tool_call_id": "c1", "content": "Rain"},
    ]
    server.post(
        "/api/create",
        model="named",
        stream=False,
        trial=False,
        template="{{ .Tools }}{{ range .Messages }}{{ .ToolName }}:{{ .Content }};{{ end }}",
        **{"from": "hello"},
    )

    reply = server.post(CHAT, model="named", messages=messages, tools=[WEATHER_TOOL], _debug_render_only=True)

    assert reply["_debug_info"]["rendered_template"].endswith("weather:Rain;")
