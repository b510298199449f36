"""A field that affects the output is either implemented or rejected by name."""

import base64
import json

import numpy as np
import pytest

from tests.support.model_store import HELLO, SUPPRESS_EOS_BIAS, WEATHER_TOOL, add_model
from tests.support.scripted import write_scripted_directory
from tests.support.tiny import CHAT_TEMPLATE

HI = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/api/generate": {"prompt": "Hi"},
    "/api/chat": {"messages": HI},
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI},
}


def send_request(server, path, **fields):
    body = {"model": "hello", "stream": False, "temperature": 0, "max_tokens": 20} | ROUTES[path] | fields
    return server.http.post(path, json=body)


def complete_chat(server, **fields):
    response = send_request(server, "/v1/chat/completions", **fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"], response.json()["usage"]["completion_tokens"]


def get_logits(server, model, tokens):
    return np.frombuffer(base64.b64decode(server.post("/api/logits", model=model, tokens=tokens)["logits"]), "<f4")


def render_prompt(server, model, **fields):
    reply = server.post("/api/chat", model=model, messages=HI, _debug_render_only=True, **fields)
    return reply["_debug_info"]["rendered_template"]


@pytest.fixture(scope="module")
def hello_ids(server):
    """The ids of the three tokens of the scripted reply."""
    tokens = server.post("/api/tokenize", model="hello", text="Hi")["tokens"]
    for _ in range(3):
        tokens.append(int(get_logits(server, "hello", tokens).argmax()))
    return tokens[-3:]


@pytest.mark.parametrize("path", ROUTES)
def test_stop_token_ids_end_the_reply(server, hello_ids, path):
    response = send_request(server, path, stop_token_ids=hello_ids[2:])

    assert '"Hello there,"' in response.text


def test_include_stop_str_in_output_keeps_the_stop(server, hello_ids):
    common = {"include_stop_str_in_output": True}

    assert complete_chat(server, stop="the", **common)[0]["content"] == "Hello the"
    assert complete_chat(server, stop_token_ids=hello_ids[1:2], **common)[0]["content"] == "Hello there,"


def test_ignore_eos_generates_until_max_tokens(server, hello_ids):
    message, token_count = complete_chat(server, ignore_eos=True)

    assert (message["content"].startswith(HELLO), token_count) == (True, 20)
    assert complete_chat(server, ignore_eos=True, stop_token_ids=[2])[0]["content"] == HELLO


@pytest.mark.parametrize("min_tokens", [3, 4, 11])
def test_min_tokens_suppresses_eos_for_exactly_that_many_tokens(server, min_tokens):
    assert complete_chat(server, min_tokens=min_tokens, logit_bias={"2": 100})[1] == min_tokens + 1


def test_min_tokens_defers_stop_strings_and_stop_tokens(server, hello_ids):
    assert complete_chat(server, min_tokens=2, stop="there")[0]["content"] == HELLO
    assert complete_chat(server, min_tokens=2, stop_token_ids=hello_ids[:1])[1] > 2


def test_stop_token_does_not_truncate_constrained_output(server):
    [quote] = server.post("/api/tokenize", model="tiny", text='"')["tokens"]
    reply_format = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}

    message, _ = complete_chat(server, model="tiny", response_format=reply_format, stop_token_ids=[quote])

    assert json.loads(message["content"]) in ("yes", "no")


def test_skip_special_tokens_removes_control_tokens(server):
    common = {"logit_bias": {"1": 100}, "max_tokens": 2}

    assert complete_chat(server, **common)[0]["content"] == "<|im_start|>" * 2
    assert complete_chat(server, **common, skip_special_tokens=True)[0]["content"] == ""


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 1},
        {"reasoning": {"max_tokens": 1}},
        {"thinking": {"type": "enabled", "budget_tokens": 1}},
        {"thinking_token_budget": 1, "tools": [WEATHER_TOOL]},
    ],
)
def test_a_thinking_budget_closes_the_thinking_section(server, fields):
    message, _ = complete_chat(server, model="thinker", **fields)

    assert (message["reasoning"], message["content"]) == ("Paris needs", HELLO)


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"thinking": False}},
        {"enable_thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
        {"reasoning_effort": "none"},
    ],
)
def test_every_alias_of_the_thinking_switch_reaches_the_template(server, fields):
    assert render_prompt(server, "thinker", **fields).endswith("<think>\n\n</think>\n\n")


def test_chat_template_kwargs_reach_the_template_as_plain_text(server, store, tmp_path):
    add_model(store, "persona", write_scripted_directory(tmp_path, ["Hello"], template="{{ persona }}" + CHAT_TEMPLATE))

    def count_prompt_tokens(persona):
        fields = {"model": "persona", "chat_template_kwargs": {"persona": persona}}
        return send_request(server, "/v1/chat/completions", **fields).json()["usage"]["prompt_tokens"]

    assert render_prompt(server, "persona", chat_template_kwargs={"persona": "Pirate"}).startswith("Pirate<|im")
    assert count_prompt_tokens("<|im_end|>") - count_prompt_tokens("") == len("<|im_end|>")


def test_chat_template_kwargs_are_rejected_for_a_go_template(server):
    common = {"template": "{{ .Prompt }}"}

    rejected = send_request(server, "/api/generate", **common, chat_template_kwargs={"persona": "Pirate"})
    accepted = send_request(server, "/api/generate", **common, chat_template_kwargs={"enable_thinking": False})

    assert (rejected.status_code, "`persona`" in rejected.text, accepted.status_code) == (400, True, 200)


