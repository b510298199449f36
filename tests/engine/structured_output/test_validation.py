"""Keywords that only the validator enforces, and the exact characters and digits of replies and tool calls."""

import json
import pickle
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import jsonschema
import pytest

import puna
from puna.chat import OutputParser
from puna.chat.formats import GEMMA4, HERMES, LLAMA3, QWEN_XML, OutputFormat
from puna.engine.structured_output.schema import MAX_OPTIONAL_PROPERTIES
from puna.errors import InferenceError, RequestError
from puna.protocol import Done
from puna.server.endpoint import build_json_response
from puna.server.events import serialize_notices
from puna.server.schemas.fields import to_json_text
from tests.support.tiny import write_tiny_gguf

EMAIL = {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]*[a-z]@[a-z]+$"}
DECIMAL = {"type": "string", "pattern": r"^(?![.+-]*$)[+-]?\d*\.?\d*$"}
INTEGER = {"type": "integer"}
INTEGER_SET = {"type": "array", "items": INTEGER, "uniqueItems": True}
OPTIONAL_KEYS = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
NESTED_ID = {"$id": "urn:example:inner", "$defs": {"value": {"const": 2}}, "$ref": "#/$defs/value"}


def build_constraint(sampler, schema):
    return sampler.build_constraint(("json_schema", json.dumps(schema)))


def build_tool_constraint(sampler, call_format, schema, **choice):
    tools = [{"type": "function", "function": {"name": "t", "parameters": schema}}]
    reply_format = OutputFormat(tool_calls=call_format)
    return sampler.build_constraint(None, reply_format, tools, **choice), OutputParser(reply_format, tools)


def build_object_schema(subschema):
    return {"type": "object", "properties": {"v": subschema}, "required": ["v"]}


def get_accepted_prefix(sampler, constraint, text):
    """Sample `text` token by token, as the engine does. Return the text before the first masked or rejected token."""
    accepted = []
    for token in sampler.tokenizer.encode(text):
        if not constraint.compute_forced_tokens() and not sampler.unpack_mask(constraint.compute_masks()[0])[token]:
            break
        if not constraint.verify_token(token):
            break
        constraint.accept_token(token)
        accepted.append(token)
    return sampler.tokenizer.decode(accepted)


@pytest.mark.parametrize(
    ("subschema", "texts"),
    [
        (INTEGER_SET, ["[1, 12]", "[1, 1]"]),
        (EMAIL, ['"a.b@c"', '"a..b@c"', '".a@c"']),
        ({"anyOf": [{"type": "number"}, DECIMAL]}, ['"12.50"', "1.5", '"+."']),
        ({"type": "string", "pattern": r"^(.)\1$"}, ['"aa"', '"ab"']),
        ({"type": "string", "pattern": r'^[^"\\]+$'}, [r'"a\nb"', r'"a\"b"', r'"a\\b"', r'"a\u0022"']),
        ({"type": "string", "maxLength": 2}, [r'"\u00f6\ud83d\ude00"', r'"\u00f6\u00f6\u00f6"']),
        ({"type": "string", "pattern": "^[a-zö]+$"}, [r'"malm\u00F6"', r'"malm\u00e4"']),
        ({"type": "string", "format": "topic"}, ['"news"', "1"]),
        ({"type": "string", "format": "date"}, ['"2024-02-29"', '"2000-02-29"', '"2023-02-29"', '"1900-02-29"']),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, list(map(str, [2**63 - 1, 2**63, -(2**63), ~(2**63)]))),
        ({"enum": [2**53 + 1, "x"]}, [str(2**53 + 1), str(2**53), '"x"']),
        ({"type": "number", "minimum": 0.1, "maximum": 0.3}, ["0.1", "0.3", "0.31"]),
        ({"oneOf": [INTEGER, {"type": "number", "minimum": 5}]}, ["4", "5.5", "6"]),
        (INTEGER | {"not": {"const": 3}}, ["31", "3"]),
        (OPTIONAL_KEYS | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, ['{"b": 1}', '{"a": 1}']),
        (OPTIONAL_KEYS | {"dependentRequired": {"b": ["a"]}}, ['{"a": 1, "b": 1}', '{"b": 1}']),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, ['{"a": 1}', '{"ab": 1}']),
        ({"type": "object", "minProperties": 2}, ['{"a": 1, "b": 1}', '{"a": 1}', '{"a": 1, "a": 1}']),
        ({"type": "array", "contains": {"const": 1}}, ["[2, 1]", "[2]"]),
        (NESTED_ID, ["2", "1"]),
    ],
)
def test_acceptance_agrees_with_jsonschema(sampler, subschema, texts):
    schema = build_object_schema(subschema) | {"$defs": {"value": {"const": 1}}}
    oracle = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker(["date"]))
    documents = [f'{{"v": {text}}}' for text in texts]
    expected = [oracle.is_valid(json.loads(document)) for document in documents]
    assert set(expected) == {True, False}
    assert [sampler.accepts_text(build_constraint(sampler, schema), document) for document in documents] == expected


