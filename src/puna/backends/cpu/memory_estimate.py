"""Estimates the memory that a CpuRunner allocates, from the graph and the tensor shapes alone."""

import functools
import math
from collections.abc import Mapping

from puna.backends.common.panels import PanelLayout
from puna.backends.common.weight_layouts import MatrixKey
from puna.backends.cpu import attention, moe, row_attention
from puna.backends.cpu.kernels.activation_format import choose_activation_format
from puna.backends.cpu.kernels.batch_layout import get_row_stride
from puna.backends.cpu.layouts import choose_layouts
from puna.backends.cpu.lowering import split_at_output_gather
from puna.backends.cpu.mapped_weights import find_sparse_tensors
from puna.backends.cpu.replay import get_log_row_floats
from puna.backends.cpu.weights import align_to_cache_line
from puna.backends.interface import MemoryEstimate, RunnerOptions
from puna.formats.tensor import Tensor
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import Attention, Embed, GatedDeltaNet
from puna.jit import Isa, get_selected_isa
from puna.kv_cache.config import KVCacheConfig


def make_cache_config(graph: ModelGraph, options: RunnerOptions) -> KVCacheConfig:
    return KVCacheConfig(graph, quantized=options.cache_type.startswith("q"))


def get_thread_scratch_bytes(graph: ModelGraph) -> int:
    """Return the scratch size of one thread: the widest padded row or an attention tile, whichever is larger."""
    tile_floats = [attention.count_scratch_floats(op) for op in graph.ops if isinstance(op, Attention)]
    tile_floats += [row_attention.count_scratch_floats(op, graph.buffer_widths) for op in graph.ops]
    return 4 * max(get_row_stride(max(graph.buffer_widths.values())) + 256, *tile_floats, 0)


def estimate_memory(graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions) -> MemoryEstimate:
    isa = get_selected_isa()
    matrix_layouts = choose_layouts(graph, tensors, isa)
    matrix_bytes = sum(align_to_cache_line(layout.nbytes) for layout in matrix_layouts.values())
    matrix_names = {name for name, _ in matrix_layouts}
    vector_bytes = sum(
        4 * math.prod(tensor.shape)
        for name, tensor in tensors.items()
        if name not in matrix_names and len(tensor.shape) == 1
    )
    # Of a mapped tensor, only the fraction that one token reads has to be resident.
    read_fractions = find_sparse_tensors(graph, tensors) if options.use_mmap else {}
    mapped_bytes = sum(
        int(align_to_cache_line(layout.nbytes) * (1 - read_fractions.get(name, 1)))
        for (name, _), layout in matrix_layouts.items()
    )
    max_tokens = options.max_num_batched_tokens
    workspace_bytes = max_tokens * _get_workspace_bytes_per_token(graph, matrix_layouts, isa)
    workspace_bytes += 4 * options.max_output_rows * get_log_row_floats(graph)
    cache_config = make_cache_config(graph, options)
    return MemoryEstimate(
        weight_bytes=matrix_bytes + vector_bytes - mapped_bytes,
        mapped_bytes=mapped_bytes,
        scratch_bytes=_get_buffer_bytes(graph, options) + workspace_bytes,
        get_cache_bytes=functools.partial(cache_config.get_max_sequence_bytes, max_num_batched_tokens=max_tokens),
    )


def _get_buffer_bytes(graph: ModelGraph, options: RunnerOptions) -> int:
    """Return the size of the graph's activation buffers. Those written after the output gather have fewer rows."""
    token_ops, _ = split_at_output_gather(graph)
    per_token_buffers = {name for op in token_ops for name in op.output_buffers}
    row_counts = {
        name: options.max_num_batched_tokens if name in per_token_buffers else options.max_output_rows
        for name in graph.buffer_widths
    }
    return sum(4 * get_row_stride(width) * row_counts[name] for name, width in graph.buffer_widths.items())


def _get_workspace_bytes_per_token(graph: ModelGraph, layouts: Mapping[MatrixKey, PanelLayout], isa: Isa) -> int:
    """Return the size of one token's quantized activations, MoE arrays and convolution outputs."""
    embedding_tables = {op.table for op in graph.ops if isinstance(op, Embed)}
    # Sets, because the workspace shares arrays of equal size between layers.
    input_bytes = {
        choose_activation_format(layout.format, isa, is_multi_token=True).get_token_bytes(layout.blocks_per_row)
        for (name, _), layout in layouts.items()
        if name not in embedding_tables
    }
    conv_widths = {graph.buffer_widths[op.source] for op in graph.ops if isinstance(op, GatedDeltaNet)}
    conv_bytes = 4 * sum(map(get_row_stride, conv_widths))
    return sum(input_bytes) + moe.get_scratch_bytes_per_token(graph, layouts, isa) + conv_bytes
