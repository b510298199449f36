"""The `ModelRunner` for llama.cpp, which computes only logits or pooled outputs. puna samples and schedules."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from puna.backends.common.base_runner import BaseRunner
from puna.backends.common.batch_sampler import BatchSampler
from puna.backends.common.threads import get_thread_count
from puna.backends.interface import RunnerOptions, ScheduledSequence, SequenceOutput
from puna.backends.llamacpp.bindings import detect_gpu_api, load_bindings
from puna.backends.llamacpp.context import CacheCapacity, FloatArray, LlamaContext, SequenceChunk
from puna.backends.llamacpp.graph import LlamaCppGraph
from puna.backends.llamacpp.kv_cache import CacheCosts, LlamaKVCache, LlamaSequence
from puna.backends.llamacpp.memory_estimate import CELL_BLOCK_SIZE, get_cell_cost
from puna.backends.llamacpp.weights import load_adapter, load_model
from puna.errors import UnsupportedError
from puna.formats.gguf import keys
from puna.formats.tensor import Tensor
from puna.graph.lora import LoraAdapter
from puna.graph.model_graph import Task

_MIN_CAPACITY = CacheCapacity(CELL_BLOCK_SIZE, 1)


class LlamaCppRunner(BaseRunner[LlamaSequence]):
    def __init__(self, graph: LlamaCppGraph, tensors: Mapping[str, Tensor], options: RunnerOptions) -> None:
        self._graph = graph
        self._tensors = tensors
        self._api = load_bindings()
        self._output_size = graph.buffer_widths[graph.output_buffer]
        gpu_api = detect_gpu_api() if options.gpu_ranges else None
        thread_count = get_thread_count(options)
        self.description = f"llamacpp, {gpu_api or 'cpu'}, {thread_count} thread{'s' * (thread_count > 1)}"
        self.state_key = f"llamacpp {self._api.__version__} {gpu_api} {graph.get_cache_type(options).name}"
        self._sampler = BatchSampler(self._output_size) if graph.task is Task.GENERATE else None
        costs = CacheCosts(get_cell_cost(graph, options), graph.state_bytes, options.cache_bytes)
        capacity = costs.choose_capacity(_MIN_CAPACITY, CacheCapacity(0, 0)) or _MIN_CAPACITY
        self._model = load_model(graph, tensors, options.gpu_ranges)
        try:
            self._require_supported()
            self._context = LlamaContext(self._model, graph, options, capacity)
        except BaseException:
            self._api.llama_model_free(self._model)
            raise
        self._adapters: dict[int, Any] = {0: None}  # llama.cpp's adapter handles, by id
        self._adapter_ids = itertools.count(1)
        super().__init__(LlamaKVCache(self._context, costs), options)

    def add_adapter(self, adapter: LoraAdapter) -> int:
        adapter_id = next(self._adapter_ids)
        self._adapters[adapter_id] = load_adapter(self._model, adapter, self._graph.checkpoint)
        return adapter_id

    def remove_adapter(self, adapter_id: int) -> None:
        self._context.set_adapter(None)
        self._api.llama_adapter_lora_free(self._adapters.pop(adapter_id))

    def execute_model(self, batch: Sequence[ScheduledSequence]) -> list[SequenceOutput]:
        """llama.cpp applies one adapter to a whole batch, so `batch` is split by adapter."""
        batches_by_adapter: defaultdict[int, list[ScheduledSequence]] = defaultdict(list)
        for scheduled, sequence in zip(batch, self._get_allocated_sequences(batch), strict=True):
            batches_by_adapter[sequence.adapter_id].append(scheduled)
        outputs_by_id: dict[int, SequenceOutput] = {}
        for adapter_id, adapter_batch in batches_by_adapter.items():
            self._context.set_adapter(self._adapters[adapter_id])
            if self._sampler:
                outputs = self._run_generation(adapter_batch, self._sampler)
            else:
                outputs = self._run_pooling(adapter_batch)
            outputs_by_id.update(zip((scheduled.sequence_id for scheduled in adapter_batch), outputs, strict=True))
        return [outputs_by_id[scheduled.sequence_id] for scheduled in batch]

    def close(self) -> None:
        self._context.close()
        self._api.llama_model_free(self._model)  # also frees its adapters
        vars(self).clear()

    def _run_generation(self, batch: list[ScheduledSequence], sampler: BatchSampler) -> list[SequenceOutput]:
        chunks = [self._advance_sequence(scheduled, scheduled.output_count) for scheduled in batch]
        self._context.decode(chunks)
        row_count = sum(scheduled.output_count for scheduled in batch)
        if not row_count:
            return [SequenceOutput() for _ in batch]
        logits = self._context.get_logits(row_count, self._output_size)
        outputs = []
        first_row = 0
        for scheduled, chunk in zip(batch, chunks, strict=True):
            rows = logits[first_row : first_row + scheduled.output_count]
            first_row += scheduled.output_count
            if not scheduled.output_count:
                outputs.append(SequenceOutput())
            elif scheduled.sampling:
                first_position = chunk.start_position + len(chunk.tokens) - scheduled.output_count + 1
                outputs += sampler.sample_batch(rows, [scheduled], [first_position])
            else:
                outputs.append(SequenceOutput.from_rows(rows.copy()))
        return outputs

    def _run_pooling(self, batch: list[ScheduledSequence]) -> list[SequenceOutput]:
        chunks = [self._advance_sequence(scheduled, len(scheduled.tokens)) for scheduled in batch]
        self._context.decode(chunks, self._build_token_type_embeddings(batch))
        is_reranker = self._graph.task is Task.RANK
        width = self._api.llama_model_n_cls_out(self._model) if is_reranker else self._output_size
        pooled = [self._context.get_pooled_output(chunk.slot, width) for chunk in chunks]
        if is_reranker and width > 1:
            # The sigmoid of the difference of two logits equals the softmax probability of the second.
            pooled = [np.diff(logits) for logits in pooled]
        return [SequenceOutput.from_rows(rows) for rows in pooled]

    def _build_token_type_embeddings(self, batch: list[ScheduledSequence]) -> FloatArray | None:
        """Return input embeddings that encode token types, or None if no token has type 1.

        llama.cpp adds the embedding of type 0 to every token, so tokens of type 1 get the difference added here.
        """
        token_types = self._tensors.get(keys.TOKEN_TYPES_WEIGHT)
        has_text_pairs = any(scheduled.token_type_boundary is not None for scheduled in batch)
        if not has_text_pairs or token_types is None or token_types.row_count < 2:
            return None
        table = self._tensors[keys.TOKEN_EMBD_WEIGHT]
        first_type, second_type = token_types.read_floats(0, 2)
        sequence_embeddings = []
        for scheduled in batch:
            embeddings = np.concatenate([table.read_floats(token, 1) for token in scheduled.tokens])
            embeddings[scheduled.token_type_boundary or len(scheduled.tokens) :] += second_type - first_type
            sequence_embeddings.append(embeddings)
        return np.concatenate(sequence_embeddings)

    def _advance_sequence(self, scheduled: ScheduledSequence, output_count: int) -> SequenceChunk:
        sequence = self._sequences[scheduled.sequence_id]
        assert sequence.slot is not None
        chunk = SequenceChunk(sequence.slot, sequence.length, scheduled.tokens, output_count)
        sequence.length += len(scheduled.tokens)
        return chunk

    def _require_supported(self) -> None:
        if reason := self._find_unsupported_reason():
            raise UnsupportedError(
                f"{self._graph.checkpoint.origin}: the llama.cpp back end cannot run this model: {reason}. "
                "Choose another model, or set PUNA_BACKEND=cpu for a family that puna runs itself."
            )

    def _find_unsupported_reason(self) -> str | None:
        api = self._api
        model = self._model
        if api.llama_model_has_encoder(model) and api.llama_model_has_decoder(model):
            return "it is an encoder-decoder model"
        if api.llama_model_is_diffusion(model):
            return "it is a diffusion model"
        match self._graph.task:
            case Task.RANK if self._graph.is_causal:
                return "it is a reranker with causal attention"
            case Task.RANK:
                label_count = api.llama_model_n_cls_out(model)
                return f"it is a classifier with {label_count} labels" if label_count > 2 else None
            case Task.EMBED:
                output_size = api.llama_model_n_embd_out(model)
            case Task.GENERATE:
                output_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        if output_size != self._output_size:
            return f"llama.cpp reports output size {output_size}, but the GGUF header gives {self._output_size}"
        return None
