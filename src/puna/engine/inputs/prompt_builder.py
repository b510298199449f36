"""Renders and tokenizes a request's prompt. Messages and tokens truncated to fit the context are counted."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from puna.chat import ChatFormatter, Prompt
from puna.engine.vision.processor import ImagePromptBuilder
from puna.engine.vision.prompt_images import PlacedImage
from puna.errors import ContextLengthError, RequestError
from puna.protocol import Message, Request
from puna.store.resolved_model import ResolvedModel
from puna.tokenizer import Tokenizer
from puna.tokenizer.cancellation import raise_if_cancelled

CONTEXT_OVERFLOW_MESSAGE = "the input length exceeds the context length"  # Ollama's wording, which clients match
_ALWAYS_TOKENIZED_CHARACTERS = 1_000_000  # a longer prompt that cannot fit is rejected without tokenizing it
_CHARACTERS_PER_TOKEN = 16


@dataclass(frozen=True, slots=True)
class ContextLimit:
    token_count: int
    reason: str  # the source of the limit, for error messages
    is_memory_limit: bool = False


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    prompt: Prompt
    ids: list[int] | None  # None if the text was too long to tokenize
    dropped_messages: int = 0
    dropped_tokens: int = 0
    messages: Sequence[Message] = ()  # those that were rendered
    images: Sequence[PlacedImage] = ()

    def fits_limit(self, limit: int) -> bool:
        return self.ids is not None and len(self.ids) <= limit


def validate_token_ids(ids: Sequence[int], tokenizer: Tokenizer, field: str) -> list[int]:
    if ids and not 0 <= min(ids) <= max(ids) < len(tokenizer):
        invalid_id = min(ids) if min(ids) < 0 else max(ids)
        raise RequestError(f"`{field}` has the id {invalid_id}. This model's ids run from 0 to {len(tokenizer) - 1}.")
    return list(ids)


class PromptBuilder:
    """Builds one request's prompt."""

    def __init__(
        self,
        request: Request,
        resolved_model: ResolvedModel,
        chat: ChatFormatter,
        tokenizer: Tokenizer,
        context_limit: ContextLimit,
        image_builder: ImagePromptBuilder | None = None,
    ) -> None:
        """`image_builder` is required if `request` has images."""
        self._image_builder = image_builder
        self._request = request
        self._resolved_model = resolved_model
        self._chat = chat
        self._tokenizer = tokenizer
        self._context_limit = context_limit

    def build_prompt(self, max_tokens: int, keep_token_count: int) -> tuple[EncodedPrompt, list[int]]:
        """Return the prompt and its ids. Overflow drops the oldest chat turns, and tokens only if `truncate` is set."""
        request = self._request
        context_length = self._context_limit.token_count
        max_length = context_length - 1
        # Truncation also reserves `max_tokens` for the output, up to a quarter of the context.
        truncated_length = min(context_length - min(max_tokens, context_length // 4), max_length)
        encoded = self._build_chat_prompt(max_length, truncated_length) if request.is_chat else self._build_raw_prompt()
        ids = encoded.ids
        can_truncate = request.truncate and keep_token_count < truncated_length and not encoded.images
        if ids is not None and len(ids) > max_length and can_truncate:
            dropped_count = len(ids) - truncated_length
            ids = ids[:keep_token_count] + ids[keep_token_count + dropped_count :]
            encoded = replace(encoded, ids=ids, dropped_tokens=dropped_count)
        if ids is None or (len(ids) > max_length and not request.render_only):
            raise self._build_overflow_error(encoded)
        if not ids:
            raise RequestError("The prompt is empty, and this model has no BOS token. Send some text.")
        return encoded, ids

    def _build_raw_prompt(self) -> EncodedPrompt:
        for name in ("system", "tools", "think", "chat_template_kwargs"):
            if getattr(self._request, name):
                raise RequestError(
                    f"`{name}` needs the chat template, which `raw`, `suffix` and a prompt of ids bypass. "
                    "Send the request without it."
                )
        text = self._request.prompt
        suffix = self._request.suffix
        if self._image_builder:
            if suffix or not isinstance(text, str):
                raise RequestError("`images` cannot be combined with `suffix` or a prompt of ids. Send a text prompt.")
            return self._encode_prompt(self._image_builder.render_raw(text))
        if isinstance(text, str):
            return self._encode_prompt(self._chat.render_infill(text, suffix) if suffix else Prompt.from_raw_text(text))
        if suffix:
            raise RequestError("`suffix` needs a prompt of text, not of ids.")
        ids = validate_token_ids(text, self._tokenizer, "prompt")
        rendered_text = self._tokenizer.decode(ids) if self._request.render_only else ""
        return EncodedPrompt(Prompt.from_raw_text(rendered_text), ids)

    def _collect_messages(self) -> list[Message]:
        request = self._request
        resolved_model = self._resolved_model
        request_messages = request.messages or (Message("user", str(request.prompt), images=request.images),)
        history = () if request.context else resolved_model.messages
        if request_messages[0].role == "system":
            if request.system and request.system != request_messages[0].content:
                raise RequestError("`system` is set, but `messages` starts with another system message. Send only one.")
            return [request_messages[0], *history, *request_messages[1:]]
        system = request.system or resolved_model.system
        return [*([Message("system", system)] if system else []), *history, *request_messages]

    def _build_chat_prompt(self, max_length: int, truncated_length: int) -> EncodedPrompt:
        """If the chat exceeds `max_length`, drop the fewest old turns that bring it within `truncated_length`."""
        request = self._request
        messages = self._collect_messages()

        def render(kept: Sequence[Message]) -> Prompt:
            return self._chat.render(kept, request.tools, request.think, request.chat_template_kwargs)

        @lru_cache(maxsize=2)  # each result holds a copy of the conversation
        def encode_from(start: int) -> EncodedPrompt:
            raise_if_cancelled()
            kept = [message for index, message in enumerate(messages) if index >= start or message.role == "system"]
            encoded = self._encode_prompt(
                self._image_builder.render_chat(kept, render) if self._image_builder else render(kept)
            )
            return replace(encoded, messages=kept, dropped_messages=len(messages) - len(kept))

        if encode_from(0).fits_limit(max_length) or request.truncate is False:
            return encode_from(0)
        turn_starts = [index for index, message in enumerate(messages) if message.role == "user"] or [0]
        full_length = len(encode_from(0).ids or encode_from(0).prompt.text)
        turn_count = 2 * len(turn_starts) * truncated_length // max(full_length, 1)  # twice the expected count
        first_kept = _find_first_match(
            turn_starts, lambda start: encode_from(start).fits_limit(truncated_length), turn_count
        )
        return encode_from(first_kept)

    def _encode_prompt(self, prompt: Prompt) -> EncodedPrompt:
        if self._image_builder is None:
            return self._encode_text(prompt)
        ids, images = self._image_builder.encode_prompt(prompt, lambda expanded: self._encode_text(expanded).ids)
        return EncodedPrompt(self._image_builder.remove_markers(prompt), ids, images=images)

    def _encode_text(self, prompt: Prompt) -> EncodedPrompt:
        limit = max(_ALWAYS_TOKENIZED_CHARACTERS, _CHARACTERS_PER_TOKEN * self._context_limit.token_count)
        if sum(len(segment.text) for segment in prompt.segments) > limit:
            return EncodedPrompt(prompt, None)
        ids = (
            self._chat.encode(prompt)
            if self._request.add_special_tokens
            else self._tokenizer.encode_segments(prompt.segments)
        )
        if history := self._request.context:
            ids = validate_token_ids(history, self._tokenizer, "context") + ids[self._tokenizer.add_bos :]
        return EncodedPrompt(prompt, ids)

    def _build_overflow_error(self, encoded: EncodedPrompt) -> RequestError:
        limit = self._context_limit
        if encoded.ids is None:
            token_count = len(encoded.prompt.text) // _CHARACTERS_PER_TOKEN  # an estimate
            length = f"{len(encoded.prompt.text)} characters"
            truncate_hint = ""
        else:
            token_count = len(encoded.ids)
            length = f"{token_count} tokens"
            truncate_hint = ", or set `truncate` to true to have it cut"
            if encoded.images:
                length += f", of which {sum(placed.image.layout.token_count for placed in encoded.images)} are images"
                truncate_hint = ", send fewer images, or lower PUNA_MAX_IMAGE_TOKENS"
        return ContextLengthError(
            f"{CONTEXT_OVERFLOW_MESSAGE}: the prompt has {length}, and the limit for a prompt and its reply is "
            f"{limit.token_count} tokens ({limit.reason}). Shorten the prompt{truncate_hint}.",
            token_count,
            limit.token_count - 1,
        )


def _find_first_match(items: list[int], predicate: Callable[[int], bool], tail_length: int) -> int:
    """Return the first item that satisfies the monotonic `predicate`, or the last item if none does.

    An earlier item costs more to test, so the search covers the last `tail_length` items, and doubles that as needed.
    """
    last = len(items) - 1
    tail_length = max(tail_length, 1)
    while tail_length < last and predicate(items[last - tail_length]):
        tail_length *= 2
    return items[bisect_left(items, True, lo=max(last - tail_length, 0), hi=last, key=predicate)]
