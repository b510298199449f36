"""The Tokenizer: encoding, decoding and exact token bytes for any supported vocabulary."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from puna import system
from puna.errors import ModelFileError, RequestError
from puna.tokenizer import byte_mapping
from puna.tokenizer.cancellation import raise_if_cancelled
from puna.tokenizer.partial_bpe import BpeIndex
from puna.tokenizer.segment import PromptSegment
from puna.tokenizer.vocabulary import PostProcessor, TokenType, Vocabulary, adds_leading_space, make_padding_token
from puna.tokenizer.windows import WINDOW_LENGTH, TokenRange, encode_in_windows

if TYPE_CHECKING:
    from puna.tokenizer.pipeline import TokenizerPipeline

_MAX_GIL_HOLDING_LENGTH = 1024  # a shorter text is encoded in less time than it takes to reacquire the GIL
_DECODE_CHUNK_TOKENS = 32_768  # `bytes.join` allocates 80 bytes for each item


class EncoderInput(NamedTuple):
    """The token ids of one input to an embedding or reranking model."""

    ids: list[int]
    token_type_boundary: int | None  # the index at which the second text of a pair starts
    full_length: int  # exceeds len(ids) if the input was truncated


class Tokenizer:
    """Thread-safe. Only `encode_input` adds BOS or EOS."""

    def __init__(self, vocabulary: Vocabulary, bpe_index: BpeIndex | None = None) -> None:
        """With `bpe_index`, the first short texts are encoded without building the full model."""
        self.vocabulary = vocabulary
        self.after_warm_up: Callable[[BpeIndex | None], None] | None = None  # called once, if the model is valid
        self._bpe_index = bpe_index  # until `_pipeline` takes it
        self.bos_id = vocabulary.roles.get("bos")
        self.eos_id = vocabulary.roles.get("eos")
        self.post_processor = vocabulary.rules.post_processor
        self.add_bos = self.bos_id in self.post_processor.before
        self._window_lock = threading.Lock()  # concurrent long texts take turns, to bound their memory and CPU usage

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any], source: str | Path = "the GGUF") -> Tokenizer:
        from puna.tokenizer.gguf import read_vocabulary

        return cls(read_vocabulary(metadata, str(source)))

    @classmethod
    def from_directory(cls, directory: Path) -> Tokenizer:
        from puna.tokenizer.directory import read_vocabulary

        return cls(read_vocabulary(directory))

    def to_gguf(self) -> dict[str, Any]:
        """Return the `tokenizer.*` metadata without the chat template. `from_gguf` restores this tokenizer exactly."""
        from puna.tokenizer.gguf import write_vocabulary

        return write_vocabulary(self.vocabulary)

    def resize_to_embeddings(self, row_count: int, template: str = "") -> Tokenizer:
        """Return a tokenizer with exactly `row_count` ids, padded with unused ids or with added tokens removed.

        Raise ModelFileError if a token to remove is a normal token, or is used by `template` or the post-processor.
        """
        vocabulary = self.vocabulary
        if row_count == len(self):
            return self
        for token in range(row_count, len(self)):
            names = [
                vocabulary.tokens[token],
                *(f"{role}_token" for role, role_id in vocabulary.roles.items() if role_id == token),
            ]
            is_in_post_processor = token in self.post_processor.before + self.post_processor.after
            is_required = is_in_post_processor or any(name in template for name in names)
            if is_required or vocabulary.types[token] == TokenType.NORMAL:
                subject = "prompts use" if is_required else "the tokenizer has"
                raise ModelFileError(
                    f"{vocabulary.source}: {subject} the token {names[0]!r} "
                    f"(id {token}), which has no embedding row: the tokenizer has {len(self)} tokens and the weights "
                    f"have {row_count} rows. Resize the embeddings and train again, or use the model's own tokenizer."
                )
        padding_ids = range(len(self), row_count)
        added_token_flags = {
            token: flags for token, flags in vocabulary.rules.added_token_flags.items() if token < row_count
        }
        scores: Sequence[float] = ()
        if vocabulary.scores:
            scores = [*vocabulary.scores[:row_count], *(vocabulary.scores[0] for _ in padding_ids)]
        return Tokenizer(
            replace(
                vocabulary,
                tokens=[*vocabulary.tokens[:row_count], *map(make_padding_token, padding_ids)],
                types=[*vocabulary.types[:row_count], *(TokenType.UNUSED.value for _ in padding_ids)],
                scores=scores,
                roles={role: token for role, token in vocabulary.roles.items() if token < row_count},
                rules=msgspec.structs.replace(vocabulary.rules, added_token_flags=added_token_flags),
            )
        )

    def __len__(self) -> int:
        return len(self.vocabulary.tokens)

    def get_token_text(self, token: int) -> str:
        """Return the vocabulary string of `token`. For a control token, this is the text that templates use."""
        return self.vocabulary.tokens[token]

    def find_token_id(self, name: str) -> int | None:
        return self._ids_by_text.get(name)

    def token_bytes(self, token: int) -> bytes:
        """Return the exact bytes that `token` decodes to: its text for a control token, and none for an unused id."""
        return byte_mapping.token_to_bytes(self.vocabulary, token) if 0 <= token < len(self) else b""

    @cached_property
    def byte_table(self) -> list[bytes]:
        return [byte_mapping.token_to_bytes(self.vocabulary, token) for token in range(len(self))]

    @cached_property
    def control_ids(self) -> frozenset[int]:
        return self._get_ids_of_types(TokenType.CONTROL, TokenType.UNKNOWN)

    @cached_property
    def unused_ids(self) -> frozenset[int]:
        """The padding ids, which have no bytes and must never be sampled."""
        return self._get_ids_of_types(TokenType.UNUSED)

    def encode(self, text: str, special: bool = False) -> list[int]:
        """Encode `text`. With `special`, control token text becomes control tokens; otherwise it is ordinary text."""
        if special:
            return self._encode_ids(self._pipeline.with_control_tokens, text)
        return self._split_control_tokens(self._encode_ids(self._pipeline.without_control_tokens, text))

    def encode_segments(self, segments: Sequence[PromptSegment]) -> list[int]:
        """Encode the concatenated `segments`. A control token is produced only if all of its text is trusted."""
        text = "".join(segment.text for segment in segments)
        trusted_mask = b"".join(bytes([segment.trusted]) * len(segment.text) for segment in segments)
        control_spans: list[tuple[int, int, int]] = []
        ids = self._encode_ids(self._pipeline.with_control_tokens, text, control_spans)
        trusted_control_ids = []
        text_spans = []
        position = 0
        has_untrusted_control = False
        for token, start, end in control_spans:
            name = text[start:end]  # includes the whitespace that lstrip or rstrip consumes
            if 0 in trusted_mask[end - len(name.lstrip()) : start + len(name.rstrip())]:
                has_untrusted_control = True
            else:
                trusted_control_ids.append(token)
                text_spans.append(text[position:start])
                position = end
        if not has_untrusted_control:
            return ids
        placeholder = self._pipeline.placeholder
        ids = self.encode(placeholder.join([*text_spans, text[position:]]))
        placeholder_id = self._pipeline.without_control_tokens.token_to_id(placeholder)
        control_iterator = iter(trusted_control_ids)
        return [next(control_iterator) if token == placeholder_id else token for token in ids]

    def encode_bytes(self, data: bytes) -> list[int]:
        """Return the tokens that decode to exactly `data`, with no prefix space and no normalization.

        If the vocabulary cannot represent a byte, the result covers only the bytes before it.
        """
        try:
            text = data.decode()
        except UnicodeDecodeError as error:
            text = data[: error.start].decode()
        ids = []
        position = 0
        for token in self._encode_ids(self._pipeline.without_normalization, text):
            token_data = self.token_bytes(token)
            if token in self.control_ids or not data.startswith(token_data, position):
                break
            ids.append(token)
            position += len(token_data)
        while position < len(data):
            ends = range(min(len(data), position + self._max_token_bytes), position, -1)
            end = next((end for end in ends if data[position:end] in self._ids_by_bytes), None)
            if end is None:
                break
            ids.append(self._ids_by_bytes[data[position:end]])
            position = end
        return ids

    def encode_input(
        self, text: str, pair: str | None = None, *, max_length: int | None = None, prompt: str = ""
    ) -> EncoderInput:
        """Encode `text` or a pair with the post-processor's special tokens. `max_length` truncates the longer first.

        `prompt` is prepended to `text`. It comes from the model's own files, so it may contain control tokens.
        """
        second = None if pair is None else self.encode(pair)
        return self.build_input(self.encode_with_prompt(text, prompt), second, max_length)

    def encode_with_prompt(self, text: str, prompt: str) -> list[int]:
        if prompt:
            return self.encode_segments([PromptSegment(prompt, trusted=True), PromptSegment(text)])
        return self.encode(text)

    def build_input(self, ids: list[int], pair: list[int] | None, max_length: int | None) -> EncoderInput:
        """Like `encode_input`, for texts that are already encoded. The arguments are not modified."""
        post_processor: PostProcessor = self.post_processor
        first = ids[:max_length]
        second = (pair or [])[:max_length]
        between = () if pair is None else post_processor.between
        special_token_count = len(post_processor.before) + len(between) + len(post_processor.after)
        full_length = special_token_count + len(ids) + len(pair or ())
        if max_length is not None and full_length > max_length:
            token_budget = max(max_length - special_token_count, 0)
            shorter, longer = (second, first) if len(ids) > len(pair or ()) else (first, second)
            del shorter[token_budget // 2 :]
            del longer[token_budget - len(shorter) :]
        head = [*post_processor.before, *first, *between]
        return EncoderInput([*head, *second, *post_processor.after], None if pair is None else len(head), full_length)

    def decode(self, ids: Iterable[int], special: bool = True) -> str:
        """Decode a complete encoding, and remove its prefix space. To decode a completion, join `token_bytes`."""
        data = bytearray()
        for chunk in batched(ids, _DECODE_CHUNK_TOKENS, strict=False):
            raise_if_cancelled()
            bytes_by_id = {token: self.token_bytes(token) for token in set(chunk)}
            if not special:
                bytes_by_id |= dict.fromkeys(self.control_ids.intersection(chunk), b"")
            data += b"".join(map(bytes_by_id.__getitem__, chunk))
        if adds_leading_space(self.vocabulary.rules):
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    def warm_up(self, *, may_defer: bool = False) -> None:
        """Build the lazily initialized backend now, so that the first `encode` is fast.

        With `may_defer`, a tokenizer that has a `BpeIndex` builds only what short texts need.
        """
        if not may_defer:
            self._pipeline.use_full_model()
        self.encode_segments([PromptSegment("a")])
        if callback := self.after_warm_up:
            self.after_warm_up = None
            callback(self._pipeline.build_index())
        self._pipeline.release_index()

    @property
    def is_deferred(self) -> bool:
        """Whether the full model has yet to be built, although the tokenizer can already encode."""
        return self._pipeline.is_partial

    def _encode_ids(
        self, backend: Any, text: str, control_spans: list[tuple[int, int, int]] | None = None
    ) -> list[int]:
        """Return the ids of `text`, and append each control token's id, start and end to `control_spans`."""
        ids: list[int] = []
        shared_ints: dict[int, int] = {}  # an int object for each occurrence would take five times the memory
        for token_range in self._iterate_token_ranges(backend, text):
            range_ids = token_range.ids
            ids += map(shared_ints.setdefault, range_ids, range_ids, strict=True)
            if control_spans is not None and not self.control_ids.isdisjoint(range_ids):
                control_spans += (
                    (token, *token_range.get_span(index))
                    for index, token in zip(token_range.indices, range_ids, strict=True)
                    if token in self.control_ids
                )
        return ids

    def _iterate_token_ranges(self, backend: Any, text: str) -> Iterator[TokenRange]:
        if len(text) <= WINDOW_LENGTH:
            return encode_in_windows(partial(self._encode_with, backend), text)
        return encode_in_windows(partial(self._encode_window, backend), text)

    def _encode_window(self, backend: Any, text: str) -> Any:
        with self._window_lock:
            encoding = self._encode_with(backend, text)
            if len(text) > WINDOW_LENGTH:
                system.trim_heap()
            return encoding

    def _encode_with(self, backend: Any, text: str) -> Any:
        raise_if_cancelled()
        pipeline = self._pipeline
        try:
            if pipeline.is_partial and (encoding := pipeline.encode_partially(backend, text)) is not None:
                return encoding
            # Only `encode_batch` releases the GIL, but it starts a thread pool unless that is disabled, as in a worker.
            if os.environ.get("TOKENIZERS_PARALLELISM") == "false" and len(text) > _MAX_GIL_HOLDING_LENGTH:
                return backend.encode_batch([text], add_special_tokens=False)[0]
            return backend.encode(text, add_special_tokens=False)
        except TypeError as error:
            raise RequestError("The text contains a lone UTF-16 surrogate. Send valid Unicode.") from error
        except BaseException as error:
            from puna.tokenizer.pipeline import is_library_error

            if not is_library_error(error):
                raise
            raise ModelFileError(
                f"{self.vocabulary.source}: its tokenizer failed: {error}. Download the model again."
            ) from error

    def _split_control_tokens(self, ids: list[int]) -> list[int]:
        # A Unigram model can match "</s>" in ordinary text, since it is also a vocabulary entry.
        untrusted_ids = self.control_ids.intersection(ids) - {self.vocabulary.roles.get("unk")}
        if not untrusted_ids:
            return ids
        replacements = {token: self.encode_bytes(self.token_bytes(token)) or [token] for token in untrusted_ids}
        return [part for token in ids for part in replacements.get(token, (token,))]

    def _get_ids_of_types(self, *token_types: TokenType) -> frozenset[int]:
        type_set = frozenset(token_types)
        return frozenset([token for token, token_type in enumerate(self.vocabulary.types) if token_type in type_set])

    @cached_property
    def _pipeline(self) -> TokenizerPipeline:
        from puna.tokenizer.pipeline import TokenizerPipeline

        bpe_index = self._bpe_index
        self._bpe_index = None
        return TokenizerPipeline(self.vocabulary, bpe_index)

    @cached_property
    def _ids_by_text(self) -> dict[str, int]:
        return dict(zip(self.vocabulary.tokens, range(len(self)), strict=True))

    @cached_property
    def _ids_by_bytes(self) -> dict[bytes, int]:
        return {data: token for token, data in enumerate(self.byte_table) if data and token not in self.control_ids}

    @cached_property
    def _max_token_bytes(self) -> int:
        return max(map(len, self._ids_by_bytes), default=0)
