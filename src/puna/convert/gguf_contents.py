"""Builds the metadata and tensors of a GGUF that puna, llama.cpp and Ollama all run, from any `Checkpoint`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from puna.backends.llamacpp.unsupported import ignores_sliding_window
from puna.chat import ChatFormatter, TemplateError, TemplateSources
from puna.chat.input_template import load_input_template
from puna.checkpoint import Checkpoint
from puna.checkpoint.checkpoint import EOS_IDS_KEY
from puna.convert.presets import find_nearest_preset
from puna.convert.recipe import QuantRecipe
from puna.errors import UnsupportedError
from puna.files import atomic_write, remove_stale_partial_files
from puna.formats.checksum_io import write_gguf_with_checksums
from puna.formats.gguf import Metadata, compute_gguf_size, keys
from puna.formats.tensor import Tensor
from puna.graph.model_graph import Task
from puna.models.build import build_graph
from puna.models.hparams import HParams
from puna.models.sentence_prompts import SentencePrompts
from puna.models.task import detect_task
from puna.protocol import Progress
from puna.quant.types import GgmlType
from puna.store import ProgressCallback, ResolvedModel
from puna.store.writer import require_disk_space
from puna.tokenizer.gguf import CUSTOM_PRE_TOKENIZER

_EOT_KEY = "tokenizer.ggml.eot_token_id"
_ADD_EOS_KEY = "tokenizer.ggml.add_eos_token"
_REPORT_INTERVAL_BYTES = 8 << 20


@dataclass(frozen=True)
class GgufContents:
    metadata: Metadata
    tensors: Mapping[str, Tensor]

    def write(self, path: Path, status: str, report: ProgressCallback) -> None:
        """Write the GGUF atomically, with a checksum per tensor. `status` labels the progress reports."""
        if path.parent.is_dir():
            remove_stale_partial_files(path.parent)
            require_disk_space(path.parent, compute_gguf_size(self.metadata, self.tensors), path.name)
        meter = ProgressMeter(status, sum(tensor.nbytes for tensor in self.tensors.values()), report)
        with atomic_write(path) as file:
            write_gguf_with_checksums(file, self.metadata, self.tensors, lambda _, data: meter.advance(len(data)))


class ProgressMeter:
    """Counts bytes for one progress bar, and reports every `_REPORT_INTERVAL_BYTES` and at the end."""

    def __init__(self, status: str, total: int, report: ProgressCallback) -> None:
        self._status = status
        self._total = total
        self._report = report
        self._completed = 0
        report(Progress(status, total=total))

    def advance(self, size: int) -> None:
        previous_interval = self._completed // _REPORT_INTERVAL_BYTES
        self._completed += size
        if self._completed // _REPORT_INTERVAL_BYTES != previous_interval or self._completed == self._total:
            self._report(Progress(self._status, total=self._total, completed=self._completed))


def validate_model_graph(checkpoint: Checkpoint) -> None:
    """Raise on a missing tensor or a wrong shape. An unsupported architecture passes, since llama.cpp may run it."""
    with suppress(UnsupportedError):
        build_graph(checkpoint.metadata, checkpoint.tensors)


def build_gguf_contents(
    checkpoint: Checkpoint,
    report: ProgressCallback,
    recipe: QuantRecipe | None = None,
    calibration_model: tuple[Checkpoint, ResolvedModel] | None = None,
) -> GgufContents:
    """Merge the LoRA weights and apply `recipe`. Without a recipe, unmerged matrices keep their type."""
    recipe = recipe or QuantRecipe()
    merged = {}
    for name, lora in checkpoint.lora_weights.items():
        weight = checkpoint.tensors[name]
        merged[name] = lora.merge_into(weight, exact=recipe.retypes_all or weight.type is GgmlType.F32)
    metadata = checkpoint.metadata | _build_eot_metadata(checkpoint) | _build_add_eos_metadata(checkpoint)
    metadata |= _build_rerank_template_metadata(checkpoint)
    added_metadata, tensors = recipe.apply(metadata, {**checkpoint.tensors, **merged}, calibration_model, report)
    is_requantized = any(
        _is_quantized(source) and _is_quantized(tensors[name]) and tensors[name] is not source
        for name, source in checkpoint.tensors.items()
    )
    if recipe.changes_types and is_requantized:
        report(Progress("note: the source is already quantized, so the error is larger than from the original."))
    if any(tensors[name].type.count_bytes(256) < 256 for name in merged):
        report(
            Progress(f"note: {recipe.description} may round away a small LoRA update. `puna create` keeps it exact.")
        )
    if checkpoint.metadata.get(keys.TOKENIZER_PRE) == CUSTOM_PRE_TOKENIZER:
        report(Progress("note: llama.cpp and Ollama do not implement this model's pre-tokenizer. Run it in puna."))
    with suppress(UnsupportedError):
        if ignores_sliding_window(build_graph(checkpoint.metadata, checkpoint.tensors), checkpoint.architecture):
            report(Progress("note: llama.cpp ignores this model's sliding window, so run long prompts in puna."))
    if keys.FILE_TYPE not in metadata and (preset := find_nearest_preset(tensors)):
        added_metadata.setdefault(keys.FILE_TYPE, preset.file_type)
    return GgufContents(metadata | added_metadata, tensors)


def load_embedded_chat(checkpoint: Checkpoint) -> ChatFormatter:
    """Return a formatter for the checkpoint's own Jinja template, ignoring any Modelfile TEMPLATE."""
    return ChatFormatter(checkpoint.tokenizer, TemplateSources.from_model(None, checkpoint.metadata), checkpoint.origin)


