"""The engine's state for one request: its tokens, its length limits and its stop conditions."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from msgspec import structs

from puna.engine.interface import EngineRequest
from puna.engine.mask_executor import MaskState
from puna.engine.outputs.processor import OutputProcessor
from puna.engine.outputs.prompt_logprobs import PromptScorer
from puna.engine.outputs.stop_rules import StopRules, ThinkingBudget
from puna.engine.prefix_cache import SequenceHandle
from puna.engine.structured_output.interface import Constraint
from puna.engine.vision.prompt_images import PromptImages
from puna.protocol import Delta, Done
from puna.sampling.params import SampledToken, SamplingParams, TokenMask


@dataclass(eq=False, slots=True, kw_only=True)
class LogitsRequest(EngineRequest):
    """A prompt to prefill. Emits the last token's logits as float32 bytes, and the cached token count."""

    tokens: list[int]
    model_fingerprint: str = ""  # part of the disk cache's key
    cache_salt: str = ""  # only requests with equal salts share cached prefixes
    message_boundaries: Sequence[int] = ()  # token indices at which a later prompt is likely to diverge
    images: PromptImages | None = None
    handle: SequenceHandle | None = field(default=None, init=False)  # None unless the request is running
    cached_tokens: int | None = field(default=None, init=False)  # None until the request is first admitted
    uncounted_prompt_tokens: int = field(default=0, init=False)  # not yet added to `EngineStats.prompt_tokens`
    is_finished: bool = field(default=False, init=False)

    @property
    def unscored_positions(self) -> range:
        """The prompt positions whose logits are still needed for prompt logprobs. No cache can supply them."""
        return range(0)

    def count_uncomputed_tokens(self) -> int:
        return len(self.tokens) - (self.handle.length if self.handle else 0)

    def emit_final_event(self, event: object) -> None:
        self.is_finished = True
        self.emit(event)


