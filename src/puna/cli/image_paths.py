"""Finds the paths of image files in a typed prompt, and attaches those files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from puna.cli.output import print_warnings
from puna.client.interface import ModelHandle
from puna.protocol import Image

# HEIC and AVIF are matched so that they are rejected, rather than sent as text.
_EXTENSION = re.compile(r"\.(?:jpe?g|png|webp|gif|bmp|tiff?|hei[cf]|avif)(?=['\")]?[.,;:?!]*(?:\s|$))", re.IGNORECASE)
_PATH_START = re.compile(r"(?<![^\s'\"(])\S")
_EXPLICIT_PATH = re.compile(r"(?:\.{0,2}|~|[A-Za-z]:)[/\\]\S+")
_MAX_PATH_LENGTH = 1024


class _PathMatch(NamedTuple):
    start: int
    end: int
    path: str
    exists: bool


def attach_images(text: str, model: ModelHandle) -> tuple[str, tuple[Image, ...]]:
    """Return `text` without the paths of existing images, and those images. For a text model, paths stay text."""
    matches = list(_iterate_paths(text))
    if not matches:
        return text, ()
    found = [match for match in matches if match.exists]
    if not model.accepts_images:
        print_warnings(
            f"{model.name} does not accept images, so it receives only the name of {match.path}. If puna 0.1 "
            "created or pulled it from a vision model, create or pull it again."
            for match in found[:1]
        )
        return text, ()
    print_warnings(f"{match.path}: no such file, so it is sent as text." for match in matches if not match.exists)
    if not found:
        return text, ()
    from puna.multimodal.image_files import read_image_file

    images = tuple(Image(read_image_file(Path(match.path), match.path)) for match in found)
    for match in reversed(found):
        text = text[: match.start].rstrip(" ") + text[match.end :]
    return text.strip(), images


def _iterate_paths(text: str) -> Iterator[_PathMatch]:
    """Yield the longest existing path before each image extension, or else a missing one that starts like a path."""
    previous_end = 0
    for extension in _EXTENSION.finditer(text):
        end = extension.end()
        lower_bound = max(previous_end, end - _MAX_PATH_LENGTH)
        lower_bound = max(lower_bound, text.rfind("\n", lower_bound, end) + 1)
        starts = [match.start() for match in _PATH_START.finditer(text, lower_bound, end)]
        candidates = ((start, path) for start in starts for path in _list_spellings(text[start:end]))
        start, path = next(((start, path) for start, path in candidates if os.path.isfile(path)), (-1, ""))  # noqa: PTH113
        if path:
            is_quoted = text[start - 1 : start] + text[end : end + 1] in ("''", '""', "()")
            previous_end = end + is_quoted
            yield _PathMatch(start - is_quoted, previous_end, path, exists=True)
        elif starts and _EXPLICIT_PATH.fullmatch(text, starts[-1], end):
            yield _PathMatch(starts[-1], end, text[starts[-1] : end], exists=False)


def _list_spellings(text: str) -> list[str]:
    """A terminal pastes a dropped file's path with backslash escapes, or as a file URL."""
    if text.startswith("file://"):
        path = unquote(text.removeprefix("file://"))
        return [path, re.sub(r"^/(?=[A-Za-z]:)", "", path)]  # a drive letter follows a slash
    return [os.path.expanduser(path) for path in (text, re.sub(r"\\(.)", r"\1", text)) if "\0" not in path]  # noqa: PTH111
