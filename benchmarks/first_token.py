"""Measure the time from process start to the first token, and peak memory. Run from the repository root:

    python -m benchmarks.first_token PEERS MODEL.gguf

The peer is llama-server, timed from its start to the first token of one request.
"""

import argparse
import os
import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.http_client import connect, post_json
from benchmarks.measure import PUNA, time_commands
from puna.system import count_usable_cores

PROMPT = "Why is the sky blue?"


def time_puna(model, environment=None):
    command = [PUNA, "run", model, PROMPT, "--temperature", "0"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def time_llama_server(peers, model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [peers / "build/bin/llama-server", "-m", model, "--port", port, "-t", count_usable_cores()]
    command += ["-c", 512, "-np", 1, "--no-warmup", "--fit", "off"]
    body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 1}
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert any(b"listening on" in line for line in process.stdout)
        post_json(connect(f"http://127.0.0.1:{port}"), "/v1/chat/completions", body).read()
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peers", type=Path)
    parser.add_argument("model", type=Path)
    arguments = parser.parse_args()
    # A command that is killed does not finish writing the weight cache, so one runs to completion first.
    subprocess.run(
        [PUNA, "run", arguments.model, PROMPT, "--num-predict", "1"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        check=True,
    )
    samples = [(time_puna(arguments.model), time_llama_server(arguments.peers, arguments.model)) for _ in range(6)][1:]
    puna_seconds, peer_seconds = map(statistics.median, zip(*samples, strict=True))
    print(f"first token: puna {puna_seconds:.2f} s, llama.cpp {peer_seconds:.2f} s, {peer_seconds / puna_seconds:.2f}x")
    with tempfile.TemporaryDirectory() as empty_cache:
        cold_seconds = time_puna(arguments.model, os.environ | {"PUNA_CACHE": empty_cache})
    print(f"first token with an empty cache: {cold_seconds:.2f} s")
    peak = time_commands([PUNA, "run", arguments.model, PROMPT, "--num-predict", "16"]).peak_mb
    print(
        f"peak memory: {peak:.0f} MB, which is {peak - arguments.model.stat().st_size / 1e6:.0f} MB more than the file"
    )


if __name__ == "__main__":
    main()
