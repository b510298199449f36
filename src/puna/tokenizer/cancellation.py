"""Cooperative cancellation of a request's preprocessing, which runs on a thread that cannot be interrupted."""

from collections.abc import Callable
from contextvars import ContextVar

# Returns whether the request that the current thread is processing has been cancelled.
cancellation_predicate: ContextVar[Callable[[], bool]] = ContextVar("cancellation_predicate", default=lambda: False)


class PreprocessingCancelledError(BaseException):
    """Not an `Exception`, so that code which handles a template's or a grammar's errors cannot catch and cache it."""


def raise_if_cancelled() -> None:
    if cancellation_predicate.get()():
        raise PreprocessingCancelledError
