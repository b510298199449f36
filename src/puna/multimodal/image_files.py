"""Reads the images that a local user names or passes. The server never calls this module."""

import os
import stat
from io import BytesIO
from pathlib import Path

from PIL import Image

from puna.errors import RequestError
from puna.message_parts import decode_image_string, is_url
from puna.multimodal.decode import MAX_IMAGE_PIXELS, normalize_image, open_image, validate_image_size
from puna.units import format_size

_MAX_FILE_BYTES = 8 * MAX_IMAGE_PIXELS  # uncompressed 16-bit RGBA


def read_image(source: object, label: str, base_directory: Path = Path()) -> bytes:
    """Return the encoded bytes of a path, a data URL, bytes or a Pillow image. Its header is validated."""
    if isinstance(source, Image.Image):
        return _encode_image(source, label)
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    elif isinstance(source, str) and is_url(source) and not os.path.exists(base_directory / source):  # noqa: PTH110
        data = decode_image_string(source, label)
    elif isinstance(source, str | os.PathLike):
        label = f"{label} ({str(source)[:200]})"
        return read_image_file(base_directory / os.path.expanduser(source), label)  # noqa: PTH111
    else:
        raise RequestError(f"{label} has the type {type(source).__name__}. Give a path, bytes or a Pillow image.")
    open_image(data, label)
    return data


def read_image_file(path: Path, label: str) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise RequestError(f"{label}: not a regular file. Give the path of an image.")
        if status.st_size > _MAX_FILE_BYTES:
            raise RequestError(f"{label}: the file exceeds the limit of {format_size(_MAX_FILE_BYTES)}. Resize it.")
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise RequestError(f"{label}: cannot read it: {getattr(error, 'strerror', error)}. Check the path.") from None
    open_image(data, label)
    return data


def _encode_image(image: Image.Image, label: str) -> bytes:
    validate_image_size(image.size, label)
    buffer = BytesIO()
    try:
        image.load()
        normalize_image(image).save(buffer, "BMP")  # lossless, and needs no compression
    except (OSError, ValueError) as error:
        raise RequestError(f"{label}: cannot read the Pillow image: {error}. Open it again.") from error
    return buffer.getvalue()
