"""Renders a Hugging Face chat template, which is written in Jinja."""

import functools
import re
from collections.abc import Mapping, Sequence
from datetime import datetime

import jinja2
from msgspec.structs import replace

from puna.chat import sandbox
from puna.chat.conversation import IMAGE_PART_MARKER, Conversation, TemplateError
from puna.chat.render_budget import validate_source_length
from puna.chat.variants import iterate_message_variants, iterate_tool_variants, serialize_message
from puna.protocol import Json, Message

_CONTINUATION_MARKER = "PUNA_CONTINUES_HERE"
_PROBE_TEXT = "PUNA_PROBE"


class JinjaTemplate:
    accepts_variables = True

    def __init__(self, source: str, special_tokens: Mapping[str, str] | None = None, tool_source: str = "") -> None:
        """`special_tokens` defines `bos_token` and so on. `tool_source`, if set, renders chats with tools."""
        self.source = source + tool_source
        self._special_tokens = special_tokens or {}
        self._compiled = _compile_cached(source)
        self._tool_source = tool_source

    def uses_variable(self, name: str) -> bool:
        return name in ("tools", "documents") and re.search(rf"\{{[%{{][^}}]*\b{name}\b", self.source) is not None

    def render(self, conversation: Conversation) -> str:
        if not conversation.continues_final_message:
            return self._render_with_fallbacks(conversation, conversation.messages, not conversation.is_complete)
        *history, last_message = conversation.messages
        if not last_message.content and not last_message.thinking:
            return self._render_with_fallbacks(conversation, history, True)
        # Render with a marker and cut there. If its trailing space is lost, the template trims content, so trim too.
        field = "content" if last_message.content else "thinking"
        marked_message = replace(last_message, **{field: f"{getattr(last_message, field)}{_CONTINUATION_MARKER} "})
        rendered = self._render_with_fallbacks(conversation, [*history, marked_message], False)
        text, marker, rest = rendered.rpartition(_CONTINUATION_MARKER)
        if not marker:
            raise TemplateError(
                f"template error: the template omits the {field} of the final assistant message, "
                "so it cannot be continued. End the chat with a user message."
            )
        return text if rest.startswith(" ") else text.rstrip()

    def render_variables(self, variables: Json) -> str:
        """Render with `variables` and the special tokens alone, and with no fallback."""
        try:
            return sandbox.render_template(self._compiled, {**self._special_tokens, **variables}, datetime.now())
        except TemplateError:
            raise
        except Exception as error:  # a template can raise any Python exception
            raise TemplateError(f"template error: {error}") from error

    def accepts_unmodified(self, conversation: Conversation) -> bool:
        """Return whether the template renders the messages without a fallback, such as merging the system message."""
        variables = self._build_variables(conversation, [*map(serialize_message, conversation.messages)], True)
        try:
            sandbox.render_template(self._compiled, variables, conversation.now)
        except Exception:  # a template can raise any Python exception
            return False
        return True

    def _render_with_fallbacks(
        self, conversation: Conversation, messages: Sequence[Message], add_generation_prompt: bool
    ) -> str:
        """Render the first variant of the messages and tools that succeeds. If all fail, raise the first error."""
        compiled = _compile_cached(self._tool_source) if conversation.tools and self._tool_source else self._compiled
        first_error: TemplateError | None = None
        attempts = (
            (message_variant, tools)
            for tools in iterate_tool_variants(conversation.tools)
            for message_variant in iterate_message_variants(messages)
        )
        for message_variant, tools in attempts:
            variables = self._build_variables(conversation, message_variant, add_generation_prompt) | {"tools": tools}
            try:
                return sandbox.render_template(compiled, variables, conversation.now)
            except sandbox.RaisedTemplateError as raised_error:
                first_error = first_error or raised_error
            except TemplateError:
                raise
            except Exception as error:  # a template can raise any Python exception
                first_error = first_error or TemplateError(f"template error: {error}")
        assert first_error is not None
        raise first_error

    @functools.cached_property
    def _requires_content_parts(self) -> bool:
        """Whether the template drops content that is a string, as those of some vision models do."""

        def renders_content(content: object) -> bool:
            variables = {**self._special_tokens, "messages": [{"role": "user", "content": content}]}
            try:
                return _PROBE_TEXT in sandbox.render_template(self._compiled, variables, datetime.now())
            except Exception:  # a template can raise any Python exception
                return False

        parts = [{"type": "text", "text": _PROBE_TEXT}]
        return "image" in self.source and not renders_content(_PROBE_TEXT) and renders_content(parts)

    def _build_variables(self, conversation: Conversation, messages: list[Json], add_generation_prompt: bool) -> Json:
        variables: Json = {
            **self._special_tokens,
            "messages": [_split_content(message, self._requires_content_parts) for message in messages],
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
        }
        if conversation.think is not None:
            variables["enable_thinking"] = variables["thinking"] = bool(conversation.think)
        if isinstance(conversation.think, str):
            variables["reasoning_effort"] = variables["thinking_effort"] = conversation.think
        return variables | conversation.variables


def _split_content(message: Json, always: bool) -> Json:
    """Return `message` with its content as transformers' list of parts, if it has an image or if `always` is set."""
    if not always and IMAGE_PART_MARKER not in message["content"]:
        return message
    parts = []
    for text in message["content"].split(IMAGE_PART_MARKER):
        parts += [{"type": "text", "text": text}] * bool(text) + [{"type": "image"}]
    return message | {"content": parts[:-1] or [{"type": "text", "text": ""}]}


@functools.lru_cache(maxsize=32)
def _compile_cached(source: str) -> jinja2.Template:
    validate_source_length(source)
    try:
        return sandbox.compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError(f"template error: line {error.lineno}: {error.message}") from error
    except (RecursionError, SyntaxError, MemoryError) as error:
        raise TemplateError("template error: the template is nested too deeply.") from error
