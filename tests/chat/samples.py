"""Sample chats and tools, and their reference rendering by transformers."""

from puna.protocol import Message, ToolCall


def make_tool(name, **properties):
    parameters = {"type": "object", "required": list(properties)[:1], "properties": properties}
    return {"type": "function", "function": {"name": name, "description": f"Runs {name}.", "parameters": parameters}}


def make_property(json_type, **overrides):
    return {"type": json_type, "description": f"A <b> {json_type}.", **overrides}


TOOLS = (
    make_tool("weather", city=make_property("string"), days=make_property("integer"), metric=make_property("boolean")),
    make_tool("write", text=make_property("string"), lines=make_property("array", items={"type": "number"})),
)
WEATHER_CALL = ToolCall("weather", {"city": "Zürich", "days": 3, "metric": True}, "a1b2c3d4e")
WRITE_CALL = ToolCall("write", {"lines": [1, 2.5], "text": 'def f():\n    return {"a": [1]} } "\\'}, "f5g6h7i8j")

SYSTEM = Message("system", "Be brief.")
QUESTION = Message("user", " Why is 2 < 3 & 語 {{ so }}?\n")
ANSWER = Message("assistant", "It just is.")
FOLLOW_UP = Message("user", "Really?")
WEATHER_RESULT = Message("tool", '{"high": 21}', tool_name="weather", tool_call_id=WEATHER_CALL.id)
WRITE_RESULT = Message("tool", "done", tool_name="write", tool_call_id=WRITE_CALL.id)

CHATS = {
    "question": ((QUESTION,), ()),
    "system": ((SYSTEM, QUESTION), ()),
    "turns": ((SYSTEM, QUESTION, ANSWER, FOLLOW_UP), ()),
    "thought": ((QUESTION, Message("assistant", "It just is.", "Let me see."), FOLLOW_UP), ()),
    "inline thought": ((QUESTION, Message("assistant", "<think>\nHm.\n</think>\n\nIt is."), FOLLOW_UP), ()),
    "offer": ((QUESTION,), TOOLS),
    "result": ((SYSTEM, QUESTION, Message("assistant", "", "I need it.", (WEATHER_CALL,)), WEATHER_RESULT), TOOLS),
    "results": (
        (
            QUESTION,
            Message("assistant", tool_calls=(WEATHER_CALL, WRITE_CALL)),
            WEATHER_RESULT,
            WRITE_RESULT,
            ANSWER,
            FOLLOW_UP,
        ),
        TOOLS,
    ),
}


def to_dict(message):
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    optional = {
        "reasoning_content": message.thinking,
        "thinking": message.thinking,
        "reasoning": message.thinking,
        "tool_calls": calls,
        "name": message.tool_name,
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.role, "content": message.content} | {key: item for key, item in optional.items() if item}


def render_with_transformers(source, messages, tools=(), think=None, **overrides):
    from transformers.utils.chat_template_utils import render_jinja_template

    switches = {} if think is None else {"enable_thinking": think, "thinking": think}
    settings = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"} | switches | overrides
    chats = [[to_dict(message) for message in messages]]
    return render_jinja_template(chats, list(tools) or None, chat_template=source, **settings)[0][0]


def parse_output(parser, text, chunk_size=None):
    """Feed `text` to `parser` in chunks of `chunk_size` characters. Return the thinking, content and tool calls."""
    chunk_size = chunk_size or len(text) or 1
    deltas = [
        *(parser.feed(text[start : start + chunk_size]) for start in range(0, len(text), chunk_size)),
        parser.finish(),
    ]
    calls = [(call.name, call.arguments) for delta in deltas for call in delta.tool_calls]
    return "".join(delta.thinking for delta in deltas), "".join(delta.content for delta in deltas), calls
