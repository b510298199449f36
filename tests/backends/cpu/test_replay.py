"""Verifying draft tokens on recurrent layers: rollback by replay."""

from contextlib import closing

import numpy as np
import pytest

from puna.backends.cpu.memory_estimate import estimate_memory
from puna.backends.cpu.runner import CpuRunner
from puna.backends.interface import ScheduledSequence
from tests.backends.cpu.test_gated_delta_net import TOKENS, make_hybrid_graph, make_options
from tests.support.runners import compute_logits, run_step


def check_random_rollbacks(runner, tokens):
    """Three sequences verify drafts in shared steps. Every row must have the bits that a single prefill gives."""
    reference_id = runner.create_sequence()
    expected = compute_logits(runner, reference_id, tokens)
    runner.free_sequence(reference_id)
    rng = np.random.default_rng(0)
    lengths = {runner.create_sequence(): 0 for _ in range(3)}
    while lengths:
        batch = []
        kept_counts = []
        for sequence_id, length in lengths.items():
            verified_count = int(rng.integers(1, 3))
            kept_count = verified_count + int(rng.choice([0, 0, 1, 3, 17]))
            rejected = rng.integers(3, 50, size=rng.choice([0, 1, 5])).tolist()
            step_tokens = tokens[length : length + kept_count] + rejected
            assert runner.allocate_rollback_state(sequence_id, length + verified_count)
            batch.append(ScheduledSequence(sequence_id, step_tokens, len(step_tokens)))
            kept_counts.append(kept_count)
        for scheduled, output, kept_count in zip(batch, run_step(runner, *batch), kept_counts, strict=True):
            start = lengths[scheduled.sequence_id]
            end = lengths[scheduled.sequence_id] = start + kept_count
            np.testing.assert_array_equal(output.rows[:kept_count], expected[start:end])
            if kept_count < len(scheduled.tokens):
                assert runner.truncate_sequence(scheduled.sequence_id, end) == end
            if end > len(tokens) - 20:
                runner.free_sequence(scheduled.sequence_id)
                del lengths[scheduled.sequence_id]
    assert runner.get_used_cache_bytes() == 0


@pytest.fixture
def runner():
    with closing(CpuRunner(*make_hybrid_graph(), make_options(thread_count=2))) as runner:
        yield runner


def test_rollback_to_any_draft_position_is_exact(runner):
    check_random_rollbacks(runner, TOKENS)


def test_rollback_leaves_a_fork_unchanged(runner):
    expected = compute_logits(runner, runner.create_sequence(), TOKENS[:12])
    sequence_id = runner.create_sequence()
    assert runner.allocate_rollback_state(sequence_id, 4)
    compute_logits(runner, sequence_id, TOKENS[:8])
    fork_id, _ = runner.fork_sequence(sequence_id, 8)

    assert runner.truncate_sequence(sequence_id, 6) == 6
    assert runner.allocate_rollback_state(sequence_id, 7)

    np.testing.assert_array_equal(compute_logits(runner, sequence_id, TOKENS[6:12]), expected[6:])
    np.testing.assert_array_equal(compute_logits(runner, fork_id, TOKENS[8:12]), expected[8:])


def test_a_draft_of_an_earlier_step_is_not_replayed(runner):
    sequence_id = runner.create_sequence()
    assert runner.allocate_rollback_state(sequence_id, 4)
    compute_logits(runner, sequence_id, TOKENS[:8])
    compute_logits(runner, runner.create_sequence(), TOKENS[20:28])

    assert runner.truncate_sequence(sequence_id, 6) == 0


def test_a_full_cache_has_no_rollback_state():
    max_bytes = estimate_memory(*make_hybrid_graph(), make_options()).get_cache_bytes(1)
    with closing(CpuRunner(*make_hybrid_graph(), make_options(max_bytes))) as runner:
        sequence_id = runner.create_sequence()
        compute_logits(runner, sequence_id, TOKENS[:4])

        assert not runner.allocate_rollback_state(sequence_id, 5)
        assert runner.allocate_slots(sequence_id, 1)
