"""The in-process `Client`. Each method imports only what it needs, so that `puna list` starts quickly."""

import struct
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from puna.client.interface import Client, ModelHandle, PoolingResult
from puna.protocol import Done, EmbedRequest, Event, Json, Message, Options, Progress, Request, RerankRequest

if TYPE_CHECKING:
    from puna.convert.options import QuantTuning
    from puna.formats.modelfile import Modelfile
    from puna.store import ProgressCallback, ResolvedModel


class LocalClient(Client):
    def list_models(self) -> Json:
        from puna.store import Store
        from puna.store.details import build_tags_response

        return build_tags_response(Store())

    def list_running_models(self) -> list[Json]:
        return []

    def show_model(self, name: str, *, verbose: bool) -> Json:
        from puna.tools.show import show_model

        return show_model(name, verbose=verbose, allow_paths=True)

    def copy_model(self, source: str, destination: str) -> Sequence[str]:
        from puna.store import Store, copy_model

        return copy_model(Store(), source, destination)

    def remove_model(self, name: str) -> Sequence[str]:
        from puna.store import Store, remove_model

        return remove_model(Store(), name).problems

    def unload_model(self, name: str) -> str | None:
        from puna.store import resolve_local_model

        resolved_model = resolve_local_model(name, allow_paths=False)
        return f"No server is running, so {resolved_model.name} is not loaded."

    def pull_model(self, name: str, report: ProgressCallback, *, insecure: bool, limit_rate: int | None) -> None:
        from puna.registry import pull_model

        pull_model(name, report, insecure=insecure, limit_rate=limit_rate)

    def push_model(self, name: str, report: ProgressCallback, *, insecure: bool, limit_rate: int | None) -> None:
        from puna.registry import push_model

        push_model(name, report, insecure=insecure, limit_rate=limit_rate)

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
    ) -> None:
        from puna.convert.create import create_model

        create_model(name, modelfile, report, quantize=quantize, imatrix=imatrix, tuning=tuning, trial=trial)
        report(Progress("success"))

    def open_model(
        self, name: str, options: Options, report: ProgressCallback, *, keep_alive: float | None, insecure: bool
    ) -> ModelHandle:
        from puna.registry import resolve_or_pull

        return LocalModelHandle(name, resolve_or_pull(name, report, insecure=insecure), options)


class LocalModelHandle(ModelHandle):
    def __init__(self, name: str, resolved_model: ResolvedModel, options: Options, template: str = "") -> None:
        """A non-empty `template` replaces the model's chat template."""
        from puna.formats.modelfile import Modelfile

        self.name = name
        self._resolved_model = resolved_model.apply_modelfile(Modelfile(template=template))
        self._template = template
        self._options = options

    def load(self) -> Sequence[str]:
        from puna.store.weight_cache_checksums import compute_checksums_early

        with compute_checksums_early(Path(self._resolved_model.weights)):
            from puna.api import Model

        self._model = Model(self._resolved_model, self._options)
        self.kind = self._model.info.kind
        self.has_template = self._model.info.has_template
        self._pending_load_duration = self._model.load_duration  # reported once, in the first `Done`
        return self._model.notes

    def send_empty_request(self) -> None:
        pass

    def generate(self, request: Request) -> Generator[Event]:
        with closing(self._model.events(request)) as events:
            for event in events:
                if isinstance(event, Done):
                    event = replace(event, load_duration=self._pending_load_duration)
                    self._pending_load_duration = 0.0
                yield event

    def embed(self, request: EmbedRequest) -> PoolingResult:
        return self._run_pooling(request)

    def rerank(self, request: RerankRequest) -> PoolingResult:
        return self._run_pooling(request)

    def get_details(self) -> Json:
        details = LocalClient().show_model(self.name, verbose=False)
        return details | {"template": self._template} if self._template else details

    def save_as(
        self, name: str, system: str, options: Options, messages: Sequence[Message], report: ProgressCallback
    ) -> None:
        from puna.convert.create import create_model
        from puna.formats.modelfile import Modelfile

        modelfile = Modelfile(
            sources=(self.name,), template=self._template, system=system, parameters=options, messages=tuple(messages)
        )
        create_model(name, modelfile, report, trial=False)

    def close(self) -> None:
        self._model.close()

    def _run_pooling(self, request: EmbedRequest | RerankRequest) -> PoolingResult:
        vectors = self._model.compute_vectors(request)
        values = struct.unpack(f"<{len(vectors.data) // 4}f", vectors.data)
        return PoolingResult(values, vectors.dropped_tokens)
