"""Tool calls in every format, parsed by the output parser and validated by `jsonschema`."""

import contextlib
import re
from dataclasses import astuple

import jsonschema
import pytest

from puna.chat import OutputParser, formats
from puna.chat.formats import HARMONY, HERMES, LLAMA3, QWEN_XML, THINK, OutputFormat, ToolCallFormat
from puna.errors import InferenceError, RequestError
from puna.tokenizer.vocabulary import TokenType
from tests.support.constraint_sampler import ConstraintSampler, add_tokens

REPLY_FORMATS = {
    name: OutputFormat(tool_calls=reply_format)
    for name, reply_format in vars(formats).items()
    if isinstance(reply_format, ToolCallFormat)
}
REPLY_FORMATS["HARMONY"] = HARMONY
CLOSERS = ["\n</parameter>", "</arg_value>", "</｜DSML｜parameter>", "<escape>", '<|"|>', "<|end|>"]


def build_tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "unit": {"enum": ["c", "f"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 14},
    },
    "required": ["city", "days"],
}
PLAN = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": r"^[A-Z]\d{2}", "maxLength": 6},
        "steps": {"type": "array", "items": {"$ref": "#/$defs/Step"}, "minItems": 1, "maxItems": 2},
        "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": [1, {"a": "b"}]}], "items": False},
        "level": {"anyOf": [{"enum": [1, 2.5]}, {"type": "null"}]},
    },
    "required": ["steps", "code"],
    "$defs": {
        "Step": {
            "type": "object",
            "properties": {"done": {"type": "boolean"}, "next": {"$ref": "#/$defs/Step"}},
            "required": ["done"],
        }
    },
}
SCHEMAS = {"get": {"type": "object", "properties": {}}, "get_weather": WEATHER, "plan": PLAN}
TOOLS = [build_tool(name, schema) for name, schema in SCHEMAS.items()]


@pytest.fixture(scope="module")
def control_token_sampler(sampler):
    """A vocabulary in which the formats' markers are control tokens, as they are in their own models."""
    text = repr([astuple(reply_format) for reply_format in REPLY_FORMATS.values()])
    names = re.findall(r"<[|｜][^<>]*?[|｜]>|\[[A-Z_]+\]|<\|tool_call>|<tool_call\|>|｜DSML｜|<escape>", text)
    return ConstraintSampler(add_tokens(sampler.tokenizer, names, TokenType.CONTROL))


def sample_replies(sampler, reply_format, tools, seed_count, **choice):
    constraints = [
        sampler.build_constraint(None, reply_format, tools, mode="required", **choice) for _ in range(seed_count)
    ]
    outputs = [sampler.sample_output(constraint, seed, closers=CLOSERS) for seed, constraint in enumerate(constraints)]
    return [
        OutputParser(reply_format, tools).finish(output.data.decode(errors="replace"))
        for output in outputs
        if output.stopped
    ]


@pytest.mark.parametrize(("strict", "markers_are_tokens"), [(False, True), (True, True), (False, False)])
@pytest.mark.parametrize("name", REPLY_FORMATS)
def test_required_calls_parse_and_are_valid(sampler, control_token_sampler, name, strict, markers_are_tokens):
    sampler = control_token_sampler if markers_are_tokens else sampler
    tools = [build_tool(*item, strict=strict) for item in SCHEMAS.items()]
    replies = [
        reply
        for tool_name in (None, *SCHEMAS)
        for reply in sample_replies(sampler, REPLY_FORMATS[name], tools, 3, name=tool_name)
    ]
    assert [reply.content for reply in replies if reply.content or not reply.tool_calls] == []
    calls = [call for reply in replies for call in reply.tool_calls]
    for call in calls:
        jsonschema.validate(call.arguments, SCHEMAS[call.name])
    assert {call.name for call in calls} >= {"get_weather", "plan"}


@pytest.mark.parametrize("name", REPLY_FORMATS)
def test_names_and_keys_may_contain_spaces_and_punctuation(sampler, name):
    arguments = {"page[size]": 1, "dc:title": 2}
    schema = {"properties": {key: {"const": value} for key, value in arguments.items()}, "required": list(arguments)}
    tools = [build_tool(name, schema) for name in ("get", "get weather [€]")]
    for tool_name in ("get", "get weather [€]"):
        (reply,) = sample_replies(sampler, REPLY_FORMATS[name], tools, 1, name=tool_name)
        assert [(call.name, call.arguments) for call in reply.tool_calls] == [(tool_name, arguments)]


