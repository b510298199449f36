"""Loads one set of base weights into a model runner, and attaches the models that share them (LoRA, templates)."""

import hashlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from msgspec import structs

from puna import settings, system
from puna.backends import registry
from puna.backends.common.weight_cache import FileWeightCache
from puna.backends.interface import DraftHeadRunner, ModelRunner, RunnerOptions
from puna.checkpoint import Checkpoint
from puna.checkpoint.integrity.verify import enable_verification, verify_unread_tensors
from puna.engine.inputs.options import merge_options
from puna.engine.inputs.processor import ModelProcessor
from puna.engine.inputs.prompt_builder import ContextLimit
from puna.engine.interface import Scheduler
from puna.engine.loop import EngineLoop
from puna.engine.pooling_scheduler import PoolingScheduler
from puna.engine.prefix_cache import CacheBudget, PrefixCache
from puna.engine.scheduler import GenerationScheduler
from puna.engine.served_model import ServedModel
from puna.engine.spec_decode.draft_head import DraftHeadProposer
from puna.engine.spec_decode.draft_model import DraftModelProposer
from puna.engine.spec_decode.interface import Proposer
from puna.engine.spec_decode.ngram import NgramProposer
from puna.engine.vision.encoder import VisionEncoder
from puna.engine.vision.processor import create_image_processor
from puna.errors import ModelFileError, OutOfMemoryError, PunaError
from puna.graph.model_graph import ModelGraph, Task
from puna.models.sampling_defaults import resolve_sampling_defaults
from puna.models.task import TASK_CAPABILITIES
from puna.protocol import EngineStats, ModelInfo, Options
from puna.runtime.memory.budget import MemoryBudget
from puna.runtime.memory.load_planner import (
    MAX_BYTES_PER_TOKEN,
    LoadPlanner,
    apply_model_adapters,
    select_tokenizer_checkpoint,
)
from puna.runtime.memory.sharing import DedicatedWeightsRequiredError, OtherWorkersMemory
from puna.runtime.model_spec import ModelSpec
from puna.runtime.weight_source import open_weight_cache
from puna.store.resolved_model import ResolvedModel
from puna.system.file_io import stat_file
from puna.units import format_size
from puna.version import __version__

log = logging.getLogger("puna")

_VOCABULARY_SAMPLE_SIZE = 1000  # evenly spaced token ids at which the draft and target vocabularies are compared
_MIN_VOCABULARY_MATCH = 0.9  # fraction of those tokens that must be equal


