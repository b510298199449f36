"""The benchmark matrix's rows for each interface: CLI, Python, and HTTP with an adapter, a grammar or logprobs.

The peer is always llama-server over HTTP, with the same feature. The CLI connects to a running `puna serve`, and its
times include Python's startup.
"""

import random
import re
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import gguf
import numpy as np

import puna
from benchmarks.http_chat import (
    PROMPT_TOKENS,
    SAMPLING,
    Timing,
    make_long_prompt,
    make_story_prompt,
    measure_throughput,
    start_llama_server,
    time_chat,
)
from benchmarks.memory import ensure_stored
from puna.system import count_usable_cores
from tests.support.processes import PUNA_COMMAND
from tests.support.server import run_server

# The extra fields of each interface's HTTP request.
INTERFACES = {
    "HTTP": {},
    "Python": {},
    "command": {},
    "HTTP, adapter": {"model": "adapted"},
    "HTTP, grammar": {"grammar": 'root ::= ([A-Z] [a-z]* (","? " " [A-Za-z]+)+ ". ")+'},
    "HTTP, logprobs": {"logprobs": True, "top_logprobs": 5},
}
OUTPUT_TOKENS = 32
LORA_RANK = 16


def write_adapter(model, path):
    """Write a LoRA with small random weights for every matrix of every layer."""
    writer = gguf.GGUFWriter(path, "llama")
    rng = np.random.default_rng(0)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", LORA_RANK)
    for tensor in gguf.GGUFReader(model).tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) == 2:
            columns, rows = tensor.shape.tolist()
            for suffix, shape in (("a", (LORA_RANK, columns)), ("b", (rows, LORA_RANK))):
                writer.add_tensor(f"{tensor.name}.lora_{suffix}", (rng.standard_normal(shape) / 200).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def time_python_chat(model, messages, tokens):
    timestamps = []
    start = time.perf_counter()
    for _ in model.stream(messages, num_predict=tokens, **SAMPLING):
        timestamps.append(time.perf_counter() - start)
    return Timing(timestamps[0], timestamps[-1], "", {"completion_tokens": len(timestamps)})


def time_cli_chat(server, messages, tokens):
    system, question = (message["content"] for message in messages)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (SAMPLING | {"num_predict": tokens}).items()]
    command = [*PUNA_COMMAND, "run", "bench", question, "--system", system, "--verbose", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    timestamps = []
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, env=server.environment, **pipes) as process:
        while process.stdout.read1():
            timestamps.append(time.perf_counter() - start)
        count = int(re.search(rb"(?m)^eval count: +(\d+)", process.stderr.read())[1])
    return Timing(timestamps[0], timestamps[-1], "", {"completion_tokens": count})


def measure_rate(send_chat, test, conversations):
    if test[0] == "p":
        return PROMPT_TOKENS / send_chat(conversations[0], 1).first_token_seconds
    if test[0] == "s":
        return measure_throughput(send_chat, conversations, OUTPUT_TOKENS)
    timing = send_chat(conversations[0], OUTPUT_TOKENS)
    return (timing.usage["completion_tokens"] - 1) / (timing.last_token_seconds - timing.first_token_seconds)


def measure_interface(peers, model, interface, tests, rounds):
    """Yield (test, puna's median rate, the peer's median rate) for each of `tests`."""
    rng = random.Random(0)
    threads = count_usable_cores()
    flags = []
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ensure_stored(directory, "bench", lambda: model)
        server = stack.enter_context(run_server(directory, PUNA_THREADS=threads))
        if INTERFACES[interface].get("model"):
            flags = ["--lora", write_adapter(model, directory / "adapter.gguf")]
            command = [*PUNA_COMMAND, "create", "adapted", "--from", "bench", "--adapter", flags[1]]
            subprocess.run(command, check=True, capture_output=True, env=server.environment)
        _, peer_client = stack.enter_context(start_llama_server(peers, model, threads, *flags))
        peer_chat = partial(time_chat, peer_client.base_url, **INTERFACES[interface])
        if interface == "command":
            puna_chat = partial(time_cli_chat, server)
        elif interface == "Python":
            puna_chat = partial(time_python_chat, stack.enter_context(puna.load(model)))
        else:
            puna_chat = partial(time_chat, server.url, **INTERFACES[interface])
        for send_chat in (puna_chat, peer_chat):
            send_chat(make_story_prompt(rng), 4)
        for test in tests:
            samples = []
            for _ in range(rounds):
                conversations = [make_story_prompt(rng) for _ in range(int(test[1:]) if test[0] == "s" else 1)]
                conversations = [make_long_prompt(rng, server)] if test[0] == "p" else conversations
                samples.append([measure_rate(send_chat, test, conversations) for send_chat in (puna_chat, peer_chat)])
            yield test, *map(statistics.median, zip(*samples, strict=True))
