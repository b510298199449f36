"""Reads the text for evaluation and calibration: a plain text file, or JSON records in a trainer's format."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import webencodings
from msgspec import Struct, field

from puna.errors import RequestError
from puna.protocol import Json, Message, ToolCall

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_WHITESPACE = re.compile(r"[\s\ufeff]*")  # concatenated files have a byte order mark between records
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
}


@dataclass(frozen=True)
class Document:
    text: str
    location: str  # the file and line, for messages


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    tools: tuple[Json, ...]
    location: str


Record = Document | Chat


class _ContentPart(Struct):
    type: str = "text"
    text: str | None = None


class _Function(Struct):
    name: str
    arguments: Json | str | None = None

    def to_tool_call(self, call_id: str | None = None) -> ToolCall:
        arguments = self.arguments or {}
        return ToolCall(
            self.name, _decode_json(arguments, Json) if isinstance(arguments, str) else arguments, call_id or ""
        )


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Turn(Struct):
    """A message with OpenAI's keys, or with ShareGPT's `from` and `value`."""

    role: str | None = None
    content: str | list[_ContentPart] | None = None
    speaker: str | None = field(default=None, name="from")
    value: str | None = None
    thinking: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def to_message(self) -> Message:
        speaker = (self.role or self.speaker or "").lower()
        if speaker not in _ROLES:
            raise ValueError(f"a message has the role {speaker!r:.40}. Use system, user, assistant or tool")
        content = self.value if self.content is None else self.content
        if content is None and not self.tool_calls:
            raise ValueError(f"a message from {speaker} has no `content` or `value`. Add its text")
        if isinstance(content, list):
            if other_type := next((part.type for part in content if part.type != "text"), None):
                raise ValueError(f"a message has content of type {other_type!r:.40}. Keep only text")
            content = "".join(part.text or "" for part in content)
        if speaker == "function_call":
            return Message("assistant", tool_calls=(_decode_json(content or "", _Function).to_tool_call(),))
        return Message(
            _ROLES[speaker],
            content or "",
            self.thinking or self.reasoning_content or "",
            tuple(call.function.to_tool_call(call.id) for call in self.tool_calls or ()),
            tool_name=(self.name or "") if _ROLES[speaker] == "tool" else "",
            tool_call_id=self.tool_call_id or "",
        )


class _Row(Struct):
    """The columns of every supported format. Exports of a table write null for those that a row lacks."""

    messages: list[_Turn] | None = None
    conversations: list[_Turn] | None = None
    system: str | None = None
    tools: list[Json] | str | None = None
    instruction: str | None = None
    input: str | None = None
    output: str | None = None
    history: list[tuple[str, str]] | None = None
    prompt: str | list[_Turn] | None = None
    completion: str | list[_Turn] | None = None
    text: str | None = None

    def to_record(self, location: str) -> Record:
        messages = self._list_messages()
        if messages is None:
            if self.text is None:
                raise ValueError(
                    "the record has no known format. Give it `messages`, `conversations`, `instruction` and "
                    "`output`, `prompt` and `completion`, or `text`"
                )
            return Document(self.text, location)
        if self.system and messages and messages[0].role != "system":
            messages.insert(0, Message("system", self.system))
        if not any(message.role == "assistant" for message in messages[1:]):
            raise ValueError("the chat has no assistant message after a prompt. Add the reply, or remove the record")
        tools = self.tools or []
        return Chat(
            tuple(messages), tuple(_decode_json(tools, list[Json]) if isinstance(tools, str) else tools), location
        )

    def _list_messages(self) -> list[Message] | None:
        if (turns := self.messages or self.conversations) is not None:
            return [turn.to_message() for turn in turns]
        if self.instruction is not None and self.output is not None:
            question = "\n".join(filter(None, (self.instruction, self.input)))
            exchanges = [*(self.history or ()), (question, self.output)]
            return [Message(*turn) for pair in exchanges for turn in zip(("user", "assistant"), pair, strict=True)]
        if self.prompt is not None and self.completion is not None:
            return [*_to_messages(self.prompt, "user"), *_to_messages(self.completion, "assistant")]
        return None


def read_data_file(path: Path) -> list[Record]:
    """Return the records of a JSON or JSON Lines file, or any other file as one document."""
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise RequestError(f"{path}: {path.suffix} files are not supported. Export the records as JSON Lines.")
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", "strict")
    except OSError as error:
        raise RequestError(f"{path}: cannot read it: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{path}, line {line_number}: invalid {error.encoding}. Save it as UTF-8 text.") from None
    text = re.sub(r"\r\n?", "\n", text)
    if "\0" in text:
        line_number = text.count("\n", 0, text.index("\0")) + 1
        raise RequestError(f"{path}, line {line_number}: it contains a NUL character. Save it as UTF-8 text.")
    records: list[Record] = []
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
        records = list(_parse_records(text, path))
    elif text.strip():
        records = [Document(text.strip("\n"), str(path))]
    if not records:
        raise RequestError(f"{path} is empty. Give a file of text, or of chats in JSON Lines.")
    return records


def _parse_records(text: str, path: Path) -> Iterator[Record]:
    line_number = 1
    counted_offset = 0
    try:
        for offset, value in _iterate_json_values(text):
            line_number += text.count("\n", counted_offset, offset)
            counted_offset = offset
            # The round trip rejects unpaired surrogates, which JSON can escape but a tokenizer cannot encode.
            yield msgspec.json.decode(msgspec.json.encode(value), type=_Row).to_record(f"{path}, line {line_number}")
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        raise RequestError(f"{path}, line {error.lineno}: invalid JSON: {reason}. Correct or remove it.") from None
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise RequestError(f"{path}, line {line_number}: invalid record: {error}. Correct or remove it.") from None
    except ValueError as error:
        raise RequestError(f"{path}, line {line_number}: {error}.") from None


def _iterate_json_values(text: str) -> Iterator[tuple[int, object]]:
    """Yield (offset, value) for the elements of a JSON array, or for JSON values that follow each other."""
    decoder = json.JSONDecoder()

    def skip_whitespace(offset: int) -> int:
        match = _WHITESPACE.match(text, offset)
        assert match
        return match.end()

    offset = skip_whitespace(0)
    if text.startswith("[", offset):
        # Parsing the whole array validates its syntax. The loop finds each element's offset.
        for value in json.loads(text):
            offset = skip_whitespace(offset + 1)
            yield offset, value
            offset = skip_whitespace(decoder.raw_decode(text, offset)[1])
        return
    while offset < len(text):
        try:
            value, end_offset = decoder.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            # Report where the record starts, because a truncated one fails only on a later line.
            raise json.JSONDecodeError(error.msg, text, offset) from None
        yield offset, value
        offset = skip_whitespace(end_offset)


def _to_messages(value: str | list[_Turn], role: str) -> list[Message]:
    return [Message(role, value)] if isinstance(value, str) else [turn.to_message() for turn in value]


def _decode_json(text: str, type: Any) -> Any:
    """Decode JSON that a record holds as a string."""
    return msgspec.json.decode(text, type=type)
