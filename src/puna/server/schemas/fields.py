"""Request fields that several APIs share, and their translation to `protocol.Request`."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from puna.errors import RequestError
from puna.protocol import ANY_OBJECT, Grammar, Json, Options, Request, encode_json
from puna.server.schemas import unsupported
from puna.units import parse_duration

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
TextsOrIds = str | tuple[str | TokenId | tuple[TokenId, ...], ...]


class ModelBody(Struct, kw_only=True):
    model: str = ""
    options: Options = Options()
    keep_alive: float | str | None = None
    cache_salt: str = ""

    @property
    def keep_alive_seconds(self) -> float | None:
        return None if self.keep_alive is None else parse_duration(self.keep_alive, "keep_alive")


class StructuredOutputs(Struct):
    unsupported_fields: ClassVar = unsupported.allow_disabled(
        "structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"
    )

    json: Json | str | None = None
    json_object: bool = False
    regex: str | None = None
    choice: tuple[str, ...] = ()
    grammar: str | None = None


class Thinking(Struct):
    """Anthropic's setting, which several OpenAI-compatible APIs accept too."""

    type: str = ""
    budget_tokens: int | None = None


class Reasoning(Struct):
    unsupported_fields: ClassVar = {"mode": unsupported.allow_values("standard")}

    effort: str | int | None = None  # Codex sends a model-specific level as a number
    # OpenRouter extensions.
    enabled: bool | None = None
    max_tokens: int | None = None


class GenerationBody(ModelBody, kw_only=True):
    """The fields that every generation route accepts in addition to those of its own API."""

    unsupported_fields: ClassVar[unsupported.NoOpTests] = unsupported.GENERATION
    # Ollama's client libraries can send an extra field only inside `options`.
    option_aliases: ClassVar = (
        "cache_salt",
        "chat_template_kwargs",
        "ignore_eos",
        "include_stop_str_in_output",
        "max_tokens",
        "min_tokens",
        "repetition_penalty",
        "skip_special_tokens",
        "stop_token_ids",
        "thinking_token_budget",
    )

    stream: bool = False
    # Top-level aliases of `options`.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    seed: int | None = None
    stop: str | tuple[str, ...] | None = None
    stop_sequences: tuple[str, ...] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    repetition_penalty: float | None = None
    num_ctx: int | None = None
    num_predict: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    max_new_tokens: int | None = None
    n_predict: int | None = None
    num_keep: int | None = None
    n_keep: int | None = None
    # Each API's thinking switch, level and budget.
    think: bool | str | None = None
    enable_thinking: bool | None = None
    thinking: bool | Thinking = msgspec.field(default_factory=Thinking)
    reasoning: bool | Reasoning = msgspec.field(default_factory=Reasoning)
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    thinking_budget_tokens: int | None = None
    reasoning_budget_tokens: int | None = None
    # vLLM extensions, which have the same names in `Request`.
    chat_template_kwargs: Json | None = None
    stop_token_ids: tuple[TokenId, ...] = ()
    min_tokens: int = 0
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = False
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    truncate: bool | None = None
    shift: bool = False
    # Structured output: vLLM's current field, then its deprecated ones.
    structured_outputs: StructuredOutputs = msgspec.field(default_factory=StructuredOutputs)
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: tuple[str, ...] = ()
    guided_grammar: str | None = None
    # Structured output: llama-server's and SGLang's fields.
    grammar: str | None = None
    json_schema: Json | None = None
    ebnf: str | None = None
    regex: str | None = None

    def build_base_request(self, response_grammar: Grammar | None, **options: Any) -> Request:
        """Return a request with no prompt or messages.

        `response_grammar` comes from the API's own format field. `options` that are not None override the body's.
        """
        overrides = self._collect_options() | {name: value for name, value in options.items() if value is not None}
        think, thinking_token_budget = self._resolve_thinking()
        return Request(
            grammar=self._resolve_grammar(response_grammar),
            options=replace(self.options, **overrides),
            logit_bias=self.logit_bias,
            think=think,
            thinking_token_budget=thinking_token_budget,
            chat_template_kwargs=self.chat_template_kwargs,
            stop_token_ids=self.stop_token_ids,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            truncate=bool(self.truncate),
            shift=self.shift,
        )

    def _collect_options(self) -> Json:
        """Return the options that are set at the top level of the body."""
        options = {name: getattr(self, name, None) for name in Options.__struct_fields__} | {
            "num_predict": _get_first_set(
                self.max_completion_tokens,
                self.max_tokens,
                self.max_output_tokens,
                self.max_new_tokens,
                self.n_predict,
                self.num_predict,
            ),
            "num_keep": _get_first_set(self.n_keep, self.num_keep),
            "stop": (self.stop,) if isinstance(self.stop, str) else self.stop or self.stop_sequences,
        }
        if self.repetition_penalty and not self.repeat_penalty:  # vLLM's penalty covers the whole context
            options |= {
                "repeat_penalty": self.repetition_penalty,
                "repeat_last_n": _get_first_set(self.repeat_last_n, -1),
            }
        return {name: value for name, value in options.items() if value is not None}

    def _resolve_thinking(self) -> tuple[bool | str | None, int | None]:
        """Return `think` and the token budget. Thinking is on by default, so a switch matters only when false."""
        thinking = self.thinking
        if isinstance(thinking, bool):
            thinking = Thinking("enabled" if thinking else "disabled")
        reasoning = self.reasoning if isinstance(self.reasoning, Reasoning) else Reasoning(enabled=self.reasoning)
        level = parse_reasoning_effort(reasoning.effort or self.reasoning_effort)
        budget = _get_first_set(
            self.thinking_token_budget,
            self.thinking_budget_tokens,
            self.reasoning_budget_tokens,
            thinking.budget_tokens,
            reasoning.max_tokens,
        )
        is_disabled = thinking.type == "disabled" or False in (self.enable_thinking, reasoning.enabled) or budget == 0
        think = False if is_disabled else _get_first_set(self.think, level)
        return think, budget

    def _resolve_grammar(self, response_grammar: Grammar | None) -> Grammar | None:
        structured = self.structured_outputs
        schemas = (structured.json, self.guided_json, self.json_schema)
        sources = (structured.grammar, self.guided_grammar, self.grammar, self.ebnf)
        grammars = {
            response_grammar,
            ANY_OBJECT if structured.json_object else None,
            *(build_schema_grammar(schema) for schema in schemas if schema),
            *(Grammar("regex", text) for text in (structured.regex, self.guided_regex, self.regex) if text),
            *(Grammar("choice", to_json_text(texts)) for texts in (structured.choice, self.guided_choice) if texts),
            *(Grammar.from_source(text) for text in sources if text),
        } - {None}
        if len(grammars) > 1:
            kinds = " and ".join(sorted(grammar.kind for grammar in grammars if grammar))
            raise RequestError(f"the request has more than one constraint on its reply ({kinds}). Send only one.")
        return next(iter(grammars), None)


