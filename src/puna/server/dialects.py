"""The stream framing and error format of each API."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

from puna.errors import ContextLengthError
from puna.protocol import Json, encode_json


@dataclass(frozen=True)
class Dialect:
    stream_content_type: str
    encode_frame: Callable[[Json], bytes]
    format_error: Callable[[int, str], Json]  # takes an HTTP status and a message
    format_context_length_error: Callable[[ContextLengthError], Json]  # in the wording that this API's clients match
    last_frame: bytes = b""  # terminates a successful stream

    def format_exception(self, error: Exception, status: int, message: str) -> Json:
        if isinstance(error, ContextLengthError):
            return self.format_context_length_error(error)
        return self.format_error(status, message)


def generate_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def _encode_named_event(chunk: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (chunk.get("type", "error").encode(), encode_json(chunk))


def _format_openai_error(status: int, message: str) -> Json:
    error_types = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
    error_type = error_types.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"error": {"message": message, "type": error_type, "param": None, "code": None}}


def _format_anthropic_error(status: int, message: str) -> Json:
    error_type = {413: "request_too_large", 503: "overloaded_error"}.get(status)
    error = {"type": error_type or _format_openai_error(status, message)["error"]["type"], "message": message}
    return {"type": "error", "error": error, "request_id": generate_id("req_")}


def _format_openai_overflow(error: ContextLengthError) -> Json:
    message = (
        f"This model's maximum context length is {error.limit} tokens. "
        f"However, your messages resulted in {error.token_count} tokens. Cause: {error}"
    )
    return {"error": _format_openai_error(error.http_status, message)["error"] | {"code": "context_length_exceeded"}}


def _format_anthropic_overflow(error: ContextLengthError) -> Json:
    message = f"prompt is too long: {error.token_count} tokens > {error.limit} maximum. Cause: {error}"
    return _format_anthropic_error(error.http_status, message)


OLLAMA = Dialect(
    "application/x-ndjson",
    lambda chunk: encode_json(chunk) + b"\n",
    lambda _, message: {"error": message},
    lambda error: {"error": str(error)},
)
OPENAI = Dialect(
    "text/event-stream",
    lambda chunk: b"data: %b\n\n" % encode_json(chunk),
    _format_openai_error,
    _format_openai_overflow,
    b"data: [DONE]\n\n",
)
RESPONSES = Dialect("text/event-stream", _encode_named_event, _format_openai_error, _format_openai_overflow)
ANTHROPIC = Dialect("text/event-stream", _encode_named_event, _format_anthropic_error, _format_anthropic_overflow)


def get_dialect(path: str) -> Dialect:
    if path.startswith("/v1/messages"):
        return ANTHROPIC
    if path.startswith("/v1/responses"):
        return RESPONSES
    return OPENAI if path.startswith("/v1/") else OLLAMA
