"""Schemas as lenient clients write them, and strings that the incremental parser receives in pieces."""

import json
import re

import pytest

from puna.engine.structured_output.parse_state import JsonState
from puna.engine.structured_output.validation import SchemaValidator


def build_constraint(sampler, subschema):
    schema = {"type": "object", "properties": {"v": subschema}, "required": ["v"]}
    return sampler.build_constraint(("json_schema", json.dumps(schema)))


def list_acceptance(sampler, subschema, values):
    return [sampler.accepts_text(build_constraint(sampler, subschema), json.dumps({"v": value})) for value in values]


@pytest.mark.parametrize(
    ("pattern", "python_pattern", "texts"),
    [
        (r"^[\w-\.]+@([\w-]+\.)+[\w-]{2,4}$", r"^[\w\-.]+@([\w-]+\.)+[\w-]{2,4}$", ["a-b.c@d.se", "a+b@d.se"]),
        (r"^\d{,3}\Z", None, ["", "123", "1234"]),
        (r"^{{[a-z]+}}$", None, ["{{a}}", "{a}"]),
        (r"^\<a\>$", None, ["<a>", "a"]),
    ],
)
def test_lenient_patterns_match_as_in_python(sampler, pattern, python_pattern, texts):
    expected = [re.search(python_pattern or pattern, text) is not None for text in texts]
    assert set(expected) == {True, False}
    assert list_acceptance(sampler, {"type": "string", "pattern": pattern}, texts) == expected


@pytest.mark.parametrize(
    "subschema",
    [
        {"type": "STRING"},
        {"type": "string", "description": None, "enum": None, "required": None},
        {"type": "string", "required": True},
        {"type": "string", "required": ["a", "a"]},
        {"type": "string", "nullable": True},
    ],
)
def test_nonstandard_spellings_are_enforced(sampler, subschema):
    assert list_acceptance(sampler, subschema, ["a", 1, None]) == [True, False, False]


@pytest.mark.parametrize(
    ("keywords", "valid", "invalid"),
    [
        ({"format": "uri"}, "https://a.se/b?c=1#d", "https://a.se/#b#c"),
        ({"format": "uri"}, "https://a.se?b=1", "https://a.se?b c"),
        ({"format": "uri", "pattern": r"^ftp:\/\/.*"}, "ftp://a.se", "ftp://a b"),
        ({"format": "uri-reference"}, "/a/b", "/a b"),
    ],
)
def test_uri_formats_allow_queries_fragments_and_other_schemes(sampler, keywords, valid, invalid):
    assert list_acceptance(sampler, {"type": "string"} | keywords, [valid, invalid]) == [True, False]


@pytest.mark.parametrize("text", ['a"b', "\\", '\\"', "\\\\", "\x01é"])
def test_string_can_be_split_at_any_byte(text):
    document = json.dumps(text, ensure_ascii=False).encode()
    validator = SchemaValidator({"const": text, "pattern": "^(?!x)"})
    for index in range(len(document)):
        state = JsonState(validator).feed_bytes(document[:index])
        assert not state.is_closed
        assert state.feed_bytes(document[index:]).is_closed
