"""Runs `puna serve` as a subprocess on a free loopback port."""

import os
import re
import time
from contextlib import contextmanager

import httpx
import psutil

from tests.support.processes import PUNA_COMMAND, run_process


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.02)
    return result


def get_process_tree_rss(pid):
    return sum(process.memory_info().rss for process in [psutil.Process(pid), *psutil.Process(pid).children(True)])


class Server:
    def __init__(self, process, log_path, environment):
        self.process = process
        self._log_path = log_path
        wait_until(lambda: "Listening on" in self.log or process.poll() is not None)
        assert process.poll() is None, self.log
        self.url = re.search(r'Listening on ([^\s"]+)', self.log)[1]
        self.port = int(self.url.rpartition(":")[2])
        self.environment = environment | {"PUNA_HOST": self.url}
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    @property
    def log(self):
        return self._log_path.read_text()

    def post(self, path, **body):
        """POST `body`, assert status 200, and return the parsed JSON."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def get_stats(self):
        return self.http.get("/api/stats").json()

    def wait_until_idle(self):
        def is_idle():
            stats = self.get_stats()
            return stats["requests"] == stats["engine"]["running"] == stats["engine"]["waiting"] == 0

        wait_until(is_idle)


@contextmanager
def run_server(directory, **variables):
    """Run `puna serve` with `variables` set. Its log, and by default its store, are in `directory`."""
    defaults = {"PUNA_HOST": "127.0.0.1:0", "PUNA_MODELS": directory / "store", "PUNA_THREADS": 1, "HF_HUB_OFFLINE": 1}
    environment = os.environ | {name: str(value) for name, value in (defaults | variables).items()}
    log_path = directory / "server.log"
    with (
        log_path.open("wb") as log_file,
        run_process([*PUNA_COMMAND, "serve"], environment, output=log_file, stop_timeout=40) as process,
    ):
        server = Server(process, log_path, environment)
        with server.http:
            yield server
