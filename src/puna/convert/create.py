"""`puna create`: resolves a Modelfile's sources, converts and quantizes them, runs a trial and stores the blobs."""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec import structs

from puna import settings
from puna.chat import TemplateError, is_jinja, validate_template
from puna.chat.derive_go import derive_go_template, is_derived
from puna.checkpoint import Checkpoint, open_checkpoint
from puna.checkpoint.duplicate_keys import resolve_duplicate_keys
from puna.checkpoint.integrity.verify import enable_verification, get_verified_tensors
from puna.checkpoint.loader import is_hf_model
from puna.checkpoint.lora.adapter_weights import AdapterWeights
from puna.checkpoint.lora.loader import is_gguf_adapter
from puna.convert.cost_report import report_quantization_cost
from puna.convert.gguf_contents import (
    GgufContents,
    ProgressMeter,
    build_gguf_contents,
    load_embedded_chat,
    validate_model_graph,
)
from puna.convert.options import QuantTuning
from puna.convert.projector import build_projector_contents, list_projector_notes, remove_embedded_tower
from puna.convert.recipe import QuantRecipe
from puna.convert.sources import ModelSources, apply_source_adapters, resolve_sources, resolve_uploads
from puna.convert.trial import run_trial
from puna.errors import ModelFileError
from puna.formats.checksum_io import write_checksum_sidecar
from puna.formats.gguf import GgufSet, read_gguf_set
from puna.formats.model_directory import resolve_snapshot
from puna.formats.modelfile import Modelfile
from puna.protocol import Progress
from puna.store import (
    MediaType,
    ModelName,
    ProgressCallback,
    ResolvedModel,
    Store,
    StoredModel,
    StoreWriter,
    ignore_progress,
    open_store_writer,
)
from puna.store.details import build_config_from_weights


def create_model(
    name: str,
    modelfile: Modelfile,
    report: ProgressCallback = ignore_progress,
    *,
    quantize: str | None = None,
    imatrix: Path | None = None,
    tuning: QuantTuning | None = None,
    files: Mapping[str, str] | None = None,
    adapters: Mapping[str, str] | None = None,
    store: Store | None = None,
    allow_paths: bool = True,
    trial: bool = True,
) -> StoredModel:
    """Store the model that `modelfile` describes as `name`. On any error, even from `report`, the store is unchanged.

    `files` and `adapters` map file names to the digests of uploaded blobs. Unless `allow_paths` is set, the
    Modelfile cannot refer to local paths.
    """
    model_name = ModelName.parse(name)
    store = store or Store()
    is_upload = bool(files or adapters)
    recipe = QuantRecipe(quantize, imatrix, tuning)
    if modelfile.template:
        validate_template(modelfile.template)
    _report_notes(report, *modelfile.warnings)
    with open_store_writer(store, report) as writer, recipe:
        if is_upload:
            sources = resolve_uploads(modelfile, files or {}, adapters or {}, writer)
        else:
            sources = resolve_sources(modelfile, store, report, allow_paths=allow_paths)
        base = enable_verification(open_checkpoint(sources.weights, projector=sources.resolved_model.projector_path))
        checkpoint, adapter_weights = apply_source_adapters(base, sources, store, allow_paths and not is_upload)
        adapter_files = [
            _prepare_adapter(adapter, path, base.architecture, writer)
            for adapter, path in zip(adapter_weights, sources.adapters, strict=True)
            if adapter.changes_text_model or not adapter.projector_tensors
        ]
        _report_notes(report, *checkpoint.notes, *list_projector_notes(checkpoint))
        validate_model_graph(checkpoint)
        inherits_template = not modelfile.template and _has_user_template(sources.resolved_model)
        if inherits_template and checkpoint.chat_template != base.chat_template:
            _report_notes(
                report, "the base model's TEMPLATE overrides the adapter's chat template. Check that they match."
            )
        if is_jinja(sources.resolved_model.template):
            _report_notes(report, "this model will run in puna, but not in Ollama, which reads a TEMPLATE only as Go.")
        resolved_model = _add_derived_template(sources.resolved_model, checkpoint, report)
        weights_path = _prepare_weights(sources, base, checkpoint, recipe, writer)
        resolved_model = structs.replace(
            resolved_model,
            name=str(model_name),
            digest=os.urandom(32).hex(),  # a unique cache key, so that the trial shares no state with another model
            # An inherited draft layer is not converted: Ollama may use one that puna cannot open.
            draft=str(_prepare_draft(Path(resolved_model.draft), writer)) if modelfile.draft else resolved_model.draft,
            weights=str(weights_path),
            projectors=_prepare_projectors(sources, base, checkpoint, weights_path, writer),
            adapters=tuple(map(str, adapter_files)),
        )
        if trial:
            run_trial(resolved_model, checkpoint, report)
        if trial and recipe.changes_types:
            report_quantization_cost(checkpoint, resolved_model, recipe.calibrates, report)
        model = writer.save_model(model_name, resolved_model, build_config_from_weights(Path(resolved_model.weights)))
    if not sources.is_stored:
        for layer in model.manifest.filter_layers(MediaType.MODEL):
            write_checksum_sidecar(store.get_blob_path(model, layer), store.get_checksum_path(layer.digest))
    return model


