"""Detects the format of a model path and opens it as a `Checkpoint`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from puna.checkpoint.checkpoint import Checkpoint
from puna.checkpoint.duplicate_keys import resolve_duplicate_keys
from puna.checkpoint.integrity.verify import attach_stored_checksums, get_verified_tensors
from puna.errors import ModelFileError, UnsupportedError
from puna.formats.file_type import HUB_FILE_TYPES, read_file_type
from puna.formats.file_version import record_file_versions
from puna.formats.gguf import Metadata, find_ggufs, keys, read_gguf_set
from puna.formats.model_directory import ADAPTER_CONFIG, MODEL_CONFIG, find_weights, resolve_snapshot
from puna.models.gguf_compat import translate_legacy_gguf
from puna.models.sampling_defaults import encode_sampling_metadata, parse_sampling_metadata, read_generation_config
from puna.models.sliding_window import find_window_warning
from puna.tokenizer.gguf import find_pre_tokenizer_warning

Source = Path | Sequence[Path]


def open_checkpoint(source: Source, adapters: Sequence[Path] = (), projector: Path | None = None) -> Checkpoint:
    """Open `source` and apply `adapters` in order. No tensor data is read, except what adapters need.

    `source` is a GGUF, one or all parts of a split GGUF, a model directory, a weight file in one, or a Hub cache path.
    `projector` is an mmproj file, which replaces any vision tower in `source`.
    """
    paths = [source] if isinstance(source, Path) else list(source)
    try:
        paths = [resolve_snapshot(path) if path.is_dir() else path for path in paths]
        with record_file_versions() as versions:
            base = _open_hf_model(paths) if is_hf_model(paths[0]) else _open_gguf(paths)
        base = _attach_gguf_projector(replace(base, file_versions=tuple(sorted(set(versions)))), projector)
        return apply_adapters(base, adapters)
    except OSError as error:
        raise ModelFileError(
            f"{error.filename or paths[0]}: cannot read it: {error.strerror}. Check the path and its permissions."
        ) from error


def apply_adapters(base: Checkpoint, adapters: Sequence[Path]) -> Checkpoint:
    """Apply `adapters` in order. If they add only LoRA weights, `tensors` is shared, so one runner serves both."""
    for path in adapters:
        from puna.checkpoint.lora.loader import read_adapter

        if keys.HADAMARD_VERSION in base.metadata:
            raise UnsupportedError(
                f"{base.origin}: an adapter cannot be applied to Hadamard-folded weights. Use another base model."
            )
        base = read_adapter(base, path).apply_to(base)
    return base


def is_hf_model(path: Path) -> bool:
    """Return True for a Hugging Face directory or a weight file in one, and False for a path to read as GGUF.

    Raise `ModelFileError` for a directory that has no model weights.
    """
    if not path.is_dir():
        file_type = read_file_type(path)
        has_config = (path.parent / MODEL_CONFIG).exists()
        return file_type in HUB_FILE_TYPES and has_config and path.suffix.lower() != ".gguf"
    has_ggufs = bool(find_ggufs(path))
    if has_ggufs and not (path / MODEL_CONFIG).exists():
        return False
    if find_weights(path):
        return True
    if has_ggufs:
        return False
    if (path / ADAPTER_CONFIG).exists():
        raise _build_missing_base_error(path)
    subdirectories = sorted(
        config.parent.name for name in (MODEL_CONFIG, ADAPTER_CONFIG) for config in path.glob(f"*/{name}")
    )
    example = f", such as {path / subdirectories[-1]}" if subdirectories else ""
    raise ModelFileError(
        f"{path}: no safetensors, PyTorch or GGUF weights in this directory. Pass the model's directory{example}."
    )


def _attach_gguf_projector(base: Checkpoint, path: Path | None) -> Checkpoint:
    """Attach the mmproj file at `path`, or else the tower that the `v.*` tensors of `base` hold."""
    if path is None and not any(name.startswith("v.") for name in base.tensors):
        return base
    from puna.checkpoint.projector import attach_embedded_projector, attach_mmproj

    return attach_mmproj(base, path) if path else attach_embedded_projector(base)


def _open_hf_model(paths: list[Path]) -> Checkpoint:
    from puna.checkpoint.hf_directory import open_hf_directory

    return _add_generation_config(attach_stored_checksums(open_hf_directory(paths)), paths[0])


def _add_generation_config(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """Add the sampling defaults as GGUF keys. `path` is the model's directory or a weight file in it."""
    defaults = read_generation_config(path if path.is_dir() else path.parent)
    metadata = checkpoint.metadata | encode_sampling_metadata(defaults.options)
    return replace(checkpoint, metadata=metadata, notes=checkpoint.notes + defaults.warnings)


def _open_gguf(paths: list[Path]) -> Checkpoint:
    gguf = read_gguf_set(paths)
    origin = gguf.parts[0].origin
    if gguf.metadata.get(keys.TYPE) == "adapter":
        raise _build_missing_base_error(origin)
    metadata, notes = resolve_duplicate_keys(gguf)
    normalized, tensors = translate_legacy_gguf(metadata, get_verified_tensors(gguf))
    warnings = (find_pre_tokenizer_warning(metadata, normalized, origin), find_window_warning(normalized))
    notes += tuple(filter(None, warnings))
    notes += parse_sampling_metadata(normalized).warnings
    files = tuple(part.path for part in gguf.parts)
    return Checkpoint(origin, files, Metadata(normalized), tensors, notes=notes, part_count=len(files))


def _build_missing_base_error(origin: object) -> ModelFileError:
    return ModelFileError(
        f"{origin}: this is an adapter, not a complete model. Specify its base model: "
        "`puna create NAME --from BASE --adapter PATH`."
    )
