"""Fuzz targets for the parsers of templates, grammars, pickles, vocabularies, manifests and model output."""

import json
import struct
from functools import cache

from puna.chat import OutputParser, formats
from puna.chat.conversation import Conversation
from puna.chat.go.template import GoTemplate
from puna.engine.structured_output.gbnf import parse_gbnf
from puna.engine.structured_output.gbnf_to_lark import convert_gbnf_to_lark
from puna.engine.structured_output.match_length import summarize_lark
from puna.formats.pytorch import read_pytorch
from puna.protocol import Message, ToolCall
from puna.store.manifest import MediaType, parse_manifest
from puna.store.manifest_list import MANIFEST_LIST_TYPE, encode_manifest_list, is_manifest_list, parse_manifest_list
from puna.tokenizer import Tokenizer
from puna.tokenizer.sentencepiece import read_sentencepiece
from puna.tools.tensor_scan import scan_tensor

_PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "options": {"type": ["object", "null"]}}
_TOOLS = ({"type": "function", "function": {"name": "get_weather", "parameters": {"properties": _PROPERTIES}}},)
_CALL_FORMATS = [value for value in vars(formats).values() if isinstance(value, formats.ToolCallFormat)]
_OUTPUT_FORMATS = [
    formats.HARMONY,
    *(formats.OutputFormat(thinking=formats.THINK, tool_calls=call_format) for call_format in _CALL_FORMATS),
]


def read_go_template(data, directory):
    messages = (
        Message(role="system", content="Be brief."),
        Message(role="user", content="Weather in Zürich?"),
        Message(role="assistant", content="", tool_calls=(ToolCall(name="get_weather", arguments={"days": 2}),)),
        Message(role="tool", content="Sunny"),
    )
    GoTemplate(data.decode(errors="replace")).render(Conversation(messages, _TOOLS, think=True))


def make_go_template_seeds(directory):
    return [
        b"{{ if .System }}<s>{{ .System }}{{ else if not .Think }}-{{ end }}{{ .Prompt }}{{/* c */}}{{ .Response }}",
        b"{{- range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        b'{{ if and $last (ne .Role "user") }}{{ break }}{{ end }}{{ printf "%5d %q %v %.2f" $i .Content . 1.5 }}'
        b"{{ range .ToolCalls }}{{ .Function.Arguments }}{{ continue }}{{ end }}{{ end -}}",
        b'{{ define "t" }}{{ . | json }}{{ end }}{{ with index .Tools 0 }}{{ template "t" .Function }}{{ end }}'
        b"{{ range 3 }}{{ print . 'a' 0x1F `raw` \"\\u00e9\\n\" }}{{ end }}{{ len .Messages | lt 1 }}{{ currentDate }}",
    ]


@cache
def _build_tokenizer():
    return Tokenizer(read_sentencepiece(make_sentencepiece_seeds(None)[0], "seed"))


def read_gbnf(data, directory):
    summarize_lark(convert_gbnf_to_lark(parse_gbnf(data.decode(errors="replace"), _build_tokenizer())))


def make_gbnf_seeds(directory):
    return [
        b'root ::= item ("," ws item)* # list\nitem ::= "[" root? "]" | [0-9]+ "0" | "\\u00e9"{2,5}\nws ::= [ \\t\\n]*',
        b'root ::= <s> !</s>{1,} <[1]> . [^"\\x00-\\x1f\\U0001F600] ( | "a"{3})',
    ]


def read_lark(data, directory):
    summarize_lark(data.decode(errors="replace"))


def make_lark_seeds(directory):
    schema = {"required": ["a"], "properties": {"a": {"$ref": "#/$defs/b"}}, "anyOf": [{"enum": ["x"]}, {"const": "y"}]}
    schema["$defs"] = {"b": {"minItems": 2, "items": {"pattern": "^a{2}$", "minLength": 1}, "allOf": [True]}}
    return [
        b'start[capture="x"]: [A] "b"{2,3} <|end|> rule~2..4 // c\nA: /(?x:[a]{3}|b)+?/i & ~"a"\n'
        b"rule: (start | A)* %json " + json.dumps(schema).encode()
    ]


def read_pickle(data, directory):
    (directory / "input").write_bytes(data)
    for name, tensor in read_pytorch(directory / "input").items():
        scan_tensor(name, tensor, None)


