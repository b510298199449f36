"""Runtime LoRA weights in VRAM."""

import numpy as np

from puna.backends.common.lora import MAX_LORA_ADAPTERS, find_runtime_lora_tensors, validate_runtime_lora
from puna.backends.common.weight_layouts import iterate_matrices
from puna.backends.cuda.device import Device, Pointer
from puna.backends.cuda.kernels.lora import LORA_RECORD_WORDS
from puna.graph.lora import LoraAdapter
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import LinearWeight

_TABLE_WORDS: int = (MAX_LORA_ADAPTERS + 1) * LORA_RECORD_WORDS.value


class LoraTable:
    """One record per (matrix, adapter id). Id 0, and an adapter that does not target the matrix, has rank 0."""

    def __init__(self, graph: ModelGraph, device: Device) -> None:
        keys = dict.fromkeys(
            (matrix.weight, matrix.rows) for matrix, is_stacked in iterate_matrices(graph) if not is_stacked
        )
        self._device = device
        tables = device.allocate(len(keys) * _TABLE_WORDS, "i64")
        self._tables = {key: tables + index * _TABLE_WORDS for index, key in enumerate(keys)}
        self._supported_tensors = find_runtime_lora_tensors(graph)
        self._adapters: dict[int, list[Pointer]] = {}

    def get_table(self, matrix: LinearWeight) -> Pointer:
        return self._tables[matrix.weight, matrix.rows]

    def add_adapter(self, adapter: LoraAdapter) -> int:
        validate_runtime_lora(adapter, self._supported_tensors, len(self._adapters))
        adapter_id = min(set(range(1, MAX_LORA_ADAPTERS + 1)) - self._adapters.keys())
        allocations = []
        for (name, rows), table in self._tables.items():
            record = np.zeros(LORA_RECORD_WORDS.value, np.int64)
            if lora := adapter.get(name):
                row_slice = slice(rows.start, rows.stop) if rows else slice(None)
                arrays = [lora.a, lora.b[row_slice].T, *([] if lora.row_scale is None else [lora.row_scale[row_slice]])]
                pointers = [self._device.upload(array.astype(np.float32)) for array in arrays]
                record[: 1 + len(pointers)] = len(lora.a), *(pointer.address for pointer in pointers)
                allocations += pointers
            self._device.write((table + adapter_id * len(record)).address, record)
        self._adapters[adapter_id] = allocations
        return adapter_id

    def remove_adapter(self, adapter_id: int) -> None:
        del self._adapters[adapter_id]
