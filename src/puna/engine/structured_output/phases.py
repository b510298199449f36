"""Models an output as a sequence of phases: free text that is scanned for triggers, and grammar-constrained text.

Free text needs no mask, so thinking and prose are sampled exactly as without a constraint (a lazy grammar).
Where the output has alternatives, as with optional thinking, all phases stay active until they reject a token.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher

from puna.engine.structured_output.escapes import EscapeDecoder, decode_escape
from puna.engine.structured_output.matchers import MatcherFactory, summarize_error
from puna.engine.structured_output.parse_state import InvalidValueError, ParseState
from puna.engine.structured_output.tools import Tool
from puna.errors import InferenceError
from puna.protocol import ToolCall
from puna.sampling.params import TokenMask

_FAILURE_PREFIX = "The reply's grammar failed"
_DEAD_END_MESSAGE = f"{_FAILURE_PREFIX}: no token of this model can continue it. Loosen it."
_NO_VALID_TOKEN_MESSAGE = (
    "The reply reached a dead end: no token continues it to a value that is valid under the schema. "
    "Describe the schema in the prompt, retry with another seed, or relax the schema."
)
MAX_MASK_SECONDS = 1.0  # of CPU time for one token's mask
MAX_ADVANCE_SECONDS = 0.1  # of CPU time to consume or verify one token, which blocks the engine thread
_MAX_OVERRUNS = 2  # per request: a cold lexer cache or a garbage collection also exceeds those limits
_MAX_REJECTIONS = 512  # at one position; each costs a forward pass
_MAX_FILTERED_TOKENS = 1200  # after a rejection, a mask of up to this many tokens is validated token by token


@dataclass(slots=True)
class GrammarPhase:
    """Text constrained by `matcher`. Without `next_phases`, the output may end wherever the grammar accepts."""

    matchers: MatcherFactory
    matcher: LLMatcher
    next_phases: Sequence[Phase] = ()

    @property
    def may_end(self) -> bool:
        return not self.next_phases and self.matcher.is_accepting()

    def copy(self) -> GrammarPhase:
        return GrammarPhase(self.matchers, self.matcher.deep_copy(), self.next_phases)

    def list_active_phases(self) -> list[Phase]:
        """Return this phase unless it has stopped, and the next phases if they may start here."""
        if not self.next_phases or not self.matcher.is_accepting():
            return [self]
        return start_phases(self.next_phases) if self.matcher.is_stopped() else [self, *start_phases(self.next_phases)]

    def consume_token(self, token: int) -> list[Phase]:
        """Advance in place. Return the phases active after `token`, or none if it is rejected."""
        consumed_count = self.matcher.try_consume_tokens([token])
        self.raise_matcher_error()
        return self.list_active_phases() if consumed_count else []

    def compute_mask(self) -> TokenMask:
        matchers = self.matchers
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.int32, len(matchers.end_mask))
        self.raise_matcher_error()
        mask = bits & matchers.text_mask
        if self.may_end:
            mask |= matchers.end_mask
        elif (bits & matchers.end_mask).any():  # the grammar references an end token, which must complete the output
            mask |= matchers.build_mask(
                token for token in matchers.end_ids if _can_any_end(self.copy().consume_token(token))
            )
        return mask

    def raise_matcher_error(self) -> None:
        # A failed matcher reports that it has stopped, which could be mistaken for a normal end.
        if self.matcher.is_error():
            reason = summarize_error(self.matcher.get_error())
            raise InferenceError(
                _DEAD_END_MESSAGE if reason == "NoExtensionBias" else f"{_FAILURE_PREFIX}: {reason}. Simplify it."
            )


@dataclass(slots=True)
class ValidatingPhase(GrammarPhase):
    """JSON or tool calls. The grammar accepts a superset, and `state` rejects a token that closes an invalid value.

    `compute_mask` allows a superset of the tokens that `consume_token` accepts.
    """

    escapes: EscapeDecoder = field(kw_only=True)
    state: ParseState = field(kw_only=True)
    pending_escape: bytes = b""  # not yet passed to `matcher` or `state`

    @property
    def may_end(self) -> bool:
        return self.matcher.is_accepting() and not self.pending_escape and self.state.is_complete

    def copy(self) -> ValidatingPhase:
        return replace(self, matcher=self.matcher.deep_copy())

    def consume_token(self, token: int) -> list[Phase]:
        data = self.matchers.tokenizer.token_bytes(token)
        try:
            if self.pending_escape or b"\\" in data:
                is_accepted = token not in self.matchers.tokenizer.control_ids and self._consume_escapes(data)
            else:
                is_accepted = bool(self.matcher.try_consume_tokens([token]))
                if is_accepted:
                    self.state = self.state.feed_bytes(data)
        except InvalidValueError:
            return []
        self.raise_matcher_error()
        return [self] if is_accepted else []

    def compute_mask(self) -> TokenMask:
        escapes = self.escapes
        if not self.pending_escape:
            mask = GrammarPhase.compute_mask(self)
            allows_non_ascii = self.state.in_string and (mask & escapes.non_ascii_mask).any()
            return mask | escapes.start_mask if allows_non_ascii else mask
        mask = escapes.get_continuation_mask(self.pending_escape)
        if self.pending_escape == b"\\":
            matcher = self.matcher.deep_copy()
            if escapes.consume_bytes(matcher, b"\\"):
                return mask | GrammarPhase(self.matchers, matcher).compute_mask()
        return mask

    def is_dead_end(self) -> bool:
        """Return whether the text that the grammar forces from here makes the reply invalid."""
        if self.pending_escape:
            return False
        if self.matcher.is_stopped():
            return not self.may_end
        # llguidance encodes a control token as 0xFF and its id.
        forced_bytes = self.matcher.compute_ff_bytes().partition(b"\xff")[0]
        try:
            self.state.feed_bytes(forced_bytes)
        except InvalidValueError:
            return True
        return False

    def _consume_escapes(self, data: bytes) -> bool:
        is_escape = bool(self.pending_escape)
        data = self.pending_escape + data
        self.pending_escape = b""
        while data:
            if not data.startswith(b"\\"):
                length = len(data.partition(b"\\")[0])
                text = data[:length]
                data = data[length:]
            elif not (is_escape or self.state.in_string or self.escapes.is_in_json_string(self.matcher)):
                text = data[:1]
                data = data[1:]
            elif decoded := decode_escape(data):
                text, data = decoded
            else:
                self.pending_escape = data
                return self.escapes.can_complete_escape(self.matcher, data)
            if not self.escapes.consume_bytes(self.matcher, text):
                return False
            self.state = self.state.feed_bytes(text)
            is_escape = False
        return True


@dataclass(frozen=True, slots=True)
class Trigger:
    """Text that ends a FreeTextPhase. Without `next_phases`, the text is forbidden."""

    text: str
    next_phases: Sequence[Phase] = ()
    only_at_start: bool = False  # matches only if nothing but whitespace precedes it
    is_replayed: bool = False  # `next_phases` consume the trigger's text too


@dataclass(frozen=True, slots=True)
class FreeTextPhase:
    """Unconstrained text. Triggers are matched on bytes, for any tokenization, as the output parser matches them."""

    matchers: MatcherFactory
    triggers: Sequence[Trigger] = ()
    may_end: bool = True
    is_exclusive: bool = False  # once this phase is active, the other active phases are dropped
    partial_trigger: bytes = b""  # the suffix of the text that is a prefix of a trigger
    is_at_start: bool = True  # the text so far is whitespace and `partial_trigger`
    mask_cache: dict[tuple[bytes, bool], TokenMask | None] = field(default_factory=dict)  # shared by all copies

    def copy(self) -> FreeTextPhase:
        return self

    def list_active_phases(self) -> list[Phase]:
        return [self]

    def consume_token(self, token: int) -> list[Phase]:
        text = self.partial_trigger + self.matchers.tokenizer.token_bytes(token)
        leading_text = text.lstrip() if self.is_at_start else None
        partial_trigger = b""
        for trigger in self.triggers:
            trigger_bytes = trigger.text.encode()
            if trigger.only_at_start:
                is_triggered = leading_text is not None and leading_text.startswith(trigger_bytes)
            else:
                is_triggered = trigger_bytes in text
                partial_trigger = max(partial_trigger, _find_partial_trigger(text, trigger_bytes), key=len)
            if is_triggered:
                return self._start_next_phases(trigger, text.partition(trigger_bytes)[2])
        if leading_text is not None and any(
            trigger.text.encode().startswith(leading_text) for trigger in self.triggers
        ):
            return [replace(self, partial_trigger=leading_text)]
        if partial_trigger == self.partial_trigger and not self.is_at_start:
            return [self]
        return [replace(self, partial_trigger=partial_trigger, is_at_start=False)]

    def compute_mask(self) -> TokenMask | None:
        key = (self.partial_trigger, self.is_at_start)
        if key not in self.mask_cache:
            matchers = self.matchers
            mask = matchers.valid_mask if self.may_end else matchers.text_mask
            banned = [
                token
                for token in self._find_completing_tokens()
                if token not in matchers.end_ids and not self.consume_token(token)
            ]
            self.mask_cache[key] = mask & ~matchers.build_mask(banned) if banned or not self.may_end else None
        return self.mask_cache[key]

    def _find_completing_tokens(self) -> set[int]:
        """Return the tokens that could complete a trigger, whose remaining bytes the next phases may reject."""
        tokens: set[int] = set()
        for trigger in self.triggers:
            trigger_bytes = trigger.text.encode()
            rest = trigger_bytes[len(_find_partial_trigger(self.partial_trigger, trigger_bytes)) :]
            tokens.update(self.matchers.find_tokens_containing(rest))
        return tokens

    def _start_next_phases(self, trigger: Trigger, rest: bytes) -> list[Phase]:
        phases = start_phases(trigger.next_phases)
        replayed = self.matchers.encode_format_text(trigger.text) if trigger.is_replayed else []
        for token in replayed + self.matchers.tokenizer.encode_bytes(rest):
            phases = _advance_phases(phases, token)
        return phases


Phase = GrammarPhase | FreeTextPhase


def start_phases(phases: Sequence[Phase]) -> list[Phase]:
    """Return active copies of `phases`, so that the compiled originals can be reused by other requests."""
    return [active for phase in phases for active in phase.copy().list_active_phases()]


def _advance_phases(phases: Sequence[Phase], token: int) -> list[Phase]:
    next_phases = [active for phase in phases for active in phase.consume_token(token)]
    return [phase for phase in next_phases if isinstance(phase, FreeTextPhase) and phase.is_exclusive] or next_phases


def _can_any_end(phases: Sequence[Phase]) -> bool:
    return any(phase.may_end for phase in phases)


def _find_partial_trigger(text: bytes, trigger: bytes) -> bytes:
    """Return the longest suffix of `text` that is a proper prefix of `trigger`."""
    start = text.find(trigger[0], max(0, len(text) - len(trigger) + 1))
    while start >= 0 and not trigger.startswith(text[start:]):
        start = text.find(trigger[0], start + 1)
    return text[start:] if start >= 0 else b""


class PhasedConstraint:
    """The Constraint of one request: the set of its active phases."""

    def __init__(self, matchers: MatcherFactory, phases: Sequence[Phase], tools: Sequence[Tool] = ()) -> None:
        self._matchers = matchers
        self._phases = start_phases(phases)
        self._tools = {tool.name: tool for tool in tools}
        self.warnings = tuple(tool.warning for tool in tools if tool.warning)
        self._rejected_tokens: list[int] = []  # at the current position
        self._filtered_mask: TokenMask | None = None
        self._unfiltered_tokens: list[int] = []  # rejected, and not yet removed from `_filtered_mask`
        self._overrun_count = 0
        self._verified: tuple[int, list[Phase]] | None = None  # the last verified token, and the phases after it

    def compute_masks(self, draft: Sequence[int] = ()) -> list[TokenMask | None]:
        if self._unfiltered_tokens:
            self._filter_mask()
        with self._limit_cpu_time(MAX_MASK_SECONDS):
            masks = [self._combine_masks(self._phases) if self._filtered_mask is None else self._filtered_mask]
        phases = [phase.copy() for phase in self._phases] if draft else []
        for token in draft:
            with self._limit_cpu_time(MAX_MASK_SECONDS):
                phases = _advance_phases(phases, token)
                masks.append(self._combine_masks(phases))
        return masks

    def count_allowed_tokens(self, draft: Sequence[int]) -> int:
        phases = [phase.copy() for phase in self._phases]
        for count, token in enumerate(draft):
            if token in self._matchers.end_ids:
                return count
            phases = _advance_phases(phases, token)
            if not phases:
                return count
        return len(draft)

    def compute_forced_tokens(self) -> list[int]:
        match self._phases:
            case [ValidatingPhase() as phase] if phase.pending_escape:
                return []
            case [GrammarPhase() as phase]:
                tokens = phase.matcher.compute_ff_tokens()
                phase.raise_matcher_error()
                return list(takewhile(lambda token: token not in self._matchers.end_ids, tokens))
        return []

    def verify_token(self, token: int) -> bool:
        if not self._rejected_tokens and not any(isinstance(phase, ValidatingPhase) for phase in self._phases):
            return True
        if token in self._matchers.end_ids:
            if _can_any_end(self._phases) or _can_any_end(self._preview_token(token)):
                return True
        else:
            with self._limit_cpu_time(MAX_ADVANCE_SECONDS):
                phases = self._preview_token(token)
            if phases:
                self._verified = (token, phases)
                return True
        self._rejected_tokens.append(token)
        self._unfiltered_tokens.append(token)
        return False

    def validate_call(self, call: ToolCall) -> None:
        if call.name in self._tools and not self._tools[call.name].accepts_arguments(call.arguments):
            raise InferenceError(
                f"The model called the tool {call.name!r} with arguments that are invalid under its schema. "
                "Retry, or set `tool_choice` to `required`."
            )

    def accept_token(self, token: int) -> None:
        is_validated = any(isinstance(phase, ValidatingPhase) for phase in self._phases)
        verified = self._verified
        self._verified = None
        with self._limit_cpu_time(MAX_ADVANCE_SECONDS):
            self._phases = verified[1] if verified and verified[0] == token else _advance_phases(self._phases, token)
        self._rejected_tokens.clear()
        self._unfiltered_tokens.clear()
        self._filtered_mask = None
        if not self._phases:
            name = self._matchers.tokenizer.token_bytes(token)
            message = f"{_FAILURE_PREFIX}: it does not allow the token {name!r} here."
            raise InferenceError(_NO_VALID_TOKEN_MESSAGE if is_validated else message)

    def _preview_token(self, token: int) -> list[Phase]:
        phases = _advance_phases([phase.copy() for phase in self._phases], token)
        return [phase for phase in phases if not (isinstance(phase, ValidatingPhase) and phase.is_dead_end())]

    @contextmanager
    def _limit_cpu_time(self, max_seconds: float) -> Iterator[None]:
        """llguidance's limits do not count the duplicate items of an ambiguous grammar, whose cost grows cubically."""
        start = time.thread_time()
        yield
        self._overrun_count += time.thread_time() - start > max_seconds
        if self._overrun_count > _MAX_OVERRUNS:
            raise InferenceError(
                f"{_FAILURE_PREFIX}: it needs more than {max_seconds:g} s of CPU time per token. "
                "Simplify it, and remove any ambiguous rules."
            )

    def _filter_mask(self) -> None:
        """Mask the rejected tokens at the current position. Raises InferenceError if no valid token remains."""
        matchers = self._matchers
        rejected_mask = matchers.build_mask(self._unfiltered_tokens)
        self._unfiltered_tokens.clear()
        mask = self.compute_masks()[0]
        mask = (matchers.valid_mask if mask is None else mask) & ~rejected_mask
        match self._phases:
            case [ValidatingPhase() as phase] if phase.pending_escape:
                mask &= phase.escapes.short_token_mask
        allowed_bits = np.unpackbits((mask & matchers.text_mask).view(np.uint8), bitorder="little")
        candidates = np.flatnonzero(allowed_bits).tolist()
        if len(candidates) <= _MAX_FILTERED_TOKENS:
            mask &= ~matchers.build_mask(candidate for candidate in candidates if not self._preview_token(candidate))
        if not mask.any() or len(self._rejected_tokens) > _MAX_REJECTIONS:
            raise InferenceError(_NO_VALID_TOKEN_MESSAGE)
        self._filtered_mask = mask

    @property
    def is_finished(self) -> bool:
        return _is_finished(self._phases)

    @property
    def may_stop(self) -> bool:
        # A stop string is removed from the output, so it could truncate even a complete value.
        return any(isinstance(phase, FreeTextPhase) and phase.may_end for phase in self._phases)

    @staticmethod
    def _combine_masks(phases: Sequence[Phase]) -> TokenMask | None:
        masks = [phase.compute_mask() for phase in phases]
        restricting_masks = [mask for mask in masks if mask is not None]
        if len(restricting_masks) < len(masks):
            return None
        if not any(mask.any() for mask in restricting_masks) and not _is_finished(phases):
            raise InferenceError(_DEAD_END_MESSAGE)
        return reduce(np.bitwise_or, restricting_masks)


def _is_finished(phases: Sequence[Phase]) -> bool:
    def is_exhausted(phase: Phase) -> bool:
        if not isinstance(phase, GrammarPhase) or not phase.may_end:
            return False
        # A matcher may detect only in its next mask that nothing can follow. That mask then allows just end tokens.
        return phase.matcher.is_stopped() or (not phase.matchers.end_ids and not phase.compute_mask().any())

    return bool(phases) and all(map(is_exhausted, phases))
