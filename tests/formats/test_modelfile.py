"""The Modelfile grammar."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from puna.errors import RequestError
from puna.formats.modelfile import MAX_BYTES, Modelfile, format_modelfile, parse_modelfile, read_modelfile
from puna.protocol import Message, Options
from puna.store import ResolvedModel

FULL_MODELFILE = '''# A comment
FROM base
ADAPTER lora
TEMPLATE """{{ .System }}
 "quoted" # kept
"""
SYSTEM first
SYSTEM " Sé\u00a0breve "
PARAMETER temperature 0
PARAMETER top_k 5
PARAMETER  top_k\t7
PARAMETER use_mmap false
PARAMETER stop "<|end|>"
PARAMETER stop a\\n # kept
MESSAGE user Hi
MESSAGE assistant """Hello,
you"""
LICENSE one
LICENSE two
REQUIRES 0.14.0'''
EXPECTED = Modelfile(
    sources=("base",),
    adapters=("lora",),
    template='{{ .System }}\n "quoted" # kept\n',
    system=" Sé\u00a0breve ",
    parameters=Options(temperature=0, top_k=7, use_mmap=False, stop=("<|end|>", "a\\n # kept")),
    messages=(Message("user", "Hi"), Message("assistant", "Hello,\nyou")),
    licenses=("one", "two"),
    requires="0.14.0",
)


def parse_without_warnings(source):
    return structs.replace(parse_modelfile(source), warnings=())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encoding_and_line_endings_are_normalized(encoding, newline):
    assert parse_without_warnings(FULL_MODELFILE.replace("\n", newline).encode(encoding)) == EXPECTED


def test_keywords_are_case_insensitive():
    text = re.sub(r"(?m)^((PARAMETER|MESSAGE) +\w+|[A-Z]{4,})", lambda match: match[0].swapcase(), FULL_MODELFILE)
    assert "parameter TOP_K" in text and parse_without_warnings(text) == EXPECTED


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("FORM x", "'FORM' is not an instruction"),
        ("SYSTEM", "SYSTEM needs a value"),
        ('SYSTEM """open\nmore', "unexpected EOF"),
        ("PARAMETER temprature 1", "unknown parameter 'temprature'. Did you mean temperature?"),
        ("PARAMETER top_k 0.5", "top_k takes a whole number"),
        ("PARAMETER top_p nan", "top_p takes a number"),
        ("PARAMETER top_p 0.5 # low", "A comment needs a line of its own"),
        (f"PARAMETER seed {'9' * 5000}", "seed takes a whole number"),
        ("MESSAGE robot Hi", "not 'robot'"),
        ("REQUIRES soon", "REQUIRES takes a version"),
        ('FROM ""', "FROM needs a path"),
        ("SYSTEM caf\udce9", "not UTF-8"),
    ],
    ids=lambda value: value[:20],
)
def test_error_reports_line_number(line, message):
    with pytest.raises(RequestError, match=rf"^Modelfile \(line 4\): .*{re.escape(message)}"):
        parse_modelfile(f'FROM base\r\nLICENSE "two\nlines"\n{line}\n'.encode(errors="surrogateescape"))


def test_missing_from_and_oversized_file_are_rejected():
    with pytest.raises(RequestError, match="no FROM line"):
        parse_modelfile("SYSTEM x")
    with pytest.raises(RequestError, match="over the limit"):
        parse_modelfile(bytes(MAX_BYTES + 1))


def test_deprecated_parameter_is_dropped_with_warning():
    modelfile = parse_modelfile("FROM base\nPARAMETER mirostat 1")
    assert (
        modelfile.parameters == Options() and "(line 2): the parameter mirostat is deprecated" in modelfile.warnings[0]
    )


def test_paths_are_relative_to_modelfile(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "my models/lora").mkdir(parents=True)
    path = tmp_path / "Modelfile"
    path.write_text('FROM "my models"\nFROM team/model\nFROM ~/x\nADAPTER .\\my models\\lora\nDRAFT ./missing')

    modelfile = read_modelfile(path)
    assert modelfile.sources == (str(tmp_path / "my models"), "team/model", str(tmp_path / "home/x"))
    assert (modelfile.adapters, modelfile.draft) == ((str(tmp_path / "my models/lora"),), str(tmp_path / "missing"))


def test_modelfile_overrides_base_model():
    base = ResolvedModel(
        name="base",
        weights="w",
        system="kept",
        renderer="qwen3.5",
        parser="qwen3.5",
        licenses=("one",),
        parameters=Options(top_k=1, seed=2, stop=("a", "b")),
    )
    applied = base.apply_modelfile(
        parse_modelfile('FROM base\nSYSTEM ""\nPARAMETER seed 0\nPARAMETER stop c\nLICENSE two')
    )
    assert (applied.system, applied.licenses, applied.renderer) == ("kept", ("one", "two"), "qwen3.5")
    assert applied.parameters == Options(top_k=1, seed=0, stop=("c",))

    applied = base.apply_modelfile(parse_modelfile("FROM base\nTEMPLATE mine"))
    assert (applied.template, applied.renderer, applied.parser) == ("mine", "", "")


TEXTS = st.lists(
    st.sampled_from(['"', '"""', "\n", " ", "a", "#", "\\", "\u2028", "FROM x"]), min_size=1, max_size=8
).map("".join)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(TEXTS)
def test_formatted_text_round_trips_without_injection(text):
    modelfile = Modelfile(sources=("base",), system=text, parameters=Options(top_p=1e-7, stop=(text,)))
    formatted = format_modelfile(modelfile)
    parsed = parse_without_warnings(formatted)

    assert parsed.sources == ("base",)
    # The grammar cannot hold a line that ends in three quotes, and the output then says what it changed.
    assert parsed == modelfile or (formatted.count("a backslash was put") == 2 and re.search(r'"""\s*\n', text))


@pytest.mark.parametrize(
    ("lines", "expected_warning"),
    [
        ('PARAMETER stop "<a>" # the end\nPARAMETER stop "<b>"', "includes the line 'PARAMETER stop"),
        ('SYSTEM """Be brief.\nTEMPLATE """{{ .Prompt }}"""', "includes the line 'TEMPLATE"),
        ("PARAMETER stop '<a>'", "the literal text '<a>'"),
        ("PARAMETER stop \u201c<a>\u201d", "the literal text \u201c<a>\u201d"),
        ('PARAMETER stop ["<a>"]', 'the literal text ["<a>"]'),
        ('PARAMETER stop "<a>", "<b>"', 'the literal text <a>", "<b>'),
        ("PARAMETER stop <a> # the end", "the literal text <a> # the end"),
        (r'PARAMETER stop "\nUser:"', r"the literal text \nUser:"),
    ],
)
def test_suspicious_value_gets_warning(lines, expected_warning):
    (warning,) = parse_modelfile(f"FROM a\n{lines}").warnings
    assert warning.startswith("Modelfile (line 2)")
    assert expected_warning in warning


def test_usual_values_get_no_warning():
    stops = "".join(f"PARAMETER stop {stop}\n" for stop in ("[INST]", '"### User:"', "</s>", '"\nQ:"', "'''", "#"))
    assert parse_modelfile(f'FROM a\n{stops}SYSTEM """Write SQL:\nSELECT a\nFROM b\nSYSTEM RULES"""').warnings == ()
