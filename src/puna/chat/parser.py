"""Incrementally parses a model's output into thinking, content and tool calls."""

import re
from collections.abc import Sequence

from puna.chat.formats import CALL_ID, OutputFormat, ToolCallFormat
from puna.chat.scanner import MismatchError, ParseCoroutine, Scanner
from puna.chat.tool_calls import build_tool_call, expect_unless_ended, get_tool_schemas, parse_tool_calls
from puna.protocol import Delta, Json, ToolCall


class OutputParser:
    """A streaming parser. Feed it the text of every output token but EOS, including the text of control tokens.

    The result does not depend on chunk boundaries. Text that is not a complete call to one of `tools` is content.
    """

    def __init__(self, output_format: OutputFormat = OutputFormat(), tools: Sequence[Json] = ()) -> None:  # noqa: B008
        self._format = output_format
        self._tool_schemas = get_tool_schemas(tools)
        self._scanner = Scanner()
        self._content: list[str] = []
        self._thinking: list[str] = []
        self._tool_calls: list[ToolCall] = []
        self._pending_whitespace: list[str] = []  # emitted as content unless thinking or a tool call follows
        self._coroutine = self._parse_channels() if output_format.uses_channels else self._parse_output()

    def feed(self, text: str) -> Delta:
        """Parse `text`, and return the output that has become unambiguous, which may be empty."""
        self._scanner.pending += text
        next(self._coroutine, None)
        delta = Delta("".join(self._content), "".join(self._thinking), tuple(self._tool_calls))
        for buffer in (self._content, self._thinking, self._tool_calls):
            buffer.clear()
        return delta

    def finish(self, text: str = "") -> Delta:
        """Parse `text` as the end of the output, and flush everything that was buffered."""
        self._scanner.is_ended = True
        return self.feed(text)

    def _parse_output(self) -> ParseCoroutine[None]:
        scanner = self._scanner
        output_format = self._format
        if output_format.thinking or output_format.before_answer:
            yield from self._buffer_whitespace()
        if output_format.thinking:
            has_opener = yield from scanner.accept(output_format.thinking.opener)
            if has_opener or output_format.starts_in_thinking:
                is_start = has_opener or not output_format.is_continuation
                yield from self._parse_thinking(output_format.thinking.closer, is_start)
                tags = output_format.thinking.answer_tags
                if tags and (yield from scanner.accept(tags[0])):
                    yield from scanner.stream_until(tags[1:], self._content.append)
                    yield from scanner.accept(tags[1])
        call_format = output_format.tool_calls if self._tool_schemas else None
        has_header = yield from scanner.accept(output_format.before_answer)
        if has_header and output_format.before_answer:
            self._pending_whitespace.clear()
        if call_format and output_format.requires_header:
            if has_header and (yield from self._parse_content(output_format.before_calls)):
                scanner.consume(len(output_format.before_calls))
                yield from scanner.accept(output_format.after_answer.removeprefix(output_format.before_calls))
            scanner.pop_consumed()
            yield from self._parse_tool_calls(call_format)
            call_format = None
        if call_format and not call_format.triggers_anywhere:
            yield from self._buffer_whitespace()
            scanner.pop_consumed()
            has_preamble = bool(call_format.preamble) and (yield from scanner.accept(call_format.preamble))
            if has_preamble or (yield from scanner.starts_with(call_format.trigger[0])):
                yield from self._parse_tool_calls(call_format)
            call_format = None
        while (yield from self._parse_content(call_format.trigger if call_format else "")):
            assert call_format is not None
            scanner.pop_consumed()
            yield from self._parse_tool_calls(call_format)
        self._content += self._pending_whitespace

    def _parse_content(self, trigger: str) -> ParseCoroutine[bool]:
        """Emit the content before `trigger`, less the markup that ends an answer. Return whether `trigger` follows."""
        scanner = self._scanner
        after_answer = self._format.after_answer
        while (yield from scanner.stream_until(tuple(filter(None, (trigger, after_answer))), self._emit_content)):
            if trigger and (yield from scanner.starts_with(trigger)):
                return True
            scanner.consume(len(after_answer))
            yield from scanner.skip()
        return False

    def _buffer_whitespace(self) -> ParseCoroutine[None]:
        self._scanner.pop_consumed()
        yield from self._scanner.skip()
        self._pending_whitespace.append(self._scanner.pop_consumed())

    def _parse_thinking(self, closer: str, is_start: bool) -> ParseCoroutine[None]:
        scanner = self._scanner
        if is_start:
            yield from scanner.skip()
        else:
            self._thinking += self._pending_whitespace
        self._pending_whitespace.clear()
        if (yield from scanner.stream_until((closer,), self._thinking.append)):
            scanner.consume(len(closer))
        yield from scanner.skip()

    def _emit_content(self, text: str) -> None:
        """Emit `text`. Trailing whitespace is buffered, and discarded if a tool call follows."""
        visible_text = text.rstrip() if self._tool_schemas and self._format.tool_calls else text
        if visible_text:
            self._content += [*self._pending_whitespace, visible_text]
            self._pending_whitespace.clear()
        self._pending_whitespace.append(text[len(visible_text) :])

    def _parse_tool_calls(self, call_format: ToolCallFormat) -> ParseCoroutine[None]:
        scanner = self._scanner
        before_brace, brace, _ = call_format.before_name.partition(CALL_ID)[0].partition("{")
        call_start = before_brace.strip() or brace
        try:
            yield from scanner.expect(call_format.opener)
            while True:
                self._tool_calls += yield from parse_tool_calls(scanner, call_format, self._tool_schemas)
                self._pending_whitespace.clear()
                yield from scanner.skip(" \t\r\n,;")
                yield from scanner.accept((call_format.separator or "").strip())
                yield from scanner.skip()
                scanner.pop_consumed()
                if not (yield from scanner.has_more()) or not (yield from scanner.starts_with(call_start)):
                    break
                if call_format.closer and (yield from scanner.starts_with(call_format.closer)):
                    break
            yield from expect_unless_ended(scanner, call_format.closer)
            yield from scanner.skip()
        except MismatchError:
            self._emit_content(scanner.pop_consumed())

    def _parse_channels(self) -> ParseCoroutine[None]:
        """Parse gpt-oss's harmony format: messages whose header names a channel and, optionally, a tool."""
        scanner = self._scanner
        names = "".join(rf"{re.escape(name)}(?![^\s<])|" for name in sorted(self._tool_schemas, key=len, reverse=True))
        if self._format.starts_in_thinking:
            yield from self._parse_thinking("<|end|>", not self._format.is_continuation)
        while (yield from scanner.has_more()):
            scanner.pop_consumed()
            yield from scanner.skip()
            try:
                if not (yield from scanner.starts_with("<|")) and not (yield from scanner.starts_with("to=")):
                    raise MismatchError
                header = yield from scanner.read_until("<|message|>")
                scanner.consume(len("<|message|>"))
                recipient = re.search(rf"to=(?:functions\.)?({names}[^\s<]+)", header)
                if recipient:
                    arguments = yield from scanner.read_json_object()
                    self._tool_calls.append(build_tool_call(recipient[1], arguments, self._tool_schemas))
                    yield from scanner.skip()
                    yield from scanner.accept("<|end|>")
                    continue
            except MismatchError:
                self._content.append(scanner.pop_consumed())
                header = ""
            body = self._thinking if "analysis" in header else self._content
            if (yield from scanner.stream_until(("<|end|>",), body.append)):
                scanner.consume(len("<|end|>"))
