# ruff: noqa: E501 - a template reads best on one line
"""Streaming parsing of thinking and tool calls, and inference of their formats from templates."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puna.chat import OutputParser, formats
from puna.chat.formats import OutputFormat
from puna.protocol import Message
from tests.chat.samples import QUESTION, TOOLS, WRITE_CALL, make_tool, parse_output

QWEN = OutputFormat(thinking=formats.THINK, tool_calls=formats.HERMES)
LLAMA = OutputFormat(tool_calls=formats.LLAMA3)
XML = OutputFormat(tool_calls=formats.QWEN_XML)
OSLO = ("weather", {"city": "Oslo"})
ARGUMENTS = '{"city": "Oslo"}'
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
WRITE_JSON = json.dumps({"name": "write", "arguments": WRITE_CALL.arguments})

# A tool call in each format. NAME is a placeholder for the tool name.
CALL_SAMPLES = {
    "hermes": (QWEN, '<tool_call>\n{"name": "NAME", "arguments": {"city": "Oslo"}}\n</tool_call>'),
    "qwen xml": (XML, "<tool_call>\n<function=NAME>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"),
    "llama": (LLAMA, '{"name": "NAME", "parameters": {"city": "Oslo"}}'),
    "llama with its tag": (LLAMA, '<|python_tag|>{"type": "function", "name": "NAME", "parameters": {"city": "Oslo"}}'),
    "mistral list": (OutputFormat(tool_calls=formats.MISTRAL_LIST), '[TOOL_CALLS] [{"name": "NAME", "arguments": {"city": "Oslo"}}]'),
    "mistral": (OutputFormat(tool_calls=formats.MISTRAL), '[TOOL_CALLS]NAME[ARGS]{"city": "Oslo"}'),
    "granite": (OutputFormat(tool_calls=formats.GRANITE), '<|tool_call|>[{"arguments": {"city": "Oslo"}, "name": "NAME"}]'),
    "gemma": (OutputFormat(tool_calls=formats.GEMMA4), '<|tool_call>call:NAME{city:<|"|>Oslo<|"|>}<tool_call|>'),
    "functiongemma": (OutputFormat(tool_calls=formats.FUNCTION_GEMMA), "<start_function_call>call:NAME{city:<escape>Oslo<escape>}<end_function_call>"),
    "deepseek": (OutputFormat(tool_calls=formats.DEEPSEEK_V31), '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{"city": "Oslo"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>'),
    "gpt-oss": (formats.HARMONY, '<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{"city": "Oslo"}'),
}  # fmt: skip


def parse_at_every_chunk_size(output_format, text, tools=TOOLS):
    expected = parse_output(OutputParser(output_format, tools), text)
    for size in (1, 2, 7):
        assert parse_output(OutputParser(output_format, tools), text, size) == expected
    return expected


@pytest.mark.parametrize(
    ("output_format", "text", "expected"),
    [
        (QWEN, "<think>\nHm.\n</think>\n\nYes. ", ("Hm.\n", "Yes. ", [])),
        (QWEN, " Plain <think>text</think>", ("", " Plain <think>text</think>", [])),
        (QWEN, "<think>never done </thi", ("never done </thi", "", [])),
        (QWEN, "<thin", ("", "<thin", [])),
        (QWEN, f"<think>a <tool_call>{CALL}</tool_call></think>b", (f"a <tool_call>{CALL}</tool_call>", "b", [])),
        (OutputFormat(thinking=formats.THINK, starts_in_thinking=True), "Hm.</think>Yes.", ("Hm.", "Yes.", [])),
        (OutputFormat(thinking=formats.MISTRAL_THINK), "[THINK]Hm.[/THINK]Yes.", ("Hm.", "Yes.", [])),
        (OutputFormat(thinking=formats.GEMMA4_THINK), "<|channel>thought\nHm.<channel|>Yes.", ("Hm.", "Yes.", [])),
        (OutputFormat(thinking=formats.GRANITE_THINK), "<think>Hm.</think><response>Yes.</response>", ("Hm.", "Yes.", [])),
        (QWEN, f"One moment.\n<tool_call>{CALL}</tool_call>\n<tool_call>{WRITE_JSON}</tool_call>", ("", "One moment.", [OSLO, ("write", WRITE_CALL.arguments)])),
        (QWEN, f"<tool_call>{CALL}</tool_call>\nDone.", ("", "Done.", [OSLO])),
        (QWEN, f"<tool_call>[{CALL}, {CALL}]</tool_call>", ("", "", [OSLO, OSLO])),
        (QWEN, f"<tool_call>{CALL}", ("", "", [OSLO])),
        (QWEN, f"<tool_call>{json.dumps({'name': 'weather', 'arguments': ARGUMENTS})}</tool_call>", ("", "", [OSLO])),
        (QWEN, f'<tool_call>{{"weather": {ARGUMENTS}}}</tool_call>', ("", "", [OSLO])),
        (QWEN, '<tool_call>{"name": "write"}</tool_call>', ("", "", [("write", {})])),
        (QWEN, f"<tool_call>no</tool_call> <tool_call>{CALL}</tool_call>", ("", "<tool_call>no</tool_call>", [OSLO])),
        (LLAMA, f"{CALL}; {CALL}", ("", "", [OSLO, OSLO])),
        (LLAMA, f"Such as {CALL}", ("", f"Such as {CALL}", [])),
        (LLAMA, '{"name": "Ada", "age": 3} is JSON', ("", '{"name": "Ada", "age": 3} is JSON', [])),
        (formats.HARMONY, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.", ("Hm.", "Yes.", [])),
        (formats.HARMONY, f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}", ("", "Wait.", [OSLO])),
        (formats.HARMONY, "No header.", ("", "No header.", [])),
    ],
)  # fmt: skip
def test_parsing_is_independent_of_chunk_boundaries(output_format, text, expected):
    assert parse_at_every_chunk_size(output_format, text) == expected


@pytest.mark.parametrize(("output_format", "text"), CALL_SAMPLES.values(), ids=CALL_SAMPLES)
def test_only_a_complete_call_to_a_defined_tool_is_parsed(output_format, text):
    valid = text.replace("NAME", "weather")
    broken = re.sub(r'(?<=Oslo)(" *\}|\n</parameter>|<[^>]+>\})', " oops", valid)
    truncated = [valid[:length] for length in range(1, valid.index("Oslo") + 5)]

    assert parse_at_every_chunk_size(output_format, valid) == ("", "", [OSLO])
    for reply in (text.replace("NAME", "launch"), broken, *truncated):
        assert parse_at_every_chunk_size(output_format, reply) == ("", reply, [])


@pytest.mark.parametrize(
    "arguments", ['{"days": NaN}', '{"days": 1e999}', '{"city": "\\ud800"}', "[1]", '{"a":' * 3000]
)
def test_invalid_arguments_stay_content(arguments):
    reply = f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>'

    assert parse_output(OutputParser(QWEN, TOOLS), reply) == ("", reply, [])


def test_deeply_nested_arguments_stay_content():
    reply = '<tool_call>{"name": "weather", "arguments": {"a": ' + "[" * 500 + "]" * 500 + "}}</tool_call>"

    assert parse_output(OutputParser(QWEN, TOOLS), reply) == ("", reply, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "42", "42"),
        ({"type": "string"}, ' {"a":\n1} \n', ' {"a":\n1} \n'),
        ({"type": "integer"}, "42", 42),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "7", 7),
        ({"type": "array"}, '[{"a": 1}]', [{"a": 1}]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({}, "some text", "some text"),
    ],
)
def test_a_tagged_argument_takes_the_type_of_its_schema(schema, text, value):
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"

    assert parse_at_every_chunk_size(XML, reply, [make_tool("f", x=schema)]) == ("", "", [("f", {"x": value})])


def test_only_a_partial_marker_is_buffered():
    parser = OutputParser(QWEN, TOOLS)

    assert [parser.feed(text).content for text in ("Hi", ", 1 <", " 2", " <tool", "s>")] == [
        "Hi",
        ", 1",
        " < 2",
        "",
        " <tools>",
    ]


def test_each_call_gets_its_own_id():
    calls = OutputParser(LLAMA, TOOLS).finish(CALL + CALL).tool_calls

    assert len({call.id for call in calls}) == 2
    assert all(re.fullmatch("call_[a-z0-9]{8}", call.id) for call in calls)


FRAGMENTS = sorted({part for _, text in CALL_SAMPLES.values() for part in re.split(r"(<[^<>]+>|\W)", text) if part})


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(
    st.sampled_from(list(CALL_SAMPLES.values())),
    st.integers(0, 130),
    st.integers(0, 9),
    st.lists(st.sampled_from(FRAGMENTS), max_size=3),
)
def test_mutated_call_is_parsed_or_returned_as_content(sample, offset, length, inserted):
    output_format = sample[0]
    text = sample[1].replace("NAME", "weather")
    reply = text[:offset] + "".join(inserted) + text[offset + length :]

    thinking, content, calls = parse_at_every_chunk_size(output_format, reply)

    assert calls or output_format.uses_channels or (thinking, content) == ("", reply)


@pytest.mark.parametrize(
    ("call_template", "reply"),
    [
        ('<call>{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n{{ end }}</call>', f"<call>{CALL}\n{CALL}\n</call>"),
        ('<tool_call>\n{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n{{ end }}</tool_call>', f"<tool_call>\n{CALL}\n{CALL}\n</tool_call>"),
        (' functools[{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}]', f" functools[{CALL}, {CALL}]"),
        ("{{ range .ToolCalls }}<run {{ .Function.Name }}>{{ .Function.Arguments }}</run>{{ end }}", f"<run weather>{ARGUMENTS}</run>" * 2),
        ("{{ range .ToolCalls }}CALL: {{ json .Function }}\n{{ end }}", f"CALL: {CALL}\nCALL: {CALL}"),
        ('{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "parameters": {{ .Function.Arguments }}}{{ end }}', f"{CALL}\n{CALL}"),
        ('[{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}]', f"[{CALL}, {CALL}]"),
        ("TOOL {{ json .ToolCalls }}", f"TOOL [{CALL}, {CALL}]"),
        ("", f"{CALL}{CALL}"),
    ],
)  # fmt: skip
def test_tool_call_format_is_inferred_from_a_go_template(make_chat, call_template, reply):
    source = "{{ .Tools }}{{ range .Messages }}<|{{ .Role }}|>{{ .Content }}{{ if .ToolCalls }}SHOWN{{ end }}<|end|>{{ end }}"
    chat = make_chat(go=source.replace("SHOWN", call_template) + "<|assistant|>")
    prompt = chat.render([QUESTION], TOOLS)

    assert chat.capabilities == ("tools",)
    assert parse_output(prompt.create_parser(), reply, 1) == ("", "", [OSLO, OSLO])
    assert parse_output(prompt.create_parser(), "[1] Plain {text}.", 1) == ("", "[1] Plain {text}.", [])


@pytest.mark.parametrize(
    ("opener", "closer"), [("<why>", "</why>"), ("Let me think:\n", "\nMy answer:\n"), ("((", "))")]
)
def test_thinking_tags_are_inferred_from_a_go_template(make_chat, opener, closer):
    thinking_template = f"{{{{ if .Thinking }}}}{opener}{{{{ .Thinking }}}}{closer}{{{{ end }}}}"
    chat = make_chat(
        go="{{ range .Messages }}<|{{ .Role }}|>\n" + thinking_template + "{{ .Content }}<|end|>{{ end }}<|assistant|>"
    )
    reply = f"{opener}Hm.{closer}Yes."

    thinking, content, _ = parse_output(chat.render([QUESTION]).create_parser(), reply, 1)

    assert (thinking.strip(), content) == ("Hm.", "Yes.")
    assert parse_output(chat.render([QUESTION], think=False).create_parser(), reply) == ("", reply, [])


def test_output_starts_in_thinking_if_the_prompt_opens_the_tag(make_chat):
    chat = make_chat(jinja="{% for m in messages %}{{ m.content.split('</think>')[-1] }}|{% endfor %}<think>\n")
    closed = chat.render([Message("user", "q")], think=False)

    assert parse_output(chat.render([Message("user", "q")]).create_parser(), "Hm.</think>Yes.") == ("Hm.", "Yes.", [])
    assert closed.text.endswith("<think>\n</think>\n\n")
    assert parse_output(closed.create_parser(), "Yes.") == ("", "Yes.", [])


def test_assistant_prefill_keeps_leading_whitespace(make_chat):
    prompt = make_chat(renderer="qwen3.5").render([QUESTION, Message("assistant", "It is")], TOOLS)

    assert prompt.text.endswith("</think>\n\nIt is")
    assert parse_output(prompt.create_parser(), " so.", 1) == ("", " so.", [])
