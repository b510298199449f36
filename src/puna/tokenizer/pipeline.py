"""Builds the `tokenizers` library's objects from a Vocabulary."""

import os
import threading
from base64 import b64decode
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

import msgspec
import tokenizers

from puna.errors import ModelFileError, UnsupportedError
from puna.tokenizer.partial_bpe import BpeIndex, PartialBpe, build_bpe_index
from puna.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PROBE_TEXT
from puna.tokenizer.presets import REPLACE_SPACES
from puna.tokenizer.vocabulary import (
    AddedTokenFlags,
    Json,
    TokenizerRules,
    TokenType,
    Vocabulary,
    build_normalizer_sequence,
    build_pre_tokenizer_sequence,
    flatten_steps,
)

_ADDED_TOKEN_TYPES = frozenset((TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED))
_BPE_SETTINGS = ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges")
_MERGE_CHUNK_SIZE = 2048
_MIN_TRIE_BYTES = 4  # the root node
_EMPTY_MODEL = {"type": "BPE", "vocab": {}, "merges": []}


def derive_merges_from_scores(tokens: Sequence[str], types: Sequence[int], scores: Sequence[float]) -> list[str]:
    """Return the BPE merges in rank order. SentencePiece and tiktoken merge the pair whose result scores highest."""
    mergeable_types = (TokenType.NORMAL, TokenType.USER_DEFINED)
    scores_by_token = {
        name: score
        for name, token_type, score in zip(tokens, types, scores, strict=False)
        if token_type in mergeable_types
    }
    # With equal scores the leftmost merge wins. Ranking longer tokens first reproduces that.
    names = sorted(sorted(scores_by_token, key=len, reverse=True), key=scores_by_token.__getitem__, reverse=True)
    return [
        f"{name[:split_index]} {name[split_index:]}"
        for name in names
        if " " not in name
        for split_index in range(len(name) - 1, 0, -1)
        if name[:split_index] in scores_by_token and name[split_index:] in scores_by_token
    ]


def _build_tokenizer(model: Json = _EMPTY_MODEL, **stages: Json | None) -> Any:
    try:
        for step in flatten_steps(stages.get("normalizer")):
            if step["type"] == "Precompiled":
                _validate_charsmap(b64decode(step["precompiled_charsmap"]))
        return tokenizers.Tokenizer.from_buffer(msgspec.json.encode({"model": model, **stages}))
    except BaseException as error:
        raise _to_value_error(error) from error


def _validate_charsmap(charsmap: bytes) -> None:
    """`tokenizers` allocates the declared size of the trie before reading it, and aborts the process if that fails."""
    trie_bytes = int.from_bytes(charsmap[:4], "little")
    if not _MIN_TRIE_BYTES <= trie_bytes <= len(charsmap) - 4:
        raise ValueError(f"its precompiled_charsmap of {len(charsmap):,} bytes declares a trie of {trie_bytes:,} bytes")


def is_library_error(error: BaseException) -> bool:
    """Some invalid input causes a Rust panic, whose class is not an Exception and cannot be imported."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


def _to_value_error(error: BaseException) -> BaseException:
    return ValueError(error) if is_library_error(error) and not isinstance(error, MemoryError) else error


def require_supported_rules(vocabulary: Vocabulary) -> None:
    for stage in ("normalizer", "pre_tokenizer"):
        for step in flatten_steps(getattr(vocabulary.rules, stage)):
            try:
                _build_tokenizer(_EMPTY_MODEL, **{stage: step})
            except ValueError as error:
                rule = msgspec.json.encode(step).decode()[:200]
                raise UnsupportedError(
                    f"{vocabulary.source}: unsupported {stage} step {rule}. "
                    "Check the rule, or save the tokenizer again with tokenizers 0.23 or earlier."
                ) from error


def find_pre_tokenizer_name(rules: TokenizerRules) -> str | None:
    """Return the `tokenizer.ggml.pre` name with which llama.cpp splits text as `rules` does, or None."""
    expected = _split_probe_text(msgspec.json.encode(rules.pre_tokenizer))
    ignore_merges = bool(rules.model.get("ignore_merges"))
    candidates = sorted(
        PRE_TOKENIZERS,
        key=lambda candidate: (candidate.ignore_merges != ignore_merges, candidate.normalizer != rules.normalizer),
    )
    for candidate in candidates:
        if _split_probe_text(msgspec.json.encode(candidate.config)) == expected:
            return candidate.name
    return None


@lru_cache(maxsize=128)
def _split_probe_text(pre_tokenizer_json: bytes) -> Any:
    """Cached, because compiling a pre-tokenizer's regular expressions takes milliseconds."""
    pre_tokenizer = _build_tokenizer(pre_tokenizer=msgspec.json.decode(pre_tokenizer_json)).pre_tokenizer
    return pre_tokenizer and pre_tokenizer.pre_tokenize_str(PROBE_TEXT)


