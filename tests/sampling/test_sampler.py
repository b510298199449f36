"""Token sampling against transformers' logits processors, and its kernels against NumPy."""

import itertools

import numpy as np
import pytest

from puna.backends.common.batch_sampler import BatchSampler
from puna.backends.interface import ScheduledSequence
from puna.jit.isa import get_supported_isas
from puna.sampling.kernels import MAX_CANDIDATES, LogitsScanner
from puna.sampling.noise import compute_exponential_noise
from puna.sampling.params import SamplingParams

VOCAB_SIZE = 3001


@pytest.fixture(scope="module")
def sampler():
    return BatchSampler(VOCAB_SIZE)


def make_logits(seed=0, rows=1, scale=3.0):
    """Return strided rows whose padding is NaN, so that reading past a row fails the test."""
    padded = np.full((rows, VOCAB_SIZE + 23), np.nan, np.float32)
    padded[:, :VOCAB_SIZE] = np.random.default_rng(seed).normal(0, scale, (rows, VOCAB_SIZE))
    return padded[:, :VOCAB_SIZE]


def make_mask(ids):
    bits = np.zeros(-(-VOCAB_SIZE // 32) * 32, np.uint8)
    bits[list(ids)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def sample_token(sampler, row, position=0, history=(), mask=None, **params):
    scheduled = ScheduledSequence(0, [1], 1, SamplingParams(**params), history, None if mask is None else [mask])
    return sampler.sample_batch(row, [scheduled], [position])[0].sampled_tokens[0]


def compute_reference_probabilities(row, temperature, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0):
    import torch
    import transformers

    warpers = [
        top_k and transformers.TopKLogitsWarper(top_k),
        typical_p < 1 and transformers.TypicalLogitsWarper(typical_p),
        top_p < 1 and transformers.TopPLogitsWarper(top_p),
        min_p and transformers.MinPLogitsWarper(min_p),
        transformers.TemperatureLogitsWarper(temperature),
    ]
    scores = torch.tensor(row, dtype=torch.float64)
    for warper in filter(None, warpers):
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0.8, "top_k": 40, "top_p": 0.9},
        {"temperature": 1.0},
        {"temperature": 2.0, "top_k": 5},
        {"temperature": 1.5, "top_k": 2000, "top_p": 0.5},
        {"temperature": 3.0, "top_p": 0.7},
        {"temperature": 1.2, "min_p": 0.05},
        {"temperature": 2.0, "min_p": 0.001, "top_p": 0.6},
        {"temperature": 5.0, "top_p": 0.99},
        {"temperature": 5.0, "min_p": 0.0005},
        {"temperature": 1.0, "typical_p": 0.4},
        {"temperature": 0.7, "top_k": 100, "typical_p": 0.8, "top_p": 0.95, "min_p": 0.02},
    ],
    ids=str,
)
def test_sampled_distribution_matches_transformers(sampler, params):
    row = make_logits()
    samples = 3000
    expected = compute_reference_probabilities(row, **params)

    tokens = [sample_token(sampler, row, position, seed=7, **params).token for position in range(samples)]

    counts = np.bincount(tokens, minlength=VOCAB_SIZE)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - samples * expected) <= 5 * np.sqrt(samples * expected) + 2).all()


def test_greedy_breaks_ties_by_lowest_id(sampler):
    row = make_logits()
    row[0, [2999, 70, 1500]] = 50

    assert sample_token(sampler, row).token == 70


@pytest.mark.parametrize("params", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 40, "top_p": 0.9}])
def test_mask_applies_before_top_k_and_top_p(sampler, params):
    row = make_logits()
    worst = row[0].argsort()[:3].tolist()
    row[0, VOCAB_SIZE - 1] = row[0, worst[-1]] + 0.1
    allowed = {*worst, VOCAB_SIZE - 1}

    tokens = {sample_token(sampler, row, position, mask=make_mask(allowed), **params).token for position in range(100)}

    assert VOCAB_SIZE - 1 in tokens
    assert tokens <= allowed
    assert (len(tokens) > 1) == bool(params)


