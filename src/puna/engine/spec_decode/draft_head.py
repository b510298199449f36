"""Speculative decoding with the target model's own draft head: an MTP layer, or Gemma 4's assistant."""

import time
from collections.abc import Callable, Sequence

from puna.backends.interface import DraftHeadRunner, ScheduledSequence, SequenceOutput
from puna.engine.prefix_cache import PrefixCache
from puna.engine.request import GenerationRequest
from puna.engine.spec_decode.autoregressive import AutoregressiveProposer
from puna.engine.spec_decode.interface import Drafts

_MAX_DRAFT_LENGTH = 8  # a head is trained for a few positions


class DraftHeadProposer(AutoregressiveProposer):
    """Drafts on the requests' own sequences in `cache`, whose runner is `runner`."""

    def __init__(
        self,
        cache: PrefixCache,
        runner: DraftHeadRunner,
        vocabulary_size: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        super().__init__(vocabulary_size, clock)
        self._cache = cache
        self._runner = runner

    def estimate_acceptance(self, request: GenerationRequest, max_length: int, min_probability: float) -> list[float]:
        # The head needs the hidden state before the last token, which is missing after forced tokens.
        can_draft = request.count_uncomputed_tokens() == 1 and len(request.tokens) > 1
        max_length = min(max_length, _MAX_DRAFT_LENGTH) if can_draft else 0
        return super().estimate_acceptance(request, max_length, min_probability)

    def _schedule_step(self, drafts: Drafts) -> dict[GenerationRequest, ScheduledSequence]:
        batch = {}
        for request, draft in drafts.items():
            assert request.handle is not None
            if len(draft) < _MAX_DRAFT_LENGTH and self._cache.allocate_slots(request.handle, len(draft) + 1):
                history = request.tokens + draft
                batch[request] = ScheduledSequence(request.handle.sequence_id, history[-1:], 1, history=history)
        return batch

    def _execute_step(self, batch: Sequence[ScheduledSequence]) -> list[SequenceOutput]:
        return self._runner.execute_draft_head(batch)
