"""Selects the token sequences to calibrate on: a sample of a data file, or text that the model generates."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from puna.checkpoint import Checkpoint
from puna.convert.presets import QUANT_PRESETS, choose_tensor_types
from puna.convert.quantize import quantize_tensors
from puna.engine.inputs.processor import ModelProcessor
from puna.errors import OutOfMemoryError, RequestError
from puna.evaluation.data_file import Document, Record
from puna.evaluation.generated_text import CALIBRATION_PROMPTS, generate_text
from puna.evaluation.samples import SampleBuilder
from puna.evaluation.scoring_model import ScoringModel, require_generative
from puna.models.build import build_graph
from puna.protocol import Progress
from puna.store import ProgressCallback, ResolvedModel

_FILE_TOKEN_COUNT = 16384
_GENERATED_TOKEN_COUNT = 8192
_MAX_REPLY_TOKENS = 256
_MIN_TOKEN_COUNT = 1024  # with fewer, a note says that the text is short
_PIECE_CHARACTERS = 8192  # the unit in which a long document is sampled
_GENERATION_PRESETS = ("Q8_0", "Q4_K_S", "Q2_K")  # the first that fits in memory generates the text


def select_calibration_samples(
    checkpoint: Checkpoint,
    resolved_model: ResolvedModel,
    records: Sequence[Record] | None,
    max_tokens: int | None,
    report: ProgressCallback,
) -> list[list[int]]:
    """Return about `max_tokens` of `records`, or of generated text if that is None. The result is deterministic."""
    graph = build_graph(checkpoint.metadata, checkpoint.tensors)
    require_generative(graph, checkpoint.origin)
    if records is None:
        with _load_for_generation(checkpoint, resolved_model) as model:
            token_count = max_tokens or _GENERATED_TOKEN_COUNT
            generated = generate_text(model, CALIBRATION_PROMPTS, token_count, _MAX_REPLY_TOKENS, report)
        return [sample.tokens for sample in generated]
    max_tokens = max_tokens or _FILE_TOKEN_COUNT
    chat = ModelProcessor(checkpoint, resolved_model, is_generative=True).chat
    builder = SampleBuilder(chat, None, graph.context_length)
    # Data sets are often sorted by topic, so the first records are not representative.
    pieces = [piece for record in records for piece in _split_long_document(record, 8 * max_tokens)]
    random.Random(0).shuffle(pieces)
    samples = []
    token_count = 0
    for sample in builder.iterate_samples(pieces, max_tokens, keep_remainder=True):
        samples.append(sample.tokens[: max_tokens - token_count])
        token_count += len(samples[-1])
        if token_count == max_tokens:
            break
    if not token_count:
        raise RequestError(f"{records[0].location}: there is no text to calibrate on. Give a file with text.")
    if token_count < min(_MIN_TOKEN_COUNT, max_tokens):
        report(Progress(f"note: the calibration text has only {token_count:,} tokens. Several thousand work better."))
    return samples


def _split_long_document(record: Record, max_characters: int) -> list[Record]:
    if not isinstance(record, Document) or len(record.text) <= max_characters:
        return [record]
    starts = range(0, len(record.text), _PIECE_CHARACTERS)
    return [replace(record, text=record.text[start : start + _PIECE_CHARACTERS]) for start in starts]


def _load_for_generation(checkpoint: Checkpoint, resolved_model: ResolvedModel) -> ScoringModel:
    """Quantize while loading, because decoding is bound by memory bandwidth, and the source may not fit."""
    for name in _GENERATION_PRESETS:
        types = choose_tensor_types(checkpoint.metadata, checkpoint.tensors, QUANT_PRESETS[name], False)
        smaller_types = {
            key: type
            for key, type in types.items()
            if type.count_bytes(checkpoint.tensors[key].shape[-1]) < checkpoint.tensors[key].row_bytes
        }
        _, tensors = quantize_tensors(checkpoint.metadata, checkpoint.tensors, None, types=smaller_types)
        with suppress(OutOfMemoryError):
            return ScoringModel(replace(checkpoint, tensors=tensors), resolved_model)
    raise OutOfMemoryError(
        f"{checkpoint.origin}: the model does not fit in memory, so it cannot generate calibration text. "
        "Give a data file, which is processed one layer at a time."
    )
