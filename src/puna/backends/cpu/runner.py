"""The CPU's ModelRunner. Python writes the batch description, and one native call runs the whole forward pass."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from puna.backends.common.batch_sampler import BatchSampler
from puna.backends.common.paged_runner import PagedRunner
from puna.backends.common.threads import get_thread_count
from puna.backends.cpu import memory_estimate
from puna.backends.cpu.batch import BatchDescriptor
from puna.backends.cpu.context import LoweringContext, Workspace
from puna.backends.cpu.image_inputs import write_image_inputs
from puna.backends.cpu.layouts import uses_int16
from puna.backends.cpu.lora import LoraTable
from puna.backends.cpu.lowering import lower_ops, split_at_output_gather
from puna.backends.cpu.replay import ReplayLog
from puna.backends.cpu.weights import HostWeights
from puna.backends.interface import RunnerOptions, ScheduledSequence, SequenceOutput
from puna.errors import InferenceError
from puna.formats.tensor import Tensor
from puna.graph.image_inputs import ImageInputSpec, insert_image_inputs
from puna.graph.lora import LoraAdapter
from puna.graph.model_graph import ModelGraph, Task
from puna.graph.ops import Attention, Op
from puna.jit import Isa, get_selected_isa
from puna.jit.compiler import compute_fingerprint
from puna.jit.pool import ThreadPool
from puna.jit.records import PackedRecords
from puna.kv_cache.blocks import HostKVBlock
from puna.kv_cache.recurrent import HybridKVCache

_MIN_ATTENTION_ITEMS_PER_THREAD = 8  # with fewer, decode uses split-KV attention


class CpuRunner(PagedRunner):
    def __init__(
        self, graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions, isa: Isa | None = None
    ) -> None:
        super().__init__(memory_estimate.make_cache_config(graph, options), options, HostKVBlock)
        self._graph = graph
        self._isa = isa or get_selected_isa()
        thread_count = get_thread_count(options)
        self.description = f"cpu, {self._isa.name}, {thread_count} thread{'s' * (thread_count > 1)}"
        self.state_key = f"{compute_fingerprint(__file__, self._isa)} {options.cache_type} {uses_int16(self._isa)}"
        self._weights = HostWeights(graph, tensors, self._isa, thread_count, options.use_mmap, options.weight_cache)
        num_kv_heads = min((op.num_kv_heads for op in graph.ops if isinstance(op, Attention)), default=1)
        split_kv_below = -(-_MIN_ATTENTION_ITEMS_PER_THREAD * thread_count // num_kv_heads) if thread_count > 1 else 0
        self._batch = BatchDescriptor(
            options.max_num_batched_tokens,
            min(options.max_output_rows, options.max_num_batched_tokens),
            graph.task is not Task.GENERATE,
            split_kv_below,
        )
        self._workspace = Workspace()
        self._lora_table = LoraTable(graph, self._weights)
        self._replay_log = None
        if isinstance(self._cache, HybridKVCache):
            context = self._make_context(is_gathered=False, is_multi_token=True)
            self._replay_log = ReplayLog(graph, self._cache, context)
        self._phases: dict[tuple[bool, bool, bool, ImageInputSpec | None], list[PackedRecords]] = {}
        self._programs: dict[tuple[bool, bool, bool, ImageInputSpec | None], PackedRecords] = {}
        # Lowering reads the norm weights and biases, so corruption in one of them fails the load.
        self._get_program(has_multiple_tokens=True, has_multiple_outputs=False, has_lora=False)
        output_width = graph.buffer_widths[graph.output_buffer]
        self._output = self._make_context(is_gathered=True).get_buffer(graph.output_buffer)[:, :output_width]
        self._pool = ThreadPool(thread_count, memory_estimate.get_thread_scratch_bytes(graph))
        self._sampler = BatchSampler(output_width, self._pool) if graph.task is Task.GENERATE else None

    def add_adapter(self, adapter: LoraAdapter) -> int:
        return self._lora_table.add_adapter(adapter)

    def remove_adapter(self, adapter_id: int) -> None:
        self._lora_table.remove_adapter(adapter_id)

    def allocate_rollback_state(self, sequence_id: int, length: int) -> bool:
        if isinstance(self._cache, HybridKVCache):
            return self._cache.allocate_rollback_state(self._sequences[sequence_id], length)
        return True

    def truncate_sequence(self, sequence_id: int, length: int) -> int:
        if self._replay_log and self._replay_log.roll_back(self._sequences[sequence_id], length, self._pool):
            return length
        return super().truncate_sequence(sequence_id, length)

    def execute_model(self, batch: Sequence[ScheduledSequence]) -> list[SequenceOutput]:
        sequences = self._get_allocated_sequences(batch)
        token_count, output_count = self._batch.write(batch, sequences)
        if self._replay_log:
            self._replay_log.begin_step(batch, sequences)
        has_lora = any(sequence.adapter_id for sequence in sequences)
        image_spec = next((scheduled.image_inputs.spec for scheduled in batch if scheduled.image_inputs), None)
        if image_spec:
            write_image_inputs(self._make_context(is_gathered=False), batch, sequences)
        if self._weights.is_stale():
            self._weights.reload_matrices()
        self._pool.run(self._get_program(token_count > 1, output_count > 1, has_lora, image_spec))
        if self._weights.is_stale():
            raise InferenceError("Another program modified the cached weights under PUNA_CACHE. Retry the request.")
        positions = []
        for scheduled, sequence in zip(batch, sequences, strict=True):
            sequence.length += len(scheduled.tokens)
            positions.append(sequence.length - scheduled.output_count + 1)
        if self._sampler:
            return self._sampler.sample_batch(self._output, batch, positions)
        return [SequenceOutput.from_rows(self._output[index : index + 1].copy()) for index in range(len(batch))]

    def get_intermediate(self, buffer: str, token_count: int) -> NDArray[np.float32]:
        """Return the last step's rows of `buffer`, for the next pipeline stage."""
        rows = self._make_context(is_gathered=False).get_buffer(buffer)
        return rows[:token_count, : self._graph.buffer_widths[buffer]]

    def close(self) -> None:
        self._pool.close()
        vars(self).clear()

    def _get_program(
        self,
        has_multiple_tokens: bool,
        has_multiple_outputs: bool,
        has_lora: bool,
        image_spec: ImageInputSpec | None = None,
    ) -> PackedRecords:
        """Return the phases of a whole step. Each variant is lowered and compiled on first use."""
        key = has_multiple_tokens, has_multiple_outputs, has_lora, image_spec
        if key not in self._programs:
            token_phases = self._get_phases(
                is_gathered=False, is_multi_token=has_multiple_tokens, has_lora=has_lora, image_spec=image_spec
            )
            output_phases = self._get_phases(is_gathered=True, is_multi_token=has_multiple_outputs, has_lora=has_lora)
            self._programs[key] = PackedRecords.concatenate([*token_phases, *output_phases])
        return self._programs[key]

    def _get_phases(
        self, is_gathered: bool, is_multi_token: bool, has_lora: bool, image_spec: ImageInputSpec | None = None
    ) -> list[PackedRecords]:
        """Return the phases of the ops on output rows if `is_gathered`, else those of the ops on all tokens."""
        key = is_gathered, is_multi_token, has_lora, image_spec
        if key not in self._phases:
            token_ops, output_ops = self._split_forward_ops()
            if image_spec:
                token_ops = insert_image_inputs(token_ops, image_spec)
            context = self._make_context(is_gathered, is_multi_token, has_lora)
            lower = self._replay_log.lower_logged_ops if self._replay_log and is_multi_token else lower_ops
            self._phases[key] = lower(context, output_ops if is_gathered else token_ops)
        return self._phases[key]

    def _split_forward_ops(self) -> tuple[tuple[Op, ...], tuple[Op, ...]]:
        return split_at_output_gather(self._graph)

    def _make_context(self, is_gathered: bool, is_multi_token: bool = False, has_lora: bool = False) -> LoweringContext:
        return LoweringContext(
            isa=self._isa,
            weights=self._weights,
            buffer_widths=self._graph.buffer_widths,
            workspace=self._workspace,
            batch=self._batch,
            cache_config=self._cache.config,
            rows=self._batch.outputs if is_gathered else self._batch.tokens,
            is_multi_token=is_multi_token,
            lora_table=self._lora_table if has_lora else None,
        )