@dataclass(eq=False, slots=True, kw_only=True)
class GenerationRequest(LogitsRequest):
    """Emits `Delta`s and then `Done`. Output tokens are appended to `tokens`."""

    sampling: SamplingParams
    output_processor: OutputProcessor
    request_stop_strings: tuple[str, ...] = ()  # `Done` reports only these, not the model's own stop strings
    end_ids: frozenset[int]
    max_tokens: int
    context_length: int
    keep_token_count: int | None = None  # the leading tokens that a context shift keeps. None disables shifting
    constraint: Constraint | None = None
    valid_token_mask: TokenMask | None = None  # excludes the unused ids of the vocabulary
    max_draft_tokens: int = 0
    stop_rules: StopRules = field(default_factory=StopRules)
    thinking_budget: ThinkingBudget | None = None
    is_context_memory_limit: bool = False  # `context_length` is set by memory, not by the model or the caller
    prompt_report: Done = field(default_factory=lambda: Done(reason="stop"))  # prompt length and truncation counts
    return_context: bool = False
    prompt_scorer: PromptScorer | None = None
    output_is_sampled: list[bool] = field(default_factory=list, init=False)  # for each output token; false if forced
    mask_state: MaskState = field(default_factory=MaskState, init=False)
    forced_token_count: int = field(default=0, init=False)
    started_at: float = field(default=0.0, init=False)
    first_token_at: float = field(default=0.0, init=False)
    finished_at: float = field(default=0.0, init=False)

    @property
    def output_token_count(self) -> int:
        return len(self.output_is_sampled)

    @property
    def is_decoding(self) -> bool:
        """Whether the first token has been sampled."""
        return self.first_token_at != 0

    @property
    def unscored_positions(self) -> range:
        return self.prompt_scorer.pending_positions if self.prompt_scorer else range(0)

    def start_output(self) -> None:
        """Emit what precedes the first sampled token: the prompt logprobs once complete, or else any forced tokens."""
        if self.prompt_scorer is None:
            self.append_forced_tokens()
        elif not self.unscored_positions:
            self.emit(Delta(prompt_logprobs=tuple(self.prompt_scorer.logprobs)))
            if not self.max_tokens:
                self.finish("length")

    def append_sampled_token(self, sampled: SampledToken) -> None:
        """Append `sampled`, and then any tokens that the thinking budget or the constraint forces."""
        if self.sampling.top_logprobs is not None:
            # One Delta per token, even when a step accepts drafts: given several, clients such as guidance rebuild the
            # text from the tokens, which corrupts a character that spans two of them.
            self.emit_delta()
        self.first_token_at = self.first_token_at or time.perf_counter()
        self._append_token(sampled.token, sampled)
        if self.thinking_budget is not None:
            self._append_unsampled_tokens(self.thinking_budget.get_forced_tokens())
        if self.constraint is not None:
            self.append_forced_tokens()

    def append_forced_tokens(self) -> None:
        """Append the tokens that the constraint forces (jump-forward decoding), unless logprobs are requested."""
        constraint = self.constraint
        if constraint is None or self.is_finished:
            return
        if constraint.is_finished:
            self.finish("stop")
        while self.sampling.top_logprobs is None and not self.is_finished:
            tokens = constraint.compute_forced_tokens()
            if not tokens:
                return
            self._append_unsampled_tokens(tokens)

    def get_masks(self, token_count: int) -> list[TokenMask | None]:
        """Return the masks for the next `token_count` tokens of a request that has no constraint."""
        masks = (self.stop_rules.get_mask(self.output_token_count + offset) for offset in range(token_count))
        return [self.valid_token_mask if mask is None else mask for mask in masks]

    def get_max_draft_length(self) -> int:
        """The draft and the token sampled after it must fit both `max_tokens` and `context_length`."""
        remaining_count = min(self.max_tokens - self.output_token_count, self.context_length - len(self.tokens))
        return min(self.max_draft_tokens, remaining_count - 1)

    def shift_context(self) -> int:
        """Drop the older half of the tokens after `keep_token_count`. Return the length of the unchanged prefix."""
        start = self.keep_token_count
        assert start is not None
        end = len(self.tokens) - (self.context_length - start) // 2
        reply_start = self.sampling.reply_start
        if reply_start is not None:
            shifted = (*self.sampling.shifted_reply_tokens, *self.tokens[max(reply_start, start) : end])
            reply_start = min(reply_start, start) + max(reply_start - end, 0)
            self.sampling = replace(self.sampling, reply_start=reply_start, shifted_reply_tokens=shifted)
        dropped_tokens = self.prompt_report.dropped_tokens + end - start
        self.prompt_report = structs.replace(self.prompt_report, dropped_tokens=dropped_tokens)
        del self.tokens[start:end]
        # The sampler's random numbers depend on the seed and the position, and positions now repeat.
        self.sampling = replace(self.sampling, seed=(self.sampling.seed + 1) % 2**63)
        return start

    def emit_delta(self) -> None:
        if delta := self.output_processor.pop_delta():
            self._validate_calls(delta)
            self.emit(delta)

    def finish(self, reason: Literal["stop", "length"], *, out_of_memory: bool = False) -> None:
        """Emit the buffered output, and then `Done`."""
        if delta := self.output_processor.finish(is_truncated=reason == "length"):
            if reason == "stop":
                self._validate_calls(delta)
            self.emit(delta)
        self.finished_at = time.perf_counter()
        first_token_at = self.first_token_at or self.finished_at
        report = self.prompt_report
        matched_stop = self.output_processor.matched_stop
        self.emit_final_event(
            Done(
                reason=reason,
                out_of_memory=out_of_memory,
                tool_warnings=self.constraint.warnings if self.constraint else (),
                stop_string=matched_stop if matched_stop in self.request_stop_strings else None,
                prompt_tokens=report.prompt_tokens,
                cached_tokens=self.cached_tokens or 0,
                reply_tokens=self.output_token_count,
                reasoning_tokens=self.thinking_budget.reasoning_token_count if self.thinking_budget else 0,
                dropped_messages=report.dropped_messages,
                dropped_tokens=report.dropped_tokens,
                queue_duration=max(self.started_at - self.queued_at, 0.0),
                prompt_duration=first_token_at - self.started_at,
                reply_duration=self.finished_at - first_token_at,
                context=self._get_context() if self.return_context else (),
            )
        )

    def _get_context(self) -> tuple[int, ...]:
        """Return the tokens that a later request may continue from. Image tokens mean nothing without their image."""
        return tuple(self.images.remove_image_tokens(self.tokens) if self.images else self.tokens)

    def _validate_calls(self, delta: Delta) -> None:
        if self.constraint is not None:
            for call in delta.tool_calls:
                self.constraint.validate_call(call)

    def _append_unsampled_tokens(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not self.is_finished:
                self.forced_token_count += 1
                self._append_token(token, None)

    def _finish_at_stop_token(self, logprobs: SampledToken | None) -> None:
        # Evaluation tools discard the last logprob as the generated token's, so it must be present even for EOS.
        if logprobs is not None and self.prompt_scorer is not None:
            self.output_processor.add_logprobs(logprobs)
        self.finish("stop")

    def _append_token(self, token: int, sampled: SampledToken | None) -> None:
        """Append one output token, and finish the request if it meets a stop condition."""
        self.tokens.append(token)
        self.output_is_sampled.append(sampled is not None)
        logprobs = sampled if self.sampling.top_logprobs is not None else None
        if token in self.end_ids:
            self._finish_at_stop_token(logprobs)
            return
        if self.thinking_budget is not None:
            self.thinking_budget.accept_token(token)
        may_stop = self.output_token_count > self.stop_rules.min_tokens
        is_complete = False
        if self.constraint is not None:
            # A token that enters or leaves constrained text cannot be part of a stop string.
            could_stop_before = self.constraint.may_stop
            self.constraint.accept_token(token)
            may_stop = could_stop_before and self.constraint.may_stop
            is_complete = self.constraint.is_finished
        is_stop_token = may_stop and token in self.stop_rules.token_ids
        if is_stop_token and not self.stop_rules.includes_stop_token:
            self._finish_at_stop_token(logprobs)
            return
        has_stop_string = self.output_processor.add_token(token, logprobs, may_stop=may_stop)
        if is_complete or has_stop_string or is_stop_token:
            self.finish("stop")
        elif self.output_token_count >= self.max_tokens:
            self.finish("length")
        elif self.keep_token_count is None and len(self.tokens) >= self.context_length:
            self.finish("length", out_of_memory=self.is_context_memory_limit)
