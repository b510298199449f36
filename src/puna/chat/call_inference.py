"""Infers a `ToolCallFormat` from how a template renders one and two probe calls."""

import re
from dataclasses import replace

from puna.chat.formats import (
    CALL_ID,
    TOOL_NAME,
    ArgumentFormat,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
    ToolCallFormat,
)
from puna.chat.probes import CALLS, TAG, get_common_prefix, get_common_suffix, get_leading_whitespace

_FIRST_NAME, _SECOND_NAME = (call.name for call in CALLS)
_CALL_ID_OR_INDEX = re.compile(r'qqcallid\d|(?<=[:"])\d(?=["<])|(?<="index":)\d')
_JSON_CALL = re.compile(r'(.*?)\{(\s*)"qqkey":\s*"qqtext",.*?"qqmore"\s*\}(.*)', re.DOTALL)
_PYTHON_CALL = re.compile(r"""\(qqkey=(['"])qqtext\1, .*?qqmore\1\)(.*)""", re.DOTALL)
_TAGGED_CALL = re.compile(r"(.*?)qqkey(.+?)qqtext(.+?)qqlist(.+?)\[7, ?([tT])rue\].+?qqmore(.*)", re.DOTALL)


def infer_call_format(text: str) -> ToolCallFormat | None:
    """Return the format of `text`, which is the first probe call or both. Return None for an unknown notation."""
    text = _CALL_ID_OR_INDEX.sub(CALL_ID, text)
    head, _, calls = text.lstrip().partition(_FIRST_NAME)
    first_call, has_second, second_call = calls.partition(_SECOND_NAME)
    last_call = second_call.replace(_SECOND_NAME, TOOL_NAME) if has_second else first_call
    parts = _split_call(last_call.replace(_FIRST_NAME, TOOL_NAME))
    if parts is None:
        return None
    before_arguments, arguments, tail = parts
    call_format = ToolCallFormat(
        trigger=_select_trigger(head),
        triggers_anywhere=bool(TAG.match(head) or head.partition("{")[0].strip("[ \n")),
        before_name=head,
        before_arguments=before_arguments,
        arguments=arguments,
        after_arguments=tail.rstrip(),
        separator=None,
        leading_whitespace=get_leading_whitespace(text),
        trailing_whitespace=tail.removeprefix(tail.rstrip()),
    )
    if not has_second:
        return call_format
    between = first_call.rpartition("qqmore")[2]
    between = between[len(last_call.rpartition("qqmore")[2]) - len(tail) :]
    after_arguments = get_common_prefix(tail.rstrip(), between)
    between = between.removeprefix(after_arguments)
    before_name = get_common_suffix(head, between).lstrip()
    return replace(
        call_format,
        opener=head.removesuffix(before_name),
        before_name=before_name,
        after_arguments=after_arguments,
        separator=between.removesuffix(before_name),
        closer=tail.rstrip().removeprefix(after_arguments),
    )


def _split_call(text: str) -> tuple[str, ArgumentFormat, str] | None:
    """Split the `text` after a tool's name into the text before the arguments, their notation, and the rest."""
    if match := _JSON_CALL.fullmatch(text):
        return match[1], JsonArguments(is_indented=bool(match[2])), match[3]
    if match := _PYTHON_CALL.fullmatch(text):
        return "(", PythonArguments(), ")" + match[2]
    match = _TAGGED_CALL.fullmatch(text)
    if match is None:
        return None
    head, before_text, between, before_json, true_initial, tail = match.groups()
    after_value = get_common_prefix(between, tail)
    before_key = between.removeprefix(after_value)
    if not after_value.strip() or not before_key or not head.endswith(before_key):
        return None
    before_json = before_json.replace("array", CALL_ID)  # the name of the value's type
    arguments = TaggedArguments(before_key, before_text, before_json, after_value, true_initial == "T")
    return head.removesuffix(before_key), arguments, tail.removeprefix(after_value)


def _select_trigger(head: str) -> str:
    """Return the shortest prefix of `head` that is unlikely to occur in an answer."""
    if tag := TAG.match(head):
        return tag[0]
    head = head.partition(CALL_ID)[0]
    return re.split(r"[{\n]", head)[0].rstrip("[ ") or head
