"""The requests that every interface sends to the engine, and the events that it returns.

They cross the pipe to a worker process, so they are plain data.
"""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

Json = dict[str, Any]

MAX_IMAGE_COUNT = 512  # in one request


class ExactFloat(float):
    """A tool-call number whose digits `float` would change, such as `1.10`. Its `repr` is the model's text."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return ExactFloat, (self.text,)


def encode_json(value: Any) -> bytes:
    """Serialize `value`, writing each ExactFloat with its original digits."""
    return msgspec.json.encode(value, enc_hook=_encode_exact_float)


def _encode_exact_float(value: Any) -> msgspec.Raw:
    if not isinstance(value, ExactFloat):
        raise TypeError(f"Cannot encode a value of type {type(value).__name__} as JSON.")
    return msgspec.Raw(value.text)


class ToolCall(Struct, frozen=True):
    name: str
    arguments: Json
    id: str = ""


class Image(Struct, frozen=True):
    """An encoded image, such as the bytes of a PNG file."""

    data: bytes
    offset: int = 0  # the image precedes this character index of the message's `content` or the request's `prompt`

    def __repr__(self) -> str:
        return f"Image(<{len(self.data)} bytes>, offset={self.offset})"


class Message(Struct, frozen=True):
    role: str
    content: str = ""
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_name: str = ""
    tool_call_id: str = ""
    images: tuple[Image, ...] = ()  # in order of `offset`


class ToolChoice(Struct, frozen=True, forbid_unknown_fields=True):
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # with `required`: the only tool that may be called
    parallel: bool = True


class Grammar(Struct, frozen=True):
    """A constraint on the answer. `text` is JSON for `json_schema`, and a JSON list of strings for `choice`."""

    kind: Literal["json_schema", "regex", "choice", "lark", "gbnf"]
    text: str

    @classmethod
    def from_source(cls, text: str) -> Grammar:
        """Detect whether `text` is GBNF or Lark. GBNF starts with `name ::=`, which is invalid in Lark."""
        lines = (line.strip() for line in text.splitlines())
        first_line = next((line for line in lines if line and not line.startswith(("#", "//"))), "")
        return cls("gbnf" if first_line.partition(":")[2].startswith(":=") else "lark", text)


ANY_OBJECT = Grammar("json_schema", '{"type":"object"}')


class Options(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Ollama's parameters. None means unset: the model's value applies, then puna's default."""

    num_ctx: int | None = None
    num_predict: int | None = None
    num_keep: int | None = None
    num_batch: int | None = None
    num_gpu: int | None = None
    main_gpu: int | None = None
    num_thread: int | None = None
    draft_num_predict: int | None = None
    use_mmap: bool | None = None
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_last_n: int | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: tuple[str, ...] | None = None


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A generation request, from `messages` (chat) or else from `prompt`."""

    messages: tuple[Message, ...] = ()
    tools: tuple[Json, ...] = ()  # in OpenAI's format, with unmodified schemas
    tool_choice: ToolChoice = ToolChoice()
    prompt: str | tuple[int, ...] = ""
    images: tuple[Image, ...] = ()  # those of `prompt`, in order of `offset`
    raw: bool = False  # no chat template is applied to `prompt`
    add_special_tokens: bool = True  # false: no BOS token is inserted before the prompt
    suffix: str = ""
    system: str | None = None
    template: str | None = None
    context: tuple[int, ...] = ()  # the ids of an earlier exchange, to continue from
    return_context: bool = False
    cache_salt: str = ""  # only requests with equal salts share cached prefixes
    client_id: str = ""  # requests with different ids take turns in the queue
    think: bool | str | None = None
    thinking_token_budget: int | None = None  # the thinking section is closed after this many tokens
    chat_template_kwargs: Json | None = None  # extra variables for a Jinja template
    grammar: Grammar | None = None
    options: Options = Options()
    logit_bias: dict[int, float] | None = None
    penalize_reply_only: bool = False  # presence and frequency penalties count the whole reply and no prompt token
    stop_token_ids: tuple[int, ...] = ()
    min_tokens: int = 0  # EOS, stop tokens and stop strings cannot end a shorter reply
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = False
    top_logprobs: int | None = None  # None: no logprobs. 0: only those of the sampled tokens
    prompt_logprobs: int | None = None  # as `top_logprobs`, for the tokens of the prompt
    truncate: bool | None = None
    shift: bool = False
    reports_acceptance: bool = False  # a worker emits an empty `Delta` once the request is validated and queued
    render_only: bool = False  # skip generation, and return the prompt in `Done.rendered`

    @property
    def is_chat(self) -> bool:
        """Whether the chat template applies."""
        return bool(self.messages) or not (self.raw or self.suffix or isinstance(self.prompt, tuple))

    def list_images(self) -> list[Image]:
        return [*self.images, *(image for message in self.messages for image in message.images)]


class TokenLogprob(Struct, frozen=True):
    token: int
    data: bytes
    logprob: float
    top: tuple[TokenLogprob, ...] = ()
    rank: int = 0  # of a prompt token after the first: 1 if it is the most probable token


class Delta(Struct, frozen=True, tag=True, omit_defaults=True):
    """An increment of the reply. It never holds a partial character or a partial tool call."""

    content: str = ""
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    prompt_logprobs: tuple[TokenLogprob, ...] = ()  # one for each prompt token, all in the first delta
    # The prompt, cached and reply token counts so far, and the queue seconds. A worker sets it for the server's log.
    usage: tuple[int, int, int, float] | None = None


def merge_deltas(deltas: Sequence[Delta]) -> Delta:
    return Delta(
        "".join(delta.content for delta in deltas),
        "".join(delta.thinking for delta in deltas),
        tuple(tool_call for delta in deltas for tool_call in delta.tool_calls),
        tuple(entry for delta in deltas for entry in delta.logprobs),
        tuple(entry for delta in deltas for entry in delta.prompt_logprobs),
    )


class Done(Struct, frozen=True, tag=True, kw_only=True, omit_defaults=True):
    """The last event of every reply that did not raise. Durations are in seconds."""

    reason: Literal["stop", "length"]
    stop_string: str | None = None
    out_of_memory: bool = False  # with `length`: the KV cache could not grow
    prompt_tokens: int = 0  # includes `cached_tokens`
    cached_tokens: int = 0
    reply_tokens: int = 0
    reasoning_tokens: int = 0  # the part of `reply_tokens` in the thinking section, with its tags
    dropped_messages: int = 0
    dropped_tokens: int = 0  # removed from the context by `truncate` or `shift`
    load_duration: float = 0.0
    queue_duration: float = 0.0
    prompt_duration: float = 0.0
    reply_duration: float = 0.0
    context: tuple[int, ...] = ()
    rendered: str | None = None
    tool_warnings: tuple[str, ...] = ()  # one for each non-strict tool whose schema was not enforced

    def list_warnings(self) -> list[str]:
        """Describe what was truncated or not enforced, for a user who does not see these fields."""
        warnings = list(self.tool_warnings)
        if self.dropped_messages:
            warnings.append(
                f"the {self.dropped_messages} oldest messages no longer fit the context, and were left out."
            )
        if self.dropped_tokens:
            warnings.append(f"{self.dropped_tokens} tokens were cut from the prompt to fit the context.")
        if self.out_of_memory:
            warnings.append(
                f"the reply was truncated after {self.reply_tokens} tokens because the KV cache ran out of memory. "
                "Free some memory, or send a shorter prompt."
            )
        return warnings


Event = Delta | Done


class EmbedRequest(Struct, frozen=True, kw_only=True):
    inputs: tuple[str | tuple[int, ...], ...]
    first_index: int = 0  # the index of `inputs[0]` in the client's request, for error messages
    truncate: bool = True
    dimensions: int | None = None
    prompt_name: str | None = None  # a sentence-transformers prompt. None: the default one. "": no prompt
    options: Options = Options()
    client_id: str = ""  # as in Request


class RerankRequest(Struct, frozen=True, kw_only=True):
    query: str
    documents: tuple[str, ...]
    first_index: int = 0  # as in EmbedRequest
    truncate: bool = True
    prompt_name: str | None = None  # as in EmbedRequest; the prompt is prepended to the query
    options: Options = Options()
    client_id: str = ""  # as in Request


class Vectors(Struct, frozen=True, kw_only=True):
    """A row of little-endian float32 per input: a unit-length embedding, or a document's score from 0 to 1."""

    data: bytes
    width: int
    prompt_tokens: int
    dropped_tokens: int = 0  # truncated from the inputs, in total
    load_duration: float = 0.0
    queue_duration: float = 0.0