class TokenizerPipeline:
    """Three lazily built `tokenizers.Tokenizer` objects that share one model."""

    def __init__(self, vocabulary: Vocabulary, bpe_index: BpeIndex | None = None) -> None:
        self._vocabulary = vocabulary
        self._derived_merges = bpe_index.derived_merges if bpe_index else []
        self._bpe_index = bpe_index
        self.is_partial = bpe_index is not None  # until `use_full_model`, text must go through `encode_partially`
        self._partial_backends: list[Any] = []
        self._partial_lock = threading.RLock()
        # Replaces a trusted control token in `without_control_tokens`. It is random, so no input can contain it.
        self.placeholder = os.urandom(16).hex()

    def encode_partially(self, backend: Any, text: str) -> Any:
        """Return the encoding of `text`, or None if `backend` now has the full model and can encode it itself."""
        with self._partial_lock:
            encoding = self._partial_bpe.encode_text(backend, text) if self.is_partial else None
            if encoding is None:
                self.use_full_model()
            return encoding

    def use_full_model(self) -> None:
        with self._partial_lock:
            for backend in self._partial_backends:
                backend.model = self._model
            self._partial_backends.clear()
            self.is_partial = False
            vars(self).pop("_partial_bpe", None)

    def release_index(self) -> None:
        """Free the derived merges, if the full model has been built from them."""
        with self._partial_lock:
            if "_model" in vars(self) and not self.is_partial:
                self._bpe_index = None
                self._derived_merges = []

    def build_index(self) -> BpeIndex | None:
        """Return the index with which another pipeline can defer its full model, or None if that is impossible."""
        model = self._vocabulary.rules.model
        if model["type"] != "BPE" or "merges" in model:
            return None
        return build_bpe_index(self._vocabulary, self._derived_merges)

    @cached_property
    def with_control_tokens(self) -> Any:
        """The original tokenizer without its post-processor."""
        rules = self._vocabulary.rules
        return self._build_backend(rules.normalizer, rules.pre_tokenizer, include_controls=True)

    @cached_property
    def without_control_tokens(self) -> Any:
        """A tokenizer that encodes control token text as ordinary text."""
        rules = self._vocabulary.rules
        return self._build_backend(rules.normalizer, rules.pre_tokenizer, include_controls=False, has_placeholder=True)

    @cached_property
    def without_normalization(self) -> Any:
        """Like `without_control_tokens`, but it adds no prefix space and applies no normalization."""
        rules = self._vocabulary.rules
        no_prefix: Json = {"Metaspace": {"prepend_scheme": "never"}, "ByteLevel": {"add_prefix_space": False}}
        pre_tokenizer_steps = [
            {key: value for key, value in step.items() if key != "add_prefix_space"} | no_prefix.get(step["type"], {})
            for step in flatten_steps(rules.pre_tokenizer)
        ]
        normalizer = build_normalizer_sequence(REPLACE_SPACES) if rules.token_format == "marked" else None
        return self._build_backend(
            normalizer, build_pre_tokenizer_sequence(*pre_tokenizer_steps), include_controls=False
        )

    def _build_backend(
        self,
        normalizer: Json | None,
        pre_tokenizer: Json | None,
        *,
        include_controls: bool,
        has_placeholder: bool = False,
    ) -> Any:
        added_tokens = [token for token in self._added_tokens if include_controls or not token.special]
        if has_placeholder:
            added_tokens.append(tokenizers.AddedToken(self.placeholder, normalized=False))
        try:
            backend = _build_tokenizer(normalizer=normalizer, pre_tokenizer=pre_tokenizer)
            with self._partial_lock:
                backend.model = self._partial_bpe.base_model if self.is_partial else self._model
                if self.is_partial:
                    self._partial_backends.append(backend)
                backend.add_tokens(added_tokens)
        except ValueError as error:
            raise ModelFileError(
                f"{self._vocabulary.source}: its tokenizer cannot be built: {error}. "
                "Download the model again, or convert it again from its source."
            ) from error
        return backend

    @cached_property
    def _partial_bpe(self) -> PartialBpe:
        assert self._bpe_index
        model = self._vocabulary.rules.model

        def build_model(vocab: dict[str, int], merges: Sequence[str]) -> Any:
            return _build_bpe_model(model | {"vocab": vocab}, _MergePairs(merges))

        return PartialBpe(self._vocabulary, self._bpe_index, build_model, self.placeholder)

    @cached_property
    def _added_tokens(self) -> list[Any]:
        vocabulary = self._vocabulary
        return [
            tokenizers.AddedToken(
                vocabulary.tokens[token],
                special=token_type != TokenType.USER_DEFINED,
                **msgspec.structs.asdict(vocabulary.rules.added_token_flags.get(token, AddedTokenFlags())),
            )
            for token, token_type in enumerate(vocabulary.types)
            if token_type in _ADDED_TOKEN_TYPES
        ]

    @cached_property
    def _model(self) -> Any:
        vocabulary = self._vocabulary
        tokens = vocabulary.tokens
        model = dict(vocabulary.rules.model)
        if model["type"] == "Unigram":
            model["vocab"] = list(zip(tokens, vocabulary.scores, strict=False))
        else:
            model["vocab"] = dict(zip(tokens, range(len(tokens)), strict=True))
        if model["type"] == "BPE" and "merges" not in model:
            if not vocabulary.merges and not self._derived_merges:
                self._derived_merges = derive_merges_from_scores(tokens, vocabulary.types, vocabulary.scores)
            return _build_bpe_model(model, _MergePairs(vocabulary.merges or self._derived_merges))
        return _build_tokenizer(model).model


