"""Per-token log-likelihood, KL divergence and top-1 agreement, and their means with standard errors."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna import settings
from puna.errors import DiskError
from puna.evaluation.samples import Sample
from puna.evaluation.scoring_model import ScoringModel
from puna.evaluation.scratch_file import open_scratch_file
from puna.protocol import Progress
from puna.store import ProgressCallback
from puna.system import count_usable_cores

Floats = NDArray[np.float32]
# A stored logit is its distance below the row's maximum, in 16-bit fixed point. Rounding adds under 1e-7 to a KL.
_STEPS_PER_LOGIT = 1024
_ROWS_PER_TASK = 4  # few enough to stay in a core's cache


class Estimate(NamedTuple):
    mean: float
    standard_error: float

    @classmethod
    def from_values(cls, values: NDArray[np.generic]) -> Estimate:
        floats = values.astype(np.float64)
        return cls(float(floats.mean()), float(floats.std()) / math.sqrt(max(len(floats) - 1, 1)))


@dataclass(frozen=True)
class TokenScores:
    """Each array has one element per scored token."""

    log_likelihoods: Floats
    top_ids: NDArray[np.intp]
    top_probabilities: Floats
    kl_divergences: Floats  # from the reference; zero if there is none
    tokens_per_second: float

    @property
    def perplexity(self) -> Estimate:
        loss, error = Estimate.from_values(-self.log_likelihoods)
        perplexity = math.exp(min(loss, 700))
        return Estimate(perplexity, perplexity * error)

    @property
    def kl_divergence(self) -> Estimate:
        return Estimate.from_values(self.kl_divergences)

    def compute_agreement(self, reference: TokenScores) -> Estimate:
        return Estimate.from_values(self.top_ids == reference.top_ids)


def compute_kl_divergences(reference_logits: Floats, logits: Floats) -> Floats:
    """Return KL(reference || model) in nats for each row. Both arrays must have row maxima of zero."""
    weights = np.exp(reference_logits)
    reference_sums = weights.sum(axis=1)
    weights *= reference_logits - logits
    divergences: Floats = weights.sum(axis=1) / reference_sums + np.log(np.exp(logits).sum(axis=1) / reference_sums)
    return np.maximum(divergences, np.float32(0))


def score_model(model: ScoringModel, samples: Sequence[Sample], report: ProgressCallback) -> TokenScores:
    return _score_samples(model, samples, report, lambda logits: None)


class Reference:
    """A model's scores and logits on `samples`. The logits are on disk, so that it can be unloaded."""

    def __init__(self, model: ScoringModel, samples: Sequence[Sample], report: ProgressCallback) -> None:
        self.samples = samples
        self.vocabulary_size = model.vocabulary_size
        size = 2 * model.vocabulary_size * sum(sample.scored_count for sample in samples)
        self._file: IO[bytes] = open_scratch_file(size, "the reference's logits")
        try:
            self.scores = _score_samples(model, samples, report, self._write_logits)
        except BaseException:
            self._file.close()
            raise

    def compare_model(self, model: ScoringModel, report: ProgressCallback) -> TokenScores:
        """Score `model`, which must have the reference's vocabulary."""
        self._file.seek(0)
        return _score_samples(model, self.samples, report, self._read_logits)

    def close(self) -> None:
        self._file.close()

    def _write_logits(self, logits: Floats) -> None:
        try:
            for row in logits:
                steps = (row.max() - row) * np.float32(_STEPS_PER_LOGIT) + np.float32(0.5)
                self._file.write(np.minimum(steps, 65535).astype(np.uint16).data)
        except OSError as error:
            raise DiskError(f"cannot save the reference's logits: {error.strerror}. Free some disk space.") from None

    def _read_logits(self, logits: Floats) -> NDArray[np.uint16]:
        return np.frombuffer(self._file.read(2 * logits.size), np.uint16).reshape(logits.shape)


def _score_samples(
    model: ScoringModel,
    samples: Sequence[Sample],
    report: ProgressCallback,
    on_logits: Callable[[Floats], NDArray[np.uint16] | None],
) -> TokenScores:
    """`on_logits` is called with each batch of logits, and returns the reference's stored rows for it, if any."""
    targets = np.array([sample.tokens[index] for sample in samples for span in sample.scored_spans for index in span])
    log_likelihoods, top_probabilities, kl_divergences = np.zeros((3, len(targets)), np.float32)
    top_ids = np.zeros(len(targets), np.intp)

    def score_rows(first_index: int, logits: Floats, reference_steps: NDArray[np.uint16] | None) -> None:
        indices = slice(first_index, first_index + len(logits))
        rows = np.arange(len(logits))
        top_ids[indices] = logits.argmax(axis=1)
        logits -= logits[rows, top_ids[indices], None]
        sums = np.exp(logits).sum(axis=1)
        top_probabilities[indices] = 1 / sums
        log_likelihoods[indices] = logits[rows, targets[indices]] - np.log(sums)
        if reference_steps is not None:
            reference_logits = np.multiply(reference_steps, -1 / _STEPS_PER_LOGIT, dtype=np.float32)
            kl_divergences[indices] = compute_kl_divergences(reference_logits, logits)

    status = f"scoring {model.name}"
    completed = 0
    report(Progress(status, total=len(targets), unit="tokens"))
    with ThreadPoolExecutor(settings.get_thread_count() or count_usable_cores()) as pool:
        for logits in model.iterate_logits(samples):
            stored = on_logits(logits)
            batches = [slice(start, start + _ROWS_PER_TASK) for start in range(0, len(logits), _ROWS_PER_TASK)]
            futures = [
                pool.submit(score_rows, completed + rows.start, logits[rows], None if stored is None else stored[rows])
                for rows in batches
            ]
            for future in futures:
                future.result()
            completed += len(logits)
            report(Progress(status, total=len(targets), completed=completed, unit="tokens"))
    return TokenScores(log_likelihoods, top_ids, top_probabilities, kl_divergences, model.get_prefill_rate(samples))
