"""Pipeline parallelism: a ModelRunner whose first stage runs on the CPU or a GPU, and the others on GPUs."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise

import msgspec

from puna.backends.common.weight_layouts import iterate_matrices
from puna.backends.cpu import memory_estimate as cpu_memory
from puna.backends.cpu.runner import CpuRunner
from puna.backends.cuda import memory_estimate as gpu_memory
from puna.backends.cuda.device import Device
from puna.backends.cuda.runner import CudaRunner
from puna.backends.interface import MemoryEstimate, RunnerOptions, ScheduledSequence, SequenceOutput
from puna.formats.tensor import Tensor
from puna.graph.lora import LoraAdapter
from puna.graph.model_graph import ModelGraph
from puna.graph.partition import LayerPartitioner

_MAX_LENGTH = 1 << 62  # tokens


def estimate_memory(graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions) -> MemoryEstimate:
    """Estimate the GPU stages, and any CPU stage before them."""
    gpu = gpu_memory.estimate_memory(graph, tensors, options)
    cpu_layers = range(options.gpu_ranges[0].layers.start)
    if not cpu_layers:
        return gpu
    cpu = cpu_memory.estimate_memory(LayerPartitioner(graph).get_subgraph(cpu_layers), tensors, options)
    return replace(
        cpu,
        scratch_bytes=cpu.scratch_bytes + gpu.scratch_bytes,
        get_cache_bytes=lambda length: cpu.get_cache_bytes(length) + gpu.get_cache_bytes(length),
        vram_by_device=gpu.vram_by_device,
    )


class PipelineRunner:
    """Forwards every sequence and adapter call to all stages, so that they assign the same ids."""

    def __init__(
        self, graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions, devices: Sequence[Device]
    ) -> None:
        partitioner = LayerPartitioner(graph)
        gpu_ranges = options.gpu_ranges
        self.options = options
        cpu_layers = range(gpu_ranges[0].layers.start)
        ranges = [*([cpu_layers] if cpu_layers else []), *(gpu_range.layers for gpu_range in gpu_ranges)]
        subgraphs = [partitioner.get_subgraph(layers) for layers in ranges]
        self._weight_names = [{matrix.weight for matrix, _ in iterate_matrices(subgraph)} for subgraph in subgraphs]
        self._live_buffers = [partitioner.get_live_buffers(layers.start) for layers in ranges[1:]]
        self._stages: list[CpuRunner | CudaRunner] = []
        try:
            if cpu_layers:
                cpu_cache_bytes = options.cache_bytes - sum(gpu_range.cache_bytes for gpu_range in gpu_ranges)
                self._stages.append(CpuRunner(subgraphs[0], tensors, replace(options, cache_bytes=cpu_cache_bytes)))
            for gpu_range, subgraph in zip(gpu_ranges, subgraphs[-len(gpu_ranges) :], strict=True):
                stage_options = replace(options, cache_bytes=gpu_range.cache_bytes)
                self._stages.append(CudaRunner(subgraph, tensors, stage_options, devices[gpu_range.gpu_index]))
        except BaseException:
            self.close()
            raise
        assignments = list(zip(ranges, self._stages, strict=True))
        self.description = "cuda, " + "; ".join(
            f"{len(layers)} of {partitioner.layer_count} layers on {stage.description.removeprefix('cuda, ')}"
            for layers, stage in assignments
        )
        self.state_key = " ".join(f"{layers.start} {stage.state_key}" for layers, stage in assignments)

    def add_adapter(self, adapter: LoraAdapter) -> int:
        unknown = adapter.keys() - set().union(*self._weight_names)  # passed on, so that the first stage rejects them
        with ExitStack() as undo:
            for stage, weights in zip(self._stages, self._weight_names, strict=True):
                adapter_id = stage.add_adapter({name: adapter[name] for name in adapter.keys() & weights | unknown})
                undo.callback(stage.remove_adapter, adapter_id)
            undo.pop_all()
        return adapter_id

    def remove_adapter(self, adapter_id: int) -> None:
        for stage in self._stages:
            stage.remove_adapter(adapter_id)

    def create_sequence(self, adapter_id: int | None = None, long_rope: bool = False) -> int:
        (sequence_id,) = {stage.create_sequence(adapter_id, long_rope) for stage in self._stages}
        return sequence_id

    def fork_sequence(self, sequence_id: int, length: int) -> tuple[int, int]:
        (child,) = {stage.fork_sequence(sequence_id, length)[0] for stage in self._stages}
        return child, self.truncate_sequence(child, length)

    def truncate_sequence(self, sequence_id: int, length: int) -> int:
        """Truncate all stages to one length: a sliding window or recurrent state may force a shorter one."""
        while True:
            lengths = {stage.truncate_sequence(sequence_id, length) for stage in self._stages}
            length = min(lengths)
            if len(lengths) == 1:
                return length

    def free_sequence(self, sequence_id: int) -> None:
        for stage in self._stages:
            stage.free_sequence(sequence_id)

    def allocate_slots(self, sequence_id: int, token_count: int) -> bool:
        if all(stage.allocate_slots(sequence_id, token_count) for stage in self._stages):
            return True
        self.truncate_sequence(sequence_id, _MAX_LENGTH)  # releases the slots that earlier stages allocated
        return False

    def allocate_rollback_state(self, sequence_id: int, length: int) -> bool:
        return all(stage.allocate_rollback_state(sequence_id, length) for stage in self._stages)

    def execute_model(self, batch: Sequence[ScheduledSequence]) -> list[SequenceOutput]:
        token_count = sum(len(scheduled.tokens) for scheduled in batch)
        without_outputs = [
            ScheduledSequence(
                scheduled.sequence_id, scheduled.tokens, token_type_boundary=scheduled.token_type_boundary
            )
            for scheduled in batch
        ]
        for (stage, next_stage), buffers in zip(pairwise(self._stages), self._live_buffers, strict=True):
            assert isinstance(next_stage, CudaRunner)
            stage.execute_model(without_outputs)
            for buffer in buffers:
                next_stage.set_intermediate(buffer, stage.get_intermediate(buffer, token_count))
        return self._stages[-1].execute_model(batch)

    def export_state(self, sequence_id: int, length: int) -> bytes:
        copy, length = self.fork_sequence(sequence_id, length)
        try:
            return msgspec.msgpack.encode([stage.export_state(copy, length) for stage in self._stages])
        finally:
            self.free_sequence(copy)

    def import_state(self, sequence_id: int, data: bytes | memoryview) -> int:
        try:
            states = msgspec.msgpack.decode(data, type=list[memoryview])
            lengths = {
                stage.import_state(sequence_id, state) for stage, state in zip(self._stages, states, strict=True)
            }
        except msgspec.DecodeError, ValueError:
            lengths = {0}
        return self.truncate_sequence(sequence_id, lengths.pop() if len(lengths) == 1 else 0)

    def get_used_cache_bytes(self) -> int:
        return sum(stage.get_used_cache_bytes() for stage in self._stages)

    def close(self) -> None:
        while self._stages:
            self._stages.pop().close()
