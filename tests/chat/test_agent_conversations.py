"""Real templates must render every message of the conversations that coding agents send."""

import pytest

from puna.protocol import Message
from tests.chat.samples import TOOLS, WEATHER_CALL

# The order of roles that each agent sends. `call` is an assistant message with a tool call.
CONVERSATIONS = {
    "codex": "system system user user call tool assistant system user",
    "claude": "system user system call tool user call tool system assistant user",
}
# These are for speech or translation, need variables that no API sends, or are refused for their call notation.
UNUSABLE_NAMES = ("-tts", "translategemma", "firefunction", "MiniMax-M3")
HOISTING_GO_TEMPLATE = (
    "{{ .System }}{{ range .Messages }}{{ if ne .Role `system` }}<{{ .Role }}>{{ .Content }}{{ end }}{{ end }}"
)


def build_messages(roles):
    messages = []
    for index, role in enumerate(roles.split()):
        if role == "call":
            messages.append(Message("assistant", tool_calls=(WEATHER_CALL,)))
        elif role == "tool":
            messages.append(Message(role, f"text{index}.", tool_name=WEATHER_CALL.name, tool_call_id=WEATHER_CALL.id))
        else:
            messages.append(Message(role, f"text{index}."))
    return messages


def test_every_message_is_rendered_in_order(make_chat, real_templates):
    faults = []
    names = [name for name in real_templates if not any(part in name for part in UNUSABLE_NAMES)]
    for name in names:
        chat = make_chat(jinja=real_templates[name])
        for agent, roles in CONVERSATIONS.items():
            messages = build_messages(roles)
            text = chat.render(messages, TOOLS).text
            # Mistral Nemo's template moves the first system message to the last turn.
            offsets = [text.find(message.content) for message in messages if message.content]
            ordered_offsets = offsets[2:] if "Mistral-Nemo" in name else offsets
            if -1 in offsets or ordered_offsets != sorted(ordered_offsets):
                faults.append(f"{name}, {agent}: {offsets}")

    assert not faults, "\n".join(faults)
    assert len(names) > 60


@pytest.mark.parametrize(("tools", "is_prefix_kept"), [(TOOLS, True), ((), False)])
def test_a_late_system_message_keeps_the_prefix_of_a_chat_with_tools(make_chat, tools, is_prefix_kept):
    chat = make_chat(go=HOISTING_GO_TEMPLATE)
    messages = build_messages("system user assistant system user")

    earlier_text = chat.render(messages[:2], tools).text
    text = chat.render(messages, tools).text

    assert text.startswith(earlier_text) == is_prefix_kept
    assert text.count("text3.") == 1