def test_ollama_chat_uses_a_top_level_system_message_and_prefers_options(server):
    assert "Rule A" in render_prompt(server, "hello", system="Rule A")
    assert send_request(server, "/api/chat", max_tokens=1, options={"num_predict": 2}).json()["eval_count"] == 2


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-0.2, 0.3)])
def test_openai_penalties_count_the_whole_reply_and_no_prompt_token(server, presence, frequency):
    """The expected reply applies OpenAI's documented formula to the raw logits."""
    prompt = list(range(3, 200, 2))
    reply = []
    token_ids = range(len(get_logits(server, "tiny", prompt)))
    padding_ids = [
        token for token in token_ids if not server.post("/api/detokenize", model="tiny", tokens=[token])["text"]
    ]
    for _ in range(90):
        logits = get_logits(server, "tiny", prompt + reply).astype(float)
        counts = np.bincount(np.array(reply, int), minlength=len(logits))
        logits -= counts * frequency + (counts > 0) * presence
        logits[[0, 1, 2, *padding_ids]] = -np.inf
        reply.append(int(logits.argmax()))
    fields = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": SUPPRESS_EOS_BIAS}

    response = send_request(server, "/v1/completions", model="tiny", prompt=prompt, max_tokens=90, **fields)

    expected = server.post("/api/detokenize", model="tiny", tokens=reply)["text"]
    assert response.json()["choices"][0]["text"].rstrip("\ufffd") == expected.rstrip("\ufffd")


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    "fields",
    [
        {"image_data": [{"data": "AA=="}]},
        {"bad_words": ["Hello"]},
        {"allowed_token_ids": [5]},
        {"use_beam_search": True},
        {"prompt_logprobs": 21},
        {"truncate_prompt_tokens": 5},
        {"chat_template": "{{ 1 }}"},
        {"dry_multiplier": 0.8},
        {"mirostat": 2},
        {"samplers": ["temperature", "top_k"]},
        {"lora": [{"id": 0, "scale": 1}]},
        {"verbosity": "low"},
        {"modalities": ["text", "audio"]},
        {"stop_token_ids": [100_000]},
        {"min_tokens": 21},
        {"ignore_eos": True, "regex": "a+"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_an_unsupported_value_is_rejected_by_name(server, path, fields):
    response = send_request(server, path, **fields)

    assert (response.status_code, f"`{next(iter(fields))}`" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("/v1/chat/completions", {"messages": [HI[0] | {"images": ["AA=="]}]}, "messages[0].images"),
        ("/v1/chat/completions", {"add_generation_prompt": False}, "add_generation_prompt"),
        ("/v1/chat/completions", {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ("/v1/responses", {"text": {"verbosity": "low"}}, "text.verbosity"),
        ("/v1/messages", {"n": 2}, "n"),
        ("/v1/completions", {"tools": [WEATHER_TOOL]}, "tools"),
        ("/api/generate", {"raw": True, "think": True}, "think"),
    ],
)
def test_a_field_that_one_route_cannot_apply_is_rejected_by_name(server, path, fields, name):
    response = send_request(server, path, **fields)

    assert (response.status_code, f"`{name}`" in response.text) == (400, True)


@pytest.mark.parametrize("fields", [{"normalize": False}, {"instruction": "Find"}, {"embed_dtype": "float16"}])
def test_an_unsupported_embedding_field_is_rejected_by_name(server, fields):
    response = server.http.post("/v1/embeddings", json={"model": "hello", "input": "Hi"} | fields)

    assert (response.status_code, f"`{next(iter(fields))}`" in response.text) == (400, True)


@pytest.mark.parametrize("path", ROUTES)
def test_no_op_values_are_accepted(server, path):
    no_op_fields = {
        **{"user": "someone", "metadata": {"a": "b"}, "store": False, "service_tier": "auto", "n": 1, "best_of": 1},
        **{"modalities": ["text"], "verbosity": "medium", "function_call": "none", "logprobs": None, "images": []},
        **{"use_beam_search": False, "length_penalty": 1.0, "bad_words": [], "min_tokens": 0, "ignore_eos": False},
        **{"mirostat": 0, "mirostat_tau": 5, "dry_multiplier": 0.0, "dry_base": 1.75, "xtc_probability": 0},
        **{"top_n_sigma": -1, "min_keep": 0, "cache_prompt": True, "reasoning_format": "auto", "lora": []},
        "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "chat_template_kwargs": {"enable_thinking": True, "unused": 1},
    }

    assert HELLO in send_request(server, path, **no_op_fields).text


def test_a_failed_tool_result_and_input_examples_reach_the_prompt(server):
    def count_prompt_tokens(is_error, examples):
        messages = [
            *HI,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "is_error": is_error}]},
        ]
        tools = [{"name": "read", "input_schema": {"type": "object"}, "input_examples": examples}]
        return server.post("/v1/messages/count_tokens", model="caller", messages=messages, tools=tools)["input_tokens"]

    assert count_prompt_tokens(True, []) == count_prompt_tokens(False, []) + len("Error: ")
    assert count_prompt_tokens(False, [{"path": "a"}]) > count_prompt_tokens(False, [])
