"""A guidance model that runs guidance's grammars on a puna model's logits."""

import codecs
import os
import re
import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from guidance._schema import LLInterpreterResponse, LLProgressCapture, LLProgressText, TokenUsage
from guidance.models._base import Interpreter, Model
from guidance.models._engine._engine import apply_temp_and_sampling_params
from guidance.trace import TextOutput
from llguidance import LLInterpreter
from numpy.typing import NDArray

from puna.engine.structured_output.matchers import disable_forcing_if_needed, summarize_error
from puna.engine.structured_output.trial_process import PARSER_LIMITS
from puna.errors import InferenceError, RequestError
from puna.guidance.escapes import resolve_escapes
from puna.guidance.sources import LogitsSource, create_local_source, create_remote_source
from puna.guidance.transcript import Transcript

if TYPE_CHECKING:
    import puna

_CONTROL_TOKEN = re.compile(rb"\xff\[(\d+)\]")  # llguidance's encoding of a control token within text
_NORMAL_STOP_REASONS = ("NoExtension", "EndOfSentence")
_GREEDY_TEMPERATURE_THRESHOLD = 1e-5


class Puna(Model):  # type: ignore[misc]
    """A guidance model. `model` is a name, a path or a `puna.Model`. With `host`, it is a name on that server."""

    def __init__(
        self,
        model: str | os.PathLike[str] | puna.Model,
        *,
        host: str | None = None,
        api_key: str | None = None,
        seed: int | None = None,
        sampling_params: dict[str, Any] | None = None,
        echo: bool = False,
    ) -> None:
        if host is not None:
            source = create_remote_source(str(model), host, api_key)
        else:
            from puna.api import load

            source = create_local_source(load(model) if isinstance(model, str | os.PathLike) else model)
        super().__init__(_Interpreter(source, seed), sampling_params or {}, echo)


