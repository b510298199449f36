"""The worker process, which holds one set of base weights and serves every model that shares them.

The main thread only reads messages, so it detects a cancellation or the server's exit immediately. Templating and
tokenization run on a thread pool, and model steps on the engine thread.
"""

import faulthandler
import gc
import logging
import os
import signal
import sys
import threading
import time
from array import array
from functools import partial
from queue import Empty, SimpleQueue
from typing import BinaryIO, NoReturn

from msgspec import structs

from puna import system
from puna.engine.interface import EngineRequest
from puna.engine.request import GenerationRequest
from puna.engine.served_model import ServedModel
from puna.engine.structured_output.budget import memory_account
from puna.errors import ContextLengthError, InferenceError, OutOfMemoryError, PunaError
from puna.protocol import Delta, EngineStats, ModelInfo, Request
from puna.runtime.loader import LoadedWeights
from puna.runtime.memory.budget import MemoryBudget
from puna.runtime.memory.sharing import DedicatedWeightsRequiredError, EvictionRequiredError
from puna.runtime.text_model import open_text_model
from puna.runtime.workers import ipc, watchdog
from puna.runtime.workers.memory_client import ReservationClient
from puna.runtime.workers.preprocessing import PreprocessingPool, PreprocessingTask
from puna.system import processes

log = logging.getLogger("puna")

_EVICTION_TIMEOUT_SECONDS = 5.0
_FRAGMENT_INTERVAL_SECONDS = 0.0005  # a lock is not fair, so its waiters need time to take it


class OutputQueue(logging.Handler):
    """Buffers events and log records from any thread, so that the outputs of one step are sent in one write."""

    def __init__(self, pipe: BinaryIO) -> None:
        super().__init__()
        self._pipe = pipe
        self._lock = threading.Lock()
        self._events: list[tuple[int, object]] = []
        self._last_stats = EngineStats()

    def put(self, call_id: int, event: object) -> None:
        with self._lock:
            self._events.append((call_id, event))

    def send_pending(self, stats: EngineStats | None = None) -> None:
        """Write the buffered events with `stats`. Do nothing if there are none and `stats` is unchanged."""
        with self._lock:
            is_changed = stats is not None and stats != self._last_stats
            if self._events or is_changed:
                events = self._events
                self._events = []
                self._last_stats = stats or self._last_stats
                self._write_frame(ipc.encode_message(ipc.WorkerOutputs(events, stats)))

    def send_event(self, call_id: int, event: object) -> None:
        """Write `event` immediately. The engine thread can write between the fragments of a large one."""
        for index, frame in enumerate(ipc.encode_frames(call_id, ipc.WorkerOutputs([(call_id, event)]))):
            if index:
                time.sleep(_FRAGMENT_INTERVAL_SECONDS)
            with self._lock:
                self._write_frame(frame)

    def _write_frame(self, frame: bytes) -> None:
        try:
            self._pipe.write(frame)
            self._pipe.flush()
        except OSError:
            os._exit(0)  # the server has exited

    def emit(self, record: logging.LogRecord) -> None:
        self.put(0, ipc.LogMessage(record.levelno, self.format(record)))
        self.send_pending()


class EvictionClient:
    """Asks the supervisor to evict an idle model. A step calls it, so it waits for at most `timeout` seconds."""

    def __init__(self, output_queue: OutputQueue, timeout: float = _EVICTION_TIMEOUT_SECONDS) -> None:
        self.responses: SimpleQueue[bool] = SimpleQueue()
        self._output_queue = output_queue
        self._timeout = timeout
        self._lock = threading.Lock()
        self._deadline: float | None = None  # of the unanswered request, which later calls share

    def request_eviction(self) -> bool:
        """Return whether a model was evicted before the timeout."""
        with self._lock:
            if self._deadline is None:
                self._deadline = time.monotonic() + self._timeout
                self._output_queue.put(0, ipc.EvictionRequest())
                self._output_queue.send_pending()
            try:
                was_evicted = self.responses.get(timeout=max(self._deadline - time.monotonic(), 0))
            except Empty:
                return False
            self._deadline = None
            return was_evicted


