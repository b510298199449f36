"""Runs the lines of a batch concurrently, and builds their records in OpenAI's batch output format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import override

import msgspec
from msgspec.structs import replace
from starlette.requests import Request as HttpRequest

from puna.errors import RequestError
from puna.message_parts import encode_base64
from puna.protocol import Grammar, Json, Options, Request, encode_json
from puna.runtime.workers.supervisor import Supervisor
from puna.server.api.native import rerank
from puna.server.api.openai import chat, completions, embeddings, responses
from puna.server.batch.input_file import InputLine
from puna.server.context import RequestContext, Services
from puna.server.dialects import OPENAI
from puna.server.endpoint import Handler, report_error
from puna.server.events import EventStream, gather_or_cancel
from puna.server.metrics import Metrics
from puna.server.schemas.fields import GenerationBody
from puna.store import ResolvedModel, Store

_HANDLERS: dict[str, Handler] = {
    "/v1/chat/completions": chat.create_chat_completion,
    "/v1/completions": completions.create_completion,
    "/v1/responses": responses.create_response,
    "/v1/embeddings": embeddings.create_embeddings,
    "/v1/rerank": rerank.rerank_documents,
}
_OVERRIDDEN_KEYS = ("model", "stream", "keep_alive")
_KEEP_LOADED = -1


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    """`options` and `grammar` are defaults, which a line's own fields override."""

    resolved_model: ResolvedModel
    options: Options
    grammar: Grammar | None
    raw: bool  # no chat template is applied to a plain prompt
    input_directory: Path  # the base of relative image paths

    def compute_key(self) -> str:
        """Return a text that changes with every setting that affects the results."""
        model = self.resolved_model
        options = replace(self.options, num_thread=None)
        return encode_json((model.digest, model.system, options, self.grammar, self.raw)).decode()


class _LineContext(RequestContext):
    """The context of one line. It runs on the batch's model, which may be a path."""

    def __init__(self, url: str, body: Json, services: Services, settings: BatchSettings) -> None:
        scope = {"type": "http", "method": "POST", "path": url, "headers": [], "query_string": b""}
        super().__init__(HttpRequest(scope), services)
        self.body = encode_json(body)
        self._settings = settings

    @override
    def resolve_model(self, name: str) -> ResolvedModel:
        return self._settings.resolved_model

    @override
    async def generate_all(self, body: GenerationBody, requests: Sequence[Request]) -> list[EventStream]:
        requests = [replace(request, grammar=request.grammar or self._settings.grammar) for request in requests]
        return await super().generate_all(body, requests)


class _UnboundedSupervisor(Supervisor):
    """Ignores the server's queue limit, since `run_lines` bounds the number of requests."""

    @override
    def _require_queue_capacity(self, client_id: str) -> None:
        pass


