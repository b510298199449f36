"""Describes a model that llama.cpp runs to the engine and the memory planner, from its GGUF header alone."""

from dataclasses import dataclass, field
from functools import cached_property

from puna.backends.interface import RunnerOptions
from puna.backends.llamacpp import unsupported
from puna.checkpoint import Checkpoint
from puna.errors import ModelFileError, UnsupportedError
from puna.formats.gguf import keys
from puna.graph.model_graph import ModelGraph, Task
from puna.models.hparams import HParams
from puna.models.task import PoolingType, detect_task, get_pooling_type, is_causal
from puna.quant.types import GgmlType


@dataclass(frozen=True, kw_only=True)
class LlamaCppGraph(ModelGraph):
    """llama.cpp builds its own compute graph, so `ops` is empty for an architecture that puna does not declare."""

    checkpoint: Checkpoint = field(repr=False, compare=False)

    @cached_property
    def hparams(self) -> HParams:
        return HParams(self.checkpoint.metadata, self.checkpoint.origin)

    @property
    def needs_snapshots(self) -> bool:
        """False, because each snapshot would occupy one of llama.cpp's few preallocated sequence slots."""
        return False

    @property
    def is_causal(self) -> bool:
        return is_causal(self.hparams)

    @property
    def pooling_type(self) -> PoolingType:
        if self.task is Task.EMBED:
            return get_pooling_type(self.hparams) or PoolingType.MEAN
        return PoolingType.RANK if self.task is Task.RANK else PoolingType.NONE

    def get_cache_type(self, options: RunnerOptions) -> GgmlType:
        """Return Q8_0 if a quantized KV cache is requested and each head is a whole number of blocks, else F16."""
        is_block_aligned = not any(size % GgmlType.Q8_0.block_weights for size in self._head_sizes)
        return GgmlType.Q8_0 if options.cache_type.startswith("q") and is_block_aligned else GgmlType.F16

    def get_cell_bytes(self, options: RunnerOptions, layers: range | None = None) -> int:
        """Return the size of one token's keys and values in `layers`, by default all of them.

        It is an overestimate if some layers have no KV cache.
        """
        head_counts = self._kv_head_counts
        kv_head_count = sum(head_counts if layers is None else head_counts[layers.start : layers.stop])
        return max(self.get_cache_type(options).count_bytes(kv_head_count * sum(self._head_sizes)), 1)

    @cached_property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent state, for SSM, RWKV and short-convolution layers."""
        inner_size = self.get_layer_maximum(keys.SSM_INNER_SIZE)
        state_size = self.get_layer_maximum(keys.SSM_STATE_SIZE)
        channel_count = inner_size + 2 * self.get_layer_maximum(keys.SSM_GROUP_COUNT) * state_size
        ssm_size = self.get_layer_maximum(keys.SSM_CONV_KERNEL) * channel_count + inner_size * state_size
        rwkv_size = self.hparams.hidden_size * self.get_layer_maximum("wkv.head_size")
        short_conv_size = self.hparams.hidden_size * self.get_layer_maximum("shortconv.l_cache")
        return 4 * self.hparams.layer_count * (ssm_size + rwkv_size + short_conv_size)

    def get_layer_maximum(self, key: str) -> int:
        """Return the largest value of a hyperparameter that may differ by layer, or 0 if it is absent."""
        return max(self._get_layer_values(key))

    @cached_property
    def _kv_head_counts(self) -> list[int]:
        return self._get_layer_values(keys.HEAD_COUNT_KV if keys.HEAD_COUNT_KV in self.hparams else keys.HEAD_COUNT)

    @cached_property
    def _head_sizes(self) -> tuple[int, int]:
        default_size = self.hparams.hidden_size // max(self.get_layer_maximum(keys.HEAD_COUNT), 1)
        key_size = self.get_layer_maximum(keys.KEY_LENGTH) or default_size
        value_size = self.get_layer_maximum(keys.VALUE_LENGTH) or default_size
        return key_size, value_size

    def _get_layer_values(self, key: str) -> list[int]:
        return [self.hparams.get_int(key, 0, layer=layer, minimum=0) for layer in range(self.hparams.layer_count)]


def wrap_graph(graph: ModelGraph, checkpoint: Checkpoint) -> LlamaCppGraph:
    """Return `graph` as one that llama.cpp runs, or raise `UnsupportedError`."""
    if feature := next(unsupported.find_unsupported_features(graph, checkpoint), None):
        raise UnsupportedError(
            f"{checkpoint.origin}: the llama.cpp back end does not support this model's {feature}, so its output "
            "would be incorrect. Unset PUNA_BACKEND to run it on puna's own back end."
        )
    # There is no `long_rope_threshold`: the check above leaves only models whose two LongRoPE factor sets are equal.
    return LlamaCppGraph(
        graph.ops,
        graph.buffer_widths,
        graph.output_buffer,
        graph.context_length,
        task=graph.task,
        checkpoint=checkpoint,
    )


def build_header_graph(checkpoint: Checkpoint) -> LlamaCppGraph:
    """Return a graph without ops, for an architecture that puna does not declare."""
    hparams = HParams(checkpoint.metadata, checkpoint.origin)
    if keys.TOKEN_EMBD_WEIGHT not in checkpoint.tensors:
        raise ModelFileError(
            f"{checkpoint.origin}: tensor {keys.TOKEN_EMBD_WEIGHT} is missing, so this is not a language model. "
            "Choose another file."
        )
    if feature := next(unsupported.find_unsupported_in_header(checkpoint), None):
        raise UnsupportedError(
            f"{checkpoint.origin}: the llama.cpp back end does not support this model's {feature}. "
            "Choose another model."
        )
    task = detect_task(hparams, checkpoint.tensors)
    if task is Task.RANK:
        output_size = 1
    elif task is Task.EMBED:
        output_size = hparams.get_int("embedding_length_out", hparams.hidden_size)
    else:
        output_size = checkpoint.tensors[keys.TOKEN_EMBD_WEIGHT].row_count
    context_length = hparams.get_int(keys.CONTEXT_LENGTH)
    return LlamaCppGraph((), {"output": output_size}, "output", context_length, task=task, checkpoint=checkpoint)
