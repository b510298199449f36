"""Resolves and validates sampling parameters. Precedence: the request, then the model, then `DEFAULTS`."""

import math
import os
from dataclasses import dataclass

from msgspec import structs

from puna import settings
from puna.errors import RequestError
from puna.protocol import Options, Request
from puna.sampling.params import SamplingParams

DEFAULT_MAX_TOKENS = 32_768  # applies if `num_predict` is negative
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20
_MAX_DRAFT_TOKENS = 31
_MAX_OPTION_VALUE = 1e6  # above any useful temperature or penalty, and safe in float32

DEFAULTS = Options(
    num_predict=-1,
    num_keep=4,
    draft_num_predict=_MAX_DRAFT_TOKENS,
    seed=-1,
    temperature=0.8,
    top_k=40,
    top_p=0.9,
    min_p=0.0,
    typical_p=1.0,
    repeat_last_n=64,
    repeat_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
)


@dataclass(frozen=True, slots=True)
class GenerationParams:
    sampling: SamplingParams
    max_tokens: int
    keep_token_count: int  # the leading tokens that truncation and context shifts keep
    max_draft_tokens: int
    stop_strings: tuple[str, ...]


def merge_options(base: Options, overrides: Options) -> Options:
    return structs.replace(
        base, **{name: value for name, value in structs.asdict(overrides).items() if value is not None}
    )


def get_requested_context_length(options: Options) -> int | None:
    return options.num_ctx if options.num_ctx and options.num_ctx > 0 else settings.get_context_length()


def resolve_generation_params(
    request: Request, parameters: Options, context_length: int, vocabulary_size: int
) -> GenerationParams:
    """`parameters` are the model's. Its stop strings end its turns, so the request's are added to them."""
    values = structs.asdict(merge_options(merge_options(DEFAULTS, parameters), request.options))

    def get_number(name: str, minimum: float = 0.0, maximum: float = _MAX_OPTION_VALUE) -> float:
        if not minimum <= values[name] <= _MAX_OPTION_VALUE:
            raise RequestError(f"`{name}` is {values[name]}. Give a number from {minimum:.7g} to {maximum:.7g}.")
        return float(min(values[name], maximum))

    def get_count(name: str, maximum: int) -> int:
        """A negative value selects `maximum`."""
        return maximum if values[name] < 0 else int(min(values[name], maximum))

    sampling = SamplingParams(
        seed=(int.from_bytes(os.urandom(8)) if values["seed"] == -1 else values["seed"]) % 2**63,
        temperature=get_number("temperature"),
        top_k=get_count("top_k", vocabulary_size) % vocabulary_size,
        top_p=get_number("top_p", maximum=1),
        min_p=get_number("min_p", maximum=1),
        # Clients written in Go send 0 for a field that they have not set.
        typical_p=get_number("typical_p", maximum=1) or 1.0,
        repeat_last_n=get_count("repeat_last_n", context_length),
        repeat_penalty=get_number("repeat_penalty") or 1.0,
        presence_penalty=get_number("presence_penalty", -_MAX_OPTION_VALUE),
        frequency_penalty=get_number("frequency_penalty", -_MAX_OPTION_VALUE),
        logit_bias=_validate_logit_bias(request.logit_bias or {}, vocabulary_size),
        top_logprobs=validate_top_logprobs(request.top_logprobs, "top_logprobs"),
    )
    return GenerationParams(
        sampling,
        max_tokens=DEFAULT_MAX_TOKENS if values["num_predict"] < 0 else values["num_predict"],
        keep_token_count=get_count("num_keep", context_length // 2),
        max_draft_tokens=get_count("draft_num_predict", _MAX_DRAFT_TOKENS) if settings.is_speculation_enabled() else 0,
        stop_strings=(*(parameters.stop or ()), *_validate_stop_strings(request.options.stop or ())),
    )


def _validate_logit_bias(bias: dict[int, float], vocabulary_size: int) -> dict[int, float]:
    for token, value in bias.items():
        if not 0 <= token < vocabulary_size:
            raise RequestError(
                f"`logit_bias` names token {token}. This model's ids run from 0 to {vocabulary_size - 1}."
            )
        if not math.isfinite(value):
            raise RequestError(f"`logit_bias` gives token {token} the bias {value}. Give a number from -100 to 100.")
    return bias


def validate_top_logprobs(count: int | None, name: str) -> int | None:
    if count is not None and not 0 <= count <= MAX_TOP_LOGPROBS:
        raise RequestError(f"`{name}` is {count}. Give a number from 0 to {MAX_TOP_LOGPROBS}.")
    return count


def _validate_stop_strings(stops: tuple[str, ...]) -> tuple[str, ...]:
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise RequestError(f"`stop` is too large. Give at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters.")
    return stops
