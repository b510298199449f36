"""The `Client` that calls a puna or Ollama server through Ollama's native API."""

import json
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import to_builtins
from msgspec.structs import replace

from puna.client.interface import Client, ModelHandle, PoolingResult
from puna.client.transport import Transport
from puna.errors import ModelNotFoundError, UnsupportedError
from puna.message_parts import serialize_content, serialize_message
from puna.protocol import Delta, Done, EmbedRequest, Event, Grammar, Json, Message, Options, Request, RerankRequest
from puna.server.address import Address
from puna.server.identity import compute_store_id

if TYPE_CHECKING:
    from puna.convert.options import QuantTuning
    from puna.formats.modelfile import Modelfile
    from puna.store import ProgressCallback

_PASSTHROUGH_TEMPLATE = "{{ .Prompt }}"  # what /api/show returns for a model with no template


class HttpClient(Client):
    def __init__(self, address: Address, store_id: str = "") -> None:
        self._transport = Transport(address)
        self._store_id = store_id

    @property
    def shares_store(self) -> bool:
        """Whether the server reads the store that this process writes."""
        from puna.store import Store

        return self._store_id == compute_store_id(Store().root)

    def list_models(self) -> Json:
        return self._transport.request_json("GET", "/api/tags")

    def list_running_models(self) -> list[Json]:
        return list(self._transport.request_json("GET", "/api/ps")["models"])

    def show_model(self, name: str, *, verbose: bool) -> Json:
        details = self._transport.request_json("POST", "/api/show", {"model": name, "verbose": verbose})
        self._log_hub_source(name, include_cache=True)
        return details

    def copy_model(self, source: str, destination: str) -> Sequence[str]:
        self._log_hub_source(source, include_cache=False)
        response = self._transport.request_json("POST", "/api/copy", {"source": source, "destination": destination})
        return tuple(response.get("warnings", ()))

    def remove_model(self, name: str) -> Sequence[str]:
        self._log_hub_source(name, include_cache=False)
        response = self._transport.request_json("DELETE", "/api/delete", {"model": name})
        return tuple(response.get("warnings", ()))

    def unload_model(self, name: str) -> None:
        self._transport.request_json("POST", "/api/generate", {"model": name, "keep_alive": 0, "stream": False})

    def pull_model(self, name: str, report: ProgressCallback, *, insecure: bool, limit_rate: int | None) -> None:
        self._transport.stream_progress("/api/pull", _build_transfer_body(name, insecure, limit_rate), report)

    def push_model(self, name: str, report: ProgressCallback, *, insecure: bool, limit_rate: int | None) -> None:
        self._transport.stream_progress("/api/push", _build_transfer_body(name, insecure, limit_rate), report)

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
        from puna.client.upload import create_remote_model

        create_remote_model(
            self._transport, name, modelfile, report, quantize=quantize, imatrix=imatrix, tuning=tuning, trial=trial
        )

    def open_model(
        self, name: str, options: Options, report: ProgressCallback, *, keep_alive: float | None, insecure: bool
    ) -> ModelHandle:
        try:
            model = HttpModelHandle(self._transport, name, options, keep_alive)
        except ModelNotFoundError:
            self._pull_missing_model(name, report, insecure)
            model = HttpModelHandle(self._transport, name, options, keep_alive)
        self._log_hub_source(name, include_cache=True)
        return model

    def _pull_missing_model(self, name: str, report: ProgressCallback, insecure: bool) -> None:
        if self.shares_store:  # pull in this process, so that the user's own token, login and proxy apply
            from puna.registry import resolve_or_pull

            resolve_or_pull(name, report, insecure=insecure, allow_paths=False)
        else:
            self.pull_model(name, report, insecure=insecure, limit_rate=None)

    def _log_hub_source(self, reference: str, *, include_cache: bool) -> None:
        """Log the source if the server resolves `reference`, a bare `ORG/REPO`, to a model from the Hub.

        `include_cache` is whether the operation also looks in the server's Hub cache.
        """
        from puna.store.names import ModelName
        from puna.store.notices import log_source

        name = ModelName.match(reference)
        if name is None or name.is_on_hub or name.hub_alias is None:
            return
        stored_names = {model["name"].lower() for model in self.list_models()["models"]}
        is_alias_stored = str(name.hub_alias).lower() in stored_names
        if str(name).lower() not in stored_names and (is_alias_stored or include_cache):
            location = "store" if is_alias_stored else "Hub cache"
            log_source(reference, f"{name.hub_alias} in the server's {location}")


