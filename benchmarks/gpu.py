"""Checks the CUDA back end on a GPU, and times it beside llama.cpp's CUDA build. From the root of the checkout:

    python -m benchmarks.gpu MODEL --llama-cpp BIN [BIN ...] [--served SMALL_MODEL] [--no-checks] [--profile]

Each BIN is a directory with llama-bench and llama-batched-bench. The peer's figure is its best over those builds and
over its settings, and leaves out sampling. The limits are measured with torch, which must be a CUDA build.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import httpx

from puna.backends.cuda import discovery
from puna.backends.cuda.batch import QUERY_TILE_SIZE, GraphBucket
from puna.backends.interface import GpuLayerRange, RunnerOptions
from puna.checkpoint import open_checkpoint
from puna.graph.partition import LayerPartitioner
from puna.models.build import build_graph
from puna.tools.bench import Benchmark
from tests.support.processes import find_free_port

TARGETS = {"s1": 1.3, "s4": None, "s16": 2, "s64": 2, "p512": 1.5, "p4096": 1.5}
DEPTH = GENERATED = 128
CACHE_BYTES = 8 << 30


def check_kernels():
    environment = os.environ | {"TRITON_INTERPRET": "0", "PUNA_TEST_SWEEP": "1"}
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n", "auto", "tests/backends/cuda"], env=environment, check=True
    )


def check_serving(model):
    """Check that a real model answers from the GPU through `puna serve`."""
    host = f"127.0.0.1:{find_free_port()}"
    puna = [sys.executable, "-m", "puna"]
    environment = os.environ | {"PUNA_HOST": host}
    subprocess.run([*puna, "create", "on-gpu", "--from", model], env=environment, check=True)
    with subprocess.Popen([*puna, "serve"], env=environment) as server:
        try:
            client = httpx.Client(base_url=f"http://{host}", timeout=300, transport=httpx.HTTPTransport(retries=8))
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            body = {"model": "on-gpu", "messages": messages, "stream": False, "options": {"temperature": 0}}
            reply = client.post("/api/chat", json=body).json()
            (loaded,) = client.get("/api/ps").json()["models"]
            print(f"{reply}\n{loaded}")
            assert "Paris" in reply["message"]["content"] and reply["done_reason"] == "stop" and loaded["size_vram"]
            client.request("DELETE", "/api/delete", json={"model": "on-gpu"})
        finally:
            server.terminate()


def measure_roofline():
    """Return the GPU's bandwidth in bytes per second, and its F16 multiply-adds per second."""
    import torch
    from triton.testing import do_bench

    memory = torch.ones(1 << 30, device="cuda")
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.half)
    return 1e3 * memory.nbytes / do_bench(memory.sum), 1e3 * 8192**3 / do_bench(lambda: matrix @ matrix)


def measure_peer_rates(builds, model):
    rates = defaultdict(list)

    def run(build, program, *flags, **variables):
        command = list(map(str, [build / program, "-m", model, "-ngl", 99, "-fa", "on", *flags]))
        libraries = f"{build}:{os.environ.get('LD_LIBRARY_PATH', '')}"
        output = subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, env=os.environ | variables | {"LD_LIBRARY_PATH": libraries}
        )
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]

    streams = ",".join(test[1:] for test in TARGETS if test[0] == "s")
    for build in builds:
        for row in run(build, "llama-bench", "-o", "jsonl", "-p", "512,4096", "-n", 0, "-b", 4096, "-ub", "1024,4096"):
            rates[f"p{row['n_prompt']}"].append(statistics.median(row["samples_ts"]))
    for setting in "01":
        (row,) = run(builds[0], "llama-bench", "-o", "jsonl", "-p", 0, "-n", GENERATED, GGML_CUDA_GRAPH_OPT=setting)
        rates["s1"].append(statistics.median(row["samples_ts"]))
    flags = "-c", 16384, "-npp", DEPTH, "-ntg", GENERATED, "-npl", streams, "--output-format", "jsonl"
    for row in run(builds[0], "llama-batched-bench", *flags):
        rates[f"s{row['pl']}"].append(row["speed_tg"])
    return {test: max(samples) for test, samples in rates.items()}


