"""Anthropic's API, through the official package."""

import anthropic
import pytest

from tests.support.model_store import HELLO, THINKING_TEXT, WEATHER_ARGUMENTS, WEATHER_TOOL

HI = [{"role": "user", "content": "Hi"}]
TOOL = {
    "name": "weather",
    "description": "The weather in a city",
    "input_schema": WEATHER_TOOL["function"]["parameters"],
}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["non-streaming", "streaming"])
def send_message(request, anthropic_client):
    def send(model, messages=HI, max_tokens=100, **fields):
        fields |= {"model": model, "messages": messages, "max_tokens": max_tokens}
        if request.param == "non-streaming":
            return anthropic_client.messages.create(**fields)
        with anthropic_client.messages.stream(**fields) as events:
            return events.get_final_message()

    return send


def count_prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def test_message_content_and_usage(send_message, anthropic_client):
    system = [{"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}}]

    reply = send_message("hello", system=system, metadata={"user_id": "someone"})

    assert [(block.type, block.text) for block in reply.content] == [("text", HELLO)]
    assert (reply.stop_reason, reply.usage.output_tokens) == ("end_turn", 4)
    token_count = anthropic_client.messages.count_tokens(model="hello", messages=HI, system=system)
    assert token_count.input_tokens == count_prompt_tokens(reply)


def test_stop_reason(send_message):
    stopped = send_message("hello", stop_sequences=["never", "world"])
    truncated = send_message("hello", max_tokens=1)

    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == (
        "stop_sequence",
        "world",
        "Hello there, ",
    )
    assert (truncated.stop_reason, truncated.content[0].text) == ("max_tokens", "Hello")


def test_thinking_is_a_block_and_is_ignored_where_a_model_has_none(send_message):
    thinking_fields = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "output_config": {"effort": "high"}}

    thinking, text = send_message("thinker", **thinking_fields).content

    assert (thinking.thinking.strip(), text.text) == (THINKING_TEXT, HELLO)
    assert [block.text for block in send_message("hello", **thinking_fields).content] == [HELLO]


def test_tool_use_round_trip(send_message):
    first = send_message("caller", tools=[TOOL])
    tool_use = first.content[-1]
    result = {"type": "tool_result", "tool_use_id": tool_use.id, "content": [{"type": "text", "text": "Sunny"}]}
    history = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]

    second = send_message("thinker", history, tools=[TOOL])

    assert (first.stop_reason, tool_use.type, tool_use.name, tool_use.input) == (
        "tool_use",
        "tool_use",
        "weather",
        WEATHER_ARGUMENTS,
    )
    assert count_prompt_tokens(second) > count_prompt_tokens(first) + len(WEATHER_ARGUMENTS["city"])


def test_errors_map_to_client_exceptions(send_message):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    with pytest.raises(anthropic.NotFoundError, match="absent"):
        send_message("absent")
    with pytest.raises(anthropic.BadRequestError, match="image 1 of 1: unsupported format"):
        send_message("hello", [{"role": "user", "content": [image]}])


def test_models(anthropic_client):
    assert "hello:latest" in {model.display_name for model in anthropic_client.models.list()}
