"""Each real template's own rendering of a reply must pass the grammar and parse back to that reply."""

import os
import re
from dataclasses import replace

import jsonschema
import pytest

from puna.chat import ChatFormatter, TemplateSources
from puna.engine.structured_output.factory import ConstraintFactory
from puna.errors import PunaError
from puna.protocol import Message, Request, ToolCall, ToolChoice
from tests.chat.conftest import TAG, build_byte_tokenizer
from tests.chat.samples import TOOLS, WEATHER_CALL, WEATHER_RESULT, parse_output, render_with_transformers
from tests.support.constraint_sampler import ConstraintSampler

QUESTION = Message("user", "Is it warm")
WRITE_CALL = ToolCall("write", {"lines": [1, 2.5], "text": "if a < b:\n    f([1], {})"}, "f5g6h7i8j")
REPLIES = {
    "answer": Message("assistant", "It is."),
    "thought": Message("assistant", "It is.", "Let me see."),
    "call": Message("assistant", tool_calls=(WEATHER_CALL,)),
    "thought and call": Message("assistant", "", "Let me see.", (WRITE_CALL,)),
    "answer and call": Message("assistant", "One moment.", "", (WEATHER_CALL,)),
    "two calls": Message("assistant", tool_calls=(WEATHER_CALL, WRITE_CALL)),
}
REFUSALS = {"MiniMax-M3": "writes tool calls in a notation that puna cannot parse"}
UNUSUAL_NOTATIONS = (
    "ByteDance-Seed-OSS",
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "Kimi-K3",
    "meetkai-functionary-medium-v3.2",
    "muse-glimmer",
    "thinkingmachines-Inkling",
    "upstage-Solar-Open-100B",
)
# These move the text before a call: behind the call, into the thinking, or into a message of its own.
MOVES_TEXT_BEFORE_CALL = re.compile("LFM2.5-VL|R1-Distill-Qwen|gemma-4|llm-jp|gpt-oss|muse-spark|Nemotron-Nano-v2")
COHERE_TURN_START = "<|START_OF_TURN_TOKEN|>"  # Command R+ renders no end of turn after a call
# The real vocabularies have these end-of-turn tokens, which do not look like control tokens.
OTHER_CONTROL_TOKEN = re.compile(r"\[e~\[|<seed:eos>|<end_of_sentence>|<SPECIAL_12>|<sep>|</assistant>")


class Model:
    def __init__(self, source):
        self.source = source
        names = TAG.findall(source) + OTHER_CONTROL_TOKEN.findall(source)
        names = [name.format(":opensource") if "{}" in name else name for name in names]
        self.chat = ChatFormatter(build_byte_tokenizer(names), TemplateSources(jinja=source))
        self.factory = ConstraintFactory(self.chat.tokenizer, self.chat.end_ids)

    def render_reply(self, reply):
        """Return a prompt and the output that the template puts after it, or None if the template omits `reply`."""
        think = bool(reply.thinking) if "thinking" in self.chat.capabilities else None
        try:
            text = render_with_transformers(self.source, (QUESTION, reply), TOOLS, think, add_generation_prompt=False)
        except Exception:  # transformers rejects the chat
            return None
        text = text.rpartition(QUESTION.content)[2]
        if not all(part in text for part in (reply.content, reply.thinking, *(call.name for call in reply.tool_calls))):
            return None
        prompt = self.chat.render([QUESTION], TOOLS, think)
        header = prompt.text.rpartition(QUESTION.content)[2]
        if text.startswith(header):
            return prompt, text.removeprefix(header).partition(COHERE_TURN_START)[0]
        # The history has another header than the generation prompt, such as one without the thinking tags.
        output = text.removeprefix(re.sub(r"<[^<>]*$", "", os.path.commonprefix([header, text])))  # noqa: RUF071
        output = output.removeprefix("<|CHATBOT_TOKEN|>").partition(COHERE_TURN_START)[0]
        tags = self.chat.output_format.thinking
        if tags and not reply.thinking:
            output = output.rpartition(tags.closer)[2].lstrip()
        return prompt, output

    def find_fault(self, reply, prompt, output):
        """Return why `output` is not generated and parsed as `reply`, or ""."""
        tokenizer = self.chat.tokenizer
        tokens = tokenizer.encode(output, special=True)
        tokens = tokens[: next((index for index, token in enumerate(tokens) if token in self.chat.end_ids), None)]
        text = b"".join(map(tokenizer.token_bytes, tokens)).decode()
        expected = (reply.thinking, reply.content, [(call.name, call.arguments) for call in reply.tool_calls])
        for chunk_size in (1, None):
            thinking, content, calls = parse_output(prompt.create_parser(), text, chunk_size)
            if (thinking.strip(), content.strip(), calls) != expected:
                return f"{text!r} parses as {(thinking, content, calls)}"
        for mode in ("auto", "required") if reply.tool_calls and not reply.content else ("auto",):
            constraint = self.factory.build_constraint(Request(tools=TOOLS, tool_choice=ToolChoice(mode)), prompt)
            count = constraint.count_allowed_tokens(tokens)
            for token in tokens[:count]:
                constraint.accept_token(token)
            mask = constraint.compute_masks()[0] if count == len(tokens) else [0]
            if mask is not None and not mask[0] >> tokenizer.eos_id & 1:
                return f"the {mode} grammar stops {text!r} after {tokenizer.decode(tokens[:count])[-30:]!r}"
        return ""


