"""`puna run`, `ps`, `stop`, `serve` and `completion`."""

import json
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pexpect
import psutil
import pytest

from puna.cli.repl.printer import WordWrapper
from puna.registry import push_model
from puna.store import Store, copy_model, remove_model
from tests.support.model_store import HELLO, THINKING_TEXT, UNICODE_TEXT, add_model
from tests.support.processes import PUNA_COMMAND
from tests.support.registry import MockRegistry
from tests.support.scripted import edit_json, write_scripted_directory
from tests.support.server import wait_until


@pytest.fixture(params=["in process", "through a server"])
def environment(request, server):
    return server.environment | ({"PUNA_HOST": "127.0.0.1:0"} if request.param == "in process" else {})


def run_cli(environment, *arguments, piped=b""):
    result = subprocess.run([*PUNA_COMMAND, *map(str, arguments)], env=environment, input=piped, capture_output=True)
    assert b"Traceback" not in result.stderr, result.stderr.decode()
    return result.returncode, result.stdout.decode(), result.stderr.decode()


def test_run_prints_the_reply_and_timings(environment):
    status, out, err = run_cli(environment, "run", "thinker", "--think", "Hi", "--verbose")

    assert (status, out) == (0, f"Thinking...\n{THINKING_TEXT}\n...done thinking.\n\n{HELLO}\n")
    assert "eval count:           8 token(s)" in err


def test_piped_text_flags_and_arguments_reach_the_model(environment, server):
    flags = ("--seed", 4, "--temperature", 1.5, "--top-k", 20, "--num-predict", 30, "--system", "Be kind.")
    options = {"seed": 4, "temperature": 1.5, "top_k": 20, "num_predict": 30}
    expected = server.post(
        "/api/generate", model="tiny", prompt="é\nb\n two words", system="Be kind.", options=options, stream=False
    )

    result = run_cli(environment, "run", "tiny", "two", "words", *flags, piped="é\r\nb\r\n".encode("utf-8-sig"))

    assert result == (0, expected["response"].removesuffix("\n") + "\n", "")


def test_choice_and_format_flags_constrain_the_output(environment, tmp_path):
    (tmp_path / "my schema.json").write_text('{"enum": [41, 42]}', "utf-8-sig")

    _, out, _ = run_cli(environment, "run", "thinker", "Hi", "--hidethinking", "--choice", "yes", "--choice", "no")
    assert out in ("yes\n", "no\n")
    assert json.loads(run_cli(environment, "run", "tiny", "Hi", "--format", tmp_path / "my schema.json")[1]) in (41, 42)


@pytest.mark.parametrize(
    ("arguments", "piped", "cause"),
    [
        (["./absent.gguf", "Hi"], b"", "no such file"),
        (["absent", "Hi"], b"", "absent"),
        (["hello"], b"\xff", "not UTF-8"),
        (["hello", "Hi", "--format", "{"], b"", "not valid JSON"),
        (["hello", "Hi", "--format", "json", "--regex", "a"], b"", "only one of"),
        (["hello", "Hi", "--num-ctx", "8"], b"", "8"),
    ],
)
def test_invalid_input_prints_one_error_line_and_exits_with_1(server, arguments, piped, cause):
    status, out, err = run_cli(server.environment, "run", *arguments, piped=piped)

    assert (status, out, err.splitlines()[-1][:7]) == (1, "", "Error: ")
    assert cause in err


def test_path_runs_in_process_and_warns_of_a_missing_template(server, tmp_path):
    model_directory = write_scripted_directory(tmp_path / "my base", [" and so on"])
    edit_json(model_directory / "tokenizer_config.json", chat_template=None)
    loads = server.get_stats()["loads"]

    status, out, err = run_cli(server.environment, "run", model_directory, "One, two")

    assert (status, out, server.get_stats()["loads"]) == (0, " and so on\n", loads)
    assert "no chat template" in err


@pytest.mark.parametrize("has_separate_store", [False, True])
def test_run_pulls_a_missing_model(server, store, tmp_path, has_separate_store):
    with MockRegistry() as registry:
        name = f"{registry.host}/team/hello"
        copy_model(Store(store), "unicode", name)
        push_model(name, store=Store(store), insecure=True)
        remove_model(Store(store), name)
        environment = server.environment | {"PYTHONIOENCODING": "ascii"}
        if has_separate_store:
            environment["PUNA_MODELS"] = str(tmp_path)

        status, out, err = run_cli(environment, "run", name, "Hi", "--insecure")

    assert (status, out) == (0, f"{UNICODE_TEXT}\n")
    assert "pulling manifest" in err


def test_ps_and_stop(server):
    assert run_cli(server.environment, "run", "unicode", "--keepalive", "3h") == (0, "", "")
    header, row = run_cli(server.environment, "ps", "UNI")[1].splitlines()
    assert header.split() == ["NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL"]
    assert row.startswith("unicode:latest")
    assert " ".join(row.split()).endswith(("100% CPU 2048 2 hours from now", "llamacpp 2048 2 hours from now"))

    assert run_cli(server.environment, "stop", "unicode")[0] == 0
    assert "unicode" not in run_cli(server.environment, "ps")[1]
    assert run_cli(server.environment, "stop", "absent")[0] == 1


