"""Soak test: 64 clients under a tight memory limit, with the largest inputs, and workers that are killed or stopped.

python -m benchmarks.soak 30m

The first quarter of the duration has only the ordinary clients. The second adds one client that sends the largest
input that each limit allows. The second half adds the faults. With --no-faults, the second phase lasts until
the end. The exit status is 1 if any check fails.
"""

import argparse
import http.client
import json
import math
import random
import signal
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import psutil

from benchmarks.http_client import connect, sample_passage
from puna.checkpoint.loader import open_checkpoint
from puna.engine.inputs.options import MAX_STOP_LENGTH, MAX_STOPS
from puna.engine.structured_output.gbnf import MAX_REPEATS
from puna.formats.gguf import write_gguf
from puna.models.task import PoolingType
from puna.server.api.native.tokens import MAX_TEXT_BYTES
from puna.server.api.openai.common import MAX_CHOICES
from puna.server.schemas.parsing import MAX_BODY_BYTES, MAX_ITEMS, MAX_VALUES
from puna.units import format_size, parse_duration, parse_size
from tests.support.model_store import SUPPRESS_EOS_BIAS, WEATHER_TOOL, add_model, populate_store
from tests.support.server import get_process_tree_rss, run_server
from tests.support.tiny import write_tiny_directory

CHAT_MODEL = "tiny"
TOOL_MODEL = "caller"
EMBEDDING_MODEL = "embedder"
REQUEST_KINDS = ("chat", "schema", "tools", "embedding", "cancellation")
NEW_SCHEMA_FRACTION = 0.1
REQUEST_TIMEOUT_SECONDS = 600
MAX_RSS_GROWTH_BYTES = 30_000_000  # of the server process, from the end of the first quarter
# A request that starts this soon after a kill may still be routed to the dead worker.
EXIT_DETECTION_SECONDS = 1
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@dataclass
class Result:
    kind: str
    model: str
    start_time: float
    end_time: float = 0
    first_line_seconds: float | None = None
    status: int = 0
    error: str = ""


@dataclass
class Fault:
    model: str
    start_time: float
    exit_time: float

    def explains(self, result):
        overlaps = result.start_time <= self.exit_time + EXIT_DETECTION_SECONDS and self.start_time <= result.end_time
        return overlaps and result.model == self.model


def write_embedding_gguf(directory):
    checkpoint = open_checkpoint(write_tiny_directory(directory / "embedder", seed=1))
    path = directory / "embedder.gguf"
    with path.open("wb") as file:
        write_gguf(file, checkpoint.metadata | {"llama.pooling_type": int(PoolingType.LAST)}, checkpoint.tensors)
    return path


def build_request(kind, rng):
    """Return the path and body of an ordinary request."""
    text = sample_passage(rng, rng.randrange(4, 60))
    if kind == "embedding":
        return "/api/embed", {"model": EMBEDDING_MODEL, "input": [text] * rng.randrange(1, 8)}
    is_new_schema = rng.random() < NEW_SCHEMA_FRACTION
    fields = {
        "chat": {"max_tokens": 32},
        "schema": {"format": SCHEMA | {"title": str(rng.random()) if is_new_schema else ""}, "max_tokens": 64},
        "tools": {"model": TOOL_MODEL, "tools": [WEATHER_TOOL]},
        "cancellation": {"max_tokens": 1000, "logit_bias": SUPPRESS_EOS_BIAS},
    }
    return "/api/chat", {"model": CHAT_MODEL, "messages": [{"role": "user", "content": text}]} | fields[kind]


