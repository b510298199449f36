"""/v1/chat/completions."""

from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from puna.errors import RequestError, UnsupportedError
from puna.message_parts import build_message
from puna.protocol import Delta, Done, Json, Message, ToolCall
from puna.server.api.openai import choices
from puna.server.api.openai.common import ChoicesBody
from puna.server.api.openai.tool_set import ToolChoiceField, ToolSet, build_custom_call, get_custom_input
from puna.server.context import RequestContext
from puna.server.endpoint import HandlerResult
from puna.server.events import add_tool_warnings, omit_empty, serialize_logprobs
from puna.server.schemas import fields, unsupported
from puna.server.schemas.messages import ContentPart, extract_parts, normalize_messages
from puna.server.schemas.tools import InputFunctionCall, InputToolCall


class InputCustomCall(Struct):
    name: str
    input: str = ""


class ChatToolCall(Struct):
    id: str = ""
    function: InputFunctionCall | None = None
    custom: InputCustomCall | None = None

    def to_tool_call(self) -> ToolCall:
        if self.custom:
            return build_custom_call(self.custom.name, self.custom.input, self.id)
        if self.function is None:
            raise RequestError("an entry of `tool_calls` has neither `function` nor `custom`.")
        return InputToolCall(self.function, self.id).to_tool_call()


class InputMessage(Struct):
    unsupported_fields: ClassVar = unsupported.allow_disabled("function_call", "audio", "images")

    role: str
    content: str | tuple[ContentPart, ...] = ""
    name: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: tuple[ChatToolCall, ...] = ()
    tool_call_id: str = ""
    refusal: str = ""

    def to_message(self, index: int) -> Message:
        parts = extract_parts(self.content, f"messages[{index}].content")
        return build_message(
            self.role,
            parts if any(parts) else [self.refusal],
            thinking=self.reasoning or self.reasoning_content,
            tool_calls=tuple(tool_call.to_tool_call() for tool_call in self.tool_calls),
            tool_name=self.name,
            tool_call_id=self.tool_call_id,
        )


class ChatBody(ChoicesBody, kw_only=True):
    messages: tuple[InputMessage, ...] = ()
    tools: tuple[Json, ...] = ()
    tool_choice: ToolChoiceField = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: fields.TopLogprobs = 0
    include_reasoning: bool = True
    documents: tuple[Json, ...] = ()
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def validate_prefill_fields(self) -> None:
        """Reject `continue_final_message` or `add_generation_prompt` if it contradicts the final message's role."""
        last_message = self.messages[-1]
        is_prefill = last_message.role.lower() == "assistant" and not last_message.tool_calls
        for name, expected in (("continue_final_message", is_prefill), ("add_generation_prompt", not is_prefill)):
            if getattr(self, name) not in (None, expected):
                raise UnsupportedError(
                    f"`{name}` cannot be {str(not expected).lower()} here: a final assistant message is always "
                    "continued, and any other always starts a new turn. Send the request without it."
                )


async def create_chat_completion(context: RequestContext) -> HandlerResult:
    body = context.parse_body(ChatBody)
    if not body.messages:
        raise RequestError("`messages` is required")
    body.validate_prefill_fields()
    tool_set = ToolSet()
    tool_set.add_chat_tools(body.tools)
    tools, tool_choice = tool_set.select_tools(body.tool_choice, body.parallel_tool_calls)
    request = replace(
        body.build_request(),
        messages=normalize_messages(message.to_message(index) for index, message in enumerate(body.messages)),
        tools=tools,
        tool_choice=tool_choice,
        chat_template_kwargs=omit_empty({"documents": body.documents}) | (body.chat_template_kwargs or {}),
        top_logprobs=body.top_logprobs if body.logprobs else None,
    )
    streams = await context.generate_all(body, body.expand_choices([request]))
    streams = [add_tool_warnings(stream, tool_set.warnings) for stream in streams]
    envelope = body.build_envelope("chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion")
    serializers = [ChatChoiceSerializer(body, tool_set) for _ in streams]
    return await choices.respond_with_choices(body, envelope, streams, serializers)


class ChatChoiceSerializer:
    def __init__(self, body: ChatBody, tool_set: ToolSet) -> None:
        self._tool_set = tool_set
        self._body = body
        self._tool_call_count = 0
        self._has_sent_role = False

    def serialize_delta(self, delta: Delta) -> Json:
        tool_calls = [
            {"id": tool_call.id, "index": index} | self._serialize_call(tool_call)
            for index, tool_call in enumerate(delta.tool_calls, self._tool_call_count)
        ]
        message = {} if self._has_sent_role else {"role": "assistant"}
        reasoning = delta.thinking if self._body.include_reasoning else ""
        message |= {"content": delta.content} | omit_empty({"reasoning": reasoning, "tool_calls": tool_calls})
        self._tool_call_count += len(tool_calls)
        self._has_sent_role = True
        logprobs = {"content": serialize_logprobs(delta.logprobs)} if self._body.logprobs else None
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def get_finish_reason(self, done: Done) -> str:
        return "tool_calls" if self._tool_call_count and done.reason == "stop" else done.reason

    def _serialize_call(self, tool_call: ToolCall) -> Json:
        if self._tool_set.get_origin(tool_call.name).type == "custom":
            return {"type": "custom", "custom": {"name": tool_call.name, "input": get_custom_input(tool_call)}}
        arguments = fields.to_json_text(tool_call.arguments)
        return {"type": "function", "function": {"name": tool_call.name, "arguments": arguments}}
