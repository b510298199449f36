"""Runs a vision tower on the CPU, one stage and one chunk of rows at a time.

Only the residual stream and two layers' keys and values have a row for every patch. All other buffers hold one chunk.
"""

import sys
from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from puna.backends.common.threads import get_thread_count
from puna.backends.cpu import memory_estimate
from puna.backends.cpu.attention import get_key_spans, get_rope_positions
from puna.backends.cpu.batch import BatchDescriptor
from puna.backends.cpu.context import LoweringContext, Workspace
from puna.backends.cpu.kernels.vision import ClampArgs, StandardizeArgs, clamp_rows, standardize_rows
from puna.backends.cpu.lowering import lower_ops
from puna.backends.cpu.vision_padding import pad_mlp_widths
from puna.backends.cpu.weights import HostWeights
from puna.backends.interface import MemoryEstimate, RunnerOptions, ScheduledSequence
from puna.graph.model_graph import HIDDEN
from puna.graph.ops import Op
from puna.graph.vision import Clamp, StageInput, Standardize, VisionStage
from puna.jit import Isa, get_selected_isa
from puna.jit.memory import allocate_array
from puna.jit.pool import ThreadPool
from puna.jit.records import PackedRecords
from puna.kv_cache.blocks import HostKVBlock
from puna.kv_cache.config import KVCacheConfig
from puna.kv_cache.paged import PagedKVCache, SequenceState
from puna.models.vision.build import VisionModel
from puna.multimodal.patches import PatchSequence

MAX_CHUNK_ROWS = 256

Floats = NDArray[np.float32]


def estimate_vision_memory(model: VisionModel) -> MemoryEstimate:
    """Predict what a CpuVisionRunner allocates. `get_cache_bytes` takes the token count of one crop."""
    model = pad_mlp_widths(model)
    graph = model.graph
    options = RunnerOptions(cache_bytes=0, max_num_batched_tokens=MAX_CHUNK_ROWS)
    estimate = memory_estimate.estimate_memory(graph.model_graph, model.tensors, options)

    def get_crop_bytes(token_count: int) -> int:
        row_count = token_count * model.config.merge_size**2 + 1
        return estimate.get_cache_bytes(row_count) + 4 * row_count * graph.buffer_widths[HIDDEN]

    return replace(estimate, get_cache_bytes=get_crop_bytes)


