"""Speculative decoding with a draft model: a small model with the target model's vocabulary."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from puna.backends.interface import ScheduledSequence, SequenceOutput
from puna.engine.prefix_cache import PrefixCache, SequenceHandle, count_common_prefix
from puna.engine.request import GenerationRequest
from puna.engine.spec_decode.autoregressive import AutoregressiveProposer
from puna.engine.spec_decode.interface import DraftPlan, Drafts

_MAX_PREFILL_TOKENS = 128  # in each draft step, so that the draft model's prefill does not stall decoding


@dataclass(slots=True)
class _DraftState:
    handle: SequenceHandle
    verified_length: int  # `handle.tokens` up to here are the request's; the rest are the last draft
    verified_fork_id: int | None = None  # while a recurrent model drafts: its sequence at `verified_length`


class DraftModelProposer(AutoregressiveProposer):
    """Decodes with the runner of `cache`. A request gets no draft until the draft model has prefilled its prompt.

    Without `supports_rollback`, the model returns to a fork after each draft, and recomputes the accepted tokens.
    """

    def __init__(
        self,
        cache: PrefixCache,
        vocabulary_size: int,
        context_length: int,
        clock: Callable[[], float] = time.perf_counter,
        *,
        supports_rollback: bool = True,
    ) -> None:
        super().__init__(vocabulary_size, clock)
        self._runner = cache.runner
        self._cache = cache
        self._context_length = context_length
        self._supports_rollback = supports_rollback
        self._states: dict[GenerationRequest, _DraftState] = {}

    def estimate_acceptance(self, request: GenerationRequest, max_length: int, min_probability: float) -> list[float]:
        max_length = min(max_length, self._context_length - len(request.tokens))
        return super().estimate_acceptance(request, max_length, min_probability)

    def propose_drafts(self, plan: DraftPlan) -> Drafts:
        states = [self._synchronize_state(request) for request in plan.draft_lengths]
        try:
            return super().propose_drafts(plan)
        finally:
            for state in states:
                self._restore_verified_fork(state)

    def release_request(self, request: GenerationRequest) -> None:
        super().release_request(request)
        if state := self._states.pop(request, None):
            self._cache.insert_prefix(state.handle)

    def clear(self) -> None:
        super().clear()
        self._states.clear()
        self._cache.clear()

    def _synchronize_state(self, request: GenerationRequest) -> _DraftState:
        """Replace the last draft with the request's actual tokens."""
        if request not in self._states:
            tokens = self._clamp_to_vocabulary(request.tokens)
            handle = self._cache.acquire_sequence(
                tokens, adapter_id=None, long_rope=False, cache_salt=request.cache_salt
            )
            self._states[request] = _DraftState(handle, len(request.tokens))
        state = self._states[request]
        handle = state.handle
        verified_length = state.verified_length
        actual = self._clamp_to_vocabulary(request.tokens[verified_length:])
        accepted_count = count_common_prefix(handle.tokens[verified_length:], actual, len(actual))
        handle.tokens[verified_length:] = actual
        state.verified_length = len(handle.tokens)
        self._cache.truncate_sequence(handle, min(verified_length + accepted_count, state.verified_length - 1))
        return state

    def _clamp_to_vocabulary(self, tokens: list[int]) -> list[int]:
        return [token if token < self._vocabulary_size else 0 for token in tokens]

    def _schedule_step(self, drafts: Drafts) -> dict[GenerationRequest, ScheduledSequence]:
        options = self._runner.options
        batch = {}
        token_budget = min(options.max_num_batched_tokens, _MAX_PREFILL_TOKENS)
        for request, draft in list(drafts.items())[: options.max_output_rows]:
            state = self._states[request]
            handle = state.handle
            handle.tokens[state.verified_length :] = draft
            if len(draft) == 1 and not self._supports_rollback:
                state.verified_fork_id, _ = self._runner.fork_sequence(handle.sequence_id, handle.length)
            tokens = handle.tokens[handle.length : min(handle.length + token_budget, self._context_length)]
            if not tokens or not self._cache.allocate_slots(handle, len(tokens)):
                continue
            handle.length += len(tokens)
            token_budget -= len(tokens)
            output_count = int(handle.length == len(handle.tokens))
            batch[request] = ScheduledSequence(handle.sequence_id, tokens, output_count, history=handle.tokens)
        return batch

    def _execute_step(self, batch: Sequence[ScheduledSequence]) -> list[SequenceOutput]:
        return self._runner.execute_model(batch)

    def _restore_verified_fork(self, state: _DraftState) -> None:
        if state.verified_fork_id is None:
            return
        handle = state.handle
        self._runner.free_sequence(handle.sequence_id)
        handle.sequence_id = state.verified_fork_id
        handle.length = self._runner.truncate_sequence(handle.sequence_id, state.verified_length)
        state.verified_fork_id = None
