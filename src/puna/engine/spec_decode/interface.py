"""The interface between speculative decoding and a source of draft tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from puna.engine.request import GenerationRequest

type Drafts = dict[GenerationRequest, list[int]]


@dataclass(frozen=True, slots=True)
class DraftPlan:
    """What to draft before the next step. The engine loop executes it, because drafting may run a model."""

    proposer: Proposer
    draft_lengths: Mapping[GenerationRequest, int]  # the best lengths, given `estimate_acceptance`
    # A proposer that learns each token's acceptance probability as it drafts may instead continue up to `max_lengths`,
    # while the probability repays the time to draft and verify a token. It drops those that do not repay verification.
    max_lengths: Mapping[GenerationRequest, int]
    min_draft_probability: float
    min_verify_probability: float


class Proposer(Protocol):
    """Proposes draft tokens. Each step, the planner collects every proposer's estimates and drafts with the best."""

    def estimate_acceptance(self, request: GenerationRequest, max_length: int, min_probability: float) -> list[float]:
        """Return, for each draft position, the probability that the draft is accepted up to and including it.

        The list has at most `max_length` entries, all above `min_probability`.
        """

    def estimate_token_seconds(self, request_count: int) -> float:
        """Return the time to propose one token when `request_count` requests are drafted together."""

    def propose_drafts(self, plan: DraftPlan) -> Drafts:
        """Requires `estimate_acceptance` for the plan's requests, earlier in the same step."""

    def release_request(self, request: GenerationRequest) -> None:
        """Drop any state of `request`, which has finished, been preempted or had its context shifted."""

    def clear(self) -> None:
        """Drop the state of all requests, and any cached state."""
