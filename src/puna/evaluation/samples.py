"""Tokenizes documents and chats into samples: token sequences, with the spans that are scored."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from puna.chat import ChatFormatter, Prompt
from puna.chat.conversation import Conversation
from puna.chat.tool_prompt import normalize_tool
from puna.errors import RequestError, UnsupportedError
from puna.evaluation.data_file import Chat, Document, Record
from puna.tokenizer import PromptSegment

DOCUMENT_CONTEXT_LENGTH = 512  # llama-perplexity's default
CHAT_CONTEXT_LENGTH = 2048
_MAX_CHARACTERS_PER_TOKEN = 64  # bounds how much of a long document is tokenized


@dataclass(frozen=True)
class Sample:
    """`scored_spans` are ascending ranges of indices in `tokens`. Each token in one is predicted from those before."""

    tokens: list[int]
    scored_spans: tuple[range, ...]
    location: str

    @property
    def scored_count(self) -> int:
        return sum(map(len, self.scored_spans))

    def truncate(self, length: int) -> Sample:
        spans = (range(span.start, min(span.stop, length)) for span in self.scored_spans)
        return Sample(self.tokens[:length], tuple(filter(None, spans)), self.location)


class SampleBuilder:
    """`context_length` is the most tokens in a sample, or None for the defaults. `model_length` caps either."""

    def __init__(self, chat: ChatFormatter, context_length: int | None, model_length: int) -> None:
        self._chat = chat
        self._window_length = min(context_length or DOCUMENT_CONTEXT_LENGTH, model_length)
        self.chat_length = min(context_length or CHAT_CONTEXT_LENGTH, model_length)
        self.truncated_chat_count = 0

    def iterate_samples(self, records: Iterable[Record], max_tokens: int, *, keep_remainder: bool) -> Iterator[Sample]:
        """Yield samples lazily. A document may be cut once it has yielded more than `max_tokens` scored tokens.

        Unless `keep_remainder` is set, a document's last partial window is dropped if it has a whole one.
        """
        for record in records:
            if isinstance(record, Document):
                yield from self._split_document(record, max_tokens, keep_remainder)
                continue
            samples = self._render_chat(record)
            self.truncated_chat_count += any(len(sample.tokens) > self.chat_length for sample in samples)
            yield from (sample.truncate(self.chat_length) for sample in samples)

    def _split_document(self, document: Document, max_tokens: int, keep_remainder: bool) -> Iterator[Sample]:
        """Follow llama-perplexity: BOS replaces each window's first token, and the second half is scored."""
        length = self._window_length
        text = document.text[: (max_tokens + length) * _MAX_CHARACTERS_PER_TOKEN]
        tokens = self._chat.encode(Prompt([PromptSegment(text)]))
        for start in range(0, len(tokens), length):
            window = tokens[start : start + length]
            if start and len(window) < length and not keep_remainder:
                return
            if self._chat.tokenizer.add_bos:
                window[0] = tokens[0]
            scored_span = range(len(window) // 2 + 1, len(window))
            yield Sample(window, (scored_span,) if scored_span else (), document.location)

    def _render_chat(self, chat: Chat) -> list[Sample]:
        """Return one sample, or several if the template rewrites earlier turns, for example to drop their thinking."""
        samples: list[Sample] = []
        for index, message in enumerate(chat.messages):
            if not index or message.role != "assistant":
                continue
            try:
                prompt = self._encode_messages(chat, index, bool(message.thinking))
                tokens = self._close_turn(self._encode_messages(chat, index + 1, bool(message.thinking), True))
            except (RequestError, UnsupportedError) as error:
                raise RequestError(f"{chat.location}: the model's template rejects this chat. {error}") from None
            spans: tuple[range, ...] = (range(max(_count_common_prefix(prompt, tokens), 1), len(tokens)),)
            if samples and len(samples[-1].tokens) <= min(
                _count_common_prefix(samples[-1].tokens, tokens), spans[0].start
            ):
                spans = samples.pop().scored_spans + spans
            samples.append(Sample(tokens, spans, chat.location))
        return samples

    def _encode_messages(self, chat: Chat, message_count: int, think: bool, is_complete: bool = False) -> list[int]:
        messages = chat.messages[:message_count]
        if self._chat.template is None:
            return self._chat.encode(Prompt([PromptSegment("\n\n".join(message.content for message in messages))]))
        tools = tuple(map(normalize_tool, chat.tools))
        # Without an end-of-turn token, the end of the reply can be found only by leaving the message open.
        is_complete &= self._chat.turn_end_id is not None or bool(messages[-1].tool_calls)
        conversation = Conversation(messages, tools, think, is_complete=is_complete)
        return self._chat.encode(self._chat.render_conversation(conversation))

    def _close_turn(self, tokens: list[int]) -> list[int]:
        """End `tokens` at the token that ends the reply. The model does not generate what the template adds later."""
        if self._chat.turn_end_id is None:
            return tokens
        tokenizer = self._chat.tokenizer
        end = len(tokens)
        while end and not tokenizer.token_bytes(tokens[end - 1]).strip():
            end -= 1
        if not end or tokens[end - 1] not in self._chat.end_ids:
            return [*tokens, self._chat.turn_end_id]
        # Some templates add an end-of-text token after the last turn.
        while self._chat.turn_end_id in tokens[end - 3 : end - 1] and tokens[end - 1] != self._chat.turn_end_id:
            end -= 1
        return tokens[:end]


def _count_common_prefix(first: list[int], second: list[int]) -> int:
    mismatches = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))
