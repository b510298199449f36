# ruff: noqa: E501 - a template reads best on one line
"""Go templates. The expected outputs are also checked against Ollama, if it is installed."""

import hashlib
import json
from contextlib import suppress
from datetime import date

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puna.chat import TemplateError, TemplateSources, detect_capabilities, render_budget, validate_template
from puna.chat.conversation import Conversation
from puna.chat.derive_go import derive_go_template
from puna.chat.go.template import GoTemplate
from puna.protocol import Message, ToolCall
from tests.chat.samples import ANSWER, FOLLOW_UP, QUESTION, SYSTEM, make_tool, render_with_transformers, to_dict
from tests.support.processes import find_free_port, run_process

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}

LANGUAGE_CASES = [
    ("a  {{- 1 -}} \n b {{-3}} {{- /* }} */ -}} c{{/* x */}} d", "a1b -3c d"),
    (r'{{ "a\t\"\u00e9\x41\101\\" }}{{ `b\n` }}{{ "}}" }}', 'a\t"éAA\\b\\n}}'),
    ("{{ 'a' }} {{ '\\n' }} {{ 0x10 }} {{ 010 }} {{ 1_000 }} {{ 1.50 }} {{ 1e3 }} {{ true }}", "97 10 16 8 1000 1.5 1000 true"),
    ("{{ 1e21 }} {{ 0.00001 }} {{ 0.0001 }} {{ 123456789.5 }}", "1e+21 1e-05 0.0001 1.234567895e+08"),
    ("{{ .Missing }}|{{ if .Missing }}y{{ else }}n{{ end }}|{{ eq .Missing 1 }}", "<no value>|n|false"),
    ('{{ and 1 "" 2 }}|{{ and 1 2 }}|{{ or 0 "" "x" }}|{{ or 0 "" }}|{{ not 0 }}', "|2|x||true"),
    ("{{ and false (index .Prompt 99) }}{{ or true (index .Prompt 99) }}", "falsetrue"),
    ('{{ eq 1 2 3 1 }} {{ ne "a" "b" }} {{ lt 1 2 }} {{ le 2 2 }} {{ gt "a" "b" }} {{ ge 1 2 }}', "true true true true false false"),
    ("{{ len .Prompt }} {{ slice .Prompt 1 3 }} {{ index .Prompt 1 }} {{ slice .Prompt 3 }}", "6 é 195 llo"),
    ("{{ slice .Prompt 0 2 }}{{ slice .Prompt 2 }} {{ print (slice .Prompt 1 2) (slice .Prompt 2 3) | eq `é` }}", "héllo true"),
    ('{{ print 1 2 "a" 3 true }}|{{ println "a" 1 }}|{{ .Prompt | printf "%s-%s" "x" | len }}', "1 2a3 true|a 1\n|8"),
    ('{{ printf "%5s|%-5s|%.2s|%03d|%x|%x|%t|%c|%%" "a" "b" "héllo" 7 255 "hi" true 233 }}', "    a|b    |hé|007|ff|6869|true|é|%"),
    ('{{ printf "%q %v %.2f %v" "a\\n\\"é\\x01" 3 1.5 nil }}', '"a\\n\\"é\\x01" 3 1.50 <nil>'),
    ('{{ printf "%d %s" "a" }}|{{ printf "x" 1 "b" }}|{{ printf "%s" 1 }}', "%!d(string=a) %!s(MISSING)|x%!(EXTRA int=1, string=b)|%!s(int=1)"),
    ("{{ html `<a&'>` }} {{ js `a'<=` }} {{ urlquery `a b/é` }} {{ json `<é\"` }}", '&lt;a&amp;&#39;&gt; a\\\'\\u003C\\u003D a+b%2F%C3%A9 "\\u003cé\\""'),
    ("{{ $a := 1 }}{{ if true }}{{ $a := 2 }}{{ $a }}{{ end }}{{ $a }}{{ if true }}{{ $a = 3 }}{{ end }}{{ $a }}", "213"),
    ("{{ with .Missing }}a{{ else with $p := .Prompt }}{{ . }}{{ $p }}{{ len $.Prompt }}{{ end }}", "héllohéllo6"),
    ("{{ if false }}a{{ else if 0 }}b{{ else if $x := 5 }}{{ $x }}{{ else }}d{{ end }}", "5"),
    ("{{ range 5 }}{{ if eq . 1 }}{{ continue }}{{ else if eq . 3 }}{{ break }}{{ end }}{{ . }}{{ end }}", "02"),
    ("{{ range 0 }}a{{ else }}none{{ end }}{{ range .Missing }}a{{ else }}!{{ end }}", "none!"),
    ('{{ define "x" }}[{{ . }}{{ $ }}]{{ end }}{{ template "x" 1 }}{{ block "y" 2 }}({{ . }}){{ end }}', "[11](2)"),
    ("{{ len\n  .Prompt }}{{ ($).Prompt }}{{ (1) }}{{ .Think }}{{ .IsThinkSet }}", "6héllo1falsefalse"),
]  # fmt: skip

