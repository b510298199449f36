"""Detects a model's output format from how its template renders probe chats, or else by known markers."""

from dataclasses import replace

from puna.chat import formats
from puna.chat.call_inference import infer_call_format
from puna.chat.conversation import Template
from puna.chat.formats import CALL_ID, OutputFormat, TaggedArguments, ThinkingFormat, ToolCallFormat
from puna.chat.parser import OutputParser
from puna.chat.probes import (
    ANSWER,
    CALLS,
    TAG,
    THINKING,
    TOOLS,
    Prober,
    get_common_prefix,
    get_common_suffix,
    get_leading_whitespace,
)
from puna.protocol import Message, ToolCall

# The first row whose markers all occur in the template wins.
_CALL_MARKERS = (
    (("｜DSML｜", "function_calls"), formats.DEEPSEEK_V32),
    (("｜DSML｜",), formats.DEEPSEEK_V4),
    (("<｜tool▁call▁begin｜>", "```"), formats.DEEPSEEK_R1),
    (("<｜tool▁call▁begin｜>",), formats.DEEPSEEK_V31),
    (("<|tool_call|>", "<|start_of_role|>"), formats.GRANITE),
    (("<|tool_call>",), formats.GEMMA4),
    (("<start_function_call>",), formats.FUNCTION_GEMMA),
    (("[TOOL_CALLS]", "[ARGS]"), formats.MISTRAL),
    (("[TOOL_CALLS]",), formats.MISTRAL_LIST),
    (("<tool_call>", "<function="), formats.QWEN_XML),
    (("<tool_call>", "<arg_key>"), formats.GLM),
    (("<tool_call>",), formats.HERMES),
    (("<|start_header_id|>", '"parameters": '), formats.LLAMA3),
    (("<|tool_call_argument_begin|>",), formats.KIMI),
    (("List of tools: ", "<|im_start|>"), formats.LFM),
)
_THINKING_FORMATS = (formats.THINK, formats.MISTRAL_THINK, formats.GEMMA4_THINK, formats.COHERE_THINK)


def detect_output_format(template: Template, *, is_exact: bool) -> OutputFormat:
    """`is_exact` means that the model was trained on `template`, whose spelling then overrides a known format's."""
    source = template.source
    prober = Prober(template, with_tools=template.uses_variable("tools"))
    if "<|channel|>" in source and "<|message|>" in source:
        spelling = infer_call_format(_render_calls(prober, formats.HARMONY).removesuffix("<|call|>"))
        return replace(formats.HARMONY, other_call_formats=(spelling,) if spelling else ())
    known = next((candidate for markers, candidate in _CALL_MARKERS if all(part in source for part in markers)), None)
    output_format = _detect_sections(prober, source)
    if not is_exact and (known or not template.uses_variable("tools")):
        return replace(output_format, tool_calls=known)
    return _add_call_format(prober, output_format, known)


def _detect_sections(prober: Prober, source: str) -> OutputFormat:
    """Return the format of thinking and of the answer."""
    thinking = next((candidate for candidate in _THINKING_FORMATS if candidate.closer in source), None)
    if thinking == formats.THINK and "</response>" in source:
        thinking = formats.GRANITE_THINK
    before_answer, has_answer, _ = prober.render_reply(Message("assistant", ANSWER)).partition(ANSWER)
    before_thinking, _, rest = prober.render_reply(Message("assistant", ANSWER, THINKING)).partition(THINKING)
    between, has_thinking, _ = rest.partition(ANSWER)
    if has_thinking and between.strip() and not (thinking and thinking.closer in between):
        # An answer without thinking may still follow an empty thinking section.
        headers = (before_answer, prober.render_messages(think=False), "")
        suffixes = (get_common_suffix(between.strip(), header.strip()) for header in headers)
        before_answer = next(suffix for suffix in suffixes if suffix != between.strip())
        closer = between.strip().removesuffix(before_answer).strip()
        opener = before_thinking.strip() or _find_prompt_opener(prober, closer)
        thinking = ThinkingFormat(opener, closer) if opener else None
    elif thinking:
        before_answer = before_answer.rpartition(thinking.closer)[2]
    has_header = has_answer and before_answer.strip() and before_answer.strip() not in prober.generation_prompt
    return OutputFormat(
        thinking=thinking,
        before_answer=before_answer.lstrip() if has_header else "",
        leading_whitespace=get_leading_whitespace(before_thinking) if has_thinking and before_thinking.strip() else "",
    )


def _find_prompt_opener(prober: Prober, closer: str) -> str:
    """Return the end of the generation prompt that opens the thinking section."""
    header = prober.render_messages(Message("assistant", ANSWER, THINKING)).partition(THINKING)[0]
    extra_text = prober.generation_prompt.removeprefix(header).strip()
    if extra_text and closer not in extra_text:
        return extra_text
    tag_starts = [tag.start() for tag in TAG.finditer(header)][-max(len(TAG.findall(closer)), 1) :]
    return header[tag_starts[0] :].strip() if tag_starts else ""


