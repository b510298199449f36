"""Message content and roles, as several APIs send them."""

import re
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from puna.errors import UnsupportedError
from puna.message_parts import Part, decode_image_string
from puna.protocol import Message

# Claude Code starts its system prompt with this line. Its values change between requests, and mean nothing to a model.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:(?: *[\w.-]+=[^;\s]*;?)*\s*", re.MULTILINE)


def build_unsupported_content_error(content_type: str) -> UnsupportedError:
    return UnsupportedError(
        f"content of type `{content_type}` is not supported here: puna accepts text, and images in messages. Remove it."
    )


def normalize_messages(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Lowercase roles, map `developer` to `system`, and fill each tool result's `tool_name` from its call id.

    Known per-request nonces are removed from system messages, since they would invalidate the prefix cache.
    """
    tool_names_by_id: dict[str, str] = {}
    normalized = []
    for message in messages:
        tool_names_by_id.update((tool_call.id, tool_call.name) for tool_call in message.tool_calls if tool_call.id)
        role = "system" if message.role.lower() == "developer" else message.role.lower()
        is_system_text = role == "system" and not message.images
        content = _BILLING_HEADER.sub("", message.content) if is_system_text else message.content
        if message.content and not content:
            continue
        tool_name = message.tool_name or tool_names_by_id.get(message.tool_call_id, "")
        normalized.append(replace(message, role=role, content=content, tool_name=tool_name))
    return tuple(normalized)


def join_parts(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


class ImageUrl(Struct):
    url: str = ""


class ContentPart(Struct, omit_defaults=True):
    type: str = "text"
    text: str = ""
    refusal: str = ""
    image_url: str | ImageUrl = ""


def extract_parts(content: str | Sequence[ContentPart], field_path: str) -> list[Part]:
    """Return the texts and images of `content`, which errors call `field_path`."""
    if isinstance(content, str):
        return [content]
    return [_extract_part(part, f"`{field_path}[{index}].image_url`") for index, part in enumerate(content)]


def _extract_part(part: ContentPart, image_label: str) -> Part:
    if part.type not in ("image_url", "input_image"):
        return extract_text([part])
    return decode_image_string(part.image_url if isinstance(part.image_url, str) else part.image_url.url, image_label)


def extract_text(content: str | Sequence[ContentPart]) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.type not in ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"):
            raise build_unsupported_content_error(part.type)
    return join_parts(part.text or part.refusal for part in content)
