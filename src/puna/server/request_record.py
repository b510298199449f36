"""The facts about one HTTP request that its log line and the metrics report. They never include a prompt or a key."""

import re
import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from msgspec.structs import replace

from puna import errors
from puna.protocol import Delta, Done, Vectors
from puna.server.dialects import generate_id

CLIENT_CLOSED_REQUEST = 499  # nginx's status code, used only in logs and metrics

# The messages of these errors hold only names, paths and numbers.
_CAUSES_WITH_FULL_MESSAGE: dict[type[Exception], str] = {
    errors.ContextLengthError: "context_length",
    errors.ForbiddenError: "forbidden",
    errors.ModelNotFoundError: "model_not_found",
    errors.ModelFileError: "model_file",
    errors.OutOfMemoryError: "out_of_memory",
    errors.DiskError: "disk",
    errors.RegistryError: "registry",
    errors.BusyError: "busy",
}
# The messages of these errors may include the request's or the reply's text, after a colon or in quotes.
_CAUSES: dict[type[Exception], str] = {
    **_CAUSES_WITH_FULL_MESSAGE,
    errors.RequestError: "invalid_request",
    errors.UnsupportedError: "unsupported",
    errors.InferenceError: "inference",
}
_QUOTED_INPUT = re.compile(r"""(?<!^invalid request): |(?<!\w)['"]""")


@dataclass(slots=True, kw_only=True)
class RequestRecord:
    """Durations are in seconds. Token counts are sums over the request's sequences."""

    id: str = field(default_factory=lambda: generate_id("req_"))
    key_name: str | None = None
    model: str | None = None  # the stored model's full name, or the client's text if no model has that name
    is_stored_model: bool = False
    status: int | None = None  # an error's status, even if it occurred after the response headers were sent
    cause: str | None = None
    detail: str | None = None
    results: list[Done | Vectors] = field(default_factory=list)
    first_token_seconds: float | None = None
    started_at: float = field(default_factory=time.perf_counter)

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self.started_at

    def set_failure(self, status: int, cause: str, detail: str | None = None) -> None:
        """Record the request's first failure. `detail` must not contain a prompt or a key."""
        if self.cause is None:
            self.status = status
            self.cause = cause
            self.detail = detail

    def set_error(self, error: Exception) -> None:
        if not isinstance(error, errors.PunaError):
            self.set_failure(500, "internal", type(error).__name__)
            return
        error_type = next((base for base in type(error).__mro__ if base in _CAUSES), errors.PunaError)
        detail = str(error)
        if error_type not in _CAUSES_WITH_FULL_MESSAGE:
            detail = _QUOTED_INPUT.split(detail, maxsplit=1)[0].rstrip()
        self.set_failure(error.http_status, _CAUSES.get(error_type, "internal"), detail)

    def add_result(self, result: Done | Vectors) -> None:
        """Keep the counts and durations of `result`, without its payload."""
        if isinstance(result, Done):
            self.results.append(replace(result, context=(), rendered=None if result.rendered is None else ""))
        else:
            self.results.append(replace(result, data=b""))

    def add_unfinished_result(self, last_delta: Delta | None) -> None:
        """Keep the counts of a sequence that was cancelled, or failed, after `last_delta`."""
        if last_delta and last_delta.usage:
            prompt_tokens, cached_tokens, reply_tokens, queue_seconds = last_delta.usage
            result = Done(
                reason="stop",
                prompt_tokens=prompt_tokens,
                cached_tokens=cached_tokens,
                reply_tokens=reply_tokens,
                queue_duration=queue_seconds,
            )
            self.results.append(result)

    @property
    def has_model_output(self) -> bool:
        """False for a request that only rendered its prompt or counted its tokens."""
        return any(isinstance(result, Vectors) or result.rendered is None for result in self.results)

    def count_tokens(self) -> dict[str, int]:
        """Return the `input`, `cached` and `output` token counts. `input` includes `cached`."""
        if not self.results:
            return {}
        generations = [result for result in self.results if isinstance(result, Done)]
        return {
            "input": sum(result.prompt_tokens for result in self.results),
            "cached": sum(done.cached_tokens for done in generations),
            "output": sum(done.reply_tokens for done in generations),
        }


current_record: ContextVar[RequestRecord] = ContextVar("current_record")


def get_request_record() -> RequestRecord:
    """Return the current request's record. Outside `RequestLogMiddleware`, return one that is never reported."""
    return current_record.get(None) or RequestRecord()
