"""`puna run --draft`."""

import os

from tests.cli.test_run import run_cli
from tests.support.tiny import write_tiny_directory


def test_the_draft_flag_loads_its_model_and_changes_no_reply(tmp_path):
    environment = os.environ | {"PUNA_HOST": "127.0.0.1:0"}
    target = write_tiny_directory(tmp_path / "target")
    command = ("run", target, "hello", "--seed", 1, "--num-predict", 20)
    (tmp_path / "corrupt.gguf").write_bytes(b"GGUF")

    _, expected, _ = run_cli(environment, *command)
    drafted = run_cli(environment, *command, "--draft", target)
    status, output, warnings = run_cli(environment, *command, "--draft", tmp_path / "corrupt.gguf")

    assert drafted == (0, expected, "")
    assert (status, output) == (0, expected)
    assert "draft model is unusable" in warnings and "corrupt.gguf" in warnings
