"""Estimates what llama.cpp will allocate for a model, on the host and on each GPU, from its GGUF header."""

import re
from collections.abc import Callable, Mapping, Sequence

from puna.backends.interface import GpuLayerRange, MemoryEstimate, RunnerOptions
from puna.backends.llamacpp import devices
from puna.backends.llamacpp.graph import LlamaCppGraph
from puna.formats.gguf import keys
from puna.formats.tensor import Tensor
from puna.graph.model_graph import Task
from puna.models.builder import NON_TEXT_PREFIXES

CELL_BLOCK_SIZE = 16  # cells, llama.cpp's KV cache entries of one token each, are accounted for in blocks of this size
GROWTH_OVERHEAD = 1.5  # while the cache doubles, a copy of its old contents is also in host memory
EXPERT_PATTERN = r"ffn_(up|down|gate|gate_up)_(ch)?exps"  # the routed experts' tensors, after `blk.N.`
VRAM_HEADROOM_BYTES = 400_000_000  # per GPU, for the driver, shaders and the temporary buffers of matmuls
_MAX_MICRO_BATCH_SIZE = 512
_LIBRARY_BYTES = 60_000_000
_GPU_DRIVER_BYTES = 200_000_000  # of host memory
_BYTES_PER_VOCABULARY_ENTRY = 250
_LAYER_TENSOR = re.compile(rf"blk\.(\d+)\.({EXPERT_PATTERN})?")
_INPUT_TENSORS = (
    keys.TOKEN_EMBD_WEIGHT,
    keys.PER_LAYER_TOKEN_EMBD_WEIGHT,
    keys.POSITION_EMBD_WEIGHT,
    keys.TOKEN_TYPES_WEIGHT,
)


