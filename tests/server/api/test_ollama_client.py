"""Ollama's API, through the official package."""

import json
import math
from datetime import UTC, datetime

import ollama
import pytest

from tests.support.model_store import HELLO, THINKING_TEXT, WEATHER_ARGUMENTS, WEATHER_TOOL
from tests.support.server import wait_until
from tests.support.tiny import write_tiny_gguf

HI = [{"role": "user", "content": "Hi"}]


def get_running_models(client):
    return {model.name: model for model in client.ps().models}


def test_chat_content_and_statistics(ollama_client):
    reply = ollama_client.chat("HELLO", HI)

    assert (reply.model, reply.message.role, reply.message.content) == ("HELLO", "assistant", HELLO)
    assert (reply.done, reply.done_reason, reply.eval_count) == (True, "stop", 4)
    assert reply.total_duration >= reply.prompt_eval_duration + reply.eval_duration > 0


def test_stream_chunks_concatenate_and_only_the_last_is_done(ollama_client):
    chat = list(ollama_client.chat("hello", HI, stream=True))
    generated = list(ollama_client.generate("hello", "Hi", stream=True))

    assert "".join(chunk.message.content for chunk in chat) == "".join(chunk.response for chunk in generated) == HELLO
    for chunks in (chat, generated):
        assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_generate_continues_from_a_context(ollama_client, server):
    get_first_logprob = ollama_client.generate("hello", "One")
    second = ollama_client.generate("hello", "Two", context=get_first_logprob.context)

    text = server.post("/api/detokenize", model="hello", tokens=second.context)["text"]
    assert text.index("One") < text.index(HELLO) < text.index("Two") < text.rindex(HELLO)
    assert ollama_client.generate("hello", "One", raw=True).context is None


def test_stop_strings_and_limits(ollama_client):
    stopped = ollama_client.generate("hello", "Hi", options={"stop": ["re, wo"]})
    truncated = ollama_client.generate("hello", "Hi", options={"num_predict": 2})

    assert (stopped.response, stopped.done_reason) == ("Hello the", "stop")
    assert (truncated.response, truncated.done_reason) == ("Hello there,", "length")
    assert ollama_client.generate("hello", "Hi", options={"num_predict": 0}).response == ""


def test_thinking_is_enabled_by_default_and_separate_from_content(ollama_client):
    chat = ollama_client.chat("thinker", HI)
    generated = ollama_client.generate("thinker", "Hi", think=True)

    assert (chat.message.thinking.strip(), chat.message.content) == (THINKING_TEXT, HELLO)
    assert (generated.thinking.strip(), generated.response) == (THINKING_TEXT, HELLO)


@pytest.mark.parametrize("stream", [False, True])
def test_tool_call_arrives_in_one_chunk(ollama_client, stream):
    reply = ollama_client.chat("caller", HI, tools=[WEATHER_TOOL], stream=stream)
    messages = [chunk.message for chunk in (reply if stream else [reply])]

    (call,) = [call for message in messages for call in message.tool_calls or ()]
    assert (call.function.name, call.function.arguments) == ("weather", WEATHER_ARGUMENTS)
    assert "".join(message.content for message in messages) == ""


def test_unsupported_capability_is_rejected(ollama_client):
    with pytest.raises(ollama.ResponseError, match=r"does not support thinking.*400"):
        ollama_client.chat("hello", HI, think=True)
    with pytest.raises(ollama.ResponseError, match=r"does not support insert.*400"):
        ollama_client.generate("hello", "a", suffix="b")
    with pytest.raises(ollama.ResponseError, match=r"image 1 of 1: unsupported format.*400"):
        ollama_client.generate("hello", "What is this?", images=[b"not a picture"])
    with pytest.raises(ollama.ResponseError, match=r"model 'absent' not found.*404"):
        list(ollama_client.chat("absent", HI, stream=True))


def test_format_is_enforced(ollama_client):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}

    reply = ollama_client.chat("tiny", HI, format=schema | {"additionalProperties": False})

    assert json.loads(reply.message.content) in ({"ok": True}, {"ok": False})


def test_logprobs_are_independent_of_sampling_parameters(ollama_client):
    def get_first_logprob(**options):
        options |= {"num_predict": 1, "seed": 1}
        return ollama_client.generate("tiny", "Hi", logprobs=True, top_logprobs=5, options=options).logprobs[0]

    greedy = get_first_logprob(temperature=0)
    sampled = get_first_logprob(temperature=3, repeat_penalty=2)

    assert greedy.top_logprobs == sampled.top_logprobs
    assert greedy.logprob == greedy.top_logprobs[0].logprob
    assert 0 < sum(math.exp(entry.logprob) for entry in greedy.top_logprobs) < 1


def test_list_and_show(ollama_client):
    listed = next(model for model in ollama_client.list().models if model.model == "caller:latest")
    shown = ollama_client.show("caller")

    assert (len(listed.digest), listed.details.family, listed.details.format) == (64, "llama", "gguf")
    assert set(shown.capabilities) == {"completion", "tools", "thinking"}
    assert shown.modelinfo["llama.context_length"] == 2048


def test_a_model_is_created_copied_loaded_and_deleted(ollama_client, server, tmp_path):
    digest = ollama_client.create_blob(write_tiny_gguf(tmp_path / "model.gguf", seed=7))
    lines = list(ollama_client.create("mine", files={"model.gguf": digest}, stream=True))
    ollama_client.create("team/terse", from_="mine", system="Be terse.", parameters={"num_predict": 3, "seed": 1})
    ollama_client.copy("team/terse", "twin")

    assert [line.status for line in lines[-2:]] == ["writing manifest", "success"]
    assert ollama_client.generate("twin", "Hi").eval_count <= 3
    shown = server.post("/api/chat", model="twin", messages=HI, _debug_render_only=True)
    assert "Be terse." in shown["_debug_info"]["rendered_template"]
    assert "twin:latest" in get_running_models(ollama_client)
    for name in ("twin", "team/terse", "mine"):
        assert ollama_client.delete(name).status == "success"
    assert "twin:latest" not in get_running_models(ollama_client)
    assert server.http.head(f"/api/blobs/{digest}").status_code == 404


def test_keep_alive_controls_unloading(ollama_client):
    def get_remaining_seconds():
        return (get_running_models(ollama_client)["twice:latest"].expires_at - datetime.now(UTC)).total_seconds()

    ollama_client.copy("hello", "twice")
    assert ollama_client.generate("twice", keep_alive="1h30m").done_reason == "load"
    assert 5000 < get_remaining_seconds() <= 5400
    ollama_client.chat("twice", keep_alive=-1)
    assert get_remaining_seconds() > 50 * 365 * 86400
    assert ollama_client.chat("twice", keep_alive=0).done_reason == "unload"
    assert "twice:latest" not in get_running_models(ollama_client)
    ollama_client.generate("twice", "Hi", keep_alive="50ms")
    wait_until(lambda: "twice:latest" not in get_running_models(ollama_client))


def test_no_option_reloads_the_weights(ollama_client, server):
    ollama_client.generate("hello", "Hi")
    loads = server.get_stats()["loads"]

    for options in ({"num_ctx": 128}, {"num_ctx": 2048, "num_batch": 8}, {"num_thread": 2, "use_mmap": False}):
        assert ollama_client.generate("hello", "Hi", options=options).response == HELLO

    assert server.get_stats()["loads"] == loads