CHAT_CASES = [
    ("<{{.System}}|{{.Prompt}}|{{.Response}}>", "s u a u", "<s0|u1|a2><|u3|"),
    ("<{{.System}}|{{.Prompt}}|{{.Response}}>", "u u a", "<|u0\n\nu1|a2"),
    ("<{{.System}}|{{.Prompt}}|{{.Response}}>", "u s u", "<|u0|><s1|u2|"),
    ("<{{.System}}|{{.Prompt}}|{{.Response}}>", "u a t u", "<|u0|a1><|u3|"),
    ("Q: {{ .Prompt }} A: ", "u a u", "Q: u0 A: a1Q: u2 A: "),
    ("{{.Prompt}}>{{ if .Response }}[{{ .Response }}]{{ end }}.", "u a u", "u0>[a1].u2>"),
    ("{{.Prompt}}>{{ if .Response }}[{{ .Response }}]{{ end }}.", "u a", "u0>[a1"),
    ("{{.Prompt}}>{{ if .Response }}!{{ end }}A:{{ .Response }}.", "u a u", "u0>!A:a1.u2>A:"),
    ("{{ .System }}|{{ range .Messages }}{{ .Role }}={{ .Content }};{{ end }}", "s u s t t", "s0\n\ns2|system=s0;user=u1;system=s2;tool=t3;tool=t4;"),
    ("{{ range $i, $m := .Messages }}{{ $i }}{{ $m.Content }}{{ len (slice $.Messages $i) }}{{ end }}", "u u a u", "0u0\n\nu131a222u31"),
    ("{{ len .Messages }}{{ (index .Messages 1).Content }}{{ .Prompt }}{{ .Response }}", "u a u", "3a1<no value>"),
]  # fmt: skip

PLOT = make_tool(
    "plot", axis={"type": "string", "description": "x<y", "enum": ["p", "q"]}, size={"type": ["integer", "null"]}
)
CALL = ToolCall("plot", {"axis": "p", "size": {"z": 1.5, "a": [1, "é"]}}, "call_1")
TOOL_CASES = [
    ("{{ .Tools }}", json.dumps([PLOT], separators=(",", ":")).replace("<", "\\u003c")),
    ("{{ range .Tools }}{{ json .Function.Parameters.Required }}{{ .Type }}{{ .Function.Parameters.Type }}{{ end }}", '["axis"]functionobject'),
    ("{{ range $k, $v := (index .Tools 0).Function.Parameters.Properties }}{{ $k }}:{{ $v.Type }}{{ $v.Enum }}{{ toTypeScriptType $v }};{{ end }}", "axis:string[p q]string;size:[integer null][]number | null;"),
    ("{{ range (index .Messages 1).ToolCalls }}{{ .ID }}{{ .Function.Name }}{{ .Function.Arguments }}{{ end }}", 'call_1plot{"axis":"p","size":{"a":[1,"é"],"z":1.5}}'),
    ("{{ range (index .Messages 1).ToolCalls }}{{ range $k, $v := .Function.Arguments }}{{ $k }}={{ $v }};{{ end }}{{ end }}", "axis=p;size=map[a:[1 é] z:1.5];"),
    ("{{ with index .Messages 2 }}{{ .ToolName }} {{ .ToolCallID }}{{ end }}", "plot call_1"),
]  # fmt: skip
TOOL_CHAT = (
    Message("user", "u"),
    Message("assistant", tool_calls=(CALL,)),
    Message("tool", "r", "", (), "plot", "call_1"),
)
TOOL_MODE = "{{ if and .Messages .Tools }}{{ end }}"


def build_messages(letters):
    return tuple(Message(ROLES[letter], f"{letter}{index}") for index, letter in enumerate(letters.split()))


def render_go(source, messages=(Message("user", "héllo"),), **overrides):  # noqa: B008
    return GoTemplate(source).render(Conversation(messages, **overrides))


def test_ollama_test_vectors(shared_directory):
    chat = (
        Message("system", "You are a helpful assistant."),
        Message("user", "Hello, how are you?"),
        Message("assistant", "I'm doing great. How can I help you today?"),
        Message("user", "I'd like to show off how chat templating works!"),
    )
    chats = {"user": chat[1:2], "user-assistant-user": chat[1:], "system-user-assistant-user": chat}
    directory = shared_directory / "vectors/templates"
    cases = sorted(directory.glob("testdata/*.gotmpl/*"))
    for case in cases:
        text = render_go((directory / case.parent.name).read_bytes().decode(), chats[case.name])
        if case.parent.stem in ("chatqa", "llama2-chat", "mistral-instruct", "openchat", "vicuna"):
            text = text.removesuffix(" ")

        assert text == case.read_bytes().decode(), case

    assert len(cases) == 60


