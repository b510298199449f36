"""/openapi.json describes every route, with the request type that its handler parses."""

import asyncio
from contextlib import suppress
from unittest.mock import Mock

import jsonschema
import pytest

from puna.server.app import ROUTES
from puna.server.openapi import BODY_TYPES
from tests.support.model_store import WEATHER_TOOL

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def description(server):
    return server.http.get("/openapi.json").json()


def build_validator(description, path):
    schema = description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": description["components"]})


def test_every_route_is_described(description):
    operations = {(method.upper(), path) for path, item in description["paths"].items() for method in item}

    assert operations == {(method, path.replace(":path", "")) for method, path, *_ in ROUTES}
    for schema in description["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)


def test_each_body_type_is_the_one_that_the_handler_parses():
    parsed_types = {}
    for method, path, handler, *_ in ROUTES:
        if method in ("POST", "DELETE") and "/blobs/" not in path:
            context = Mock(**{"parse_body.side_effect": InterruptedError})
            with suppress(InterruptedError):
                asyncio.run(handler(context))
            parsed_types[path] = context.parse_body.call_args.args[0]

    assert parsed_types == BODY_TYPES


@pytest.mark.parametrize(
    ("path", "fields", "is_valid"),
    [
        ("/api/chat", {"messages": MESSAGES, "stream": False, "options": {"num_predict": 1}}, True),
        ("/api/chat", {"messages": MESSAGES, "options": {"num_predict": "one"}}, False),
        ("/v1/chat/completions", {"messages": MESSAGES, "tools": [WEATHER_TOOL], "max_tokens": 1}, True),
        ("/v1/chat/completions", {"messages": MESSAGES, "top_logprobs": 21}, False),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 1}, True),
        ("/api/detokenize", {"tokens": [-1]}, False),
    ],
)
def test_the_schema_and_the_server_agree(server, description, path, fields, is_valid):
    body = {"model": "thinker", **fields}

    assert build_validator(description, path).is_valid(body) == is_valid
    assert server.http.post(path, json=body).status_code == (200 if is_valid else 400)
