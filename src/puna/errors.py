"""The exceptions for expected failures. Each message names the file, the cause and the next step."""


class PunaError(Exception):
    """Base class. The message is shown to the user verbatim, with no traceback."""

    http_status = 500


class RequestError(PunaError):
    """A request, flag or setting is invalid."""

    http_status = 400


class ContextLengthError(RequestError):
    """An input of `token_count` tokens exceeds `limit`. Each HTTP API has its own wording for this error."""

    def __init__(self, message: str, token_count: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.token_count = token_count
        self.limit = limit


class ForbiddenError(RequestError):
    http_status = 403


class ModelNotFoundError(PunaError):
    http_status = 404


class ModelFileError(PunaError):
    """A model file is missing, truncated, corrupt or of the wrong type."""

    http_status = 422


class UnsupportedError(PunaError):
    """The input is valid, but puna does not implement what it needs."""

    http_status = 400


class UnsupportedTensorTypeError(UnsupportedError):
    """A GGUF has a tensor whose size puna cannot compute, so none of its tensors can be read."""


class OutOfMemoryError(PunaError):
    http_status = 507


class DiskError(PunaError):
    """A write failed, or there is not enough disk space for it."""

    http_status = 507


class RegistryError(PunaError):
    http_status = 502


class BusyError(PunaError):
    http_status = 503


class InferenceError(PunaError):
    """A loaded model failed: non-finite logits, a grammar error or a worker crash."""
