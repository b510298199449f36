"""Compare `puna batch` with the model runner alone, on the same tokens. Run from the repository root:

python -m benchmarks.batch_file GGUF [--streams 16 64] [--rounds 3]

Both prefill the same prompts and decode greedily, without speculation. The batch's time covers reading its input,
running every line and sorting its output. Starting the command and loading the model are timed separately.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import tempfile
import time
from contextlib import aclosing, closing
from itertools import batched
from pathlib import Path

from benchmarks.measure import PUNA, time_commands
from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.backends.registry import create_runner
from puna.checkpoint import open_checkpoint
from puna.models.build import build_graph
from puna.protocol import Options
from puna.sampling.params import SamplingParams
from puna.server.batch.input_file import read_input_lines
from puna.server.batch.output_file import open_output_file
from puna.server.batch.runner import BatchRunner, BatchSettings
from puna.store import resolve_local_model
from puna.system import count_usable_cores

PROMPT_TOKENS = 16
REPLY_TOKENS = 24
LINES_PER_STREAM = 2


def write_input(path, prompts):
    lines = ({"prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True} for prompt in prompts)
    path.write_text("\n".join(map(json.dumps, lines)))


def time_model_runner(runner, prompts, stream_count):
    def run_step(token_lists):
        """Return the next token of each sequence in `token_lists`, a dict by sequence id."""
        for sequence, tokens in token_lists.items():
            runner.allocate_slots(sequence, len(tokens))
        batch = [ScheduledSequence(sequence, tokens, 1, SamplingParams()) for sequence, tokens in token_lists.items()]
        outputs = zip(token_lists, runner.execute_model(batch), strict=True)
        return {sequence: [output.sampled_tokens[0].token] for sequence, output in outputs}

    start = time.perf_counter()
    for group in batched(prompts, stream_count, strict=True):
        next_tokens = {}
        for chunk in batched(group, runner.options.max_num_batched_tokens // PROMPT_TOKENS, strict=False):
            next_tokens |= run_step({runner.create_sequence(): prompt for prompt in chunk})
        for _ in range(REPLY_TOKENS - 1):
            next_tokens = run_step(next_tokens)
        for sequence in next_tokens:
            runner.free_sequence(sequence)
    return time.perf_counter() - start


async def time_batch(batch_runner, prompts, stream_count):
    def save_record(line, record):
        assert record["response"]["body"]["usage"]["completion_tokens"] == REPLY_TOKENS, record
        output_file.append_record(line, record)

    with tempfile.TemporaryDirectory() as directory:
        write_input(Path(directory, "in.jsonl"), prompts)
        start = time.perf_counter()
        lines = read_input_lines(Path(directory, "in.jsonl"), "")
        with open_output_file(Path(directory, "out.jsonl"), lines) as output_file:
            await batch_runner.run_lines(lines, stream_count, save_record)
            output_file.sort_records()
        return time.perf_counter() - start


async def compare_rates(options):
    rng = random.Random(0)
    checkpoint = open_checkpoint(options.model)
    graph = build_graph(checkpoint.metadata, checkpoint.tensors)
    runner_options = RunnerOptions(1 << 32, thread_count=options.threads, max_output_rows=max(options.streams))
    settings = BatchSettings(
        resolved_model=resolve_local_model(str(options.model)),
        options=Options(temperature=0, num_thread=options.threads),
        grammar=None,
        raw=True,
        input_directory=Path(),
    )

    async def time_pair(stream_count):
        prompts = [rng.sample(range(100, 30_000), PROMPT_TOKENS) for _ in range(LINES_PER_STREAM * stream_count)]
        return await time_batch(batch_runner, prompts, stream_count), time_model_runner(runner, prompts, stream_count)

    with closing(create_runner(graph, checkpoint.tensors, runner_options)) as runner:
        async with aclosing(BatchRunner(settings)) as batch_runner:
            await batch_runner.load_model()
            await time_pair(2)
            for stream_count in options.streams:
                pairs = [await time_pair(stream_count) for _ in range(options.rounds)]
                token_count = LINES_PER_STREAM * stream_count * REPLY_TOKENS
                batch_rate, runner_rate = (token_count / statistics.median(times) for times in zip(*pairs, strict=True))
                ratios = ", ".join(f"{runner_seconds / batch_seconds:.0%}" for batch_seconds, runner_seconds in pairs)
                print(
                    f"{stream_count} streams: batch {batch_rate:.0f} tokens/s, model runner {runner_rate:.0f} "
                    f"({batch_rate / runner_rate:.0%}; by round {ratios})",
                    flush=True,
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--streams", type=int, nargs="+", default=(16, 64))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    options = parser.parse_args()
    os.environ["PUNA_SPECULATE"] = "0"
    asyncio.run(compare_rates(options))
    with tempfile.TemporaryDirectory() as directory:
        write_input(Path(directory, "in.jsonl"), [[100]])
        cost = time_commands([PUNA, "batch", options.model, Path(directory, "in.jsonl"), Path(directory, "out.jsonl")])
    print(f"the whole command, for one line: {cost.seconds:.1f} s")


if __name__ == "__main__":
    main()