@pytest.fixture(scope="module")
def tool_models(real_templates):
    """The models whose template renders tool definitions or tool calls."""
    pattern = re.compile(r"\{[%{][^}]*\b(tools|tool_calls)\b")
    return {
        name: Model(source)
        for name, source in real_templates.items()
        if pattern.search(source) and "firefunction" not in name  # it needs variables that no API sends
    }


def test_rendered_replies_pass_the_grammar_and_parse_back(tool_models):
    faults = []
    checked_count = 0
    for name in sorted(tool_models.keys() - REFUSALS.keys()):
        model = tool_models[name]
        for case, reply in REPLIES.items():
            if case == "answer and call" and MOVES_TEXT_BEFORE_CALL.search(name):
                continue
            try:
                rendering = model.render_reply(reply)
                fault = rendering and model.find_fault(reply, *rendering)
            except PunaError as error:
                rendering = None
                fault = str(error)
            checked_count += rendering is not None
            if fault:
                faults.append(f"{name}, {case}: {fault}")

    assert not faults, "\n".join(faults)
    assert checked_count > 4 * len(tool_models) > 250
    assert len(REFUSALS) <= 0.05 * len(tool_models)


def test_an_earlier_call_and_its_result_reach_the_prompt(tool_models):
    for name in tool_models.keys() - REFUSALS.keys():
        chat = tool_models[name].chat
        text = chat.render([QUESTION, REPLIES["call"], WEATHER_RESULT], TOOLS).text

        assert "tools" in chat.capabilities, name
        assert "Runs write." in text, name
        assert re.search(r"rich.*high", text, re.DOTALL), name


@pytest.mark.parametrize("name", UNUSUAL_NOTATIONS)
def test_whatever_the_grammar_allows_parses_as_a_valid_call(real_templates, name):
    chat = Model(real_templates[name]).chat
    sampler = ConstraintSampler(chat.tokenizer)
    properties = {"unit": {"enum": ["c", "f"]}, "on": {"type": "boolean"}, "count": {"enum": [1, None]}}
    row = {"type": "object", "properties": properties, "required": ["unit", "on"], "additionalProperties": False}
    schema = row | {"properties": properties | {"rows": {"type": "array", "items": row, "maxItems": 2}}}
    tools = [{"type": "function", "function": {"name": "plan", "description": "Plans.", "parameters": schema}}]
    prompt = chat.render([QUESTION], tools, think=False)
    output_format = replace(prompt.output_format, thinking=None)

    for seed in range(4):
        constraint = sampler.build_constraint(None, output_format, tools, mode="required", name="plan")
        output = sampler.sample_output(constraint, seed, limit=2000)
        _, content, calls = parse_output(prompt.create_parser(), output.text)

        assert (content.strip(), len(calls)) == ("", 1), output.text
        jsonschema.validate(calls[0][1], schema)


def test_thinking_tags_follow_the_effort_level(tool_models):
    prompt = tool_models["IFM-K2-Horizon"].chat.render([QUESTION], think="medium")

    assert parse_output(prompt.create_parser(), "Hm.</ifm|think_fast>Yes.") == ("Hm.", "Yes.", [])


@pytest.mark.parametrize(("name", "cause"), REFUSALS.items())
def test_an_unsupported_call_notation_is_refused_with_its_cause(tool_models, name, cause):
    with pytest.raises(PunaError, match=cause):
        tool_models[name].chat.render([QUESTION], TOOLS)