def _build_bpe_model(model: Json, merges: _MergePairs) -> Any:
    """Call the BPE constructor, which takes half the time of parsing the same model from JSON."""
    settings = {key: model[key] for key in _BPE_SETTINGS if model.get(key)}
    try:
        return tokenizers.models.BPE(model["vocab"], merges, **settings)  # type: ignore[arg-type, unused-ignore]
    except BaseException as error:
        raise _to_value_error(error) from error


class _MergePairs:
    """A lazy sequence of (left, right) pairs over `merges`. Building a list of that many tuples is slow."""

    def __init__(self, merges: Sequence[str]) -> None:
        self._merges = merges

    def __len__(self) -> int:
        return len(self._merges)

    def __getitem__(self, index: int) -> tuple[str, str]:
        return next(self._split_chunk(index))

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return chain.from_iterable(map(self._split_chunk, range(0, len(self), _MERGE_CHUNK_SIZE)))

    def _split_chunk(self, start: int) -> Iterator[tuple[str, str]]:
        merges = self._merges[start : start + _MERGE_CHUNK_SIZE]
        parts = " ".join(merges).split(" ")
        if len(parts) != 2 * len(merges):
            raise ValueError("a merge does not consist of two tokens")
        return zip(parts[::2], parts[1::2], strict=True)
