"""What a terminal does to puna, on every system: Ctrl-C, a killed server, and the encoding of output."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.model_store import SUPPRESS_EOS_BIAS, UNICODE_TEXT, populate_store
from tests.support.processes import PUNA_COMMAND
from tests.support.server import Server, wait_until

IS_WINDOWS = sys.platform == "win32"
PRESS_CTRL_C = """
import ctypes, sys
kernel32 = ctypes.windll.kernel32
kernel32.FreeConsole()
assert kernel32.AttachConsole(int(sys.argv[1]))
kernel32.SetConsoleCtrlHandler(None, True)
assert kernel32.GenerateConsoleCtrlEvent(0, 0)
"""
# A process that is started in the background, as on a CI runner, inherits an ignored Ctrl-C.
SERVE = """
import ctypes, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.platform == "win32":
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
from puna.cli.main import main
main()
"""
READ_CONSOLE = """
import ctypes, msvcrt, os, subprocess, sys
console = os.open("CONOUT$", os.O_RDWR)
subprocess.run(sys.argv[1:], stdout=console, check=True)
text = ctypes.create_unicode_buffer(80)
handle = ctypes.c_void_p(msvcrt.get_osfhandle(console))
assert ctypes.windll.kernel32.ReadConsoleOutputCharacterW(handle, text, 79, 0, ctypes.byref(ctypes.c_uint32()))
sys.stdout.buffer.write(text.value.encode())
"""
NEW_TERMINAL = {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {"start_new_session": True}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    store = populate_store(tmp_path_factory.mktemp("terminal"))
    return os.environ | {"PUNA_MODELS": str(store), "PUNA_HOST": "127.0.0.1:0", "PUNA_THREADS": "1"}


@pytest.fixture
def server(environment, tmp_path):
    """A server that is the only process of its terminal."""
    command = [sys.executable, "-c", SERVE, "serve"]
    with (
        (tmp_path / "log").open("wb") as log_file,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, **NEW_TERMINAL
        ) as process,
    ):
        try:
            server = Server(process, tmp_path / "log", environment)
            with server.http:
                yield server
        finally:
            process.kill()


def press_ctrl_c(pid):
    if IS_WINDOWS:
        subprocess.run([sys.executable, "-c", PRESS_CTRL_C, str(pid)], check=True)
    else:
        os.killpg(pid, signal.SIGINT)


def get_worker(server):
    (model,) = server.http.get("/api/ps").json()["models"]
    return psutil.Process(model["pid"])


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_ctrl_c_drains_requests_and_stops_the_workers(server):
    server.post("/api/generate", model="tiny")
    worker = get_worker(server)
    request = {"model": "tiny", "prompt": "Hi", "max_tokens": 2000, "logit_bias": SUPPRESS_EOS_BIAS, "stream": True}
    request["stream_options"] = {"include_usage": True}
    with server.http.stream("POST", "/v1/completions", json=request) as response:
        lines = response.iter_lines()
        next(lines)
        press_ctrl_c(server.process.pid)
        *_, usage_line, _ = filter(None, lines)

    assert json.loads(usage_line.removeprefix("data: "))["usage"]["completion_tokens"] == 2000
    assert server.process.wait(60) == 130
    assert "Stopping" in server.log and "Traceback" not in server.log
    wait_until(lambda: has_exited(worker))


def test_worker_does_not_outlive_a_killed_server(server):
    server.post("/api/generate", model="tiny")
    worker = get_worker(server)

    server.process.kill()

    wait_until(lambda: has_exited(worker))


def test_piped_output_is_utf_8(environment):
    result = subprocess.run([*PUNA_COMMAND, "run", "unicode", "Hi"], env=environment, input=b"", capture_output=True)
    assert result.stdout == f"{UNICODE_TEXT}\n".encode(), result.stderr

    result = subprocess.run([*PUNA_COMMAND, "check", "./語.gguf"], env=environment, input=b"", capture_output=True)
    assert "語".encode() in result.stdout + result.stderr


@pytest.mark.skipif(not IS_WINDOWS, reason="needs a Windows console (expected)")
def test_windows_console_shows_text_outside_its_code_page(environment):
    text = "Žluťoučký Привет"
    command = [sys.executable, "-c", READ_CONSOLE, *PUNA_COMMAND, "run", "tiny", "Hi", "--choice", text]

    result = subprocess.run(command, env=environment, input=b"", capture_output=True, **NEW_TERMINAL)

    assert result.stdout.decode().strip() == text, result.stderr
