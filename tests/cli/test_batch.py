"""`puna batch`: input formats, error records, resumption, and the protection of an existing output file."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import puna
from puna.cli.commands.batch import command
from puna.cli.commands.run import SamplingFlags
from puna.errors import PunaError
from puna.server.batch.input_file import read_input_lines
from puna.server.batch.output_file import open_output_file
from tests.support.processes import PUNA_COMMAND, run_process
from tests.support.server import wait_until
from tests.support.tiny import write_tiny_directory

MESSAGES = [{"role": "user", "content": "the thin line"}]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return write_tiny_directory(tmp_path_factory.mktemp("batch") / "tiny")


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_input(*values):
    """A bytes value is written as it is, and any other as JSON."""
    lines = [value if isinstance(value, bytes) else json.dumps(value).encode() for value in values]
    Path("in.jsonl").write_bytes(b"\n".join(lines))


def read_records():
    return list(map(json.loads, Path("out.jsonl").read_bytes().splitlines()))


def run_batch(model_directory, output="out.jsonl", **flags):
    sampling = SamplingFlags(temperature=0, num_predict=30, num_thread=1)
    command(str(model_directory), Path("in.jsonl"), Path(output), sampling=sampling, **flags)


def test_every_input_format_gives_the_reply_of_the_python_api(model_directory, monkeypatch):
    monkeypatch.setenv("PUNA_MAX_QUEUE", "1")  # a server's limit, which must not fail a batch's lines
    monkeypatch.setenv("PUNA_NUM_PARALLEL", "2")
    write_input(
        "the thin line",
        {"id": 7, "prompt": "the thin line", "system": "Own rule", "max_tokens": 4},
        {"messages": MESSAGES},
        {"prompt": "the thin line", "raw": True},
        {
            "custom_id": "a",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {"model": "x", "messages": MESSAGES},
        },
        {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": "the thin line", "stream": True}},
        {"custom_id": "c", "url": "/v1/responses", "body": {"input": "the thin line"}},
    )
    with puna.load(model_directory, num_thread=1) as model:
        chat = model.chat(MESSAGES, system="Rule", temperature=0, max_tokens=30).content
        overridden = model.chat(MESSAGES, system="Own rule", temperature=0, max_tokens=4).content
        completion = model.generate("the thin line", raw=True, temperature=0, max_tokens=30).content

    run_batch(model_directory, system="Rule")

    records = read_records()
    bodies = [record["response"]["body"] for record in records]
    assert [record["custom_id"] for record in records] == [None, 7, None, None, "a", "b", "c"]
    assert [record["content"] for record in records[:4]] == [chat, overridden, chat, completion]
    assert bodies[4]["choices"][0]["message"]["content"] == bodies[6]["output"][0]["content"][0]["text"] == chat
    assert bodies[5]["choices"][0]["text"] == completion


def test_bad_lines_get_error_records_and_only_they_are_retried(model_directory):
    bad_lines = [b"{broken", b'"caf\xe9"', [1], {"text": "a"}, {"prompt": "a", "top_p": "x"}, "x" * 3000]
    bad_lines.append({"url": "/api/delete", "body": {}})
    schema = '{"enum": ["yes"]}'
    write_input("first", b"", *bad_lines, {"prompt": "last", "regex": "no"})

    with pytest.raises(PunaError, match=r"7 of 9 lines failed.*in\.jsonl, line 3: .*not valid JSON"):
        run_batch(model_directory, format=schema)

    first, *failed, last = read_records()
    assert (first["content"], last["content"], last["line"]) == ('"yes"', "no", 10)
    assert [record["error"]["message"].partition(":")[0] for record in failed] == [f"line {n}" for n in range(3, 10)]
    assert failed[5]["error"]["code"] == "context_length_exceeded"

    write_input("first", "corrected", {"prompt": "last", "regex": "no"})
    run_batch(model_directory, format=schema)

    records = read_records()
    assert (records[0], records[1]["content"], records[2]) == (first, '"yes"', last | {"line": 3})
    with pytest.raises(PunaError, match="another request, model or set of flags"):
        run_batch(model_directory)
    assert read_records() == records


def test_a_killed_run_resumes_without_repeating_a_line(model_directory):
    unbounded = {"prompt": "a", "max_tokens": 10**9, "ignore_eos": True, "shift": True}
    write_input("same", "same", unbounded)
    output_path = Path("out.jsonl")
    arguments = [
        *PUNA_COMMAND,
        "batch",
        model_directory,
        "in.jsonl",
        output_path,
        "--max-tokens",
        "3",
        "--threads",
        "1",
    ]
    with run_process(arguments, os.environ):
        wait_until(lambda: output_path.exists() and output_path.read_bytes().count(b"\n") == 2)
        with pytest.raises(PunaError, match="another `puna batch`"):
            run_batch(model_directory)
    earlier_records = sorted(read_records(), key=lambda record: record["line"])
    output_path.write_bytes(output_path.read_bytes() + b'{"id":"batch_req_12')
    write_input("same", "same", "same")

    result = subprocess.run(arguments, capture_output=True, text=True)

    assert (result.returncode, "has 2 of 3 results" in result.stderr, "100% 3 lines" in result.stderr) == (
        0,
        True,
        True,
    )
    assert read_records()[:2] == earlier_records
    assert [record["line"] for record in read_records()] == [1, 2, 3]
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl"]


def test_an_embedding_model_embeds_plain_prompts(download_hub_model):
    directory = download_hub_model("sentence-transformers/all-MiniLM-L6-v2")
    write_input("A cat.")

    run_batch(directory)

    with puna.load(directory) as model:
        assert read_records()[0]["response"]["body"]["data"][0]["embedding"] == pytest.approx(model.embed("A cat."))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("name", "quote"), [("in.jsonl", '"'), ("in.txt", "")])
def test_encodings_line_endings_and_blank_lines(encoding, newline, name, quote):
    Path(name).write_text(f"{quote}é\u2028a{quote}\n\n \n{quote}b{quote}\n\n", encoding, newline=newline)

    lines = read_input_lines(Path(name), "")

    assert [(line.number, line.parse_value()) for line in lines] == [(1, "é\u2028a"), (4, "b")]


@pytest.mark.parametrize(
    "content", [b"notes", b'{"id":"a","prompt":"b"}', b'{"id":"a","line":1,"error":{}}\n', b"\xff\n"]
)
def test_a_file_with_other_content_is_not_modified(content):
    path = Path("out.jsonl")
    path.write_bytes(content)

    with pytest.raises(PunaError, match="not a record"), open_output_file(path, []):
        pass

    assert path.read_bytes() == content


@pytest.mark.parametrize(("output", "expected_error"), [(".", "not a regular file"), ("absent/out", "cannot write")])
def test_an_unusable_output_path_is_reported(model_directory, output, expected_error):
    write_input("a")

    with pytest.raises(PunaError, match=expected_error):
        run_batch(model_directory, output)


def test_a_line_overrides_the_schema_and_truncated_replies_are_counted(model_directory, capsys):
    long_schema = {"type": "array", "items": {"type": "integer"}, "minItems": 99}
    write_input("Hi", {"prompt": "Hi", "schema": {"const": 5}}, {"prompt": "Hi", "format": long_schema})

    run_batch(model_directory, format='{"const": "a"}')

    assert [json.loads(record["content"]) for record in read_records()[:2]] == ["a", 5]
    assert "1 of 3 replies were truncated at a token limit, first that of line 3" in capsys.readouterr().err