def _prepare_weights(
    sources: ModelSources, base: Checkpoint, adapted: Checkpoint, recipe: QuantRecipe, writer: StoreWriter
) -> Path:
    """Return the path of the weights to store. A GGUF that needs no change keeps its bytes and published digest.

    `adapted` is `base` with its adapters, which calibration runs.
    """
    first_path = sources.weights[0]
    report = writer.report
    is_hf_directory = is_hf_model(resolve_snapshot(first_path) if first_path.is_dir() else first_path)
    # A stored Hugging Face directory is reused only as an adapter's base, so that the two models share it.
    is_reusable = base.part_count == 1 if first_path.is_file() else bool(sources.adapters)
    if sources.is_stored and is_reusable and not recipe.changes_types:
        return first_path
    if recipe.changes_types or is_hf_directory:
        status = f"quantizing to {recipe.description}" if recipe.changes_types else "converting model"
        contents = build_gguf_contents(remove_embedded_tower(base), report, recipe, (adapted, sources.resolved_model))
        return _write_temp_gguf(contents, status, writer)
    # Read the raw files, because a Checkpoint translates the keys and tensor names that Ollama's files use.
    gguf_set = read_gguf_set(base.files)
    if len(gguf_set.parts) > 1 or gguf_set.parts[0].duplicate_keys:
        status = "merging parts" if len(gguf_set.parts) > 1 else "removing duplicate keys"
        metadata, _ = resolve_duplicate_keys(gguf_set)
        return _write_temp_gguf(GgufContents(metadata, get_verified_tensors(gguf_set)), status, writer)
    if settings.is_verification_enabled():
        _verify_gguf(gguf_set, "checking weights", report)
    return base.files[0]


def _prepare_projectors(
    sources: ModelSources, base: Checkpoint, adapted: Checkpoint, weights_path: Path, writer: StoreWriter
) -> tuple[str, ...]:
    """Return the mmproj files to store with `weights_path`. An adapter's changes to the tower are merged in."""
    paths = sources.resolved_model.projectors
    if adapted.projector is None:
        return paths
    if adapted.projector is base.projector:
        if (
            paths
            and settings.is_verification_enabled()
            and not Path(paths[0]).is_relative_to(writer.store.layout.blobs)
        ):
            _verify_gguf(read_gguf_set(Path(paths[0])), "checking projector", writer.report)
        if paths or open_checkpoint(weights_path).projector:
            return paths
    contents = build_projector_contents(adapted)
    return (str(_write_temp_gguf(contents, "converting projector", writer)), *paths[1:]) if contents else paths


def _verify_gguf(gguf_set: GgufSet, status: str, report: ProgressCallback) -> None:
    meter = ProgressMeter(status, sum(tensor.nbytes for tensor in gguf_set.tensors.values()), report)
    for tensor in get_verified_tensors(gguf_set).values():
        for _, chunk in tensor.iterate_chunks():
            meter.advance(chunk.nbytes)


def _prepare_adapter(adapter: AdapterWeights, path: Path, architecture: str, writer: StoreWriter) -> Path:
    """Return the path of `adapter` as one GGUF. It is not merged into the base, so that models share that blob."""
    if is_gguf_adapter(path) and len(adapter.files) == 1 and not adapter.base_warning:
        return adapter.files[0]
    return _write_temp_gguf(GgufContents(*adapter.to_gguf(architecture)), "converting adapter", writer)


def _prepare_draft(path: Path, writer: StoreWriter) -> Path:
    """Return the path of the draft model as one GGUF."""
    draft = enable_verification(open_checkpoint(path))
    if draft.files == (path,) and not is_hf_model(path):
        return path
    return _write_temp_gguf(build_gguf_contents(draft, writer.report), "converting draft model", writer)


def _write_temp_gguf(contents: GgufContents, status: str, writer: StoreWriter) -> Path:
    path = writer.create_temp_directory() / "model.gguf"
    contents.write(path, status, writer.report)
    return path


def _add_derived_template(
    resolved_model: ResolvedModel, checkpoint: Checkpoint, report: ProgressCallback
) -> ResolvedModel:
    """Add an equivalent Go template and its stop strings for Ollama 0.24, which has no Jinja. puna still uses Jinja."""
    if resolved_model.renderer or not checkpoint.chat_template or _has_user_template(resolved_model):
        return resolved_model
    try:
        derived = derive_go_template(load_embedded_chat(checkpoint))
    except TemplateError as error:
        raise ModelFileError(f"{checkpoint.origin}: {error} Correct its chat template, or set TEMPLATE.") from error
    if not derived.template:
        _report_notes(
            report, f"this model will chat in puna, and needs a TEMPLATE to chat in Ollama 0.24: {derived.reason}"
        )
    stops = tuple(dict.fromkeys([*(resolved_model.parameters.stop or ()), *derived.stops]))
    parameters = structs.replace(resolved_model.parameters, stop=stops or None)
    return structs.replace(resolved_model, template=derived.template, parameters=parameters)


def _has_user_template(resolved_model: ResolvedModel) -> bool:
    """Return whether the model has a TEMPLATE that puna did not derive."""
    return bool(resolved_model.template) and not resolved_model.renderer and not is_derived(resolved_model.template)


def _report_notes(report: ProgressCallback, *notes: str) -> None:
    for note in notes:
        report(Progress(f"note: {note}"))