class _Interpreter(Interpreter):  # type: ignore[misc]
    """Replaces guidance's own engine, which supports one end token and parses control tokens in untrusted text."""

    state: Transcript

    def __init__(self, source: LogitsSource, seed: int | None) -> None:
        super().__init__(Transcript(source))
        self._source = source
        self._seed = seed

    def role_start(self, node: Any, **_: Any) -> Iterator[Any]:
        previous_text = str(self.state)
        self.state.open_role(node.role)
        common_prefix = os.path.commonprefix([previous_text, str(self.state)])  # noqa: RUF071
        yield TextOutput(value=str(self.state)[len(common_prefix) :], is_input=True)

    def role_end(self, node: Any, **_: Any) -> Iterator[Any]:
        previous_text = str(self.state)
        self.state.close_role()
        yield TextOutput(value=str(self.state)[len(previous_text) :], is_input=True)

    def text(self, node: Any, **_: Any) -> Iterator[Any]:
        self.state.append_text(node.value, trusted=self.state.active_role is None)
        yield TextOutput(value=node.value, is_input=True)

    def grammar(self, node: Any, sampling_params: dict[str, Any] | None = None, **_: Any) -> Iterator[Any]:
        usage = TokenUsage(round_trips=1, ff_tokens=0)
        start = time.perf_counter()
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for item in self._run_grammar(node.ll_grammar(), sampling_params or {}, usage):
            data = bytes.fromhex(item.hex)
            if isinstance(item, LLProgressCapture):
                captured = b"".join(part for part, _ in self._split_control_tokens(data))
                # Not `final`: a token limit may end the capture inside a character, which the text drops too.
                value, _consumed = codecs.utf_8_decode(captured, "replace")
                yield self.state.apply_capture(item.name, value, None, item.list_append)
                continue
            for part, is_control in self._split_control_tokens(data):
                if text := decoder.decode(part):
                    self.state.append_text(text, trusted=is_control)
                    yield TextOutput(
                        value=text, is_generated=item.is_generated, is_force_forwarded=not item.is_generated
                    )
        usage.total_latency_ms = (time.perf_counter() - start) * 1000
        self.state.add_usage(usage)

    def _split_control_tokens(self, data: bytes) -> Iterator[tuple[bytes, bool]]:
        token_to_bytes = self._source.chat.tokenizer.token_bytes
        for index, part in enumerate(_CONTROL_TOKEN.split(data)):
            yield (token_to_bytes(int(part)), True) if index % 2 else (part, False)

    def _run_grammar(self, lark: str, sampling: dict[str, Any], usage: Any) -> Iterator[Any]:
        """Yield the texts and captures of the grammar `lark` as they become final."""
        source = self._source
        tokenizer = source.chat.tokenizer
        try:
            lark = disable_forcing_if_needed(lark, tokenizer)
            parser = LLInterpreter(source.llguidance_tokenizer, lark, log_level=0, limits=PARSER_LIMITS)
        except ValueError as error:
            raise RequestError(f"the grammar cannot be enforced: {summarize_error(str(error))}.") from None
        prompt = self.state.encode_tokens()
        # The prompt is part of the seed, so that the steps of one program draw different random numbers.
        rng = np.random.default_rng(None if self._seed is None else [self._seed, *prompt])
        uncommitted = b""  # text that the model has already chosen, after `resolve_escapes`
        try:
            tokens = parser.process_prompt(prompt)  # applies token healing to the last token
            while True:
                mask, report = parser.compute_mask()
                response = LLInterpreterResponse.model_validate_json(report)
                yield from (
                    item for item in response.progress.root if isinstance(item, LLProgressText | LLProgressCapture)
                )
                if mask is None:
                    break
                if not uncommitted:
                    draw_tokens = partial(self._draw_tokens, tokens, response.temperature, sampling, rng, usage)
                    token = next(draw_tokens([], np.frombuffer(mask, np.uint8) != 0))
                    uncommitted = resolve_escapes(source, parser, token, draw_tokens)
                if uncommitted:
                    token = tokenizer.encode_bytes(uncommitted)[0]
                backtrack_count, new_tokens = parser.commit_token(token)
                tokens[len(tokens) - backtrack_count :] = new_tokens
                usage.ff_tokens += max(len(new_tokens) - 1, 0)
                if uncommitted:
                    committed = b"".join(map(tokenizer.token_bytes, new_tokens))
                    uncommitted = b"" if backtrack_count else uncommitted[len(committed) :]
        except ValueError as error:
            raise InferenceError(f"The grammar failed: {summarize_error(str(error))}. Simplify it.") from None
        if parser.stop_reason() not in _NORMAL_STOP_REASONS:
            raise InferenceError(
                f"The grammar failed: {parser.stop_reason()}. Check that this model's vocabulary can encode its text."
            )

    def _draw_tokens(
        self,
        tokens: list[int],
        temperature: float,
        sampling: Any,
        rng: np.random.Generator,
        usage: Any,
        extra_tokens: list[int],
        allowed: NDArray[np.bool_],
    ) -> Iterator[int]:
        """Run one forward pass on `tokens + extra_tokens`, and sample `allowed` tokens without replacement."""
        source = self._source
        placeholder_end_id = source.llguidance_tokenizer.eos_token
        end_ids = sorted(source.end_ids)
        context = [end_ids[0] if token == placeholder_end_id else token for token in tokens + extra_tokens]
        context = context or end_ids[:1]  # base models are trained on documents that follow an end token
        row, cached_count = source.compute_logits(context)
        usage.input_tokens += len(context)
        usage.cached_input_tokens += cached_count
        usage.forward_passes += 1
        # llguidance's single end token gets the total probability of the model's end tokens.
        logits = np.append(row, np.logaddexp.reduce(row[end_ids], initial=np.finfo(np.float32).min))
        allowed = allowed[: len(logits)].copy()
        while True:
            scores = apply_temp_and_sampling_params(np.where(allowed, logits, -np.inf), context, temperature, sampling)
            if temperature >= _GREEDY_TEMPERATURE_THRESHOLD:
                scores = scores + rng.gumbel(size=len(scores))
            token = int(np.argmax(scores))
            yield token
            allowed[token] = False
            if not allowed.any():
                return
