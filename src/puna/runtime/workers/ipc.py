"""Messages between the server and a worker, sent as length-prefixed pickles over the worker's stdin and stdout.

Pickle is safe here because only these two processes hold the pipes. Bytes from a client are never unpickled.
"""

import pickle
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from puna.protocol import EmbedRequest, EngineStats, Options, Request, RerankRequest
from puna.runtime.memory.sharing import OtherWorkersMemory
from puna.store.resolved_model import ResolvedModel

LENGTH_PREFIX = struct.Struct("<Q")
MAX_FRAGMENT_BYTES = 262_144
RESERVATION_PURPOSE = "Compiling the grammar or schema"


class AttachModel(Struct, frozen=True):
    """Attach a model to the worker. The first one also loads the weights. The response is a `ModelInfo`."""

    resolved_model: ResolvedModel
    options: Options
    other_workers: OtherWorkersMemory
    is_shared: bool  # whether other models may use the same weights
    is_text_only: bool = False  # load only the tokenizer and the chat template


class DetachModel(Struct, frozen=True):
    pass


class Tokenize(Struct, frozen=True):
    text: str


class Detokenize(Struct, frozen=True):
    tokens: tuple[int, ...]


class ComputeLogits(Struct, frozen=True):
    tokens: tuple[int, ...]
    cache_salt: str
    client_id: str = ""


class DescribeProcessor(Struct, frozen=True):
    """Request the model's vocabulary and chat templates as JSON."""


class Cancel(Struct, frozen=True):
    pass


class EvictionResponse(Struct, frozen=True):
    """The supervisor's response to an `EvictionRequest`."""

    was_evicted: bool


class ReservationGrant(Struct, frozen=True):
    request_id: int


WorkerRequest = (
    AttachModel
    | DetachModel
    | Request
    | EmbedRequest
    | RerankRequest
    | Tokenize
    | Detokenize
    | ComputeLogits
    | DescribeProcessor
    | Cancel
    | EvictionResponse
    | ReservationGrant
)


class Call(Struct, frozen=True):
    id: int
    model_id: int
    request: WorkerRequest


class LogMessage(Struct, frozen=True):
    level: int
    text: str


class EvictionRequest(Struct, frozen=True):
    """Sent by a worker whose KV cache cannot grow unless an idle model is evicted."""


class ReservationRequest(Struct, frozen=True):
    """An event of a call, which replaces its memory reservation. It needs a `ReservationGrant` unless `id` is 0."""

    id: int
    byte_count: int


class LongStep(Struct, frozen=True):
    """Sent before a forward pass that may take up to `max_seconds`."""

    max_seconds: float


class WorkerOutputs(Struct, frozen=True):
    """(call id, event) pairs. Id 0 marks events of no call. Only the engine thread sends `stats`.

    Any event other than a `Delta` or a `ReservationRequest` ends its call.
    """

    events: list[tuple[int, object]]
    stats: EngineStats | None = None


class Fragment(Struct, frozen=True):
    """A part of a call's large message. Other calls' messages pass between the parts, and so do not wait for it."""

    call_id: int
    data: bytes
    is_last: bool


class DecodedMessage(NamedTuple):
    message: Any
    byte_count: int


class MessageDecoder:
    def __init__(self) -> None:
        self._buffers: dict[int, bytearray] = {}  # by call id

    def decode_frame(self, data: bytes) -> DecodedMessage | None:
        """Return the message that `data`, which has no length prefix, completes."""
        message = pickle.loads(data)
        if not isinstance(message, Fragment):
            return DecodedMessage(message, len(data))
        buffer = self._buffers.setdefault(message.call_id, bytearray())
        buffer += message.data
        if not message.is_last:
            return None
        self.discard_fragments(message.call_id)
        return DecodedMessage(pickle.loads(buffer), len(buffer))

    def discard_fragments(self, call_id: int) -> None:
        self._buffers.pop(call_id, None)


def encode_frames(call_id: int, message: Call | WorkerOutputs) -> Iterator[bytes]:
    """Yield `message` as one frame, or as `Fragment`s if it is large."""
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    if len(data) <= MAX_FRAGMENT_BYTES:
        yield LENGTH_PREFIX.pack(len(data)) + data
        return
    for start in range(0, len(data), MAX_FRAGMENT_BYTES):
        end = start + MAX_FRAGMENT_BYTES
        yield encode_message(Fragment(call_id, data[start:end], end >= len(data)))


def encode_message(message: Call | WorkerOutputs | Fragment) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH_PREFIX.pack(len(data)) + data
