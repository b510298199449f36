"""Runs the steps of one page as a reader would, with the manual's addresses mapped to test servers."""

import os
import subprocess
import sys
from contextlib import ExitStack

from tests.docs.output_matching import matches_output
from tests.support.processes import run_process
from tests.support.server import Server, wait_until

SERVER_ADDRESS = "127.0.0.1:11434"
REGISTRY_ADDRESS = "localhost:5000"
_ENVIRONMENT_FILE = ".environment"
# `ssh` runs its command locally, on another store and with no server. The trap passes exports to the next step.
_SHELL_PREAMBLE = f"""set -o pipefail
puna() {{ "$PYTHON" -m puna "$@"; }}
python() {{ "$PYTHON" "$@"; }}
curl() {{ command curl -q --silent --show-error --noproxy '*' "$@"; }}
ssh() {{ shift; PUNA_MODELS=other-store PUNA_HOST=127.0.0.1:0 "$@"; }}
trap 'env -0 > {_ENVIRONMENT_FILE}' EXIT
"""


def starts_server(step):
    return step.kind == "shell" and step.source.startswith("puna serve")


class Session(ExitStack):
    """A working directory and an environment. Exiting the context stops the server that a step started."""

    def __init__(self, directory, environment, registry, server=None):
        super().__init__()
        self._directory = directory
        self._environment = environment | {"PYTHON": sys.executable}
        self._addresses = {REGISTRY_ADDRESS: registry.host, SERVER_ADDRESS: "127.0.0.1:0"}
        if server:
            self._connect(server)

    def run_step(self, step):
        """Return the exit status, and standard output and error combined."""
        if step.kind == "file":
            (self._directory / step.source).write_text(step.text)
            return 0, step.text
        status, output = self._start_server(step.source) if starts_server(step) else self._run_program(step)
        for manual_address, test_address in self._addresses.items():
            output = output.replace(test_address, manual_address)
        output = output.replace(self._environment["PUNA_MODELS"], "/home/you/.ollama/models")
        return status, output.replace(str(self._directory), "/home/you")

    def _connect(self, server):
        self._server = server
        self._environment["PUNA_HOST"] = self._addresses[SERVER_ADDRESS] = f"127.0.0.1:{server.port}"

    def _start_server(self, command):
        log_path = self._directory / "server.log"
        log_file = self.enter_context(log_path.open("wb"))
        arguments = [sys.executable, "-m", *command.split()]
        process = self.enter_context(run_process(arguments, self._environment, output=log_file, stop_timeout=40))
        server = Server(process, log_path, self._environment)
        self.enter_context(server.http)
        self._connect(server)
        return 0, server.log

    def _run_program(self, step):
        if step.kind == "log":  # a request is logged after its response is sent
            wait_until(lambda: matches_output(step.text, self._server.log))
            return 0, self._server.log
        source = step.source
        for manual_address, test_address in self._addresses.items():
            source = source.replace(manual_address, test_address)
        result = subprocess.run(
            [sys.executable, "-c", source] if step.kind == "python" else ["bash", "-c", _SHELL_PREAMBLE + source],
            cwd=self._directory,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if step.kind == "shell":
            entries = os.fsdecode((self._directory / _ENVIRONMENT_FILE).read_bytes()).split("\0")
            self._environment = dict(entry.split("=", 1) for entry in entries if entry)
        return result.returncode, result.stdout.decode()
