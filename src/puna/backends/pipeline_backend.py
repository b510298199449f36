"""The `Backend` for a model whose layers are on several devices. `pipeline`, which needs Triton, is imported on use."""

from collections.abc import Mapping, Sequence

from puna.backends.cuda import discovery
from puna.backends.interface import GpuLayerRange, MemoryEstimate, ModelRunner, RunnerOptions
from puna.formats.tensor import Tensor
from puna.graph.model_graph import ModelGraph


class PipelineBackend:
    supports_gpu_ranges = True

    def supports(self, graph: ModelGraph, gpu_ranges: Sequence[GpuLayerRange]) -> bool:
        return any(gpu_range.layers.start for gpu_range in gpu_ranges)

    def estimate_memory(
        self, graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions
    ) -> MemoryEstimate:
        from puna.backends.pipeline import estimate_memory

        return estimate_memory(graph, tensors, options)

    def create_runner(self, graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions) -> ModelRunner:
        from puna.backends.pipeline import PipelineRunner

        return PipelineRunner(graph, tensors, options, discovery.get_usable_devices())