@pytest.mark.parametrize(("source", "expected"), LANGUAGE_CASES)
def test_go_template_language(source, expected):
    assert render_go(source) == expected


@pytest.mark.parametrize(("source", "letters", "expected"), CHAT_CASES)
def test_turns_and_messages(source, letters, expected):
    assert render_go(source, build_messages(letters)) == expected


@pytest.mark.parametrize(("source", "expected"), TOOL_CASES)
def test_tools_and_calls(source, expected):
    assert render_go(TOOL_MODE + source, TOOL_CHAT, tools=(PLOT,)) == expected


@pytest.fixture(scope="module")
def render_with_ollama(peers_directory, tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    host = f"127.0.0.1:{find_free_port()}"
    environment = {"HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    weights = (peers_directory / "models/smol-135m-q4_k_m.gguf").read_bytes()
    digest = f"sha256:{hashlib.sha256(weights).hexdigest()}"
    with (
        run_process([str(peers_directory / "ollama/bin/ollama"), "serve"], environment, url=f"http://{host}"),
        httpx.Client(base_url=f"http://{host}/api", timeout=300, trust_env=False) as client,
    ):
        client.post(f"/blobs/{digest}", content=weights).raise_for_status()
        client.post("/create", json={"model": "base", "files": {"base.gguf": digest}, "stream": False})

        def render_remotely(source, messages, tools=(), think=None):
            created = client.post("/create", json={"model": "m", "from": "base", "template": source, "stream": False})
            assert created.status_code == 200, created.text
            sent = [to_dict(message) | {"tool_name": message.tool_name} for message in messages]
            body = {"model": "m", "messages": sent, "tools": tools, "think": think, "_debug_render_only": True}
            reply = client.post("/chat", json=body | {"options": {"num_ctx": 1024, "num_thread": 1}}).json()
            return reply["_debug_info"]["rendered_template"] if "_debug_info" in reply else reply

        yield render_remotely
        client.post("/generate", json={"model": "m", "keep_alive": 0})


def test_expected_outputs_match_ollama(render_with_ollama):
    # Ollama drops its functions and definitions in the last turn, so run the cases in an earlier turn.
    turn = (Message("user", "héllo"), Message("assistant", "."), Message("user", "héllo"))
    for table, start, chat in (
        (LANGUAGE_CASES, "{{ .Response }}", (turn,)),
        (TOOL_CASES, TOOL_MODE, (TOOL_CHAT, [PLOT])),
    ):
        sources, expected = zip(*table, strict=True)
        assert tuple(render_with_ollama("§".join([start, *sources]), *chat).split("§")[1:]) == expected
    for source, letters, expected in CHAT_CASES:
        assert render_with_ollama(source, build_messages(letters)) == expected


@pytest.mark.parametrize(
    "name", ["meta-llama-Llama-3.2-3B-Instruct", "Qwen-Qwen3-0.6B", "mistralai-Mistral-Nemo-Instruct-2407"]
)
def test_ollama_renders_a_derived_template_as_transformers_renders_the_original(
    render_with_ollama, real_templates, make_chat, name
):
    chat = make_chat(jinja=real_templates[name])
    messages = (SYSTEM, QUESTION, ANSWER, FOLLOW_UP)
    derived = derive_go_template(chat).template
    for think in (True, False) if "thinking" in chat.capabilities else (None,):
        assert render_with_ollama(derived, messages, think=think) == render_with_transformers(
            real_templates[name], messages, think=think
        )


def test_schema_is_printed_completely_and_in_order():
    schema = {
        "required": ["z"],
        "type": "object",
        "properties": {"z": {"$ref": "#/$defs/Z"}, "a": {"type": "integer", "maximum": 2**60 + 1, "default": 1}},
        "$defs": {"Z": {"anyOf": [{"enum": [2, 1]}, {"type": "array", "items": {"type": "object"}}]}},
    }
    definition = {"type": "function", "function": {"name": "f", "description": "d", "parameters": schema}}
    source = "{{ range .Tools }}{{ . }}\n{{ .Function }}\n{{ .Function.Parameters }}{{ end }}" + TOOL_MODE

    lines = render_go(source, tools=(definition,)).splitlines()

    assert lines == [json.dumps(part, separators=(",", ":")) for part in (definition, definition["function"], schema)]


def test_ollama_functions_work_in_the_last_turn():
    assert (
        render_go("{{ json .Prompt }} {{ currentDate }} {{ lt yesterdayDate currentDate }}")
        == f'"héllo" {date.today()} true'
    )


@pytest.mark.parametrize(
    ("think", "expected"),
    [(None, "false||false"), (False, "false||true"), (True, "true|medium|true"), ("high", "true|high|true")],
)
def test_thinking_variables(think, expected):
    assert render_go("{{ .Think }}|{{ .ThinkLevel }}|{{ .IsThinkSet }}", think=think) == expected


def test_thinking_is_stripped_from_previous_turns():
    messages = (Message("user", "q"), Message("assistant", "<think>x</think>\na"), Message("user", "<think>y</think>"))

    assert (
        render_go("{{ range .Messages }}{{ .Content }}|{{ end }}</think>", messages) == "q|a|<think>y</think>|</think>"
    )


def test_template_with_suffix_supports_infill(make_chat):
    source = "{{ if .Suffix }}<|pre|>{{ .Prompt }}<|suf|>{{ .Suffix }}<|mid|>{{ else }}{{ .Prompt }}{{ end }}"

    assert detect_capabilities(TemplateSources(go=source)) == ("insert",)
    assert make_chat(go=source).render_infill("def f(", "):").text == "<|pre|>def f(<|suf|>):<|mid|>"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a\n{{ if .X }}\nb", "line 2: {{if}} has no {{end}}"),
        ("\n\n{{ end }}", "line 3: unexpected {{end}}"),
        ("{{ .Prompt", "expected }} but found 'the end'"),
        ("{{ }}", "expected a value"),
        ("{{ (len .X }}", "not closed"),
        ("{{ .X) }}", "expected }}"),
        ("{{ .X | }}", "expected a value"),
        ("{{/* a\n*/}}{{ upper .X }}", 'line 2: function "upper" not defined'),
        ("{{ if 1 }}{{ $a := 1 }}{{ end }}{{ $a }}", 'undefined variable "$a"'),
        ("{{ $a, $b := 1 }}", "too many variables"),
        ("{{ break }}", "outside {{range}}"),
        ('{{ "\\q" }}', "malformed quoted text"),
        ("{{ 12ab }}", "malformed number"),
        ("{% for m in messages %}{{ m['content'] }}", "template error: line 1"),
        ("{{ if 1 }}" * 200, "nested more than 100 deep"),
        ("{{ " + "(" * 5000, "template error"),
        ("x" * 300_000, "at most 262,144 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_syntax_error_reports_its_line(source, message):
    with pytest.raises(TemplateError) as exc_info:
        validate_template(source)

    assert message in str(exc_info.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{{ range .Messages }}{{ .Text }}{{ end }}", "line 2: can't evaluate field Text in type Message"),
        ("{{ index .Messages 4 }}", "index out of range: 4"),
        ("{{ slice .Prompt 3 2 }}", "index out of range"),
        ('{{ eq 1 "1" }}', "cannot compare int with string"),
        ("{{ len 1 2 }}", "wrong number of arguments for len"),
        ('{{ template "none" }}', 'template "none" not defined'),
        ('{{ define "a" }}{{ template "a" }}{{ end }}{{ template "a" }}', "nested too deeply"),
        ("{{ range 1000000000000 }}{{ end }}", "ran for more than"),
        ("{{ range 100000 }}" + "x" * 1000 + "{{ end }}", "wrote more than"),
        ('{{ $a := "x" }}{{ range 64 }}{{ $a = print $a $a }}{{ end }}', "wrote more than"),
        ('{{ $a := "\\\\" }}{{ range 64 }}{{ $a = json $a }}{{ end }}', "wrote more than"),
    ],
    ids=lambda value: value[:30],
)
def test_execution_error_or_exceeded_budget_is_a_request_error(source, message, monkeypatch):
    monkeypatch.setattr(render_budget, "TIMEOUT_SECONDS", 0.3)

    with pytest.raises(TemplateError) as exc_info:
        render_go(source)

    assert message in str(exc_info.value)


WORDS = "{{ }} {{- -}} if else end range with define template block break $a $ := = , | ( ) . .Messages .Role .Tools"
WORDS += ' .Prompt 0 1 -1 1.5 "x" "%5.2v%d" `y` nil true and eq lt len index slice print printf json toTypeScriptType'


@settings(max_examples=600, derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(st.sampled_from(WORDS.split()), max_size=5).map(" ".join), max_size=3))
def test_no_template_raises_anything_but_a_template_error(actions):
    with suppress(TemplateError):
        assert isinstance(
            render_go("".join(f"{{{{ {action} }}}}" for action in actions), TOOL_CHAT, tools=(PLOT,)), str
        )