class CpuVisionRunner:
    """Owns a tower's weights. It is not thread-safe, but several `encode_crop` generators may be interleaved."""

    def __init__(self, model: VisionModel, options: RunnerOptions, isa: Isa | None = None) -> None:
        model = pad_mlp_widths(model)
        self._graph = model.graph
        self._isa = isa or get_selected_isa()
        graph = model.graph.model_graph
        thread_count = get_thread_count(options)
        self._weights = HostWeights(graph, model.tensors, self._isa, thread_count)
        self._cache_config = KVCacheConfig(graph, quantized=False)
        self._batch = BatchDescriptor(MAX_CHUNK_ROWS, 1, is_pooled=False, split_kv_below=0)
        self._workspace = Workspace()
        self._context = self._make_context()
        self._programs = [self._lower_stage(stage) for stage in model.graph.stages]
        self._pool = ThreadPool(thread_count, memory_estimate.get_thread_scratch_bytes(graph))

    def encode_crop(self, patches: PatchSequence, output: Floats) -> Generator[None]:
        """Write one row of `output` for each image token, in row-major order. Yield after each chunk of each stage."""
        cache = PagedKVCache(self._cache_config, sys.maxsize, HostKVBlock)
        sequence = cache.create_sequence(adapter_id=0, long_rope=False)
        if not cache.allocate_slots(sequence, patches.row_count):
            raise MemoryError
        hidden = allocate_array((patches.row_count, self._graph.buffer_widths[HIDDEN]), np.float32, use_huge_pages=True)
        outputs = output.reshape(len(output), self._graph.output_count, -1)
        for stage, program in zip(self._graph.stages, self._programs, strict=True):
            row_count = patches.row_count if stage.output_index is None else len(output)
            for rows in _iterate_chunks(row_count):
                self._write_inputs(stage, patches, hidden, rows)
                self._run_chunk(program, sequence, rows)
                if stage.output_index is None:
                    hidden[rows] = self._get_rows(stage.target, rows)
                else:
                    outputs[patches.token_order[rows], stage.output_index] = self._get_rows(stage.target, rows)
                yield

    def close(self) -> None:
        self._pool.close()
        vars(self).clear()

    def _run_chunk(self, program: PackedRecords, sequence: SequenceState, rows: slice) -> None:
        sequence.length = rows.start
        self._batch.write([ScheduledSequence(0, [0] * (rows.stop - rows.start))], [sequence])
        self._pool.run(program)

    def _write_inputs(self, stage: VisionStage, patches: PatchSequence, hidden: Floats, rows: slice) -> None:
        source = self._get_rows(stage.source, rows)
        if stage.input is StageInput.PIXELS:
            source[:] = patches.compute_pixels(rows)
            self._get_rows(HIDDEN, rows)[:] = patches.compute_position_embeddings(rows)
        elif stage.input is StageInput.PATCHES:
            source[:] = hidden[rows]
        else:
            group_size = patches.patches_per_token
            groups = hidden[rows.start * group_size : rows.stop * group_size].reshape(len(source), group_size, -1)
            source[:] = _merge_patches(stage.input, groups)
            return
        get_rope_positions(self._context)[: len(source)] = patches.positions[rows]
        key_spans = patches.window_spans[rows] if stage.is_windowed else (0, patches.row_count)
        get_key_spans(self._context)[: len(source)] = key_spans

    def _get_rows(self, buffer: str, rows: slice) -> Floats:
        return self._context.get_buffer(buffer)[: rows.stop - rows.start, : self._graph.buffer_widths[buffer]]

    def _lower_stage(self, stage: VisionStage) -> PackedRecords:
        context = self._make_context()  # a new one, so that each stage computes the RoPE table of its chunk
        return PackedRecords.concatenate([phase for op in stage.ops for phase in _lower_op(context, op)])

    def _make_context(self) -> LoweringContext:
        return LoweringContext(
            isa=self._isa,
            weights=self._weights,
            buffer_widths=self._graph.buffer_widths,
            workspace=self._workspace,
            batch=self._batch,
            cache_config=self._cache_config,
            rows=self._batch.tokens,
            is_multi_token=True,
            lora_table=None,
        )


def _iterate_chunks(row_count: int) -> Iterator[slice]:
    """Divide the rows into chunks of nearly equal size."""
    chunk_count = -(-row_count // MAX_CHUNK_ROWS)
    chunk_size = -(-row_count // chunk_count)
    return (slice(start, min(start + chunk_size, row_count)) for start in range(0, row_count, chunk_size))


def _merge_patches(merge: StageInput, groups: Floats) -> Floats:
    """Reduce `groups`, of shape (image tokens, patches per token, width), to one row per token."""
    if merge is StageInput.AVERAGED:
        return np.asarray(groups.mean(axis=1))
    return (groups.swapaxes(1, 2) if merge is StageInput.INTERLEAVED else groups).reshape(len(groups), -1)


def _lower_op(context: LoweringContext, op: Op) -> list[PackedRecords]:
    if not isinstance(op, Clamp | Standardize):
        return lower_ops(context, (op,))
    width = context.buffer_widths[op.source]
    buffers = {"source": context.get_buffer(op.source), "target": context.get_buffer(op.target)}
    if isinstance(op, Clamp):
        kernel = clamp_rows
        arguments = ClampArgs.pack(**buffers, low=op.low, high=op.high)
    else:
        kernel = standardize_rows
        get_vector = context.weights.get_vector
        arguments = StandardizeArgs.pack(**buffers, bias=get_vector(op.bias), scale=get_vector(op.scale))
    return [context.make_row_phase(kernel.compile(context.isa, width=width), arguments, width)]
