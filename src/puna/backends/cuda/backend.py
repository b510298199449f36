"""The `Backend` for a model that is wholly on one NVIDIA GPU. Triton is imported on first use."""

from collections.abc import Mapping, Sequence

from puna.backends.cuda import discovery
from puna.backends.interface import GpuLayerRange, MemoryEstimate, ModelRunner, RunnerOptions
from puna.formats.tensor import Tensor
from puna.graph.model_graph import ModelGraph


class CudaBackend:
    supports_gpu_ranges = True

    def supports(self, graph: ModelGraph, gpu_ranges: Sequence[GpuLayerRange]) -> bool:
        return len(gpu_ranges) == 1 and gpu_ranges[0].layers.start == 0

    def estimate_memory(
        self, graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions
    ) -> MemoryEstimate:
        from puna.backends.cuda.memory_estimate import estimate_memory

        return estimate_memory(graph, tensors, options)

    def create_runner(self, graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions) -> ModelRunner:
        from puna.backends.cuda.runner import CudaRunner

        (gpu_range,) = options.gpu_ranges
        return CudaRunner(graph, tensors, options, discovery.get_usable_devices()[gpu_range.gpu_index])
