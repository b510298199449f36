"""Atomic writes, and the removal of the temporary files that killed processes leave."""

import signal
import subprocess
import sys

import pytest

from puna.files import atomic_write
from tests.support.model_store import add_model
from tests.support.processes import PUNA_COMMAND
from tests.support.tiny import write_tiny_directory

KILL_AT_FSYNC = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9); from puna.cli.main import main; main()"


@pytest.mark.parametrize("command", ["export", "convert"])
def test_next_run_removes_the_file_of_a_killed_command(tmp_path, monkeypatch, command):
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path / "store"))
    add_model(tmp_path / "store", "tiny", write_tiny_directory(tmp_path / "tiny"))
    output_directory = tmp_path / "output"
    output_directory.mkdir()

    killed = subprocess.run([sys.executable, "-c", KILL_AT_FSYNC, command, "tiny", output_directory / "first.gguf"])
    assert killed.returncode == -signal.SIGKILL
    assert [path.suffix for path in output_directory.iterdir()] == [".partial"]

    subprocess.run([*PUNA_COMMAND, command, "tiny", output_directory / "second.gguf"], check=True)
    assert [path.name for path in output_directory.iterdir()] == ["second.gguf"]


def test_write_keeps_active_temporary_files_and_unrelated_files(tmp_path):
    (tmp_path / ".puna-notes.partial").write_text("notes")
    (tmp_path / f".puna-{'0' * 16}.partial").write_text("stale")
    with atomic_write(tmp_path / "outer") as outer_file:
        outer_file.write(b"outer")
        with atomic_write(tmp_path / "inner") as inner_file:
            inner_file.write(b"inner")
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {".puna-notes.partial": "notes", "outer": "outer", "inner": "inner"}
