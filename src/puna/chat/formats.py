"""Each model family's thinking and tool-call syntax, used by both the output parser and the tool-call grammar."""

from dataclasses import dataclass, replace

# Placeholders in the text of a format. They are private-use characters, which no template contains.
CALL_ID = "\ue000"  # a call's id or index, or another word that the model chooses and puna discards
TOOL_NAME = "\ue001"  # a repetition of the tool's name
CALL_ID_PATTERN = "[A-Za-z0-9_-]{1,40}"


@dataclass(frozen=True)
class JsonArguments:
    """One JSON object."""

    is_indented: bool = False


@dataclass(frozen=True)
class PythonArguments:
    """The keyword arguments of a Python call, whose values are literals."""


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument is `before_key` KEY `before_text` TEXT `after_value`, with no escapes.

    A value that is not a string is written as JSON, after `before_json`.
    """

    before_key: str
    before_text: str
    before_json: str
    after_value: str
    has_python_values: bool = False  # such a value may be a Python literal instead
    has_cdata: bool = False  # TEXT may be wrapped in an XML CDATA section


@dataclass(frozen=True)
class QuotedArguments:
    """A JSON-like object with no whitespace, unquoted keys, and unescaped strings delimited by `quote`."""

    quote: str


type ArgumentFormat = JsonArguments | PythonArguments | TaggedArguments | QuotedArguments


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """The tool calls of an output are `opener` CALL (`separator` CALL)* `closer`.

    A CALL is `before_name` NAME `before_arguments` ARGUMENTS `after_arguments`. Any of these may contain control
    tokens. `trigger` is the prefix of `opener + before_name` that signals the start of the calls.
    """

    trigger: str
    triggers_anywhere: bool = True  # if false, the trigger is ordinary text and matches only at the start of content
    opener: str = ""
    before_name: str
    before_arguments: str
    arguments: ArgumentFormat = JsonArguments()
    after_arguments: str
    separator: str | None = ""  # None: the format has no parallel calls
    closer: str = ""
    preamble: str = ""  # an optional marker before the trigger
    end_tokens: tuple[str, ...] = ()  # additional end-of-turn tokens
    leading_whitespace: str = ""  # optional, before the calls
    trailing_whitespace: str = ""  # optional, after the calls


@dataclass(frozen=True)
class ThinkingFormat:
    opener: str
    closer: str
    answer_tags: tuple[str, str] | None = None  # optional tags around the content that follows thinking


@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    """An output is optional thinking, then either `before_answer` and content, or tool calls.

    Whitespace may separate the sections.
    """

    thinking: ThinkingFormat | None = None
    starts_in_thinking: bool = False  # the prompt has already opened the thinking section
    is_continuation: bool = False  # the prompt ends mid-message, so leading whitespace is significant
    before_answer: str = ""
    after_answer: str = ""  # markup between the content and the token that ends the turn
    leading_whitespace: str = ""  # optional, before the thinking section or `before_answer`
    tool_calls: ToolCallFormat | None = None
    other_call_formats: tuple[ToolCallFormat, ...] = ()  # more spellings, which parse as `tool_calls` does
    has_unknown_calls: bool = False  # the template renders calls in a notation that no `ArgumentFormat` describes
    requires_header: bool = False  # calls have no trigger: they are whatever does not start with `before_answer`
    before_calls: str = ""  # with `requires_header`, the text between content and calls
    uses_channels: bool = False  # gpt-oss's harmony format, whose sections vary in order and header syntax


HERMES = ToolCallFormat(
    trigger="<tool_call>",
    before_name='<tool_call>\n{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator="\n",
)
QWEN_XML = replace(
    HERMES,
    before_name="<tool_call>\n<function=",
    before_arguments=">\n",
    arguments=TaggedArguments("<parameter=", ">\n", ">\n", "\n</parameter>\n"),
    after_arguments="</function>\n</tool_call>",
)
GLM = replace(
    HERMES,
    before_name="<tool_call>",
    before_arguments="",
    arguments=TaggedArguments("<arg_key>", "</arg_key><arg_value>", "</arg_key><arg_value>", "</arg_value>"),
    after_arguments="</tool_call>",
    separator="",
    end_tokens=("<|observation|>",),
)
LLAMA3 = ToolCallFormat(
    trigger='{"name"',
    triggers_anywhere=False,
    before_name='{"name": "',
    before_arguments='", "parameters": ',
    after_arguments="}",
    separator=None,
    preamble="<|python_tag|>",
    end_tokens=("<|eom_id|>",),
)
MISTRAL_LIST = ToolCallFormat(
    trigger="[TOOL_CALLS]",
    opener="[TOOL_CALLS][",
    before_name='{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}",
    separator=", ",
    closer="]",
)
GRANITE = replace(MISTRAL_LIST, trigger="<|tool_call|>", opener="<|tool_call|>[")
MISTRAL = ToolCallFormat(
    trigger="[TOOL_CALLS]", before_name="[TOOL_CALLS]", before_arguments="[ARGS]", after_arguments=""
)
GEMMA4 = ToolCallFormat(
    trigger="<|tool_call>",
    before_name="<|tool_call>call:",
    before_arguments="",
    arguments=QuotedArguments('<|"|>'),
    after_arguments="<tool_call|>",
    end_tokens=("<|tool_response>",),
)
FUNCTION_GEMMA = replace(
    GEMMA4,
    trigger="<start_function_call>",
    before_name="<start_function_call>call:",
    arguments=QuotedArguments("<escape>"),
    after_arguments="<end_function_call>",
    end_tokens=("<start_function_response>",),
)
DEEPSEEK_V31 = ToolCallFormat(
    trigger="<｜tool▁calls▁begin｜>",
    opener="<｜tool▁calls▁begin｜>",
    before_name="<｜tool▁call▁begin｜>",
    before_arguments="<｜tool▁sep｜>",
    after_arguments="<｜tool▁call▁end｜>",
    closer="<｜tool▁calls▁end｜>",
)
DEEPSEEK_R1 = replace(
    DEEPSEEK_V31,
    before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    before_arguments="\n```json\n",
    after_arguments="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
DEEPSEEK_V32 = ToolCallFormat(
    trigger="<｜DSML｜function_calls>",
    opener="<｜DSML｜function_calls>\n",
    before_name='<｜DSML｜invoke name="',
    before_arguments='">\n',
    arguments=TaggedArguments(
        '<｜DSML｜parameter name="', '" string="true">', '" string="false">', "</｜DSML｜parameter>\n"
    ),
    after_arguments="</｜DSML｜invoke>\n",
    closer="</｜DSML｜function_calls>",
)
DEEPSEEK_V4 = replace(
    DEEPSEEK_V32, trigger="<｜DSML｜tool_calls>", opener="<｜DSML｜tool_calls>\n", closer="</｜DSML｜tool_calls>"
)
KIMI = ToolCallFormat(
    trigger="<|tool_calls_section_begin|>",
    opener="<|tool_calls_section_begin|>",
    before_name="<|tool_call_begin|>functions.",
    before_arguments=f":{CALL_ID}<|tool_call_argument_begin|>",
    after_arguments="<|tool_call_end|>",
    closer="<|tool_calls_section_end|>",
)
LFM = ToolCallFormat(
    trigger="<|tool_call_start|>",
    opener="<|tool_call_start|>[",
    before_name="",
    before_arguments="(",
    arguments=PythonArguments(),
    after_arguments=")",
    separator=", ",
    closer="]<|tool_call_end|>",
)

THINK = ThinkingFormat("<think>", "</think>")
MISTRAL_THINK = ThinkingFormat("[THINK]", "[/THINK]")
GRANITE_THINK = replace(THINK, answer_tags=("<response>", "</response>"))
COHERE_THINK = ThinkingFormat("<|START_THINKING|>", "<|END_THINKING|>")
GEMMA4_THINK = ThinkingFormat("<|channel>thought", "<channel|>")

HARMONY = OutputFormat(
    thinking=ThinkingFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    before_answer="<|channel|>final<|message|>",
    tool_calls=ToolCallFormat(
        trigger="<|channel|>commentary to=",
        before_name="<|channel|>commentary to=functions.",
        before_arguments=" <|constrain|>json<|message|>",
        after_arguments="",
        separator=None,
        end_tokens=("<|call|>", "<|return|>"),
    ),
    uses_channels=True,
)