class HttpModelHandle(ModelHandle):
    """The constructor raises ModelNotFoundError if the server does not have the model."""

    def __init__(self, transport: Transport, name: str, options: Options, keep_alive: float | None) -> None:
        self.name = name
        self._transport = transport
        self._keep_alive = keep_alive
        self._base_body = {"model": name, "keep_alive": keep_alive, "options": to_builtins(options)}
        self._is_puna = False
        self._pending_load_duration = 0.0  # reported once, in the first `Done`
        details = self.get_details()
        capabilities = details.get("capabilities", ())
        self.kind = next((kind for kind in ("rerank", "embedding") if kind in capabilities), "completion")
        template = details.get("template", _PASSTHROUGH_TEMPLATE)
        self.has_template = template != _PASSTHROUGH_TEMPLATE or "RENDERER" in details.get("modelfile", "")

    def load(self) -> Sequence[str]:
        self._is_puna = "puna_version" in self._transport.request_json("GET", "/api/version")
        if not self._is_puna:
            return ()
        start = time.perf_counter()
        # With no prompt, a `keep_alive` of 0 would unload the model. The first real request applies it.
        response = self._request_load(self._keep_alive or None)
        self._pending_load_duration = time.perf_counter() - start
        return tuple(response.get("warnings", ()))

    def send_empty_request(self) -> None:
        self._request_load(self._keep_alive)

    def generate(self, request: Request) -> Generator[Event]:
        body = self._base_body | self._serialize_grammar(request.grammar)
        body |= {"options": to_builtins(request.options), "think": request.think, "truncate": request.truncate}
        if request.messages:
            path = "/api/chat"
            body["messages"] = list(map(serialize_message, request.messages))
        else:
            path = "/api/generate"
            prompt, images = serialize_content(str(request.prompt), request.images)
            body |= {"prompt": prompt, "images": images, "system": request.system, "raw": request.raw}
        with closing(self._transport.stream_json(path, body)) as lines:
            for line in lines:
                message = line.get("message") or {"content": line.get("response"), "thinking": line.get("thinking")}
                yield Delta(message.get("content") or "", message.get("thinking") or "")
                if line.get("done"):
                    done = _parse_done(line)
                    load_duration = done.load_duration + self._pending_load_duration
                    self._pending_load_duration = 0.0
                    yield replace(done, load_duration=load_duration)
                    return
        raise self._transport.build_truncation_error()

    def embed(self, request: EmbedRequest) -> PoolingResult:
        if request.prompt_name is not None and not self._is_puna:
            raise UnsupportedError(f"{self._transport.address} is not a puna server, so it would ignore --prompt-name.")
        body = self._base_body | {
            "input": request.inputs,
            "truncate": request.truncate,
            "dimensions": request.dimensions,
            "prompt_name": request.prompt_name,
        }
        response = self._transport.request_json("POST", "/api/embed", body)
        return PoolingResult(response["embeddings"][0], response.get("dropped_tokens", 0))

    def rerank(self, request: RerankRequest) -> PoolingResult:
        response = self._transport.request_json("POST", "/api/rerank", self._base_body | to_builtins(request))
        results = sorted(response["results"], key=lambda result: result["index"])
        return PoolingResult([result["relevance_score"] for result in results], response.get("dropped_tokens", 0))

    def get_details(self) -> Json:
        return self._transport.request_json("POST", "/api/show", {"model": self.name})

    def save_as(
        self, name: str, system: str, options: Options, messages: Sequence[Message], report: ProgressCallback
    ) -> None:
        body = {
            "model": name,
            "from": self.name,
            "system": system,
            "parameters": to_builtins(options),
            "messages": list(map(serialize_message, messages)),
        }
        self._transport.stream_progress("/api/create", body, lambda progress: None)

    def close(self) -> None:
        pass

    def _request_load(self, keep_alive: float | None) -> Json:
        body = self._base_body | {"keep_alive": keep_alive, "stream": False}
        return self._transport.request_json("POST", "/api/generate", body)

    def _serialize_grammar(self, grammar: Grammar | None) -> Json:
        if grammar is None:
            return {}
        if grammar.kind == "json_schema":
            return {"format": json.loads(grammar.text)}
        # Ollama would ignore `structured_outputs` and generate unconstrained text.
        if not self._is_puna:
            raise UnsupportedError(
                f"{self._transport.address} is not a puna server, so only --format can constrain its output."
            )
        if grammar.kind == "choice":
            return {"structured_outputs": {"choice": json.loads(grammar.text)}}
        return {"structured_outputs": {"regex" if grammar.kind == "regex" else "grammar": grammar.text}}


def _build_transfer_body(name: str, insecure: bool, limit_rate: int | None) -> Json:
    body: Json = {"model": name, "insecure": insecure}
    if limit_rate:
        body["limit_rate"] = limit_rate
    return body


def _parse_done(line: Json) -> Done:
    """Convert the last line of a response. Its durations are in nanoseconds."""
    return Done(
        reason="length" if line.get("done_reason") == "length" else "stop",
        out_of_memory=line.get("out_of_memory", False),
        prompt_tokens=line.get("prompt_eval_count", 0),
        cached_tokens=line.get("prompt_cached_count", 0),
        reply_tokens=line.get("eval_count", 0),
        dropped_messages=line.get("dropped_messages", 0),
        dropped_tokens=line.get("dropped_tokens", 0),
        load_duration=line.get("load_duration", 0) / 1e9,
        prompt_duration=line.get("prompt_eval_duration", 0) / 1e9,
        reply_duration=line.get("eval_duration", 0) / 1e9,
    )