def load_bench(model):
    checkpoint = open_checkpoint(model)
    layers = LayerPartitioner(build_graph(checkpoint.metadata, checkpoint.tensors)).layer_count
    return Benchmark(
        checkpoint, RunnerOptions(CACHE_BYTES, 4096, gpu_ranges=(GpuLayerRange(0, range(layers), CACHE_BYTES),))
    )


def measure_rate(bench, test):
    def measure_once():
        if test[0] == "p":
            return bench.measure_prefill_rate(int(test[1:]))
        with bench.prefill_sequences(int(test[1:]), DEPTH) as sequences:
            return bench.measure_decode_rate(sequences, GENERATED)

    measure_once()  # compiles
    return statistics.median(measure_once() for _ in range(3))


def time_launches(launches):
    gpu = discovery.get_usable_devices()[0]
    program = gpu.compile_graph(launches)
    program()
    gpu.synchronize()
    start = time.perf_counter()
    for _ in range(10):
        program()
    gpu.synchronize()
    return (time.perf_counter() - start) / 10


def get_launches(bench, test):
    """Return the launches of the test's last step, whose batch descriptor is still on the GPU."""
    size = int(test[1:])
    shape = (size, size, size, 1) if test[0] == "s" else (size, 1, size // QUERY_TILE_SIZE, QUERY_TILE_SIZE)
    return bench.runner._buffers.lower_graph(GraphBucket(*shape, has_lora=False))


def profile_kernels(bench, test):
    """Time each kind of launch in its own CUDA graph."""
    size = int(test[1:])
    with bench.prefill_sequences(*((size, DEPTH) if test[0] == "s" else (1, size))) as sequences:
        if test[0] == "s":
            bench.measure_decode_rate(sequences, 1)
        kinds = defaultdict(list)
        launches = get_launches(bench, test)
        for launch in launches:
            format = launch.constants.get("FORMAT")
            numbers = [each for each in launch.arguments if isinstance(each, int)]
            detail = (format.block_bytes, numbers[0]) if format else launch.constants.get("WIDTH", "")
            kinds[f"{launch.kernel.__name__}{launch.grid}{detail}"].append(launch)
        parts = [f"{kind} {len(own)}x{1e6 * time_launches(own) / len(own):.1f}" for kind, own in kinds.items()]
        print(f"{test}: {1e3 * time_launches(launches):.2f} ms on the GPU. In microseconds: {'; '.join(parts)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-cpp", type=Path, nargs="+", required=True)
    parser.add_argument("--served")
    parser.add_argument("--no-checks", action="store_true")
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    os.environ["PUNA_BACKEND"] = "cuda"
    if not arguments.no_checks:
        check_kernels()
    if arguments.served:
        check_serving(arguments.served)
    (bytes_per_second, products_per_second) = measure_roofline()
    peer = measure_peer_rates(arguments.llama_cpp, arguments.model)
    with closing(load_bench(arguments.model)) as bench:
        print(
            f"{bench.runner.description}: {bytes_per_second / 1e12:.2f} TB/s, {products_per_second / 5e11:.0f} TFLOP/s"
        )
        print("| Test | puna | llama.cpp | Ratio | Target | Of the limit |\n|---|---|---|---|---|---|")
        for test, target in TARGETS.items():
            own = measure_rate(bench, test)
            size = int(test[1:])
            weights = bench.get_bytes_per_token(0)
            cache = bench.get_bytes_per_token(DEPTH) - bench.get_bytes_per_token(0)
            memory = size * bytes_per_second / (weights + size * cache * (test[0] == "s"))
            share = own / min(memory, products_per_second / bench.get_macs_per_token())
            print(
                f"| {test} | {own:,.0f} | {peer[test]:,.0f} | {own / peer[test]:.2f} | {target or ''} | {share:.0%} |"
            )
        for test in TARGETS if arguments.profile else ():
            profile_kernels(bench, test)


if __name__ == "__main__":
    main()
