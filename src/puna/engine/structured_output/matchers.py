"""Adapts a tokenizer to llguidance, compiles grammars to matchers, and builds token masks."""

import re
import threading
import time
from collections.abc import Iterable
from contextvars import Context

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from puna.engine.structured_output.budget import get_budget
from puna.engine.structured_output.match_length import MAX_MATCH_LENGTH, summarize_lark
from puna.engine.structured_output.trial import run_trial, start_idle_process
from puna.engine.structured_output.trial_process import PARSER_LIMITS
from puna.errors import RequestError
from puna.sampling.params import TokenMask
from puna.tokenizer import Tokenizer

NO_FORCING_OPTION = '\n%llguidance {"no_forcing": true}\n'
_INDEX_BYTES_PER_TOKEN = 500  # the peak while llguidance builds its token tries


class GrammarError(RequestError):
    """llguidance rejected a grammar. The message holds only the cause."""

    def strip_location(self) -> str:
        """Return the message without its line and column, which are meaningless for a generated grammar."""
        return _strip_location(str(self))


class _TokenizerAdapter:
    """The tokenizer interface that llguidance requires.

    Its EOS is a placeholder id past the vocabulary, because llguidance 1.5 supports one and a model may have several.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, special_ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = len(tokenizer)
        self.tokens = [*tokenizer.byte_table, b"<|no such token|>"]
        self.special_token_ids = sorted({*special_ids, self.eos_token_id})

    def __call__(self, data: bytes) -> list[int]:
        # llguidance turns any exception into a matcher error. An empty context has no cancellation to raise.
        return Context().run(self._tokenizer.encode_bytes, data)


def create_llguidance_tokenizer(tokenizer: Tokenizer, end_ids: Iterable[int]) -> LLTokenizer:
    """Control and end tokens are marked special, so that no pattern matches them by their text."""
    return LLTokenizer(TokenizerWrapper(_TokenizerAdapter(tokenizer, [*tokenizer.control_ids, *end_ids])))


def disable_forcing_if_needed(lark: str, tokenizer: Tokenizer) -> str:
    """Disable forced bytes if the vocabulary lacks byte tokens: llguidance may force a partial character."""
    return lark if b"\x9f" in tokenizer.byte_table else lark + NO_FORCING_OPTION


def find_grammar_error(lark: str) -> str:
    """Return llguidance's error for `lark`, which must not reference tokens, or "" if it is valid."""
    return _strip_location(summarize_error(run_trial("validate_lark", lark)))


def _strip_location(message: str) -> str:
    return re.sub(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?", "", message)


def summarize_error(message: str) -> str:
    """Shorten llguidance's `message`, and remove its grammar listing and backtrace."""
    message = re.split(r"\n +\d+ \||\n<", message)[0]
    text = " ".join(message.split())
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"


def _check_compile_cost(lark: str) -> None:
    summary = summarize_lark(lark)
    if summary.match_length > MAX_MATCH_LENGTH:
        raise GrammarError(
            f"the shortest match of one of its parts is longer than {MAX_MATCH_LENGTH:,} characters. "
            "Reduce its repetition counts and minimum lengths"
        )
    run_trial("compile_lark", summary.text_without_tokens)


class MatcherFactory:
    """The llguidance matchers and token masks of one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Iterable[int]) -> None:
        self.tokenizer = tokenizer
        self.end_ids = frozenset(token for token in end_ids if 0 <= token < len(tokenizer))
        self.end_mask = self.build_mask(self.end_ids)
        self.valid_mask = self.build_mask(np.arange(len(tokenizer))) & ~self.build_mask(tokenizer.unused_ids)
        self.text_mask = self.valid_mask & ~self.end_mask
        self._control_ids_by_text = {
            tokenizer.get_token_text(token): token for token in tokenizer.control_ids | self.end_ids
        }
        self._tokens_by_substring: dict[bytes, list[int]] = {}
        self._llguidance_tokenizer: LLTokenizer | None = None
        self._index_lock = threading.Lock()

    def index_vocabulary(self) -> LLTokenizer:
        """Return llguidance's tokenizer. The first call builds it, while the first trial process starts."""
        with self._index_lock:
            if self._llguidance_tokenizer is None:
                start_idle_process(_INDEX_BYTES_PER_TOKEN * len(self.tokenizer))
                self._llguidance_tokenizer = create_llguidance_tokenizer(self.tokenizer, self.end_ids)
            return self._llguidance_tokenizer

    def compile_grammar(self, lark: str, *, needs_trial: bool = True) -> LLMatcher:
        """Only a grammar whose compile cost is known to be small may disable `needs_trial`."""
        if needs_trial:
            _check_compile_cost(lark)
        llguidance_tokenizer = self.index_vocabulary()
        start = time.thread_time()
        grammar = LLMatcher.grammar_from_lark(disable_forcing_if_needed(lark, self.tokenizer))
        matcher = LLMatcher(llguidance_tokenizer, grammar, log_level=0, limits=PARSER_LIMITS)
        if not needs_trial:
            get_budget().untried_seconds += time.thread_time() - start
        if matcher.is_error():
            raise GrammarError(summarize_error(matcher.get_error()))
        return matcher

    def build_mask(self, tokens: Iterable[int]) -> TokenMask:
        bits = np.zeros(-(-len(self.tokenizer) // 32) * 32, np.bool_)
        bits[tokens if isinstance(tokens, np.ndarray) else list(tokens)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)

    def find_tokens_containing(self, data: bytes) -> list[int]:
        """Return the tokens whose bytes contain `data`."""
        if data not in self._tokens_by_substring:
            self._tokens_by_substring[data] = [
                token for token, token_bytes in enumerate(self.tokenizer.byte_table) if data in token_bytes
            ]
        return self._tokens_by_substring[data]

    def split_control_tokens(self, text: str) -> list[str | int]:
        """Split trusted format text into runs of characters and the ids of the control tokens that it names."""
        names = sorted((name for name in self._control_ids_by_text if name and name in text), key=len, reverse=True)
        segments = re.split(f"({'|'.join(map(re.escape, names)) or '(?!)'})", text)
        return [
            self._control_ids_by_text[segment] if index % 2 else segment
            for index, segment in enumerate(segments)
            if segment
        ]

    def encode_format_text(self, text: str) -> list[int]:
        encode = self.tokenizer.encode_bytes
        runs = ([part] if isinstance(part, int) else encode(part.encode()) for part in self.split_control_tokens(text))
        return [token for run in runs for token in run]
