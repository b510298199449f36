"""A tool call's number reaches the client with the digits that the model wrote, in every API."""

import pytest

from tests.support.model_store import add_model
from tests.support.scripted import TOOLS_TEMPLATE, write_scripted_directory
from tests.support.server import run_server

# `float` would print the only valid value as 1e-05.
SCHEMA = {"type": "object", "properties": {"v": {"const": 0.00001}}, "required": ["v"]}
FUNCTION_TOOLS = [{"type": "function", "function": {"name": "t", "parameters": SCHEMA}}]
BODIES = {
    "/api/chat": {"tools": FUNCTION_TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    "/v1/chat/completions": {"tools": FUNCTION_TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    "/v1/messages": {
        "tools": [{"name": "t", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "t"},
        "max_tokens": 200,
    },
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("numbers")
    source = write_scripted_directory(directory / "caller", ["<tool_call>", "</tool_call>"], template=TOOLS_TEMPLATE)
    add_model(directory / "store", "caller", source)
    with run_server(directory) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_tool_call_keeps_its_digits(server, path, stream):
    body = {"model": "caller", "messages": [{"role": "user", "content": "Hi"}], "stream": stream}

    response = server.http.post(path, json=body | BODIES[path])

    assert response.status_code == 200, response.text
    assert ":0.00001}" in response.text
