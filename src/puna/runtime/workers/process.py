"""The supervisor's handle to one worker process: starts it, multiplexes calls over its pipes, and detects its exit."""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Any

from puna import settings, system
from puna.errors import InferenceError, RequestError
from puna.protocol import Delta, EngineStats, ModelInfo
from puna.runtime.memory.admission import EvictionCallback, MemoryReservation
from puna.runtime.workers import watchdog
from puna.runtime.workers.ipc import (
    LENGTH_PREFIX,
    RESERVATION_PURPOSE,
    Call,
    Cancel,
    EvictionRequest,
    EvictionResponse,
    LogMessage,
    LongStep,
    MessageDecoder,
    ReservationGrant,
    ReservationRequest,
    WorkerOutputs,
    WorkerRequest,
    encode_frames,
    encode_message,
)
from puna.system import processes

log = logging.getLogger("puna")


WorkerCallback = Callable[["WorkerProcess"], None]


class WorkerProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        name: str,
        on_exit: WorkerCallback,
        on_eviction_request: WorkerCallback,
    ) -> None:
        self.pid = process.pid
        self.name = name
        self.stats = EngineStats()
        self.is_stopped = False  # true if the exit was requested, and so is not a crash
        self.exit_cause: str | None = None  # a predicate such as "exited with status 1"; None while running
        self.hang_cause: str | None = None  # set if the watchdog killed the process
        self.has_weights = False
        self.attach_lock = asyncio.Lock()
        self.watchdog = watchdog.Watchdog()
        self._process = process
        self._on_exit = on_exit
        self._on_eviction_request = on_eviction_request
        self._call_ids = itertools.count(1)
        self._event_queues: dict[int, asyncio.Queue[object]] = {}
        self._waiting_reservation_count = 0
        self._decoder = MessageDecoder()
        self._reader_task = asyncio.create_task(self._read_outputs())
        self._watchdog_task = asyncio.create_task(self._kill_if_hung())

    @classmethod
    async def start(
        cls, command: Sequence[str], name: str, on_exit: WorkerCallback, on_eviction_request: WorkerCallback
    ) -> WorkerProcess:
        pipe = asyncio.subprocess.PIPE
        # The terminal's SIGINT must not reach the worker while the server drains requests.
        options = processes.get_child_options(command, settings.build_worker_environment())
        try:
            process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, **options)
        except OSError as error:
            raise InferenceError(f"{name}: cannot start a worker process: {error.strerror}.") from error
        processes.bind_to_parent(process.pid)
        return cls(process, name, on_exit, on_eviction_request)

    async def stream_events(
        self, model_id: int, request: WorkerRequest, evict_idle_model: EvictionCallback | None = None
    ) -> AsyncGenerator[Any]:
        """Send `request` and yield its events. Closing the generator early cancels it."""
        if self.exit_cause:
            raise self._build_exit_error()
        call_id = next(self._call_ids)
        queue = self._event_queues[call_id] = asyncio.Queue()
        is_finished = False
        try:
            await self._send_request(Call(call_id, model_id, request))
            while not is_finished:
                event = await queue.get()
                if isinstance(event, ReservationRequest):
                    event = await self._serve_reservations(event, queue, evict_idle_model)
                is_finished = not isinstance(event, Delta)
                if isinstance(event, Exception):
                    raise event
                yield event
        finally:
            del self._event_queues[call_id]
            if not is_finished:
                self._send(Call(call_id, model_id, Cancel()))

    async def _serve_reservations(
        self, event: object, queue: asyncio.Queue[object], evict_idle_model: EvictionCallback | None
    ) -> object:
        """Grant a call's `ReservationRequest`s, of which `event` is the first. Return its next other event."""
        with MemoryReservation(evict_idle_model) as reservation:
            while isinstance(event, ReservationRequest):
                reservation.release()
                if event.id:
                    self._waiting_reservation_count += 1
                    try:
                        await reservation.reserve_bytes(event.byte_count, RESERVATION_PURPOSE, in_subprocess=True)
                    finally:
                        self._waiting_reservation_count -= 1
                    self._send(Call(0, 0, ReservationGrant(event.id)))
                event = await queue.get()
        return event

    async def call(self, model_id: int, request: WorkerRequest) -> Any:
        async with aclosing(self.stream_events(model_id, request)) as events:
            return await anext(events)

    def send_eviction_response(self, *, was_evicted: bool) -> None:
        self._send(Call(0, 0, EvictionResponse(was_evicted)))

    async def stop(self) -> None:
        """Kill the process and wait for its exit. A worker has no state that must be saved."""
        self.is_stopped = True
        self._kill()
        await asyncio.shield(self._reader_task)

    async def _kill_if_hung(self) -> None:
        while not self.hang_cause:
            await asyncio.sleep(watchdog.SAMPLE_INTERVAL_SECONDS)
            # Loading weights from a network file system may sleep for long, so only PUNA_LOAD_TIMEOUT limits that.
            expects_output = self.has_weights and bool(self._event_queues) and not self._waiting_reservation_count
            expects_step = bool(self.stats.running or self.stats.waiting)
            activity = system.sample_process_activity(self.pid)
            self.hang_cause = self.watchdog.record_sample(
                activity, expects_output=expects_output, expects_step=expects_step
            )
        self._kill()

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()

    def _send(self, call: Call) -> None:
        pipe = self._process.stdin
        assert pipe is not None
        if not pipe.is_closing():
            pipe.write(encode_message(call))

    async def _send_request(self, call: Call) -> None:
        pipe = self._process.stdin
        assert pipe is not None
        try:
            for index, frame in enumerate(encode_frames(call.id, call)):
                if index:
                    await pipe.drain()
                    await asyncio.sleep(0)  # `drain` yields to other tasks only if the buffer is full
                if pipe.is_closing():
                    return
                pipe.write(frame)
        except RecursionError:
            raise RequestError("The request is nested too deeply. Flatten its tools or arguments.") from None
        except ConnectionError:
            pass  # `_read_outputs` reports the worker's exit

    async def _read_outputs(self) -> None:
        pipe = self._process.stdout
        assert pipe is not None
        try:
            while True:
                (length,) = LENGTH_PREFIX.unpack(await pipe.readexactly(LENGTH_PREFIX.size))
                self._dispatch_frame(await pipe.readexactly(length))
        except asyncio.IncompleteReadError, ConnectionError:
            pass
        except Exception:
            log.exception("%s: cannot decode a message from its worker", self.name)
            self._kill()
        self._watchdog_task.cancel()
        self.exit_cause = (
            "was stopped" if self.is_stopped else self.hang_cause or processes.describe_exit(await self._process.wait())
        )
        await self._process.wait()
        for queue in self._event_queues.values():
            queue.put_nowait(self._build_exit_error())
        self._on_exit(self)

    def _dispatch_frame(self, data: bytes) -> None:
        decoded = self._decoder.decode_frame(data)
        if decoded is None:
            return
        outputs: WorkerOutputs = decoded.message
        self.stats = outputs.stats or self.stats
        self.watchdog.record_output()
        if outputs.stats is not None:
            self.watchdog.record_step()
        for call_id, event in outputs.events:
            self.has_weights |= isinstance(event, ModelInfo)
            if queue := self._event_queues.get(call_id):
                queue.put_nowait(event)
            elif isinstance(event, LogMessage):
                log.log(event.level, "%s", event.text)
            elif isinstance(event, EvictionRequest):
                self._on_eviction_request(self)
            elif isinstance(event, LongStep):
                self.watchdog.extend_step_timeout(event.max_seconds)

    def _build_exit_error(self) -> InferenceError:
        return InferenceError(
            f"The worker for {self.name} {self.exit_cause}. Send the request again to start a new one."
        )