@pytest.mark.parametrize("name", ["QWEN_XML", "GLM", "DEEPSEEK_V32"])
def test_a_tagged_json_value_may_contain_its_closing_tag(sampler, name):
    lines = ['say "' + REPLY_FORMATS[name].tool_calls.arguments.after_value.strip()]
    schema = {"properties": {"lines": {"const": lines}}, "required": ["lines"]}
    (reply,) = sample_replies(sampler, REPLY_FORMATS[name], [build_tool("write", schema)], 1, name="write")
    assert [call.arguments for call in reply.tool_calls] == [{"lines": lines}]


def test_a_named_choice_gives_one_call_to_that_tool(sampler):
    replies = sample_replies(sampler, REPLY_FORMATS["HERMES"], TOOLS, 6, name="plan")
    assert [[call.name for call in reply.tool_calls] for reply in replies] == [["plan"]] * 6


def format_hermes_call(arguments, name="get_weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def test_text_is_unconstrained_until_a_call_starts(sampler):
    constraint = sampler.build_constraint(None, OutputFormat(tool_calls=HERMES, thinking=THINK), TOOLS)
    call = format_hermes_call('{"city": "Oslo", "days": 2}')
    assert constraint.compute_masks() == [None]
    assert constraint.may_stop
    for text in (
        "No <tool> is needed.",
        f"Let me see. {call}",
        f"{call}\n{call}",
        f"{call}\n",
        f" <think>{format_hermes_call('x')}</think>{call}",
    ):
        assert sampler.accepts_text(constraint, text)
    for text in (
        format_hermes_call("{}", "other"),
        format_hermes_call('{"city": "Oslo"}'),
        call[:-5],
        f"<think></think>{format_hermes_call('x')}",
    ):
        assert not sampler.accepts_text(constraint, text)


def test_parallel_calls_can_be_turned_off(sampler):
    constraint = sampler.build_constraint(None, REPLY_FORMATS["HERMES"], TOOLS, parallel=False)
    assert sampler.accepts_text(constraint, format_hermes_call("{}", "get"))
    assert not sampler.accepts_text(constraint, format_hermes_call("{}", "get") + "\n", must_end=False)


def test_arguments_come_in_any_order_and_once_each(sampler):
    constraint = sampler.build_constraint(None, REPLY_FORMATS["HERMES"], TOOLS)
    assert sampler.accepts_text(constraint, format_hermes_call('{"days": 2, "unit": "c", "city": "Oslo"}'))
    assert not sampler.accepts_text(constraint, format_hermes_call('{"days": 2, "days": 2, "city": "Oslo"}'))
    assert not sampler.accepts_text(constraint, format_hermes_call('{"days": 20, "city": "Oslo"}'))


def test_tagged_text_needs_no_escapes(sampler):
    values = '<parameter=days>\n3\n</parameter>\n<parameter=city>\n"a" <b>\n</c>\n</parameter>\n'
    text = f"<tool_call>\n<function=get_weather>\n{values}</function>\n</tool_call>"
    assert sampler.accepts_text(sampler.build_constraint(None, OutputFormat(tool_calls=QWEN_XML), TOOLS), text)


def test_a_bare_json_call_triggers_only_at_the_start(control_token_sampler):
    constraint = control_token_sampler.build_constraint(None, OutputFormat(tool_calls=LLAMA3), TOOLS)
    for start in ("{", " {", "<|python_tag|>{", '{"type": "function", '):
        assert control_token_sampler.accepts_text(constraint, start + '"name": "get", "parameters": {}}')
        assert not control_token_sampler.accepts_text(constraint, start + '"name": "other", "parameters": {}}')
    assert control_token_sampler.accepts_text(constraint, 'Like this: {"name": "other"}')
    assert control_token_sampler.accepts_text(constraint, '{"answer": 3}')


def test_choice_none_forbids_the_start_of_a_call(control_token_sampler):
    for name in ("HERMES", "MISTRAL", "HARMONY"):
        constraint = control_token_sampler.build_constraint(None, REPLY_FORMATS[name], TOOLS, mode="none")
        reply_format = REPLY_FORMATS[name]
        assert control_token_sampler.accepts_text(constraint, f"{reply_format.before_answer}It is <sunny>.")
        assert not control_token_sampler.accepts_text(constraint, reply_format.tool_calls.trigger, must_end=False)


@pytest.mark.parametrize("name", ["HERMES", "LLAMA3"])
def test_a_reply_format_and_tools_allow_either(sampler, name):
    constraint = sampler.build_constraint(
        ("json_schema", '{"type": "object", "required": ["nap"]}'), REPLY_FORMATS[name], TOOLS
    )
    reply_format = REPLY_FORMATS[name].tool_calls
    assert sampler.accepts_text(
        constraint, f"{reply_format.before_name}get{reply_format.before_arguments}{{}}{reply_format.after_arguments}"
    )
    assert sampler.accepts_text(constraint, '{"nap": 1}')
    assert not sampler.accepts_text(constraint, "Hello")


NONSTANDARD_SCHEMAS = [
    {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
    {"type": "STRING", "format": "telephone", "pattern": "(?=a)", "nullable": True, "required": True},
    {"oneOf": [{"type": "integer"}, {"const": -77}], "not": {"const": -33}},
    {"type": "str", "default": None, "enum": []},
    {"$ref": "#/nowhere"},
    {"$ref": "#/properties/odd"},
    {"type": "integer", "minimum": 3, "maximum": 1},
    {"type": "integer", "enum": ["a"]},
    {"type": "string", "enum": [1]},
    {"type": "string", "enum": ["long"], "maxLength": 2},
    {"type": "array", "items": False, "minItems": 1},
    "a string",
    False,
]


@pytest.mark.parametrize("name", ["HERMES", "QWEN_XML", "GEMMA4"])
def test_non_strict_schemas_are_accepted_and_partially_enforced(control_token_sampler, name):
    for subschema in NONSTANDARD_SCHEMAS:
        schema = {"properties": {"odd": subschema, "n": {"enum": [7]}}, "required": ["n", "odd"]}
        tools = [build_tool("t", schema)]
        calls = []
        for seed in range(3):
            constraint = control_token_sampler.build_constraint(
                None, REPLY_FORMATS[name], tools, mode="required", parallel=False
            )
            with contextlib.suppress(InferenceError):  # a raw string that violates a look-ahead is a dead end
                output = control_token_sampler.sample_output(constraint, seed, closers=CLOSERS)
                calls += OutputParser(REPLY_FORMATS[name], tools).finish(output.text).tool_calls
        assert {call.arguments["n"] for call in calls} == {7}, subschema


@pytest.mark.parametrize("parameters", [{}, [], None, {"type": "object", "properties": []}])
def test_a_tool_may_have_no_parameters(sampler, parameters):
    (reply,) = sample_replies(sampler, REPLY_FORMATS["HERMES"], [build_tool("t", parameters)], 1, name="t")
    assert reply.tool_calls[0].arguments == {}


@pytest.mark.parametrize("name", ["HERMES", "QWEN_XML", "GEMMA4"])
@pytest.mark.parametrize("max_length", [5, 2000, 100_000])
def test_thirty_tools_with_long_strings_compile(control_token_sampler, name, max_length):
    inner = {
        "type": "object",
        "properties": {"text": {"type": "string", "maxLength": max_length}},
        "required": ["text"],
    }
    schemas = {f"tool{n}": {"properties": {f"key{n}": inner}, "required": [f"key{n}"]} for n in range(29)}
    schemas["bare"] = {"type": "object"}
    replies = sample_replies(
        control_token_sampler, REPLY_FORMATS[name], [build_tool(*item) for item in schemas.items()], 4, parallel=False
    )
    for (call,) in (reply.tool_calls for reply in replies):
        jsonschema.validate(call.arguments, schemas[call.name])
    assert replies


def test_a_tool_may_have_more_than_64_arguments(sampler):
    schema = {"properties": {f"k{n}": {"type": "null"} for n in range(100)}, "required": ["k90"]}
    constraint = sampler.build_constraint(None, REPLY_FORMATS["HERMES"], [build_tool("t", schema)])
    assert sampler.accepts_text(constraint, format_hermes_call('{"k99": null, "k62": null, "k90": null}', "t"))
    assert not sampler.accepts_text(constraint, format_hermes_call('{"k99": null}', "t"))


def test_unenforceable_tools_are_rejected_by_name(sampler):
    empty_range = build_tool("t", {"properties": {"a": NONSTANDARD_SCHEMAS[6]}}, strict=True)
    with pytest.raises(RequestError, match=r"tool 't'.*`maximum` at #/properties/a"):
        sampler.build_constraint(None, REPLY_FORMATS["HERMES"], [empty_range])
    with pytest.raises(RequestError, match="'other', which is not among"):
        sampler.build_constraint(None, REPLY_FORMATS["HERMES"], TOOLS, mode="required", name="other")
    with pytest.raises(RequestError, match="no tool is offered"):
        sampler.build_constraint(mode="required")