def _build_eot_metadata(checkpoint: Checkpoint) -> dict[str, int]:
    """Declare an EOT token, because llama.cpp stops at that but reads neither the EOS id list nor the template."""
    if _EOT_KEY in checkpoint.metadata or not checkpoint.chat_template:
        return {}
    declared_ids = checkpoint.metadata[EOS_IDS_KEY] if checkpoint.metadata.get_length(EOS_IDS_KEY) else []
    stop_ids = sorted(checkpoint.eos_ids.intersection(declared_ids))
    with suppress(TemplateError):
        turn_end_id = load_embedded_chat(checkpoint).turn_end_id
        if turn_end_id is not None:
            stop_ids = [turn_end_id]
    extra_stop_ids = [token_id for token_id in stop_ids if token_id != checkpoint.tokenizer.eos_id]
    return {_EOT_KEY: extra_stop_ids[-1]} if extra_stop_ids else {}


def _build_add_eos_metadata(checkpoint: Checkpoint) -> dict[str, bool]:
    """Clear a generative model's `add_eos_token`, which trainers set. llama.cpp would append EOS to every prompt."""
    if not checkpoint.metadata.get(_ADD_EOS_KEY):
        return {}
    task = detect_task(HParams(checkpoint.metadata, checkpoint.origin), checkpoint.tensors)
    return {_ADD_EOS_KEY: False} if task is Task.GENERATE else {}


def _build_rerank_template_metadata(checkpoint: Checkpoint) -> dict[str, str]:
    """Render a reranker's chat template with placeholders, which is the only form in which llama.cpp applies it."""
    hparams = HParams(checkpoint.metadata, checkpoint.origin)
    if detect_task(hparams, checkpoint.tensors) is not Task.RANK or "rerank" in checkpoint.chat_templates:
        return {}
    template = load_input_template(hparams, checkpoint.tokenizer, checkpoint.chat_templates)
    if template is None:
        return {}
    prompt = SentencePrompts.from_hparams(hparams).get_text(None)
    return {f"{keys.CHAT_TEMPLATE}.rerank": template.render_texts(("{query}", "{document}"), prompt)}


def _is_quantized(tensor: Tensor) -> bool:
    return tensor.type.block_weights > 1