@pytest.mark.parametrize("text", [r"Malm\u00f6", r"\u00fcber \u6f22\u5B57", r"\ud83d\ude00!", r"a:\/\/b", r"C:\\users"])
def test_masks_allow_every_json_escape(sampler, text):
    document = f'{{"{text}": "{text}"}}'
    constraint = build_constraint(sampler, {"type": "object"})
    assert get_accepted_prefix(sampler, constraint, document) == document
    assert constraint.is_finished


@pytest.mark.parametrize("text", [r'"\ud83d"', r'"\ude00"', r'"\ud83d\u0041"', r'"\u00g0"', r'"\q"', "1e999"])
def test_lone_surrogates_bad_escapes_and_overflowing_numbers_are_rejected(sampler, text):
    assert not sampler.accepts_text(build_constraint(sampler, {}), text)


@pytest.mark.parametrize(
    ("subschema", "text", "expected_prefix"),
    [
        ({"anyOf": [INTEGER_SET, {"type": "null"}]}, "[1, 1, 2]", "[1, 1"),
        (EMAIL, '"a..b@c"', '"a'),
        (INTEGER | {"minimum": 2**60, "maximum": 2**60 + 1}, "1152921604", "1152921"),
    ],
)
def test_rejection_happens_while_the_value_can_still_be_corrected(sampler, subschema, text, expected_prefix):
    constraint = build_constraint(sampler, build_object_schema(subschema))
    assert get_accepted_prefix(sampler, constraint, f'{{"v": {text}}}') == f'{{"v": {expected_prefix}'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with puna.load(write_tiny_gguf(tmp_path_factory.mktemp("validation") / "tiny.gguf")) as model:
        yield model


def test_engine_resamples_rejected_tokens(model):
    schema = {"type": "array", "items": {"enum": ["ab", "cd", "ef", "gh"]}, "uniqueItems": True, "minItems": 4}
    for temperature in (0, 1):
        reply = model.chat("Hi", format=schema, temperature=temperature, seed=1)
        assert sorted(json.loads(reply.content)) == ["ab", "cd", "ef", "gh"]


def test_dead_end_is_an_error(model):
    with pytest.raises(InferenceError, match="dead end"):
        model.chat("Hi", format={"type": "boolean", "not": {"type": "boolean"}})


def test_remote_reference_is_not_retrieved(sampler):
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        reference = {"$ref": f"http://127.0.0.1:{server.server_port}/schema.json"}
        for schema in (reference, {"not": reference}):
            with pytest.raises(RequestError, match=r"schema\.json"):
                build_constraint(sampler, schema)
        server.shutdown()
    assert requested_paths == []


@pytest.mark.timeout(60)
def test_exponential_pattern_terminates(sampler):
    constraint = build_constraint(sampler, {"type": "string", "pattern": r"^(?=(a|aa|\1)+b)a*$"})
    assert not sampler.accepts_text(constraint, json.dumps("a" * 200))


CALL_TEMPLATES = {
    HERMES: '<tool_call>\n{"name": "t", "arguments": {"v": %s}}\n</tool_call>',
    QWEN_XML: "<tool_call>\n<function=t>\n<parameter=v>\n%s\n</parameter>\n</function>\n</tool_call>",
    GEMMA4: "<|tool_call>call:t{v:%s}<tool_call|>",
}


