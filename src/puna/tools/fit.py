"""`puna fit` and /api/fit: the memory plan for a model, from its header alone."""

from dataclasses import dataclass

from puna import settings
from puna.checkpoint import Checkpoint
from puna.protocol import Json, Options
from puna.runtime.memory.budget import MemoryBudget
from puna.runtime.memory.load_planner import LoadPlanner
from puna.runtime.memory.plan import GpuMemoryPlan, MemoryPlan
from puna.store import ResolvedModel


@dataclass(frozen=True)
class MemoryFit:
    """Sizes are in bytes, for a context of `token_count` tokens."""

    model_name: str
    plan: MemoryPlan
    host_sizes: dict[str, int]
    vision_sizes: dict[str, int]
    token_count: int

    def compute_gpu_sizes(self, gpu: GpuMemoryPlan) -> dict[str, int]:
        cache_bytes = gpu.get_cache_bytes(self.token_count)
        sizes = {"weights": gpu.weight_bytes, "scratch": gpu.scratch_bytes, "cache": cache_bytes}
        return sizes | {"total": sum(sizes.values()), "available": gpu.memory_limit.free_bytes}

    def to_json(self) -> Json:
        plan = self.plan
        gpus = [
            {
                "name": gpu.memory_limit.description,
                "layers": len(gpu.layers),
                "cpu_expert_layers": gpu.cpu_expert_layer_count,
                "unified": gpu.is_unified,
                **self.compute_gpu_sizes(gpu),
            }
            for gpu in plan.gpus
        ]
        return {
            "model": self.model_name,
            **self.host_sizes,
            "limit": plan.memory_limit.description,
            "context": self.token_count,
            "longest_context": plan.context_length if plan.fits else 0,
            "batch": plan.options.max_num_batched_tokens,
            "on_disk": plan.mapped_bytes,
            "cards": gpus,
            "vision": self.vision_sizes or None,
        }


def compute_memory_fit(resolved_model: ResolvedModel, context_length: int | None = None) -> MemoryFit:
    """Plan for `context_length` tokens, or else for as much of the model's default context as fits."""
    load_planner = LoadPlanner(resolved_model)
    plan = load_planner.plan_standalone(Options(num_ctx=context_length), MemoryBudget())
    token_count = plan.requested_context_length
    if not context_length:
        token_count = max(min(token_count, plan.context_length), plan.min_context_length)
    host_sizes = {
        "weights": plan.weight_bytes,
        "scratch": plan.scratch_bytes - load_planner.spec.estimate_extra_output_bytes(plan.options),
        "process": plan.resident_bytes + plan.overhead_bytes,
        "cache": plan.get_cache_bytes(token_count),
    }
    host_sizes["total"] = sum(host_sizes.values())
    host_sizes["available"] = max(plan.memory_limit.free_bytes + plan.resident_bytes, 0)
    vision_sizes = _compute_vision_sizes(load_planner.spec.checkpoint)
    return MemoryFit(resolved_model.name, plan, host_sizes, vision_sizes, token_count)


def _compute_vision_sizes(checkpoint: Checkpoint) -> dict[str, int]:
    """Return the bytes that the largest image adds, or nothing if the model has no usable vision tower."""
    if checkpoint.projector is None:
        return {}
    from puna.backends.cpu.vision_runner import estimate_vision_memory
    from puna.checkpoint.projector import build_vision_model, find_projector_error
    from puna.multimodal.layout import count_max_crop_tokens

    if find_projector_error(checkpoint):
        return {}
    model = build_vision_model(checkpoint)
    estimate = estimate_vision_memory(model)
    activation_bytes = estimate.get_cache_bytes(count_max_crop_tokens(model.config, settings.get_max_image_tokens()))
    sizes = {"weights": estimate.weight_bytes, "scratch": estimate.scratch_bytes + activation_bytes}
    return sizes | {"total": sum(sizes.values())}
