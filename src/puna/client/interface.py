"""The `Client` and `ModelHandle` protocols. Each has a local and an HTTP implementation."""

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from puna.protocol import EmbedRequest, Event, Json, Message, Options, Request, RerankRequest

if TYPE_CHECKING:
    from puna.convert.options import QuantTuning
    from puna.formats.modelfile import Modelfile
    from puna.store import ProgressCallback


class PoolingResult(NamedTuple):
    values: Sequence[float]
    dropped_tokens: int  # truncated from the inputs


class ModelHandle(Protocol):
    """One model, opened for inference. `load` must be called before anything else."""

    name: str
    kind: str  # "completion", "embedding" or "rerank"
    has_template: bool

    def load(self) -> Sequence[str]:
        """Load the model and return its warnings. An Ollama server defers the load to the first request."""

    def send_empty_request(self) -> None:
        """Make a server load the model and apply the keep-alive, as a request with no prompt does."""

    def generate(self, request: Request) -> Generator[Event]:
        """Yield `Delta`s and then `Done`. Closing the generator cancels the request."""

    def embed(self, request: EmbedRequest) -> PoolingResult:
        """Return the embedding of the only input of `request`."""

    def rerank(self, request: RerankRequest) -> PoolingResult:
        """Return the score of each document, in input order."""

    def get_details(self) -> Json:
        """Return the model's /api/show response."""

    @property
    def accepts_images(self) -> bool:
        """False only for a model with no vision tower. A request reports why any other cannot take images."""
        details = self.get_details()
        capabilities = details.get("capabilities")  # those of an adapter are unknown
        return not capabilities or "vision" in capabilities or "projector_error" in details

    def save_as(
        self, name: str, system: str, options: Options, messages: Sequence[Message], report: ProgressCallback
    ) -> None:
        """Create the model `name` from this one and the given settings. Only local work calls `report`."""

    def close(self) -> None: ...


class Client(Protocol):
    """Results have the shape of Ollama's API responses. Every failure raises a PunaError."""

    def list_models(self) -> Json:
        """Return the /api/tags response."""

    def list_running_models(self) -> list[Json]:
        """Return the `models` of the /api/ps response."""

    def show_model(self, name: str, *, verbose: bool) -> Json:
        """Return the /api/show response."""

    def copy_model(self, source: str, destination: str) -> Sequence[str]:
        """Copy the manifest of `source`, and return any warnings."""

    def remove_model(self, name: str) -> Sequence[str]:
        """Remove the model. If its blobs could not be deleted safely, return the reasons."""

    def unload_model(self, name: str) -> str | None:
        """Unload the model after its running requests. Return a notice if there is no server to do so."""

    def pull_model(self, name: str, report: ProgressCallback, *, insecure: bool, limit_rate: int | None) -> None: ...

    def push_model(self, name: str, report: ProgressCallback, *, insecure: bool, limit_rate: int | None) -> None: ...

    def create_model(
        self,
        name: str,
        modelfile: Modelfile,
        report: ProgressCallback,
        *,
        quantize: str | None,
        imatrix: Path | None,
        tuning: QuantTuning,
        trial: bool,
    ) -> None: ...

    def open_model(
        self, name: str, options: Options, report: ProgressCallback, *, keep_alive: float | None, insecure: bool
    ) -> ModelHandle:
        """Return a handle to the model, after pulling it if it is missing. `keep_alive` is in seconds."""
