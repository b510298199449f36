"""Selects the draft head of a GGUF among the files beside it. llama.cpp names such a file `mtp-MODEL-TYPE.gguf`."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from puna.store.hub_files import SPLIT_SUFFIX, parse_quant_type, rank_quant_type
from puna.store.projector_files import parse_model_name

_HEAD_NAME = re.compile(r"mtp[-_.](.*\.gguf)", re.IGNORECASE)


def get_draft_head_path(model_path: Path) -> Path:
    """Return a path at which `find_draft_head` finds the head of the GGUF at `model_path`."""
    return model_path.with_name(f"mtp-{model_path.stem}.gguf")


def select_draft_head(model_file: str, files: Collection[str], *, is_repository: bool) -> str | None:
    """Return the head that is named after `model_file`. In a repository, heads that all have one name also qualify."""
    model_names = {}
    for file in files:
        if (match := _HEAD_NAME.fullmatch(PurePosixPath(file).name)) and not SPLIT_SUFFIX.search(file):
            model_names[file] = parse_model_name(match[1])
    candidates = [file for file, name in model_names.items() if name == parse_model_name(model_file)]
    if not candidates and is_repository and len(set(model_names.values())) == 1:
        candidates = list(model_names)
    if model_file in model_names:
        return None

    def rank_head(file: str) -> tuple[object, ...]:
        type_name = parse_quant_type(file)
        return type_name != parse_quant_type(model_file), rank_quant_type(type_name), file

    return min(candidates, key=rank_head, default=None)


def find_draft_head(path: Path) -> Path | None:
    """Return the head of the GGUF at `path`, from its directory or that directory's `MTP` subdirectory."""
    if path.suffix.lower() != ".gguf":
        return None
    directory = path.parent
    entries = (*directory.glob("mtp*", case_sensitive=False), *directory.glob("mtp/mtp*", case_sensitive=False))
    files = [entry.relative_to(directory).as_posix() for entry in entries if entry.is_file()]
    head_file = select_draft_head(path.name, files, is_repository=False)
    return directory / head_file if head_file else None