def make_pickle_seeds(directory):
    """Return the legacy `torch.save` format of one 2x2 tensor. A zip's offsets would rarely survive a mutation."""

    def encode_text(text):
        return b"X" + struct.pack("<I", len(text)) + text

    storage = b"(" + encode_text(b"storage") + b"ctorch\nFloatStorage\n" + encode_text(b"0") + encode_text(b"cpu")
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\x04NtQK\x00K\x02K\x02\x86K\x02K\x01\x86\x89}tR"
    state = b"ccollections\nOrderedDict\nq\x00)R(" + encode_text(b"up.weight") + tensor + b"u"
    magic = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
    pickles = [magic, b"M\xe9\x03", b"}", state, b"]" + encode_text(b"0") + b"a"]
    return [b"".join(b"\x80\x02" + body + b"." for body in pickles) + struct.pack("<Q4f", 4, 1, 2, 3, 4)]


def read_sentencepiece_model(data, directory):
    tokenizer = Tokenizer(read_sentencepiece(data, "input"))
    tokenizer.decode(tokenizer.encode("ab é<s>", special=True))


def make_sentencepiece_seeds(directory):
    def encode_field(number, payload):
        return bytes([number << 3 | 2, len(payload)]) + payload

    token_types = {"<unk>": 2, "<s>": 3, "</s>": 3, "<0xC3>": 6, "▁": 1, "a": 1, "b": 1, "ab": 1, "▁ab": 1, "<u>": 4}
    pieces = b"".join(
        encode_field(1, encode_field(1, text.encode()) + struct.pack("<BfBB", 0x15, -index, 0x18, token_type))
        for index, (text, token_type) in enumerate(token_types.items())
    )
    normalizer = encode_field(3, encode_field(2, b"") + b"\x18\x01\x20\x00")
    return [pieces + encode_field(2, bytes([0x18, model_type])) + normalizer for model_type in (2, 1)]


def read_manifest(data, directory):
    if is_manifest_list(data):
        encode_manifest_list(parse_manifest_list(data, "input"))
        return
    manifest = parse_manifest(data, "input")
    assert sum(layer.size for layer in manifest.blobs) <= manifest.size
    assert all(isinstance(layer.label, str) for layer in manifest.blobs)


def make_manifest_seeds(directory):
    layer = {"mediaType": MediaType.FILE, "digest": "sha256:" + "a" * 64, "size": 1, "name": "config.json", "from": "x"}
    manifest = {"schemaVersion": 2, "config": layer | {"mediaType": MediaType.CONFIG}, "layers": [layer]}
    children = [manifest | {"runner": "ggml"}, {"digest": "sha256-" + "b" * 64, "runner": "mlx"}]
    return [
        json.dumps(value).encode() for value in (manifest, {"mediaType": MANIFEST_LIST_TYPE, "manifests": children})
    ]


def read_reply(data, directory):
    """The first byte selects the output format. Streaming must give the same result as parsing the whole text."""
    output_format = _OUTPUT_FORMATS[sum(data[:1]) % len(_OUTPUT_FORMATS)]
    text = data[1:].decode(errors="replace")
    expected = OutputParser(output_format, _TOOLS).finish(text)
    parser = OutputParser(output_format, _TOOLS)
    deltas = [*(parser.feed(text[start : start + 3]) for start in range(0, len(text), 3)), parser.finish()]
    assert "".join(delta.content for delta in deltas) == expected.content
    assert "".join(delta.thinking for delta in deltas) == expected.thinking
    assert [call.name for delta in deltas for call in delta.tool_calls] == [call.name for call in expected.tool_calls]


def make_reply_seeds(directory):
    texts = [
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary to=functions.get_weather "
        '<|constrain|>json<|message|>{"days": 2}<|call|>',
        *(f"<think>Hm</think>\n{_format_call(call_format)}" for call_format in _CALL_FORMATS),
    ]
    return [bytes([index]) + text.encode() for index, text in enumerate(texts)]


def _format_call(call_format):
    options = '{"a": [1.5e3, null, "\\u00e9"]}'
    match call_format.arguments:
        case formats.TaggedArguments(before_key, before_text, before_json, after_value):
            arguments = f"{before_key}city{before_text}Zürich{after_value}"
            arguments += f"{before_key}options{before_json}{options}{after_value}"
        case formats.QuotedArguments(quote):
            arguments = f"{{city:{quote}Zürich{quote},options:{{a:[1.5,null]}}}}"
        case _:
            arguments = options
    header = f"{call_format.opener}{call_format.before_name}get_weather{call_format.before_arguments}"
    return f"{header}{arguments}{call_format.after_arguments}{call_format.closer}"
