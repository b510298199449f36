"""Malformed tool-call arguments end the parse. It runs on the engine thread, so a loop would hang every request."""

import pytest

from puna.chat import OutputParser, formats

CALL_FORMAT = next(
    value
    for value in vars(formats).values()
    if isinstance(value, formats.ToolCallFormat) and isinstance(value.arguments, formats.QuotedArguments)
)
TOOLS = ({"type": "function", "function": {"name": "save", "parameters": {}}},)


@pytest.mark.parametrize("arguments", ["{a:[b:1]}", "{a:[:]}", "{a:[1,[2] :3]}"])
def test_key_inside_an_array_is_returned_as_text(arguments):
    text = f"{CALL_FORMAT.opener}{CALL_FORMAT.before_name}save{arguments}{CALL_FORMAT.closer}"

    delta = OutputParser(formats.OutputFormat(tool_calls=CALL_FORMAT), TOOLS).finish(text)

    assert (delta.content, delta.tool_calls) == (text, ())
