"""Schedules a pooling (embedding or reranking) model: each step packs inputs of all requests, without padding."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from puna.backends.interface import ModelRunner, ScheduledSequence, SequenceOutput
from puna.engine.fair_queue import FairQueuePolicy
from puna.engine.interface import NON_FINITE_OUTPUT_MESSAGE, EngineRequest, ScheduledRequest
from puna.errors import InferenceError, OutOfMemoryError
from puna.protocol import EngineStats, Vectors

_MAX_STEP_TOKENS = 1024  # a larger batch would exceed the CPU cache, and delay newly arrived requests


class PoolingInput(NamedTuple):
    tokens: list[int]
    token_type_boundary: int | None = None
    pooling_start: int = 0


@dataclass(eq=False, slots=True, kw_only=True)
class PoolingRequest(EngineRequest):
    """Emits `build_result` of a matrix with one pooled row for each of `inputs`."""

    inputs: list[PoolingInput]
    build_result: Callable[[NDArray[np.float32]], object]
    rows: list[NDArray[np.float32]] = field(default_factory=list, init=False)
    scheduled_count: int = field(default=0, init=False)
    queue_duration: float = field(default=0.0, init=False)  # until its first input was scheduled


class PoolingScheduler:
    """The Scheduler of a pooling model. Each input is one sequence, which is computed in one step and then freed."""

    def __init__(self, runner: ModelRunner, long_rope_threshold: int | None = None) -> None:
        self.runner = runner
        self._long_rope_threshold = long_rope_threshold
        self._requests: deque[PoolingRequest] = deque()
        self._queue_policy = FairQueuePolicy()
        self._sequence_ids: list[int] = []  # of the batch in flight
        self._stats = EngineStats()

    def add_request(self, request: EngineRequest) -> None:
        assert isinstance(request, PoolingRequest)
        if not request.cancelled:
            self._requests.append(request)

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def remove_cancelled_requests(self) -> None:
        self._requests = deque(request for request in self._requests if not request.cancelled)

    def fail_all_requests(self, error: Exception) -> None:
        self._free_sequences()
        while self._requests:
            self._requests.popleft().emit(error)

    def evict_adapter(self, adapter_id: int) -> None:
        """No sequence outlives its step, so nothing is cached."""

    def get_stats(self) -> EngineStats:
        return replace(self._stats, running=len(self._requests), cache_bytes=self.runner.get_used_cache_bytes())

    def plan_encoding(self) -> None:
        return None

    def plan_drafts(self) -> None:
        return None

    def schedule(self, drafts: object = None) -> list[ScheduledRequest[PoolingRequest]]:
        batch = self._pack_batch()
        if not batch:
            error = OutOfMemoryError("An input does not fit in the available memory. Send a shorter one.")
            self._finish_request(self._queue_policy.select_request(self._requests), error)
        return batch

    def update_from_output(
        self, batch: Sequence[ScheduledRequest[PoolingRequest]], outputs: Sequence[SequenceOutput], seconds: float
    ) -> None:
        self._free_sequences()
        self._stats.steps += 1
        self._stats.prefill_seconds += seconds
        self._stats.prompt_tokens += sum(len(scheduled.sequence.tokens) for scheduled in batch)
        for scheduled, output in zip(batch, outputs, strict=True):
            request = scheduled.request
            if request.cancelled:
                continue
            if not output.is_finite:
                self._finish_request(request, InferenceError(NON_FINITE_OUTPUT_MESSAGE))
                continue
            assert output.rows is not None
            request.rows.append(output.rows[0].copy())
            if len(request.rows) == len(request.inputs):
                self._finish_request(request, request.build_result(np.stack(request.rows)))

    def _finish_request(self, request: PoolingRequest, event: object) -> None:
        self._requests.remove(request)
        if isinstance(event, Vectors):
            event = replace(event, queue_duration=request.queue_duration)
        request.emit(event)
        request.cancelled = True  # skips its remaining inputs in the current batch

    def _free_sequences(self) -> None:
        while self._sequence_ids:
            self.runner.free_sequence(self._sequence_ids.pop(0))

    def _pack_batch(self) -> list[ScheduledRequest[PoolingRequest]]:
        """Take inputs round-robin by client and then by request, so that a large request does not delay a small one."""
        options = self.runner.options
        batch: list[ScheduledRequest[PoolingRequest]] = []
        token_budget = min(options.max_num_batched_tokens, _MAX_STEP_TOKENS)
        pending = [request for request in self._requests if request.scheduled_count < len(request.inputs)]
        while pending and len(batch) < options.max_output_rows:
            request = self._queue_policy.select_request(pending)
            pooling_input = request.inputs[request.scheduled_count]
            if batch and len(pooling_input.tokens) > token_budget:
                break
            sequence = self._allocate_sequence(pooling_input, request.adapter_id)
            if sequence is None:
                break
            batch.append(ScheduledRequest(request, sequence))
            if not request.scheduled_count:
                request.queue_duration = time.perf_counter() - request.queued_at
            request.scheduled_count += 1
            token_budget -= len(pooling_input.tokens)
            self._queue_policy.record_turn(request)
            self._requests.remove(request)
            self._requests.append(request)
            pending.remove(request)
            if request.scheduled_count < len(request.inputs):
                pending.append(request)
        return batch

    def _allocate_sequence(self, pooling_input: PoolingInput, adapter_id: int | None) -> ScheduledSequence | None:
        """Return None if the input does not fit in memory."""
        tokens, token_type_boundary, pooling_start = pooling_input
        long_rope = len(tokens) > (self._long_rope_threshold or len(tokens))
        sequence_id = self.runner.create_sequence(adapter_id, long_rope)
        if not self.runner.allocate_slots(sequence_id, len(tokens)):
            self.runner.free_sequence(sequence_id)
            return None
        self._sequence_ids.append(sequence_id)
        return ScheduledSequence(
            sequence_id, tokens, output_count=1, token_type_boundary=token_type_boundary, pooling_start=pooling_start
        )