def test_local_ollama_is_reported_by_serve_and_ignored_by_run(server):
    class Ollama(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/" else 404)
            self.end_headers()
            self.wfile.write(b"Ollama is running")

    with HTTPServer(("127.0.0.1", 0), Ollama) as mock_ollama:
        threading.Thread(target=mock_ollama.serve_forever, daemon=True).start()
        environment = server.environment | {"PUNA_HOST": "", "OLLAMA_HOST": f"127.0.0.1:{mock_ollama.server_port}"}
        serve_result = run_cli(environment, "serve")
        run_result = run_cli(environment, "run", "hello", "Hi")
        mock_ollama.shutdown()

    assert (serve_result[0], serve_result[2][:32]) == (1, "Error: Ollama is already serving")
    assert run_result[:2] == (0, f"{HELLO}\n")


def test_completion_offers_commands_flags_and_models(server, tmp_path):
    (tmp_path / "puna.bash").write_text(run_cli(server.environment, "completion", "bash")[1])
    script = f"""
        puna() {{ {" ".join(PUNA_COMMAND)} "$@"; }}
        source {tmp_path}/puna.bash
        offer() {{
            COMP_WORDS=(puna "$@") COMP_CWORD=$# COMP_LINE="puna $*"; COMP_POINT=${{#COMP_LINE}} COMPREPLY=()
            $(complete -p puna | sed 's/.*-F \\([^ ]*\\).*/\\1/') puna "${{@: -1}}"; echo "${{COMPREPLY[*]}}"
        }}
        offer ser; offer run hello --tempe; offer run thi
    """

    completions = subprocess.run(["bash", "-c", script], env=server.environment, capture_output=True, text=True).stdout

    assert completions.split() == ["serve", "--temperature", "thinker"]


class Terminal:
    def __init__(self, environment, *arguments, terminal_type="dumb"):
        self.child = pexpect.spawn(
            PUNA_COMMAND[0],
            [*PUNA_COMMAND[1:], "run", *arguments],
            env=environment | {"TERM": terminal_type, "PROMPT_TOOLKIT_NO_CPR": "1"},
            encoding="utf-8",
            timeout=60,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores SIGINT
        )
        self.child.delaybeforesend = None
        self.child.expect_exact(">>> " if terminal_type == "dumb" else ">>>")

    def send_keys(self, keys, until=">>> "):
        self.child.send(keys)
        self.child.expect_exact(until)
        return self.child.before

    def exit_with(self, keys):
        self.child.send(keys)
        self.child.expect(pexpect.EOF)
        self.child.close()
        assert self.child.exitstatus == 0


def test_repl_commands(environment, server):
    terminal = Terminal(environment | {"OLLAMA_NOHISTORY": "1"}, "hello")

    assert HELLO in terminal.send_keys("Forgotten\n")
    assert "Cleared" in terminal.send_keys("/clear\n")
    terminal.send_keys('"""Two\n', until="... ")
    assert HELLO in terminal.send_keys('lines"""\n')
    terminal.send_keys("/set system Be kind.\n")
    terminal.send_keys('/set parameter stop " there"\n')
    assert "there" not in terminal.send_keys("Again\n")
    assert "Did you mean temperature?" in terminal.send_keys("/set parameter temprature 1\n")
    assert "Unknown command" in terminal.send_keys("/nothing\n")
    assert "architecture" in terminal.send_keys("/show info\n")
    assert "thinker:latest" in terminal.send_keys("/list\n")
    assert "Created new model" in terminal.send_keys("/save saved\n")
    assert "Error" in terminal.send_keys("/load absent\n")
    assert "Hello" in terminal.send_keys("Still there?\n")
    terminal.exit_with("/bye\n")

    saved = server.post("/api/show", model="saved")
    assert [message["content"] for message in saved["messages"]] == ["Two\nlines", HELLO, "Again", "Hello"]
    assert (saved["system"], '" there"' in saved["parameters"]) == ("Be kind.", True)


def test_ctrl_c_stops_the_reply_and_not_the_chat(environment, server):
    terminal = Terminal(
        environment | {"OLLAMA_NOHISTORY": "1"}, "tiny", "--regex", "(ab|cd ){30000}", "--temperature", "1"
    )

    terminal.send_keys("Go\n", until="cd")
    terminal.send_keys("\x03")
    wait_until(lambda: psutil.Process(terminal.child.pid).status() == "sleeping")  # or `input` misses the signal
    assert "/bye" in terminal.send_keys("\x03")
    terminal.send_keys("/set noformat\n")
    terminal.send_keys("/load hello\n")
    assert HELLO in terminal.send_keys("Hi\n")
    terminal.exit_with("\x04")
    server.wait_until_idle()


def test_history_persists_and_escape_sequences_are_stripped(server, store, tmp_path):
    add_model(store, "escaping", write_scripted_directory(tmp_path / "model", ["\x1b]0;title\x07", "Done"]))
    environment = server.environment | {"PUNA_CACHE": str(tmp_path)}
    first = Terminal(environment, "escaping")
    reply = first.send_keys("Remember me\n")
    first.send_keys("/set nohistory\n")
    first.send_keys("A secret\n")
    first.exit_with("\x04")

    second = Terminal(environment, "escaping", terminal_type="xterm")
    second.send_keys("\x1b[A", until="nohistory")
    second.send_keys("\x1b[A", until="Remember")
    second.exit_with("\x15/by\t\n")

    assert "Done" in reply
    assert "\x1b]" not in reply
    assert "secret" not in (tmp_path / "history").read_text()
    assert (tmp_path / "history").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("one two three", "one two th\x1b[2D\x1b[K\nthree"),
        ("one two ab cd", "one two ab\ncd"),
        ("abcdefghijkl", "abcdefghij\nkl"),
        ("日本語の文章です", "日本語の文\n章です"),
    ],
)
def test_word_wrapping_is_independent_of_chunking(text, expected):
    wrapper = WordWrapper(10)

    assert "".join(map(wrapper.feed, text)) == WordWrapper(10).feed(text) == expected
