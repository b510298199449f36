"""Opens a model stored in one GGUF, or in several parts as llama-gguf-split writes them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from puna.errors import ModelFileError
from puna.formats.gguf import keys
from puna.formats.gguf.header import MAGIC, TensorInfo
from puna.formats.gguf.metadata import Metadata, MetadataValue, ValueType
from puna.formats.gguf.reader import GgufFile, read_gguf
from puna.formats.open_file import OpenFile

if TYPE_CHECKING:
    from puna.formats.tensor import Tensor

SPLIT_KEYS = (keys.SPLIT_INDEX, keys.SPLIT_COUNT, keys.SPLIT_TENSOR_COUNT)
MAX_PARTS = 9_999

_PART_NAME_PATTERN = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)?", re.DOTALL)


@dataclass(frozen=True)
class GgufSet:
    parts: tuple[GgufFile, ...]  # in order; a file that is not split has one part

    @cached_property
    def metadata(self) -> Metadata:
        """The metadata of the first part, without the split keys."""
        return self.parts[0].metadata.without(*SPLIT_KEYS)

    @cached_property
    def tensor_infos(self) -> dict[str, TensorInfo]:
        return {name: info for part in self.parts for name, info in part.tensor_infos.items()}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for part in self.parts for name, tensor in part.tensors.items()}


def format_part_path(prefix: Path, part_index: int, part_count: int) -> Path:
    """Return the path of a part. `part_index` is 0-based, as in the metadata; file names are 1-based."""
    return prefix.with_name(f"{prefix.name}-{part_index + 1:05}-of-{part_count:05}.gguf")


def build_part_metadata(part_index: int, part_count: int, tensor_count: int) -> Metadata:
    """Return the split keys of a part, with llama.cpp's types and order."""
    return Metadata(
        {
            keys.SPLIT_INDEX: MetadataValue.encode(part_index, ValueType.UINT16),
            keys.SPLIT_COUNT: MetadataValue.encode(part_count, ValueType.UINT16),
            keys.SPLIT_TENSOR_COUNT: MetadataValue.encode(tensor_count, ValueType.INT32),
        }
    )


def find_ggufs(directory: Path) -> list[Path]:
    """Return one path per model in `directory`: a single file, or the first existing part of a split set."""
    models: dict[object, Path] = {}
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or not path.is_file():
            continue
        match = _PART_NAME_PATTERN.fullmatch(path.name)
        if path.suffix.lower() == ".gguf" or (match and OpenFile(path).read(0, 4) == MAGIC):
            models.setdefault((match[1], match[3]) if match else path, path)
    return list(models.values())


def read_gguf_set(source: Path | Sequence[Path]) -> GgufSet:
    """Open a single file, any part of a split set, a directory with one model, or a list of parts with any names."""
    paths = [source] if isinstance(source, Path) else source
    opened = [read_gguf(_find_single_model(path) if path.is_dir() else path) for path in dict.fromkeys(paths)]
    _, part_count = _get_part_position(opened[0])
    parts_by_index: dict[int, GgufFile] = {}
    for part in opened:
        part_index, _ = _get_part_position(part)
        if part is not opened[0] and (part_count == 1 or part_index in parts_by_index):
            raise _make_mismatched_part_error(part, opened[0], "they are not two parts of one model")
        parts_by_index[part_index] = part
    if part_count == 1:
        return GgufSet((opened[0],))
    parts = tuple(
        parts_by_index.get(part_index) or _open_sibling(opened[0], part_index, part_count)
        for part_index in range(part_count)
    )
    _validate_parts(parts)
    return GgufSet(parts)


def _find_single_model(directory: Path) -> Path:
    models = find_ggufs(directory)
    # Ignore a vision projector that is stored next to its model.
    models = [path for path in models if "mmproj" not in path.name.lower()] or models
    if not models:
        raise ModelFileError(f"{directory}: there is no GGUF file in this directory. Check the path.")
    if len(models) > 1:
        names = ", ".join(path.name for path in models[:8])
        raise ModelFileError(
            f"{directory}: this directory contains {len(models)} models ({names}). Give the path of one."
        )
    return models[0]


