"""A model that is loaded in the current process."""

import time
import warnings
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import Any, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from puna.api import arguments
from puna.api.arguments import GenerationSettings, Messages, Prompt
from puna.api.event_streams import RequestFactory, iterate_events, iterate_events_async
from puna.api.reply import Reply, collect_reply
from puna.chat import ChatFormatter
from puna.errors import RequestError
from puna.protocol import (
    Delta,
    EmbedRequest,
    EngineStats,
    Event,
    Options,
    Request,
    RerankRequest,
    Vectors,
    list_input_warnings,
)
from puna.runtime.loader import LoadedWeights
from puna.runtime.memory.budget import MemoryBudget
from puna.store.resolved_model import ResolvedModel
from puna.tokenizer import Tokenizer

_AnyRequest = Request | EmbedRequest | RerankRequest


class Model:
    """A loaded model. It is thread-safe, and concurrent requests are batched.

    Its memory is freed by `close`, or when it is garbage-collected.
    """

    def __init__(
        self,
        resolved_model: ResolvedModel,
        options: Options = Options(),  # noqa: B008
        *,
        use_weight_cache: bool = True,
    ) -> None:
        start = time.perf_counter()
        self._weights = LoadedWeights(
            resolved_model, options, MemoryBudget(), use_weight_cache=use_weight_cache, defers_tokenizer=True
        )
        self._finalizer = weakref.finalize(self, self._weights.loop.close)
        self._served_model = self._weights.attach_model(resolved_model)
        self.resolved_model = resolved_model
        self.info = self._served_model.info
        self.notes = self.info.warnings
        self.load_duration = time.perf_counter() - start

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalizer()

    @overload
    def chat(  # type: ignore[overload-overlap]  # a string is also an iterable of strings
        self, messages: Messages, **settings: Unpack[GenerationSettings]
    ) -> Reply: ...

    @overload
    def chat(self, messages: Iterable[Messages], **settings: Unpack[GenerationSettings]) -> list[Reply]: ...

    def chat(self, messages: object, **settings: Unpack[GenerationSettings]) -> Reply | list[Reply]:
        """Generate a reply to `messages`, or one to each of a list of conversations. A string is one user message."""
        conversations, is_batch = arguments.split_conversations(messages)
        requests = [arguments.build_chat_request(conversation, settings) for conversation in conversations]
        return _collect_replies(self._collect_events(requests), settings, is_batch)

    @overload
    def generate(  # type: ignore[overload-overlap]  # a string is also an iterable of strings
        self, prompt: Prompt, *, raw: bool = False, **settings: Unpack[GenerationSettings]
    ) -> Reply: ...

    @overload
    def generate(
        self, prompt: Iterable[Prompt], *, raw: bool = False, **settings: Unpack[GenerationSettings]
    ) -> list[Reply]: ...

    def generate(
        self, prompt: object, *, raw: bool = False, **settings: Unpack[GenerationSettings]
    ) -> Reply | list[Reply]:
        """Generate a reply to `prompt`, or one to each of a list of prompts.

        No chat template is applied if `raw` is true or the prompt is token ids.
        """
        prompts, is_batch = arguments.split_prompts(prompt)
        requests = [arguments.build_request(settings, prompt=item, raw=raw) for item in prompts]
        return _collect_replies(self._collect_events(requests), settings, is_batch)

    def stream(self, messages: Messages, **settings: Unpack[GenerationSettings]) -> Iterator[Delta]:
        """Like `chat`, but yield the reply incrementally. Closing the iterator cancels the request."""
        with closing(self.events(arguments.build_chat_request(messages, settings))) as events:
            for event in events:
                if isinstance(event, Delta):
                    yield event
                else:  # the caller does not receive `Done`
                    _issue_warnings(event.list_warnings())

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        truncate: bool = True,
        prompt_name: str | None = None,
    ) -> NDArray[np.float32]:
        """Return one unit-length row for each of `texts`, or a single vector if `texts` is a string.

        `prompt_name` selects one of the model's sentence-transformers prompts: None its default, and "" no prompt.
        """
        request = arguments.build_embed_request(
            texts, dimensions=dimensions, truncate=truncate, prompt_name=prompt_name
        )
        return _to_array(self.compute_vectors(request), flatten=isinstance(texts, str))

    def rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool = True, prompt_name: str | None = None
    ) -> NDArray[np.float32]:
        """Return the relevance of each of `documents` to `query`, from 0 to 1, in input order."""
        request = arguments.build_rerank_request(documents, query=query, truncate=truncate, prompt_name=prompt_name)
        return _to_array(self.compute_vectors(request), flatten=True)

    @overload
    async def achat(  # type: ignore[overload-overlap]  # a string is also an iterable of strings
        self, messages: Messages, **settings: Unpack[GenerationSettings]
    ) -> Reply: ...

    @overload
    async def achat(self, messages: Iterable[Messages], **settings: Unpack[GenerationSettings]) -> list[Reply]: ...

    async def achat(self, messages: object, **settings: Unpack[GenerationSettings]) -> Reply | list[Reply]:
        """Like `chat`. Cancelling the task cancels its requests."""
        conversations, is_batch = arguments.split_conversations(messages)
        requests = [arguments.build_chat_request(conversation, settings) for conversation in conversations]
        return _collect_replies(await self._collect_events_async(requests), settings, is_batch)

    @overload
    async def agenerate(  # type: ignore[overload-overlap]  # a string is also an iterable of strings
        self, prompt: Prompt, *, raw: bool = False, **settings: Unpack[GenerationSettings]
    ) -> Reply: ...

    @overload
    async def agenerate(
        self, prompt: Iterable[Prompt], *, raw: bool = False, **settings: Unpack[GenerationSettings]
    ) -> list[Reply]: ...

    async def agenerate(
        self, prompt: object, *, raw: bool = False, **settings: Unpack[GenerationSettings]
    ) -> Reply | list[Reply]:
        """Like `generate`. Cancelling the task cancels its requests."""
        prompts, is_batch = arguments.split_prompts(prompt)
        requests = [arguments.build_request(settings, prompt=item, raw=raw) for item in prompts]
        return _collect_replies(await self._collect_events_async(requests), settings, is_batch)

    async def astream(self, messages: Messages, **settings: Unpack[GenerationSettings]) -> AsyncGenerator[Delta]:
        """Like `stream`. Cancelling the task or closing the generator cancels the request."""
        factories = self._build_factories([arguments.build_chat_request(messages, settings)])
        async with aclosing(iterate_events_async(self._weights.loop, factories)) as events:
            async for _, event in events:
                if isinstance(event, Delta):
                    yield event
                else:
                    _issue_warnings(event.list_warnings())

    async def aembed(
        self,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        truncate: bool = True,
        prompt_name: str | None = None,
    ) -> NDArray[np.float32]:
        """Like `embed`. Cancelling the task cancels the request."""
        request = arguments.build_embed_request(
            texts, dimensions=dimensions, truncate=truncate, prompt_name=prompt_name
        )
        [[vectors]] = await self._collect_events_async([request])
        return _to_array(vectors, flatten=isinstance(texts, str))

    async def arerank(
        self, query: str, documents: Sequence[str], *, truncate: bool = True, prompt_name: str | None = None
    ) -> NDArray[np.float32]:
        """Like `rerank`. Cancelling the task cancels the request."""
        request = arguments.build_rerank_request(documents, query=query, truncate=truncate, prompt_name=prompt_name)
        [[vectors]] = await self._collect_events_async([request])
        return _to_array(vectors, flatten=True)

    def tokenize(self, text: str) -> list[int]:
        self._weights.loop.require_same_process()
        return self._served_model.tokenize(arguments.convert_argument("text", text, str))

    def detokenize(self, tokens: Sequence[int]) -> str:
        self._weights.loop.require_same_process()
        return self._served_model.detokenize(arguments.convert_token_ids(tokens))

    def events(self, request: Request) -> Generator[Event]:
        """Yield the `Delta`s of `request` and then its `Done`. Closing the generator cancels the request."""
        if not isinstance(request, Request):
            raise RequestError(f"`request` has the type {type(request).__name__}. Give a `puna.Request`.")
        with closing(iterate_events(self._weights.loop, self._build_factories([request]))) as events:
            for _, event in events:
                yield event

    def compute_vectors(self, request: EmbedRequest | RerankRequest) -> Vectors:
        vectors: Vectors = self._collect_events([request])[0][0]
        return vectors

    def logits(self, tokens: Sequence[int]) -> tuple[NDArray[np.float32], int]:
        """Return the logits after the last of `tokens`, and the number of tokens found in the prefix cache."""
        factory = partial(self._served_model.create_logits_request, arguments.convert_token_ids(tokens))
        [(_, (row, cached_token_count))] = iterate_events(self._weights.loop, [factory])
        return np.frombuffer(row, "<f4").astype(np.float32), cached_token_count

    def stats(self) -> EngineStats:
        return self._weights.loop.call_between_steps(self._weights.get_stats)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._served_model.processor.tokenizer

    @property
    def chat_format(self) -> ChatFormatter:
        return self._served_model.processor.chat

    @property
    def eos_token_ids(self) -> frozenset[int]:
        """The ids of all tokens that end generation."""
        return self._served_model.processor.end_ids

    def _build_factories(self, requests: Sequence[_AnyRequest]) -> list[RequestFactory]:
        return [partial(self._served_model.prepare_request, request) for request in requests]

    def _collect_events(self, requests: Sequence[_AnyRequest]) -> list[list[Any]]:
        """Run `requests` concurrently, and return the events of each."""
        event_lists: list[list[Any]] = [[] for _ in requests]
        with closing(iterate_events(self._weights.loop, self._build_factories(requests), is_streamed=False)) as events:
            for index, event in events:
                event_lists[index].append(event)
        return event_lists

    async def _collect_events_async(self, requests: Sequence[_AnyRequest]) -> list[list[Any]]:
        event_lists: list[list[Any]] = [[] for _ in requests]
        factories = self._build_factories(requests)
        async for index, event in iterate_events_async(self._weights.loop, factories, is_streamed=False):
            event_lists[index].append(event)
        return event_lists


def _collect_replies(
    event_lists: list[list[Event]], settings: GenerationSettings, is_batch: bool
) -> Reply | list[Reply]:
    replies = [collect_reply(events, settings.get("format")) for events in event_lists]
    return replies if is_batch else replies[0]


def _issue_warnings(messages: Iterable[str]) -> None:
    """Attribute each warning to the first caller outside this module."""
    for message in messages:
        warnings.warn(message, skip_file_prefixes=(__file__.removesuffix(".py"),), stacklevel=2)


def _to_array(vectors: Vectors, *, flatten: bool) -> NDArray[np.float32]:
    _issue_warnings(list_input_warnings(vectors.dropped_tokens))
    values = np.frombuffer(vectors.data, "<f4").astype(np.float32)
    return values if flatten else values.reshape(-1, vectors.width)
