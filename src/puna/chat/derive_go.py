"""Derives a Go template from a model's Jinja template, for versions of Ollama that cannot run Jinja.

The separators between messages are extracted from probe renderings. The result is used only if it matches the Jinja
template exactly on a larger validation set, with other dates, whitespace and special characters.
"""

import calendar
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from puna.chat.chat import ChatFormatter
from puna.chat.conversation import Conversation, TemplateError
from puna.chat.derived_header import add_derived_header, is_derived
from puna.chat.go.template import GoTemplate
from puna.chat.jinja import JinjaTemplate
from puna.chat.sandbox import format_time
from puna.protocol import Message

__all__ = ["DerivedTemplate", "derive_go_template", "is_derived"]

_ROLES = {"s": "system", "u": "user", "a": "assistant"}
# For each role transition, the roles of a probe chat. `|` marks the position of the separator to extract.
_TRANSITION_PROBES = {
    ">system": "|su",
    ">user": "|u",
    ">assistant": "|au",
    "system>user": "s|u",
    "system>assistant": "s|au",
    "user>assistant": "u|au",
    "user>system": "u|su",
    "assistant>user": "ua|u",
    "assistant>system": "ua|su",
}
_VALIDATION_ROLE_SEQUENCES = ("u", "su", "ua", "sua", "uau", "suau", "uaua", "uauau", "suauau", "suauauauauau")
_WHITESPACE_TEXT = " \n\t{} Spaced\n\nOut\r\nText \n"
_VALIDATION_TEXTS = ("Why {}?", _WHITESPACE_TEXT, '{} {{ "q" }} <b>&\'\\ Éß 語 🙂', "{}" + " Long text." * 500)
_PROBE_DATE = datetime(1987, 11, 23, 4, 56)
_CONTENT_PLACEHOLDER = re.compile(r"qqtext(\d)qq")
_TRIM_DEFINITION = """{{- define "trimmed" }}{{ if . }}{{ $last := len (slice . 1) }}
{{- if eq (index . 0) 9 10 11 12 13 32 }}{{ template "trimmed" (slice . 1) }}
{{- else if eq (index . $last) 9 10 11 12 13 32 }}{{ template "trimmed" (slice . 0 $last) }}
{{- else }}{{ . }}{{ end }}{{ end }}{{ end }}"""


@dataclass(frozen=True)
class DerivedTemplate:
    template: str = ""  # empty if derivation failed; `reason` then says why
    stops: tuple[str, ...] = ()
    reason: str = ""


def derive_go_template(chat: ChatFormatter) -> DerivedTemplate:
    if not isinstance(chat.template, JinjaTemplate):
        return DerivedTemplate(reason="it has no Jinja chat template.")
    try:
        source = add_derived_header("\n".join(_GoTemplateWriter(chat).iterate_lines()))
        mismatch = _find_first_mismatch(chat, chat.template, GoTemplate(source))
    except TemplateError as error:
        return DerivedTemplate(reason=f"its chat template does not render a plain chat ({error}).")
    if mismatch:
        return DerivedTemplate(reason=f"no simple Go template renders a chat of {mismatch} as its chat template does.")
    end_tokens = () if chat.turn_end_id is None else (chat.tokenizer.get_token_text(chat.turn_end_id),)
    return DerivedTemplate(source, end_tokens + chat.stop_strings)


def _render_reference(chat: ChatFormatter, conversation: Conversation) -> str:
    """Render with the Jinja template, without the BOS that Ollama adds if the tokenizer requires one."""
    text = chat.render_conversation(conversation).text
    tokenizer = chat.tokenizer
    has_bos = tokenizer.add_bos and tokenizer.bos_id is not None
    return text.removeprefix(tokenizer.get_token_text(tokenizer.bos_id or 0)) if has_bos else text


def _get_think_modes(chat: ChatFormatter) -> tuple[bool | None, ...]:
    return (True, False) if "thinking" in chat.capabilities else (None,)


def _find_first_mismatch(chat: ChatFormatter, template: JinjaTemplate, candidate: GoTemplate) -> str:
    """Return the roles of the first validation chat on which `candidate` differs from `template`, or ""."""
    dates = itertools.cycle(datetime(2030 + month, month, 2 * month - 1, month) for month in range(1, 13))
    for text, roles, think in itertools.product(_VALIDATION_TEXTS, _VALIDATION_ROLE_SEQUENCES, _get_think_modes(chat)):
        messages = tuple(Message(_ROLES[role], text.replace("{}", str(number))) for number, role in enumerate(roles))
        conversation = Conversation(messages, think=think, now=next(dates))
        # If puna continues or rearranges a chat, the template does not define the whitespace around a message.
        if text == _WHITESPACE_TEXT and (
            conversation.continues_final_message or not template.accepts_unmodified(conversation)
        ):
            continue
        if candidate.render(conversation) != _render_reference(chat, conversation):
            return ", ".join(message.role for message in messages)
    return ""


