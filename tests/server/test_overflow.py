"""An input that exceeds the context is rejected or reported, in the form that each API's clients expect."""

import json
import re
import subprocess

import anthropic
import openai
import pytest
from tokenizers import Tokenizer

from puna.protocol import Done
from puna.server.api.openai.common import ChoicesBody
from puna.server.events import serialize_notices
from tests.support.processes import PUNA_COMMAND

HI = [{"role": "user", "content": "Hi"}]
LONG_MESSAGE = {"role": "user", "content": "x" * 300}
CONVERSATIONS = [[LONG_MESSAGE], [LONG_MESSAGE, {"role": "assistant", "content": "OK"}, *HI]]
SMALL_CONTEXT = {"num_ctx": 128}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("messages", CONVERSATIONS)
def test_openai_routes_reject_overflow_with_the_error_code(openai_client, messages, stream):
    common = {"model": "hello", "stream": stream, "extra_body": SMALL_CONTEXT}
    for create, fields in [
        (openai_client.chat.completions.create, {"messages": messages}),
        (openai_client.responses.create, {"input": messages}),
        (openai_client.completions.create, {"prompt": "x" * 300}),
    ]:
        with pytest.raises(openai.BadRequestError, match="maximum context length is 127 tokens") as exc_info:
            create(**common, **fields)
        assert exc_info.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("messages", CONVERSATIONS)
def test_messages_rejects_overflow_with_the_token_counts(anthropic_client, messages, stream):
    token_count = anthropic_client.messages.count_tokens(model="hello", messages=messages).input_tokens

    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {token_count} tokens > 127 maximum"):
        anthropic_client.messages.create(
            model="hello", messages=messages, max_tokens=2, stream=stream, extra_body=SMALL_CONTEXT
        )


def test_a_prompt_too_long_to_tokenize_has_the_same_wording(server):
    messages = [{"role": "user", "content": "x" * 1_100_000}]

    error = server.http.post("/v1/messages", json={"model": "hello", "messages": messages, "max_tokens": 2}).json()

    token_count, limit = re.match(r"prompt is too long: (\d+) tokens > (\d+)", error["error"]["message"]).groups()
    assert int(token_count) > int(limit)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"truncate": True}),
        ("/v1/messages", {"truncate": True}),
        ("/v1/responses", {"truncation": "auto"}),
        ("/api/chat", {}),
    ],
)
def test_truncation_is_reported(server, path, fields):
    conversation = dict.fromkeys(["messages", "input"], CONVERSATIONS[1])

    reply = server.post(path, model="hello", max_tokens=9, stream=False, **SMALL_CONTEXT, **conversation, **fields)

    assert reply["dropped_messages"] == 2


def test_messages_distinguishes_a_full_context_from_max_tokens(server):
    body = {"model": "hello", "messages": HI, "ignore_eos": True, "num_ctx": 40}

    assert server.post("/v1/messages", **body, max_tokens=100)["stop_reason"] == "model_context_window_exceeded"
    assert server.post("/v1/messages", **body, max_tokens=5)["stop_reason"] == "max_tokens"


def test_every_choice_contributes_to_the_truncation_report():
    done_events = [Done(reason="stop"), Done(reason="length", dropped_tokens=3, out_of_memory=True)]

    assert serialize_notices(done_events[0]) == {}
    assert serialize_notices(done_events[1]) == {"dropped_tokens": 3, "out_of_memory": True}
    assert ChoicesBody().serialize_usage(done_events).items() >= serialize_notices(done_events[1]).items()
    assert ChoicesBody(n=2).serialize_usage(done_events)["out_of_memory"]


@pytest.mark.parametrize("word_count", [300, 20_000, 250_000])
def test_embedding_routes_reject_or_report_truncation(server, openai_client, embedder, download_hub_model, word_count):
    tokenizer = Tokenizer.from_file(f"{download_hub_model('sentence-transformers/all-MiniLM-L6-v2')}/tokenizer.json")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    text = "word " * word_count
    # Above a million characters the count is an estimate.
    expected = pytest.approx(len(tokenizer.encode(text)) - 32, rel=0.01 if len(text) > 1_000_000 else 0)
    common = {"model": embedder, "options": {"num_ctx": 32}}

    with pytest.raises(openai.BadRequestError) as exc_info:
        openai_client.embeddings.create(model=embedder, input=["short", text])

    assert exc_info.value.code == "context_length_exceeded"
    assert server.post("/v1/embeddings", **common, input=text, truncate=True)["dropped_tokens"] == expected
    assert server.post("/api/embed", **common, input=["short", text])["dropped_tokens"] == expected
    assert server.post("/api/embeddings", **common, prompt=text)["dropped_tokens"] == expected
    assert server.http.post("/api/embeddings", json=common | {"prompt": text, "truncate": False}).status_code == 400
    assert "dropped_tokens" not in server.post("/api/embed", **common, input="short")


def test_rerank_reports_truncation(server, reranker):
    body = {"model": reranker, "query": "word", "documents": ["word " * 100]}

    complete = server.post("/api/rerank", **body)
    truncated = server.post("/api/rerank", **body, options={"num_ctx": 32})

    assert "dropped_tokens" not in complete
    assert truncated["dropped_tokens"] == complete["usage"]["total_tokens"] - 32


@pytest.mark.parametrize("host", ["server", "in-process"])
def test_cli_reports_a_truncated_embedding_input(server, embedder, host):
    environment = server.environment | ({} if host == "server" else {"PUNA_HOST": "127.0.0.1:0"})
    command = [*PUNA_COMMAND, "run", embedder, "word " * 100, "--num-ctx", "32"]

    result = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    assert len(json.loads(result.stdout)) == 384
    assert "70 tokens" in result.stderr


@pytest.mark.parametrize(
    ("flags", "name"), [(["--dimensions", "8"], "--dimensions"), (["--raw", "--system", "Be brief."], "system")]
)
def test_cli_rejects_a_flag_that_cannot_apply(server, flags, name):
    command = [*PUNA_COMMAND, "run", "hello", "Hi", *flags]

    result = subprocess.run(command, env=server.environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    assert result.returncode and name in result.stderr
