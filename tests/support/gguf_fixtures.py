"""Fixtures that the tests of `checkpoint`, `convert` and `tools` share: tiny GGUFs and command runners."""

import subprocess
from typing import NamedTuple

import pytest

from puna.formats.checksum_io import write_gguf_with_checksums
from puna.formats.gguf import read_gguf
from tests.support.corruption import write_q8_0_copy
from tests.support.tiny import write_tiny_gguf


@pytest.fixture(scope="session")
def f32_gguf(tmp_path_factory):
    return write_tiny_gguf(tmp_path_factory.mktemp("models") / "f32.gguf", hidden_size=256, intermediate_size=512)


@pytest.fixture(scope="session")
def q8_gguf(f32_gguf):
    """A Q8_0 model without checksums."""
    return write_q8_0_copy(f32_gguf, f32_gguf.with_name("model.gguf"))


@pytest.fixture(scope="session")
def checksummed_gguf(q8_gguf):
    file = read_gguf(q8_gguf)
    path = q8_gguf.with_name("sealed.gguf")
    with path.open("wb") as out:
        write_gguf_with_checksums(out, file.metadata, file.tensors)
    return path


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs a puna command in this process and returns its `CommandResult`."""
    from puna.cli.main import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["puna", *map(str, arguments)])
        code = 0
        try:
            main()
        except SystemExit as exit:
            code = exit.code or 0
        out, err = capsys.readouterr()
        return CommandResult(1, out, err + code) if isinstance(code, str) else CommandResult(code, out, err)

    return run


@pytest.fixture
def run_llama_cpp(peers_directory):
    def run(tool, *arguments):
        command = [peers_directory / "build/bin" / f"llama-{tool}", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        assert result.returncode == 0, result.stderr[-2000:]
        return result.stdout

    return run