class BatchRunner:
    """Runs the model in a worker process, as the server does, so that a crash fails only the running lines."""

    def __init__(self, settings: BatchSettings) -> None:
        self._settings = settings
        self._runtime = _UnboundedSupervisor()
        self._services = Services(self._runtime, Store(), Metrics(self._runtime))

    async def load_model(self) -> None:
        """Must be called before `run_lines`. Raises RequestError if a setting does not apply to the model."""
        self._info = await self._runtime.load_model(self._settings.resolved_model, self._settings.options, _KEEP_LOADED)
        if self._settings.grammar and self._info.kind != "completion":
            name = self._settings.resolved_model.name
            raise RequestError(f"--format applies only to a model that generates text, and {name} does not. Remove it.")

    async def run_lines(
        self, lines: Sequence[InputLine], concurrency: int, save_record: Callable[[InputLine, Json], None]
    ) -> None:
        """Run at most `concurrency` of `lines` at a time, and call `save_record` as each completes or fails."""
        pending_lines = iter(lines)

        async def run_pending_lines() -> None:
            for line in pending_lines:
                save_record(line, await self._run_line(line))

        await gather_or_cancel([run_pending_lines() for _ in range(concurrency)])

    async def aclose(self) -> None:
        await self._runtime.close(timeout=0)

    async def _run_line(self, line: InputLine) -> Json:
        record: Json = {"custom_id": None, "response": None, "error": None}
        try:
            value = line.parse_value()
            fields = {"prompt": value} if isinstance(value, str) else value
            if not isinstance(fields, dict):
                raise RequestError("the line is not a JSON object or string. Write one request on each line.")
            record["custom_id"] = fields.get("custom_id", fields.get("id"))
            is_plain = "body" not in fields
            url, body = self._convert_plain_request(fields) if is_plain else _parse_batch_request(fields)
            response = await self._call_handler(url, body)
        except Exception as error:
            status, message = report_error(error)
            details = OPENAI.format_exception(error, status, message)["error"]
            code = details["code"] or details["type"]
            return record | {"error": {"code": code, "message": f"line {line.number}: {message}"}}
        if is_plain and "choices" in response:
            choice = response["choices"][0]
            record["content"] = choice.get("message", {}).get("content", choice.get("text"))
        return record | {"response": {"status_code": 200, "request_id": line.id, "body": response}}

    def _convert_plain_request(self, fields: Json) -> tuple[str, Json]:
        """Return the route and the body for a line that is not in OpenAI's batch format."""
        if self._info.kind == "rerank":
            return "/v1/rerank", fields
        if self._info.kind == "embedding":
            return "/v1/embeddings", {"input": fields.get("prompt")} | fields
        body = dict(fields)
        for key in body.keys() & {"format", "schema"}:  # a line's own value of the flag
            schema = body.pop(key)
            if schema is not None:
                body["json_schema"] = {"type": "object"} if schema == "json" else schema
        prompt = body.pop("prompt", None)
        if prompt and not body.get("messages") and body.get("images") and not body.get("raw", self._settings.raw):
            body["messages"] = [{"role": "user", "content": prompt, "images": body.pop("images")}]
            prompt = None
        if bool(prompt) == bool(body.get("messages")):
            raise RequestError("the line needs exactly one of `prompt`, `messages` and `body`, and it cannot be empty.")
        if prompt and (body.pop("raw", self._settings.raw) or not isinstance(prompt, str)):
            return "/v1/completions", body | {"prompt": prompt}
        if prompt:
            body["messages"] = [{"role": "user", "content": prompt}]
        if isinstance(body["messages"], list):
            body["messages"] = [_inline_images(message, self._settings.input_directory) for message in body["messages"]]
        system = body.pop("system", None)
        if system and isinstance(body["messages"], list):
            body["messages"] = [{"role": "system", "content": system}, *body["messages"]]
        return "/v1/chat/completions", body

    async def _call_handler(self, url: str, line_body: Json) -> Json:
        body = {key: value for key, value in line_body.items() if key.lower() not in _OVERRIDDEN_KEYS}
        body["model"] = self._settings.resolved_model.name
        line_options = body.get("options") or {}
        if isinstance(line_options, dict):
            body["options"] = msgspec.to_builtins(self._settings.options) | line_options
        context = _LineContext(url, body, self._services, self._settings)
        async with context.exit_stack:
            response = await _HANDLERS[url](context)
        assert isinstance(response, dict)
        return response


def _inline_images(message: object, input_directory: Path) -> object:
    """Move the `images` of `message`, which are paths or data URLs, into its content as OpenAI's image parts."""
    if not isinstance(message, dict) or not message.get("images"):
        return message
    from puna.multimodal.image_files import read_image

    sources = message["images"] if isinstance(message["images"], list) else [message["images"]]
    image_parts = [
        {"type": "image_url", "image_url": encode_base64(read_image(source, f"`images[{index}]`", input_directory))}
        for index, source in enumerate(sources)
    ]
    content = message.get("content")
    other_parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return message | {"content": image_parts + other_parts, "images": None}


def is_truncated_record(record: Json) -> bool:
    """Return whether a reply in `record` ended at a token limit."""
    body = (record["response"] or {}).get("body", {})
    finish_reasons = [choice["finish_reason"] for choice in body.get("choices", ())]
    return "length" in finish_reasons or body.get("status") == "incomplete"


def _parse_batch_request(fields: Json) -> tuple[str, Json]:
    """Return the route and the body of a line in OpenAI's batch input format."""
    url = fields.get("url", "/v1/chat/completions")
    if not isinstance(url, str) or url not in _HANDLERS:
        raise RequestError(f"`url` is {url!r:.100}. Use one of {', '.join(_HANDLERS)}.")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise RequestError(f"`method` is {fields['method']!r:.100}. Use POST.")
    if not isinstance(fields["body"], dict):
        raise RequestError("`body` must be a JSON object.")
    return url, fields["body"]
