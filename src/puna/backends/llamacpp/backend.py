"""The llama.cpp `Backend`. Importing it does not load llama-cpp-python."""

from collections.abc import Mapping, Sequence

from puna.backends.interface import GpuLayerRange, MemoryEstimate, ModelRunner, RunnerOptions
from puna.backends.llamacpp.graph import LlamaCppGraph
from puna.backends.llamacpp.memory_estimate import estimate_memory
from puna.formats.tensor import Tensor
from puna.graph.model_graph import ModelGraph


class LlamaCppBackend:
    supports_gpu_ranges = False  # its ranges are of llama.cpp's own devices

    def supports(self, graph: ModelGraph, gpu_ranges: Sequence[GpuLayerRange]) -> bool:
        return isinstance(graph, LlamaCppGraph)

    def estimate_memory(
        self, graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions
    ) -> MemoryEstimate:
        assert isinstance(graph, LlamaCppGraph)
        return estimate_memory(graph, tensors, options)

    def create_runner(self, graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions) -> ModelRunner:
        from puna.backends.llamacpp.runner import LlamaCppRunner

        assert isinstance(graph, LlamaCppGraph)
        return LlamaCppRunner(graph, tensors, options)
