"""Continuous batching with chunked prefill, prefix caching, speculative decoding and preemption.

Each step holds one decode token for every generating request, their draft tokens, and a chunk of the pending prefills.
"""

import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from puna.backends.interface import ScheduledSequence, SequenceOutput
from puna.engine.fair_queue import FairQueuePolicy
from puna.engine.interface import NON_FINITE_OUTPUT_MESSAGE, EngineRequest, ScheduledRequest
from puna.engine.latency_model import StepLatencyModel
from puna.engine.mask_executor import MaskExecutor, wait_for_any_mask
from puna.engine.phase_timer import PhaseTimer
from puna.engine.prefix_cache import PrefixCache, SequenceHandle, count_common_prefix
from puna.engine.request import GenerationRequest, LogitsRequest
from puna.engine.spec_decode.interface import DraftPlan, Drafts, Proposer
from puna.engine.spec_decode.planner import DraftPlanner, truncate_at_end_token
from puna.engine.vision.scheduler import EncoderJob, ImageScheduler
from puna.errors import InferenceError, OutOfMemoryError, PunaError
from puna.protocol import EngineStats

if TYPE_CHECKING:
    from puna.engine.disk_cache import DiskKVCache

_MAX_PREFILL_STALL_SECONDS = 0.25  # the target duration of a prefill chunk while other requests are decoding
_MIN_PREFILL_CHUNK_TOKENS = 64  # prefill throughput drops sharply below this chunk size
_MIN_SHARED_PREFIX_TOKENS = 64  # a request waits for a running prefill that will compute this many of its tokens
_ADMISSION_HEADROOM_TOKENS = 64  # each sequence must be able to grow by this much before another is admitted