def _get_part_position(part: GgufFile) -> tuple[int, int]:
    """Return (part index, part count). A merged file may keep its split keys, with a count of 0 or all tensors."""
    part_index, part_count, tensor_count = (part.metadata.get(key, 0) for key in SPLIT_KEYS)
    if all(type(value) is int for value in (part_index, part_count, tensor_count)):
        if part_count in (0, 1) or (part_index == 0 and 0 < tensor_count == len(part.tensor_infos)):
            return 0, 1
        if 0 <= part_index < part_count <= MAX_PARTS:
            return part_index, part_count
    raise ModelFileError(
        f"{part.path}: the file is corrupt: it claims to be part {part_index!r:.20} of {part_count!r:.20}, "
        "counted from 0. Fetch it again."
    )


def _open_sibling(known_part: GgufFile, part_index: int, part_count: int) -> GgufFile:
    """Open part `part_index` of the set that `known_part` belongs to, by deriving its file name."""
    known_index, _ = _get_part_position(known_part)
    match = _PART_NAME_PATTERN.fullmatch(known_part.path.name)
    if not match:
        raise ModelFileError(
            f"{known_part.path}: this is part {known_index + 1} of {part_count}, and part {part_index + 1} is missing. "
            f"Put all the parts in one directory, named like {format_part_path(Path('model'), part_index, part_count)}."
        )
    path = known_part.path.with_name(f"{match[1]}-{part_index + 1:05}-of-{match[3]}{match[4] or ''}")
    if int(match[3]) != part_count or path == known_part.path:
        raise ModelFileError(
            f"{known_part.path}: its metadata says part {known_index + 1} of {part_count}, so it is misnamed or "
            "from another split. Fetch the right part."
        )
    if not path.exists():
        raise ModelFileError(f"{path}: part {part_index + 1} of {part_count} is missing. Fetch it into that directory.")
    return read_gguf(path)


def _validate_parts(parts: tuple[GgufFile, ...]) -> None:
    """Check that `parts` are the consecutive parts of one model, with every tensor in exactly one of them."""
    totals = [part.metadata.get(keys.SPLIT_TENSOR_COUNT) for part in parts]
    total = max(totals, key=totals.count)  # the majority value, so that the error names the odd part
    reference_part = parts[totals.index(total)]
    for part_index, part in enumerate(parts):
        actual_index, actual_count = _get_part_position(part)
        if (actual_index, actual_count) != (part_index, len(parts)):
            cause = f"it is part {actual_index + 1} of {actual_count}, expected part {part_index + 1} of {len(parts)}"
            raise _make_mismatched_part_error(part, parts[0 if part_index else 1], cause)
        if totals[part_index] != total:
            raise _make_mismatched_part_error(
                part, reference_part, f"its model has {totals[part_index]} tensors, not {total}"
            )
    parts_by_tensor: dict[str, GgufFile] = {}
    for part in parts:
        for name in part.tensor_infos:
            if name in parts_by_tensor:
                raise _make_mismatched_part_error(part, parts_by_tensor[name], f"both hold tensor {name}")
            parts_by_tensor[name] = part
    if total is not None and len(parts_by_tensor) != total:
        counts = ", ".join(f"{part.path.name} has {len(part.tensor_infos)}" for part in parts[:20])
        raise ModelFileError(
            f"{parts[0].path}: the parts hold {len(parts_by_tensor)} tensors of {total} ({counts}), "
            "so one is from another split. Fetch all the parts from one source."
        )


def _make_mismatched_part_error(part: GgufFile, other: GgufFile, cause: str) -> ModelFileError:
    return ModelFileError(
        f"{part.path}: this file does not belong with {other.path.name}: {cause}. Fetch all the parts from one source."
    )
