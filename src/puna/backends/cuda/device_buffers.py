"""Allocates a model graph's VRAM, except the KV cache. It reads no weights, so it also serves memory estimation."""

from collections.abc import Mapping

from puna.backends.cuda.batch import QUERY_TILE_SIZE, BatchDescriptor, GraphBucket
from puna.backends.cuda.context import LoweringContext, Workspace
from puna.backends.cuda.device import Device, KernelLaunch, Pointer, next_power_of_two
from puna.backends.cuda.lora import LoraTable
from puna.backends.cuda.lowering import lower_ops
from puna.backends.cuda.weights import DeviceWeights
from puna.backends.interface import RunnerOptions
from puna.formats.tensor import Tensor
from puna.graph.model_graph import ModelGraph, Task
from puna.kv_cache.config import KVCacheConfig


class DeviceBuffers:
    def __init__(
        self, graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions, device: Device
    ) -> None:
        tokens = options.max_num_batched_tokens
        outputs = min(options.max_output_rows, options.max_num_batched_tokens)
        self._graph = graph
        self.cache_config = KVCacheConfig(graph, quantized=False)
        self.batch = BatchDescriptor(
            device, tokens, outputs, len(self.cache_config.window_sizes), graph.task is not Task.GENERATE
        )
        self.weights = DeviceWeights(graph, tensors, device)
        self.lora_table = LoraTable(graph, device)
        self._workspace = Workspace(device)
        self._max_bucket = GraphBucket(tokens, outputs, next_power_of_two(tokens), QUERY_TILE_SIZE, has_lora=False)
        # Lowering allocates the scratch arrays and the small tensors.
        self.lower_graph(self._max_bucket)
        self.lower_graph(GraphBucket(1, 1, 1, 1, has_lora=False))

    def lower_graph(self, bucket: GraphBucket) -> list[KernelLaunch]:
        return lower_ops(self._make_context(bucket, is_gathered=False), self._graph.ops)

    def get_buffer(self, name: str, is_gathered: bool = False) -> Pointer:
        return self._make_context(self._max_bucket, is_gathered).get_buffer(name)

    def _make_context(self, bucket: GraphBucket, is_gathered: bool) -> LoweringContext:
        fixed = self.weights, self.lora_table, self._graph.buffer_widths, self._workspace, self.cache_config, self.batch
        return LoweringContext(*fixed, bucket, is_gathered)
