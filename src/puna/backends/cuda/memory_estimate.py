"""Estimates VRAM for a range of layers, and assigns layers to GPUs."""

import functools
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence

from puna.backends.common.weight_layouts import iterate_matrices
from puna.backends.cuda.device import CountingDevice
from puna.backends.cuda.device_buffers import DeviceBuffers
from puna.backends.interface import GpuLayerRange, MemoryEstimate, RunnerOptions
from puna.formats.tensor import Tensor
from puna.graph.model_graph import ModelGraph
from puna.graph.partition import LayerPartitioner

# Estimated VRAM per GPU for code, CUDA graphs, the sampler, scratch for rare buckets and the allocator's rounding.
VRAM_HEADROOM_BYTES = 300_000_000
_LIBRARY_BYTES = 400_000_000  # host memory for Triton's compiler and NVIDIA's driver


def estimate_memory(graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions) -> MemoryEstimate:
    """Estimate the layers in `options.gpu_ranges`: their VRAM, and the host memory that serves them."""
    partitioner = LayerPartitioner(graph)
    vram_by_device = {
        gpu_range.gpu_index: _estimate_gpu_memory(partitioner.get_subgraph(gpu_range.layers), tensors, options)
        for gpu_range in options.gpu_ranges
    }
    # Each tensor is staged whole in host memory during loading; afterwards the sampler keeps logits there.
    largest_tensor_bytes = max(tensors[matrix.weight].nbytes for matrix, _ in iterate_matrices(graph))
    logits_bytes = 2 * 4 * graph.buffer_widths[graph.output_buffer] * options.max_output_rows
    return MemoryEstimate(
        weight_bytes=0,
        scratch_bytes=_LIBRARY_BYTES + max(largest_tensor_bytes, logits_bytes),
        get_cache_bytes=lambda length: sum(gpu.get_cache_bytes(length) for gpu in vram_by_device.values()),
        vram_by_device=vram_by_device,
    )


def _estimate_gpu_memory(subgraph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions) -> MemoryEstimate:
    counter = CountingDevice()
    buffers = DeviceBuffers(subgraph, tensors, options, counter)
    weight_bytes = buffers.weights.total_bytes
    get_cache_bytes = functools.partial(
        buffers.cache_config.get_max_sequence_bytes, max_num_batched_tokens=options.max_num_batched_tokens
    )
    return MemoryEstimate(weight_bytes, counter.allocated_bytes - weight_bytes + VRAM_HEADROOM_BYTES, get_cache_bytes)


def assign_gpu_layers(
    graph: ModelGraph,
    tensors: Mapping[str, Tensor],
    options: RunnerOptions,
    free_vram: Mapping[int, int],
    context_length: int,
    max_gpu_layers: int | None,
) -> tuple[tuple[GpuLayerRange, ...], bool]:
    """Assign layers to GPUs from the last layer backward, in the order of `free_vram`.

    Each GPU keeps KV cache space for one sequence of `context_length` tokens. Return the layer ranges, and whether
    lack of VRAM left on the CPU any layer that `max_gpu_layers` allows on a GPU.
    """
    partitioner = LayerPartitioner(graph)
    split_points = [
        split_point
        for split_point in partitioner.split_points
        if max_gpu_layers is None or partitioner.layer_count - split_point <= max_gpu_layers
    ]

    @functools.cache
    def estimate_range(first: int, end: int) -> MemoryEstimate:
        return _estimate_gpu_memory(partitioner.get_subgraph(range(first, end)), tensors, options)

    def fill_gpus(gpu_indices: Sequence[int], context_length: int) -> list[GpuLayerRange]:
        gpu_ranges: list[GpuLayerRange] = []
        for gpu_index in gpu_indices:
            end = gpu_ranges[0].layers.start if gpu_ranges else partitioner.layer_count

            def can_fit(first: int, end: int = end, gpu_index: int = gpu_index) -> bool:
                estimate = estimate_range(first, end)
                fixed_bytes = estimate.weight_bytes + estimate.scratch_bytes
                return fixed_bytes + estimate.get_cache_bytes(context_length) <= free_vram[gpu_index]

            first = _find_first_fitting([split_point for split_point in split_points if split_point < end], can_fit)
            if first is not None:
                gpu_ranges.insert(0, GpuLayerRange(gpu_index, range(first, end)))
        return gpu_ranges

    def covers_all_layers(gpu_ranges: Sequence[GpuLayerRange]) -> bool:
        return [gpu_range.layers.start for gpu_range in gpu_ranges[:1]] == split_points[:1]

    gpu_ranges = fill_gpus(list(free_vram), context_length)
    # The last GPU to be filled has spare VRAM. Spreading the layers evenly turns that into a longer context.
    while len(gpu_ranges) > 1 and context_length < graph.context_length:
        context_length *= 2
        rebalanced = fill_gpus([gpu_range.gpu_index for gpu_range in reversed(gpu_ranges)], context_length)
        if not covers_all_layers(rebalanced):
            break
        gpu_ranges = rebalanced
    return tuple(gpu_ranges), not covers_all_layers(gpu_ranges)


def _find_first_fitting(split_points: Sequence[int], can_fit: Callable[[int], bool]) -> int | None:
    index = 0 if not split_points or can_fit(split_points[0]) else bisect_left(split_points, True, 1, key=can_fit)
    return split_points[index] if index < len(split_points) else None
