"""Measures prefill and decode throughput on random tokens, without a tokenizer or a scheduler."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.backends.registry import create_runner, estimate_memory
from puna.checkpoint import Checkpoint
from puna.errors import OutOfMemoryError, UnsupportedError
from puna.graph.model_graph import ModelGraph, Task
from puna.graph.ops import Embed, GatherOutputs, MoE
from puna.models.build import build_graph
from puna.sampling.params import SamplingParams


class Benchmark:
    """Drives a `ModelRunner` directly. Sampling is greedy unless `sampling` is given."""

    def __init__(self, checkpoint: Checkpoint, options: RunnerOptions, sampling: SamplingParams | None = None) -> None:
        self.graph = build_graph(checkpoint.metadata, checkpoint.tensors)
        self._tensors = checkpoint.tensors
        if self.graph.task is not Task.GENERATE:
            raise UnsupportedError("This is an embedding or reranking model. Specify a model that generates text.")
        self._get_cache_bytes = estimate_memory(self.graph, checkpoint.tensors, options).get_cache_bytes
        self.runner = create_runner(self.graph, checkpoint.tensors, options)
        adapter = checkpoint.adapter
        self._adapter_id = self.runner.add_adapter(adapter) if adapter else None
        self._sampling = sampling or SamplingParams()
        self._rng = np.random.default_rng(0)
        with self.prefill_sequences(2, 2) as sequence_ids:  # warm-up, which compiles every kernel
            self.measure_decode_rate(sequence_ids, 1)
            self.measure_decode_rate(sequence_ids[:1], 1)

    def close(self) -> None:
        self.runner.close()

    @contextmanager
    def prefill_sequences(self, sequence_count: int, depth: int) -> Iterator[list[int]]:
        """Yield the ids of `sequence_count` sequences, each prefilled with `depth` tokens, and free them afterwards."""
        sequence_ids = [self.runner.create_sequence(self._adapter_id) for _ in range(sequence_count)]
        try:
            for sequence_id in sequence_ids:
                for start in range(0, depth, self.runner.options.max_num_batched_tokens):
                    self._run_step([sequence_id], min(depth - start, self.runner.options.max_num_batched_tokens))
            yield sequence_ids
        finally:
            for sequence_id in sequence_ids:
                self.runner.free_sequence(sequence_id)

    def measure_prefill_rate(self, token_count: int) -> float:
        """Return the prefill throughput in tokens per second."""
        start = time.perf_counter()
        with self.prefill_sequences(1, token_count):
            return token_count / (time.perf_counter() - start)

    def measure_decode_rate(self, sequence_ids: Sequence[int], token_count: int) -> float:
        """Decode `token_count` tokens per sequence, and return the total throughput in tokens per second."""
        max_batch_size = self.runner.options.max_output_rows
        start = time.perf_counter()
        for _ in range(token_count):
            for first in range(0, len(sequence_ids), max_batch_size):
                self._run_step(sequence_ids[first : first + max_batch_size], 1)
        return len(sequence_ids) * token_count / (time.perf_counter() - start)

    def get_bytes_per_token(self, depth: int) -> float:
        """Return the bytes that one decode step reads: the active weights, and the KV cache of `depth` tokens."""
        return sum(self._iterate_weight_sizes(self.graph, in_bytes=True)) + self._get_cache_bytes(depth)

    def get_macs_per_token(self, has_output: bool = False) -> float:
        """Return a token's weight multiply-accumulates. One that `has_output` also passes through the LM head."""
        gather_index = next(i for i, op in enumerate(self.graph.ops) if isinstance(op, GatherOutputs))
        graph = self.graph if has_output else replace(self.graph, ops=self.graph.ops[:gather_index])
        return sum(self._iterate_weight_sizes(graph, in_bytes=False))

    def _iterate_weight_sizes(self, graph: ModelGraph, in_bytes: bool) -> Iterator[float]:
        """Yield the active size of each matmul weight, in bytes or in elements. MoE counts `top_k` experts."""
        for op in graph.ops:
            for matrix in () if isinstance(op, Embed) else op.matrices:
                tensor = self._tensors[matrix.weight]
                fraction = op.top_k / tensor.shape[0] if isinstance(op, MoE) else 1
                fraction *= len(matrix.rows) / tensor.shape[-2] if matrix.rows else 1
                yield fraction * (tensor.nbytes if in_bytes else math.prod(tensor.shape))

    def _run_step(self, sequence_ids: Sequence[int], token_count: int) -> None:
        if not all(self.runner.allocate_slots(sequence_id, token_count) for sequence_id in sequence_ids):
            raise OutOfMemoryError("The benchmark's KV cache does not fit in memory. Use fewer tokens or streams.")
        vocab_size = self.graph.buffer_widths[self.graph.output_buffer]
        token_ids = self._rng.integers(vocab_size, size=(len(sequence_ids), token_count)).tolist()
        self.runner.execute_model(
            [
                ScheduledSequence(sequence_id, row, 1, self._sampling)
                for sequence_id, row in zip(sequence_ids, token_ids, strict=True)
            ]
        )
