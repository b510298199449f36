"""The interface between the engine loop and a scheduler."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from puna.backends.interface import ModelRunner, ScheduledSequence, SequenceOutput
from puna.errors import PunaError
from puna.protocol import EngineStats

if TYPE_CHECKING:
    from puna.engine.spec_decode.interface import DraftPlan, Drafts
    from puna.engine.vision.scheduler import EncoderJob

NON_FINITE_OUTPUT_MESSAGE = (
    "The model's output is not finite, so its weights are probably corrupt. Run `puna check` on the model."
)

EventCallback = Callable[[object], None]


@dataclass(eq=False, slots=True, kw_only=True)
class EngineRequest:
    """`emit` is called on the engine thread with each event. The last event is a result or an exception."""

    emit: EventCallback
    adapter_id: int | None = None
    client_id: str = ""  # requests with different ids take turns in the queue
    queued_at: float = field(default_factory=time.perf_counter, init=False)
    cancelled: bool = field(default=False, init=False)


@dataclass(slots=True)
class ScheduledRequest[R: EngineRequest]:
    """One sequence of a step's batch, and the request that it belongs to."""

    request: R
    sequence: ScheduledSequence
    draft: list[int] = field(default_factory=list)  # the last tokens of `sequence`, which the step verifies
    error: PunaError | None = None  # from the request's constraint; raised once the step has run


class Scheduler(Protocol):
    """Decides the batch of each step, and applies its outputs. Only the engine thread calls it."""

    runner: ModelRunner  # the scheduler allocates its sequences; `loop.run_step` executes it

    def add_request(self, request: EngineRequest) -> None: ...

    def has_unfinished_requests(self) -> bool: ...

    def plan_encoding(self) -> EncoderJob | None:
        """Return the image encoding to advance before the next step, if a request waits for one."""

    def plan_drafts(self) -> DraftPlan | None:
        """Return the draft tokens to propose for the next step, if speculative decoding would speed it up."""

    def schedule(self, drafts: Drafts | None = None) -> Sequence[ScheduledRequest[Any]]:
        """Return the next batch, with as much of `drafts` as fits and its KV cache slots allocated. It may be empty."""

    def update_from_output(
        self, batch: Sequence[ScheduledRequest[Any]], outputs: Sequence[SequenceOutput], seconds: float
    ) -> None:
        """Advance the requests of the last `batch` and emit their events. The forward pass took `seconds`."""

    def remove_cancelled_requests(self) -> None: ...

    def fail_all_requests(self, error: Exception) -> None:
        """End every request with `error`, and free all active and cached sequences."""

    def evict_adapter(self, adapter_id: int) -> None:
        """Free the cached sequences that were computed with `adapter_id`."""

    def get_stats(self) -> EngineStats: ...
