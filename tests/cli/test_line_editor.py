"""The chat's line editing, history and completion. The keys arrive through a pipe, so this runs on every system."""

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from puna.cli.repl.editor import MAX_HISTORY_LINES, LineEditor

LEFT = "\x1b[D"


@pytest.fixture
def keyboard(tmp_path, monkeypatch):
    monkeypatch.setenv("PUNA_CACHE", str(tmp_path))
    monkeypatch.setenv("TERM", "xterm")
    with create_pipe_input() as pipe, create_app_session(pipe, DummyOutput()):
        yield pipe


def type_message(keyboard, keys, editor=None):
    keyboard.send_text(keys)
    return (editor or LineEditor(["/set system", "/set think", "/show info"])).read_message()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (f"ac{LEFT}b\r", "abc"),
        ("one two\x17三 🙂\r", "one 三 🙂"),
        ("/sh\t\r", "/show info"),
        ("/se\tt\t\r", "/set think"),
        ("plain /sh\t\r", "plain /sh"),
        ("\x1b[200~pasted\r\n\tlines\x1b[201~\r", "pasted\n\tlines"),
        ('/set system """one\rtwo"""\r', "/set system one\ntwo"),
    ],
)
def test_keys_edit_and_complete_the_message(keyboard, keys, expected):
    assert type_message(keyboard, keys) == expected


@pytest.mark.parametrize(("key", "error"), [("\x03", KeyboardInterrupt), ("\x04", EOFError)])
def test_control_keys_raise(keyboard, key, error):
    with pytest.raises(error):
        type_message(keyboard, key)


def test_history_is_bounded_and_omits_lines_typed_while_it_is_disabled(keyboard, tmp_path):
    (tmp_path / "history").write_text("old\n" * MAX_HISTORY_LINES)
    editor = LineEditor([])

    type_message(keyboard, "new\r", editor)
    editor.history.is_enabled = False
    type_message(keyboard, "secret\r", editor)

    assert (tmp_path / "history").read_text().split() == ["old"] * (MAX_HISTORY_LINES - 1) + ["new"]
    assert editor.history.get_strings()[-2:] == ["old", "new"]
