"""`puna convert`: writes a model as one standalone GGUF, with its LoRA adapters merged in."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from puna.chat.derive_go import is_derived
from puna.checkpoint import open_checkpoint
from puna.checkpoint.integrity.verify import enable_verification
from puna.convert.draft_head import open_draft_head, write_draft_head
from puna.convert.gguf_contents import build_gguf_contents, validate_model_graph
from puna.convert.options import QuantTuning
from puna.convert.output import require_new_path, require_writable_directory
from puna.convert.projector import build_projector_contents, list_projector_notes, remove_embedded_tower
from puna.convert.recipe import QuantRecipe
from puna.convert.sources import apply_source_adapters, resolve_sources
from puna.formats.modelfile import Modelfile
from puna.models.sampling_defaults import encode_sampling_metadata, resolve_sampling_defaults
from puna.protocol import Options, Progress
from puna.store import ProgressCallback, ResolvedModel, Store, ignore_progress
from puna.store.projector_files import get_projector_path


def convert_model(
    source: str,
    output_path: Path,
    report: ProgressCallback = ignore_progress,
    *,
    quantize: str | None = None,
    adapters: Sequence[str] = (),
    imatrix: Path | None = None,
    tuning: QuantTuning | None = None,
    store: Store | None = None,
) -> None:
    """Write `source` to `output_path`, which must not exist. `quantize` is a preset's name, or `auto`.

    `source` is a model directory, a GGUF, a stored model, a Hub name or a Hub cache path. A vision tower is written
    to an mmproj file beside `output_path`.
    """
    recipe = QuantRecipe(quantize, imatrix, tuning)
    require_new_path(output_path)
    if recipe.calibrates:
        require_writable_directory(output_path)
    store = store or Store()
    sources = resolve_sources(Modelfile(sources=(source,), adapters=tuple(adapters)), store, report)
    base = enable_verification(open_checkpoint(sources.weights, projector=sources.resolved_model.projector_path))
    checkpoint, _ = apply_source_adapters(base, sources, store, allow_paths=True)
    validate_model_graph(checkpoint)
    draft_head = open_draft_head(sources.resolved_model, output_path, report)
    defaults = resolve_sampling_defaults(checkpoint.metadata, sources.resolved_model.generation_defaults)
    checkpoint = replace(checkpoint, metadata=checkpoint.metadata | encode_sampling_metadata(defaults))
    projector_contents = build_projector_contents(checkpoint)
    projector_path = get_projector_path(output_path)
    if projector_contents:
        require_new_path(projector_path)
    dropped_settings = _describe_dropped_settings(sources.resolved_model)
    for note in (*checkpoint.notes, *list_projector_notes(checkpoint), *dropped_settings):
        report(Progress(f"note: {note}"))
    with recipe:
        text_model = remove_embedded_tower(checkpoint)
        contents = build_gguf_contents(text_model, report, recipe, (checkpoint, sources.resolved_model))
        contents.write(output_path, f"writing {output_path.name}", report)
    if projector_contents:
        try:
            projector_contents.write(projector_path, f"writing {projector_path.name}", report)
        except BaseException:
            output_path.unlink()
            raise
    if draft_head:
        write_draft_head(draft_head, output_path, report)


def _describe_dropped_settings(resolved_model: ResolvedModel) -> list[str]:
    has_derived_template = is_derived(resolved_model.template)
    derived_parameters = Options(stop=resolved_model.parameters.stop if has_derived_template else None)
    settings = {
        "TEMPLATE": resolved_model.template and not has_derived_template,
        "SYSTEM": resolved_model.system,
        "PARAMETER": resolved_model.parameters != derived_parameters,
        "MESSAGE": resolved_model.messages,
    }
    names = ", ".join(name for name, is_present in settings.items() if is_present)
    return [f"a GGUF cannot store the model's {names}. Use `puna export` to keep them."] if names else []
