"""Chooses the proposer and the draft lengths of speculative decoding that maximize a step's expected throughput.

Drafts affect only speed: the target model's own sample decides every output token.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from puna.engine.latency_model import StepLatencyModel
from puna.engine.request import GenerationRequest
from puna.engine.spec_decode.interface import DraftPlan, Proposer

MIN_ACCEPTANCE_PROBABILITY = 0.07  # a less likely draft token is not considered
# Acceptance probabilities are discounted, so that drafting must beat plain decoding by a margin.
_ACCEPTANCE_SCALE = 0.85
_ACCEPTANCE_MARGIN = 0.03


class _DraftCandidate(NamedTuple):
    """One token that could be drafted."""

    acceptance_probability: float
    request: GenerationRequest


class DraftPlanner:
    """Selects among `proposers` at each step. The earlier one wins a tie."""

    def __init__(self, latency_model: StepLatencyModel, proposers: Sequence[Proposer]) -> None:
        self._latency_model = latency_model
        self._proposers = proposers

    def plan_drafts(
        self, max_lengths: Mapping[GenerationRequest, int], decode_token_count: int, token_budget: int
    ) -> DraftPlan | None:
        """Plan at most `token_budget` draft tokens in total, for a step that has `decode_token_count` tokens."""
        best_proposer = None
        best_lengths: Mapping[GenerationRequest, int] = {}
        best_throughput = 0.0
        for proposer in self._proposers:
            candidates = [
                _DraftCandidate(probability, request)
                for request, max_length in max_lengths.items()
                for probability in proposer.estimate_acceptance(request, max_length, MIN_ACCEPTANCE_PROBABILITY)
            ]
            if not candidates:
                continue
            candidates.sort(key=attrgetter("acceptance_probability"), reverse=True)
            draft_lengths, throughput = self._select_draft_lengths(
                proposer, candidates[:token_budget], len(max_lengths), decode_token_count
            )
            if draft_lengths and throughput > best_throughput:
                best_proposer = proposer
                best_lengths = draft_lengths
                best_throughput = throughput
        if best_proposer is None:
            return None
        # A token's time costs the output that the step would produce in it, at the planned throughput.
        extra_count = sum(best_lengths.values()) + len(best_lengths)
        estimate_seconds = self._latency_model.estimate_seconds
        extra_seconds = estimate_seconds(decode_token_count + extra_count) - estimate_seconds(decode_token_count)
        verify_seconds = extra_seconds / extra_count
        draft_seconds = best_proposer.estimate_token_seconds(len(best_lengths))
        max_length = max(token_budget // len(best_lengths), 1)
        return DraftPlan(
            best_proposer,
            best_lengths,
            {request: min(max_lengths[request], max_length) for request in best_lengths},
            min_draft_probability=max(best_throughput * (verify_seconds + draft_seconds), MIN_ACCEPTANCE_PROBABILITY),
            min_verify_probability=best_throughput * verify_seconds,
        )

    def release_request(self, request: GenerationRequest) -> None:
        for proposer in self._proposers:
            proposer.release_request(request)

    def clear(self) -> None:
        for proposer in self._proposers:
            proposer.clear()

    def _select_draft_lengths(
        self, proposer: Proposer, candidates: list[_DraftCandidate], request_count: int, decode_token_count: int
    ) -> tuple[Mapping[GenerationRequest, int], float]:
        """Return the draft lengths of the prefix of `candidates` with the most tokens per second, and that rate."""
        decode_seconds = self._latency_model.estimate_seconds(decode_token_count)
        if not decode_seconds:
            return {}, 0.0
        proposal_seconds = proposer.estimate_token_seconds(request_count)
        expected_token_count = float(request_count)
        best_count = 0
        best_throughput = request_count / decode_seconds
        for count, candidate in enumerate(candidates, 1):
            expected_token_count += _ACCEPTANCE_SCALE * candidate.acceptance_probability - _ACCEPTANCE_MARGIN
            seconds = self._latency_model.estimate_seconds(decode_token_count + count) + count * proposal_seconds
            throughput = expected_token_count / seconds
            if throughput > best_throughput:
                best_count = count
                best_throughput = throughput
        return Counter(candidate.request for candidate in candidates[:best_count]), best_throughput


def truncate_at_end_token(draft: list[int], request: GenerationRequest) -> list[int]:
    """Drop an end token and what follows it: the logits after an end token are never sampled."""
    return next((draft[:index] for index, token in enumerate(draft) if token in request.end_ids), draft)
