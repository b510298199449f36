"""/v1/completions. The prompt is raw: no chat template is applied."""

from msgspec.structs import replace

from puna.errors import RequestError, UnsupportedError
from puna.protocol import Delta, Done, Json, TokenLogprob
from puna.server.api.openai import choices
from puna.server.api.openai.common import ChoicesBody
from puna.server.context import RequestContext
from puna.server.endpoint import HandlerResult
from puna.server.events import serialize_logprobs
from puna.server.schemas import fields


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: fields.TextsOrIds = ()
    suffix: str = ""
    logprobs: fields.TopLogprobs | None = None
    echo: bool = False
    best_of: int = 1
    add_special_tokens: bool = True


async def create_completion(context: RequestContext) -> HandlerResult:
    body = context.parse_body(CompletionBody)
    prompts = fields.split_inputs(body.prompt, "prompt")
    if not prompts or not all(prompts):
        raise RequestError("`prompt` is required")
    if body.best_of > body.n:
        raise UnsupportedError("`best_of` is not supported. Request `n` choices with `logprobs`, and select one.")
    if body.echo and body.suffix and body.logprobs is not None:
        raise UnsupportedError("`echo` with `logprobs` is not supported together with `suffix`. Remove one of them.")
    prompt_logprobs = body.prompt_logprobs
    if body.echo and body.logprobs is not None:
        prompt_logprobs = max(body.logprobs, prompt_logprobs or 0)
    base_request = replace(
        body.build_request(),
        suffix=body.suffix,
        raw=not body.suffix,
        top_logprobs=body.logprobs,
        prompt_logprobs=prompt_logprobs,
        add_special_tokens=body.add_special_tokens,
        think=None,  # this route has no chat template, so its settings have no effect
        chat_template_kwargs=None,
    )
    requests = body.expand_choices([replace(base_request, prompt=prompt) for prompt in prompts])
    prompt_texts = {prompt: await _get_prompt_text(context, body, prompt) for prompt in prompts}
    streams = await context.generate_all(body, requests)
    serializers = [TextChoiceSerializer(body, prompt_texts[request.prompt]) for request in requests]
    envelope = body.build_envelope("cmpl-", "text_completion")
    return await choices.respond_with_choices(body, envelope, streams, serializers)


async def _get_prompt_text(context: RequestContext, body: CompletionBody, prompt: str | tuple[int, ...]) -> str:
    """Return the text of `prompt`. Token ids are decoded only for `echo`."""
    if isinstance(prompt, str):
        return prompt
    if not body.echo:
        return ""
    resolved_model = context.resolve_model(body.model)
    await context.runtime.load_model(resolved_model, body.options)
    return await context.runtime.detokenize(resolved_model, prompt)


class TextChoiceSerializer:
    def __init__(self, body: CompletionBody, prompt: str) -> None:
        self._body = body
        self._pending_echo = prompt if body.echo else ""
        self._text_offset = len(prompt)

    def serialize_delta(self, delta: Delta) -> Json:
        text = self._pending_echo + delta.thinking + delta.content
        self._pending_echo = ""
        return {"text": text, "logprobs": None if self._body.logprobs is None else self._serialize_logprobs(delta)}

    def _serialize_logprobs(self, delta: Delta) -> Json:
        echoed_tokens = delta.prompt_logprobs if self._body.echo else ()
        tokens = (*echoed_tokens, *delta.logprobs)
        entries = serialize_logprobs(tokens)
        # Offsets are counted back from the prompt's end, since its text lacks an inserted BOS token or prefix space.
        self._text_offset -= sum(map(_count_characters, echoed_tokens))
        offsets = []
        for token in tokens:
            offsets.append(max(self._text_offset, 0))
            self._text_offset += _count_characters(token)
        logprobs: Json = {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [_key_by_text(entry["top_logprobs"][: self._body.logprobs]) for entry in entries],
            "text_offset": offsets,
        }
        if echoed_tokens:
            logprobs["token_logprobs"][0] = None
            logprobs["top_logprobs"][0] = None
        return logprobs

    def get_finish_reason(self, done: Done) -> str:
        return done.reason


def _count_characters(token: TokenLogprob) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in token.data)  # UTF-8 lead bytes


def _key_by_text(top_entries: list[Json]) -> dict[str, float]:
    """Map each token's text to its logprob. Tokens with equal text, such as partial characters, keep the highest."""
    logprobs: dict[str, float] = {}
    for entry in top_entries:
        logprobs.setdefault(entry["token"], entry["logprob"])
    return logprobs
