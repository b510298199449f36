"""OpenAI's API, through the official package."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.model_store import HELLO, SUPPRESS_EOS_BIAS, THINKING_TEXT, WEATHER_ARGUMENTS, WEATHER_TOOL

HI = [{"role": "user", "content": "Hi"}]
FLAT_WEATHER = {"type": "function", **WEATHER_TOOL["function"]}
CLOCK = {
    "type": "function",
    "function": {
        "name": "clock",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"zone": {"enum": ["UTC", "CET"]}},
            "required": ["zone"],
            "additionalProperties": False,
        },
    },
}


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    sure: bool


def create_chat_completion(client, stream, **request):
    """Return the final `ChatCompletion`, assembled from chunks if `stream` is true."""
    if not stream:
        return client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
        try:
            return events.get_final_completion()
        except openai.LengthFinishReasonError as truncated:
            return truncated.completion


parametrize_stream = pytest.mark.parametrize("stream", [False, True])


@parametrize_stream
def test_chat(openai_client, stream):
    messages = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]

    reply = create_chat_completion(
        openai_client, stream, model="hello", messages=messages, metadata={"a": "b"}, user="someone"
    )

    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", HELLO, "stop")
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


@parametrize_stream
@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_either_token_limit_stops_the_reply(openai_client, stream, field):
    reply = create_chat_completion(
        openai_client, stream, model="tiny", messages=HI, logit_bias=SUPPRESS_EOS_BIAS, **{field: 5}
    )

    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 5)


def test_max_tokens_is_clamped_to_the_context_length(openai_client):
    limits = {"max_tokens": 10**9, "extra_body": {"num_ctx": 64}}

    reply = create_chat_completion(
        openai_client, False, model="tiny", messages=HI, logit_bias=SUPPRESS_EOS_BIAS, **limits
    )

    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 64)


@parametrize_stream
def test_n_choices_differ_and_are_reproducible_with_a_seed(openai_client, stream):
    def generate_texts():
        reply = create_chat_completion(
            openai_client, stream, model="tiny", messages=HI, n=3, seed=5, max_tokens=12, logit_bias=SUPPRESS_EOS_BIAS
        )
        assert reply.usage.completion_tokens == 36
        return [choice.message.content for choice in reply.choices]

    assert len(set(generate_texts())) == 3
    assert generate_texts() == generate_texts()


def test_logit_bias_forces_a_token(openai_client, server):
    (token,) = server.post("/api/tokenize", model="tiny", text="z")["tokens"]

    reply = create_chat_completion(
        openai_client, False, model="tiny", messages=HI, max_tokens=4, logit_bias={token: 100}, logprobs=True
    )

    assert reply.choices[0].message.content == "zzzz"
    assert all(entry.logprob < -1 and entry.bytes == [122] for entry in reply.choices[0].logprobs.content)


@parametrize_stream
def test_tool_calls(openai_client, stream):
    (choice,) = create_chat_completion(openai_client, stream, model="caller", messages=HI, tools=[WEATHER_TOOL]).choices

    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", WEATHER_ARGUMENTS)
    assert (choice.finish_reason, choice.message.reasoning.strip()) == ("tool_calls", THINKING_TEXT)
    assert call.id.startswith("call_")


@parametrize_stream
def test_tool_choice_is_enforced(openai_client, stream):
    def generate_choice(model, tools, tool_choice):
        request = {"tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": False, "seed": 0}
        return create_chat_completion(openai_client, stream, model=model, messages=HI, **request).choices[0]

    named = generate_choice("thinker", [WEATHER_TOOL, CLOCK], {"type": "function", "function": {"name": "clock"}})
    required = generate_choice("thinker", [CLOCK], "required")
    forbidden = generate_choice("caller", [WEATHER_TOOL], "none")

    for choice in (named, required):
        (call,) = choice.message.tool_calls
        assert (call.function.name, choice.finish_reason) == ("clock", "tool_calls")
        assert json.loads(call.function.arguments) in ({"zone": "UTC"}, {"zone": "CET"})
    assert not forbidden.message.tool_calls
    assert forbidden.finish_reason != "tool_calls"


def test_parse_returns_a_valid_object(openai_client):
    chatted = openai_client.chat.completions.parse(model="tiny", messages=HI, response_format=Verdict)
    responded = openai_client.responses.parse(model="tiny", input="Hi", text_format=Verdict)

    assert isinstance(chatted.choices[0].message.parsed, Verdict)
    assert isinstance(responded.output_parsed, Verdict)


@pytest.mark.parametrize(
    "constraint",
    [
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"structured_outputs": {"regex": "yes|no"}},
        {"structured_outputs": {"grammar": 'start: "yes" | "no"'}},
        {"grammar": '# GBNF\nroot ::= "yes" | "no"'},
        {"guided_choice": ["yes", "no"]},
    ],
)
def test_the_constraint_fields_of_other_servers(openai_client, constraint):
    reply = create_chat_completion(openai_client, False, model="tiny", messages=HI, extra_body=constraint)

    assert reply.choices[0].message.content in ("yes", "no")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_apply_no_template(openai_client, server):
    prompt = "<|im_start|>abc"
    ids = server.post("/api/tokenize", model="hello", text=prompt)["tokens"]

    complete = openai_client.completions.create(model="hello", prompt=prompt, logprobs=2)
    chunks = openai_client.completions.create(model="hello", prompt=ids, stream=True)
    batched = openai_client.completions.create(model="hello", prompt=["a", "b"], echo=True)

    assert complete.usage.prompt_tokens == len(ids) == 4
    assert complete.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == HELLO
    assert complete.choices[0].logprobs.tokens == ["Hello", " there,", " world!"]
    assert complete.choices[0].logprobs.text_offset == [15, 20, 27]
    assert [choice.text for choice in batched.choices] == [f"a{HELLO}", f"b{HELLO}"]


def test_models(openai_client, ollama_client):
    ollama_client.copy("hello", "team/greeter")

    assert {"hello:latest", "team/greeter:latest"} <= {model.id for model in openai_client.models.list()}
    assert openai_client.models.retrieve("team/greeter").owned_by == "team"
    with pytest.raises(openai.NotFoundError, match="absent"):
        openai_client.models.retrieve("absent")


def create_response(client, stream, **request):
    if not stream:
        return client.responses.create(**request)
    with client.responses.stream(**request) as events:
        received = list(events)
    assert [event.sequence_number for event in received] == list(range(len(received)))
    return received[-1].response


@parametrize_stream
def test_responses(openai_client, stream):
    complete = create_response(openai_client, stream, model="thinker", input="Hi", instructions="Be kind.")
    truncated = create_response(openai_client, stream, model="hello", input="Hi", max_output_tokens=1)

    assert (complete.status, complete.output_text, complete.output[0].summary[0].text.strip()) == (
        "completed",
        HELLO,
        THINKING_TEXT,
    )
    assert (truncated.status, truncated.incomplete_details.reason, truncated.output_text) == (
        "incomplete",
        "max_output_tokens",
        "Hello",
    )


@parametrize_stream
def test_responses_output_round_trips_as_input(openai_client, stream):
    first = create_response(openai_client, stream, model="caller", input=HI, tools=[FLAT_WEATHER])
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}

    second = create_response(
        openai_client, False, model="thinker", input=[*HI, *first.output, result], tools=[FLAT_WEATHER]
    )

    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", WEATHER_ARGUMENTS)
    assert second.usage.input_tokens > first.usage.input_tokens + len(call.arguments)


def test_unsupported_field_is_rejected_by_name(openai_client):
    image_messages = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}]}
    ]
    with pytest.raises(openai.BadRequestError, match="image 1 of 1: unsupported format"):
        openai_client.chat.completions.create(model="hello", messages=image_messages)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        openai_client.responses.create(model="hello", input="Hi", previous_response_id="resp_1")
    with pytest.raises(openai.BadRequestError, match="local_shell"):
        openai_client.responses.create(model="caller", input="Hi", tools=[{"type": "local_shell"}])
