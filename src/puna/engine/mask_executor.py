"""Computes token masks on other threads, so that an expensive grammar delays only its own request.

A mask is normally computed during the forward pass. If it is late, the step discards that request's sample. A request
whose recent masks were slow is left out of each step until its mask is ready. Neither changes the output.
"""

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from puna.engine.structured_output.interface import Constraint
from puna.errors import PunaError
from puna.sampling.params import TokenMask

_SHARED_STEP_TIMEOUT_SECONDS = 0.02  # how long sampling waits for a mask while other requests are running
_SOLO_STEP_TIMEOUT_SECONDS = 0.25
_IDLE_TIMEOUT_SECONDS = 0.005  # how long the engine thread blocks when every request awaits its mask
_COST_DECAY = 0.8  # per mask
_SLOW_MASK_THREAD_COUNT = 2


@dataclass(slots=True)
class MaskState:
    """One request's mask computation. While `future` is running, no other thread may use the request's constraint."""

    future: Future[list[TokenMask | None] | PunaError] | None = None  # for the current position
    cost_seconds: float = 0.0  # the decaying maximum of the CPU time of recent computations
    has_timed_out: bool = False  # the last step sampled without the mask

    def compute_masks(self, constraint: Constraint, draft: Sequence[int]) -> list[TokenMask | None] | PunaError:
        """An error is returned, not raised: the batch has other requests."""
        start = time.thread_time()
        try:
            return constraint.compute_masks(draft)
        except PunaError as error:
            return error
        finally:
            self.cost_seconds = max(time.thread_time() - start, _COST_DECAY * self.cost_seconds)

    def release_masks(self) -> None:
        """Discard the masks that a step has used. Raises the constraint's error, if their computation failed."""
        future = self.future
        self.future = None
        result = None if future is None else future.result()
        if isinstance(result, PunaError):
            raise result


class MaskExecutor:
    """The mask threads of one scheduler."""

    def __init__(self) -> None:
        self.is_step_shared = False  # whether more than one request is running
        self._fast_thread = ThreadPoolExecutor(1, "puna-masks")
        self._slow_threads = ThreadPoolExecutor(_SLOW_MASK_THREAD_COUNT, "puna-slow-masks")

    def poll_request(self, state: MaskState, constraint: Constraint) -> bool:
        """Return whether the request may join this step. If its masks are slow, start the next one in advance."""
        if state.future is not None and state.future.cancelled():  # the timeout expired before it started
            state.future = None
        if state.future is None and state.cost_seconds > self._get_timeout() / 2:
            state.future = self._slow_threads.submit(state.compute_masks, constraint, ())
        return state.future is None or state.future.done()

    def submit_masks(self, state: MaskState, constraint: Constraint, draft: Sequence[int]) -> None:
        """Start to compute the masks of this step, unless they were computed in advance."""
        state.has_timed_out = False
        if state.future is None:
            state.future = self._fast_thread.submit(state.compute_masks, constraint, draft)

    def wait_for_masks(
        self, state: MaskState, constraint: Constraint, draft: Sequence[int]
    ) -> Sequence[TokenMask | None]:
        """Return the masks from `submit_masks`. After a timeout or an error they are all None."""
        if state.future is None or state.future.cancelled():  # it was queued behind a mask that timed out
            state.future = self._fast_thread.submit(state.compute_masks, constraint, draft)
        try:
            result = state.future.result(self._get_timeout())
        except TimeoutError:
            state.has_timed_out = True
            self._fast_thread.shutdown(wait=False, cancel_futures=True)
            self._fast_thread = ThreadPoolExecutor(1, "puna-masks")
            return [None] * (1 + len(draft))
        return [None] * (1 + len(draft)) if isinstance(result, PunaError) else result[: 1 + len(draft)]

    def _get_timeout(self) -> float:
        return _SHARED_STEP_TIMEOUT_SECONDS if self.is_step_shared else _SOLO_STEP_TIMEOUT_SECONDS


def wait_for_any_mask(states: Iterable[MaskState]) -> None:
    """Block briefly, so that an engine thread with nothing to schedule neither spins nor ignores new requests."""
    wait([state.future for state in states if state.future], _IDLE_TIMEOUT_SECONDS, FIRST_COMPLETED)
