"""Applies a model's chat template, and derives its end-of-turn tokens and the format of its output."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from puna.chat import probes
from puna.chat.conversation import Conversation
from puna.chat.formats import HERMES, OutputFormat, ThinkingFormat
from puna.chat.parser import OutputParser
from puna.chat.reasoning_effort import EffortLevels, detect_effort_levels
from puna.chat.sources import TemplateSources, list_capabilities, select_output_format, select_template
from puna.chat.special_token_escaping import SpecialTokenEscaper
from puna.chat.tool_prompt import ToolPrompter, normalize_tool
from puna.chat.turn_merging import SystemMessageSupport
from puna.errors import RequestError, UnsupportedError
from puna.protocol import Json, Message
from puna.tokenizer import PromptSegment, Tokenizer
from puna.tokenizer.vocabulary import TokenType

# A fine-tuned model may still emit its base model's end-of-document token.
_END_OF_TEXT_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
# Some clients send built-in tools to every model, so an error must tell their users what to change.
_TOOLS_HINT = "Disable tools in the client, or use another model."
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "strftime_now")


@dataclass(frozen=True)
class Prompt:
    """A rendered prompt, with the format and tools needed to parse the output that follows it."""

    segments: Sequence[PromptSegment]
    output_format: OutputFormat = OutputFormat()  # noqa: RUF009
    tools: tuple[Json, ...] = ()

    @classmethod
    def from_raw_text(cls, text: str) -> Prompt:
        """Return a prompt in which the text of a control token encodes as that token."""
        return cls([PromptSegment(text, True)])

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    def create_parser(self) -> OutputParser:
        return OutputParser(self.output_format, self.tools)


class ChatFormatter:
    def __init__(self, tokenizer: Tokenizer, sources: TemplateSources, name: str = "the model") -> None:
        """Raise if the template is malformed or the renderer is unknown. `name` appears in error messages."""
        self.tokenizer = tokenizer
        self._name = name
        self._uses_go = sources.uses_go
        self.template = select_template(sources, get_special_tokens(tokenizer))
        self.output_format = select_output_format(sources, self.template)
        self.capabilities = list_capabilities(self.template, self.output_format)
        self._escaper = SpecialTokenEscaper([tokenizer.get_token_text(token) for token in tokenizer.control_ids])

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Json] = (),
        think: bool | str | None = None,
        variables: Json | None = None,
    ) -> Prompt:
        """Return the prompt for the next assistant turn, or for continuing a final assistant message.

        With no template, the prompt is the joined message contents. `variables` are `chat_template_kwargs`.
        """
        think, variables = self._resolve_variables(think, variables or {})
        if tools:
            self._require_tool_support()
        if isinstance(think, str):
            think = self._effort_levels.select_nearest(think) if "thinking" in self.capabilities else None
        if think:
            self._require_capability("thinking")
        if think is True and self._thinks_only_with_effort:
            think = self._effort_levels.select_nearest("medium")
        if self.template is None:
            return Prompt.from_raw_text("\n\n".join(message.content for message in messages))
        if think is None and "thinking" in self.capabilities:
            think = True
        tools = tuple(map(normalize_tool, tools))
        return self.render_conversation(Conversation(tuple(messages), tools, think, variables=variables))

    @cached_property
    def _effort_levels(self) -> EffortLevels:
        return detect_effort_levels(self.template) if self.template else EffortLevels()

    @cached_property
    def _thinks_only_with_effort(self) -> bool:
        """Whether the template closes the thinking section unless `reasoning_effort` is set."""
        tags = self.output_format.thinking
        if self.template is None or tags is None:
            return False
        return probes.Prober(self.template).generation_prompt.rstrip().endswith(tags.opener + tags.closer)

    @cached_property
    def _has_thinking_switch(self) -> bool:
        """Whether `think` changes the prompt. If not, the model may think although `think` is false."""
        assert self.template is not None
        prober = probes.Prober(self.template)
        return prober.render_chat(think=False) != prober.render_chat(think=True)

    def _resolve_variables(self, think: bool | str | None, variables: Json) -> tuple[bool | str | None, Json]:
        """Return `think` and the remaining variables. The switch moves to `think`, as the output parser needs it."""
        variables = dict(variables)
        switches = [variables.pop(name) for name in _THINKING_SWITCHES if isinstance(variables.get(name), bool)]
        if switches and not all(switches):
            think = False
        elif switches and think is False and "thinking" in self.capabilities:
            think = True
        if self.template and getattr(self.template, "accepts_variables", False):
            for name in _RESERVED_VARIABLES:
                if name in variables:
                    raise RequestError(
                        f"`chat_template_kwargs` cannot set `{name}`, which the request defines. Remove it."
                    )
            if variables.get("documents") and not self.template.uses_variable("documents"):
                raise UnsupportedError(
                    f"`documents` is not supported by the chat template of {self._name}. Put their text in a message."
                )
            # A template may read the switch even if no thinking format was detected in it.
            if think is None and switches:
                variables["enable_thinking"] = True
            return think, variables
        effort = variables.pop("reasoning_effort", None)
        if isinstance(effort, str) and think is not False and "thinking" in self.capabilities:
            think = False if effort == "none" else effort
        if variables:
            raise UnsupportedError(
                f"`chat_template_kwargs` sets `{next(iter(variables))}`, but {self._name} has no Jinja chat template "
                "to read it. Send the request without it."
            )
        return think, {}

    def render_conversation(self, conversation: Conversation) -> Prompt:
        prompt = Prompt(self._escaper.render_segments(self._render_text, conversation), tools=conversation.tools)
        return self._resolve_output_format(prompt, conversation)

    def _render_text(self, conversation: Conversation) -> str:
        """The tool prompt is added here, after escaping, so that its markers may encode as control tokens."""
        assert self.template is not None
        if any(message.role == "system" for message in conversation.messages[1:]):
            conversation = self._system_message_support.rewrite_conversation(conversation)
        if conversation.tools:
            conversation = self._tool_prompter.rewrite_conversation(conversation)
        return self.template.render(conversation)

    @cached_property
    def _system_message_support(self) -> SystemMessageSupport:
        assert self.template is not None
        return SystemMessageSupport.from_template(self.template)

    @cached_property
    def _tool_prompter(self) -> ToolPrompter:
        assert self.template is not None
        call_format = self.output_format.tool_calls
        return ToolPrompter.from_template(self.template, call_format) if call_format else ToolPrompter(HERMES)

    def render_infill(self, prefix: str, suffix: str) -> Prompt:
        """Return the fill-in-the-middle prompt for the text between `prefix` and `suffix`."""
        self._require_capability("insert")
        assert self.template is not None
        conversation = Conversation((Message("user", prefix),), suffix=suffix)
        return Prompt(self._escaper.render_segments(self.template.render, conversation))

    def encode(self, prompt: Prompt) -> list[int]:
        """Return the token ids of `prompt`. BOS is prepended if the tokenizer requires it and the text lacks it."""
        ids = self.tokenizer.encode_segments(prompt.segments)
        bos = self.tokenizer.bos_id
        return [bos, *ids] if self.tokenizer.add_bos and bos is not None and ids[:1] != [bos] else ids

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The end tokens of the tokenizer and the template. The caller must add the checkpoint's EOS ids."""
        tokenizer = self.tokenizer
        special_token_ids = tokenizer.vocabulary.roles
        names = set(_END_OF_TEXT_TOKENS)
        if self.output_format.tool_calls:
            names.update(self.output_format.tool_calls.end_tokens)
        ids = {token for token in tokenizer.control_ids if tokenizer.get_token_text(token) in names}
        ids |= {special_token_ids[role] for role in ("eos", "eot", "eom") if role in special_token_ids}
        return frozenset(ids if self.turn_end_id is None else {*ids, self.turn_end_id})

    @cached_property
    def turn_end_id(self) -> int | None:
        """The added token that the template puts after an assistant message."""
        tokenizer = self.tokenizer
        for token in tokenizer.encode(self._turn_end_text, True):
            if tokenizer.token_bytes(token).strip():
                is_added = tokenizer.vocabulary.types[token] in (TokenType.CONTROL, TokenType.USER_DEFINED)
                return token if is_added else None
        return None

    @cached_property
    def stop_strings(self) -> tuple[str, ...]:
        """The template's end-of-turn tag, if it is not a single token."""
        tag = probes.TAG.match(self._turn_end_text)
        return (tag[0],) if tag and self.turn_end_id is None else ()

    @cached_property
    def _turn_end_text(self) -> str:
        """The text that the template renders after an assistant message."""
        # In the harmony format, `<|end|>` also separates thinking from content, so it must not end the turn.
        if self.template is None or self.output_format.uses_channels:
            return ""
        prober = probes.Prober(self.template)
        if self.output_format.after_answer:
            return prober.final_turn_end.removeprefix(self.output_format.after_answer).strip()
        # Prefer the mid-chat text: some templates leave the final message open, or end a chat with a different tag.
        return prober.inner_turn_end or prober.final_turn_end

    def _require_tool_support(self) -> None:
        if self.template is None:
            raise RequestError(f"{self._name} does not support tools, because it has no chat template. {_TOOLS_HINT}")
        if self.output_format.has_unknown_calls:
            raise RequestError(
                f"{self._name} does not support tools: its chat template writes tool calls in a notation that puna "
                f"cannot parse, which is not JSON, a Python call or a flat list of tagged values. {_TOOLS_HINT}"
            )

    def _require_capability(self, capability: str) -> None:
        if capability not in self.capabilities:
            name = f'"{self._name}"' if capability == "thinking" else self._name  # matches Ollama's message
            raise RequestError(f"{name} does not support {capability}")

    def _resolve_output_format(self, prompt: Prompt, conversation: Conversation) -> Prompt:
        """Return `prompt` with the model's output format, reduced to the sections that can still follow it."""
        call_format = self._tool_prompter.call_format if conversation.tools else None
        output_format = replace(self.output_format, tool_calls=call_format)
        prompt_text = prompt.text.rstrip()
        thinking = output_format.thinking
        prefill_message = conversation.messages[-1] if conversation.continues_final_message else Message("assistant")
        ends_in_answer_prefix = output_format.before_answer and prompt_text.endswith(output_format.before_answer)
        if prefill_message.content or ends_in_answer_prefix:
            if output_format.uses_channels:
                output_format = OutputFormat()
            answer_format = replace(output_format, thinking=None, before_answer="", leading_whitespace="")
            return replace(prompt, output_format=replace(answer_format, is_continuation=True))
        if thinking is None:
            return replace(prompt, output_format=output_format)
        thinking = _select_thinking_tags(thinking, prompt_text)
        output_format = replace(output_format, thinking=thinking)
        if prefill_message.thinking and not prompt_text.endswith(thinking.closer):
            return replace(prompt, output_format=replace(output_format, starts_in_thinking=True, is_continuation=True))
        is_open = prompt_text.endswith(thinking.opener)
        if conversation.think is False and is_open:  # the template ignores `enable_thinking`, so close the section
            closing_segment = PromptSegment(f"\n{thinking.closer}\n\n", True)
            prompt = replace(prompt, segments=[*prompt.segments, closing_segment])
            is_open = False
        is_closed = prompt.text.rstrip().endswith(thinking.closer)
        is_disabled = conversation.think is False and (self._uses_go or self._has_thinking_switch)
        # If the answer has a header, the closer may be the turn's header too, and the model can always think.
        if not output_format.before_answer and (is_closed or is_disabled):
            return replace(prompt, output_format=replace(output_format, thinking=None))
        return replace(prompt, output_format=replace(output_format, starts_in_thinking=is_open))


def _select_thinking_tags(thinking: ThinkingFormat, prompt_text: str) -> ThinkingFormat:
    """Return the tags for `prompt_text`, which may open a variant for its effort level, such as `<think_fast>`."""
    _, found, rest = prompt_text.rpartition(thinking.opener.removesuffix(">"))
    if not found or not re.fullmatch(r"\w+>", rest):
        return thinking
    return replace(thinking, opener=found + rest, closer=thinking.closer.removesuffix(">") + rest)


def get_special_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the Jinja variables `bos_token`, `eos_token` and so on."""
    return {f"{role}_token": tokenizer.get_token_text(token) for role, token in tokenizer.vocabulary.roles.items()}
