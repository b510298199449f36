"""The result of memory planning, and its formatting for logs and out-of-memory errors."""

from collections.abc import Callable
from dataclasses import dataclass

from puna.backends.interface import RunnerOptions
from puna.errors import OutOfMemoryError
from puna.runtime.memory.budget import RESERVED_BYTES, describe_limit
from puna.system import MemoryLimit
from puna.units import format_size

MIN_CONTEXT_LENGTH = 256  # a model is rejected if fewer tokens fit
MIN_EFFICIENT_BATCH_SIZE = 128  # smaller batches slow prefill, so they are the last resort


@dataclass(frozen=True)
class GpuMemoryPlan:
    """The VRAM planned on one GPU, for the target and draft models together."""

    memory_limit: MemoryLimit
    layers: range  # of the target model
    weight_bytes: int
    scratch_bytes: int
    get_cache_bytes: Callable[[int], int]
    cpu_expert_layer_count: int = 0  # how many of `layers` have their experts on the CPU
    is_unified: bool = False  # its sizes are also part of the host's

    def describe_layers(self) -> str:
        experts = f" (the experts of {self.cpu_expert_layer_count} are on the CPU)"
        return f"{len(self.layers)} of the layers{experts if self.cpu_expert_layer_count else ''}"

    @property
    def free_bytes(self) -> int:
        return max(self.memory_limit.free_bytes - self.weight_bytes - self.scratch_bytes, 0)


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are host memory, except those in `gpus` and `options.cache_bytes`, which covers all devices."""

    memory_limit: MemoryLimit  # the tightest limit
    resident_bytes: int  # RSS of the process at planning time
    overhead_bytes: int  # estimate for the kernels and the tokenizer, if they are not loaded yet
    weight_bytes: int
    mapped_bytes: int  # rarely read weights that stay on disk; not included in `weight_bytes`
    scratch_bytes: int  # for a full batch
    get_cache_bytes: Callable[[int], int]  # token count -> KV cache bytes of one sequence
    options: RunnerOptions
    context_length: int  # the longest that fits
    trained_context_length: int
    requested_context_length: int
    draft_options: RunnerOptions | None = None
    uses_draft_head: bool = False
    gpus: tuple[GpuMemoryPlan, ...] = ()
    is_partially_offloaded: bool = False  # some layers run on the CPU because VRAM is insufficient

    @property
    def uses_cpu(self) -> bool:
        gpu_ranges = self.options.gpu_ranges
        has_cpu_experts = any(gpu_range.cpu_expert_layers for gpu_range in gpu_ranges)
        return not gpu_ranges or gpu_ranges[0].layers.start > 0 or has_cpu_experts

    @property
    def host_cache_fraction(self) -> float:
        """The fraction of the KV cache that is in host memory."""
        vram_bytes = sum(gpu.get_cache_bytes(self.context_length) for gpu in self.gpus if not gpu.is_unified)
        if not vram_bytes:
            return 1.0
        return 1 - vram_bytes / (vram_bytes + self.get_cache_bytes(self.context_length))

    @property
    def min_context_length(self) -> int:
        return min(MIN_CONTEXT_LENGTH, self.requested_context_length)

    @property
    def fits(self) -> bool:
        return self.context_length >= self.min_context_length

    @property
    def meets_targets(self) -> bool:
        """Whether the plan has the requested context length, an efficient batch size and no weights on disk."""
        return (
            self.context_length >= self.requested_context_length
            and self.options.max_num_batched_tokens >= MIN_EFFICIENT_BATCH_SIZE
            and not self.mapped_bytes
        )

    @property
    def fixed_bytes(self) -> int:
        """The host memory that loading allocates, excluding the KV cache."""
        return self.overhead_bytes + self.weight_bytes + self.scratch_bytes

    def format_summary(self) -> str:
        mapped = f" and {format_size(self.mapped_bytes)} more on disk" if self.mapped_bytes else ""
        host_summary = (
            f"{format_size(self.weight_bytes)} of weights{mapped}, {format_size(self.scratch_bytes)} of scratch, "
            f"{format_size(self.resident_bytes + self.overhead_bytes)} for the process, and a cache of up to "
            f"{format_size(self.options.cache_bytes)}; "
            f"context {self.context_length}, batch {self.options.max_num_batched_tokens}; "
            f"{format_size(self.memory_limit.free_bytes)} free under {describe_limit(self.memory_limit)}"
        )
        gpu_summaries = [
            f"on {gpu.memory_limit.description}, {gpu.describe_layers()}, "
            f"{format_size(gpu.weight_bytes)} of weights and {format_size(gpu.scratch_bytes)} of scratch, "
            f"in {format_size(gpu.memory_limit.free_bytes)} free"
            for gpu in self.gpus
        ]
        return "; ".join([host_summary, *gpu_summaries])

    def build_oom_error(self, model_name: str) -> OutOfMemoryError:
        limit = self.memory_limit
        required_bytes = self.fixed_bytes + self.get_cache_bytes(self.min_context_length) + RESERVED_BYTES
        deficit = format_size(required_bytes - limit.free_bytes)
        advice = f"Raise the limit by {deficit} or more" if limit.total_bytes else f"Free at least {deficit} more"
        max_weight_bytes = limit.free_bytes - (required_bytes - self.weight_bytes)
        if max_weight_bytes > RESERVED_BYTES:
            advice += f", or choose a model or quantization of up to {format_size(max_weight_bytes)}"
        return OutOfMemoryError(
            f"{model_name} needs {format_size(required_bytes)} of memory, "
            f"of which {format_size(self.weight_bytes)} is weights, "
            f"and {format_size(max(limit.free_bytes, 0))} is free under {describe_limit(limit)}. {advice}."
        )