def count_cell_blocks(token_count: int) -> int:
    return -(-token_count // CELL_BLOCK_SIZE)


def get_micro_batch_size(graph: LlamaCppGraph, options: RunnerOptions) -> int:
    """Return `n_ubatch`, the tokens that llama.cpp computes at once. A pooling model's inputs cannot be split."""
    if graph.task is Task.GENERATE:
        return min(options.max_num_batched_tokens, _MAX_MICRO_BATCH_SIZE)
    return options.max_num_batched_tokens


def get_cell_cost(graph: LlamaCppGraph, options: RunnerOptions) -> int:
    """Return the bytes that one cell takes on all devices: its keys and values, and each GPU's attention mask."""
    return graph.get_cell_bytes(options) + len(options.gpu_ranges) * _get_mask_bytes(graph, options)


def is_fully_offloaded(gpu_ranges: Sequence[GpuLayerRange]) -> bool:
    if not gpu_ranges or gpu_ranges[0].layers.start:
        return False
    return not any(gpu_range.cpu_expert_layers for gpu_range in gpu_ranges)


class VramEstimator:
    """Estimates the VRAM that any range of a model's layers takes."""

    def __init__(self, graph: LlamaCppGraph, tensors: Mapping[str, Tensor], options: RunnerOptions) -> None:
        self._graph = graph
        self._options = options
        self.layer_count = graph.hparams.layer_count
        self.expert_bytes = [0] * self.layer_count  # by layer
        self._dense_bytes = [0] * self.layer_count
        self._max_tensor_bytes = 0
        self._head_bytes = 0
        for name, tensor in tensors.items():
            match = _LAYER_TENSOR.match(name)
            if match and int(match[1]) < self.layer_count:
                (self.expert_bytes if match[2] else self._dense_bytes)[int(match[1])] += tensor.nbytes
                self._max_tensor_bytes = max(self._max_tensor_bytes, tensor.nbytes)
            elif not match and name not in _INPUT_TENSORS and not name.startswith(NON_TEXT_PREFIXES):
                self._head_bytes += tensor.nbytes
        # The input embeddings stay on the host, so an output head that is tied to them is a copy.
        is_tied = graph.task is Task.GENERATE and keys.OUTPUT_WEIGHT not in tensors
        self.tied_head_bytes = tensors[keys.TOKEN_EMBD_WEIGHT].nbytes if is_tied else 0
        self._compute_bytes = _estimate_compute_bytes(graph, tensors, options)

    def estimate_range(self, gpu_range: GpuLayerRange, has_cpu_weights: bool) -> MemoryEstimate:
        """With `has_cpu_weights`, llama.cpp copies those to a GPU for a large batch, one tensor at a time."""
        layers = gpu_range.layers
        weight_bytes = sum(self._dense_bytes[layers.start : layers.stop])
        weight_bytes += sum(self.expert_bytes[layer] for layer in layers if layer not in gpu_range.cpu_expert_layers)
        if layers.stop == self.layer_count:
            weight_bytes += self._head_bytes + self.tied_head_bytes
        scratch_bytes = VRAM_HEADROOM_BYTES + self._compute_bytes + self._max_tensor_bytes * has_cpu_weights
        cell_bytes = self._graph.get_cell_bytes(self._options, layers) + _get_mask_bytes(self._graph, self._options)
        state_bytes = self._graph.state_bytes * len(layers) // self.layer_count
        return MemoryEstimate(
            weight_bytes,
            scratch_bytes,
            _make_cache_function(cell_bytes, state_bytes),
            is_unified=devices.list_gpus()[gpu_range.gpu_index].is_unified,
        )

    def estimate_ranges(self, gpu_ranges: Sequence[GpuLayerRange]) -> dict[int, MemoryEstimate]:
        """Return the estimates by GPU index."""
        has_cpu_weights = not is_fully_offloaded(gpu_ranges)
        return {gpu_range.gpu_index: self.estimate_range(gpu_range, has_cpu_weights) for gpu_range in gpu_ranges}


def estimate_memory(graph: LlamaCppGraph, tensors: Mapping[str, Tensor], options: RunnerOptions) -> MemoryEstimate:
    """What is on a GPU with unified memory also counts as host memory."""
    weight_bytes = sum(tensor.nbytes for tensor in tensors.values())
    scratch_bytes = _LIBRARY_BYTES + _BYTES_PER_VOCABULARY_ENTRY * tensors[keys.TOKEN_EMBD_WEIGHT].row_count
    scratch_bytes += _estimate_compute_bytes(graph, tensors, options)
    vram_by_device = {}
    if options.gpu_ranges:
        estimator = VramEstimator(graph, tensors, options)
        vram_by_device = estimator.estimate_ranges(options.gpu_ranges)
        weight_bytes += estimator.tied_head_bytes
        weight_bytes -= sum(gpu.weight_bytes for gpu in vram_by_device.values() if not gpu.is_unified)
        scratch_bytes += _GPU_DRIVER_BYTES + sum(gpu.scratch_bytes for gpu in vram_by_device.values() if gpu.is_unified)
    get_cache_bytes = _make_cache_function(get_cell_cost(graph, options), graph.state_bytes, GROWTH_OVERHEAD)
    return MemoryEstimate(weight_bytes, scratch_bytes, get_cache_bytes, vram_by_device=vram_by_device)


def _estimate_compute_bytes(graph: LlamaCppGraph, tensors: Mapping[str, Tensor], options: RunnerOptions) -> int:
    """Return the size of one device's activations and logits."""
    expert_width = graph.get_layer_maximum(keys.EXPERT_FEED_FORWARD_LENGTH)
    expert_width = expert_width or graph.get_layer_maximum(keys.FEED_FORWARD_LENGTH)
    hidden_size = graph.hparams.hidden_size
    expert_row_size = graph.get_layer_maximum(keys.EXPERT_USED_COUNT) * (3 * expert_width + 2 * hidden_size)
    row_size = max(3 * graph.get_layer_maximum(keys.FEED_FORWARD_LENGTH), expert_row_size) + 8 * hidden_size
    vocab_size = tensors[keys.TOKEN_EMBD_WEIGHT].row_count
    logit_count = 2 * vocab_size * options.max_output_rows if graph.task is Task.GENERATE else 0
    return 4 * (row_size * get_micro_batch_size(graph, options) + logit_count)


def _get_mask_bytes(graph: LlamaCppGraph, options: RunnerOptions) -> int:
    """Return the size of the attention mask's entries for one cell."""
    return 4 * get_micro_batch_size(graph, options)


def _make_cache_function(cell_bytes: int, state_bytes: int, overhead: float = 1.0) -> Callable[[int], int]:
    def get_cache_bytes(token_count: int) -> int:
        if not token_count:
            return 0
        return int(overhead * (CELL_BLOCK_SIZE * cell_bytes * count_cell_blocks(token_count) + state_bytes))

    return get_cache_bytes