class Worker:
    def __init__(self, output_queue: OutputQueue) -> None:
        self._output_queue = output_queue
        self._weights: LoadedWeights | None = None
        self._models: dict[int, ServedModel] = {}
        self._pending_calls: dict[int, PreprocessingTask | EngineRequest] = {}  # by call id
        self._pending_calls_lock = threading.Lock()
        self._eviction_client = EvictionClient(output_queue)
        self._budget = MemoryBudget(os.getppid(), self._eviction_client.request_eviction)
        self._decoder = ipc.MessageDecoder()
        self._preprocessing_pool = PreprocessingPool()

    def serve_calls(self, pipe: BinaryIO) -> None:
        while header := pipe.read(ipc.LENGTH_PREFIX.size):
            (length,) = ipc.LENGTH_PREFIX.unpack(header)
            self._receive_frame(pipe.read(length))

    def _receive_frame(self, data: bytes) -> None:
        decoded = self._decoder.decode_frame(data)
        if decoded is None:
            return
        call: ipc.Call = decoded.message
        match call.request:
            case ipc.Cancel():
                self._decoder.discard_fragments(call.id)
                self._cancel_call(call.id)
            case ipc.EvictionResponse(was_evicted):
                self._eviction_client.responses.put(was_evicted)
            case ipc.ReservationGrant(request_id):
                ReservationClient.record_grant(request_id)
            case request:
                task = PreprocessingTask(
                    function=partial(self._handle_call, call),
                    input_bytes=decoded.byte_count,
                    client_id=getattr(request, "client_id", ""),
                    is_interruptible=not isinstance(request, ipc.AttachModel | ipc.DetachModel),
                )
                self._pending_calls[call.id] = task
                self._preprocessing_pool.submit_task(task)

    def exit_when_idle(self) -> NoReturn:
        while self._pending_calls:
            time.sleep(0.05)
        self._output_queue.send_pending()
        os._exit(0)

    def _cancel_call(self, call_id: int) -> None:
        with self._pending_calls_lock:
            pending = self._pending_calls.pop(call_id, None)
        if isinstance(pending, PreprocessingTask):
            self._preprocessing_pool.cancel_task(pending)
        elif pending and self._weights:
            self._weights.loop.cancel_request(pending)

    def _handle_call(self, call: ipc.Call) -> None:
        reservation_client = ReservationClient(self._budget, partial(self._output_queue.send_event, call.id))
        memory_account.set(reservation_client)
        try:
            result = self._dispatch_call(call)
            if isinstance(result, EngineRequest):
                assert self._weights is not None
                result.client_id = getattr(call.request, "client_id", "")
                if isinstance(call.request, Request) and call.request.reports_acceptance:
                    self._output_queue.send_event(call.id, Delta())
                with self._pending_calls_lock:
                    if call.id in self._pending_calls:
                        self._pending_calls[call.id] = result
                        self._weights.loop.submit_request(result)
                return
        except Exception as error:
            result = _to_serializable_error(error)  # the original's traceback would keep the whole prompt alive
        finally:
            reservation_client.release()
        self._output_queue.send_event(call.id, result)
        self._pending_calls.pop(call.id, None)

    def _dispatch_call(self, call: ipc.Call) -> object:
        """Return an `EngineRequest` to submit, or the final result if `call` needs no model step."""
        match call.request:
            case ipc.AttachModel() as request:
                return self._attach_model(call.model_id, request)
            case ipc.DetachModel():
                served_model = self._models.pop(call.model_id, None)
                if self._weights and served_model:
                    self._weights.detach_model(served_model)
                return None
            case ipc.Tokenize(text):
                return array("I", self._models[call.model_id].tokenize(text))  # a tenth of the size of a list
            case ipc.Detokenize(tokens):
                return self._models[call.model_id].detokenize(tokens)
            case ipc.ComputeLogits(tokens, cache_salt):
                return self._models[call.model_id].create_logits_request(
                    tokens, partial(self._emit_event, call.id), cache_salt
                )
            case ipc.DescribeProcessor():
                return self._models[call.model_id].processor.serialize_config()
        assert not isinstance(call.request, ipc.Cancel | ipc.EvictionResponse | ipc.ReservationGrant)
        return self._models[call.model_id].prepare_request(call.request, partial(self._emit_event, call.id))

    def _attach_model(self, model_id: int, request: ipc.AttachModel) -> ModelInfo:
        if request.is_text_only:
            self._models[model_id] = open_text_model(request.resolved_model, self._budget)
            return self._models[model_id].info
        if self._weights is None:
            self._weights = LoadedWeights(
                request.resolved_model,
                request.options,
                self._budget,
                request.other_workers,
                self._send_outputs,
                is_shared=request.is_shared,
            )
            self._weights.loop.before_execution = self._announce_long_step
            gc.freeze()  # existing objects are permanent, so collections during decode need not traverse them
            gc.set_threshold(1000)
        served_model = self._weights.attach_model(request.resolved_model)
        self._models[model_id] = served_model
        # The server must know the VRAM usage before the first step.
        self._weights.loop.call_between_steps(self._send_outputs)
        for warning in served_model.info.warnings:
            log.warning("%s", warning)
        return served_model.info

    def _emit_event(self, call_id: int, event: object) -> None:
        request = self._pending_calls.get(call_id)
        if isinstance(event, Delta) and isinstance(request, GenerationRequest):
            event = structs.replace(event, usage=_get_usage(request))
        self._output_queue.put(call_id, _to_serializable_error(event) if isinstance(event, Exception) else event)
        if not isinstance(event, Delta):
            self._pending_calls.pop(call_id, None)

    def _announce_long_step(self, token_count: int) -> None:
        assert self._weights is not None
        max_seconds = watchdog.estimate_max_step_seconds(token_count, self._weights.weight_bytes)
        if max_seconds > watchdog.MIN_STEP_TIMEOUT_SECONDS / 2:
            self._output_queue.send_event(0, ipc.LongStep(max_seconds))

    def _send_outputs(self) -> None:
        self._output_queue.send_pending(self._weights.get_stats() if self._weights else None)


