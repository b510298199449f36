"""Chooses the layers and experts that llama.cpp offloads to each GPU."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import partial

from puna.backends.interface import GpuLayerRange, RunnerOptions
from puna.backends.llamacpp.graph import LlamaCppGraph
from puna.backends.llamacpp.memory_estimate import VramEstimator
from puna.formats.tensor import Tensor


def assign_gpu_layers(
    graph: LlamaCppGraph,
    tensors: Mapping[str, Tensor],
    options: RunnerOptions,
    free_vram: Mapping[int, int],
    context_length: int,
    max_gpu_layers: int | None,
) -> tuple[tuple[GpuLayerRange, ...], bool]:
    """Assign layers to GPUs from the last layer backward, in the order of `free_vram`.

    Each GPU keeps KV cache space for one sequence of `context_length` tokens. Experts stay on the CPU before any
    layer does: a token reads few of them, and all of the other weights. Return the layer ranges, and whether lack of
    VRAM left on the CPU any weights of a layer that `max_gpu_layers` allows on a GPU.
    """
    estimator = VramEstimator(graph, tensors, options)
    layer_count = estimator.layer_count
    first_layer = 0 if max_gpu_layers is None else max(layer_count - max_gpu_layers, 0)
    assigner = _LayerAssigner(estimator, free_vram, first_layer)
    gpu_indices = list(free_vram)

    def fits_with_experts_from(layer: int) -> bool:
        return assigner.covers_all_layers(assigner.fill_gpus(gpu_indices, context_length, layer))

    first_expert_layer = first_layer
    if not fits_with_experts_from(first_layer):
        first_expert_layer = bisect_left(range(layer_count), True, first_layer, key=fits_with_experts_from)
    gpu_ranges = assigner.fill_gpus(gpu_indices, context_length, first_expert_layer)
    if not assigner.covers_all_layers(gpu_ranges):
        return assigner.fill_gpus(gpu_indices, context_length, first_expert_layer, is_partial=True), True
    # The last GPU to be filled has spare VRAM. Spreading the layers evenly turns that into a longer context.
    used_indices = [gpu_range.gpu_index for gpu_range in reversed(gpu_ranges)]
    while len(used_indices) > 1 and context_length < graph.context_length:
        context_length *= 2
        rebalanced = assigner.fill_gpus(used_indices, context_length, first_expert_layer)
        if not assigner.covers_all_layers(rebalanced):
            break
        gpu_ranges = rebalanced
    return gpu_ranges, any(gpu_range.cpu_expert_layers for gpu_range in gpu_ranges)


class _LayerAssigner:
    def __init__(self, estimator: VramEstimator, free_vram: Mapping[int, int], first_layer: int) -> None:
        self._estimator = estimator
        self._free_vram = free_vram
        self._first_layer = first_layer  # the first that may run on a GPU

    def covers_all_layers(self, gpu_ranges: Sequence[GpuLayerRange]) -> bool:
        return bool(gpu_ranges) and gpu_ranges[0].layers.start == self._first_layer

    def fill_gpus(
        self, gpu_indices: Sequence[int], context_length: int, first_expert_layer: int, is_partial: bool = False
    ) -> tuple[GpuLayerRange, ...]:
        """Give each GPU as many layers as fit. The experts of layers before `first_expert_layer` stay on the CPU."""
        has_cpu_weights = is_partial or self._first_layer > 0 or any(self._estimator.expert_bytes[:first_expert_layer])

        def can_fit(gpu_range: GpuLayerRange) -> bool:
            estimate = self._estimator.estimate_range(gpu_range, has_cpu_weights)
            required_bytes = estimate.weight_bytes + estimate.scratch_bytes + estimate.get_cache_bytes(context_length)
            return required_bytes <= self._free_vram[gpu_range.gpu_index]

        gpu_ranges: list[GpuLayerRange] = []
        end = self._estimator.layer_count
        for gpu_index in gpu_indices:
            make_range = partial(self._make_range, gpu_index, first_expert_layer, end)
            candidates = [make_range(start) for start in range(self._first_layer, end)]
            index = bisect_left(candidates, True, key=can_fit)
            if index < len(candidates):
                gpu_ranges.insert(0, candidates[index])
                end = candidates[index].layers.start
        return tuple(gpu_ranges)

    def _make_range(self, gpu_index: int, first_expert_layer: int, end: int, start: int) -> GpuLayerRange:
        expert_bytes = self._estimator.expert_bytes
        cpu_expert_layers = tuple(layer for layer in range(start, min(end, first_expert_layer)) if expert_bytes[layer])
        return GpuLayerRange(gpu_index, range(start, end), cpu_expert_layers=cpu_expert_layers)
