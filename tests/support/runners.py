"""Runs a model graph on the CPU, on GPUs, or in a pipeline over both."""

import os
from contextlib import closing
from itertools import pairwise

import numpy as np

from puna.backends.interface import GpuLayerRange, RunnerOptions, ScheduledSequence
from puna.backends.registry import create_runner

ON_GPU = os.environ.get("TRITON_INTERPRET") == "0"
SWEEP = bool(os.environ.get("PUNA_TEST_SWEEP"))


def select_cases(all_cases, *default_cases):
    """Return `default_cases`, or `all_cases` with PUNA_TEST_SWEEP=1, since the interpreter is slow."""
    return list(all_cases) if SWEEP else list(default_cases)


def make_split_options(*layer_boundaries, tokens=128):
    """Give one GPU the layers between each pair of `layer_boundaries`. With none, the CPU runs every layer."""
    gpu_ranges = tuple(
        GpuLayerRange(gpu_index, range(*layers), 16 << 20)
        for gpu_index, layers in enumerate(pairwise(layer_boundaries))
    )
    return RunnerOptions(64 << 20, tokens, tokens, thread_count=1, gpu_ranges=gpu_ranges)


def open_runner(graph, tensors, *layer_boundaries):
    return closing(create_runner(graph, tensors, make_split_options(*layer_boundaries)))


def run_step(runner, *batch):
    assert all(runner.allocate_slots(scheduled.sequence_id, len(scheduled.tokens)) for scheduled in batch)
    return runner.execute_model(batch)


def compute_logits(runner, sequence, tokens, step_boundaries=()):
    """Return each token's logits, with `tokens` split into steps at `step_boundaries`."""
    steps = [
        ScheduledSequence(sequence, part.tolist(), len(part)) for part in np.split(np.array(tokens), step_boundaries)
    ]
    return np.concatenate([run_step(runner, scheduled)[0].rows for scheduled in steps])