def _render_calls(prober: Prober, output_format: OutputFormat) -> str:
    """Return the rendering of two probe calls, or else of one, from after the thinking. Return "" if there is none."""
    for count in (2, 1):
        text = prober.render_reply(Message("assistant", tool_calls=CALLS[:count]))
        head, name, rest = text.partition(CALLS[0].name)
        if rest.count("qqmore") == count:
            return (head.rpartition(output_format.thinking.closer)[2] if output_format.thinking else head) + name + rest
    return ""


def _add_call_format(prober: Prober, output_format: OutputFormat, known: ToolCallFormat | None) -> OutputFormat:
    text = _render_calls(prober, output_format)
    if not text:
        return replace(output_format, tool_calls=known)
    # A tag that also occurs inside an output cannot end the turn.
    thinking = output_format.thinking
    inner_text = text.rpartition("qqmore")[0] + output_format.before_answer + (thinking.closer if thinking else "")
    end_tags = [tag for tag in TAG.findall(prober.final_turn_end + prober.inner_turn_end) if tag not in inner_text]
    # One that only follows an answer, and never a call, closes the answer.
    end_tags = [tag for tag in end_tags if tag in text.rpartition("qqmore")[2]] or end_tags
    after_answer = _cut_at_first(prober.final_turn_end, end_tags) if TAG.match(prober.final_turn_end) else ""
    output_format = replace(output_format, after_answer=after_answer.strip())
    text, end_tokens = _remove_turn_end(text, prober.final_turn_end, output_format.after_answer, end_tags)
    follows_answer = bool(output_format.before_answer) and text.startswith(output_format.before_answer)
    if follows_answer:  # the template renders the empty answer too
        text = text.removeprefix(output_format.before_answer)
        text = text.removeprefix(get_common_prefix(text, output_format.after_answer))
    inferred = infer_call_format(text)
    if inferred is None:
        is_parsed = known and OutputParser(OutputFormat(tool_calls=known), TOOLS).finish(text).tool_calls
        return replace(output_format, tool_calls=known if is_parsed else None, has_unknown_calls=not is_parsed)
    whitespace = _find_whitespace_without_thinking(prober) or inferred.leading_whitespace
    inferred = replace(inferred, end_tokens=end_tokens, leading_whitespace=whitespace)
    if isinstance(inferred.arguments, TaggedArguments) and _uses_cdata(prober):
        inferred = replace(inferred, arguments=replace(inferred.arguments, has_cdata=True))
    if known and inferred.trigger.startswith(known.trigger):
        inferred = replace(inferred, trigger=known.trigger, preamble=known.preamble)
        inferred = replace(inferred, end_tokens=tuple(dict.fromkeys(known.end_tokens + end_tokens)))
        if CALL_ID in inferred.before_arguments + inferred.after_arguments and CALL_ID not in known.before_arguments:
            output_format = replace(output_format, other_call_formats=(known,))  # models often omit the id
    if output_format.after_answer.startswith(inferred.trigger) and not output_format.before_answer:
        inferred = replace(inferred, trigger=(inferred.opener + inferred.before_name).partition("{")[0].rstrip())
    output_format = replace(output_format, tool_calls=inferred)
    if output_format.before_answer and (follows_answer or output_format.before_answer.startswith(inferred.trigger)):
        return replace(output_format, requires_header=True, before_calls=_find_text_before_calls(prober, inferred))
    # With neither a trigger nor a header, a call could not be told from an answer.
    return output_format if inferred.trigger else replace(output_format, tool_calls=known)


def _find_whitespace_without_thinking(prober: Prober) -> str:
    """Return the whitespace between the generation prompt and a call if thinking is off."""
    header = prober.render_messages(think=False)
    text = prober.render_messages(Message("assistant", tool_calls=CALLS[:1]), think=False)
    return get_leading_whitespace(text.removeprefix(header)) if text.startswith(header) else ""


def _uses_cdata(prober: Prober) -> bool:
    call = ToolCall(CALLS[0].name, {"qqkey": "<qqtext>"}, CALLS[0].id)
    return "<![CDATA[<qqtext>]]>" in prober.render_reply(Message("assistant", tool_calls=(call,)))


def _remove_turn_end(text: str, turn_end: str, after_answer: str, end_tags: list[str]) -> tuple[str, tuple[str, ...]]:
    """Return the calls in `text` without the end of the turn, and that end if it differs from an answer's."""
    calls, last_value, tail = text.rpartition("qqmore")
    kept = _cut_at_first(tail, [*end_tags, turn_end.removeprefix(after_answer).strip()])
    last_tags = TAG.findall(tail)[-1:]
    if kept == tail and turn_end and last_tags and not tail.rstrip().endswith(turn_end):
        return calls + last_value + tail.rpartition(last_tags[0])[0], tuple(last_tags)
    return calls + last_value + kept, ()


def _cut_at_first(text: str, markers: list[str]) -> str:
    for marker in filter(None, markers):
        text = text.partition(marker)[0]
    return text


def _find_text_before_calls(prober: Prober, call_format: ToolCallFormat) -> str:
    text = prober.render_reply(Message("assistant", ANSWER, tool_calls=CALLS[:1]))
    between = text.partition(ANSWER)[2].partition(CALLS[0].name)[0]
    between = between.removesuffix(call_format.opener + call_format.before_name)
    return (between or call_format.separator or "").strip()
