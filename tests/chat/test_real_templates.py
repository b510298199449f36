"""The official chat templates of published models, from llama.cpp's collection."""

from contextlib import suppress

import pytest

from puna.chat import TemplateError
from puna.chat.conversation import Conversation
from puna.chat.derive_go import derive_go_template
from puna.chat.go.template import GoTemplate
from puna.protocol import Message, ToolCall
from tests.chat.samples import (
    ANSWER,
    CHATS,
    FOLLOW_UP,
    QUESTION,
    SYSTEM,
    TOOLS,
    WEATHER_CALL,
    WRITE_CALL,
    parse_output,
    render_with_transformers,
)

COHERE_BOUNDS = ("<|END_OF_TURN_TOKEN|>", "<|START_OF_TURN_TOKEN|>")
TURN_ENDS = {
    "meta-llama-Llama-3.2-3B-Instruct": "<|eot_id|>",
    "Qwen-Qwen2.5-7B-Instruct": "<|im_end|>",
    "Qwen-Qwen3-0.6B": "<|im_end|>",
    "Qwen3.5-4B": "<|im_end|>",
    "mistralai-Mistral-Nemo-Instruct-2407": "</s>",
    "google-gemma-2-2b-it": "<end_of_turn>",
    "google-gemma-4-31B-it": "<turn|>",
    "microsoft-Phi-3.5-mini-instruct": "<|end|>",
    "ibm-granite-granite-4.0": "<|end_of_text|>",
    "deepseek-ai-DeepSeek-V3.1": "<｜end▁of▁sentence｜>",
}


@pytest.fixture(scope="module")
def chats(real_templates, make_chat):
    return {name: make_chat(jinja=source) for name, source in real_templates.items()}


def test_every_template_renders_as_in_transformers(real_templates, chats):
    compared_count = 0
    mismatches = []
    for name, source in real_templates.items():
        for case, (messages, tools) in CHATS.items():
            for think in (None, True, False):
                expected = None
                with suppress(Exception):  # if transformers rejects the chat, puna may use a fallback variant
                    expected = render_with_transformers(source, messages, tools, think)
                if expected is not None:
                    compared_count += 1
                    if chats[name].template.render(Conversation(messages, tools, think)) != expected:
                        mismatches.append((name, case, think))

    assert mismatches == []
    assert compared_count > 20 * len(real_templates) > 1000


def test_every_tool_template_accepts_loose_schemas_and_tool_history(chats):
    loose = {
        "anything": {},
        "either": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "listed": {"type": ["string", "null"], "enum": ["a", None]},
        "rows": {"type": "array", "items": {"type": "object", "properties": {"n": {"enum": [1, 2]}}}},
        "bare": {"type": "array"},
        "linked": {"$ref": "#"},
    }
    functions = [{"name": "weather", "parameters": {"type": "object", "properties": loose}}, {"name": "none"}]
    functions += [{"name": "empty", "parameters": empty} for empty in ({}, [])]
    tools = [{"type": "function", "function": function} for function in functions]
    call = ToolCall("weather", {"either": 1}, "call_12345678")
    history = [SYSTEM, QUESTION, Message("assistant", "Wait.", "Hm.", (call,))]
    history.append(Message("tool", "qqresult", tool_name="weather", tool_call_id=call.id))
    errors = []
    for name, chat in chats.items():
        try:
            assert "tools" not in chat.capabilities or "qqresult" in chat.render(history, tools).text, name
        except TemplateError as error:
            errors.append(f"{name}: {error}")

    assert not errors, "\n".join(errors)


def test_a_final_assistant_message_is_continued_as_in_transformers(real_templates, chats):
    messages = (QUESTION, Message("assistant", "Because of "))
    for name in TURN_ENDS:
        expected = render_with_transformers(
            real_templates[name], messages, add_generation_prompt=False, continue_final_message=True
        )

        assert chats[name].template.render(Conversation(messages)) == expected, name


