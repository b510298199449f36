"""Requests in the shapes that coding agents send, read back through the official clients."""

import json

import anthropic
import openai
import pytest

from tests.support.model_store import HELLO, THINKING_TEXT, WEATHER_ARGUMENTS, WEATHER_TOOL, add_model
from tests.support.scripted import write_scripted_directory
from tests.support.server import run_server

HI = [{"role": "user", "content": "Hi"}]
WEATHER = {"type": "function", **WEATHER_TOOL["function"]}
NAMESPACE = {"type": "namespace", "name": "travel", "description": "Trips.", "tools": [WEATHER]}
PATCH_TEXT = '+a "b"\n'
PATCH_GRAMMAR = {"syntax": "regex", "definition": r'\+a "b"\n'}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", **PATCH_GRAMMAR}}
LONG_TEXT = "0123456789" * 9  # one token for each character


def create_response(client, stream, **fields):
    if not stream:
        return client.responses.create(**fields)
    with client.responses.stream(**fields) as events:
        return events.get_final_response()


def count_response_tokens(client, **fields):
    return client.responses.input_tokens.count(model="thinker", **fields).input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_namespaced_call_is_mapped_back(openai_client, stream):
    call = create_response(openai_client, stream, model="caller", input="Hi", tools=[NAMESPACE]).output[-1]

    assert (call.type, call.namespace, call.name) == ("function_call", "travel", "weather")
    assert json.loads(call.arguments) == WEATHER_ARGUMENTS


def test_a_namespaced_call_in_the_history_has_its_flat_name(openai_client):
    call = {"type": "function_call", "call_id": "c", "arguments": "{}"}
    namespaced, flat = ({"namespace": "travel", "name": "weather"}, {"name": "travel__weather"})

    assert count_response_tokens(openai_client, input=[*HI, call | namespaced]) == count_response_tokens(
        openai_client, input=[*HI, call | flat]
    )


def test_tools_with_one_flat_name_are_rejected(openai_client):
    with pytest.raises(openai.BadRequestError, match="travel__weather"):
        count_response_tokens(openai_client, input="Hi", tools=[NAMESPACE, WEATHER | {"name": "travel__weather"}])


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_call_matches_its_grammar_and_can_be_sent_back(openai_client, stream):
    first = create_response(openai_client, stream, model="caller", input="Hi", tools=[PATCH])
    call = first.output[-1]
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": LONG_TEXT}

    token_count = count_response_tokens(openai_client, input=[*HI, call, result], tools=[PATCH])

    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", PATCH_TEXT)
    assert token_count > first.usage.input_tokens + len(PATCH_TEXT + LONG_TEXT)


def test_a_lark_grammar_is_enforced_or_reported(openai_client):
    def create_call(definition):
        tool = PATCH | {"format": {"type": "grammar", "syntax": "lark", "definition": definition}}
        return openai_client.responses.create(model="caller", input="Hi", tools=[tool], max_output_tokens=99)

    enforced = create_call('start: "+a " word LF\nword: /"b"/\n%import common.LF')
    recursive = create_call('start: "(" start? ")"')

    assert enforced.output[-1].input == PATCH_TEXT
    assert "is not enforced" in recursive.tool_warnings[0]


def test_chat_completions_take_custom_tools_and_allowed_tools(openai_client):
    patch = {"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": PATCH_GRAMMAR}}}
    allowed = {"mode": "required", "tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    fields = {"tools": [WEATHER_TOOL, patch], "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}

    first = openai_client.chat.completions.create(model="caller", messages=HI, **fields)
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Done."}
    second = openai_client.chat.completions.create(model="caller", messages=[*HI, message, result], **fields)

    assert message.tool_calls[0].custom.input == PATCH_TEXT
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + len(PATCH_TEXT)


@pytest.mark.parametrize("tool", [WEATHER, PATCH], ids=lambda tool: tool["name"])
def test_only_an_allowed_tool_is_called(openai_client, tool):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": tool["type"], "name": tool["name"]}]}

    response = openai_client.responses.create(model="caller", input="Hi", tools=[WEATHER, PATCH], tool_choice=choice)

    assert response.output[-1].name == tool["name"]
    assert response.tool_choice.to_dict() == choice


def test_a_client_tool_search_loads_tools(openai_client):
    search = {"type": "tool_search", "execution": "client", "parameters": WEATHER["parameters"]}
    call = openai_client.responses.create(model="caller", input="Hi", tools=[search]).output[-1]
    result = {"type": "tool_search_output", "call_id": call.call_id, "tools": [NAMESPACE]}

    second = openai_client.responses.create(model="caller", input=[*HI, call, result])

    assert (call.type, call.arguments) == ("tool_search_call", WEATHER_ARGUMENTS)
    assert second.output[-1].namespace == "travel"


