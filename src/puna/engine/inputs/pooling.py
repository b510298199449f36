"""Tokenizes the inputs of an embedding or reranking model, and postprocesses its pooled outputs."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from puna.chat.input_template import InputTemplate
from puna.engine.inputs.prompt_builder import CONTEXT_OVERFLOW_MESSAGE, ContextLimit
from puna.engine.interface import EventCallback
from puna.engine.pooling_scheduler import PoolingInput, PoolingRequest
from puna.errors import ContextLengthError, RequestError
from puna.models.sentence_prompts import SentencePrompts
from puna.protocol import EmbedRequest, RerankRequest, Vectors
from puna.tokenizer import EncoderInput, PromptSegment, Tokenizer

_CHARACTERS_PER_TOKEN = 32  # sizes the prefix of a very long text that is tokenized instead of the whole
_MAX_COUNTED_CHARACTERS = 1_000_000  # the truncated tokens of a longer text are estimated, not counted


class PoolingProcessor:
    """`pair_template` is llama.cpp's prompt for a causal reranker, with `{query}` and `{document}` placeholders.

    `input_template` takes precedence over it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        output_size: int,
        adapter_id: int | None,
        pair_template: str | None,
        prompts: SentencePrompts,
        input_template: InputTemplate | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._output_size = output_size
        self._adapter_id = adapter_id
        self._pair_template = pair_template
        self._prompts = prompts
        self._input_template = input_template

    def prepare_embedding(
        self, request: EmbedRequest, context_limit: ContextLimit, emit: EventCallback
    ) -> PoolingRequest | Vectors:
        width = request.dimensions or self._output_size
        if not 0 < width <= self._output_size:
            raise RequestError(
                f"`dimensions` is {width}. This model's vectors have {self._output_size} values; ask for fewer."
            )
        prompt = self._prompts.get_text(request.prompt_name)
        if prompt and not all(isinstance(item, str) for item in request.inputs):
            raise RequestError(
                f"The prompt {prompt!r:.80} cannot be prepended to token ids. "
                'Send text, or set `prompt_name` to "" if the ids already contain the prompt.'
            )
        inputs = [
            self._encode_text(item, context_limit.token_count, prompt)
            if isinstance(item, str)
            else self._validate_id_input(item, index, context_limit.token_count)
            for index, item in enumerate(request.inputs, request.first_index)
        ]
        # As in sentence-transformers, a prompt inside a chat template is always pooled.
        excludes_prompt = prompt and not self._prompts.include_prompt and not self._input_template
        pooling_start = self._count_prompt_tokens(prompt) if excludes_prompt else 0
        normalize = partial(_normalize_rows, width)
        return self._create_request(inputs, request, context_limit, width, normalize, emit, pooling_start)

    def _count_prompt_tokens(self, prompt: str) -> int:
        """As sentence-transformers counts them: with the leading special tokens, and without a trailing one."""
        token_ids = self._tokenizer.encode_input("", prompt=prompt).ids
        return len(token_ids) - (bool(token_ids) and token_ids[-1] in self._tokenizer.control_ids)

    def prepare_reranking(
        self, request: RerankRequest, context_limit: ContextLimit, emit: EventCallback
    ) -> PoolingRequest | Vectors:
        limit = context_limit.token_count
        prompt = self._prompts.get_text(request.prompt_name)
        if self._input_template:
            inputs = [self._encode_messages((request.query, text), limit, prompt) for text in request.documents]
        elif self._pair_template:
            inputs = [self._encode_templated_pair(request.query, text, limit, prompt) for text in request.documents]
        else:
            inputs = self._encode_pairs(request.query, request.documents, limit, prompt)
        return self._create_request(inputs, request, context_limit, 1, _apply_sigmoid, emit)

    def _create_request(
        self,
        inputs: list[EncoderInput],
        request: EmbedRequest | RerankRequest,
        context_limit: ContextLimit,
        width: int,
        postprocess_rows: Callable[[NDArray[np.float32]], NDArray[np.float32]],
        emit: EventCallback,
        pooling_start: int = 0,
    ) -> PoolingRequest | Vectors:
        limit = context_limit.token_count
        truncate = request.truncate
        input_label = "input" if isinstance(request, EmbedRequest) else "document"
        for index, item in enumerate(inputs, request.first_index):
            if len(item.ids) > limit or (item.full_length > limit and not truncate):
                truncate_hint = "" if truncate else ", or set `truncate` to true"
                raise ContextLengthError(
                    f"{CONTEXT_OVERFLOW_MESSAGE}: {input_label} {index} has more tokens than the limit of {limit} "
                    f"({context_limit.reason}). Shorten it{truncate_hint}.",
                    item.full_length,
                    limit,
                )
            if not item.ids:
                raise RequestError(f"{input_label} {index} is empty, and this model adds no special tokens. Send text.")
        token_count = sum(len(item.ids) for item in inputs)
        dropped_tokens = sum(item.full_length for item in inputs) - token_count

        def build_result(rows: NDArray[np.float32]) -> Vectors:
            return Vectors(
                data=postprocess_rows(rows).astype("<f4").tobytes(),
                width=width,
                prompt_tokens=token_count,
                dropped_tokens=dropped_tokens,
            )

        if not inputs:
            return Vectors(data=b"", width=width, prompt_tokens=0)
        # A short text can merge into the prompt's last token, and at least one token must be pooled.
        packed = [
            PoolingInput(item.ids, item.token_type_boundary, min(pooling_start, len(item.ids) - 1)) for item in inputs
        ]
        return PoolingRequest(emit=emit, adapter_id=self._adapter_id, inputs=packed, build_result=build_result)

    def _encode_messages(self, texts: Sequence[str], limit: int, prompt: str) -> EncoderInput:
        assert self._input_template is not None
        clipped_texts, skipped_counts = zip(*(self._clip_text(text, limit) for text in texts), strict=True)
        encoded = self._input_template.encode_texts(clipped_texts, prompt, limit)
        return encoded._replace(full_length=encoded.full_length + sum(skipped_counts))

    def _encode_text(self, text: str, limit: int, prompt: str) -> EncoderInput:
        if self._input_template:
            return self._encode_messages((text,), limit, prompt)
        text, skipped_count = self._clip_text(text, limit)
        encoded = self._tokenizer.encode_input(text, max_length=limit, prompt=prompt)
        return encoded._replace(full_length=encoded.full_length + skipped_count)

    def _encode_pairs(self, query: str, documents: Sequence[str], limit: int, prompt: str) -> list[EncoderInput]:
        query, query_skipped_count = self._clip_text(query, limit)
        query_ids = self._tokenizer.encode_with_prompt(query, prompt)
        inputs = []
        for document in documents:
            text, skipped_count = self._clip_text(document, limit)
            encoded = self._tokenizer.build_input(query_ids, self._tokenizer.encode(text), limit)
            inputs.append(encoded._replace(full_length=encoded.full_length + query_skipped_count + skipped_count))
        return inputs

    def _clip_text(self, text: str, limit: int) -> tuple[str, int]:
        """Return a prefix of `text` that suffices for `limit` tokens, and the estimated token count of the rest."""
        head = text[: limit * _CHARACTERS_PER_TOKEN]
        if len(text) > max(len(head), _MAX_COUNTED_CHARACTERS):
            token_count = len(self._tokenizer.encode(head))
            if token_count > 2 * limit:
                return head, token_count * (len(text) - len(head)) // len(head)
        return text, 0

    def _encode_templated_pair(self, query: str, document: str, limit: int, prompt: str) -> EncoderInput:
        assert self._pair_template is not None
        before, _, after = self._pair_template.partition("{document}")
        before_query, _, between = before.partition("{query}")
        document, skipped_count = self._clip_text(document, limit)
        segments = [
            PromptSegment(before_query + prompt, True),
            PromptSegment(query),
            PromptSegment(between, True),
            PromptSegment(document),
        ]
        head = self._tokenizer.encode_segments(segments)
        tail = self._tokenizer.encode(after, special=True)
        return EncoderInput(head[: max(limit - len(tail), 0)] + tail, None, len(head) + len(tail) + skipped_count)

    def _validate_id_input(self, token_ids: tuple[int, ...], index: int, limit: int) -> EncoderInput:
        """Reject ids from another model's tokenizer, which would give a meaningless embedding."""
        tokenizer = self._tokenizer
        ids = list(token_ids)
        before = list(tokenizer.post_processor.before)
        after = list(tokenizer.post_processor.after)
        if not all(0 <= token < len(tokenizer) for token in ids):
            is_from_this_tokenizer = False
        elif before or after:
            is_from_this_tokenizer = ids[: len(before)] == before and ids[len(ids) - len(after) :] == after
        else:
            is_from_this_tokenizer = tokenizer.encode(tokenizer.decode(ids), special=True) == ids
        if not is_from_this_tokenizer:
            raise RequestError(
                f"input {index} is a list of ids that this model's tokenizer did not make: the client tokenized the "
                "input itself. Have it send text (in LangChain, set `check_embedding_ctx_length=False`)."
            )
        return EncoderInput(ids if len(ids) <= limit else ids[: max(limit - len(after), 0)] + after, None, len(ids))


def _normalize_rows(width: int, rows: NDArray[np.float32]) -> NDArray[np.float32]:
    rows = rows[:, :width]
    return np.asarray(rows / np.maximum(np.sqrt(np.square(rows).sum(axis=1, keepdims=True)), 1e-12))


def _apply_sigmoid(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
