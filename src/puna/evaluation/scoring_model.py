"""Loads a model without the engine, to compute the logits of given tokens and to generate samples in a batch."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from puna import system
from puna.backends import registry
from puna.backends.interface import ScheduledSequence, SequenceOutput
from puna.checkpoint import Checkpoint
from puna.checkpoint.integrity.verify import enable_verification
from puna.engine.inputs.processor import ModelProcessor
from puna.errors import InferenceError, OutOfMemoryError, RequestError
from puna.evaluation.samples import Sample
from puna.graph.model_graph import ModelGraph, Task
from puna.protocol import Options
from puna.runtime.memory.budget import MemoryBudget
from puna.runtime.memory.planner import plan_memory
from puna.runtime.model_spec import ModelSpec
from puna.sampling.params import SamplingParams
from puna.store import ResolvedModel

_MIN_P = 0.01  # keeps generated text coherent at temperature 1


def require_generative(graph: ModelGraph, name: str) -> None:
    if graph.task is not Task.GENERATE:
        raise RequestError(f"{name} is an embedding or reranking model. Only a text generation model can be measured.")


class ScoringModel:
    """A context manager that holds the weights. The constructor raises OutOfMemoryError if they do not fit."""

    def __init__(self, checkpoint: Checkpoint, resolved_model: ResolvedModel) -> None:
        checkpoint = enable_verification(registry.merge_unsupported_adapters(checkpoint))
        spec = ModelSpec(checkpoint)
        self.name = resolved_model.name
        self.system_prompt = resolved_model.system
        self._graph = spec.graph
        require_generative(self._graph, self.name)
        self.processor = ModelProcessor(checkpoint, resolved_model, is_generative=True)
        self._plan = plan_memory(spec, Options(), MemoryBudget().get_limits())
        if not self._plan.fits:
            raise self._plan.build_oom_error(self.name)
        self.context_length = self._plan.context_length
        self.vocabulary_size = self._graph.buffer_widths[self._graph.output_buffer]
        self._get_cache_bytes = spec.estimate_memory(self._plan.options).get_cache_bytes
        lora_weights = replace(checkpoint).adapter
        self._runner = registry.create_runner(self._graph, checkpoint.tensors, self._plan.options)
        self._adapter_id = self._runner.add_adapter(lora_weights) if lora_weights else None
        self._prefill_seconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.close()
        system.trim_heap()

    def get_prefill_rate(self, samples: Sequence[Sample]) -> float:
        """Return the tokens per second of the last `iterate_logits` call, which was given `samples`."""
        return sum(sample.scored_spans[-1].stop - 1 for sample in samples) / self._prefill_seconds

    def iterate_logits(self, samples: Sequence[Sample]) -> Iterator[NDArray[np.float32]]:
        """Yield, in batches of rows, the logits that predict each scored token of `samples`."""
        # An untimed step compiles the kernels.
        list(self._iterate_sample_logits(Sample([0, 0, 0], (range(1, 3),), "")))
        self._prefill_seconds = 0.0
        for sample in samples:
            yield from self._iterate_sample_logits(sample)

    def generate_samples(self, prompts: Sequence[list[int]], max_tokens: int, seed: int) -> Iterator[list[Sample]]:
        """Sample up to `max_tokens` after each prompt. After each step, yield the samples so far, in prompt order."""
        length = min(max(map(len, prompts)) + max_tokens, self.context_length)
        options = self._runner.options
        batch_size = max(1, min(options.max_output_rows, options.cache_bytes // max(self._get_cache_bytes(length), 1)))
        prompts = [prompt[-(length - 1) :] for prompt in prompts]
        sequences = [list(prompt) for prompt in prompts]
        masks = [self.processor.valid_token_mask]
        for first in range(0, len(prompts), batch_size):
            running = {index: self._create_sequence(length) for index in range(len(prompts))[first:][:batch_size]}
            for index, sequence_id in running.items():
                self._prefill(sequence_id, prompts[index][:-1])
            while running:
                batch = [
                    ScheduledSequence(
                        sequence_id,
                        sequences[index][-1:],
                        1,
                        SamplingParams(seed + index, temperature=1.0, min_p=_MIN_P),
                        sequences[index],
                        masks,
                    )
                    for index, sequence_id in running.items()
                ]
                for index, output in zip(list(running), self._execute_batch(batch), strict=True):
                    tokens = sequences[index]
                    tokens.append(output.sampled_tokens[0].token)
                    is_full = len(tokens) >= min(length, len(prompts[index]) + max_tokens)
                    if is_full or tokens[-1] in self.processor.end_ids:
                        self._runner.free_sequence(running.pop(index))
                yield [
                    Sample(tokens, (range(len(prompt), len(tokens)),), "generated text")
                    for prompt, tokens in zip(prompts, sequences, strict=True)
                ]

    def _iterate_sample_logits(self, sample: Sample) -> Iterator[NDArray[np.float32]]:
        options = self._runner.options
        max_rows = min(options.max_output_rows, options.max_num_batched_tokens)
        sequence_id = self._create_sequence(len(sample.tokens))
        position = 0
        for span in sample.scored_spans:
            self._prefill(sequence_id, sample.tokens[position : span.start - 1])
            position = span.stop - 1
            for start in range(span.start - 1, position, max_rows):
                tokens = sample.tokens[start : min(start + max_rows, position)]
                (output,) = self._execute_batch([ScheduledSequence(sequence_id, tokens, len(tokens))])
                assert output.rows is not None
                yield output.rows
        self._runner.free_sequence(sequence_id)

    def _create_sequence(self, length: int) -> int:
        return self._runner.create_sequence(self._adapter_id, length > (self._graph.long_rope_threshold or length))

    def _prefill(self, sequence_id: int, tokens: Sequence[int]) -> None:
        step = self._runner.options.max_num_batched_tokens
        for start in range(0, len(tokens), step):
            self._execute_batch([ScheduledSequence(sequence_id, tokens[start : start + step])])

    def _execute_batch(self, batch: Sequence[ScheduledSequence]) -> list[SequenceOutput]:
        if not all(self._runner.allocate_slots(entry.sequence_id, len(entry.tokens)) for entry in batch):
            raise OutOfMemoryError(
                f"{self.name}: the KV cache has memory for only {self.context_length} tokens. Use a shorter context."
            )
        start_time = time.perf_counter()
        outputs = self._runner.execute_model(batch)
        self._prefill_seconds += time.perf_counter() - start_time
        if not all(output.is_finite for output in outputs):
            raise InferenceError(f"{self.name}: its logits are not finite. Run `puna check` to detect corruption.")
        return outputs