def test_a_server_tool_is_omitted_and_reported(server, openai_client, anthropic_client):
    response = openai_client.responses.create(model="hello", input="Hi", tools=[{"type": "web_search"}])
    message = anthropic_client.messages.create(
        model="hello", messages=HI, max_tokens=9, tools=[{"type": "web_fetch_20250910", "name": "web_fetch"}]
    )

    assert (response.output_text, message.content[0].text) == (HELLO, HELLO)
    for reply, tool_type in ((response, "'web_search'"), (message, "'web_fetch_20250910'")):
        assert tool_type in reply.tool_warnings[0]
        assert reply.tool_warnings[0] in server.log
    with pytest.raises(openai.BadRequestError, match="web_search"):
        openai_client.responses.create(
            model="hello", input="Hi", tools=[{"type": "web_search"}], tool_choice={"type": "web_search"}
        )


@pytest.mark.parametrize(
    "item",
    [
        {"type": "agent_message", "author": "a", "content": [{"type": "input_text", "text": LONG_TEXT}]},
        {"type": "compaction", "encrypted_content": LONG_TEXT},
        {"type": "additional_tools", "role": "developer", "tools": [WEATHER | {"description": LONG_TEXT}]},
    ],
    ids=lambda item: item["type"],
)
def test_the_text_of_an_item_reaches_the_prompt(openai_client, item):
    items = [{"type": "web_search_call", "id": "ws_1"}, item, *HI]

    assert count_response_tokens(openai_client, input=items) > count_response_tokens(openai_client, input=HI) + len(
        LONG_TEXT
    )


TEXT_BLOCKS = [{"type": "text", "text": LONG_TEXT}]
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": LONG_TEXT}}


@pytest.mark.parametrize(
    "block",
    [
        DOCUMENT,
        {"type": "document", "source": {"type": "content", "content": TEXT_BLOCKS}},
        {"type": "search_result", "source": "notes", "title": "Notes", "content": TEXT_BLOCKS},
        {"type": "compaction", "content": LONG_TEXT},
        {"type": "tool_result", "content": [DOCUMENT, {"type": "tool_reference", "tool_name": "read"}]},
        {"type": "web_search_tool_result", "content": [{"type": "web_search_result", "title": LONG_TEXT}]},
        {"type": "web_fetch_tool_result", "content": {"type": "web_fetch_result", "content": DOCUMENT}},
        {"type": "code_execution_tool_result", "content": {"type": "code_execution_result", "stdout": LONG_TEXT}},
        {"type": "server_tool_use", "name": "web_search", "input": {"query": LONG_TEXT}},
        {"type": "tool_addition", "tool": {"definition": {"name": "read", "description": LONG_TEXT}}},
    ],
    ids=lambda block: block["type"],
)
def test_the_text_of_a_block_reaches_the_prompt(anthropic_client, block):
    def count_tokens(*replies):
        messages = [*HI, *replies, *HI]
        return anthropic_client.messages.count_tokens(model="thinker", messages=messages).input_tokens

    assert count_tokens({"role": "assistant", "content": [block]}) > count_tokens() + len(LONG_TEXT)


def test_a_pdf_is_rejected(anthropic_client):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}

    with pytest.raises(anthropic.BadRequestError, match="document"):
        anthropic_client.messages.count_tokens(model="hello", messages=[{"role": "user", "content": [pdf]}])


@pytest.mark.parametrize("separator", ["", "\n\n"])
def test_the_billing_header_is_not_in_the_prompt(server, separator):
    def render_prompt(system):
        messages = [{"role": "system", "content": system}, *HI]
        return server.post("/api/chat", model="hello", messages=messages, _debug_render_only=True)["_debug_info"]

    header = "x-anthropic-billing-header: cc_version=2.1.101.e51; cc_entrypoint=cli; cch=a5145;"

    assert render_prompt(f"{header}{separator}You are Claude Code.") == render_prompt("You are Claude Code.")


def test_reasoning_tokens_are_counted(openai_client, anthropic_client):
    response = openai_client.responses.create(model="thinker", input="Hi", reasoning={"effort": "xhigh"})
    completion = openai_client.chat.completions.create(model="thinker", messages=HI)
    message = anthropic_client.messages.create(model="thinker", messages=HI, max_tokens=20)

    assert response.output[0].summary[0].text.strip() == THINKING_TEXT
    assert response.usage.output_tokens_details.reasoning_tokens == 4  # two tags, and two tokens between them
    assert completion.usage.completion_tokens_details.reasoning_tokens == 4
    assert message.usage.output_tokens_details.thinking_tokens == 4


