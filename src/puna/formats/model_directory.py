"""Finds the weight files in a Hugging Face model directory. This module does not import NumPy."""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from puna.errors import ModelFileError
from puna.formats.json_file import read_json, read_small_file

MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"

_DEFAULT_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")  # in the order that transformers prefers
_SHARD_PATTERN = re.compile(r"(.*)-(\d{5})-of-(\d{5,6})(\.safetensors|\.bin)")
_NON_WEIGHT_PATTERN = re.compile(
    r"\.|adapter|training_args|optimizer|scheduler|rng_state|scaler|openvino|.*_adapters\."
)


class WeightFiles(NamedTuple):
    paths: list[Path]
    weight_map: dict[str, Path]  # tensor name -> file; empty without an index


def resolve_snapshot(directory: Path) -> Path:
    """Return the current snapshot if `directory` is a repository in the Hub cache, otherwise `directory`."""
    snapshots = directory / "snapshots" if directory.name != "snapshots" else directory
    if not snapshots.is_dir() or (directory / MODEL_CONFIG).exists():
        return directory
    candidates = sorted(path for path in snapshots.iterdir() if path.is_dir())
    main_ref = snapshots.parent / "refs" / "main"
    current = read_small_file(main_ref).strip() if main_ref.is_file() else b""
    candidates = [path for path in candidates if path.name.encode(errors="replace") == current] or candidates
    if len(candidates) != 1:
        raise ModelFileError(f"{snapshots}: there are {len(candidates)} snapshots here. Give the path of one.")
    return candidates[0]


def find_weights(source: Path) -> WeightFiles | None:
    """Return the weight files in the directory `source`, or None. For a file, return the set that it belongs to."""
    if not source.is_dir():
        for index in sorted(source.parent.glob("[!.]*.index.json")):
            indexed = _read_index(index)
            if source in indexed.paths:
                return _require_all_files(index, indexed)
        return WeightFiles(_list_shards(source), {})
    for name in _DEFAULT_FILE_NAMES:
        single_file = source / name
        index = source / f"{name}.index.json"
        if index.exists():
            indexed = _read_index(index)
            # Saving as a single file can leave a stale index, which transformers ignores.
            if single_file in indexed.paths or not single_file.exists():
                return _require_all_files(index, indexed)
        if single_file.exists() or single_file.is_symlink():
            return WeightFiles([single_file], {})
    for suffix in (".safetensors", ".bin", ".pth", ".pt"):
        if first_shards := {_list_shards(path)[0] for path in _list_candidates(source, suffix)}:
            preferred = {path for path in first_shards if path.name.startswith(("model", "pytorch_model"))}
            first_shards = preferred or first_shards
            if len(first_shards) > 1:
                names = ", ".join(sorted(path.name for path in first_shards)[:8])
                raise ModelFileError(f"{source}: several files could be the weights ({names}). Give the path of one.")
            return find_weights(first_shards.pop())
    return None


def _list_candidates(directory: Path, suffix: str) -> Iterator[Path]:
    return (
        path
        for path in directory.iterdir()
        if path.suffix.lower() == suffix and not _NON_WEIGHT_PATTERN.match(path.name)
    )


def is_contained_path(text: str) -> bool:
    """Whether `text`, joined to a directory, stays inside it on every operating system."""
    path = PureWindowsPath(text)  # accepts both separators
    return not (path.anchor or ".." in path.parts or "\0" in text)


def _read_index(index: Path) -> WeightFiles:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not names or not all(isinstance(name, str) for name in names.values()):
        raise ModelFileError(f"{index}: it has no weight_map from tensors to files. Fetch or save the model again.")
    paths = {}
    for name in sorted(set(names.values())):
        if not is_contained_path(name):
            raise ModelFileError(f"{index}: it names {name!r}, which is outside the model's directory. Fix the index.")
        paths[name] = index.parent / name
    return WeightFiles(list(paths.values()), {tensor: paths[name] for tensor, name in names.items()})


def _require_all_files(index: Path, indexed: WeightFiles) -> WeightFiles:
    for path in indexed.paths:
        if not path.exists():
            raise ModelFileError(f"{path}: this file is listed in {index.name} and is missing. Fetch it again.")
    return indexed


def _list_shards(path: Path) -> list[Path]:
    """Return all shards of the set that `path` belongs to by its name, or `[path]` if it is not a shard."""
    match = _SHARD_PATTERN.fullmatch(path.name)
    if not match:
        return [path]
    shards = []
    for number in range(1, int(match[3]) + 1):
        shards.append(path.with_name(f"{match[1]}-{number:05}-of-{match[3]}{match[4]}"))
        if not shards[-1].exists():
            raise ModelFileError(f"{shards[-1]}: this shard of the model is missing. Fetch it again.")
    return shards or [path]


def is_hub_adapter(path: Path) -> bool:
    """Return whether `path` is the directory or weight file of a PEFT or MLX adapter, rather than of a model."""
    directory = path if path.is_dir() else path.parent
    if not (directory / ADAPTER_CONFIG).is_file():
        return False
    has_config = (directory / MODEL_CONFIG).exists()
    if path.is_dir():
        return not (has_config and find_weights(directory))
    return path.suffix.lower() in (".safetensors", ".bin") and (not has_config or "adapter" in path.name)


def read_adapter_base(path: Path) -> str | None:
    """Return the base model named in an adapter's config: a Hub repository, or a path on the training machine.

    Return None if `path` is not a PEFT or MLX adapter.
    """
    path = resolve_snapshot(path) if path.is_dir() else path
    if not is_hub_adapter(path):
        return None
    directory = path if path.is_dir() else path.parent
    config = read_json(directory / ADAPTER_CONFIG)
    base = config.get("base_model_name_or_path") or config.get("model")
    if not isinstance(base, str) or not base:
        raise ModelFileError(
            f"{directory}: this is an adapter, and its {ADAPTER_CONFIG} names no base model. "
            "Give both: `puna create NAME --from BASE --adapter PATH`."
        )
    return base
