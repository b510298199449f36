"""Builds a request's Constraint: compiles its grammar and tools, and links the phases of its output."""

import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NoReturn

from puna.chat import Prompt
from puna.chat.formats import OutputFormat, ToolCallFormat
from puna.chat.tool_calls import get_tool_schemas
from puna.engine.structured_output.compile_cache import CompileCache
from puna.engine.structured_output.escapes import EscapeDecoder
from puna.engine.structured_output.grammars import GRAMMAR_KIND_NAMES, convert_to_lark, decode_schema
from puna.engine.structured_output.interface import Constraint
from puna.engine.structured_output.lark import format_json_rule
from puna.engine.structured_output.matchers import GrammarError, MatcherFactory
from puna.engine.structured_output.parse_state import CallState, CallSyntax, JsonState, ParseState
from puna.engine.structured_output.phases import (
    FreeTextPhase,
    GrammarPhase,
    Phase,
    PhasedConstraint,
    Trigger,
    ValidatingPhase,
)
from puna.engine.structured_output.references import SchemaIndex
from puna.engine.structured_output.schema import OMISSION_LEVELS, normalize_schema
from puna.engine.structured_output.simple_schema import is_simple_schema
from puna.engine.structured_output.tool_grammar import (
    TYPED_CALL_PREFIX,
    build_tool_call_grammar,
    format_lark_sequence,
    format_optional_text,
)
from puna.engine.structured_output.tools import Tool
from puna.engine.structured_output.validation import SchemaValidator
from puna.errors import InferenceError, RequestError
from puna.protocol import Grammar, Json, Request, ToolChoice
from puna.tokenizer import Tokenizer

log = logging.getLogger("puna")

_POST_THINKING_WHITESPACE = r"/[ \n]{0,4}/"


