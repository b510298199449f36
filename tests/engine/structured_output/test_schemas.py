"""Outputs constrained to JSON Schemas, validated by `jsonschema`."""

import contextlib
import datetime
import enum
import json
import random
import re
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import UUID4, AnyUrl, BaseModel, ConfigDict, Field, create_model

import puna
from puna.errors import InferenceError, RequestError
from tests.support.tiny import write_tiny_gguf


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    good: bool = True


class Tree(BaseModel):
    label: str
    children: list[Tree] = []


class Chain(BaseModel):
    model_config = ConfigDict(extra="forbid")
    value: float
    rest: Chain | None


FIELD_TYPES = [
    *(str, int, float, bool, None, Any, Colour, Cat, Tree, Chain, Cat | Dog, int | str, str | None),
    *(datetime.date, datetime.datetime, datetime.time, uuid.UUID, UUID4, AnyUrl),
    *(list[int], list[Cat], dict[str, int], dict[str, list[bool]], tuple[int, str], tuple[float, ...]),
    Literal["a", "b c", "漢", 3],
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Annotated[str, Field(min_length=2, max_length=7)],
    Annotated[str, Field(pattern=r"^[A-Z]{2}-\d{3}$")],
    Annotated[int, Field(gt=-40, lt=1000, multiple_of=7)],
    Annotated[float, Field(ge=-1.5, le=2.25)],
    Annotated[list[str], Field(min_length=1, max_length=3)],
]
PATTERNS = [r"\d{2}", r"^\w+", r"[a-c]$", r"^\d+\.\w{1,3}$", r"^(ab|c)+$", r"^\W\D\S$", r"^[^\w\s]+$", r"^[\w-.]{2,}$"]


def generate_pydantic_schema(rng):
    fields = {
        f"f{index}": (rng.choice(FIELD_TYPES), rng.choice([..., ..., None])) for index in range(rng.randint(1, 4))
    }
    return create_model("Record", **fields).model_json_schema()


def generate_random_schema(rng, depth=0):
    def generate_subschema():
        return generate_random_schema(rng, depth + 1)

    low = rng.randint(-50, 50)
    leaves = [
        lambda: {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 9)},
        lambda: {"type": "string", "pattern": rng.choice(PATTERNS[:-1])},
        lambda: {"type": "integer", rng.choice(["minimum", "exclusiveMinimum"]): low, "maximum": low + 30},
        lambda: {"type": "number", "minimum": low / 4, "exclusiveMaximum": low / 4 + 3},
        lambda: {"type": rng.sample(["null", "boolean", "integer", "string"], 2)},
        lambda: {"enum": rng.sample([1, 2.5, "x", "é\n", None, True, [1], {"a": 1}], 3)},
        lambda: {"anyOf": [{"type": "null"}, {"$ref": "#"}]} if depth > 1 else {"const": "😀"},
        lambda: {"$ref": "#/$defs/a~1b"},
    ]
    keys = rng.sample(["a", "ab", "b c", 'q"', "ключ", "type"], rng.randint(1, 3))
    branches = [
        lambda: {
            "type": "object",
            "properties": {key: generate_subschema() for key in keys},
            "required": keys[: rng.randint(0, 3)],
        },
        lambda: {"type": "object", "additionalProperties": generate_subschema(), "required": keys[:1]},
        lambda: {"type": "array", "items": generate_subschema(), "minItems": rng.randint(0, 2), "maxItems": 3},
        lambda: {
            "type": "array",
            "prefixItems": [generate_subschema(), generate_subschema()],
            "items": False,
            "minItems": 1,
        },
        lambda: {rng.choice(["anyOf", "oneOf"]): [generate_random_schema(rng, 9) for _ in range(2)]},
        lambda: {
            "allOf": [{"type": "object", "properties": {key: generate_subschema()}, "required": [key]} for key in keys]
        },
        lambda: {"type": "array", "items": generate_subschema(), "uniqueItems": rng.random() < 0.3},
    ]
    schema = rng.choice(branches[:4] if depth == 0 else leaves + branches if depth < 3 else leaves[:6])()
    return schema | {"$defs": {"a/b": rng.choice(leaves[:6])()}} if depth == 0 else schema


def build_constraint(sampler, schema):
    return sampler.build_constraint(("json_schema", json.dumps(schema)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with puna.load(write_tiny_gguf(tmp_path_factory.mktemp("schemas") / "tiny.gguf")) as model:
        yield model


def generate_valid_values(model, schema, seed_count):
    """Sample a random model at temperature 1, with a logit bias toward closing delimiters, and validate."""
    bias = {model.tokenize(character)[0]: 3.5 for character in '"]},'} | {
        model.tokenize(character)[0]: 2.0 for character in "42a"
    }
    settings = {"temperature": 1, "top_k": 0, "top_p": 1, "logit_bias": bias, "num_predict": 600}
    grammar = puna.Grammar("json_schema", json.dumps(schema))
    replies = [model.chat("Hi", grammar=grammar, seed=seed, **settings) for seed in range(seed_count)]
    values = [json.loads(reply.content) for reply in replies if reply.done.reason == "stop"]
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker(["uuid", "ipv4"]))
    for value in values:
        validator.validate(value)
    return values


@pytest.mark.parametrize("generate_schema", [generate_pydantic_schema, generate_random_schema])
def test_varied_schemas_give_valid_replies(model, generate_schema):
    valid_count = 0
    for seed in range(120):
        with contextlib.suppress(InferenceError):  # a dead end, as in a `oneOf` of two equal branches
            valid_count += bool(generate_valid_values(model, generate_schema(random.Random(seed)), 1))
    assert valid_count >= 105  # the others reached the token limit


@pytest.mark.parametrize("pattern", PATTERNS[:-1])
def test_patterns_are_enforced_with_any_anchors_and_classes(model, pattern):
    schema = {"type": "object", "properties": {"s": {"type": "string", "pattern": pattern}}, "required": ["s"]}
    assert generate_valid_values(model, schema, 8)


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("b", "abc"),
        ("^a", "abc"),
        ("c$", "abc"),
        (r"^[\w-.]+$", "a-b.c"),
        (r"^{.*}$", "{x}"),
        (r"^a{,2}\Z", "aa"),
        (r"^[[&&]+$", "[&"),
        (r"^[\w\W]+$", "é "),
        (r"^\<\S+\>$", "<é>"),
    ],
)
def test_pattern_semantics_match_python_and_javascript(sampler, pattern, text):
    assert sampler.accepts_text(
        build_constraint(sampler, {"type": "string", "pattern": pattern}), json.dumps(text, ensure_ascii=False)
    )


