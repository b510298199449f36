"""Reads a model's JSON and other small files, with a size limit."""

import json
from pathlib import Path
from typing import Any

from puna.errors import ModelFileError
from puna.formats.file_type import HEAD_BYTES, FileType, detect_file_type, wrong_file_type_error
from puna.formats.open_file import OpenFile
from puna.units import format_size

MAX_JSON_BYTES = 128_000_000


def read_small_file(path: Path) -> bytes:
    """Read a whole config, template or vocabulary file. Reject it if it is too large or a Git LFS pointer."""
    file = OpenFile(path)
    if file.size > MAX_JSON_BYTES:
        raise ModelFileError(
            f"{path}: the file has {format_size(file.size)}, and the limit for this file type is "
            f"{format_size(MAX_JSON_BYTES)}. Check that it is the right file."
        )
    data = bytes(file.read(0, file.size))
    if detect_file_type(data[:HEAD_BYTES]) is FileType.LFS_POINTER:
        raise wrong_file_type_error(path, data[:HEAD_BYTES], "the file itself")
    return data


def read_json(path: Path, expected_type: type = dict) -> Any:
    """Parse a JSON file whose top level is `expected_type`. A BOM, UTF-16, NaN and Infinity are accepted."""
    return parse_json(read_small_file(path), path, expected_type)


def parse_json(data: bytes | bytearray, origin: object, expected_type: type = dict) -> Any:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ModelFileError(f"{origin}: this is not valid JSON: {cause}. Fix it, or fetch it again.") from None
    if not isinstance(value, expected_type):
        expected = "an object" if expected_type is dict else "a list"
        raise ModelFileError(f"{origin}: the JSON should be {expected}. Check that it is the right file.")
    return value
