"""Wraps `llama_context`. It allocates its whole KV cache up front, so growing the cache replaces the context."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.backends.common.threads import get_thread_count
from puna.backends.interface import RunnerOptions
from puna.backends.llamacpp import devices
from puna.backends.llamacpp.bindings import load_bindings, pop_last_error
from puna.backends.llamacpp.graph import LlamaCppGraph
from puna.backends.llamacpp.memory_estimate import VRAM_HEADROOM_BYTES, estimate_memory, get_micro_batch_size
from puna.errors import InferenceError, OutOfMemoryError
from puna.graph.model_graph import Task

FloatArray = NDArray[np.float32]
_BytePointer = ctypes.POINTER(ctypes.c_uint8)


class CacheCapacity(NamedTuple):
    cell_count: int  # tokens, over all sequences
    slot_count: int  # sequences


class SequenceChunk(NamedTuple):
    """New tokens for the sequence in one slot."""

    slot: int
    start_position: int
    tokens: Sequence[int]
    output_count: int


class LlamaContext:
    def __init__(self, model: Any, graph: LlamaCppGraph, options: RunnerOptions, capacity: CacheCapacity) -> None:
        self._api = load_bindings()
        self._model = model
        self._graph = graph
        self._options = options
        self._sliding_window = max(self._api.llama_model_n_swa(model), 0)
        self._context: Any = None
        self._open_or_raise(capacity)

    def grow_cache(self, capacity: CacheCapacity) -> bool:
        """Reopen the context with `capacity`, keeping every sequence. Return False if the device is out of memory."""
        size = self._api.llama_state_get_size(self._context)
        state = np.empty(size, np.uint8)
        self._api.llama_state_get_data(self._context, state.ctypes.data_as(_BytePointer), size)
        old_capacity = self.capacity
        self.close()
        has_grown = self._try_open(capacity)
        if not has_grown:
            pop_last_error()
            self._open_or_raise(old_capacity)
        if self._api.llama_state_set_data(self._context, state.ctypes.data_as(_BytePointer), size) != size:
            raise InferenceError(
                f"llama.cpp cannot restore its KV cache after resizing it: {pop_last_error()}. Send the request again."
            )
        return has_grown

    def copy_sequence(self, slot: int, target_slot: int) -> None:
        self._api.llama_memory_seq_cp(self._memory, slot, target_slot, -1, -1)

    def truncate_sequence(self, slot: int, length: int) -> bool:
        """Return False if decoding cannot resume at `length`, because of recurrent state or a sliding window."""
        if not self._memory:
            return not length
        if not self._api.llama_memory_seq_rm(self._memory, slot, length, -1):
            pop_last_error()
            return False
        min_position = self._api.llama_memory_seq_pos_min(self._memory, slot)
        return not length or not self._sliding_window or 0 <= min_position <= max(length - self._sliding_window, 0)

    def export_state(self, slot: int) -> bytes:
        state = np.empty(self._api.llama_state_seq_get_size(self._context, slot), np.uint8)
        self._api.llama_state_seq_get_data(self._context, state.ctypes.data_as(_BytePointer), len(state), slot)
        return state.tobytes()

    def import_state(self, slot: int, data: memoryview) -> bool:
        state = np.frombuffer(data, np.uint8)
        if self._api.llama_state_seq_set_data(self._context, state.ctypes.data_as(_BytePointer), len(state), slot):
            return True
        pop_last_error()
        return False

    def set_adapter(self, adapter: Any) -> None:
        """Apply `adapter` in later calls of `decode`. None selects the base model."""
        adapters = (self._api.llama_adapter_lora_p_ctypes * 1)(adapter)
        self._api.llama_set_adapters_lora(self._context, adapters, int(bool(adapter)), (ctypes.c_float * 1)(1.0))

    def decode(self, chunks: Sequence[SequenceChunk], input_embeddings: FloatArray | None = None) -> None:
        """Run one batch. `input_embeddings`, with one row per token, replaces the token embedding lookup."""
        lengths = [len(chunk.tokens) for chunk in chunks]
        tokens = np.concatenate([chunk.tokens for chunk in chunks]).astype(np.int32)
        positions = np.concatenate([chunk.start_position + np.arange(len(chunk.tokens)) for chunk in chunks])
        slots = np.repeat(np.array([chunk.slot for chunk in chunks], np.int32), lengths)
        # `llama_batch` has, for each token, a pointer to a list of sequence ids. Each list here has one entry.
        slot_pointers = slots.ctypes.data + slots.itemsize * np.arange(len(slots), dtype=np.uintp)
        output_flags = np.concatenate([np.arange(len(chunk.tokens))[::-1] < chunk.output_count for chunk in chunks])
        arrays: dict[str, NDArray[Any]] = {
            "pos": positions.astype(np.int32),
            "n_seq_id": np.ones_like(tokens),
            "seq_id": slot_pointers,
            "logits": output_flags,
        }
        arrays |= {"token": tokens} if input_embeddings is None else {"embd": input_embeddings}
        field_types = dict(self._api.llama_batch._fields_)
        pointers = {name: array.ctypes.data_as(field_types[name]) for name, array in arrays.items()}
        status = self._api.llama_decode(self._context, self._api.llama_batch(n_tokens=len(tokens), **pointers))
        if status:
            raise InferenceError(f"llama.cpp failed with status {status}: {pop_last_error()}. Send the request again.")

    def get_logits(self, row_count: int, vocab_size: int) -> FloatArray:
        """Return a view of the last `decode` call's logits, which is valid until the next call."""
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), (row_count, vocab_size))

    def get_pooled_output(self, slot: int, width: int) -> FloatArray:
        return np.ctypeslib.as_array(self._api.llama_get_embeddings_seq(self._context, slot), (1, width)).copy()

    def close(self) -> None:
        if self._context:
            self._api.llama_free(self._context)
        self._context = self._memory = None
        devices.vram_allocations.pop(self, None)

    def _try_open(self, capacity: CacheCapacity) -> bool:
        options = self._options
        is_pooling = self._graph.task is not Task.GENERATE
        # A pooling model processes each input in a single batch.
        batch_size = capacity.cell_count if is_pooling else options.max_num_batched_tokens
        context_params = self._api.llama_context_default_params()
        context_params.n_ctx = capacity.cell_count
        context_params.n_seq_max = capacity.slot_count
        context_params.n_batch = max(batch_size, capacity.slot_count)
        micro_batch_size = batch_size if is_pooling else get_micro_batch_size(self._graph, options)
        context_params.n_ubatch = max(micro_batch_size, capacity.slot_count)
        context_params.n_outputs_max = 0 if is_pooling else max(options.max_output_rows, capacity.slot_count)
        context_params.n_outputs_max_per_seq = 0
        context_params.n_threads = context_params.n_threads_batch = get_thread_count(options)
        context_params.type_k = context_params.type_v = self._graph.get_cache_type(options)
        context_params.embeddings = is_pooling
        context_params.pooling_type = self._graph.pooling_type
        context_params.kv_unified = True  # lets sequences share a prefix
        context_params.swa_full = True  # lets sliding-window layers be truncated
        self._context = self._api.llama_init_from_model(self._model, context_params)
        self._memory = self._context and self._api.llama_get_memory(self._context)
        self.capacity = capacity
        if self._context and options.gpu_ranges:
            devices.vram_allocations[self] = self._estimate_vram_bytes()
        return bool(self._context)

    def _estimate_vram_bytes(self) -> int:
        gpus = estimate_memory(self._graph, self._graph.checkpoint.tensors, self._options).vram_by_device.values()
        return sum(
            gpu.weight_bytes + gpu.scratch_bytes - VRAM_HEADROOM_BYTES + gpu.get_cache_bytes(self.capacity.cell_count)
            for gpu in gpus
        )

    def _open_or_raise(self, capacity: CacheCapacity) -> None:
        if not self._try_open(capacity):
            raise OutOfMemoryError(
                f"{self._graph.checkpoint.origin}: llama.cpp cannot allocate a KV cache of {capacity.cell_count} "
                f"tokens: {pop_last_error()}. Free some of the device's memory, or choose a smaller model."
            )
