"""Converts Anthropic's messages and their content blocks to chat messages."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import Struct

from puna.errors import UnsupportedError
from puna.message_parts import Part, build_message, decode_image_string
from puna.protocol import Json, Message, ToolCall
from puna.server.schemas.fields import to_json_text
from puna.server.schemas.messages import build_unsupported_content_error, join_parts
from puna.server.schemas.parsing import convert_body

_CALL_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use")
_TYPES_WITHOUT_TEXT = (*_CALL_TYPES, "thinking", "redacted_thinking", "fallback", "tool_addition", "tool_removal")


class BlockSource(Struct):
    type: str = ""
    data: str = ""
    url: str = ""
    content: str | tuple[InputBlock, ...] = ""


class ToolChange(Struct):
    name: str = ""
    definition: Json = {}


class InputBlock(Struct):
    type: str = "text"
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: str | tuple[InputBlock, ...] | Json = ""
    is_error: bool = False
    title: str = ""
    context: str = ""
    url: str = ""
    source: str | BlockSource = ""
    tool_name: str = ""
    tool: ToolChange | None = None

    @property
    def is_result(self) -> bool:
        return self.type.endswith("tool_result")

    def extract_parts(self, field_path: str) -> list[Part]:
        """Return the texts and images of this block, which errors call `field_path`."""
        source = self.source
        match self.type:
            case "text":
                return [self.text]
            case "image" if isinstance(source, BlockSource):
                if source.type == "file":
                    raise UnsupportedError(f"`{field_path}`: puna stores no files. Send a source of type `base64`.")
                return [decode_image_string(source.data or source.url, f"`{field_path}.source`")]
            case "document" if isinstance(source, BlockSource) and source.type in ("text", "content"):
                content_parts = extract_content_parts(source.content, f"{field_path}.source.content")
                return [self.title, self.context, source.data, *content_parts]
            case "search_result" | "web_search_result" | "web_fetch_result" | "compaction":
                origin = source if isinstance(source, str) else ""
                return [self.title, origin, self.url, *extract_content_parts(self.content, f"{field_path}.content")]
            case "tool_reference":
                return [f"The tool {self.tool_name} is available."]
        if self.type not in _TYPES_WITHOUT_TEXT:
            raise build_unsupported_content_error(self.type)
        return []

    def to_result_message(self, field_path: str) -> Message:
        """Chat templates have no error flag, so `is_error` becomes a prefix unless the text has one."""
        parts = [part for part in extract_content_parts(self.content, f"{field_path}.content") if part]
        first_text = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        assert isinstance(first_text, str)
        if self.is_error and not first_text.lstrip().lower().startswith(("error", "<tool_use_error>")):
            first_text = f"Error: {first_text}"
        return build_message("tool", [first_text, *parts], tool_call_id=self.tool_use_id)


def extract_content_parts(content: str | Sequence[InputBlock] | Json, field_path: str) -> list[Part]:
    """Return the parts of `content`. A server tool's structured result, such as a program's output, becomes JSON."""
    if isinstance(content, str):
        return [content]
    if not isinstance(content, dict):
        return [part for index, block in enumerate(content) for part in block.extract_parts(f"{field_path}[{index}]")]
    if content.get("type") in ("web_fetch_result", "document"):
        return convert_body(content, InputBlock).extract_parts(field_path)
    return [to_json_text({key: value for key, value in content.items() if not key.startswith("encrypted_")})]


class InputMessage(Struct):
    role: str
    content: str | tuple[InputBlock, ...] = ""

    @property
    def blocks(self) -> Sequence[InputBlock]:
        return (InputBlock("text", self.content),) if isinstance(self.content, str) else self.content

    def to_messages(self, message_index: int) -> Iterator[Message]:
        """Yield a `tool` message for each result block, and one message for each run of other blocks.

        A user's results come first, since they must follow the calls. A server tool's result stays in position.
        """
        blocks = {f"messages[{message_index}].content[{index}]": block for index, block in enumerate(self.blocks)}
        field_paths = sorted(blocks, key=lambda path: blocks[path].type != "tool_result")
        for is_result, group in groupby(field_paths, lambda path: blocks[path].is_result):
            if is_result:
                yield from (blocks[path].to_result_message(path) for path in group)
                continue
            run_paths = list(group)
            run = [blocks[path] for path in run_paths]
            if any(block.tool is None for block in run):
                yield build_message(
                    self.role,
                    (part for path in run_paths for part in blocks[path].extract_parts(path)),
                    thinking=join_parts(block.thinking for block in run),
                    tool_calls=tuple(
                        ToolCall(block.name, block.input, block.id) for block in run if block.type in _CALL_TYPES
                    ),
                )