@pytest.mark.parametrize(
    ("subschema", "keyword"),
    [
        ({"type": "array", "minItems": 10**6}, "minItems"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "maximum"),
        ({"type": "text"}, "type"),
        ({"enum": []}, "enum"),
        ({"properties": 3}, "properties"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        ({"$ref": "other.json"}, "$ref"),
        ({"$ref": "#/properties/list/items"}, "$ref"),
    ],
)
def test_a_schema_error_names_the_keyword_and_its_pointer(sampler, subschema, keyword):
    schema = {"type": "object", "properties": {"list": {"type": "array", "items": subschema}}}
    with pytest.raises(RequestError, match=re.escape(f"`{keyword}` at #/properties/list/items:")):
        build_constraint(sampler, schema)


def test_a_schema_cannot_turn_enforcement_off(sampler):
    constraint = build_constraint(sampler, {"type": "boolean", "not": {"const": True}, "x-guidance": {"lenient": True}})
    assert [sampler.accepts_text(constraint, text) for text in ("true", "false")] == [False, True]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {}},
        *(
            {"properties": {"a": {"properties": {"b": {"type": "string", "maxLength": max_length}}, "required": ["b"]}}}
            for max_length in (5, 2000, 100_000)
        ),
        {"type": "array", "items": {"type": "integer", "format": "int32"}, "maxItems": 10**6},
        {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a", "unlisted"]},
        {"oneOf": [{"type": "object", "properties": {key: {"type": "null"}}, "required": [key]} for key in "ab"]},
        {"oneOf": [{"type": "integer", "maximum": 0}, {"type": "integer", "exclusiveMinimum": 0}]},
        {"type": "object", "properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"type": "object", "patternProperties": {r"^x\d$": {"type": "null"}}, "additionalProperties": False},
        True,
    ],
)
def test_unusual_schemas_are_enforced(model, schema):
    assert generate_valid_values(model, schema, 6)


def test_early_drafts_keep_their_meaning(sampler):
    number = {"type": "integer", "minimum": 1, "exclusiveMinimum": True}
    schema = {"type": "array", "items": [{"$ref": "#/definitions/n"}], "additionalItems": False}
    constraint = build_constraint(sampler, schema | {"definitions": {"n": number}})
    assert [sampler.accepts_text(constraint, text) for text in ("[2]", "[1]", "[2, 2]")] == [True, False, False]


def test_additional_properties_are_excluded_by_default(sampler):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    assert not sampler.accepts_text(build_constraint(sampler, schema), '{"a": 1, "b": 2}')
    assert sampler.accepts_text(build_constraint(sampler, schema | {"additionalProperties": True}), '{"a": 1, "b": 2}')


def test_whitespace_is_fixed_and_the_reply_ends_when_its_value_closes(sampler):
    for text in ("{\n", '{"a":  ', " {", '{"a": [ '):
        assert not sampler.accepts_text(build_constraint(sampler, {"type": "object"}), text, must_end=False)
    constraint = build_constraint(sampler, {"type": "object"})
    for token in sampler.tokenizer.encode('{"a": [1, "x"]}'):
        assert not constraint.is_finished
        assert not constraint.may_stop
        constraint.accept_token(token)
    assert constraint.is_finished


def test_forced_tokens_match_the_canonical_tokenization(sampler):
    properties = {"customer_name": {"enum": ["Ada", "Bob"]}, "delivery address": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    text = '{"customer_name": "Ada", "delivery address": true}'
    constraint = build_constraint(sampler, schema)
    expected = sampler.tokenizer.encode(text)
    sampled_count = 0
    while expected:
        forced = constraint.compute_forced_tokens()
        sampled_count += not forced
        assert forced == expected[: len(forced)]
        for _ in range(len(forced) or 1):
            constraint.accept_token(expected.pop(0))
    assert sampled_count <= 4


def test_schemas_over_the_limits_are_rejected(sampler):
    deep = {}
    for _ in range(200):
        deep = {"items": deep}
    chain = {"$ref": "#/$defs/0", "$defs": {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(5000)}}
    del chain["$defs"]["4999"]["items"]
    for text, cause in [
        (json.dumps(deep), "levels deep"),
        (json.dumps(chain), "add up"),
        ("[" * 100_000, "not valid"),
        ('{"title": "' + "x" * 10**6 + '"}', "longer than"),
        ("{'a': 1}", "not valid"),
    ]:
        with pytest.raises(RequestError, match=cause):
            sampler.build_constraint(("json_schema", text))
