"""Validates the arguments of the Python API, and converts them to protocol requests."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from numbers import Integral
from typing import Any, Literal, TypedDict

import msgspec

from puna.api.image_arguments import ImageSource, add_request_images, convert_message_images
from puna.api.openai_forms import convert_message, convert_tool
from puna.api.reply import PydanticClass
from puna.errors import RequestError, UnsupportedError
from puna.protocol import ANY_OBJECT, EmbedRequest, Grammar, Json, Message, Options, Request, RerankRequest, ToolChoice

Messages = str | Iterable[Message | Mapping[str, Any]]
Prompt = str | Sequence[int]

_SETTING_ALIASES = {
    "max_tokens": "num_predict",
    "max_new_tokens": "num_predict",
    "max_completion_tokens": "num_predict",
    "repetition_penalty": "repeat_penalty",
}
_CONSTRAINT_NAMES = ("format", "choices", "regex", "grammar")


class GenerationSettings(TypedDict, total=False):
    """Keyword arguments of the `Model` methods that generate text."""

    system: str
    images: ImageSource | Sequence[ImageSource]  # they precede the prompt, or the last user message
    tools: Sequence[Json]
    tool_choice: ToolChoice | Literal["auto", "none", "required"] | Json
    think: bool | str
    thinking_token_budget: int
    chat_template_kwargs: Json
    format: str | Json | PydanticClass  # "json", a JSON Schema, or a Pydantic class
    choices: Sequence[str]
    regex: str
    grammar: Grammar | str  # a string is Lark or GBNF
    logit_bias: dict[int, float]
    top_logprobs: int
    prompt_logprobs: int
    truncate: bool
    shift: bool
    cache_salt: str
    num_ctx: int
    num_predict: int
    max_tokens: int
    max_new_tokens: int
    max_completion_tokens: int
    num_keep: int
    draft_num_predict: int
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    repeat_last_n: int
    repeat_penalty: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    min_tokens: int
    ignore_eos: bool


def convert_argument(name: str, value: object, expected_type: Any) -> Any:
    """Return `value`, the argument `name`, as `expected_type`. Raise RequestError if it has another type."""
    try:
        return msgspec.convert(_convert_array(value), expected_type)
    except msgspec.ValidationError as error:
        raise RequestError(f"`{name}`: {str(error).replace('$', name)}.") from None


def convert_token_ids(tokens: object) -> list[int]:
    ids: list[int] = convert_argument("tokens", list(map(_convert_array, _convert_list("tokens", tokens))), list[int])
    return ids


def split_conversations(messages: object) -> tuple[list[object], bool]:
    """Return the conversations in `messages`, and whether it is a list of them rather than a single one."""
    if isinstance(messages, str):
        return [messages], False
    items = _convert_list("messages", messages)
    is_batch = bool(items) and all(isinstance(item, str | list | tuple) for item in items)
    return (items if is_batch else [items]), is_batch


def split_prompts(prompt: object) -> tuple[list[object], bool]:
    """Return the prompts in `prompt`, and whether it is a list of them rather than a string or token ids."""
    if isinstance(prompt, str):
        return [prompt], False
    items = _convert_list("prompt", prompt)
    if items and all(isinstance(item, Integral) for item in items):
        return [list(map(int, items))], False
    return list(map(_convert_array, items)), True


def build_chat_request(messages: object, settings: GenerationSettings) -> Request:
    message_list = [Message("user", messages)] if isinstance(messages, str) else _convert_list("messages", messages)
    message_list = [convert_message(message, f"messages[{index}]") for index, message in enumerate(message_list)]
    _validate_messages(message_list)
    converted = [convert_message_images(message, f"messages[{index}]") for index, message in enumerate(message_list)]
    return build_request(settings, messages=converted)


def build_request(settings: GenerationSettings, **fields: Any) -> Request:
    setting_names = GenerationSettings.__annotations__.keys()
    if unknown_names := sorted(settings.keys() - setting_names):
        raise RequestError(f"`{unknown_names[0]}` is not a setting. Choose from {', '.join(setting_names)}.")
    fields |= {name: _convert_array(value) for name, value in settings.items() if value is not None}
    images = fields.pop("images", None)
    _resolve_aliases(fields)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if "tool_choice" in fields:
        fields["tool_choice"] = _convert_tool_choice(fields["tool_choice"])
    tools = _convert_list("tools", fields.get("tools", ()))
    _encode_json_argument("tools", tools)
    fields["tools"] = [convert_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
    fields["grammar"] = _pop_grammar(fields)
    fields["options"] = {name: fields.pop(name) for name in Options.__struct_fields__ if name in fields}
    return add_request_images(_convert_fields(fields, Request), images)


def build_embed_request(texts: object, **fields: Any) -> EmbedRequest:
    inputs = [texts] if isinstance(texts, str) else _convert_list("texts", texts)
    request: EmbedRequest = _convert_fields({"inputs": inputs} | fields, EmbedRequest)
    return request


def build_rerank_request(documents: object, **fields: Any) -> RerankRequest:
    fields["documents"] = _convert_list("documents", documents)
    request: RerankRequest = _convert_fields(fields, RerankRequest)
    return request


def _convert_array(value: Any) -> Any:
    """Return a NumPy, pandas or torch value as built-in types, and any other value unchanged."""
    return value.tolist() if hasattr(type(value), "tolist") else value


def _convert_list(name: str, value: object) -> list[Any]:
    items = _convert_array(value)
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping | set | frozenset):
        raise RequestError(f"`{name}` has the type {type(value).__name__}. Give a list.")
    return list(items)


def _resolve_aliases(fields: Json) -> None:
    if "repetition_penalty" in fields:  # in vLLM and transformers, it covers the whole context
        fields.setdefault("repeat_last_n", -1)
    for alias, name in _SETTING_ALIASES.items():
        if alias not in fields:
            continue
        if name in fields:
            raise RequestError(f"`{alias}` is an alias of `{name}`, which is already set. Give only one.")
        fields[name] = convert_argument(alias, fields.pop(alias), Options.__annotations__[name])


def _convert_tool_choice(choice: object) -> object:
    """Convert OpenAI's forms of `tool_choice`. Any other value is left for `_convert_fields` to validate."""
    match choice:
        case "auto" | "none" | "required":
            return {"mode": choice}
        case {"type": "function", "function": {"name": name}} | {"type": "function", "name": name}:
            return {"mode": "required", "name": name}
        case str():
            raise RequestError(f'`tool_choice` is {choice!r}. Give "auto", "none", "required" or a `ToolChoice`.')
    return choice


