"""Measure memory use on Linux. From the repository root: python -m benchmarks.memory PEERS PART [NAME...]

planner  the estimate of `puna fit` against the measured peak, for a model of every family
small    models with the shapes of Gemma 2B and Phi-2, served under limits of 2 GB and 1 GB
peers    peak memory, idle memory and cold-start latency, against llama-server and Ollama
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from benchmarks.random_models import write_random_gguf
from puna import system
from puna.store import ModelName, Store
from tests.support import model_configs
from tests.support.model_store import add_model
from tests.support.processes import PUNA_COMMAND
from tests.support.server import get_process_tree_rss, run_server, wait_until

MB = 1e6
# Scales the test models up to the size of the smallest real models.
CONFIG_OVERRIDES = {
    "hidden_size": 1024,
    "n_embd": 1024,
    "n_head": 4,
    "intermediate_size": 3072,
    "n_inner": 3072,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "head_dim": 128,
    "global_head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 2048,
    "n_positions": 2048,
    "n_ctx": 2048,
    "sliding_window": 256,
}
SMALL_MODELS = {
    "gemma-2b": (
        "gemma",
        {"hidden_size": 2048, "intermediate_size": 16384, "num_hidden_layers": 18, "head_dim": 256}
        | {"num_attention_heads": 8, "num_key_value_heads": 1, "max_position_embeddings": 8192},
        "gemma-4",
    ),
    "phi-2": (
        "phi",
        {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 32, "num_attention_heads": 32}
        | {"partial_rotary_factor": 0.4, "max_position_embeddings": 2048},
        "gpt-2",
    ),
}
FILL_CONTEXT_SCRIPT = """
import sys, puna
from pathlib import Path
model, tokens = puna.load(sys.argv[1]), int(sys.argv[2])
if model.info.kind == "completion":
    model.generate([300 + index % 5000 for index in range(tokens - 8)], num_predict=8, num_ctx=tokens)
else:
    model.embed(["a " * tokens] * 2)
print(int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024)
"""


def capture_output(*command):
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True, text=True).stdout


def get_vocab_path(peers, name):
    return peers / f"llama.cpp/models/ggml-vocab-{name}.gguf"


def write_family_models(peers, directory, names):
    seen = set()
    for group, auto, vocab_name in (
        (model_configs.DECODERS, "AutoModelForCausalLM", "gpt-2"),
        (model_configs.ENCODERS, "AutoModel", "bert-bge"),
    ):
        for name, (model_type, settings) in group.items():
            if name in names or (not names and (auto, model_type) not in seen):
                seen.add((auto, model_type))
                config = {key: CONFIG_OVERRIDES.get(key, value) if value else value for key, value in settings.items()}
                if "layer_types" not in config:
                    config |= {key: 8 for key in ("num_hidden_layers", "n_layer") if key in config}
                path = directory / f"{name}.gguf"
                if not path.exists():
                    write_random_gguf(path, model_type, config, get_vocab_path(peers, vocab_name), auto=auto)
                yield path


def measure_planner(peers, directory, names):
    files = [Path(name) for name in names if Path(name).exists()]
    print(f"{'model':24}{'tokens':>8}{'planned MB':>12}{'peak MB and error: compiling':>30}{'kernels cached':>18}")
    for path in files or write_family_models(peers, directory, names):
        plan = json.loads(capture_output(*PUNA_COMMAND, "fit", path, "--json"))
        with tempfile.TemporaryDirectory() as kernels:
            command = ["env", f"PUNA_CACHE={kernels}", sys.executable, "-c", FILL_CONTEXT_SCRIPT, path, plan["context"]]
            peaks = [int(capture_output(*command)) for _ in range(2)]
        first, later = (f"{peak / MB:.0f} {plan['total'] / peak - 1:+6.1%}" for peak in peaks)
        print(f"{path.stem:24}{plan['context']:8}{plan['total'] / MB:12.0f}{first:>30}{later:>18}", flush=True)


@contextmanager
def monitor_peak_memory(pid):
    """Yield a one-item list that holds the peak total RSS of `pid` and its children."""
    peak = [0]
    stop_event = threading.Event()

    def poll_rss():
        while not stop_event.wait(0.05):
            with suppress(psutil.NoSuchProcess):
                peak[0] = max(peak[0], get_process_tree_rss(pid))

    thread = threading.Thread(target=poll_rss)
    thread.start()
    try:
        yield peak
    finally:
        stop_event.set()
        thread.join()


def ensure_stored(directory, name, get_weights_path):
    os.environ["PUNA_MODELS"] = str(directory / "store")
    if not Store().find_model(ModelName.parse(name)):
        add_model(directory / "store", name, get_weights_path())


def measure_small_models(peers, directory, names):
    for name in names or SMALL_MODELS:
        model_type, settings, vocab_name = SMALL_MODELS[name]

        def get_weights_path(name=name, model_type=model_type, settings=settings, vocab_name=vocab_name):
            path = directory / f"{name}.gguf"
            if not path.exists():
                write_random_gguf(path, model_type, settings, get_vocab_path(peers, vocab_name))
            return path

        ensure_stored(directory, name, get_weights_path)
        for limit in ("2G", "1G"):
            with (
                run_server(directory, PUNA_MAX_MEMORY=limit) as server,
                monitor_peak_memory(server.process.pid) as peak,
            ):
                body = {"model": name, "prompt": "Why is the sky blue?", "stream": False, "options": {"num_predict": 8}}
                response = server.http.post("/api/generate", json=body, timeout=None)
                running = server.http.get("/api/ps").json()["models"]
                outcome = response.json().get("error") or f"answered; context {running[0]['context_length']}"
            seconds = response.elapsed.total_seconds()
            print(f"{name} within {limit}: {seconds:.2f} s, peak {peak[0] / MB:.0f} MB: {outcome}")


@contextmanager
def start_server(command, health_path, **variables):
    """Run a peer server on a free port, substituted for `{port}` in `command` and `variables`. Yield (pid, client)."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {name: str(value).format(port=port) for name, value in variables.items()}
    command = [str(word).format(port=port) for word in command]
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def is_ready():
        with suppress(httpx.TransportError):
            return http.get(health_path).is_success

    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as http:
            wait_until(is_ready)
            yield process.pid, http
    finally:
        process.terminate()
        process.wait()