def test_a_model_that_does_not_think_ignores_the_effort(openai_client):
    response = openai_client.responses.create(model="hello", input="Hi", reasoning={"effort": "high"})

    assert (response.output_text, response.usage.output_tokens_details.reasoning_tokens) == (HELLO, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_stored_items_give_the_same_prompt_as_the_whole_conversation(openai_client, stream):
    first = create_response(openai_client, stream, model="caller", input="Hi", tools=[WEATHER], instructions="Old.")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Sunny"}
    references = [{"type": "item_reference", "id": first.output[0].id}, {"id": first.output[1].id}]
    expected = count_response_tokens(openai_client, input=[*HI, *first.output, result])

    second = openai_client.responses.create(model="thinker", previous_response_id=first.id, input=[result])

    assert second.usage.input_tokens == expected
    assert count_response_tokens(openai_client, input=[*HI, *references, result]) == expected
    assert count_response_tokens(openai_client, previous_response_id=second.id, input=HI) == count_response_tokens(
        openai_client, input=[*HI, *first.output, result, *second.output, *HI]
    )


def test_a_response_is_private_to_its_key_and_not_kept_without_store(tmp_path, store):
    with run_server(tmp_path, PUNA_MODELS=store, PUNA_API_KEY="first,second") as server:

        def post_response(key, **fields):
            body = {"model": "hello", "input": "Hi"} | fields
            return server.http.post("/v1/responses", json=body, headers={"x-api-key": key})

        stored = post_response("first").json()
        unstored = post_response("first", store=False).json()

        assert post_response("first", previous_response_id=stored["id"]).status_code == 200
        assert post_response("second", previous_response_id=stored["id"]).status_code == 400
        assert post_response("second", input=[{"id": stored["output"][0]["id"]}]).status_code == 400
        assert post_response("first", previous_response_id=unstored["id"]).status_code == 400


def test_compaction_replaces_the_replies_with_a_summary(openai_client):
    conversation = [*HI, {"role": "assistant", "content": LONG_TEXT * 3}]

    compacted = openai_client.responses.compact(model="thinker", input=conversation)
    user_message, summary = compacted.output

    assert (user_message.content[0].text, summary.type, summary.encrypted_content) == ("Hi", "compaction", HELLO)
    token_count = count_response_tokens(openai_client, input=compacted.to_dict(warnings=False)["output"])
    assert count_response_tokens(openai_client, previous_response_id=compacted.id) == token_count
    assert token_count < count_response_tokens(openai_client, input=conversation)


def test_a_compaction_trigger_streams_one_compaction_item(openai_client):
    events = openai_client.responses.create(model="thinker", input=[*HI, {"type": "compaction_trigger"}], stream=True)

    [item] = [event.item for event in events if event.type == "response.output_item.done"]

    assert (item.type, item.encrypted_content) == ("compaction", HELLO)


def test_a_truncated_summary_is_an_error(openai_client):
    with pytest.raises(openai.BadRequestError, match="summary"):
        openai_client.responses.compact(model="hello", input="Hi", extra_body={"max_output_tokens": 2})


def test_ollama_fields_describe_thinking_the_context_and_the_cache(server, store, tmp_path):
    template = (
        "{% if reasoning_effort == 'xhigh' %}12345{% endif %}"
        "{% for message in messages %}{{ message.content }}{% endfor %}{% if enable_thinking %}<think>{% endif %}"
        "{# </think> #}"
    )
    add_model(store, "effort", write_scripted_directory(tmp_path / "effort", ["Hello"], template=template))
    chat = {"model": "effort", "messages": [{"role": "user", "content": LONG_TEXT * 2}], "stream": False}

    description = server.post("/api/show", model="effort", options={"num_ctx": 128})
    default, first, second = (server.post("/api/chat", **chat, think=think) for think in ("low", "max", "max"))
    server.http.request("DELETE", "/api/delete", json={"model": "effort"}).raise_for_status()

    assert description["thinking"] == {"values": [False, "medium", "xhigh"], "default": "medium"}
    assert (description["template_source"], description["serving_context_length"]) == ("gguf_chat_template", 128)
    assert "serving_context_length" not in server.post("/api/show", model="hello")
    assert first["prompt_eval_count"] == default["prompt_eval_count"] + 5
    assert default["prompt_eval_cached_count"] == 0 < second["prompt_eval_cached_count"]
    assert server.http.get("/api/status").json()["cloud"]["disabled"] is True
