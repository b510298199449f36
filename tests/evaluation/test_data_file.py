import json

import pytest

from puna.errors import RequestError
from puna.evaluation.data_file import read_data_file
from puna.protocol import Message, ToolCall

EXPECTED_MESSAGES = (Message("system", "Be brief."), Message("user", "Translate.\nChat"), Message("assistant", "Café"))
RECORD = {"messages": [{"role": message.role, "content": message.content} for message in EXPECTED_MESSAGES]}
LINE = json.dumps(RECORD, ensure_ascii=False)


def read_bytes_as_file(tmp_path, data, name="data.jsonl"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_data_file(tmp_path / name)


@pytest.mark.parametrize(
    "record",
    [
        RECORD,
        RECORD | {"id": 7, "text": None, "tools": ""},
        {"system": "Be brief.", "instruction": "Translate.", "input": "Chat", "output": "Café"},
        {"system": "Be brief.", "prompt": "Translate.\nChat", "completion": "Café"},
        {"prompt": RECORD["messages"][:2], "completion": RECORD["messages"][2:]},
        {
            "conversations": [
                {"from": "system", "value": "Be brief."},
                {"from": "human", "value": "Translate.\nChat"},
                {"from": "gpt", "value": "Café"},
            ]
        },
        {"messages": [*RECORD["messages"][:2], {"role": "Assistant", "content": [{"type": "text", "text": "Café"}]}]},
    ],
)
def test_trainer_formats_give_the_same_chat(tmp_path, record):
    (chat,) = read_bytes_as_file(tmp_path, json.dumps(record))
    assert chat.messages == EXPECTED_MESSAGES


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
@pytest.mark.parametrize(
    "data",
    [
        f"\ufeff{LINE}\r\n\r\n  \r\n{LINE}\r\n",
        f"{LINE}\r{LINE}",
        f"\ufeff{LINE}\n" * 2,
        f"{LINE}\n{LINE}\n".encode("utf-16"),
        f"[{LINE},{LINE}]",
        json.dumps([RECORD, RECORD], indent=2),
        json.dumps(RECORD, indent=2) * 2,
    ],
    ids=["bom-crlf-blank", "cr", "concatenated", "utf-16", "array", "indented-array", "indented-records"],
)
def test_saved_variants_give_the_same_chats(tmp_path, data, name):
    assert [chat.messages for chat in read_bytes_as_file(tmp_path, data, name)] == [EXPECTED_MESSAGES] * 2


def test_plain_text_is_one_document_whatever_its_line_ends(tmp_path):
    (document,) = read_bytes_as_file(tmp_path, "\ufeff[1] One\r\n\r\ntwo\r\n", "notes.txt")
    assert document.text == "[1] One\n\ntwo"


def test_tool_calls_are_read_in_both_formats(tmp_path):
    call = {"name": "add", "arguments": '{"a": 1}'}
    replies = [
        {"role": "assistant", "content": None, "tool_calls": [{"function": call}]},
        {"from": "function_call", "value": json.dumps(call)},
    ]
    lines = [json.dumps({"messages": [RECORD["messages"][1], reply]}) for reply in replies]

    chats = read_bytes_as_file(tmp_path, "\n".join(lines))

    assert [chat.messages[1].tool_calls for chat in chats] == [(ToolCall("add", {"a": 1}),)] * 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"messages": [', "invalid JSON"),
        (b"{'text': 1}", "invalid JSON"),
        (b'{"text": "caf\xe9"}', "invalid utf-8"),
        (b'{"text": "\\ud800"}', "invalid record"),
        (b'"text"', "Expected `object`"),
        (b'{"question": "Why?"}', "no known format"),
        (b'{"messages": [{"role": "user", "content": 5}]}', r"messages\[0\].content"),
        (b'{"messages": [{"role": "narrator", "content": ""}]}', "role 'narrator'"),
        (b'{"messages": [{"role": "user", "text": "Hi"}]}', "no `content`"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "type 'image'"),
        (b'{"messages": [{"role": "user", "content": "Hi"}]}', "no assistant message"),
    ],
)
def test_malformed_record_is_reported_with_its_line(tmp_path, line, cause):
    with pytest.raises(RequestError, match=f"data.jsonl, line 3: .*{cause}"):
        read_bytes_as_file(tmp_path, b"\n".join([LINE.encode(), b"", line, LINE.encode()]))


def test_malformed_array_element_is_reported_with_its_line(tmp_path):
    with pytest.raises(RequestError, match=r"line 4: .*no known format"):
        read_bytes_as_file(tmp_path, f"[\n{LINE},\n{LINE} ,\n{{}}\n]")


def test_table_is_not_read_as_plain_text(tmp_path):
    with pytest.raises(RequestError, match=r"data\.csv: .*JSON Lines"):
        read_bytes_as_file(tmp_path, "instruction,output\nSay hello.,Hello!\n", "data.csv")


@pytest.mark.parametrize("data", ["", " \n", "[]"])
def test_empty_file_is_rejected(tmp_path, data):
    with pytest.raises(RequestError, match="is empty"):
        read_bytes_as_file(tmp_path, data)
