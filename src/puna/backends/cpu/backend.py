"""The CPU `Backend`."""

from collections.abc import Mapping, Sequence

from puna.backends.cpu.draft_head_runner import CpuDraftHeadRunner
from puna.backends.cpu.memory_estimate import estimate_memory
from puna.backends.cpu.runner import CpuRunner
from puna.backends.interface import GpuLayerRange, MemoryEstimate, ModelRunner, RunnerOptions
from puna.formats.tensor import Tensor
from puna.graph.draft_head import DraftHeadGraph
from puna.graph.model_graph import ModelGraph


class CpuBackend:
    supports_gpu_ranges = True

    def supports(self, graph: ModelGraph, gpu_ranges: Sequence[GpuLayerRange]) -> bool:
        return not gpu_ranges

    def estimate_memory(
        self, graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions
    ) -> MemoryEstimate:
        return estimate_memory(graph, tensors, options)

    def create_runner(self, graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions) -> ModelRunner:
        if isinstance(graph, DraftHeadGraph):
            return CpuDraftHeadRunner(graph, tensors, options)
        return CpuRunner(graph, tensors, options)
