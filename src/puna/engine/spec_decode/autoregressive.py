"""The drafting loop of the proposers that run a network once for each draft token."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from puna.backends.interface import ScheduledSequence, SequenceOutput
from puna.engine.latency_model import StepLatencyModel
from puna.engine.request import GenerationRequest
from puna.engine.spec_decode.acceptance import CONFIDENCE_LOGPROB_COUNT, AcceptanceModel, compute_confidence
from puna.engine.spec_decode.interface import DraftPlan, Drafts


class AutoregressiveProposer(ABC):
    """A Proposer that ends each draft when its confidence makes a further token unprofitable.

    `vocabulary_size` counts the ids that both the draft network and the target model have.
    """

    def __init__(self, vocabulary_size: int, clock: Callable[[], float]) -> None:
        self._vocabulary_size = vocabulary_size
        self._clock = clock
        self._latency_model = StepLatencyModel()
        self._acceptance_models: dict[GenerationRequest, AcceptanceModel] = defaultdict(AcceptanceModel)

    def estimate_acceptance(self, request: GenerationRequest, max_length: int, min_probability: float) -> list[float]:
        model = self._acceptance_models[request]
        model.score_draft(request.tokens)
        probabilities = (model.mean_rate**length for length in range(1, max_length + 1))
        return [probability for probability in probabilities if probability > min_probability]

    def estimate_token_seconds(self, request_count: int) -> float:
        return self._latency_model.estimate_seconds(request_count) / request_count

    def propose_drafts(self, plan: DraftPlan) -> Drafts:
        drafts: Drafts = {request: [] for request in plan.draft_lengths}
        probabilities = dict.fromkeys(drafts, 1.0)
        # The request's own seed gives both models the same noise, which raises the acceptance rate.
        samplings = {request: replace(request.sampling, top_logprobs=CONFIDENCE_LOGPROB_COUNT) for request in drafts}
        active_drafts = drafts
        while active_drafts:
            batch = self._schedule_step(active_drafts)
            for request, scheduled in batch.items():
                scheduled.sampling = samplings[request]
            outputs = self._run_timed_step(list(batch.values())) if batch else []
            active_drafts = {}
            for request, output in zip(batch, outputs, strict=True):
                if not output.sampled_tokens or output.sampled_tokens[0].token >= self._vocabulary_size:
                    continue
                (sampled,) = output.sampled_tokens
                draft = drafts[request]
                model = self._acceptance_models[request]
                position = len(request.tokens) + len(draft)
                confidence = compute_confidence(sampled, request.sampling, position)
                probabilities[request] *= model.add_draft_token(sampled.token, position, confidence)
                if probabilities[request] < plan.min_verify_probability or sampled.token in request.end_ids:
                    continue
                draft.append(sampled.token)
                is_profitable = probabilities[request] * model.mean_rate > plan.min_draft_probability
                if is_profitable and len(draft) < plan.max_lengths[request]:
                    active_drafts[request] = draft
        return drafts

    def release_request(self, request: GenerationRequest) -> None:
        self._acceptance_models.pop(request, None)

    def clear(self) -> None:
        self._acceptance_models.clear()

    @abstractmethod
    def _schedule_step(self, drafts: Drafts) -> dict[GenerationRequest, ScheduledSequence]:
        """Return the batch that extends each of `drafts` by a token. A request that is left out ends its draft."""

    @abstractmethod
    def _execute_step(self, batch: Sequence[ScheduledSequence]) -> list[SequenceOutput]: ...

    def _run_timed_step(self, batch: Sequence[ScheduledSequence]) -> list[SequenceOutput]:
        start = self._clock()
        outputs = self._execute_step(batch)
        self._latency_model.record_step(sum(len(scheduled.tokens) for scheduled in batch), self._clock() - start)
        return outputs
