"""Opens the headers of a model's files, and plans its load given the current limits and the other workers."""

import logging
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from puna import settings, system
from puna.backends import registry
from puna.backends.interface import RunnerOptions
from puna.checkpoint import Checkpoint, apply_adapters, open_checkpoint
from puna.engine.inputs.options import merge_options
from puna.errors import ModelFileError, OutOfMemoryError, PunaError
from puna.graph.model_graph import Task
from puna.models.draft_heads import has_draft_head, is_standalone_head
from puna.protocol import Options
from puna.runtime.draft_head import create_draft_head_spec
from puna.runtime.memory.budget import MemoryBudget, describe_limit
from puna.runtime.memory.plan import MemoryPlan
from puna.runtime.memory.planner import plan_memory
from puna.runtime.memory.sharing import EvictionRequiredError, OtherWorkersMemory
from puna.runtime.model_spec import ModelSpec
from puna.store.resolved_model import ResolvedModel

log = logging.getLogger("puna")

# Bounds on a tokenizer's memory per vocabulary entry. The exact value is known only after it is built.
MIN_BYTES_PER_TOKEN = 350
MAX_BYTES_PER_TOKEN = 1500


def apply_model_adapters(base: Checkpoint, resolved_model: ResolvedModel) -> Checkpoint:
    """Apply the adapters of `resolved_model` to `base`, merging those that the back end cannot run as LoRA."""
    adapter_paths = [Path(path) for path in resolved_model.adapters]
    return registry.merge_unsupported_adapters(apply_adapters(base, adapter_paths))


def select_tokenizer_checkpoint(base: Checkpoint, adapted: Checkpoint) -> Checkpoint:
    """Return `base` unless the adapters changed the metadata, so that models share one tokenizer where possible."""
    return base if adapted.metadata is base.metadata else adapted


def _is_better(plan: MemoryPlan, other: MemoryPlan) -> bool:
    return plan.context_length > other.context_length or plan.mapped_bytes < other.mapped_bytes


def _create_draft_model_spec(checkpoint: Checkpoint) -> ModelSpec:
    """Raise PunaError unless `checkpoint` is a complete generative model. EAGLE-3 and DFlash heads are not."""
    draft = ModelSpec(checkpoint)
    if draft.graph.task is not Task.GENERATE:
        raise ModelFileError(f"{checkpoint.origin} is not a generative model.")
    draft.estimate_memory(RunnerOptions(cache_bytes=0))
    return draft


