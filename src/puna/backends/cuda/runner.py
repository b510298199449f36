"""The ModelRunner for one GPU. A step uploads the batch descriptor and replays one CUDA graph."""

import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from puna.backends.common.paged_runner import PagedRunner
from puna.backends.cuda.batch import GraphBucket
from puna.backends.cuda.device import Device, Pointer
from puna.backends.cuda.device_buffers import DeviceBuffers
from puna.backends.cuda.sampler import GpuSampler
from puna.backends.interface import RunnerOptions, ScheduledSequence, SequenceOutput
from puna.errors import OutOfMemoryError
from puna.formats.tensor import Tensor
from puna.graph.lora import LoraAdapter
from puna.graph.model_graph import ModelGraph, Task
from puna.kv_cache.blocks import KVBlock
from puna.version import __version__

_MAX_CACHED_GRAPHS = 64


class GpuKVBlock(KVBlock):
    def __init__(self, device: Device, size: int) -> None:
        self._device = device
        self._memory = device.allocate(size, "u8")
        super().__init__(self._memory.address, size)

    def fill(self, source: KVBlock | memoryview | None) -> None:
        if isinstance(source, KVBlock):
            self._device.copy(self.address, source.address, self.size)
        elif source is None:
            self._device.fill_zeros(self.address, self.size)
        else:
            self._device.write(self.address, np.frombuffer(source, np.uint8))

    def read_bytes(self) -> memoryview:
        data = np.empty(self.size, np.uint8)
        self._device.read(self.address, data)
        return data.data


class CudaRunner(PagedRunner):
    """Runs a whole model, or one pipeline stage. Its KV cache is always F16."""

    def __init__(
        self, graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions, device: Device
    ) -> None:
        self._graph = graph
        self._device = device
        self._pooled = graph.task is not Task.GENERATE
        self.description = f"cuda, {device.name}"
        self.state_key = f"cuda {__version__} {device.name}"
        with self._translate_memory_error("load the model"):
            self._buffers = buffers = DeviceBuffers(graph, tensors, options, device)
            self._output = buffers.get_buffer(graph.output_buffer, is_gathered=True)
            self._output_width = graph.buffer_widths[graph.output_buffer]
            capacity = buffers.batch.outputs.capacity
            self._sampler = None if self._pooled else GpuSampler(device, self._output, self._output_width, capacity)
            buffers.weights.load()
        self._get_cuda_graph = functools.lru_cache(_MAX_CACHED_GRAPHS)(self._compile_graph)
        super().__init__(buffers.cache_config, options, functools.partial(GpuKVBlock, device))

    def add_adapter(self, adapter: LoraAdapter) -> int:
        with self._translate_memory_error("load the adapter"):
            return self._buffers.lora_table.add_adapter(adapter)

    def remove_adapter(self, adapter_id: int) -> None:
        self._buffers.lora_table.remove_adapter(adapter_id)

    def execute_model(self, batch: Sequence[ScheduledSequence]) -> list[SequenceOutput]:
        sequences = self._get_allocated_sequences(batch)
        with self._translate_memory_error("run this step"):
            bucket = self._buffers.batch.upload(batch, sequences)
            replay_graph = self._get_cuda_graph(bucket)
            replay_graph()
            for scheduled, sequence in zip(batch, sequences, strict=True):
                sequence.length += len(scheduled.tokens)
            positions = [
                sequence.length - scheduled.output_count + 1
                for scheduled, sequence in zip(batch, sequences, strict=True)
            ]
            sampled = self._sampler.sample_batch(batch, positions) if self._sampler else [None] * len(batch)
        counts = [1 if self._pooled else scheduled.output_count for scheduled in batch]
        entries = zip(sampled, accumulate(counts, initial=0), counts, strict=False)
        results = [result or self._read_output(first_row, count) for result, first_row, count in entries]
        self._device.synchronize()  # the engine times each step
        return results

    def set_intermediate(self, buffer: str, rows: NDArray[np.float32]) -> None:
        """Set the input activations of the next step, for a pipeline stage after the first."""
        self._device.write(self._buffers.get_buffer(buffer).address, rows)

    def get_intermediate(self, buffer: str, token_count: int) -> NDArray[np.float32]:
        """Return the last step's activations in `buffer`, for a pipeline stage before the last."""
        return self._read_rows(self._buffers.get_buffer(buffer), token_count, self._graph.buffer_widths[buffer])

    def close(self) -> None:
        vars(self).clear()
        gc.collect()  # VRAM is freed with its last Pointer, and the caches hold some in reference cycles

    def _read_output(self, first_row: int, count: int) -> SequenceOutput:
        if not count:
            return SequenceOutput()
        rows = self._read_rows(self._output + first_row * self._output_width, count, self._output_width)
        return SequenceOutput.from_rows(rows)

    def _read_rows(self, start: Pointer, count: int, width: int) -> NDArray[np.float32]:
        rows = np.empty((count, width), np.float32)
        self._device.read(start.address, rows)
        return rows

    def _compile_graph(self, bucket: GraphBucket) -> Callable[[], None]:
        return self._device.compile_graph(self._buffers.lower_graph(bucket))

    @contextmanager
    def _translate_memory_error(self, purpose: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise OutOfMemoryError(
                f"{self._device.name} has too little free memory to {purpose}. "
                "Close other programs that use the GPU, or load the model with a lower `num_gpu`."
            ) from None
