"""Benchmark speculative decoding. Run from the repository root:

python -m benchmarks.speculation prose MODEL DRAFT [--peers PEERS]
python -m benchmarks.speculation hybrid FILE [--vocabulary GGUF]

`prose` compares one stream's decode rate with the draft model, without any drafts, and on llama-server with the same
draft model. Runs are interleaved. `hybrid` compares a step that verifies three drafts on a recurrent model, including
its rollback, with a plain step. With --vocabulary, it first writes FILE: eight random layers of Qwen 3.5 4B's widths.
"""

import argparse
import statistics
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import puna
from benchmarks.memory import start_server
from benchmarks.random_models import write_random_gguf
from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.backends.registry import build_model_graph, create_runner
from puna.checkpoint import open_checkpoint
from puna.sampling.params import SamplingParams
from puna.system import count_usable_cores

PROMPTS = (
    "Write a long story about a whale.",
    "Explain how a refrigerator works.",
    "Describe the causes of the French Revolution.",
    "Give me advice on preparing for a job interview.",
    "Write a letter to a friend about a trip to the mountains.",
    "Why do leaves change colour in autumn?",
)
SAMPLINGS = {"greedy": {"temperature": 0}, "default": {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0}}
HYBRID_CONFIG = {
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "tie_word_embeddings": True,
}
DRAFT_LENGTH = 3


def time_puna(model, prompt, **settings):
    """Return the number of tokens after the first, their seconds, and the text."""
    reply = model.chat(prompt, **settings)
    return reply.done.reply_tokens - 1, reply.done.reply_duration, reply.content


def time_llama_server(http, prompt, **settings):
    body = {"messages": [{"role": "user", "content": prompt}], **settings}
    timings = http.post("/v1/chat/completions", json=body).raise_for_status().json()["timings"]
    return timings["predicted_n"] - 1, timings["predicted_ms"] / 1000, None


def benchmark_prose(options):
    with ExitStack() as stack:
        model = stack.enter_context(puna.load(options.model, draft=options.draft, num_thread=options.threads))
        engines = {"drafts": partial(time_puna, model), "no drafts": partial(time_puna, model, draft_num_predict=0)}
        if options.peers:
            command = [options.peers / "build/bin/llama-server", "-m", options.model, "-md", options.draft]
            command += ["--spec-type", "draft-simple", "--spec-draft-n-max", options.peer_draft_length]
            command += ["-t", options.threads, "-np", 1, "-c", 1024, "--port", "{port}"]
            _, http = stack.enter_context(start_server(command, "/health"))
            engines["llama-server"] = partial(time_llama_server, http)
        for time_reply in engines.values():  # compiles the kernels, and teaches the planner the step latencies
            time_reply("Tell me about the sea.", max_tokens=24, seed=0)
        for name in options.samplings:
            before = model.stats()
            runs = {engine: [] for engine in engines}
            for seed, prompt in enumerate(PROMPTS[: options.prompts]):
                for engine, time_reply in engines.items():
                    runs[engine].append(time_reply(prompt, max_tokens=options.tokens, seed=seed, **SAMPLINGS[name]))
            assert [run[2] for run in runs["drafts"]] == [run[2] for run in runs["no drafts"]]
            rates = {
                engine: sum(run[0] for run in runs[engine]) / sum(run[1] for run in runs[engine]) for engine in runs
            }
            after = model.stats()
            ratios = [f"{engine} {rate:.1f} ({rates['drafts'] / rate:.2f}x)" for engine, rate in rates.items()]
            accepted_count = after.accepted_tokens - before.accepted_tokens
            drafted_count = after.drafted_tokens - before.drafted_tokens
            print(f"{name}, tokens/s: {', '.join(ratios)}; accepted {accepted_count} of {drafted_count}", flush=True)


def benchmark_hybrid(options):
    if options.vocabulary:
        write_random_gguf(options.model, "qwen3_5_text", HYBRID_CONFIG, options.vocabulary, "q4_k_m")
    checkpoint = open_checkpoint(options.model)
    runner_options = RunnerOptions(1 << 30, thread_count=options.threads)
    with closing(create_runner(build_model_graph(checkpoint), checkpoint.tensors, runner_options)) as runner:
        sequence_id = runner.create_sequence()
        length = 0

        def time_step(draft_length, accepted_count):
            nonlocal length
            start = time.perf_counter()
            tokens = list(range(100, 101 + draft_length))
            assert not draft_length or runner.allocate_rollback_state(sequence_id, length + 1)
            assert runner.allocate_slots(sequence_id, len(tokens))
            runner.execute_model([ScheduledSequence(sequence_id, tokens, len(tokens), SamplingParams())])
            length += 1 + accepted_count
            if accepted_count < draft_length:
                assert runner.truncate_sequence(sequence_id, length) == length
            return time.perf_counter() - start

        cases = [(0, 0), *((DRAFT_LENGTH, accepted_count) for accepted_count in range(DRAFT_LENGTH + 1))]
        rounds = [[time_step(*case) for case in cases] for _ in range(options.rounds)]
    plain_seconds, *verify_seconds = map(statistics.median, zip(*rounds, strict=True))
    print(f"plain step: {1000 * plain_seconds:.1f} ms")
    for accepted_count, seconds in enumerate(verify_seconds):
        print(f"{accepted_count} of {DRAFT_LENGTH} drafts accepted: {seconds / plain_seconds:.2f} plain steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    commands = parser.add_subparsers(required=True)
    prose = commands.add_parser("prose")
    prose.set_defaults(run=benchmark_prose)
    prose.add_argument("model", type=Path)
    prose.add_argument("draft", type=Path)
    prose.add_argument("--peers", type=Path, help="the directory with llama.cpp")
    prose.add_argument("--peer-draft-length", type=int, default=3)
    prose.add_argument("--samplings", nargs="+", choices=SAMPLINGS, default=list(SAMPLINGS))
    prose.add_argument("--prompts", type=int, default=len(PROMPTS))
    prose.add_argument("--tokens", type=int, default=96, help="output tokens per request")
    hybrid = commands.add_parser("hybrid")
    hybrid.set_defaults(run=benchmark_hybrid)
    hybrid.add_argument("model", type=Path)
    hybrid.add_argument("--vocabulary", type=Path, help="a GGUF whose tokenizer the random model gets")
    hybrid.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
