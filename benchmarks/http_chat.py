"""Benchmark chat over HTTP against llama-server and Ollama. Run from the repository root:

python -m benchmarks.http_chat PEERS [first-token|1|4|16|follow-up|overhead ...] [--ollama] [--model FILE]

All servers get the same thread count, prompts and sampling parameters through /v1/chat/completions. Runs are
interleaved, no prompt is repeated, and results are medians. A numeric scenario is that many concurrent streams, timed
from the first request to the last token.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.http_client import connect, post_json, sample_passage
from benchmarks.memory import ensure_stored, start_server
from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.backends.registry import create_runner
from puna.checkpoint import open_checkpoint
from puna.models.build import build_graph
from puna.sampling.params import SamplingParams
from puna.system import count_usable_cores
from tests.support.server import run_server

PROMPT_TOKENS = 512
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "seed": 1}
SLOTS = 16
SLOT_TOKENS = 1024
SCENARIOS = ("first-token", "1", "4", "16", "follow-up", "overhead")


class Timing(NamedTuple):
    first_token_seconds: float  # since the request was sent
    last_token_seconds: float  # since the request was sent
    text: str
    usage: dict


def time_chat(url, messages, tokens, **extra_fields):
    body = {"model": "bench", "messages": messages, "max_tokens": tokens} | SAMPLING | extra_fields
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    timestamps = []
    text = ""
    usage = {}
    start = time.perf_counter()
    with closing(connect(url)) as connection:
        for line in post_json(connection, "/v1/chat/completions", body):
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                usage = chunk.get("usage") or usage
                for choice in chunk["choices"]:
                    delta = choice["delta"].get("content")
                    if delta or (choice["finish_reason"] and not timestamps):
                        timestamps.append(time.perf_counter() - start)
                        text += delta or ""
    return Timing(timestamps[0], timestamps[-1], text, usage)


def make_conversation(rng, text):
    """Start with a random system message, so that no server gets a prefix cache hit."""
    return [{"role": "system", "content": str(rng.randrange(100, 1000))}, {"role": "user", "content": text}]


def make_story_prompt(rng):
    return make_conversation(
        rng, f"Write a long story about {rng.choice(['a whale', 'a city', 'a clock', 'the moon'])}."
    )


def make_long_prompt(rng, puna):
    messages = make_conversation(rng, sample_passage(rng, PROMPT_TOKENS))
    while True:
        token_count = puna.post("/v1/messages/count_tokens", model="bench", messages=messages)["input_tokens"]
        if token_count <= PROMPT_TOKENS:
            return messages
        messages[1]["content"] = messages[1]["content"].rsplit(" ", max((token_count - PROMPT_TOKENS) // 2, 1))[0]


def measure_throughput(send_chat, conversations, tokens):
    start = time.perf_counter()
    with ThreadPoolExecutor(len(conversations)) as pool:
        timings = list(pool.map(lambda messages: send_chat(messages, tokens), conversations))
    return sum(timing.usage["completion_tokens"] for timing in timings) / (time.perf_counter() - start)


def compare_servers(title, urls, rounds, make_workload, measure, *, lower_is_better=False):
    results = [
        [measure(url, workload) for url in urls.values()] for workload in (make_workload() for _ in range(rounds))
    ]
    puna_result, *peer_results = map(statistics.median, zip(*results, strict=True))
    ratios = [
        f"{name} {value:.2f} ({value / puna_result if lower_is_better else puna_result / value:.2f}x)"
        for name, value in zip(list(urls)[1:], peer_results, strict=True)
    ]
    print(f"{title}: puna {puna_result:.2f}, {', '.join(ratios)}", flush=True)


def measure_follow_up(rng, puna):
    messages = make_long_prompt(rng, puna)
    first = time_chat(puna.url, messages, 24)
    second = time_chat(
        puna.url, [*messages, {"role": "assistant", "content": first.text}, {"role": "user", "content": "Why?"}], 1
    )
    prompt_count = second.usage["prompt_tokens"]
    prefilled_count = prompt_count - second.usage["prompt_tokens_details"]["cached_tokens"]
    new_count = prompt_count - first.usage["total_tokens"]
    print(
        f"follow-up: {new_count} of {prompt_count} tokens are new, and {prefilled_count} were prefilled; "
        f"first token in {second.first_token_seconds:.3f} s"
    )


def measure_http_overhead(rng, directory, options):
    """Compare decode latency over HTTP with greedy `execute_model` calls at the same depth, without speculation."""
    checkpoint = open_checkpoint(options.model)
    graph = build_graph(checkpoint.metadata, checkpoint.tensors)
    runner_options = RunnerOptions(1 << 30, thread_count=options.threads)

    def time_runner(prompt_tokens, steps):
        sequence = runner.create_sequence()

        def run_step(tokens):
            runner.allocate_slots(sequence, len(tokens))
            (output,) = runner.execute_model([ScheduledSequence(sequence, tokens, 1, SamplingParams())])
            return output.sampled_tokens[0].token

        token = run_step(list(range(100, 100 + prompt_tokens)))
        start = time.perf_counter()
        for _ in range(steps):
            token = run_step([token])
        seconds = time.perf_counter() - start
        runner.free_sequence(sequence)
        return seconds / steps

    def time_pair():
        timing = time_chat(puna.url, make_story_prompt(rng), options.tokens)
        steps = timing.usage["completion_tokens"] - 1
        return (timing.last_token_seconds - timing.first_token_seconds) / steps, time_runner(
            timing.usage["prompt_tokens"], steps
        )

    with (
        closing(create_runner(graph, checkpoint.tensors, runner_options)) as runner,
        run_server(directory, PUNA_THREADS=options.threads, PUNA_SPECULATE=0) as puna,
    ):
        pairs = [time_pair() for _ in range(1 + 2 * options.rounds)][1:]
    served, direct = (1000 * statistics.median(column) for column in zip(*pairs, strict=True))
    print(f"ms per token: {served:.2f} over HTTP, {direct:.2f} direct; {1 - direct / served:.1%} overhead", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=Path, help="the directory with llama.cpp, Ollama and their models")
    parser.add_argument("parts", nargs="*", default=SCENARIOS)
    parser.add_argument("--model", default="smol-1.7b-q4_k_m.gguf", help="a GGUF, from PEERS/models")
    parser.add_argument("--ollama", action="store_true", help="time Ollama too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=48, help="output tokens per request")
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    options = parser.parse_intermixed_args()
    rng = random.Random(0)
    options.model = options.peers / "models" / options.model
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ensure_stored(directory, "bench", lambda: options.model)
        if "overhead" in options.parts:
            measure_http_overhead(rng, directory, options)
        puna = stack.enter_context(run_server(directory, PUNA_THREADS=options.threads))
        urls = {"puna": puna.url}
        if set(options.parts) - {"follow-up", "overhead"}:
            urls |= {name: stack.enter_context(peer)[1].base_url for name, peer in start_peers(directory, options)}
        for url in urls.values():
            time_chat(url, make_story_prompt(random.Random(1)), 4)
        for scenario in options.parts:
            if scenario == "first-token":
                title = f"seconds to the first token of {PROMPT_TOKENS}"
                compare_servers(
                    title,
                    urls,
                    options.rounds,
                    lambda: make_long_prompt(rng, puna),
                    lambda url, messages: time_chat(url, messages, 1).first_token_seconds,
                    lower_is_better=True,
                )
            elif scenario == "follow-up":
                measure_follow_up(rng, puna)
            elif scenario != "overhead":
                compare_servers(
                    f"tokens/s at {scenario} streams",
                    urls,
                    options.rounds,
                    lambda streams=int(scenario): [make_story_prompt(rng) for _ in range(streams)],
                    lambda url, workload: measure_throughput(partial(time_chat, url), workload, options.tokens),
                )


def start_llama_server(peers, model, threads, *flags):
    command = [peers / "build/bin/llama-server", "-m", model, "--port", "{port}", "-t", threads, *flags]
    return start_server([*command, "-np", SLOTS, "-c", SLOTS * SLOT_TOKENS, "--cache-ram", 0], "/health")


def start_peers(directory, options):
    yield "llama-server", start_llama_server(options.peers, options.model, options.threads)
    if options.ollama:
        variables = {"OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_MODELS": directory / "store", "HOME": directory}
        tuned = {"OLLAMA_NUM_PARALLEL": SLOTS, "OLLAMA_CONTEXT_LENGTH": SLOT_TOKENS, "OLLAMA_NO_CLOUD": 1}
        yield "Ollama", start_server([options.peers / "ollama/bin/ollama", "serve"], "/", **variables, **tuned)


if __name__ == "__main__":
    main()
