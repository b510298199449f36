"""Selects the vision projector (mmproj) of a GGUF among the files beside it, in a directory or a Hub repository."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from puna.errors import PunaError
from puna.store.hub_files import QUANT_TYPE, SPLIT_SUFFIX, has_auxiliary_name, parse_quant_type

_PROJECTOR_WORD = "mmproj"
_PREFERRED_TYPES = ("F16", "BF16", "F32", "Q8_0")
_GENERIC_WORDS = {_PROJECTOR_WORD, "ggml", "gguf", "model", "text", "imatrix", "i1"}


def get_projector_path(model_path: Path) -> Path:
    """Return the path at which `find_projector` looks first for the projector of the GGUF at `model_path`."""
    return model_path.with_name(f"{_PROJECTOR_WORD}-{model_path.stem}.gguf")


def select_repository_projector(model_file: str, files: Collection[str]) -> str | None:
    """Return the projector of `model_file` among `files`, the paths in a repository."""
    projectors = [file for file in files if _is_projector_name(file)]
    candidates = _filter_by_model_name(model_file, projectors) or _filter_unambiguous(projectors)
    return _select_preferred(model_file, candidates)


def find_projector(path: Path) -> Path | None:
    """Return the projector beside the GGUF at `path`, or beside the only model in the directory `path`.

    A directory may hold unrelated models. A projector that is not named after the model is therefore used only if no
    other model is there, and if its output size is the model's embedding size.
    """
    directory = path if path.is_dir() else path.parent
    try:
        files = [entry.name for entry in directory.iterdir() if entry.suffix.lower() == ".gguf" and entry.is_file()]
    except OSError:  # a directory may permit opening a file, but not listing
        return None
    projectors = list(filter(_is_projector_name, files))
    models = [file for file in files if not has_auxiliary_name(file) and not file.startswith(".")]
    if not projectors or not models or not (path.is_dir() or path.name in models):
        return None
    model_file = min(models) if path.is_dir() else path.name
    if projector_file := _select_preferred(model_file, _filter_by_model_name(model_file, projectors)):
        return directory / projector_file
    projector_file = _select_preferred(model_file, _filter_unambiguous(projectors))
    is_only_model = len(set(map(parse_model_name, models))) == 1
    if projector_file and is_only_model and _has_same_width(directory, model_file, projector_file):
        return directory / projector_file
    return None


def _is_projector_name(file: str) -> bool:
    name = PurePosixPath(file).name.lower()
    return _PROJECTOR_WORD in name and name.endswith(".gguf") and not name.startswith(".")


def parse_model_name(file: str) -> str:
    """Return the words of a file name that identify a model, whatever its type. `mmproj-F16.gguf` has none."""
    name = QUANT_TYPE.sub("", SPLIT_SUFFIX.sub("", PurePosixPath(file).name))
    return " ".join(word for word in re.findall(r"[^\W_]+", name.lower()) if word not in _GENERIC_WORDS)


def _filter_by_model_name(model_file: str, projectors: list[str]) -> list[str]:
    model_name = parse_model_name(model_file)
    return [file for file in projectors if parse_model_name(file) == model_name]


def _filter_unambiguous(files: list[str]) -> list[str]:
    """Return `files` if they are all of one model, and otherwise those that name no model."""
    names = {parse_model_name(file) for file in files} - {""}
    return files if len(names) <= 1 else [file for file in files if not parse_model_name(file)]


def _select_preferred(model_file: str, projectors: list[str]) -> str | None:
    own_name = get_projector_path(Path(model_file)).name

    def rank_projector(file: str) -> tuple[bool, bool, int, str]:
        path = PurePosixPath(file)
        type_name = parse_quant_type(file)
        type_rank = (*_PREFERRED_TYPES, type_name).index(type_name)
        return path.name != own_name, path.parent != PurePosixPath(model_file).parent, type_rank, file

    return min(projectors, key=rank_projector, default=None)


def _has_same_width(directory: Path, model_file: str, projector_file: str) -> bool:
    """Return False only if both headers state a size and those differ. Loading reports an unreadable header."""
    from puna.formats.gguf import keys, read_gguf

    with suppress(PunaError):
        model = read_gguf(directory / model_file).metadata
        projector = read_gguf(directory / projector_file).metadata
        # LLaVA's `projection_dim` is that of CLIP's unused head.
        if projector.get("clip.projector_type") != "mlp":
            embedding_size = model.get(f"{model.get(keys.ARCHITECTURE)}.embedding_length")
            output_size = projector.get("clip.vision.projection_dim")
            return not embedding_size or not output_size or embedding_size == output_size
    return True
