"""Measure the time per step outside the forward pass, in process: python -m benchmarks.step_overhead MODEL

"Scheduling" is all of the engine thread's time between two steps: drafting, detokenizing, stop strings and output.
"Python" is the sum of batch preparation, Python's part of sampling, and scheduling.
"""

import statistics
import sys
import time
from itertools import pairwise

import puna
from puna.backends.cpu.runner import CpuRunner
from puna.jit.pool import ThreadPool

PROMPT = "Write a long story about a lighthouse keeper."
SETTINGS = {
    "greedy": {"temperature": 0, "draft_num_predict": 0},
    "defaults": {"seed": 1},
    "repeat penalty": {"seed": 1, "repeat_penalty": 1.1},
}


def record_calls(owner, name):
    """Wrap the method `name` of the class `owner`. Return a list that receives (start, end) for each call."""
    spans = []
    method = getattr(owner, name)

    def timed_method(self, argument):
        start = time.perf_counter()
        result = method(self, argument)
        spans.append((start, time.perf_counter()))
        return result

    setattr(owner, name, timed_method)
    return spans


def compute_median_parts(steps, native_calls):
    """Return the median seconds of each part of the steps that call both the forward pass and the sampler."""
    samples = []
    for (start, end), (next_start, _) in pairwise(steps):
        calls = [call for call in native_calls if start <= call[0] < end]
        if len(calls) == 2:
            forward, sampler = calls
            python_parts = forward[0] - start, sampler[0] - forward[1] + end - sampler[1], next_start - end
            samples.append((forward[1] - forward[0], sampler[1] - sampler[0], *python_parts, sum(python_parts)))
    names = "forward pass", "sampling kernel", "batch preparation", "sampling", "scheduling", "Python"
    return dict(zip(names, map(statistics.median, zip(*samples, strict=True)), strict=True))


def main():
    steps = record_calls(CpuRunner, "execute_model")
    native_calls = record_calls(ThreadPool, "run")
    with puna.load(sys.argv[1]) as model:
        for stream_count, step_count in ((1, 200), (16, 50)):
            for name, settings in SETTINGS.items():
                steps.clear()
                native_calls.clear()
                prompts = [f"{PROMPT} Call him Keeper {index}." for index in range(stream_count)]
                while len(steps) < step_count // 2:
                    model.chat(prompts, num_predict=step_count, **settings)
                parts = compute_median_parts(steps, native_calls)
                descriptions = (f"{part} {1e6 * seconds:.0f} µs" for part, seconds in parts.items())
                print(f"{stream_count} streams, {name}", *descriptions, sep="; ")


if __name__ == "__main__":
    main()
