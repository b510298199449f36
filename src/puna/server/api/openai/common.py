"""Base request schemas of OpenAI's generation routes."""

import time
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from puna.errors import RequestError
from puna.protocol import Done, Json, Request
from puna.server.dialects import generate_id
from puna.server.events import omit_empty, serialize_notices
from puna.server.schemas import fields
from puna.server.schemas.fields import ResponseFormat

MAX_CHOICES = 128


class SamplingBody(fields.GenerationBody, kw_only=True):
    def build_sampling_request(self, response_format: ResponseFormat, max_tokens: int | None = None) -> Request:
        request = self.build_base_request(response_format.grammar, num_predict=max_tokens)
        return replace(request, penalize_reply_only=True)


class StreamOptions(Struct):
    include_usage: bool = False


class ChoicesBody(SamplingBody, kw_only=True):
    """The fields of chat completions and completions, whose responses have a list of choices."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    response_format: ResponseFormat = field(default_factory=ResponseFormat)
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    prompt_logprobs: fields.TopLogprobs | None = None

    def build_request(self) -> Request:
        return replace(self.build_sampling_request(self.response_format), prompt_logprobs=self.prompt_logprobs)

    def expand_choices(self, requests: Sequence[Request]) -> list[Request]:
        """Return `n` copies of each request. Copy i uses `seed + i`, or seeded choices would be identical."""
        if self.n * len(requests) > MAX_CHOICES:
            raise RequestError(f"`n` times the number of prompts exceeds the limit of {MAX_CHOICES}. Lower `n`.")
        return [_offset_seed(request, offset) for request in requests for offset in range(self.n)]

    def build_envelope(self, id_prefix: str, object_type: str) -> Json:
        return {
            "id": generate_id(id_prefix),
            "object": object_type,
            "created": int(time.time()),
            "model": self.model,
            "system_fingerprint": "fp_ollama",
        }

    def serialize_usage(self, done_events: Sequence[Done]) -> Json:
        """Return `usage` and the notices. Each prompt is counted once, not `n` times."""
        first_choices = done_events[:: self.n]
        prompt_token_count = sum(done.prompt_tokens for done in first_choices)
        completion_token_count = sum(done.reply_tokens for done in done_events)
        usage = {
            "prompt_tokens": prompt_token_count,
            "completion_tokens": completion_token_count,
            "total_tokens": prompt_token_count + completion_token_count,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in first_choices)},
            "completion_tokens_details": {"reasoning_tokens": sum(done.reasoning_tokens for done in done_events)},
        }
        memory_notice = omit_empty({"out_of_memory": any(done.out_of_memory for done in done_events)})
        return {"usage": usage} | serialize_notices(*first_choices) | memory_notice


def _offset_seed(request: Request, offset: int) -> Request:
    seed = request.options.seed
    if seed is None or seed < 0:
        return request
    return replace(request, options=replace(request.options, seed=(seed + offset) % 2**63))
