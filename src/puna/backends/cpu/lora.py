"""The LoRA adapters that are loaded on a CPU runner, in the layout that `kernels.lora` reads."""

import numpy as np
from numpy.typing import NDArray

from puna.backends.common.lora import MAX_LORA_ADAPTERS, find_runtime_lora_tensors, validate_runtime_lora
from puna.backends.common.weight_layouts import iterate_matrices
from puna.backends.cpu.kernels.lora import LoraRecord
from puna.backends.cpu.weights import HostWeights, pad_rows_to_panels
from puna.graph.lora import LoraAdapter
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import LinearWeight
from puna.jit.records import PackedRecords


class LoraTable:
    """For each matrix, the address of its LoraRecord for each adapter id. Id 0 means no adapter."""

    def __init__(self, graph: ModelGraph, weights: HostWeights) -> None:
        self._weights = weights
        self._supported_tensors = find_runtime_lora_tensors(graph)
        dense_matrices = [matrix for matrix, is_stacked in iterate_matrices(graph) if not is_stacked]
        self._tables = {(m.weight, m.rows): np.zeros(MAX_LORA_ADAPTERS + 1, np.int64) for m in dense_matrices}
        self._adapters: dict[int, list[PackedRecords]] = {}

    def get_table(self, matrix: LinearWeight) -> NDArray[np.int64]:
        return self._tables[matrix.weight, matrix.rows]

    def add_adapter(self, adapter: LoraAdapter) -> int:
        """Repack `adapter` to match the weight panels, and return the lowest unused adapter id for it."""
        validate_runtime_lora(adapter, self._supported_tensors, len(self._adapters))
        adapter_id = min(set(range(1, MAX_LORA_ADAPTERS + 1)) - self._adapters.keys())
        self._adapters[adapter_id] = []
        for (name, rows), table in self._tables.items():
            if lora := adapter.get(name):
                matrix = LinearWeight(name, rows=rows)
                layout = self._weights.get_matrix(matrix).layout
                lora_b = pad_rows_to_panels(lora.b.T, matrix, layout).reshape(-1, layout.panel_count, layout.panel_rows)
                record = LoraRecord.pack(
                    rank=len(lora.a),
                    lora_a=np.ascontiguousarray(lora.a, np.float32),
                    lora_b=lora_b.swapaxes(0, 1).copy(),
                    row_scale=None if lora.row_scale is None else pad_rows_to_panels(lora.row_scale, matrix, layout),
                )
                self._adapters[adapter_id].append(record)
                table[adapter_id] = record.address
        return adapter_id

    def remove_adapter(self, adapter_id: int) -> None:
        for table in self._tables.values():
            table[adapter_id] = 0
        del self._adapters[adapter_id]
