"""Converts between an ordered list of text and image parts, and a text with images at character offsets."""

import binascii
import re
from collections.abc import Iterable, Sequence
from typing import Any

from puna.errors import RequestError
from puna.protocol import Image, Json, Message

Part = str | bytes  # text, or an encoded image

_PARAGRAPH_SEPARATOR = "\n\n"
_IMAGE_MARKER = "[img]"  # Ollama's
_NUMBERED_IMAGE_MARKER = re.compile(r"\[img-(\d{1,4})\]")
_DATA_URL_HEADER = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_URL_SCHEME = re.compile(r"[a-z][a-z0-9+.-]{1,20}:", re.IGNORECASE)
_BASE64_NORMALIZATION = bytes.maketrans(b"-_", b"+/")


def merge_parts(parts: Iterable[Part], separator: str = _PARAGRAPH_SEPARATOR) -> tuple[str, tuple[Image, ...]]:
    """Return the text and the images of `parts`. `separator` goes between two texts with no image between them."""
    texts: list[str] = []
    images = []
    length = 0
    follows_text = False
    for part in parts:
        if isinstance(part, bytes):
            images.append(Image(part, length))
            follows_text = False
        elif part:
            texts.append(separator + part if follows_text else part)
            length += len(texts[-1])
            follows_text = True
    return "".join(texts), tuple(images)


def split_parts(text: str, images: Sequence[Image]) -> list[Part]:
    """Return the parts that `merge_parts` would merge into `text` and `images`."""
    parts: list[Part] = []
    start = 0
    for image in images:
        parts += [text[start : image.offset], image.data]
        start = image.offset
    return [part for part in (*parts, text[start:]) if part != ""]


def build_message(role: str, parts: Iterable[Part], **fields: Any) -> Message:
    content, images = merge_parts(parts)
    return Message(role, content, images=images, **fields)


def insert_images(text: str, images: Sequence[bytes]) -> list[Part]:
    """Replace each `[img]` in `text` with the next of `images`, as Ollama does. The remaining images come first."""
    first_text, *later_texts = text.split(_IMAGE_MARKER, len(images))
    parts: list[Part] = [*images[len(later_texts) :], first_text]
    for image, later_text in zip(images, later_texts, strict=False):
        parts += [image, later_text]
    return parts


def insert_numbered_images(text: str, images: Sequence[bytes]) -> list[Part]:
    """Like `insert_images`, but if `text` has markers `[img-0]`, `[img-1]`, ..., each stands for that image."""
    markers = [match for match in _NUMBERED_IMAGE_MARKER.finditer(text) if int(match[1]) < len(images)]
    if not markers:
        return insert_images(text, images)
    marked_indexes = {int(match[1]) for match in markers}
    parts: list[Part] = [image for index, image in enumerate(images) if index not in marked_indexes]
    start = 0
    for match in markers:
        parts += [text[start : match.start()], images[int(match[1])]]
        start = match.end()
    return [*parts, text[start:]]


def serialize_content(text: str, images: Sequence[Image]) -> tuple[str, list[str]]:
    """Return Ollama's form, which `insert_images` reads: the text, with markers if it needs them, and base64 images."""
    if any(image.offset for image in images):
        text = "".join(part if isinstance(part, str) else _IMAGE_MARKER for part in split_parts(text, images))
    return text, [encode_base64(image.data) for image in images]


def serialize_message(message: Message) -> Json:
    """Return the role, content, thinking and images of `message` in Ollama's format."""
    content, images = serialize_content(message.content, message.images)
    optional_fields = {"thinking": message.thinking, "images": images}
    return {"role": message.role, "content": content} | {key: value for key, value in optional_fields.items() if value}


def encode_base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def is_url(text: str) -> bool:
    return bool(_URL_SCHEME.match(text))


def decode_image_string(text: str, label: str) -> bytes:
    """Decode base64 or a base64 data URL. No other URL is fetched, and no path is opened."""
    header = _DATA_URL_HEADER.match(text)
    hint = "Send the image's bytes in base64, as in `data:image/png;base64,iVBORw0...`."
    if not header and is_url(text):
        raise RequestError(f"{label} is not a base64 data URL, and puna fetches no URL. {hint}")
    encoded = text[header.end() if header else 0 :].encode().translate(_BASE64_NORMALIZATION, b" \t\r\n").rstrip(b"=")
    if not encoded:
        raise RequestError(f"{label} has no image data. {hint}")
    try:
        return binascii.a2b_base64(encoded + b"=" * (-len(encoded) % 4), strict_mode=True)
    except binascii.Error:
        raise RequestError(f"{label} is not valid base64, and the server opens no path. {hint}") from None


def decode_image_strings(texts: Sequence[str], field_path: str) -> list[bytes]:
    return [decode_image_string(text, f"`{field_path}[{index}]`") for index, text in enumerate(texts)]
