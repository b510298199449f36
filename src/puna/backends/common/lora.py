"""Limits of runtime LoRA, where an adapter is applied per token and not merged into the weights."""

from puna.backends.common.weight_layouts import iterate_matrices
from puna.errors import UnsupportedError
from puna.graph.lora import LoraAdapter
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import Embed

MAX_LORA_ADAPTERS = 255  # loaded at once; their ids start at 1, and 0 means no adapter
MAX_LORA_RANK = 1024


def find_runtime_lora_tensors(graph: ModelGraph) -> set[str]:
    """Return the tensors that an adapter can change at run time: all matrices but MoE experts and embedding tables.

    LoRA weights for an embedding table are merged when the checkpoint is opened.
    """
    dense_tensors = {matrix.weight for matrix, is_stacked in iterate_matrices(graph) if not is_stacked}
    return dense_tensors - {op.table for op in graph.ops if isinstance(op, Embed)}


def validate_runtime_lora(adapter: LoraAdapter, supported_tensors: set[str], loaded_count: int) -> None:
    """Raise UnsupportedError unless `adapter` can be added to a runner that has `loaded_count` adapters."""
    if unsupported := adapter.keys() - supported_tensors:
        raise UnsupportedError(
            f"Runtime LoRA is unsupported for tensor {min(unsupported)}. "
            "Merge the adapter into the base model with `puna convert --adapter`."
        )
    if loaded_count == MAX_LORA_ADAPTERS or any(len(lora.a) > MAX_LORA_RANK for lora in adapter.values()):
        raise UnsupportedError(
            f"Runtime LoRA supports at most {MAX_LORA_ADAPTERS} adapters per model, of rank up to {MAX_LORA_RANK}. "
            "Unload an adapter, or merge this one into the base model with `puna convert --adapter`."
        )
