"""Encodes short texts with only the part of a BPE model that they can use, since building all of it is slow.

A merge applies only to adjacent symbols of one word, so every token that BPE forms is a concatenation of consecutive
initial symbols. A model with just those tokens, and their merges in the same order, gives the same result.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any

from msgspec import Struct

from puna.tokenizer.vocabulary import TokenType, Vocabulary

# A partial model is slower for each text, so the full model is built once this many characters have been encoded.
CHARACTER_BUDGET = 6000
_CHARACTERS_PER_CALL = 200  # the fixed cost of one partial model

ModelBuilder = Callable[[dict[str, int], Sequence[str]], Any]  # takes token ids by text, and merges


class BpeIndex(Struct):
    """What `PartialBpe` needs besides the vocabulary. It exists only for a vocabulary whose full model was built."""

    base_ids: list[int]  # the tokens that can occur without a merge
    max_token_length: int
    derived_merges: list[str]  # if the vocabulary has scores instead of merges


def build_bpe_index(vocabulary: Vocabulary, derived_merges: list[str]) -> BpeIndex:
    alphabet = {text for text in vocabulary.tokens if len(text) == 1}
    # With `ignore_merges`, a whole word can match a token even if one of its characters is not a token.
    matches_words = bool(vocabulary.rules.model.get("ignore_merges"))
    byte_tokens = {f"<0x{byte:02X}>" for byte in range(256)}
    initial_symbols = alphabet | byte_tokens | {vocabulary.rules.model.get("unk_token")}
    base_ids = [
        token
        for token, (text, token_type) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
        if text in initial_symbols
        or token_type != TokenType.NORMAL
        or (matches_words and not alphabet.issuperset(text))
    ]
    return BpeIndex(base_ids, max(map(len, vocabulary.tokens)), derived_merges)


class PartialBpe:
    """Sets the model of each `tokenizers.Tokenizer` before it encodes. Not thread-safe."""

    def __init__(self, vocabulary: Vocabulary, index: BpeIndex, build_model: ModelBuilder, placeholder: str) -> None:
        """`placeholder` is an added token outside the vocabulary. It gets the id after the last."""
        self._tokens = vocabulary.tokens
        self._merges = vocabulary.merges or index.derived_merges
        self._unk_token = vocabulary.rules.model.get("unk_token")
        self._max_token_length = index.max_token_length
        self._build_model = build_model
        self._ids_by_text = dict(zip(self._tokens, range(len(self._tokens)), strict=True))
        base_vocab = self._select_vocab(self._tokens[token] for token in index.base_ids)
        self.base_model = build_model(base_vocab | {placeholder: len(self._tokens)}, [])
        self._remaining_budget = CHARACTER_BUDGET

    def encode_text(self, backend: Any, text: str) -> Any:
        """Return the encoding of `text`, or None if the budget is spent. `backend` was built on `base_model`."""
        self._remaining_budget -= len(text) + _CHARACTERS_PER_CALL
        if self._remaining_budget < 0:
            return None
        backend.model = self.base_model
        symbols = backend.encode(text, add_special_tokens=False)
        backend.model = self._build_partial_model(symbols)
        return backend.encode(text, add_special_tokens=False)

    def _build_partial_model(self, symbols: Any) -> Any:
        pairs = [pair for pair in zip(symbols.word_ids, symbols.ids, strict=True) if pair[1] < len(self._tokens)]
        words = {tuple(self._tokens[token] for _, token in group) for _, group in groupby(pairs, itemgetter(0))}
        candidates = {self._unk_token}
        for word in words:
            for start in range(len(word)):
                text = ""
                for symbol in word[start : start + self._max_token_length]:
                    text += symbol
                    if text in self._ids_by_text:
                        candidates.add(text)
        vocab = self._select_vocab(candidates)
        splits = ((text[:index], text[index:]) for text in vocab for index in range(1, len(text)))
        merges = {f"{left} {right}" for left, right in splits if left in vocab and right in vocab}
        return self._build_model(vocab, sorted(self._ranks.keys() & merges, key=self._ranks.__getitem__))

    def _select_vocab(self, texts: Iterable[Any]) -> dict[str, int]:
        return {text: self._ids_by_text[text] for text in texts if text in self._ids_by_text}

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return dict(zip(self._merges, range(len(self._merges)), strict=True))
