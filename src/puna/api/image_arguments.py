"""Converts the images in the Python API's arguments to encoded bytes at offsets in the text."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict, replace

from puna.errors import RequestError, UnsupportedError
from puna.message_parts import Part, merge_parts, split_parts
from puna.protocol import Image, Message, Request

if TYPE_CHECKING:
    import PIL.Image

type ImageSource = str | os.PathLike[str] | bytes | PIL.Image.Image


def convert_message_images(message: object, field_path: str) -> object:
    """Return `message` with its `images` read, and a list of parts in its `content` merged. Other keys are kept."""
    fields = asdict(message) if isinstance(message, Message) else message
    if not isinstance(fields, Mapping):
        return message
    content = fields.get("content", "")
    sources = _list_sources(fields.get("images"))
    if isinstance(content, list | tuple):
        parts = [_convert_part(part, f"`{field_path}.content[{index}]`") for index, part in enumerate(content)]
    elif isinstance(content, str) and not all(isinstance(source, Image) for source in sources):
        parts = [content]
    else:
        return {**fields, "images": sources}
    text, images = merge_parts([*_read_images(sources, f"{field_path}.images"), *parts])
    return {**fields, "content": text, "images": images}


def add_request_images(request: Request, sources: object) -> Request:
    """Insert the images of the `images` setting before the prompt, or before the last user message's content."""
    images = _read_images(_list_sources(sources), "images")
    if not images:
        return request
    if not request.messages:
        return replace(request, images=tuple(map(Image, images)))
    messages = list(request.messages)
    user_indexes = [index for index, message in enumerate(messages) if message.role == "user"]
    if not user_indexes:
        raise RequestError("`images` belong to the last user message, and `messages` has none. Add one.")
    message = messages[user_indexes[-1]]
    _, merged_images = merge_parts([*images, *split_parts(message.content, message.images)])
    messages[user_indexes[-1]] = replace(message, images=merged_images)
    return replace(request, messages=tuple(messages))


def _list_sources(sources: object) -> list[Any]:
    if isinstance(sources, list | tuple):
        return list(sources)
    return [] if sources is None else [sources]


def _read_images(sources: Sequence[object], field_path: str) -> list[bytes]:
    return [_read_image(source, f"`{field_path}[{index}]`") for index, source in enumerate(sources)]


def _read_image(source: object, label: str) -> bytes:
    from puna.multimodal.image_files import read_image

    return read_image(source.data if isinstance(source, Image) else source, label)


def _convert_part(part: object, label: str) -> Part:
    """A string is text. A dict has the format of transformers or of OpenAI. Any other value is an image."""
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "image", "image": source} | {"type": "image", "path": source} | {"type": "image", "url": source}:
            return _read_image(source, label)
        case {"type": "image_url", "image_url": {"url": source}}:
            return _read_image(source, label)
        case Mapping():
            raise UnsupportedError(
                f'{label} is not supported. Give {{"type": "text", "text": ...}} or {{"type": "image", "image": ...}}.'
            )
    return _read_image(part, label)
