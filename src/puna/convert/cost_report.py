"""Reports how far a quantized model's output is from its source's, on a short text that the source generates."""

from contextlib import closing
from pathlib import Path

from puna.checkpoint import Checkpoint, open_checkpoint
from puna.errors import DiskError, InferenceError, OutOfMemoryError
from puna.evaluation.generated_text import EVALUATION_PROMPTS, generate_text
from puna.evaluation.metrics import Reference
from puna.evaluation.scoring_model import ScoringModel
from puna.graph.model_graph import Task
from puna.protocol import Progress
from puna.runtime.model_spec import ModelSpec
from puna.store import ProgressCallback, ResolvedModel, ignore_progress

_TOKEN_COUNT = 192
_MAX_REPLY_TOKENS = 48
_LARGE_KL_DIVERGENCE = 0.1


def report_quantization_cost(
    source: Checkpoint, resolved_model: ResolvedModel, is_calibrated: bool, report: ProgressCallback
) -> None:
    """Compare `resolved_model` with `source`, which has the same adapters. Only a generative model is compared."""
    if ModelSpec(source).graph.task is not Task.GENERATE:
        return
    report(Progress("comparing with the source"))
    quantized = open_checkpoint(Path(resolved_model.weights), [Path(path) for path in resolved_model.adapters])
    try:
        with ScoringModel(source, resolved_model) as model:
            samples = generate_text(model, EVALUATION_PROMPTS, _TOKEN_COUNT, _MAX_REPLY_TOKENS, ignore_progress)
            reference = Reference(model, samples, ignore_progress)
        with closing(reference), ScoringModel(quantized, resolved_model) as model:
            scores = reference.compare_model(model, ignore_progress)
    except OutOfMemoryError:
        report(Progress("quantization: not measured, because the source does not fit in memory here."))
        return
    except (DiskError, InferenceError) as error:
        report(Progress(f"quantization: not measured. {error}"))
        return
    divergence, error_bar = scores.kl_divergence
    agreement = scores.compute_agreement(reference.scores).mean
    report(
        Progress(
            f"quantization: KL divergence {divergence:.4f} ± {error_bar:.4f} and top-1 agreement {agreement:.0%} "
            f"with the source, on {len(scores.top_ids)} tokens"
        )
    )
    if divergence > _LARGE_KL_DIVERGENCE:
        remedy = "Use more bits" if is_calibrated else "Add --calibrate with your training data, or use more bits"
        report(
            Progress(f"warning: quantization changed this model's output a lot. {remedy}. Compare with `puna eval`.")
        )
