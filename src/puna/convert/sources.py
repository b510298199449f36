"""Resolves the FROM, ADAPTER and DRAFT references of a Modelfile or an upload to local files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from puna import registry
from puna.checkpoint import Checkpoint
from puna.checkpoint.loader import is_hf_model
from puna.checkpoint.lora.adapter_weights import AdapterWeights
from puna.checkpoint.lora.loader import read_adapter
from puna.errors import RequestError
from puna.formats.file_type import FileType, read_file_type
from puna.formats.gguf import find_ggufs, keys, read_gguf
from puna.formats.model_directory import ADAPTER_CONFIG, MODEL_CONFIG, resolve_snapshot
from puna.formats.modelfile import Modelfile
from puna.runtime.adapter_base import record_base_mismatch, resolve_adapter
from puna.store import ProgressCallback, ResolvedModel, Store, StoreWriter
from puna.store.manifest import is_safe_file_name


@dataclass(frozen=True)
class ModelSources:
    weights: tuple[Path, ...]  # a directory, a file, or the parts of a split GGUF
    resolved_model: ResolvedModel  # settings and other layers; its `weights` is `weights[0]`
    is_stored: bool = False  # whether the weights are those of a stored model
    inherited_adapter_count: int = 0  # how many leading `adapters` came with the FROM model

    @property
    def adapters(self) -> list[Path]:
        return [Path(adapter) for adapter in self.resolved_model.adapters]


def resolve_sources(
    modelfile: Modelfile, store: Store, report: ProgressCallback, *, allow_paths: bool = True
) -> ModelSources:
    """Resolve `modelfile`, pulling missing models. Unless `allow_paths` is set, every reference is a model name."""
    if not modelfile.sources:
        raise RequestError("neither 'from' or 'files' was specified")
    resolved_models = [
        registry.resolve_or_pull(source, report, store=store, allow_paths=allow_paths) for source in modelfile.sources
    ]
    sources = _separate_projectors(resolved_models)
    is_stored = sources.weights[0].parent in (store.layout.blobs, store.layout.link_directories)
    return _apply_modelfile(replace(sources, is_stored=is_stored), modelfile, store, report, allow_paths)


def resolve_uploads(
    modelfile: Modelfile, files: Mapping[str, str], adapters: Mapping[str, str], writer: StoreWriter
) -> ModelSources:
    """Resolve an upload. `files` and `adapters` map file names to blob digests. Local paths are never allowed."""
    if files and modelfile.sources:
        raise RequestError("Specify either 'from' or 'files', not both.")
    store = writer.store
    report = writer.report
    if files:
        uploaded = _link_uploads(files, writer)
        sources = _separate_projectors([ResolvedModel(name="", weights=str(path)) for path in uploaded])
        sources = _apply_modelfile(sources, modelfile, store, report, allow_paths=False)
    else:
        sources = resolve_sources(modelfile, store, report, allow_paths=False)
    uploaded_adapters = tuple(map(str, _link_uploads(adapters, writer)))
    all_adapters = sources.resolved_model.adapters + uploaded_adapters
    return replace(sources, resolved_model=structs.replace(sources.resolved_model, adapters=all_adapters))


def apply_source_adapters(
    base: Checkpoint, sources: ModelSources, store: Store, allow_paths: bool
) -> tuple[Checkpoint, list[AdapterWeights]]:
    """Return `base` with `sources.adapters` applied, and those adapters. Each is validated first."""
    checkpoint = base
    adapters = []
    for index, path in enumerate(sources.adapters):
        adapter = read_adapter(checkpoint, path)
        # An inherited adapter was compared when it was attached, and the source's name is no longer its base's.
        if index >= sources.inherited_adapter_count:
            record_base_mismatch(adapter, path, base, sources.resolved_model.name, store, allow_paths)
        checkpoint = adapter.apply_to(checkpoint)
        for name, lora in adapter.lora_weights.items():
            lora.load(name)  # raises on non-finite values
        adapters.append(adapter)
    return checkpoint, adapters


def _separate_projectors(resolved_models: Sequence[ResolvedModel]) -> ModelSources:
    """Separate a model's weight files from vision projectors. A FROM line overrides an inherited projector."""
    paths = [Path(resolved_model.weights) for resolved_model in resolved_models]
    models = {path: model for path, model in zip(paths, resolved_models, strict=True) if not _is_projector(path)}
    if not models:
        raise RequestError(f"{paths[0]}: this is a vision projector, not a model. Add a FROM line for its model.")
    first_path, resolved_model = next(iter(models.items()))
    projectors = [path for path in paths if path not in models]
    if first_path.is_dir():
        directory = resolve_snapshot(first_path)
        if not is_hf_model(directory) and not projectors and not resolved_model.projectors:
            projectors = list(filter(_is_projector, find_ggufs(directory)))[:1]
    projector_paths = tuple(map(str, projectors)) or resolved_model.projectors
    return ModelSources(
        tuple(models),
        structs.replace(resolved_model, projectors=projector_paths),
        inherited_adapter_count=len(resolved_model.adapters),
    )


def _is_projector(path: Path) -> bool:
    if path.is_dir() or read_file_type(path) is not FileType.GGUF:
        return False
    metadata = read_gguf(path).metadata
    return metadata.get(keys.ARCHITECTURE) == "clip" or metadata.get(keys.TYPE) in ("mmproj", "projector")


def _apply_modelfile(
    sources: ModelSources, modelfile: Modelfile, store: Store, report: ProgressCallback, allow_paths: bool
) -> ModelSources:
    resolved_model = sources.resolved_model.apply_modelfile(modelfile)
    adapters = tuple(resolve_adapter(reference, store, report, allow_paths) for reference in modelfile.adapters)
    draft = resolved_model.draft
    if modelfile.draft:
        draft = registry.resolve_or_pull(modelfile.draft, report, store=store, allow_paths=allow_paths).weights
    resolved_model = structs.replace(resolved_model, adapters=resolved_model.adapters + adapters, draft=draft)
    return replace(sources, resolved_model=resolved_model)


def _link_uploads(digests: Mapping[str, str], writer: StoreWriter) -> list[Path]:
    """Link the blobs into a temporary directory. Return that directory if it has a config, and otherwise its files."""
    for name, digest in digests.items():
        if not is_safe_file_name(name):
            raise RequestError(f"invalid file name {name[:200]!r}. Use a relative path inside the model directory.")
        if any(str(parent) in digests for parent in Path(name).parents):
            raise RequestError(f"invalid file name {name!r}: a parent directory has the name of another file.")
        if not writer.pin_blob(digest) and not writer.store.find_blob(digest):
            raise RequestError(f"{name}: there is no blob {digest}. Upload it to /api/blobs/{digest} first.")
    directory = writer.create_temp_directory()
    writer.store.link_blobs(directory, dict(digests))
    if digests.keys() & {MODEL_CONFIG, ADAPTER_CONFIG}:
        return [directory]
    return [directory / name for name in sorted(digests)]
