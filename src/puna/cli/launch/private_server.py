"""Runs `puna serve` on a free loopback port, for the lifetime of one agent."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from puna.errors import PunaError
from puna.server.address import Address, parse_address
from puna.system import processes

_POLL_INTERVAL_SECONDS = 0.05


@contextmanager
def run_private_server(log_path: Path) -> Iterator[Address]:
    """Yield the server's address. It accepts the keys in PUNA_API_KEY, and stops when the block exits."""
    command = [sys.executable, "-P", "-m", "puna", "serve", "--host", "127.0.0.1", "--port", "0"]
    # Unloading the model would discard the agent's cached prompt.
    environment = os.environ | {"PUNA_KEEP_ALIVE": "-1"}
    # The server must not receive a Ctrl-C that only interrupts the agent's turn.
    options = processes.get_child_options(command, environment)
    with (
        log_path.open("wb") as log_file,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, **options) as process,
    ):
        processes.bind_to_parent(process.pid)
        try:
            yield _wait_for_address(process, log_path)
        finally:
            process.terminate()


def _wait_for_address(process: subprocess.Popen[bytes], log_path: Path) -> Address:
    while process.poll() is None:
        if match := re.search(r'Listening on ([^\s"]+)[\s"]', log_path.read_text("utf-8", "replace")):
            return parse_address(match[1])
        time.sleep(_POLL_INTERVAL_SECONDS)
    last_line = log_path.read_text("utf-8", "replace").strip().rpartition("\n")[2]
    raise PunaError(f"the server did not start: {last_line.removeprefix('Error: ')}")