class LoadPlanner:
    def __init__(self, resolved_model: ResolvedModel) -> None:
        self.resolved_model = resolved_model
        self.base = open_checkpoint(Path(resolved_model.weights), projector=resolved_model.projector_path)
        self.spec = ModelSpec(apply_model_adapters(self.base, resolved_model))
        try:
            # This imports the back end's libraries, whose memory must be allocated before the limits are read.
            self.spec.estimate_memory(RunnerOptions(cache_bytes=0))
        except OSError, MemoryError:
            process_limits = [limit for limit in system.get_memory_limits() if not limit.is_shared]
            if process_limits:
                limit = process_limits[0]
                message = f"puna's own libraries do not fit under {describe_limit(limit)}. Raise the limit."
                raise OutOfMemoryError(message) from None
            raise
        self.draft: ModelSpec | None = None
        self.draft_head: ModelSpec | None = None  # `spec` with its draft head
        self.draft_error: PunaError | None = None  # why `resolved_model.draft` is unusable
        if settings.is_speculation_enabled():
            self._open_drafts()

    def plan_standalone(self, options: Options, budget: MemoryBudget) -> MemoryPlan:
        """Plan without evicting or raising. The tokenizer is built and measured, unless the model cannot fit."""
        plan = self._compute_plan(options, budget, MIN_BYTES_PER_TOKEN)
        if not plan.fits:
            return plan
        self._build_tokenizer()
        return self._compute_plan(options, budget)

    def plan_load(self, options: Options, budget: MemoryBudget, other_workers: OtherWorkersMemory) -> MemoryPlan:
        """Return a plan that fits, or raise OutOfMemoryError, or EvictionRequiredError if eviction would help."""
        plan = self._compute_plan(options, budget, MAX_BYTES_PER_TOKEN)
        if plan.meets_targets:
            if other_workers == OtherWorkersMemory():
                return plan
            return self._plan_with_eviction(options, budget, other_workers, MAX_BYTES_PER_TOKEN)
        # Memory is tight, so build the tokenizer first: its size is then measured, and its peak precedes the weights.
        # The first call raises if the model does not fit even with the smallest tokenizer.
        self._plan_with_eviction(options, budget, other_workers, MIN_BYTES_PER_TOKEN)
        self._build_tokenizer()
        return self._plan_with_eviction(options, budget, other_workers, 0)

    def _plan_with_eviction(
        self, options: Options, budget: MemoryBudget, other_workers: OtherWorkersMemory, tokenizer_bytes_per_token: int
    ) -> MemoryPlan:
        """Compare the plans with and without `other_workers`. Raise EvictionRequiredError only if eviction helps."""
        current_plan = self._compute_plan(options, budget, tokenizer_bytes_per_token)
        if reclaimable_bytes := other_workers.idle_bytes + other_workers.busy_bytes:
            exclusive_plan = self._compute_plan(options, budget, tokenizer_bytes_per_token, reclaimable_bytes)
            would_improve = not current_plan.meets_targets and _is_better(exclusive_plan, current_plan)
            if exclusive_plan.fits and (not current_plan.fits or (other_workers.idle_bytes and would_improve)):
                raise EvictionRequiredError
            # The KV cache is committed lazily, and the other workers may have exited by the time that it grows.
            current_options = replace(current_plan.options, cache_bytes=0)
            differs_only_in_cache = current_options == replace(exclusive_plan.options, cache_bytes=0)
            if not current_plan.fits or differs_only_in_cache:
                current_plan = exclusive_plan
        if not current_plan.fits:
            raise current_plan.build_oom_error(self.resolved_model.name)
        return current_plan

    def _compute_plan(
        self, options: Options, budget: MemoryBudget, tokenizer_bytes_per_token: int = 0, reclaimable_bytes: int = 0
    ) -> MemoryPlan:
        limits = [
            limit._replace(free_bytes=limit.free_bytes + reclaimable_bytes * limit.is_shared)
            for limit in budget.get_limits()
        ]
        options = merge_options(self.resolved_model.parameters, options)
        tokenizer_bytes = tokenizer_bytes_per_token * self.spec.vocabulary_size
        plan = plan_memory(self.spec, options, limits, self.draft, tokenizer_bytes)
        if self.draft_head and not plan.options.gpu_ranges:
            head_plan = plan_memory(self.draft_head, structs.replace(options, num_gpu=0), limits, None, tokenizer_bytes)
            if head_plan.meets_targets:
                return replace(head_plan, uses_draft_head=True)
        return plan

    def _open_drafts(self) -> None:
        """Open the model's DRAFT, a model or a head. Without one, use a head that is embedded in the model."""
        if self.resolved_model.draft:
            try:
                if self.spec.graph.task is not Task.GENERATE:
                    raise ModelFileError("Only a generative model verifies drafts. Remove the draft model.")
                draft = open_checkpoint(Path(self.resolved_model.draft))
                if is_standalone_head(draft.metadata, draft.tensors):
                    self.draft_head = create_draft_head_spec(self.spec, draft)
                else:
                    self.draft = _create_draft_model_spec(draft)
                return
            except PunaError as error:
                self.draft_error = error
        checkpoint = self.spec.checkpoint
        if has_draft_head(checkpoint.metadata, checkpoint.tensors):
            try:
                self.draft_head = create_draft_head_spec(self.spec, checkpoint)
            except PunaError as error:
                log.info("%s: its embedded MTP head is not used: %s", self.resolved_model.name, error)

    def _build_tokenizer(self) -> None:
        select_tokenizer_checkpoint(self.base, self.spec.checkpoint).tokenizer.warm_up()
        system.trim_heap()