def test_logprobs_come_from_the_raw_logits(sampler):
    row = make_logits()
    before = row.copy()
    expected = row[0] - np.log(np.exp(row[0].astype(np.float64)).sum())

    sampled = sample_token(
        sampler, row, history=[5], temperature=0.3, logit_bias={5: 100}, repeat_penalty=1.5, top_logprobs=20
    )

    assert sampled.token == 5
    assert sampled.logprob == pytest.approx(expected[5], abs=1e-5)
    assert [token for token, _ in sampled.top_logprobs] == np.argsort(-expected)[:20].tolist()
    assert [value for _, value in sampled.top_logprobs] == pytest.approx(np.sort(expected)[::-1][:20], abs=1e-5)
    np.testing.assert_array_equal(row, before)


@pytest.mark.parametrize(
    ("values", "params", "history", "expected"),
    [
        ((10, 9), {"repeat_penalty": 1.2}, [0], 1),
        ((10, 8), {"repeat_penalty": 1.2}, [0, 0, 0], 0),
        ((-5, -5.5), {"repeat_penalty": 1.2}, [0], 1),
        ((10, 8), {"frequency_penalty": 0.8}, [0, 0], 0),
        ((10, 8), {"frequency_penalty": 0.8}, [0, 0, 0], 1),
        ((10, 8), {"presence_penalty": 1.5}, [0, 0, 0], 0),
        ((10, 8), {"presence_penalty": 2.5}, [0], 1),
        ((10, 8), {"presence_penalty": -2.5}, [1], 1),
        ((10, 8), {"presence_penalty": 9, "repeat_last_n": 2}, [0, 7, 7], 0),
        ((10, 8), {"presence_penalty": 9, "repeat_last_n": 0}, [0], 0),
        ((10, 8), {"presence_penalty": 9, "repeat_last_n": -1}, [0] + [7] * 500, 1),
    ],
)
def test_penalties_change_the_greedy_token(sampler, values, params, history, expected):
    row = make_logits() - 100
    row[0, :2] = values

    assert sample_token(sampler, row, history=history, **params).token == expected


def test_draft_rows_sample_the_same_tokens_as_single_steps(sampler):
    rows = make_logits(rows=7, scale=1.0)
    history = list(range(100))
    history[-5:] = rows[2:].argmax(1).tolist()
    params = {"seed": 3, "temperature": 0.5, "top_k": 3, "presence_penalty": 2.0}
    batch = [
        ScheduledSequence(0, [1, 2], 2, SamplingParams(seed=9, temperature=1.0)),
        ScheduledSequence(1, history[-5:], 5, SamplingParams(**params), history),
    ]

    batched = sampler.sample_batch(rows, batch, [0, 96])[1].sampled_tokens

    assert list(batched) == [
        sample_token(sampler, rows[2 + n : 3 + n], 96 + n, history[: 96 + n], **params) for n in range(5)
    ]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("token_id", [0, 1234, VOCAB_SIZE - 1])
def test_a_non_finite_logit_fails_only_its_own_sequence_even_under_a_mask(sampler, value, token_id):
    rows = make_logits(rows=2)
    rows[0, token_id] = value
    batch = [
        ScheduledSequence(0, [1], 1, SamplingParams(logit_bias={0: 1}), masks=[make_mask([5])]),
        ScheduledSequence(1, [1], 1, SamplingParams()),
    ]

    first, second = sampler.sample_batch(rows, batch, [0, 0])

    assert not first.is_finite
    assert second.is_finite
    assert second.sampled_tokens[0].token == rows[1].argmax()


