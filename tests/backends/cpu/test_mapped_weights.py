"""A memory-mapped embedding table gives the same logits as a resident one."""

from contextlib import closing

import numpy as np

from puna.backends.cpu.runner import CpuRunner
from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.models.build import build_graph
from tests.support.tiny import make_tiny_llama


def test_mapped_weights_give_bitwise_equal_logits():
    metadata, tensors = make_tiny_llama(tie_word_embeddings=False)
    graph = build_graph(metadata, tensors)

    def compute_logits(use_mmap):
        options = RunnerOptions(1 << 20, max_output_rows=8, thread_count=1, use_mmap=use_mmap)
        with closing(CpuRunner(graph, tensors, options)) as runner:
            return runner.execute_model([ScheduledSequence(runner.create_sequence(), [3, 70, 249], 3)])[0].rows

    np.testing.assert_array_equal(compute_logits(use_mmap=True), compute_logits(use_mmap=False))
