"""Chooses the batch size, context length, KV cache size and GPU layer assignment before anything is allocated."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace

from puna import settings, system
from puna.backends import registry
from puna.backends.interface import GpuLayerRange, MemoryEstimate, RunnerOptions
from puna.engine.inputs.options import get_requested_context_length
from puna.engine.prefix_cache import MAX_CACHED_SEQUENCES
from puna.graph.model_graph import Task
from puna.protocol import Options
from puna.runtime.memory.budget import RESERVED_BYTES
from puna.runtime.memory.plan import MIN_CONTEXT_LENGTH, MIN_EFFICIENT_BATCH_SIZE, GpuMemoryPlan, MemoryPlan
from puna.runtime.model_spec import ModelSpec
from puna.system import MemoryLimit

_DEFAULT_CONTEXT_LENGTH = 4096  # the batch size is reduced and idle models are evicted to reach this
_BATCH_SIZES = (512, 256, 128, 64, 32)
_GPU_BATCH_SIZES = (4096, 2048, 1024)  # used only if `_LONG_CONTEXT_LENGTH` tokens still fit
_LONG_CONTEXT_LENGTH = 32768
_MAX_NUM_SEQS = 64
_POOLING_BATCH_SIZE = 1024
_POOLING_OUTPUT_ROWS = 256

# Loading adds about 11 MB of code, and 25 MB more if kernels must be compiled. `RESERVED_BYTES` covers the excess.
_KERNEL_BYTES = 23_000_000
# Address space that is mapped but never resident: unread parts of libraries, and each thread's stack.
_MAPPED_LIBRARY_BYTES = 30_000_000
_MAPPED_BYTES_PER_THREAD = 10_000_000
_AUXILIARY_THREAD_COUNT = 3


def plan_memory(
    spec: ModelSpec,
    options: Options,
    limits: Sequence[MemoryLimit],
    draft: ModelSpec | None = None,
    tokenizer_bytes: int = 0,
) -> MemoryPlan:
    """Return the plan with the largest batch size that reaches the requested context length under `limits`.

    If none does, `draft` is dropped, rarely read weights are mapped from disk, and the context length is reduced.
    If even the smallest plan is too large, it is returned with `fits` false. No choice affects the model's output.
    `tokenizer_bytes` is the estimate for a tokenizer that is not built yet.
    """
    planner = _Planner(spec, options, limits, tokenizer_bytes, use_mmap=False)
    if draft and spec.graph.task is Task.GENERATE:
        plan = planner.plan_generation(draft)
        if plan.meets_targets and spec.can_verify_drafts(plan.options):
            return plan
    plan = planner.plan_without_draft()
    if plan.meets_targets or options.use_mmap is False:
        return plan
    mmap_plan = _Planner(spec, options, limits, tokenizer_bytes, use_mmap=True).plan_without_draft()
    if mmap_plan.mapped_bytes and _get_free_bytes_after_weights(mmap_plan) > _get_free_bytes_after_weights(plan):
        return mmap_plan
    return plan


def _get_free_bytes_after_weights(plan: MemoryPlan) -> int:
    return plan.memory_limit.free_bytes - plan.weight_bytes


class _Planner:
    def __init__(
        self, spec: ModelSpec, options: Options, limits: Sequence[MemoryLimit], tokenizer_bytes: int, use_mmap: bool
    ) -> None:
        self._spec = spec
        self._requested_batch_size = options.num_batch or 0
        self._trained_context_length = spec.graph.context_length
        self._is_generative = spec.graph.task is Task.GENERATE
        self._requested_context_length = min(
            get_requested_context_length(options) or _DEFAULT_CONTEXT_LENGTH, self._trained_context_length
        )
        thread_count = min(max(options.num_thread or 0, 0), system.count_usable_cores()) or None
        self._base_options = RunnerOptions(
            cache_bytes=0, thread_count=thread_count, use_mmap=use_mmap, cache_type=settings.get_kv_cache_type()
        )
        self._overhead_bytes = _KERNEL_BYTES + tokenizer_bytes
        thread_count = thread_count or settings.get_thread_count() or system.count_usable_cores()
        stack_bytes = _MAPPED_BYTES_PER_THREAD * (thread_count + _AUXILIARY_THREAD_COUNT)
        self._non_resident_bytes = _MAPPED_LIBRARY_BYTES + stack_bytes
        self._limits = limits
        self._resident_bytes = system.get_resident_bytes()
        self._max_gpu_layers = None if options.num_gpu is None or options.num_gpu < 0 else options.num_gpu
        gpus = enumerate(registry.get_free_vram(spec.graph) if self._max_gpu_layers != 0 else [])
        # `main_gpu` first, then by free VRAM in descending order.
        self._gpu_limits = dict(sorted(gpus, key=lambda gpu: (gpu[0] != options.main_gpu, -gpu[1].free_bytes)))

    def plan_without_draft(self) -> MemoryPlan:
        return self.plan_generation(None) if self._is_generative else self._plan_pooling()

    def plan_generation(self, draft: ModelSpec | None) -> MemoryPlan:
        long_context_length = min(self._trained_context_length, _LONG_CONTEXT_LENGTH)
        gpu_target_length = max(self._requested_context_length, long_context_length)
        for options in self._iterate_generation_options(_GPU_BATCH_SIZES if self._gpu_limits else ()):
            plan = self._build_plan(options, self._trained_context_length, draft)
            is_fully_on_gpus = plan.gpus and not plan.gpus[0].layers.start
            if is_fully_on_gpus and plan.context_length >= gpu_target_length:
                return plan
        for options in self._iterate_generation_options(_BATCH_SIZES):
            plan = self._build_plan(options, self._trained_context_length, draft)
            if plan.context_length >= plan.requested_context_length:
                break
            if plan.fits and options.max_num_batched_tokens <= MIN_EFFICIENT_BATCH_SIZE:
                break
        return plan

    def _plan_pooling(self) -> MemoryPlan:
        """Plan an encoder. It processes an input in one step, so the batch size also bounds the context length."""
        length = self._trained_context_length
        while True:
            token_count = max(length, _POOLING_BATCH_SIZE) if length == self._trained_context_length else length
            options = replace(
                self._base_options,
                max_num_batched_tokens=token_count,
                max_output_rows=min(_POOLING_OUTPUT_ROWS, token_count),
            )
            plan = self._build_plan(options, length, None)
            should_shrink_for_vram = plan.is_partially_offloaded and length > self._requested_context_length
            if (plan.context_length == length and not should_shrink_for_vram) or length <= MIN_CONTEXT_LENGTH:
                return plan
            length = max(length // 2, MIN_CONTEXT_LENGTH)

    def _iterate_generation_options(self, batch_sizes: Sequence[int]) -> Iterator[RunnerOptions]:
        max_batch_size = max(self._requested_batch_size, MIN_EFFICIENT_BATCH_SIZE)
        for token_count in batch_sizes:
            if self._requested_batch_size <= 0 or token_count <= max_batch_size:
                yield replace(
                    self._base_options,
                    max_num_batched_tokens=token_count,
                    max_output_rows=min(_MAX_NUM_SEQS, token_count // 8),
                )

    def _build_plan(self, options: RunnerOptions, max_context_length: int, draft: ModelSpec | None) -> MemoryPlan:
        """Return the plan for the batch size in `options`, with the longest context up to `max_context_length`."""
        specs = [self._spec, draft] if draft else [self._spec]
        assigned_options, estimates, is_partially_offloaded = self._assign_layers(
            specs, options, self._requested_context_length if self._is_generative else max_context_length
        )
        weight_bytes = sum(estimate.weight_bytes for estimate in estimates) + self._spec.adapter_bytes
        scratch_bytes = sum(estimate.scratch_bytes for estimate in estimates)
        mapped_bytes = sum(estimate.mapped_bytes for estimate in estimates)
        limit = self._find_tightest_limit(mapped_bytes)
        free_host_bytes = limit.free_bytes - RESERVED_BYTES - self._overhead_bytes - weight_bytes - scratch_bytes
        free_host_bytes = max(free_host_bytes, 0)

        def get_host_cache_bytes(token_count: int) -> int:
            return sum(estimate.get_host_cache_bytes(token_count) for estimate in estimates)

        gpu_indices = dict.fromkeys(gpu for estimate in estimates for gpu in estimate.vram_by_device)
        gpus = tuple(self._build_gpu_plan(gpu, assigned_options[0], estimates) for gpu in gpu_indices)
        # For each device, the bytes available to the KV cache and the cache size as a function of the token count.
        devices = [(free_host_bytes, get_host_cache_bytes), *((gpu.free_bytes, gpu.get_cache_bytes) for gpu in gpus)]
        context_length = 0
        if free_host_bytes:
            lengths = range(1, max_context_length + 1)
            context_length = min(bisect_right(lengths, free_bytes, key=get_bytes) for free_bytes, get_bytes in devices)

        # The runners' KV caches divide the free memory, up to what all running and cached sequences could fill.
        length = max(context_length, 1)
        sequence_capacities = [free_bytes / get_bytes(length) for free_bytes, get_bytes in devices if get_bytes(length)]
        sequence_count = min([*sequence_capacities, options.max_output_rows + MAX_CACHED_SEQUENCES])
        final_options = [
            _set_cache_bytes(runner_options, estimate, length, sequence_count)
            for runner_options, estimate in zip(assigned_options, estimates, strict=True)
        ]
        return MemoryPlan(
            memory_limit=limit,
            resident_bytes=self._resident_bytes,
            overhead_bytes=self._overhead_bytes,
            weight_bytes=weight_bytes,
            mapped_bytes=mapped_bytes,
            scratch_bytes=scratch_bytes,
            get_cache_bytes=get_host_cache_bytes,
            options=final_options[0],
            context_length=context_length,
            trained_context_length=self._trained_context_length,
            requested_context_length=self._requested_context_length,
            draft_options=final_options[1] if draft else None,
            gpus=gpus,
            is_partially_offloaded=is_partially_offloaded,
        )

    def _find_tightest_limit(self, mapped_bytes: int) -> MemoryLimit:
        """Return the limit with the fewest free bytes. Per-process limits also count non-resident address space."""
        non_resident_bytes = self._non_resident_bytes + mapped_bytes
        effective_limits = (
            limit if limit.is_shared else limit._replace(free_bytes=limit.free_bytes - non_resident_bytes)
            for limit in self._limits
        )
        return min(effective_limits, key=lambda limit: limit.free_bytes)

    def _assign_layers(
        self, specs: Sequence[ModelSpec], options: RunnerOptions, token_count: int
    ) -> tuple[list[RunnerOptions], list[MemoryEstimate], bool]:
        """Assign layers to GPUs for each of `specs`. The draft model gets the VRAM that the target model leaves.

        Return their options, their memory estimates, and whether the target model is only partially offloaded.
        """
        free_vram = {gpu: limit.free_bytes for gpu, limit in self._gpu_limits.items()}
        assigned_options = []
        estimates = []
        partial_offloads = []
        for spec in specs:
            gpu_ranges, is_partially_offloaded = registry.assign_gpu_layers(
                spec.graph, spec.checkpoint.tensors, options, free_vram, token_count, self._max_gpu_layers
            )
            assigned_options.append(replace(options, gpu_ranges=gpu_ranges))
            estimates.append(spec.estimate_memory(assigned_options[-1]))
            partial_offloads.append(is_partially_offloaded)
            for gpu, estimate in estimates[-1].vram_by_device.items():
                free_vram[gpu] -= estimate.weight_bytes + estimate.scratch_bytes + estimate.get_cache_bytes(token_count)
        return assigned_options, estimates, partial_offloads[0]

    def _build_gpu_plan(self, gpu: int, options: RunnerOptions, estimates: Sequence[MemoryEstimate]) -> GpuMemoryPlan:
        gpu_estimates = [estimate.vram_by_device[gpu] for estimate in estimates if gpu in estimate.vram_by_device]
        gpu_range = next((item for item in options.gpu_ranges if item.gpu_index == gpu), GpuLayerRange(gpu, range(0)))
        return GpuMemoryPlan(
            self._gpu_limits[gpu],
            gpu_range.layers,
            sum(estimate.weight_bytes for estimate in gpu_estimates),
            sum(estimate.scratch_bytes for estimate in gpu_estimates),
            lambda token_count: sum(estimate.get_cache_bytes(token_count) for estimate in gpu_estimates),
            len(gpu_range.cpu_expert_layers),
            gpu_estimates[0].is_unified,
        )


def _set_cache_bytes(
    options: RunnerOptions, estimate: MemoryEstimate, length: int, sequence_count: float
) -> RunnerOptions:
    """Return `options` with each KV cache sized for `sequence_count` sequences of `length` tokens."""

    def compute_cache_bytes(device_estimate: MemoryEstimate) -> int:
        return int(device_estimate.get_cache_bytes(length) * sequence_count)

    gpu_ranges = tuple(
        replace(gpu_range, cache_bytes=compute_cache_bytes(estimate.vram_by_device[gpu_range.gpu_index]))
        for gpu_range in options.gpu_ranges
    )
    return replace(options, cache_bytes=compute_cache_bytes(estimate), gpu_ranges=gpu_ranges)
