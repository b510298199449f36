"""The GPUs that llama.cpp can use, and their memory, through ggml's device API."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from puna import system
from puna.backends.llamacpp import bindings

# Values of `enum ggml_backend_dev_type`.
_DISCRETE_GPU = 1
_INTEGRATED_GPU = 2
_METAL_BACKEND = b"MTL"

vram_allocations: dict[object, int] = {}  # the estimated VRAM of each open context and its model


@dataclass(frozen=True)
class LlamaDevice:
    handle: int  # `ggml_backend_dev_t`
    name: str
    is_unified: bool  # its memory is the host's

    def get_free_bytes(self) -> int:
        free_bytes = ctypes.c_size_t()
        total_bytes = ctypes.c_size_t()
        bindings.load_ggml().ggml_backend_dev_memory(self.handle, ctypes.byref(free_bytes), ctypes.byref(total_bytes))
        if not total_bytes.value:  # the device reports no memory of its own
            return min(limit.free_bytes for limit in system.get_memory_limits())
        # Metal subtracts its allocations from a recommended maximum, which may underflow.
        return free_bytes.value if free_bytes.value <= total_bytes.value else 0


@cache
def list_gpus() -> Sequence[LlamaDevice]:
    """Return the discrete GPUs, or if there is none, the integrated ones."""
    if not bindings.detect_gpu_api():
        return ()
    ggml = bindings.load_ggml()
    handles = [ggml.ggml_backend_dev_get(index) for index in range(ggml.ggml_backend_dev_count())]
    for device_type in (_DISCRETE_GPU, _INTEGRATED_GPU):
        if gpus := [handle for handle in handles if ggml.ggml_backend_dev_type(handle) == device_type]:
            # A build for several APIs lists the same GPU once for each.
            backend = ggml.ggml_backend_dev_backend_reg(gpus[0])
            is_unified = device_type == _INTEGRATED_GPU or ggml.ggml_backend_reg_name(backend) == _METAL_BACKEND
            return [
                LlamaDevice(handle, ggml.ggml_backend_dev_description(handle).decode(errors="replace"), is_unified)
                for handle in gpus
                if ggml.ggml_backend_dev_backend_reg(handle) == backend
            ]
    return ()
