"""Measure Ray's overhead on time to first token, and the speedup of a second replica, on two one-core local nodes.

    python -m benchmarks.cluster MODEL.gguf [--streams 32] [--seconds 20]

The head, Ray's own processes and this client share the machine with the replicas.
"""

import argparse
import itertools
import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from puna.store import ModelName, ResolvedModel, Store, open_store_writer
from puna.store.details import build_config_from_weights
from tests.support.cluster import start_puna_server, start_two_nodes, stream_chat

WORDS = "river stone market winter engine garden letter bridge music island doctor window".split()  # noqa: SIM905


def measure_ttft(client: httpx.Client) -> float:
    """Return the time to first token of a cached prompt, in which routing has its largest share."""
    started = time.perf_counter()
    times = [time.perf_counter() for _ in stream_chat(client, "model", "Hello", num_predict=4)]
    return times[0] - started


def measure_throughput(client: httpx.Client, stream_count: int, seconds: float) -> float:
    """Return output tokens per second after every stream's first response. Streams send requests back to back."""
    arrivals: list[float] = []
    warmed_up = threading.Semaphore(0)
    stop_event = threading.Event()

    def run_stream(seed: int) -> None:
        rng = random.Random(seed)
        for turn in itertools.count():
            prompt = f"{' '.join(rng.choices(WORDS, k=10))}. Write a long story with these words."
            # Random lengths desynchronize the streams. Without speculative decoding, each line is one token.
            for line in stream_chat(client, "model", prompt, num_predict=rng.randint(16, 48), draft_num_predict=0):
                if stop_event.is_set():
                    return
                if not line["done"]:
                    arrivals.append(time.perf_counter())
            if not turn:
                warmed_up.release()

    with ThreadPoolExecutor(stream_count) as pool:
        futures = [pool.submit(run_stream, seed) for seed in range(stream_count)]
        for future in futures:
            future.add_done_callback(lambda _: warmed_up.release())  # so that a failure ends the wait
        for _ in futures:
            warmed_up.acquire()
        started = time.perf_counter()
        time.sleep(seconds)
        stop_event.set()
        for future in futures:
            future.result()
    return sum(started <= timestamp < started + seconds for timestamp in arrivals) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        head = Store(Path(directory) / "head")
        node = Store(Path(directory) / "node")
        rates = {}
        with open_store_writer(head) as writer:
            resolved_model = ResolvedModel(name="model", weights=str(arguments.gguf))
            writer.save_model(ModelName.parse("model"), resolved_model, build_config_from_weights(arguments.gguf))
        with start_two_nodes(head, node) as (address, env):
            for replicas in (1, 2):
                with start_puna_server(env, "--ray", address, "--replicas", str(replicas)) as client:
                    client.post("/api/generate", json={"model": "model"}).raise_for_status()
                    if replicas == 2:
                        with start_puna_server(env) as direct_client:
                            pairs = [(measure_ttft(direct_client), measure_ttft(client)) for _ in range(60)][10:]
                        direct, routed = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
                        print(f"first token: {direct:.1f} ms plain, {routed:.1f} ms on Ray, {routed - direct:+.1f} ms")
                    rates[replicas] = measure_throughput(client, arguments.streams, arguments.seconds)
    print(f"tokens per second: {rates[1]:.1f} on one replica, {rates[2]:.1f} on two, {rates[2] / rates[1]:.2f}x")


if __name__ == "__main__":
    main()
