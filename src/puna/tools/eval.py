"""`puna eval`: the perplexity of models and their divergence from a reference, with one model in memory at a time."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from puna.checkpoint import Checkpoint, open_checkpoint
from puna.errors import RequestError
from puna.evaluation.data_file import Record, read_data_file
from puna.evaluation.generated_text import EVALUATION_PROMPTS, generate_text
from puna.evaluation.metrics import Reference, TokenScores, score_model
from puna.evaluation.samples import Sample, SampleBuilder
from puna.evaluation.scoring_model import ScoringModel, require_generative
from puna.protocol import Progress
from puna.registry import resolve_or_pull
from puna.runtime.model_spec import ModelSpec
from puna.store import ProgressCallback, ResolvedModel
from puna.tokenizer import Tokenizer

_FILE_TOKEN_COUNT = 4096
_GENERATED_TOKEN_COUNT = 2048
_MAX_REPLY_TOKENS = 128
_DISAGREEMENT_COUNT = 3
_EXCERPT_TOKENS = 12


class Disagreement(Struct):
    """A position with a high KL divergence, and the most probable next token of each model."""

    location: str
    context: str
    kl_divergence: float
    reference_token: str
    reference_probability: float
    token: str
    probability: float


class ModelResult(Struct):
    """Each `*_error` is a standard error. The fields that need a reference are None without one."""

    model: str
    size: int
    token_count: int
    tokens_per_second: float
    perplexity: float
    perplexity_error: float
    kl_divergence: float | None = None
    kl_divergence_error: float | None = None
    kl_divergence_p99: float | None = None
    top1_agreement: float | None = None
    top1_agreement_error: float | None = None
    disagreements: tuple[Disagreement, ...] = ()


class Evaluation(Struct):
    reference: ModelResult | None
    models: list[ModelResult]


def evaluate_models(
    names: Sequence[str],
    reference_name: str | None,
    text_path: Path | None,
    report: ProgressCallback,
    *,
    context_length: int | None = None,
    max_tokens: int | None = None,
) -> Evaluation:
    """Score up to `max_tokens` of `text_path`, or else of text that the reference or the first model generates.

    The reference's tokenizer and template apply to every model. With a file and no reference, each uses its own.
    """
    records = read_data_file(text_path) if text_path else None
    models = [_open_model(name, report) for name in ([reference_name, *names] if reference_name else names)]
    shares_tokens = bool(reference_name) or records is None
    tokenizer = models[0][0].tokenizer
    if shares_tokens:
        for checkpoint, resolved_model in models[1:]:
            _require_same_vocabulary(checkpoint.tokenizer, tokenizer, resolved_model.name, models[0][1].name)
    results = []
    samples: list[Sample] = []
    reference = None
    with ExitStack() as stack:
        for checkpoint, resolved_model in models:
            with ScoringModel(checkpoint, resolved_model) as model:
                if records is not None and not (samples and shares_tokens):
                    samples = _select_samples(model, records, context_length, max_tokens or _FILE_TOKEN_COUNT, report)
                elif not samples:
                    token_count = max_tokens or _GENERATED_TOKEN_COUNT
                    samples = generate_text(model, EVALUATION_PROMPTS, token_count, _MAX_REPLY_TOKENS, report)
                if reference:
                    scores = reference.compare_model(model, report)
                    result = _add_comparison(_build_result(model, checkpoint, scores), scores, reference, tokenizer)
                elif reference_name:
                    reference = stack.enter_context(closing(Reference(model, samples, report)))
                    result = _build_result(model, checkpoint, reference.scores)
                else:
                    result = _build_result(model, checkpoint, score_model(model, samples, report))
            results.append(result)
    return Evaluation(results[0], results[1:]) if reference_name else Evaluation(None, results)


def _open_model(name: str, report: ProgressCallback) -> tuple[Checkpoint, ResolvedModel]:
    resolved_model = replace(resolve_or_pull(name, report), name=name)
    checkpoint = open_checkpoint(Path(resolved_model.weights), [Path(path) for path in resolved_model.adapters])
    require_generative(ModelSpec(checkpoint).graph, name)
    for note in checkpoint.notes:
        report(Progress(f"note: {name}: {note}"))
    return checkpoint, resolved_model


def _require_same_vocabulary(tokenizer: Tokenizer, expected: Tokenizer, name: str, expected_name: str) -> None:
    if len(tokenizer) != len(expected):
        difference = f"it has {len(tokenizer):,} tokens, not {len(expected):,}"
    else:
        # Converters name padding rows and control tokens differently.
        ignored_ids = tokenizer.unused_ids | expected.unused_ids | tokenizer.control_ids | expected.control_ids
        pairs = enumerate(zip(tokenizer.byte_table, expected.byte_table, strict=True))
        token_id = next((index for index, (a, b) in pairs if a != b and index not in ignored_ids), None)
        if token_id is None:
            return
        difference = f"token {token_id} differs"
    raise RequestError(
        f"{name} does not have the vocabulary of {expected_name}: {difference}. "
        "To compare their perplexity alone, give --text and no --reference."
    )


def _select_samples(
    model: ScoringModel, records: list[Record], context_length: int | None, max_tokens: int, report: ProgressCallback
) -> list[Sample]:
    """Return the first samples of `records`, with at most `max_tokens` scored tokens."""
    if context_length and context_length > model.context_length:
        raise RequestError(f"--context is {context_length}, but {model.name} can process only {model.context_length}.")
    builder = SampleBuilder(model.processor.chat, context_length, model.context_length)
    samples = []
    remaining_count = max_tokens
    for sample in builder.iterate_samples(records, max_tokens, keep_remainder=False):
        if sample.scored_count > remaining_count:
            scored_indices = [index for span in sample.scored_spans for index in span]
            samples.append(sample.truncate(scored_indices[remaining_count]))
            report(Progress(f"note: only the first {max_tokens:,} tokens are scored. Raise --max-tokens for more."))
            break
        samples.append(sample)
        remaining_count -= sample.scored_count
    if count := builder.truncated_chat_count:
        report(Progress(f"note: chats truncated to {builder.chat_length:,} tokens: {count}. See --context."))
    samples = [sample for sample in samples if sample.scored_count]
    if not samples:
        raise RequestError(f"{records[0].location}: no token can be scored. Give a longer text, or raise --context.")
    return samples


def _build_result(model: ScoringModel, checkpoint: Checkpoint, scores: TokenScores) -> ModelResult:
    size = sum(path.stat().st_size for path in checkpoint.files)
    return ModelResult(model.name, size, len(scores.top_ids), scores.tokens_per_second, *scores.perplexity)


def _add_comparison(
    result: ModelResult, scores: TokenScores, reference: Reference, tokenizer: Tokenizer
) -> ModelResult:
    def decode_tokens(token_ids: Sequence[int]) -> str:
        return b"".join(tokenizer.token_bytes(int(token_id)) for token_id in token_ids).decode(errors="replace")

    expected = reference.scores
    positions = [(sample, index) for sample in reference.samples for span in sample.scored_spans for index in span]
    differing_rows = np.flatnonzero(scores.top_ids != expected.top_ids)
    disagreements = []
    for row in sorted(differing_rows, key=lambda row: -scores.kl_divergences[row])[:_DISAGREEMENT_COUNT]:
        sample, index = positions[row]
        disagreements.append(
            Disagreement(
                sample.location,
                decode_tokens(sample.tokens[max(index - _EXCERPT_TOKENS, 0) : index]),
                float(scores.kl_divergences[row]),
                decode_tokens([expected.top_ids[row]]),
                float(expected.top_probabilities[row]),
                decode_tokens([scores.top_ids[row]]),
                float(scores.top_probabilities[row]),
            )
        )
    agreement = scores.compute_agreement(expected)
    return replace(
        result,
        kl_divergence=scores.kl_divergence.mean,
        kl_divergence_error=scores.kl_divergence.standard_error,
        kl_divergence_p99=float(np.percentile(scores.kl_divergences, 99)),
        top1_agreement=agreement.mean,
        top1_agreement_error=agreement.standard_error,
        disagreements=tuple(disagreements),
    )