def _get_first_set[Value](*values: Value | None) -> Value | None:
    return next((value for value in values if value is not None), None)


def to_json_text(value: Any) -> str:
    return encode_json(value).decode()


def build_schema_grammar(schema: Json | str) -> Grammar:
    return Grammar("json_schema", schema if isinstance(schema, str) else to_json_text(schema))


def split_inputs(value: TextsOrIds, name: str) -> tuple[str | tuple[int, ...], ...]:
    """Normalize a string, a list of token ids, or a list of either, to a tuple of inputs. `name` is for errors."""
    if isinstance(value, str):
        return (value,)
    ids = tuple(item for item in value if isinstance(item, int))
    if 0 < len(ids) < len(value):
        raise RequestError(f"invalid input type: `{name}` must be a string, a list of token ids, or a list of either.")
    return (ids,) if ids else tuple(item for item in value if not isinstance(item, int))


def parse_reasoning_effort(effort: str | int | None) -> bool | str | None:
    """Return the `think` value for `effort`. The chat formatter maps a string to one of its template's levels."""
    if effort is None:
        return None
    return False if effort in ("none", 0) else str(effort)


class SchemaFormat(Struct):
    schema: Json | None = None


class ResponseFormat(Struct):
    """Chat completions nest the schema in `json_schema`. /v1/responses and llama-server send it as `schema`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: SchemaFormat = msgspec.field(default_factory=SchemaFormat)
    schema: Json | None = None

    @property
    def grammar(self) -> Grammar | None:
        if self.type == "text":
            return None
        schema = self.json_schema.schema or self.schema
        return build_schema_grammar(schema) if schema else ANY_OBJECT


class ModelNameBody(Struct, kw_only=True):
    model: str = ""
    name: str = ""  # deprecated alias of `model`

    @property
    def model_name(self) -> str:
        if not (self.model or self.name):
            raise RequestError("model is required")
        return self.model or self.name
