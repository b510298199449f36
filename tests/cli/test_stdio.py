"""Commands whose standard streams are full or closed."""

import os
import subprocess

import pytest

from tests.support.processes import PUNA_COMMAND

RUN_ARGUMENTS = ["run", "tiny", "Hi", "--num-predict", "8", "--seed", "1"]


@pytest.fixture
def run_redirected(store):
    def run(arguments, redirection="", **options):
        environment = os.environ | {"PUNA_MODELS": str(store), "PUNA_HOST": "127.0.0.1:0", "PUNA_THREADS": "1"}
        command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *PUNA_COMMAND, *arguments]
        return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, **options)

    return run


@pytest.mark.parametrize("arguments", [RUN_ARGUMENTS, ["list"], ["--help"], ["export", "tiny", "-"]], ids=" ".join)
@pytest.mark.parametrize(
    ("redirection", "cause"), [(">/dev/full", "No space left on device"), (">&-", "Bad file descriptor")]
)
def test_unwritable_stdout_is_an_error_without_traceback(run_redirected, arguments, redirection, cause):
    result = run_redirected(arguments, redirection, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Error: ") and cause in result.stderr
    assert "Traceback" not in result.stderr and "Exception ignored" not in result.stderr


def test_closed_pipe_is_silent(run_redirected):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe:
        result = run_redirected(["list"], stdout=pipe)
    assert (result.returncode, result.stderr) == (141, b"")


def test_closed_stderr_does_not_add_messages_to_stdout(run_redirected):
    arguments = ["export", "tiny", "-"]
    expected = run_redirected(arguments, stdout=subprocess.PIPE, check=True).stdout
    assert run_redirected(arguments, "2>&- <&-", stdout=subprocess.PIPE, check=True).stdout == expected
