"""Starts and stops the subprocesses that tests talk to."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psutil

PUNA_COMMAND = [sys.executable, "-m", "puna"]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_process(command, env=None, *, url=None, output=subprocess.DEVNULL, stop_timeout=0):
    """Run `command` until the block exits. With `url`, first wait until its port accepts connections.

    With a `stop_timeout`, the process gets SIGTERM and must exit within that many seconds. Otherwise it is killed.
    Its remaining descendants, such as `ollama runner`, are killed too.
    """
    process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        if url:
            _wait_for_port(process, urlsplit(url).port)
        yield process
    finally:
        descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        try:
            if stop_timeout:
                process.terminate()
                process.wait(stop_timeout)
        finally:
            process.kill()
            process.wait()
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()


def _wait_for_port(process, port):
    while process.poll() is None:
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", port), 1).close()
            break
        time.sleep(0.02)
    assert process.poll() is None, f"{process.args[0]} did not start"