def _pop_grammar(fields: Json) -> object:
    """Remove the settings that constrain the reply from `fields`, and return their grammar, if any."""
    constraints = {name: fields.pop(name) for name in _CONSTRAINT_NAMES if name in fields}
    if constraints.get("format") in ("", {}):
        del constraints["format"]
    match list(constraints.items()):
        case []:
            return None
        case [("format", reply_format)]:
            return _convert_format(reply_format)
        case [("choices", choices)]:
            texts = convert_argument("choices", _convert_list("choices", choices), list[str])
            return Grammar("choice", _encode_json_argument("choices", texts))
        case [("regex", pattern)]:
            return Grammar("regex", convert_argument("regex", pattern, str))
        case [("grammar", grammar)]:
            return Grammar.from_source(grammar) if isinstance(grammar, str) else grammar
    first_name, second_name, *_ = constraints
    raise RequestError(f"`{first_name}` cannot be given with `{second_name}`. Give only one constraint.")


def _convert_format(reply_format: object) -> Grammar:
    if reply_format == "json":
        return ANY_OBJECT
    if isinstance(reply_format, PydanticClass):
        try:
            reply_format = reply_format.model_json_schema()
        except Exception as error:  # Pydantic's error types cannot be imported here
            raise RequestError(f"`format`: the class has no JSON Schema: {error}") from error
    if not isinstance(reply_format, dict):
        raise RequestError('`format` must be "json", a JSON Schema or a Pydantic class. For a list, use `choices`.')
    return Grammar("json_schema", _encode_json_argument("format", reply_format))


def _encode_json_argument(name: str, value: object) -> str:
    try:
        return msgspec.json.encode(value).decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"`{name}` is not JSON: {error}. Use only dicts, lists, strings and numbers.") from None


def _validate_messages(messages: Sequence[object]) -> None:
    """Reject keys that conversion to `Message` would discard, unless their values are empty."""
    if not messages:
        raise RequestError("`messages` is empty. Give at least one.")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            continue
        for key, value in message.items():
            is_empty = value is None or (isinstance(value, Sized) and len(value) == 0)
            if key not in Message.__struct_fields__ and not is_empty:
                raise UnsupportedError(
                    f"`messages[{index}].{key}` is not supported. "
                    f"A message has the keys {', '.join(Message.__struct_fields__)}."
                )


def _convert_fields(fields: Json, struct_type: type) -> Any:
    try:
        return msgspec.convert(fields, struct_type)
    except msgspec.ValidationError as error:
        message = str(error).replace("$.options.", "").replace("$.", "")
        raise RequestError(f"{message}.") from None
