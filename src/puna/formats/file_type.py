"""Detects a file's type from its first bytes, ignoring its name."""

from enum import Enum
from pathlib import Path

from puna.errors import ModelFileError
from puna.formats.open_file import OpenFile

HEAD_BYTES = 512


class FileType(Enum):
    """Each value is (description, next step), for the error raised when another type was expected."""

    GGUF = "a GGUF file", "Give its path as the model."
    SAFETENSORS = "a safetensors file", "Give the directory that holds it and its config.json."
    ZIP = "a zip archive or a PyTorch file", "Unpack an archive; for PyTorch, give the directory with its config.json."
    PICKLE = "a pickle, such as an old PyTorch file", "Give the directory that holds it and its config.json."
    EMPTY = "an empty file", "Download or copy it again."
    ZEROS = "a file that starts with zeros", "Its download was probably not finished; fetch it again."
    LFS_POINTER = "a Git LFS pointer", "Run `git lfs pull` in its repository to fetch the real file."
    HTML = "an HTML page", "Download the file itself: on the Hub, from its /resolve/ address, signed in if it is gated."
    GGML = "an old GGML model", "Download a GGUF of this model, or import its safetensors directory."
    COMPRESSED = "a compressed archive", "Unpack it first."
    TAR = "a tar archive", "Unpack it, or use `puna import` if `puna export` wrote it."
    JSON = "a JSON document", "It may be a server's error message: read it, then fetch the model again."
    TEXT = "a text file", "If it is a Modelfile, use `puna create NAME -f FILE`."
    UNKNOWN = "data in an unknown format", "Check the path, or fetch the file again."


HUB_FILE_TYPES = (FileType.SAFETENSORS, FileType.ZIP, FileType.PICKLE)  # Hugging Face weight files

_MAGIC_BYTES = {
    FileType.GGUF: (b"GGUF",),
    FileType.ZIP: (b"PK\x03\x04",),
    FileType.PICKLE: (b"\x80\x02\x8a\x0a",),
    FileType.LFS_POINTER: (b"version https://git-lfs",),
    FileType.GGML: (b"lmgg", b"fmgg", b"tjgg", b"algg"),
    FileType.COMPRESSED: (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9", b"7z\xbc\xaf", b"Rar!"),
    FileType.ZEROS: (bytes(16),),
}


def detect_file_type(head: bytes | bytearray) -> FileType:
    """Classify `head`, which is the first `HEAD_BYTES` bytes of a file, or all of a shorter one."""
    if not head:
        return FileType.EMPTY
    if head[4:8] == bytes(4) and head[8:9] == b"{" and not head.startswith(b"GGUF"):
        return FileType.SAFETENSORS
    for file_type, magic in _MAGIC_BYTES.items():
        if head.startswith(magic):
            return file_type
    if head[257:262] == b"ustar":
        return FileType.TAR
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"<") and any(tag in text for tag in (b"<!doctype", b"<html", b"<head", b"<body", b"<?xml")):
        return FileType.HTML
    if all(byte >= 32 or byte in b"\t\r\n" for byte in head):
        return FileType.JSON if text.startswith((b"{", b"[")) else FileType.TEXT
    return FileType.UNKNOWN


def read_file_type(path: Path) -> FileType:
    return detect_file_type(OpenFile(path).read(0, HEAD_BYTES))


def wrong_file_type_error(origin: object, head: bytes | bytearray, expected: str) -> ModelFileError:
    description, next_step = detect_file_type(head).value
    return ModelFileError(f"{origin}: this is {description}, not {expected}. {next_step}")