class LoadedWeights:
    """The model runner, scheduler and engine loop for one set of base weights.

    The constructor raises OutOfMemoryError, before reading any weight, if the model does not fit. With `is_shared`,
    a model whose adapter replaces base weights raises DedicatedWeightsRequiredError. `after_step` is called on the
    engine thread after each step. With `defers_tokenizer`, a cached tokenizer's full model is built when first needed,
    which pauses every request, so a server does not set it.
    """

    def __init__(
        self,
        resolved_model: ResolvedModel,
        options: Options,
        budget: MemoryBudget,
        other_workers: OtherWorkersMemory = OtherWorkersMemory(),  # noqa: B008
        after_step: Callable[[], None] = lambda: None,
        *,
        is_shared: bool = False,
        use_weight_cache: bool = True,
        defers_tokenizer: bool = False,
    ) -> None:
        load_planner = LoadPlanner(resolved_model)
        spec = load_planner.spec
        self._base = load_planner.base
        self._graph = spec.graph
        self.weight_bytes = sum(tensor.nbytes for tensor in spec.checkpoint.tensors.values())  # on all devices
        self._budget = budget
        self._is_shared = is_shared
        self._defers_tokenizer = defers_tokenizer
        self._initial_model = resolved_model
        self._initial_checkpoint = spec.checkpoint
        self._require_shareable(spec.checkpoint)
        self.memory_plan = load_planner.plan_load(options, budget, other_workers)
        self._load_warnings: list[str] = []
        if load_planner.draft_error:
            self._warn_unusable_draft(load_planner.draft_error)
        if load_planner.draft and not self.memory_plan.draft_options:
            self._load_warnings.append(
                "its draft model is disabled, because memory is insufficient or its recurrent layers are on a GPU."
            )
        self._runners: list[ModelRunner | VisionEncoder] = []
        self._weight_caches: list[FileWeightCache] = []
        # The cache key does not cover the tensors that an adapter replaces.
        self._use_weight_cache = use_weight_cache and spec.checkpoint.tensors is self._base.tensors
        # This reads many small files, which is slow once another thread competes for the GIL.
        weight_cache = self._open_weight_cache(self._get_planned_head(load_planner) or spec)
        try:
            # The tokenizer and chat template are built while the weights load.
            with ThreadPoolExecutor(1, "puna-processor") as executor:
                processor_future = executor.submit(self._create_processor, spec.checkpoint, resolved_model)
                spec, self._runner = self._load_target_model(load_planner, weight_cache)
                self._initial_processor = processor_future.result()
            try:
                draft = self._load_draft_model(load_planner)
            except PunaError as error:
                draft = None
                self._warn_unusable_draft(error)
            self._vision_encoder = self._create_vision_encoder()
            system.trim_heap()
            is_tokenizer_deferred = self._initial_processor.tokenizer.is_deferred
            # Replace the estimated overhead of the tokenizer and the kernels with the measured value.
            self.memory_plan = replace(
                self.memory_plan,
                resident_bytes=system.get_resident_bytes() - self.memory_plan.weight_bytes,
                overhead_bytes=MAX_BYTES_PER_TOKEN * spec.vocabulary_size if is_tokenizer_deferred else 0,
            )
            self.loop = EngineLoop(self._create_scheduler(spec, draft), after_step, self._close_runners)
        except BaseException:
            self._close_runners()
            raise
        log.info("%s: runs on %s", resolved_model.name, self._runner.description)
        log.info("%s: memory plan: %s", resolved_model.name, self.memory_plan.format_summary())

    def attach_model(self, resolved_model: ResolvedModel) -> ServedModel:
        """Register the LoRA adapter of `resolved_model`, if it has one, and return the model ready for requests."""
        if resolved_model == self._initial_model:
            checkpoint = self._initial_checkpoint
            processor = self._initial_processor
        else:
            checkpoint = self._open_adapted_checkpoint(resolved_model)
            processor = self._create_processor(checkpoint, resolved_model)
        # `adapter` is cached on its checkpoint. Reading it from a copy leaves the runner as the only owner.
        lora_weights = replace(checkpoint).adapter
        adapter_id = None
        if lora_weights:
            adapter_id = self.loop.call_between_steps(partial(self._runner.add_adapter, lora_weights))
        graph = self._graph
        context_length = self.memory_plan.context_length
        reason = (
            "the model's trained length" if context_length == graph.context_length else "the most that fits in memory"
        )
        info = ModelInfo(
            kind=TASK_CAPABILITIES[graph.task],
            context_length=context_length,
            has_template=processor.chat.template is not None,
            backend=self._runner.description.partition(",")[0],
            uses_cpu=self.memory_plan.uses_cpu,
            warnings=tuple(
                f"{resolved_model.name}: {warning}" for warning in (*checkpoint.notes, *self._load_warnings)
            ),
        )
        model_defaults = resolve_sampling_defaults(checkpoint.metadata, resolved_model.generation_defaults)
        parameters = merge_options(model_defaults, resolved_model.parameters)
        fingerprint = _compute_fingerprint(resolved_model, checkpoint, graph) if settings.get_disk_cache_bytes() else ""
        return ServedModel(
            resolved_model=structs.replace(resolved_model, parameters=parameters),
            info=info,
            processor=processor,
            max_context=ContextLimit(context_length, reason, is_memory_limit=context_length < graph.context_length),
            output_size=graph.buffer_widths[graph.output_buffer],
            adapter_id=adapter_id,
            model_fingerprint=fingerprint,
            needs_snapshots=graph.needs_snapshots,
            image_processor=create_image_processor(checkpoint, resolved_model.name, self._vision_encoder),
        )

    def detach_model(self, served_model: ServedModel) -> None:
        if (adapter_id := served_model.adapter_id) is not None:
            self.loop.call_between_steps(partial(self.loop.scheduler.evict_adapter, adapter_id))
            self.loop.call_between_steps(partial(self._runner.remove_adapter, adapter_id))

    def get_stats(self) -> EngineStats:
        """Must be called on the engine thread."""
        return structs.replace(self.loop.scheduler.get_stats(), video_bytes=registry.get_vram_bytes())

    def _open_adapted_checkpoint(self, resolved_model: ResolvedModel) -> Checkpoint:
        checkpoint = apply_model_adapters(self._base, resolved_model)
        self._require_shareable(checkpoint)
        adapter_bytes = ModelSpec(checkpoint).adapter_bytes
        if not self._budget.can_grow_to(system.get_resident_bytes() + adapter_bytes):
            raise OutOfMemoryError(
                f"{resolved_model.name}: its adapter needs {format_size(adapter_bytes)}, which exceeds the free "
                "memory. Stop another model."
            )
        return checkpoint

    def _close_runners(self) -> None:
        while self._runners:
            self._runners.pop().close()
        while self._weight_caches:
            self._weight_caches.pop().close()

    def _require_shareable(self, checkpoint: Checkpoint) -> None:
        if self._is_shared and checkpoint.tensors is not self._base.tensors:
            raise DedicatedWeightsRequiredError

    def _create_processor(self, checkpoint: Checkpoint, resolved_model: ResolvedModel) -> ModelProcessor:
        return ModelProcessor(
            select_tokenizer_checkpoint(self._base, checkpoint),
            resolved_model,
            is_generative=self._graph.task is Task.GENERATE,
            defers_tokenizer=self._defers_tokenizer,
        )

    def _open_weight_cache(self, spec: ModelSpec) -> FileWeightCache | None:
        return open_weight_cache(spec.checkpoint) if self._use_weight_cache else None

    def _load_runner(self, spec: ModelSpec, options: RunnerOptions, cache: FileWeightCache | None) -> ModelRunner:
        checkpoint = enable_verification(spec.checkpoint)
        runner = registry.create_runner(spec.graph, checkpoint.tensors, replace(options, weight_cache=cache))
        self._runners.append(runner)
        if not (cache and cache.is_hit):  # a cache file is written only from a verified source
            verify_unread_tensors(checkpoint)
        if cache:
            self._weight_caches.append(cache)
            cache.finish_load()
        return runner

    def _create_vision_encoder(self) -> VisionEncoder:
        """The encoder allocates nothing until the first image."""
        budget = self._budget
        encoder = VisionEncoder(
            self._runner.options,
            backend=self._runner.description.partition(",")[0],
            can_allocate=lambda byte_count: budget.can_grow_to(system.get_resident_bytes() + byte_count),
        )
        self._runners.append(encoder)
        return encoder

    def _get_planned_head(self, load_planner: LoadPlanner) -> ModelSpec | None:
        return load_planner.draft_head if self.memory_plan.uses_draft_head else None

    def _load_target_model(
        self, load_planner: LoadPlanner, cache: FileWeightCache | None
    ) -> tuple[ModelSpec, ModelRunner]:
        """Load the model with its draft head if the plan has one, unless only that head's own file is corrupt."""
        options = self.memory_plan.options
        if head_spec := self._get_planned_head(load_planner):
            try:
                runner = self._load_runner(head_spec, options, cache)
            except ModelFileError as error:
                if head_spec.checkpoint.files == load_planner.spec.checkpoint.files:
                    raise
                self._close_runners()
                self._warn_unusable_draft(error)
                if cache:
                    cache.close()
                cache = None
            else:
                self._graph = head_spec.graph
                log.info("%s: drafts with its own head", self._initial_model.name)
                return head_spec, runner
        elif load_planner.draft_head:
            reason = "heads run only on the CPU" if options.gpu_ranges else "memory is insufficient"
            log.info("%s: its draft head is not used, because %s", self._initial_model.name, reason)
        return load_planner.spec, self._load_runner(load_planner.spec, options, cache)

    def _create_scheduler(self, spec: ModelSpec, draft: DraftModelProposer | None) -> Scheduler:
        graph = self._graph
        if graph.task is not Task.GENERATE:
            return PoolingScheduler(self._runner, graph.long_rope_threshold)
        memory_plan = self.memory_plan
        budget = self._budget
        base_resident_bytes = memory_plan.resident_bytes + memory_plan.fixed_bytes
        vision_encoder = self._vision_encoder

        def can_allocate(cache_bytes: int) -> bool:
            resident_bytes = base_resident_bytes + int(cache_bytes * memory_plan.host_cache_fraction)
            resident_bytes += vision_encoder.used_bytes
            # If this fails, the cache evicts its oldest prefix and asks again.
            is_optional = memory_plan.host_cache_fraction > 0 and cache.cached_sequence_count > 1
            return budget.can_grow_to(resident_bytes, is_optional=is_optional)

        cache: PrefixCache = _create_prefix_cache(self._runner, spec, can_allocate, use_snapshots=graph.needs_snapshots)
        disk_cache = None
        if max_bytes := settings.get_disk_cache_bytes():
            from puna.engine.disk_cache import DiskKVCache

            disk_cache = DiskKVCache(cache, settings.get_disk_cache_directory(), max_bytes)
        proposers: list[Proposer] = [NgramProposer(), draft] if draft else [NgramProposer()]
        if isinstance(self._runner, DraftHeadRunner):
            proposers.append(DraftHeadProposer(cache, self._runner, spec.vocabulary_size))
        return GenerationScheduler(
            cache,
            max_num_seqs=settings.get_num_parallel(),
            long_rope_threshold=graph.long_rope_threshold,
            supports_rollback=spec.can_verify_drafts(memory_plan.options),
            proposers=proposers,
            disk_cache=disk_cache,
        )

    def _warn_unusable_draft(self, error: PunaError) -> None:
        self._load_warnings.append(f"its draft model is unusable, so it runs without one. {error}")

    def _load_draft_model(self, load_planner: LoadPlanner) -> DraftModelProposer | None:
        draft = load_planner.draft
        options = self.memory_plan.draft_options
        if draft is None or options is None:
            return None
        target_tokenizer = self._initial_processor.tokenizer
        draft_tokenizer = draft.checkpoint.tokenizer
        common_vocabulary_size = min(len(target_tokenizer), len(draft_tokenizer))
        sampled_ids = range(0, common_vocabulary_size, max(common_vocabulary_size // _VOCABULARY_SAMPLE_SIZE, 1))
        match_count = sum(
            target_tokenizer.token_bytes(token) == draft_tokenizer.token_bytes(token) for token in sampled_ids
        )
        if match_count < _MIN_VOCABULARY_MATCH * len(sampled_ids):
            raise ModelFileError(
                f"The DRAFT model, {draft.checkpoint.origin}, does not have the same vocabulary as the target model. "
                "Use a small model of the same family, or remove DRAFT."
            )
        return DraftModelProposer(
            _create_prefix_cache(
                self._load_runner(draft, options, self._open_weight_cache(draft)),
                draft,
                lambda size: True,
                use_snapshots=False,
            ),
            common_vocabulary_size,
            draft.graph.context_length,
            supports_rollback=draft.graph.supports_rollback,
        )


def _create_prefix_cache(
    runner: ModelRunner, spec: ModelSpec, can_allocate: Callable[[int], bool], *, use_snapshots: bool
) -> PrefixCache:
    get_cache_bytes = spec.estimate_memory(runner.options).get_cache_bytes
    return PrefixCache(
        runner,
        CacheBudget(get_cache_bytes, runner.options.cache_bytes, settings.get_prefix_cache_bytes(), can_allocate),
        use_snapshots=use_snapshots,
    )


def _compute_fingerprint(resolved_model: ResolvedModel, checkpoint: Checkpoint, graph: ModelGraph) -> str:
    """Hash the model's identity for the disk KV cache. It includes ctime, which cannot be restored after an edit."""
    stats = [stat_file(path) for path in checkpoint.files]
    files = [(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return hashlib.sha256(ascii((__version__, resolved_model.digest, files, graph)).encode()).hexdigest()
