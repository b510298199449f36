"""Messages and tools in OpenAI's forms give the same prompt as puna's own types."""

import pytest

import puna
from puna.protocol import Message, ToolCall
from tests.support.model_store import WEATHER_TOOL
from tests.support.scripted import TOOLS_TEMPLATE, write_scripted_directory

QUESTION = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = write_scripted_directory(tmp_path_factory.mktemp("model"), ["Hello"], template=TOOLS_TEMPLATE)
    with puna.load(directory) as model:
        yield model


def render_prompt(model, messages, tools):
    reply = model.chat(messages, tools=tools, max_tokens=0, prompt_logprobs=0)
    return b"".join(entry.data for entry in reply.prompt_logprobs).decode()


def build_call_message(arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]}


@pytest.mark.parametrize("arguments", ['{"city": "Rome"}', {"city": "Rome"}])
def test_openai_messages_and_a_bare_tool_render_as_native_ones(model, arguments):
    result = {"role": "tool", "name": "weather", "tool_call_id": "call_1", "content": "Warm"}
    messages = [{"role": "developer", "content": "Be brief."}, QUESTION, build_call_message(arguments), result]
    native_messages = [
        Message("system", "Be brief."),
        Message("user", "Hi"),
        Message("assistant", tool_calls=(ToolCall("weather", {"city": "Rome"}, "call_1"),)),
        Message("tool", "Warm", tool_name="weather", tool_call_id="call_1"),
    ]

    prompt = render_prompt(model, messages, [WEATHER_TOOL["function"]])

    assert prompt == render_prompt(model, native_messages, [WEATHER_TOOL])
    assert '"arguments": {"city": "Rome"}' in prompt


@pytest.mark.parametrize("tool", [{"function": 3}, {"name": "weather", "input_schema": {}}, "weather"])
def test_a_malformed_tool_is_rejected(model, tool):
    with pytest.raises(puna.PunaError, match=r"tools\[1\]"):
        model.chat("Hi", tools=[WEATHER_TOOL, tool])


def test_malformed_call_arguments_are_rejected(model):
    with pytest.raises(puna.PunaError, match=r"messages\[1\].tool_calls\[0\].function.arguments"):
        model.chat([QUESTION, build_call_message("{")])
