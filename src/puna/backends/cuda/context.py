"""The weights, buffers and batch bounds that lowering an op needs."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from puna.backends.cuda.batch import BatchDescriptor, GraphBucket, RecordArray
from puna.backends.cuda.device import Device, Pointer, ceil_div, next_power_of_two
from puna.backends.cuda.lora import LoraTable
from puna.backends.cuda.weights import DeviceWeights
from puna.graph.ops import Norm
from puna.kv_cache.config import KVCacheConfig

_ROW_TILE = 1024


class Workspace:
    """Device arrays that every step reuses. When one is reallocated, existing CUDA graphs keep the old one alive."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._arrays: dict[Hashable, tuple[int, Pointer]] = {}

    def get_array(self, key: Hashable, count: int, dtype: str = "fp32") -> Pointer:
        if self._arrays.get((key, dtype), (-1,))[0] < count:
            self._arrays[key, dtype] = count, self.device.allocate(count, dtype)
        return self._arrays[key, dtype][1]

    def get_constant(self, key: Hashable, values: object, dtype: str = "fp32") -> Pointer:
        if (key, dtype) not in self._arrays:
            array = np.array(values, dtype.replace("fp", "float"))
            self._arrays[key, dtype] = array.size, self.device.upload(array, dtype)
        return self._arrays[key, dtype][1]


@dataclass
class LoweringContext:
    weights: DeviceWeights
    lora_table: LoraTable
    buffer_widths: dict[str, int]
    workspace: Workspace
    cache_config: KVCacheConfig
    batch: BatchDescriptor
    bucket: GraphBucket
    is_gathered: bool  # rows are output rows: true after `GatherOutputs` or `Pool`

    @property
    def rows(self) -> RecordArray:
        return self.batch.outputs if self.is_gathered else self.batch.tokens

    @property
    def max_rows(self) -> int:
        return self.bucket.max_outputs if self.is_gathered else self.bucket.max_tokens

    @property
    def sm_count(self) -> int:
        return self.workspace.device.sm_count

    def get_buffer(self, name: str) -> Pointer:
        return self.workspace.get_array((name, self.is_gathered), self.rows.capacity * self.buffer_widths[name])

    def get_scratch(self, name: str, per_row: int, dtype: str = "fp32") -> Pointer:
        return self.workspace.get_array(name, self.rows.capacity * per_row, dtype)

    def get_norm_weights(self, norm: Norm | None) -> tuple[Pointer, Pointer]:
        return self.weights.get_vector(norm and norm.weight), self.weights.get_vector(norm and norm.bias)

    def get_elementwise_grid(self, width: int) -> tuple[tuple[int, int], int]:
        """Return the (rows, column tiles) grid and the tile size that cover rows of `width` values."""
        tile = min(next_power_of_two(width), _ROW_TILE)
        return (self.max_rows, ceil_div(width, tile)), tile


def choose_warp_count(value_count: int) -> int:
    """Return the warp count for a program that holds `value_count` values, a power of two, in registers."""
    return min(max(value_count // 512, 1), 16)