def list_input_warnings(dropped_tokens: int) -> list[str]:
    """Describe the truncation of embedding or reranking inputs, if there was any."""
    return [f"{dropped_tokens} tokens were truncated from the input to fit the context."] if dropped_tokens else []


class Progress(Struct, frozen=True, omit_defaults=True):
    """A line of Ollama's progress stream. Lines with one `status` update one bar."""

    status: str
    digest: str = ""
    total: int = 0
    completed: int = 0
    unit: str = ""  # what `total` and `completed` count, if not bytes


class EngineStats(Struct, kw_only=True):
    """Counters since the weights were loaded, and the current queue and cache sizes."""

    prompt_tokens: int = 0  # prefilled; excludes `cached_tokens`
    cached_tokens: int = 0
    reply_tokens: int = 0
    decode_tokens: int = 0  # the part of `reply_tokens` that was generated during `decode_seconds`
    prefill_seconds: float = 0.0  # wall-clock time during which at least one request was in prefill
    decode_seconds: float = 0.0  # the same, from a request's first sampled token to its end
    forced_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    steps: int = 0
    preemptions: int = 0  # sequences whose KV cache was released under memory pressure, to be recomputed
    running: int = 0
    waiting: int = 0
    remembered: int = 0  # finished sequences in the prefix cache
    cache_bytes: int = 0  # the KV cache of running requests and cached prefixes
    video_bytes: int = 0  # VRAM in use


class ModelInfo(Struct, frozen=True, kw_only=True):
    """The properties of a loaded model."""

    kind: Literal["completion", "embedding", "rerank"]
    context_length: int  # the longest that fits in memory, at most the trained length
    has_template: bool = False
    backend: str = "cpu"
    uses_cpu: bool = True  # false if every layer runs on a GPU
    warnings: tuple[str, ...] = ()  # reported to the user on every load