def test_user_control_tokens_stay_text_in_every_template(chats):
    for name, chat in chats.items():
        controls = chat.tokenizer.control_ids
        injected = "".join(map(chat.tokenizer.get_token_text, sorted(controls)))

        def encode_control_ids(text, chat=chat, controls=controls):
            ids = chat.encode(chat.render([Message("system", text), Message("user", text)]))
            assert chat.tokenizer.decode(ids).count(text) >= 2
            return [token for token in ids if token in controls]

        # FireFunction and TranslateGemma need fields that no API sends. Text-to-speech templates render no chat.
        if not any(part in name for part in ("firefunction", "translategemma", "-tts")):
            assert encode_control_ids(f"a {injected} b") == encode_control_ids("a plain b"), name


@pytest.mark.parametrize(("name", "end"), TURN_ENDS.items())
def test_turn_end_is_detected_and_go_template_is_derived(real_templates, chats, name, end):
    chat = chats[name]
    messages = (QUESTION, ANSWER, FOLLOW_UP)

    derived = derive_go_template(chat)

    assert chat.tokenizer.get_token_text(chat.turn_end_id) == end
    assert derived.stops == (end,)
    rendered = GoTemplate(derived.template).render(Conversation(messages, think=True))
    assert rendered == render_with_transformers(real_templates[name], messages, think=True)


@pytest.mark.parametrize(
    "name",
    [
        "meta-llama-Llama-3.1-8B-Instruct",
        "meta-llama-Llama-3.2-3B-Instruct",
        "Qwen-Qwen2.5-7B-Instruct",
        "Qwen-Qwen3-0.6B",
        "Qwen3-Coder",
        "Qwen3.5-4B",
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "Mistral-Small-3.2-24B-Instruct-2506",
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "unsloth-mistral-Devstral-Small-2507",
        "google-gemma-4-31B-it",
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        "deepseek-ai-DeepSeek-V3.1",
        "deepseek-ai-DeepSeek-V3.2",
        "deepseek-ai-DeepSeek-V4",
        "llama-cpp-deepseek-r1",
        "openai-gpt-oss-120b",
        "ibm-granite-granite-4.0",
        "CohereForAI-c4ai-command-r-plus-tool_use",
        "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
        "GLM-4.6",
        "GLM-4.7-Flash",
        "NVIDIA-Nemotron-Nano-v2",
        "meetkai-functionary-medium-v3.1",
    ],
)
def test_rendered_tool_calls_round_trip_through_the_parser(chats, name):
    chat = chats[name]
    for calls in ((WEATHER_CALL,), (WRITE_CALL,), (WEATHER_CALL, WRITE_CALL))[
        : 2 if chat.output_format.tool_calls.separator is None else 3
    ]:
        history = (SYSTEM, QUESTION, Message("assistant", tool_calls=calls))
        text = chat.template.render(Conversation(history, TOOLS, think=False, is_complete=True))
        reply = text[text.rindex("語") :]
        reply = reply[
            reply.index(" to=" if chat.output_format.uses_channels else chat.output_format.tool_calls.trigger) :
        ]
        for end in (*map(chat.tokenizer.get_token_text, chat.end_ids), *chat.stop_strings, *COHERE_BOUNDS):
            reply = reply.partition(end)[0]
        prompt = chat.render(history[:2], TOOLS, think=False)

        for size in (1, None):
            assert parse_output(prompt.create_parser(), reply, size) == (
                "",
                "",
                [(call.name, call.arguments) for call in calls],
            )


@pytest.mark.parametrize(
    ("renderer", "name"),
    [("qwen3.5", "Qwen3.5-4B"), ("qwen3-coder", "Qwen3-Coder"), ("gemma4-large", "google-gemma-4-31B-it")],
)
def test_built_in_renderer_matches_the_original_template(real_templates, chats, make_chat, renderer, name):
    chat = make_chat(renderer=renderer)

    assert chat.output_format == chats[name].output_format
    assert chat.capabilities == chats[name].capabilities
    for messages, tools in CHATS.values():
        for think in (True, False):
            expected = render_with_transformers(real_templates[name], messages, tools, think, bos_token="<bos>")
            assert chat.template.render(Conversation(messages, tools, think)) == expected


def test_built_in_json_renderer_matches_qwen(real_templates, make_chat):
    chat = make_chat(renderer="qwen3-vl-instruct")
    for messages, tools in CHATS.values():
        messages = messages if messages[0] == SYSTEM else (SYSTEM, *messages)

        expected = render_with_transformers(real_templates["Qwen-Qwen2.5-7B-Instruct"], messages, tools)

        assert chat.render(messages, tools).text == expected
