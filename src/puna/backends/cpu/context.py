"""The state that lowering uses to turn an op into phases."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from puna.backends.common.panels import PanelLayout
from puna.backends.cpu.batch import BatchDescriptor, RowTable
from puna.backends.cpu.kernels.batch_layout import get_row_stride
from puna.backends.cpu.lora import LoraTable
from puna.backends.cpu.weights import HostWeights
from puna.graph.ops import Rope
from puna.jit import CompiledKernel, Isa
from puna.jit.memory import allocate_array
from puna.jit.pool import make_phase
from puna.jit.records import PackedRecords
from puna.kv_cache.config import KVCacheConfig

# The least work that is worth handing to another thread.
_MIN_VALUES_PER_THREAD = 8192
_MIN_WEIGHT_BYTES_PER_THREAD = 24 << 10


def get_panel_grain(layout: PanelLayout) -> int:
    """Return the minimum number of panels that a thread takes from a memory-bound matmul."""
    return -(-_MIN_WEIGHT_BYTES_PER_THREAD // layout.panel_bytes)


class Workspace:
    """Scratch arrays that every step reuses. Each is allocated on first use, and only touched pages are resident."""

    def __init__(self) -> None:
        self._arrays: dict[Hashable, NDArray[np.float32]] = {}

    def get_array(self, key: Hashable, row_count: int, width: int) -> NDArray[np.float32]:
        array = self._arrays.get((key, width))
        if array is None:
            array = self._arrays[key, width] = allocate_array((row_count, width), np.float32, use_huge_pages=True)
        assert len(array) >= row_count
        return array


@dataclass
class LoweringContext:
    isa: Isa
    weights: HostWeights
    buffer_widths: dict[str, int]
    workspace: Workspace
    batch: BatchDescriptor
    cache_config: KVCacheConfig
    rows: RowTable  # all tokens, or only the output rows after `GatherOutputs` or `Pool`
    is_multi_token: bool  # whether there is more than one row
    lora_table: LoraTable | None  # None if no row has an adapter
    computed_rope_tables: set[Rope] = field(default_factory=set)  # by an earlier op of the step

    def get_buffer(self, name: str) -> NDArray[np.float32]:
        return self.workspace.get_array(name, self.rows.capacity, get_row_stride(self.buffer_widths[name]))

    def make_row_phase(self, task: CompiledKernel, arguments: PackedRecords, width: int) -> PackedRecords:
        """Return a phase with one work item per row, each of which processes about `width` values."""
        return make_phase(task, arguments, self.rows.count_address, grain=-(-_MIN_VALUES_PER_THREAD // width))
