"""Measure scaling to ten times the load, and under CPU contention: python -m benchmarks.scaling MODEL

MODEL is anything that `puna create --from` takes. It is stored as Q4_K_M, and every request goes through a server.

With `--phases`, MODEL is a GGUF. Each phase of a step is timed on one thread, and projected to 16 and 64 threads.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.http_client import sample_passage
from benchmarks.phase_projection import report_projection
from puna.system import count_usable_cores
from tests.support.processes import PUNA_COMMAND
from tests.support.server import get_process_tree_rss, run_server


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--phases", action="store_true")
    arguments = parser.parse_args()
    if arguments.phases:
        report_projection(Path(arguments.model))
    else:
        report_server_load(arguments.model)


def report_server_load(model):
    rng = random.Random(0)
    # Override the test server's defaults: one thread, which hides contention, and offline mode.
    settings = {"PUNA_THREADS": count_usable_cores(), "HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "")}
    with tempfile.TemporaryDirectory() as directory, run_server(Path(directory), **settings) as server:
        subprocess.run(
            [*PUNA_COMMAND, "create", "model", "--from", model, "-q", "q4_k_m"],
            env=server.environment,
            check=True,
        )
        server.http.timeout = 600

        def generate(word_count, tokens):
            options = {"num_predict": tokens, "draft_num_predict": 0}
            body = {"prompt": sample_passage(rng, word_count), "raw": True, "stream": False, "options": options}
            return server.post("/api/generate", model="model", **body)

        def decode_tokens(tokens):
            while tokens:  # a reply may end early
                tokens -= generate(8, tokens)["eval_count"]

        def run_streams(count):
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(decode_tokens, [32] * count))

        def report(title, function, *arguments):
            start = time.perf_counter()
            function(*arguments)
            seconds = time.perf_counter() - start
            memory = get_process_tree_rss(server.process.pid)
            print(f"{title}: {seconds:.3f} s, {memory / 1e6:.0f} MB", flush=True)

        run_streams(2)  # loads the model and compiles the kernels
        for scale in (1, 10):
            report(f"a reply of {100 * scale} tokens", decode_tokens, 100 * scale)
            report(f"{8 * scale} streams of 32 tokens", run_streams, 8 * scale)
            report(f"a prompt of {400 * scale} words", generate, 400 * scale, 1)
            for number in range(20 * scale):
                server.http.post("/api/copy", json={"source": "model", "destination": f"m{number}"}).raise_for_status()
            report(f"a list of {20 * scale} models", lambda: server.http.get("/api/tags").raise_for_status())
        for _ in range(2):
            report("300 tokens alone", decode_tokens, 300)
            busy_processes = [
                subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count_usable_cores())
            ]
            try:
                report("300 tokens beside a busy process for each core", decode_tokens, 300)
            finally:
                for process in busy_processes:
                    process.kill()
                    process.wait()


if __name__ == "__main__":
    main()