class ConstraintFactory:
    """Compiles and caches the grammars of one model. Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Iterable[int]) -> None:
        self._matchers = MatcherFactory(tokenizer, end_ids)
        self._cache: CompileCache[tuple[Sequence[Phase], list[Tool]]] = CompileCache()

    def build_constraint(self, request: Request, prompt: Prompt) -> Constraint | None:
        """Return None if there is nothing to enforce. Raises RequestError if a grammar or schema is unenforceable."""
        choice = request.tool_choice
        has_calls = prompt.output_format.tool_calls is not None and bool(get_tool_schemas(prompt.tools))
        if choice.mode == "required" and not has_calls:
            raise RequestError("`tool_choice` asks for a call, but no tool is offered that this model can call.")
        if request.grammar is None and not has_calls:
            return None
        output_format = prompt.output_format if has_calls else replace(prompt.output_format, tool_calls=None)
        arguments = (request.grammar, output_format, json.dumps(prompt.tools), choice)
        phases, tools = self._cache.get_or_compile(arguments, partial(self._compile_phases, *arguments))
        return PhasedConstraint(self._matchers, phases, tools)

    @cached_property
    def _escapes(self) -> EscapeDecoder:
        return EscapeDecoder(self._matchers)

    def _compile_phases(
        self, grammar: Grammar | None, output_format: OutputFormat, tools: str, choice: ToolChoice
    ) -> tuple[Sequence[Phase], list[Tool]]:
        """Return the initial phases, and the tools that may be called."""
        self._matchers.index_vocabulary()
        answer = None if grammar is None else self._compile_answer(grammar)
        calls: list[Phase] = []
        callable_tools: list[Tool] = []
        if output_format.tool_calls and choice.mode != "none":
            for call_format in (output_format.tool_calls, *output_format.other_call_formats):
                phases, callable_tools = self._compile_tool_calls(call_format, json.loads(tools), choice)
                calls += phases
        for tool in callable_tools:
            if tool.warning:
                log.warning("%s", tool.warning)
        return self._link_phases(answer, calls, output_format, choice), callable_tools

    def _link_phases(
        self, answer: GrammarPhase | None, calls: list[Phase], output_format: OutputFormat, choice: ToolChoice
    ) -> Sequence[Phase]:
        """Return the initial phases of: optional thinking, and then `calls` or `answer`."""
        is_free = answer is None and choice.mode != "required"
        if is_free and not output_format.uses_channels and not output_format.requires_header:
            return self._build_free_text_phases(output_format, calls)
        whitespace = output_format.leading_whitespace
        body = list(calls)
        if choice.mode != "required":
            answer_phase: Phase = answer or self._build_answer_phase(output_format, calls)
            if output_format.before_answer:
                answer_phase = self._compile_literal(output_format.before_answer, [answer_phase], whitespace)
            body = [*calls, answer_phase] if self._allows_bare_calls(output_format) else [answer_phase]
        elif output_format.requires_header:
            empty_answer = self._compile_literal(
                output_format.before_answer + output_format.before_calls, calls, whitespace
            )
            body = [*calls, empty_answer] if self._allows_bare_calls(output_format) else [empty_answer]
        tags = output_format.thinking
        if tags is None:
            return body
        if output_format.uses_channels:  # the closer's first token ends the thinking, and the rest must follow it
            closer, bar, rest = tags.closer.partition("|>")
            trigger = Trigger(closer + bar, [self._compile_literal(rest, body)])
        else:
            trigger = Trigger(tags.closer, [self._compile_lark(f"start: {_POST_THINKING_WHITESPACE}", body)])
        thinking = FreeTextPhase(self._matchers, [trigger], may_end=is_free, is_exclusive=True)
        if output_format.starts_in_thinking:
            return [thinking]
        return [self._compile_literal(tags.opener, [thinking], whitespace), *body]

    @staticmethod
    def _allows_bare_calls(output_format: OutputFormat) -> bool:
        """Return whether calls may start the body. They may not if the prompt has already opened the answer."""
        return bool(output_format.before_answer) or not output_format.requires_header

    def _build_answer_phase(self, output_format: OutputFormat, calls: Sequence[Phase]) -> FreeTextPhase:
        """Return the free text after `before_answer`, in a format whose every section has a header."""
        if output_format.uses_channels:
            return FreeTextPhase(self._matchers, [Trigger("<|end|>")])
        next_phases = list(calls)
        if output_format.after_answer.startswith(output_format.before_calls):
            rest = output_format.after_answer.removeprefix(output_format.before_calls)
            next_phases.append(self._compile_literal(rest, ()))
        triggers = [Trigger(output_format.before_calls, next_phases)] if output_format.before_calls else []
        return FreeTextPhase(self._matchers, triggers)

    def _build_free_text_phases(self, output_format: OutputFormat, calls: Sequence[Phase]) -> Sequence[Phase]:
        """Return a lazy grammar: text is unconstrained until a call starts. If `calls` is empty, none may start."""
        call_format = output_format.tool_calls
        assert call_format is not None
        only_at_start = not call_format.triggers_anywhere
        triggers = [Trigger(call_format.trigger, calls, only_at_start, is_replayed=True)]
        if only_at_start and call_format.trigger[0] == "{":
            triggers.append(Trigger(TYPED_CALL_PREFIX, calls, only_at_start, is_replayed=True))
        if call_format.preamble:
            triggers.append(Trigger(call_format.preamble, calls, only_at_start))
        free_text = FreeTextPhase(self._matchers, triggers)
        tags = output_format.thinking
        if tags is None:
            return [free_text]
        thinking = FreeTextPhase(self._matchers, [Trigger(tags.closer, [free_text])])
        if output_format.starts_in_thinking:
            return [thinking]
        return [FreeTextPhase(self._matchers, [Trigger(tags.opener, [thinking], only_at_start=True), *triggers])]

    def _compile_answer(self, grammar: Grammar) -> GrammarPhase:
        try:
            if grammar.kind == "json_schema":
                return self._compile_schema(decode_schema(grammar))
            return self._compile_and_check(convert_to_lark(grammar, self._matchers.tokenizer))
        except GrammarError as error:
            reason = str(error) if grammar.kind == "lark" else error.strip_location()
            raise RequestError(f"the {GRAMMAR_KIND_NAMES[grammar.kind]} cannot be enforced: {reason}.") from None

    def _compile_schema(self, schema: Any) -> GrammarPhase:
        def reject_defect(defect: str) -> NoReturn:
            raise RequestError(f"the schema cannot be enforced: {defect}.")

        try:
            validator = SchemaValidator(schema)
        except RequestError:
            normalize_schema(SchemaIndex(schema), reject_defect)  # its errors locate the keyword more precisely
            raise
        errors = []
        for omitted in OMISSION_LEVELS:
            normalized = normalize_schema(validator.index, reject_defect, omitted)
            lark = f"start: {format_json_rule(normalized)}"
            try:
                phase = self._compile_and_check(lark, needs_trial=not is_simple_schema(normalized))
                return self._add_validation(phase, JsonState(validator))
            except GrammarError as error:
                errors.append(error)
                if "unsatisfiable" in str(error).lower():
                    break
        raise errors[0]

    def _compile_tool_calls(
        self, call_format: ToolCallFormat, offered: list[Json], choice: ToolChoice
    ) -> tuple[list[Phase], list[Tool]]:
        functions = (tool.get("function") for tool in offered)
        strict_names = [
            function.get("name") for function in functions if isinstance(function, dict) and function.get("strict")
        ]
        schemas = get_tool_schemas(offered)
        if choice.name is not None and choice.name not in schemas:
            raise RequestError(f"`tool_choice` names the tool {choice.name!r}, which is not among `tools`.")
        tools = [
            Tool(name, schema, name in strict_names) for name, schema in schemas.items() if choice.name in (None, name)
        ]

        def compile_calls(tools: Sequence[Tool]) -> GrammarPhase:
            allows_parallel = choice.parallel and choice.name is None
            try:
                lark = build_tool_call_grammar(self._matchers, call_format, tools, allows_parallel=allows_parallel)
                return self._compile_and_check(lark)
            except RecursionError:
                raise GrammarError("the definitions are nested too deeply") from None

        def relax_until_compiled(tool: Tool) -> None:
            while True:
                try:
                    compile_calls([tool])
                    return
                except GrammarError as error:
                    if not tool.relax_grammar(error.strip_location()):
                        return

        try:
            phase = compile_calls(tools)
        except GrammarError:
            for tool in tools:
                relax_until_compiled(tool)
            try:
                phase = compile_calls(tools)
            except GrammarError as error:
                for tool in tools:
                    if not tool.strict:
                        tool.discard_grammar(error.strip_location())
                try:
                    phase = compile_calls(tools)
                except GrammarError:
                    reason = error.strip_location()
                    raise RequestError(f"the schemas of the strict tools cannot be enforced: {reason}.") from None
        return [self._add_validation(phase, CallState(CallSyntax(call_format, tools)))], tools

    def _add_validation(self, phase: GrammarPhase, state: ParseState) -> ValidatingPhase:
        return ValidatingPhase(self._matchers, phase.matcher, escapes=self._escapes, state=state)

    def _compile_literal(self, text: str, next_phases: Sequence[Phase], optional_prefix: str = "") -> GrammarPhase:
        parts = self._matchers.split_control_tokens(text)
        return self._compile_lark(
            f"start: {format_optional_text(optional_prefix)} {format_lark_sequence(parts)}", next_phases
        )

    def _compile_and_check(self, lark: str, *, needs_trial: bool = True) -> GrammarPhase:
        """Also compute the first masks: a grammar with unbounded recursion compiles, but allows no token."""
        phase = GrammarPhase(self._matchers, self._matchers.compile_grammar(lark, needs_trial=needs_trial))
        probe = PhasedConstraint(self._matchers, [phase])
        try:
            probe.compute_masks()
            for token in probe.compute_forced_tokens()[:1]:
                probe.accept_token(token)
            probe.compute_masks()
        except InferenceError:
            raise GrammarError(
                "it allows no first token in this model's vocabulary. Check that every recursive rule has a base case"
            ) from None
        return phase

    def _compile_lark(self, lark: str, next_phases: Sequence[Phase] = ()) -> GrammarPhase:
        return GrammarPhase(self._matchers, self._matchers.compile_grammar(lark), next_phases)