@pytest.mark.parametrize(
    "params", [{"temperature": 1e-40}, {"top_p": 0.0}, {"min_p": 2.0}, {"top_k": 10**9, "top_p": 1e-9}], ids=str
)
def test_extreme_parameters_select_the_argmax(sampler, params):
    row = make_logits()

    assert sample_token(sampler, row, **{"temperature": 1.0} | params).token == row.argmax()


def test_adjacent_seeds_give_distinct_uniform_values():
    noise = [
        compute_exponential_noise(seed, position, np.arange(-2, 3)) for seed in range(-3, 50) for position in range(40)
    ]
    samples = np.exp(-np.concatenate(noise))

    assert len(set(samples)) == len(samples)
    assert np.histogram(samples, 10, (0, 1))[0].min() > 0.09 * len(samples)


@pytest.mark.parametrize("isa", get_supported_isas(), ids=lambda isa: isa.name)
def test_top_k_matches_a_full_sort(isa):
    scanner = LogitsScanner(VOCAB_SIZE, isa)
    random = np.random.default_rng(1)
    noise = make_logits()[0]
    rows = [noise, noise.round(), np.sort(noise), np.zeros(VOCAB_SIZE, np.float32), -np.abs(noise) * np.float32(1e37)]
    for row, fraction, count in itertools.product(
        rows, (None, 0.5, 0.01, 0), (1, 2, 40, 128, 129, 1000, VOCAB_SIZE + 1)
    ):
        allowed = np.flatnonzero(random.random(VOCAB_SIZE) < (1 if fraction is None else fraction))
        expected = allowed[np.argsort(-row[allowed], kind="stable")[:count]]

        ids, values = scanner.find_top_k(row, None if fraction is None else make_mask(allowed), count)

        assert ids.tolist() == (expected if count <= MAX_CANDIDATES else np.sort(expected)).tolist()
        assert values.tolist() == row[ids].tolist()


@pytest.mark.parametrize("isa", get_supported_isas(), ids=lambda isa: isa.name)
def test_full_vocabulary_draw_follows_the_softmax(isa):
    scanner = LogitsScanner(VOCAB_SIZE, isa)
    row = make_logits()[0]
    allowed = np.arange(300, VOCAB_SIZE, 3)
    sample_count = 2000
    for ids, mask in ((np.arange(VOCAB_SIZE), None), (allowed, make_mask(allowed))):
        expected = np.zeros(VOCAB_SIZE)
        expected[ids] = np.exp(row[ids].astype(np.float64) * 0.8)
        expected *= sample_count / expected.sum()

        drawn = [scanner.draw_token(row, mask, float(row[ids].max()), 0.8, 1, index) for index in range(sample_count)]

        counts = np.bincount(drawn, minlength=VOCAB_SIZE)
        assert not counts[expected == 0].any()
        assert (np.abs(counts - expected) <= 5 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize("params", [{"top_k": 40}, {}], ids=str)
def test_similar_distributions_usually_draw_the_same_token_from_one_seed(sampler, params):
    target = make_logits()
    draft = target + make_logits(seed=1, scale=0.5)
    probabilities = [compute_reference_probabilities(row, 1.0, **params) for row in (target, draft)]
    distance = np.abs(probabilities[0] - probabilities[1]).sum() / 2

    draws = [
        [sample_token(sampler, row, position, temperature=1.0, **params).token for position in range(1000)]
        for row in (target, draft)
    ]

    # Gumbel coupling guarantees (1 - d) / (1 + d) for total variation distance d. No coupling exceeds 1 - d.
    assert np.equal(*draws).mean() > (1 - distance) / (1 + distance) - 0.04


@pytest.mark.parametrize("size", [1, 64, *range(257, 288)])
def test_vocab_size_need_not_be_a_multiple_of_the_mask_word(size):
    row = np.arange(size, dtype=np.float32)[None] * 100

    sampled = sample_token(BatchSampler(size), row, temperature=0.8, top_k=40, top_logprobs=1)

    assert sampled.top_logprobs == ((size - 1, 0.0),)