class _GoTemplateWriter:
    def __init__(self, chat: ChatFormatter) -> None:
        assert chat.template is not None
        self._chat = chat
        patterns = re.findall(r"""strftime_now\(\s*['"]([^'"]{1,40})['"]""", chat.template.source)
        self._date_formats = {
            format_time(_PROBE_DATE, pattern): pattern for pattern in patterns if pattern.count("%") > 1
        }
        # Mistral's templates move the system message into the latest user message.
        self._relocates_system = not self._probe_separators("suau", _get_think_modes(chat)[0])

    def iterate_lines(self) -> Iterator[str]:
        contents = {role: self._write_content(letter) for letter, role in _ROLES.items()}
        if any("trimmed" in content for content in contents.values()):
            yield _TRIM_DEFINITION
        yield '{{- $previous := "" }}'
        yield "{{- range $i, $_ := .Messages }}"
        yield "{{- $last := eq (len (slice $.Messages $i)) 1 }}"
        if self._relocates_system:
            yield '{{- if eq .Role "system" }}{{ continue }}{{ end }}'
        yield '{{- $role := "user" }}{{ if eq .Role "system" "assistant" }}{{ $role = .Role }}{{ end }}'
        yield '{{- $step := print $previous ">" $role }}{{ $previous = $role }}'
        yield from self._iterate_transitions()
        if self._relocates_system:
            system_separator = self._write_separator("su", 1)
            yield '{{- if and $last $.System (eq $role "user") }}{{ $.System }}' + system_separator + "{{ end }}"
        if thinking := self._chat.output_format.thinking:
            yield "{{- /* Ollama learns the tags of thinking from this, and never prints it. */}}"
            yield f"{{{{- if false }}}}{thinking.opener}{{{{ .Thinking }}}}{thinking.closer}{{{{ end }}}}"
        if len(set(contents.values())) == 1:
            yield contents["user"]
        else:
            yield from (f'{{{{- if eq $role "{role}" }}}}{text}{{{{ end }}}}' for role, text in contents.items())
        yield "{{- end }}"
        yield f'{{{{- if ne $previous "assistant" }}}}{self._write_separator("u", 1)}{{{{ end }}}}'

    def _iterate_transitions(self) -> Iterator[str]:
        texts = {
            f'eq $step "{transition}"': self._write_transition(probe)
            for transition, probe in _TRANSITION_PROBES.items()
        }
        prefill_separator = self._write_separator("ua", 1)
        if prefill_separator != self._write_separator("uau", 1):
            texts = {'and $last (eq $step "user>assistant")': prefill_separator} | texts
        for index, (condition, text) in enumerate((condition, text) for condition, text in texts.items() if text):
            yield f"{{{{- {'else if' if index else 'if'} {condition} }}}}{text}"
        yield '{{- else }}{{ "\\n\\n" }}{{ end }}'

    def _write_transition(self, probe: str) -> str:
        return self._write_separator(probe.replace("|", ""), probe.index("|"))

    def _write_content(self, letter: str) -> str:
        messages = tuple(Message(_ROLES[role], f"\t{role}qq\t") for role in "suau")
        text = _render_reference(self._chat, Conversation(messages, think=_get_think_modes(self._chat)[0]))
        return "{{- .Content }}" if f"\t{letter}qq\t" in text else '{{- template "trimmed" .Content }}'

    def _write_separator(self, roles: str, index: int) -> str:
        """Return Go source for the text before message `index`, or "" if the template reorders the messages."""
        options = [self._probe_separators(roles, think) for think in _get_think_modes(self._chat)]
        if not all(options):
            return ""
        first, *others = dict.fromkeys(self._write_literal(separators[index]) for separators in options)
        return f"{{{{ if $.Think }}}}{first}{{{{ else }}}}{others[0]}{{{{ end }}}}" if others else first

    def _probe_separators(self, roles: str, think: bool | None) -> list[str]:
        """Return the texts before, between and after the messages, or [] if the template rejects or reorders them."""
        messages = tuple(Message(_ROLES[role], f"qqtext{number}qq") for number, role in enumerate(roles))
        try:
            text = _render_reference(self._chat, Conversation(messages, think=think, now=_PROBE_DATE))
        except TemplateError:
            return []
        parts = _CONTENT_PLACEHOLDER.split(text)
        return parts[::2] if parts[1::2] == [str(number) for number in range(len(roles))] else []

    def _write_literal(self, text: str) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, self._date_formats)) or '(?!)'})", text)
        return "".join(
            _translate_date_format(self._date_formats[part]) if number % 2 else _quote_go_string(part)
            for number, part in enumerate(parts)
        )


def _quote_go_string(text: str) -> str:
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"


def _translate_date_format(pattern: str) -> str:
    """Translate a strftime `pattern` to Go source that slices Ollama's `currentDate`, which is YYYY-MM-DD."""

    def write_month_switch(names: list[str]) -> str:
        cases = (f'if eq (slice currentDate 5 7) "{number:02}" }}}}{names[number]}' for number in range(1, 13))
        return f"{{{{ {'{{ else '.join(cases)}{{{{ end }}}}"

    fields = {
        "%Y": "{{ slice currentDate 0 4 }}",
        "%m": "{{ slice currentDate 5 7 }}",
        "%d": "{{ slice currentDate 8 10 }}",
        "%b": write_month_switch(list(calendar.month_abbr)),
        "%B": write_month_switch(list(calendar.month_name)),
    }
    return "".join(fields.get(part) or _quote_go_string(part) for part in re.split("(%.)", pattern) if part)