class GenerationScheduler:
    """The Scheduler of a generative model.

    `supports_rollback` is false if the model's state cannot be truncated, which disables speculative decoding.
    A request whose length passes `long_rope_threshold` is recomputed with the long-context RoPE factors.
    """

    def __init__(
        self,
        cache: PrefixCache,
        *,
        max_num_seqs: int | None = None,
        long_rope_threshold: int | None = None,
        supports_rollback: bool = True,
        proposers: Sequence[Proposer] = (),
        disk_cache: DiskKVCache | None = None,
    ) -> None:
        self.runner = cache.runner
        self._cache = cache
        self._disk_cache = disk_cache
        self._long_rope_threshold = long_rope_threshold
        max_output_rows = self.runner.options.max_output_rows
        self._max_num_seqs = min(max_num_seqs or max_output_rows, max_output_rows)
        self._latency_model = StepLatencyModel()
        self._draft_planner = DraftPlanner(self._latency_model, proposers)
        self._supports_rollback = supports_rollback
        self._mask_executor = MaskExecutor()
        self._image_scheduler = ImageScheduler(self._fail_request)
        self._waiting: deque[LogitsRequest] = deque()
        self._queue_policy = FairQueuePolicy()
        self._running: list[LogitsRequest] = []  # oldest first
        self._is_admission_paused = False  # from a preemption until the next request finishes
        self._stats = EngineStats()
        self._phase_timer = PhaseTimer()

    def add_request(self, request: EngineRequest) -> None:
        assert isinstance(request, LogitsRequest)
        if not request.cancelled:
            self._waiting.append(request)

    def has_unfinished_requests(self) -> bool:
        return bool(self._running or self._waiting)

    def remove_cancelled_requests(self) -> None:
        self._waiting = deque(request for request in self._waiting if not request.cancelled)
        for request in [request for request in self._running if request.cancelled]:
            self._finish_request(request)

    def fail_all_requests(self, error: Exception) -> None:
        requests = [*self._running, *self._waiting]
        self._running.clear()
        self._waiting.clear()
        for request in requests:
            if not request.is_finished:
                request.emit_final_event(error)
        self._cache.clear()
        self._draft_planner.clear()
        self._image_scheduler.clear()

    def evict_adapter(self, adapter_id: int) -> None:
        self._cache.evict_adapter(adapter_id)

    def get_stats(self) -> EngineStats:
        return replace(
            self._stats,
            prefill_seconds=self._phase_timer.prefill.seconds,
            decode_seconds=self._phase_timer.decode.seconds,
            running=len(self._running),
            waiting=len(self._waiting),
            remembered=self._cache.cached_sequence_count,
            cache_bytes=self.runner.get_used_cache_bytes(),
        )

    def plan_encoding(self) -> EncoderJob | None:
        return self._image_scheduler.plan_encoding(self._running, _MAX_PREFILL_STALL_SECONDS / 2)

    def plan_drafts(self) -> DraftPlan | None:
        if not self._supports_rollback:
            return None
        max_lengths = {}
        decode_token_count = 0
        for request in self._running:
            if not isinstance(request, GenerationRequest) or not request.max_draft_tokens:
                continue
            max_length = self._get_max_draft_length(request)
            token_count = request.count_uncomputed_tokens()
            if max_length > 0 and token_count <= _MIN_PREFILL_CHUNK_TOKENS:  # with more, it is being recomputed
                max_lengths[request] = max_length
                decode_token_count += token_count
        options = self.runner.options
        free_row_count = options.max_output_rows - len(self._running)
        token_budget = min(free_row_count, options.max_num_batched_tokens - decode_token_count)
        if not max_lengths or token_budget <= 0:
            return None
        return self._draft_planner.plan_drafts(max_lengths, decode_token_count, token_budget)

    def schedule(self, drafts: Drafts | None = None) -> list[ScheduledRequest[LogitsRequest]]:
        if self._waiting:
            self._admit_requests()
        self._mask_executor.is_step_shared = len(self._running) > 1
        ready_requests = [request for request in self._running if self._poll_masks(request)]
        if self._running and not ready_requests:
            wait_for_any_mask(request.mask_state for request in self._running if isinstance(request, GenerationRequest))
        has_images = any(request.images for request in self._running)
        stall_seconds = _MAX_PREFILL_STALL_SECONDS
        if has_images:
            stall_seconds /= 2  # the encoder gets the other half
            ready_requests = self._image_scheduler.select_ready_requests(ready_requests)
        token_counts = self._allocate_token_budget(ready_requests, stall_seconds)
        self._end_chunks_at_snapshots(token_counts)
        self._limit_scored_chunks(token_counts)
        if has_images:
            self._image_scheduler.limit_chunks(token_counts, self.runner.options.max_num_batched_tokens)
        fitted_drafts = self._fit_drafts(drafts, token_counts) if drafts else {}
        batch = []
        for request in list(self._running):  # oldest first, because preemption takes the newest
            if request.handle is None or request not in token_counts:
                continue
            draft = fitted_drafts.get(request, [])
            verified_length = request.handle.length + token_counts[request]
            if draft and not self.runner.allocate_rollback_state(request.handle.sequence_id, verified_length):
                draft = []
            if not self._cache.allocate_slots(request.handle, token_counts[request] + len(draft)):
                draft = []
                if not self._preempt_until_fits(request, token_counts[request]):
                    continue
            batch.append(self._schedule_request(request, token_counts[request], draft))
            if request.images:
                request.images.attach_inputs(batch[-1].sequence, request.handle.length)
        return batch

    def update_from_output(
        self, batch: Sequence[ScheduledRequest[LogitsRequest]], outputs: Sequence[SequenceOutput], seconds: float
    ) -> None:
        self._latency_model.record_step(sum(len(scheduled.sequence.tokens) for scheduled in batch), seconds)
        self._stats.steps += 1
        for scheduled, output in zip(batch, outputs, strict=True):
            try:
                self._update_request(scheduled, output)
            except PunaError as error:
                self._fail_request(scheduled.request, error)
        self._phase_timer.record_step((scheduled.request for scheduled in batch), seconds)

    def _admit_requests(self) -> None:
        """Move waiting requests to `_running`, fairly by client, while the KV cache has headroom for all of them."""
        budget = self._cache.budget

        def estimate_bytes(request: LogitsRequest) -> int:
            return budget.get_sequence_bytes(len(request.tokens) + _ADMISSION_HEADROOM_TOKENS)

        free_bytes = budget.max_bytes - sum(map(estimate_bytes, self._running))
        postponed: list[LogitsRequest] = []
        while self._waiting and len(self._running) + len(postponed) < self._max_num_seqs:
            request = self._waiting[0]
            if request.cached_tokens is None:  # otherwise it was preempted, and resumes first
                request = self._queue_policy.select_request(self._waiting, [*self._running, *postponed])
            free_bytes -= estimate_bytes(request)
            if self._running and (self._is_admission_paused or free_bytes < 0):
                break
            self._waiting.remove(request)
            if any(_is_prefilling_shared_prefix(running, request) for running in self._running):
                postponed.append(request)
            else:
                self._start_request(request)
        self._waiting.extendleft(reversed(postponed))

    def _start_request(self, request: LogitsRequest) -> None:
        self._running.append(request)
        self._queue_policy.record_turn(request)
        started_at = time.perf_counter()
        request.handle = self._acquire_sequence(request)
        if self._disk_cache and not request.unscored_positions:
            self._disk_cache.restore_prompt(request.handle, request.model_fingerprint)
        if request.cached_tokens is not None:  # resumed after a preemption
            return
        request.cached_tokens = request.handle.reported_length
        self._stats.cached_tokens += request.cached_tokens
        request.uncounted_prompt_tokens = len(request.tokens) - request.cached_tokens
        if isinstance(request, GenerationRequest):
            request.started_at = started_at
            try:
                request.start_output()
                self._finish_step(request, previous_output_count=0, previous_forced_count=0)
            except PunaError as error:
                self._fail_request(request, error)

    def _acquire_sequence(self, request: LogitsRequest) -> SequenceHandle:
        long_rope = self._needs_long_rope(request)
        max_length = request.unscored_positions.start if request.unscored_positions else None
        return self._cache.acquire_sequence(
            request.tokens, request.adapter_id, long_rope, request.cache_salt, max_length, request.message_boundaries
        )

    def _needs_long_rope(self, request: LogitsRequest) -> bool:
        return self._long_rope_threshold is not None and len(request.tokens) > self._long_rope_threshold

    def _poll_masks(self, request: LogitsRequest) -> bool:
        """Return false if `request` must skip this step, because its token mask is still being computed."""
        if not isinstance(request, GenerationRequest) or request.constraint is None:
            return True
        return self._mask_executor.poll_request(request.mask_state, request.constraint)

    def _allocate_token_budget(self, requests: list[LogitsRequest], stall_seconds: float) -> dict[LogitsRequest, int]:
        """Return how many tokens each of `requests` computes in this step, without drafts.

        Each decoding request gets one token. Prefills share the rest of `max_num_batched_tokens`, shortest first.
        """
        token_counts = {request: 1 for request in requests if request.count_uncomputed_tokens() == 1}
        if len(token_counts) == len(requests):
            return token_counts
        prefills = [request for request in requests if request not in token_counts]
        token_budget = self.runner.options.max_num_batched_tokens - len(token_counts)
        if any(isinstance(request, GenerationRequest) and request.is_decoding for request in self._running):
            chunk_size = self._latency_model.estimate_token_count(stall_seconds)
            token_budget = min(token_budget, max(chunk_size, _MIN_PREFILL_CHUNK_TOKENS))
        # The oldest prefill always gets a quarter of the budget, so that shorter prompts cannot starve it.
        oldest = prefills[0]
        token_counts[oldest] = min(oldest.count_uncomputed_tokens(), max(token_budget // 4, 1))
        token_budget -= token_counts[oldest]
        for request in sorted(prefills, key=LogitsRequest.count_uncomputed_tokens):
            allocated_count = token_counts.get(request, 0)
            extra_count = min(request.count_uncomputed_tokens() - allocated_count, token_budget)
            if extra_count > 0:
                token_counts[request] = allocated_count + extra_count
                token_budget -= extra_count
        return token_counts

    def _end_chunks_at_snapshots(self, token_counts: dict[LogitsRequest, int]) -> None:
        for request, token_count in token_counts.items():
            if request.handle and request.handle.pending_snapshot_lengths:
                token_counts[request] = request.handle.limit_chunk_size(token_count)

    def _limit_scored_chunks(self, token_counts: dict[LogitsRequest, int]) -> None:
        """Shorten the prefill chunks that need an output row for every token, so that all fit `max_output_rows`."""
        free_row_count = self.runner.options.max_output_rows - len(token_counts)
        for request, token_count in token_counts.items():
            if request.unscored_positions:
                assert request.handle is not None
                remaining_count = request.unscored_positions.stop - request.handle.length
                token_counts[request] = min(token_count, remaining_count, 1 + free_row_count)
                free_row_count -= token_counts[request] - 1

    def _get_max_draft_length(self, request: GenerationRequest) -> int:
        if not request.is_decoding or request.mask_state.future:  # a mask computed in advance covers no draft tokens
            return 0
        max_length = request.get_max_draft_length()
        if self._long_rope_threshold is not None and not self._needs_long_rope(request):
            return min(max_length, self._long_rope_threshold - len(request.tokens))
        return max_length

    def _fit_drafts(self, drafts: Drafts, token_counts: dict[LogitsRequest, int]) -> dict[LogitsRequest, list[int]]:
        """Shorten `drafts` to the batch capacity that `token_counts` leaves."""
        options = self.runner.options
        row_count = sum(count if request.unscored_positions else 1 for request, count in token_counts.items())
        free_row_count = options.max_output_rows - row_count
        token_budget = min(free_row_count, options.max_num_batched_tokens - sum(token_counts.values()))
        fitted_drafts: dict[LogitsRequest, list[int]] = {}
        for request, draft in drafts.items():
            max_length = min(self._get_max_draft_length(request), token_budget)
            if max_length > 0 and token_counts.get(request) == request.count_uncomputed_tokens():
                fitted_drafts[request] = truncate_at_end_token(draft[:max_length], request)
                token_budget -= len(fitted_drafts[request])
        return fitted_drafts

    def _preempt_until_fits(self, request: LogitsRequest, token_count: int) -> bool:
        """Preempt the newest requests until `request` can allocate `token_count` slots. Return whether it can run.

        A preempted request is recomputed when it resumes. A request that does not fit on its own is ended.
        """
        while request.handle is not None and not self._cache.allocate_slots(request.handle, token_count):
            if len(self._running) > 1:
                newest = self._running[-1]
                self._release_request(newest, is_reusable=True)
                self._waiting.appendleft(newest)
                self._is_admission_paused = True
                self._stats.preemptions += 1
            elif isinstance(request, GenerationRequest) and request.is_decoding:
                request.finish("length", out_of_memory=True)
                self._finish_request(request)
            else:
                message = f"Memory ran out after {request.handle.length} of the prompt's {len(request.tokens)} tokens."
                self._fail_request(request, OutOfMemoryError(f"{message} Send a shorter prompt, or free some memory."))
        return request.handle is not None

    def _schedule_request(
        self, request: LogitsRequest, token_count: int, draft: list[int]
    ) -> ScheduledRequest[LogitsRequest]:
        assert request.handle is not None
        start = request.handle.length
        end = start + token_count
        is_last_chunk = end == len(request.tokens)
        sequence = ScheduledSequence(request.handle.sequence_id, request.tokens[start:end], int(is_last_chunk))
        if request.unscored_positions:  # a resumed request first recomputes positions that it has already scored
            sequence.output_count = max(end - request.unscored_positions.start, 0)
        scheduled = ScheduledRequest(request, sequence, draft)
        if not is_last_chunk or not isinstance(request, GenerationRequest):
            return scheduled
        if request.constraint is None:
            sequence.masks = request.get_masks(1 + len(draft))
        else:
            try:
                allowed_count = request.constraint.count_allowed_tokens(draft) if draft else 0
                del draft[allowed_count:]
            except PunaError as error:
                scheduled.error = error
            self._mask_executor.submit_masks(request.mask_state, request.constraint, draft)
            sequence.masks = partial(self._mask_executor.wait_for_masks, request.mask_state, request.constraint, draft)
        sequence.sampling = request.sampling
        sequence.history = request.tokens
        if draft:
            sequence.tokens = [*sequence.tokens, *draft]
            sequence.output_count += len(draft)
            sequence.history = request.tokens + draft
        return scheduled

    def _update_request(self, scheduled: ScheduledRequest[LogitsRequest], output: SequenceOutput) -> None:
        request = scheduled.request
        handle = request.handle
        assert handle is not None
        was_prefilling = handle.length < handle.prompt_length
        handle.length += len(scheduled.sequence.tokens)
        if request.uncounted_prompt_tokens:
            self._count_prompt_tokens(scheduled)
        if scheduled.error:
            raise scheduled.error
        if not output.is_finite:
            raise InferenceError(NON_FINITE_OUTPUT_MESSAGE)
        if handle.pending_snapshot_lengths:
            self._cache.take_pending_snapshots(handle)
        if not scheduled.sequence.output_count:
            return
        if isinstance(request, GenerationRequest) and request.unscored_positions:
            self._score_prompt_chunk(request, output)
            return
        if self._disk_cache and was_prefilling:
            self._disk_cache.save_prompt(handle, request.model_fingerprint)
        if isinstance(request, GenerationRequest):
            self._append_output(request, scheduled.draft, output)
        else:
            assert output.rows is not None
            request.emit_final_event((output.rows[0].astype("<f4").tobytes(), request.cached_tokens))
            self._finish_request(request)

    def _count_prompt_tokens(self, scheduled: ScheduledRequest[LogitsRequest]) -> None:
        """Add a computed prefill chunk to the statistics.

        The last chunk also counts the reused tokens that `cached_tokens` rounds away, so that neither a step's count
        nor the total reveals the exact length of a prefix-cache match.
        """
        request = scheduled.request
        token_count = request.uncounted_prompt_tokens
        assert request.handle is not None
        if request.handle.length < len(request.tokens):
            token_count = min(token_count, len(scheduled.sequence.tokens))
        request.uncounted_prompt_tokens -= token_count
        self._stats.prompt_tokens += token_count

    def _score_prompt_chunk(self, request: GenerationRequest, output: SequenceOutput) -> None:
        assert request.prompt_scorer is not None and output.rows is not None
        request.prompt_scorer.score_rows(output.rows)
        request.start_output()
        if request.is_finished:  # with `max_tokens` 0, the last prompt token is never computed
            self._stats.prompt_tokens += request.uncounted_prompt_tokens
            self._finish_request(request)

    def _append_output(self, request: GenerationRequest, draft: list[int], output: SequenceOutput) -> None:
        """Append sampled tokens up to the first that differs from `draft`, and roll back the rest of the draft."""
        handle = request.handle
        assert handle is not None
        tokens = request.tokens
        draft_start = len(tokens)
        previous_output_count = request.output_token_count
        previous_forced_count = request.forced_token_count
        was_decoding = request.is_decoding
        accepted_count = 0
        needs_resampling = request.mask_state.has_timed_out
        if not needs_resampling:
            request.mask_state.release_masks()
        for sampled in () if needs_resampling else output.sampled_tokens:
            position = draft_start + accepted_count
            if position == len(tokens):  # otherwise a forced token already fills this position
                if request.constraint is not None and not request.constraint.verify_token(sampled.token):
                    needs_resampling = True
                    break
                request.append_sampled_token(sampled)
            if request.is_finished or accepted_count == len(draft) or tokens[position] != draft[accepted_count]:
                break
            accepted_count += 1
        if draft:
            self._stats.drafted_tokens += len(draft)
            self._stats.accepted_tokens += accepted_count
            self._cache.truncate_sequence(handle, draft_start + accepted_count)
            # An inexact rollback recomputes tokens after each rejected draft, which costs more than drafts save.
            self._supports_rollback &= handle.length == draft_start + accepted_count
        if needs_resampling:  # the next step recomputes this position's logits, and samples with the token masked
            self._cache.truncate_sequence(handle, len(tokens) - 1)
        if was_decoding:
            self._stats.decode_tokens += request.output_token_count - previous_output_count
        self._finish_step(request, previous_output_count, previous_forced_count)

    def _finish_step(self, request: GenerationRequest, previous_output_count: int, previous_forced_count: int) -> None:
        """Count and emit the new tokens of `request`, and prepare its sequence for the next step."""
        self._stats.reply_tokens += request.output_token_count - previous_output_count
        self._stats.forced_tokens += request.forced_token_count - previous_forced_count
        if request.is_finished:
            self._finish_request(request)
            return
        request.emit_delta()
        assert request.handle is not None
        if len(request.tokens) >= request.context_length:
            unchanged_length = request.shift_context()
            self._cache.truncate_sequence(request.handle, unchanged_length)
            self._draft_planner.release_request(request)
        if request.handle.long_rope != self._needs_long_rope(request):
            self._cache.free_sequence(request.handle)
            request.handle = self._acquire_sequence(request)

    def _fail_request(self, request: LogitsRequest, error: PunaError) -> None:
        if not request.is_finished:
            request.emit_final_event(error)
        self._finish_request(request, is_reusable=False)

    def _finish_request(self, request: LogitsRequest, *, is_reusable: bool = True) -> None:
        self._release_request(request, is_reusable=is_reusable)
        self._is_admission_paused = False

    def _release_request(self, request: LogitsRequest, *, is_reusable: bool) -> None:
        """Remove `request` from `_running`. Its sequence enters the prefix cache if `is_reusable`, or is freed."""
        assert request.handle is not None
        self._running.remove(request)
        if is_reusable:
            self._cache.insert_prefix(request.handle)
        else:
            self._cache.free_sequence(request.handle)
        request.handle = None
        self._image_scheduler.release_request(request)
        if isinstance(request, GenerationRequest):
            self._draft_planner.release_request(request)


def _is_prefilling_shared_prefix(running: LogitsRequest, waiting: LogitsRequest) -> bool:
    """Return whether `waiting` can reuse the next snapshot of `running` or, if none is pending, its next tokens."""
    assert running.handle is not None
    pending_lengths = running.handle.pending_snapshot_lengths
    required_length = pending_lengths[0] if pending_lengths else running.handle.length + _MIN_SHARED_PREFIX_TOKENS
    if required_length > len(running.tokens) or waiting.unscored_positions:
        return False
    if running.adapter_id != waiting.adapter_id or running.cache_salt != waiting.cache_salt:
        return False
    return count_common_prefix(running.tokens, waiting.tokens, required_length) == required_length
