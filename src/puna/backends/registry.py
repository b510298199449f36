"""The registry of back ends: selects one for a model, from `PUNA_BACKEND`, the model's features and the hardware."""

import logging
from collections.abc import Mapping, Sequence

from puna import settings
from puna.backends.cpu.backend import CpuBackend
from puna.backends.cuda import discovery
from puna.backends.cuda.backend import CudaBackend
from puna.backends.cuda.device import Device
from puna.backends.cuda.support import find_missing_kernel
from puna.backends.interface import Backend, GpuLayerRange, MemoryEstimate, ModelRunner, RunnerOptions
from puna.backends.llamacpp import bindings, devices, offload
from puna.backends.llamacpp.backend import LlamaCppBackend
from puna.backends.llamacpp.graph import LlamaCppGraph, build_header_graph, wrap_graph
from puna.backends.llamacpp.unsupported import find_unsupported_features
from puna.backends.pipeline_backend import PipelineBackend
from puna.checkpoint import Checkpoint
from puna.errors import PunaError, UnsupportedError
from puna.formats.tensor import Tensor
from puna.graph.model_graph import ModelGraph
from puna.models.build import build_graph
from puna.models.families import FAMILIES
from puna.models.layers.short_conv import CenteredConvError
from puna.system import MemoryLimit

log = logging.getLogger("puna")

BACKENDS: tuple[Backend, ...] = (LlamaCppBackend(), CudaBackend(), PipelineBackend(), CpuBackend())  # by priority
_BACKEND_NAMES = ("cpu", "cuda", "llamacpp")  # the values of PUNA_BACKEND


def build_model_graph(checkpoint: Checkpoint) -> ModelGraph:
    """Return the model's graph. It is built for llama.cpp if puna does not implement the architecture or the GPU."""
    try:
        graph = build_graph(checkpoint.metadata, checkpoint.tensors)
    except UnsupportedError as unsupported_error:
        # llama.cpp would load an unsupported variant of a declared family, and give incorrect output.
        is_variant = checkpoint.architecture in FAMILIES and not isinstance(unsupported_error, CenteredConvError)
        if get_requested_backend() == "cpu" or is_variant:
            raise
        try:
            bindings.load_bindings()
        except UnsupportedError as import_error:
            raise UnsupportedError(f"{unsupported_error} {import_error}") from None
        return build_header_graph(checkpoint)
    if not _prefers_llama_cpp():
        return graph
    if not get_requested_backend() and (feature := next(find_unsupported_features(graph, checkpoint), None)):
        log.warning("The llama.cpp back end does not support this model's %s, so it runs on the CPU.", feature)
        return graph
    bindings.load_bindings()
    return wrap_graph(graph, checkpoint)


def select_backend(graph: ModelGraph, gpu_ranges: Sequence[GpuLayerRange] = ()) -> Backend:
    return next(backend for backend in BACKENDS if backend.supports(graph, gpu_ranges))


def estimate_memory(graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions) -> MemoryEstimate:
    return select_backend(graph, options.gpu_ranges).estimate_memory(graph, tensors, options)


def create_runner(graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions) -> ModelRunner:
    runner = select_backend(graph, options.gpu_ranges).create_runner(graph, tensors, options)
    missing_kernel = find_missing_kernel(graph)
    if missing_kernel and get_requested_backend() == "cuda":
        log.warning("The CUDA back end has no kernel for %s, so this model runs on the CPU.", missing_kernel)
    # Querying a GPU's free VRAM creates a CUDA context, which itself takes VRAM.
    for gpu in _get_candidate_gpus(graph):
        gpu.release_idle_context()
    return runner


def merge_unsupported_adapters(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` with any adapter that the back end cannot apply at run time merged into its weights."""
    if not checkpoint.lora_weights or not _prefers_llama_cpp():
        return checkpoint
    from puna.backends.llamacpp.weights import merge_dora_weights

    return merge_dora_weights(checkpoint)


def get_free_vram(graph: ModelGraph) -> list[MemoryLimit]:
    """Return the free memory of each GPU that `graph` may run on."""
    gpus = devices.list_gpus() if isinstance(graph, LlamaCppGraph) else _get_candidate_gpus(graph)
    return [MemoryLimit(gpu.get_free_bytes(), gpu.name) for gpu in gpus]


def assign_gpu_layers(
    graph: ModelGraph,
    tensors: Mapping[str, Tensor],
    options: RunnerOptions,
    free_vram: Mapping[int, int],
    context_length: int,
    max_gpu_layers: int | None,
) -> tuple[tuple[GpuLayerRange, ...], bool]:
    """Return each GPU's layers, and whether lack of VRAM left layers on the CPU. `free_vram` is by GPU index."""
    if free_vram and isinstance(graph, LlamaCppGraph):
        return offload.assign_gpu_layers(graph, tensors, options, free_vram, context_length, max_gpu_layers)
    if not free_vram or not select_backend(graph).supports_gpu_ranges or find_missing_kernel(graph):
        return (), False
    from puna.backends.cuda import memory_estimate

    return memory_estimate.assign_gpu_layers(graph, tensors, options, free_vram, context_length, max_gpu_layers)


def get_vram_bytes() -> int:
    """Return the bytes that this process has allocated on GPUs."""
    return sum(gpu.allocated_bytes for gpu in _get_gpus()) + sum(devices.vram_allocations.values())


def _get_candidate_gpus(graph: ModelGraph) -> Sequence[Device]:
    return _get_gpus() if select_backend(graph).supports_gpu_ranges and not find_missing_kernel(graph) else ()


def _get_gpus() -> Sequence[Device]:
    return discovery.get_usable_devices() if get_requested_backend() == "cuda" else ()


def _prefers_llama_cpp() -> bool:
    if name := get_requested_backend():
        return name == "llamacpp"
    return bindings.detect_gpu_api() is not None


def get_requested_backend() -> str:
    """Return `PUNA_BACKEND` in lowercase, or "" if it is not set. Raise `PunaError` for an unknown name."""
    name = settings.get_backend_name()
    if name and name not in _BACKEND_NAMES:
        choices = ", ".join(_BACKEND_NAMES)
        raise PunaError(f"PUNA_BACKEND is {name!r}, which is not a back end. Unset it, or set it to one of {choices}.")
    return name