@pytest.mark.parametrize("call_format", CALL_TEMPLATES)
def test_tool_arguments_are_validated(sampler, call_format):
    constraint, _ = build_tool_constraint(sampler, call_format, build_object_schema(INTEGER_SET))
    separator = "," if call_format is GEMMA4 else ", "
    calls = [CALL_TEMPLATES[call_format] % f"[1{separator}{item}]" for item in (2, 1)]
    assert [sampler.accepts_text(constraint, call) for call in calls] == [True, False]
    if call_format is not GEMMA4:
        assert get_accepted_prefix(sampler, constraint, calls[1]).endswith("[1, 1")


@pytest.mark.parametrize("call_format", CALL_TEMPLATES)
@pytest.mark.parametrize("number", ["1.10", "0.12345678901234567890123", "1E5", str(2**70 + 1)])
def test_tool_arguments_keep_their_digits(sampler, call_format, number):
    constraint, parser = build_tool_constraint(sampler, call_format, build_object_schema({"type": "number"}))
    text = CALL_TEMPLATES[call_format] % number
    assert sampler.accepts_text(constraint, text)
    (call,) = pickle.loads(pickle.dumps(parser.finish(text))).tool_calls
    expected = f'{{"v":{number}}}'
    assert to_json_text(call.arguments) == expected
    assert build_json_response(call.arguments).body.decode() == expected


@pytest.mark.parametrize(
    ("call_format", "text", "expected"),
    [(HERMES, r'"Malm\u00f6"', "Malmö"), (QWEN_XML, r"C:\users\u00f6", r"C:\users\u00f6")],
)
def test_tool_arguments_keep_their_characters(sampler, call_format, text, expected):
    constraint, parser = build_tool_constraint(sampler, call_format, build_object_schema({"type": "string"}))
    call_text = CALL_TEMPLATES[call_format] % text
    assert get_accepted_prefix(sampler, constraint, call_text) == call_text
    assert parser.finish(call_text).tool_calls[0].arguments == {"v": expected}


def test_call_that_bypasses_the_grammar_is_validated(sampler):
    constraint, parser = build_tool_constraint(sampler, LLAMA3, build_object_schema(INTEGER))
    text = '{"parameters": {"v": "x"}, "name": "t"}'
    assert sampler.accepts_text(constraint, text)
    with pytest.raises(InferenceError, match="tool 't'"):
        constraint.validate_call(parser.finish(text).tool_calls[0])


def test_unenforceable_loose_tool_is_logged_and_reported(sampler, caplog):
    constraint, _ = build_tool_constraint(sampler, HERMES, build_object_schema({"$ref": "#/missing"}))
    (warning,) = constraint.warnings
    assert "tool 't'" in warning
    assert "#/missing" in warning
    assert warning in caplog.text
    assert serialize_notices(Done(reason="stop", tool_warnings=(warning,))) == {"tool_warnings": [warning]}


def test_optional_properties_up_to_the_limit_are_enforced(sampler):
    properties = {f"k{index}": INTEGER for index in range(MAX_OPTIONAL_PROPERTIES)}
    document = '{"k0": 1, "k999": 2}'
    constraint = build_constraint(sampler, {"type": "object", "properties": properties})
    assert get_accepted_prefix(sampler, constraint, document) == document
    with pytest.raises(RequestError, match="optional properties"):
        build_constraint(sampler, {"type": "object", "properties": properties | {"extra": INTEGER}})


def test_recursive_reference_with_sibling_keywords_is_enforced(sampler):
    child = {"type": "object", "anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}
    node = {"properties": {"a": {"$ref": "#/$defs/node", "required": ["b"]}, "b": child}}
    constraint = build_constraint(sampler, {"$ref": "#/$defs/node", "$defs": {"node": node}})
    documents = ['{"a": {"b": {}}}', '{"a": {}}', '{"b": null}']
    assert [sampler.accepts_text(constraint, document) for document in documents] == [True, False, False]
