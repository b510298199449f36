"""The native sampler. Its oracle is the NumPy sampler, which `test_sampler.py` compares with transformers."""

from contextlib import closing

import numpy as np
import pytest

from puna.backends.common.batch_sampler import BatchSampler
from puna.backends.interface import ScheduledSequence
from puna.jit import F32, I64, kernel, loop
from puna.jit.pool import ThreadPool
from puna.sampling.noise import compute_exponential_noise, emit_exponential_noise
from puna.sampling.params import SamplingParams
from puna.sampling.sampler import Sampler

VOCAB_SIZE = 3001


@kernel(I64, I64, I64, F32.pointer)
def fill_noise(isa, seed, position, count, target):
    for token in loop(count):
        target[token] = emit_exponential_noise(seed, position, token)


@pytest.mark.parametrize("seed", [0, -5, 2**63 - 1])
def test_kernel_noise_matches_numpy_even_in_the_tail(seed):
    noise = np.zeros(200_000, np.float32)
    fill_noise.compile()(seed, 77, len(noise), noise)
    expected = compute_exponential_noise(seed, 77, np.arange(len(noise)))
    assert expected.min() < 1e-4
    np.testing.assert_allclose(noise, expected, rtol=2e-6)


def make_random_params(random):
    return SamplingParams(
        seed=int(random.integers(-(2**62), 2**62)),
        temperature=random.choice([0, 0.3, 0.8, 2.0]),
        top_k=int(random.choice([0, 1, 2, 40, 128, 129])),
        top_p=random.choice([0, 0.5, 0.9, 1]),
        min_p=random.choice([0, 0.05, 0.6]),
    )


@pytest.mark.parametrize("thread_count", [1, 3])
def test_mixed_batch_draws_the_tokens_of_the_numpy_sampler(thread_count):
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (600, VOCAB_SIZE)).astype(np.float32)
    masks = [random.integers(-(2**31), 2**31, 94, np.int32) if index % 3 else None for index in range(len(logits))]
    batch = [ScheduledSequence(0, [1], 1, make_random_params(random), masks=[mask]) for mask in masks]
    reference = Sampler(VOCAB_SIZE)
    expected = [
        reference.draw_token(logits[index], masks[index], scheduled.sampling, index)
        for index, scheduled in enumerate(batch)
    ]

    with closing(ThreadPool(thread_count, 0)) as pool:
        outputs = BatchSampler(VOCAB_SIZE, pool).sample_batch(logits, batch, range(len(batch)))

    assert [output.sampled_tokens[0].token for output in outputs] == expected


def test_sequences_without_sampling_get_their_rows_or_nothing():
    logits = np.random.default_rng(1).normal(0, 2, (3, VOCAB_SIZE)).astype(np.float32)
    batch = [ScheduledSequence(0, [1, 2], 2), ScheduledSequence(1, [1]), ScheduledSequence(2, [1], 1, SamplingParams())]

    scored, chunk, greedy = BatchSampler(VOCAB_SIZE).sample_batch(logits, batch, [0, 0, 0])

    assert np.array_equal(scored.rows, logits[:2])
    assert chunk.rows is None and not chunk.sampled_tokens
    assert greedy.sampled_tokens[0].token == logits[2].argmax()
