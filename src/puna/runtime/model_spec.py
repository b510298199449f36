"""The properties of a model that are known from its header, before any weight is read."""

from dataclasses import dataclass, replace
from functools import cached_property

from puna.backends import registry
from puna.backends.cpu.backend import CpuBackend
from puna.backends.interface import MemoryEstimate, RunnerOptions
from puna.checkpoint import Checkpoint
from puna.formats.gguf.keys import TOKEN_EMBD_WEIGHT
from puna.graph.model_graph import ModelGraph


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """A checkpoint with its model graph and memory estimates."""

    checkpoint: Checkpoint

    @cached_property
    def graph(self) -> ModelGraph:
        return registry.build_model_graph(self.checkpoint)

    @property
    def vocabulary_size(self) -> int:
        return self.checkpoint.tensors[TOKEN_EMBD_WEIGHT].row_count

    def can_verify_drafts(self, options: RunnerOptions) -> bool:
        """Whether rejected draft tokens can be rolled back. Only the CPU back end does so on recurrent layers."""
        backend = registry.select_backend(self.graph, options.gpu_ranges)
        return self.graph.supports_rollback or isinstance(backend, CpuBackend)

    @property
    def adapter_bytes(self) -> int:
        """The size of the LoRA matrices as float32."""
        loras = self.checkpoint.lora_weights.values()
        return 4 * sum(matrix.row_count * matrix.shape[-1] for lora in loras for matrix in (lora.a, lora.b))

    def estimate_memory(self, options: RunnerOptions) -> MemoryEstimate:
        return registry.estimate_memory(self.graph, self.checkpoint.tensors, options)

    def estimate_extra_output_bytes(self, options: RunnerOptions) -> int:
        """Return the scratch bytes of all output rows but the first, which a single request never touches."""
        single_row_options = replace(options, max_output_rows=1)
        return self.estimate_memory(options).scratch_bytes - self.estimate_memory(single_row_options).scratch_bytes