def measure_cold_ttft(http, threads):
    options = {"num_predict": 2, "num_ctx": 4096, "num_thread": threads}
    body = {"model": "bench", "prompt": "Why is the sky blue?", "keep_alive": 0, "options": options}
    start = time.perf_counter()
    with http.stream("POST", "/api/generate", json=body) as response:
        timestamps = [time.perf_counter() for line in response.iter_lines() if json.loads(line)["response"]]
    wait_until(lambda: not http.get("/api/ps").json()["models"])
    time.sleep(1)
    return timestamps[0] - start


def compare_with_peers(peers, directory, names):
    weights = peers / "models/smol-1.7b-q4_k_m.gguf"
    threads = system.count_usable_cores()
    ensure_stored(directory, "bench", lambda: weights)
    if not names or "cold" in names:
        settings = {"OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_MODELS": directory / "store", "HOME": directory}
        ollama = start_server(
            [peers / "ollama/bin/ollama", "serve"], "/", OLLAMA_NO_CLOUD=1, OLLAMA_NOPRUNE=1, **settings
        )
        with run_server(directory, PUNA_THREADS=threads) as server, ollama as (pid, http):
            servers = {"puna": (server.process.pid, server.http), "Ollama": (pid, http)}
            rounds = [[measure_cold_ttft(http, threads) for _, http in servers.values()] for _ in range(4)][1:]
            for (name, (pid, _)), seconds in zip(servers.items(), zip(*rounds, strict=True), strict=True):
                idle = get_process_tree_rss(pid) / MB
                print(f"{name}: cold request to first token {statistics.median(seconds):.2f} s, idle {idle:.0f} MB")
    if not names or "peak" in names:
        body = {"model": "bench", "prompt": [300 + index for index in range(4088)], "max_tokens": 7}
        with run_server(directory, PUNA_THREADS=threads) as server, monitor_peak_memory(server.process.pid) as peak:
            server.http.post("/v1/completions", json=body, timeout=None).raise_for_status()
        print(f"puna: peak at 4,096 tokens {peak[0] / MB:.0f} MB", flush=True)
        command = [peers / "build/bin/llama-server", "-m", weights, "-c", 4096, "-t", threads, "--port", "{port}"]
        with start_server(command, "/health") as (pid, http), monitor_peak_memory(pid) as peak:
            http.post("/v1/completions", json=body).raise_for_status()
        print(f"llama-server: peak at 4,096 tokens {peak[0] / MB:.0f} MB")


def main():
    parts = {"planner": measure_planner, "small": measure_small_models, "peers": compare_with_peers}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=Path, help="the directory with llama.cpp, Ollama and their models")
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*", help="families or files; models; `cold` or `peak`")
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the models for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        directory = arguments.keep or Path(scratch)
        directory.mkdir(exist_ok=True)
        parts[arguments.part](arguments.peers, directory, arguments.names)


if __name__ == "__main__":
    main()