def build_largest_requests():
    """Return the path and body of a request at each limit, by the limit's name."""
    message = {"role": "user", "content": "Hi"}
    chat = {"model": CHAT_MODEL, "messages": [message], "max_tokens": 4}
    tools = [{"type": "function", "function": {"name": f"tool_{index}"}} for index in range(MAX_ITEMS["tools"])]
    stops = [str(index).ljust(MAX_STOP_LENGTH, "x") for index in range(MAX_STOPS)]
    return {
        "body": ("/api/chat", chat | {"messages": [{"content": "the sky " * (MAX_BODY_BYTES // 8 - 100)}]}),
        "values": ("/api/detokenize", {"model": CHAT_MODEL, "tokens": [100] * (MAX_VALUES - 10)}),
        "messages": ("/api/chat", chat | {"messages": [message] * MAX_ITEMS["messages"]}),
        "tools": ("/api/chat", chat | {"model": TOOL_MODEL, "tools": tools}),
        "repetitions": ("/api/chat", chat | {"grammar": f'root ::= "a"{{{MAX_REPEATS}}}'}),
        "ambiguous grammar": ("/api/chat", chat | {"grammar": 'root ::= s\ns ::= s s | "a"', "max_tokens": 200}),
        "compilation": ("/api/chat", chat | {"format": {"type": "integer", "multipleOf": 999999937}}),
        "stop strings": ("/api/chat", chat | {"stop": stops}),
        "choices": ("/v1/chat/completions", chat | {"n": MAX_CHOICES}),
        "embedding inputs": ("/api/embed", {"model": EMBEDDING_MODEL, "input": ["a"] * MAX_ITEMS["input"]}),
        "text": ("/api/tokenize", {"model": CHAT_MODEL, "text": "the sky " * (MAX_TEXT_BYTES // 8)}),
    }


def send_request(url, kind, path, body, data=None):
    data = data or json.dumps(body).encode()
    result = Result(kind, body["model"], time.monotonic())
    with closing(connect(url)) as connection:
        connection.timeout = REQUEST_TIMEOUT_SECONDS
        try:
            connection.request("POST", path, data, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                result.status = response.status
                lines = [response.readline()]
                result.first_line_seconds = time.monotonic() - result.start_time
                if kind != "cancellation":
                    lines += response.read().splitlines()
            if result.status != 200 or lines[-1].startswith(b'{"error"'):
                result.error = lines[-1][:300].decode(errors="replace") or "empty response"
        except (OSError, http.client.HTTPException) as error:
            result.error = repr(error)
    result.end_time = time.monotonic()
    return result


def run_client(url, seed, end_time):
    rng = random.Random(seed)
    results = []
    while time.monotonic() < end_time:
        kind = rng.choice(REQUEST_KINDS)
        results.append(send_request(url, kind, *build_request(kind, rng)))
        time.sleep(rng.random())
    return results


def run_large_input_client(url, requests, end_time):
    results = []
    for kind, request in cycle(requests.items()):
        if time.monotonic() >= end_time:
            return results
        results.append(send_request(url, kind, *request))


def inject_faults(server, rng, end_time):
    """Kill or stop a random worker until `end_time`. Return the signal counts, and the faults that ended a worker."""
    signal_counts = Counter()
    faults = []
    max_seconds = min((end_time - time.monotonic()) / 4, 90)  # a long stop exceeds the server's hang timeout
    signal_numbers = cycle((signal.SIGKILL, signal.SIGSTOP))
    while max_seconds > 0 and time.monotonic() + max_seconds < end_time:
        time.sleep(rng.uniform(0, min(max_seconds, 10)))
        loaded_models = server.http.get("/api/ps").json()["models"]
        children = {child.pid: child for child in psutil.Process(server.process.pid).children()}
        workers = [(model["name"], children[model["pid"]]) for model in loaded_models if model["pid"] in children]
        if not workers:
            continue
        model_name, worker = rng.choice(workers)
        signal_number = next(signal_numbers)
        start_time = time.monotonic()
        with suppress(psutil.NoSuchProcess):
            worker.send_signal(signal_number)
            signal_counts[signal_number.name] += 1
            try:
                worker.wait(rng.uniform(1, max_seconds) if signal_number is signal.SIGSTOP else None)
            except psutil.TimeoutExpired:
                worker.resume()
        if not worker.is_running():
            faults.append(Fault(model_name.removesuffix(":latest"), start_time, time.monotonic()))
    return signal_counts, faults


def measure_peak_rss(pid, should_stop):
    peak_bytes = 0
    while not should_stop.wait(0.05):
        with suppress(psutil.NoSuchProcess):
            peak_bytes = max(peak_bytes, get_process_tree_rss(pid))
    return peak_bytes


def measure_idle_resources(server):
    """Load every model, and return the server's child and file descriptor counts once it is idle."""
    for kind in REQUEST_KINDS:
        if error := send_request(server.url, kind, *build_request(kind, random.Random(0))).error:
            raise SystemExit(f"the {kind} request failed on an idle server: {error}")
    server.wait_until_idle()
    time.sleep(2)  # the server closes the last connections
    process = psutil.Process(server.process.pid)
    return len(process.children(recursive=True)), process.num_fds()


def compute_p99_seconds(results, start_time, end_time):
    """Return the 99th-percentile time to first token of the generation requests that started in the interval."""
    selected = [result for result in results if start_time <= result.start_time < end_time and not result.error]
    seconds = [result.first_line_seconds for result in selected if result.kind != "embedding"]
    return statistics.quantiles(seconds, n=100, method="inclusive")[-1] if len(seconds) > 1 else math.nan


def run_soak(server, options):
    """Return whether each check passed, by its description."""
    process = psutil.Process(server.process.pid)
    initial_resources = measure_idle_resources(server)
    # Encoding these during the run would hold the GIL, and inflate the other clients' latencies.
    large_requests = {
        kind: (path, body, json.dumps(body).encode()) for kind, (path, body) in build_largest_requests().items()
    }
    baseline_seconds = options.duration / 4
    large_input_seconds = (1 if options.faults else 3) * baseline_seconds
    start_time = time.monotonic()
    end_time = start_time + options.duration
    should_stop = threading.Event()
    with ThreadPoolExecutor(options.clients + 2) as executor:
        peak_rss = executor.submit(measure_peak_rss, process.pid, should_stop)
        try:
            clients = [executor.submit(run_client, server.url, seed, end_time) for seed in range(options.clients)]
            time.sleep(baseline_seconds)
            initial_rss = process.memory_info().rss
            large_client = executor.submit(run_large_input_client, server.url, large_requests, end_time)
            time.sleep(large_input_seconds)
            signal_counts, faults = inject_faults(server, random.Random(options.seed), end_time)
            results = [result for client in clients for result in client.result()]
            large_results = large_client.result()
        finally:
            should_stop.set()
    final_resources = measure_idle_resources(server)
    rss_growth = process.memory_info().rss - initial_rss

    print(f"{len(results)} ordinary requests; signals: {dict(signal_counts)}")
    for (kind, error), count in Counter((result.kind, result.error) for result in large_results).items():
        print(f"  largest {kind}, {count} requests: {error or 'succeeded'}")
    # The largest input may exceed the model's context or the memory limit.
    accepted_results = [result for result in large_results if result.status not in (400, 413, 507)]
    failures = [result for result in results + accepted_results if result.error]
    unexplained = [result for result in failures if not any(fault.explains(result) for fault in faults)]
    for (kind, error), count in Counter((result.kind, result.error) for result in unexplained).most_common(10):
        print(f"  {count} failed, {kind}: {error}")
    for large_kind in large_requests:
        intervals = [(result.start_time, result.end_time) for result in large_results if result.kind == large_kind]
        if intervals and not options.faults:
            p99_seconds = compute_p99_seconds(results, *intervals[0])
            print(f"  p99 time to first token {p99_seconds:.2f} s during the first largest {large_kind}")
    baseline_end_time = start_time + baseline_seconds
    baseline_p99 = compute_p99_seconds(results, start_time, baseline_end_time)
    loaded_p99 = compute_p99_seconds(results, baseline_end_time, baseline_end_time + large_input_seconds)
    peak_bytes = peak_rss.result()
    return {
        f"peak RSS {format_size(peak_bytes)}, limit {format_size(options.max_memory)}": peak_bytes
        <= options.max_memory,
        f"{len(failures)} failures, {len(unexplained)} not of a killed worker": bool(faults) == options.faults
        and not unexplained,
        f"p99 time to first token {baseline_p99:.2f} s, {loaded_p99:.2f} s beside the largest inputs": (
            loaded_p99 < 2 * baseline_p99
        ),
        f"children and file descriptors {initial_resources} before, {final_resources} after": all(
            final <= initial for initial, final in zip(initial_resources, final_resources, strict=True)
        ),
        f"server RSS growth {rss_growth / 1e6:.0f} MB": rss_growth <= MAX_RSS_GROWTH_BYTES,
        "no traceback in the log": "Traceback" not in server.log,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("duration", type=lambda text: parse_duration(text, "duration"), help="such as 45 or 30m")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--max-memory", type=lambda text: parse_size(text, "--max-memory"), default="900M")
    parser.add_argument("--no-faults", dest="faults", action="store_false")
    parser.add_argument("--seed", type=int, default=0, help="of the faults")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        store_root = populate_store(directory)
        add_model(store_root, EMBEDDING_MODEL, write_embedding_gguf(directory))
        variables = {"PUNA_MAX_MEMORY": options.max_memory, "PUNA_REGISTRY": "off", "PUNA_CONFIG": "off"}
        with run_server(directory, **variables, PUNA_KEEP_ALIVE=-1, PUNA_API_KEY="") as server:
            checks = run_soak(server, options)
    for description, has_passed in checks.items():
        print("pass" if has_passed else "FAIL", description)
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