def _get_usage(request: GenerationRequest) -> tuple[int, int, int, float]:
    queue_seconds = max(request.started_at - request.queued_at, 0.0)
    return request.prompt_report.prompt_tokens, request.cached_tokens or 0, request.output_token_count, queue_seconds


def _to_serializable_error(error: Exception) -> Exception:
    """Return an equivalent of `error` that the server can unpickle and show to a client."""
    if isinstance(error, EvictionRequiredError | DedicatedWeightsRequiredError):
        return error
    if isinstance(error, ContextLengthError):
        return ContextLengthError(str(error), error.token_count, error.limit)
    if isinstance(error, PunaError):
        # Use the nearest class in `puna.errors`: unpickling a subclass would import its module into the server.
        error_type = next(base for base in type(error).__mro__ if base.__module__ == PunaError.__module__)
        return Exception.__new__(error_type, str(error))
    if isinstance(error, MemoryError):
        return OutOfMemoryError("The worker ran out of memory. Send a shorter request, or free some memory.")
    log.error("a request failed", exc_info=error)
    return InferenceError(f"Internal error ({type(error).__name__}: {error}). See the server's log.")


def main() -> NoReturn:
    input_pipe, output_pipe = processes.take_standard_pipes()
    output_queue = OutputQueue(output_pipe)
    faulthandler.enable()
    system.set_oom_score_adj()
    sys.setswitchinterval(0.00025)  # template rendering must not keep the GIL from the engine thread for long
    log.addHandler(output_queue)
    log.setLevel(logging.INFO)
    worker = Worker(output_queue)
    # A service manager sends SIGTERM to the server and its workers together, so finish pending calls before exiting.
    for signal_number in processes.TERMINATION_SIGNALS:
        signal.signal(signal_number, lambda *_: threading.Thread(target=worker.exit_when_idle).start())
    try:
        worker.serve_calls(input_pipe)
    finally:
        os._exit(0)  # stdin reaches EOF when the server exits, even if it was killed
