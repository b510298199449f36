"""A Device on NVIDIA's driver API: allocation, copies, kernel loading and CUDA graph capture."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna import system
from puna.backends.cuda.compiler import KernelVariant, compile_variant
from puna.backends.cuda.device import Device, KernelLaunch, Pointer, flatten_argument
from puna.backends.cuda.driver import CONSTANTS, Driver, LaunchAttribute, LaunchConfig
from puna.errors import InferenceError, UnsupportedError

_MIN_ARCHITECTURE, _BLACKWELL = 80, 100
_STAGING_BYTES = 2 << 20  # pinned memory, through which small writes need no synchronization
_SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters; puna's kernels use neither


class _LoadedKernel(NamedTuple):
    handle: int
    shared_bytes: int
    uses_dependent_launch: bool  # the kernel waits for its predecessor itself


def find_usable_gpus(driver: Driver) -> list[Gpu]:
    """Return the supported GPUs. Raise UnsupportedError if there is none."""
    try:
        driver("cuInit", 0)
    except MemoryError:
        raise UnsupportedError("NVIDIA's driver cannot reserve its address space. Lift `ulimit -v`.") from None
    gpus = [
        Gpu(driver, driver.get_result("cuDeviceGet", index)) for index in range(driver.get_result("cuDeviceGetCount"))
    ]
    if usable := [gpu for gpu in gpus if not gpu.unsupported_reason]:
        return usable
    raise UnsupportedError(" ".join(gpu.unsupported_reason for gpu in gpus) or "NVIDIA's driver finds no GPU.")


class Gpu(Device):
    def __init__(self, driver: Driver, device: int) -> None:
        self._driver = driver
        self._device = device
        name = ctypes.create_string_buffer(256)
        driver("cuDeviceGetName", name, len(name), device)
        self.name = name.value.decode(errors="replace")
        self._architecture = driver.get_architecture(device)
        self._max_shared_bytes = driver.get_attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.sm_count = driver.get_attribute(device, "MULTIPROCESSOR_COUNT")
        self._context = self._stream = self._capture_stream = 0
        self._loaded_kernels: dict[KernelVariant, _LoadedKernel] = {}
        self._staging = self._staged_bytes = 0

    @property
    def unsupported_reason(self) -> str:
        """Why puna cannot use this GPU, or an empty string."""
        version = 13 if self._architecture >= _BLACKWELL else 12  # the CUDA version of Triton's ptxas for it
        if self._architecture < _MIN_ARCHITECTURE:
            return f"{self.name} has compute capability {self._architecture / 10}, and puna needs 8.0. Use llama.cpp."
        if self._driver.get_result("cuDriverGetVersion") < 1000 * version:
            return f"{self.name} needs a driver for CUDA {version} or later. Update it."
        if not self._driver.get_attribute(self._device, "MEMORY_POOLS_SUPPORTED"):
            return f"{self.name} does not support memory pools, like some virtual GPUs. Use llama.cpp."
        return ""

    def get_free_bytes(self) -> int:
        try:
            self.synchronize()  # returns freed memory from the pool
            with self._push_context() as driver:
                return int(driver.get_result("cuMemGetInfo_v2", byref(c_size_t())))
        except MemoryError, InferenceError:  # no VRAM for a context, or another process has exclusive use
            return 0

    def release_idle_context(self) -> None:
        if self._context and not self.allocated_bytes:
            with self._push_context() as driver:
                for stream in filter(None, (self._stream, self._capture_stream)):
                    driver("cuStreamDestroy_v2", stream)
                if self._staging:
                    driver("cuMemFreeHost", self._staging)
            self._driver("cuDevicePrimaryCtxRelease_v2", self._device)
            self._context = self._stream = self._capture_stream = self._staging = self._staged_bytes = 0
            self._loaded_kernels.clear()

    def synchronize(self) -> None:
        with self._push_context() as driver:
            driver("cuStreamSynchronize", self._stream)
        self._staged_bytes = 0

    def fill_zeros(self, address: int, size: int) -> None:
        with self._push_context() as driver:
            driver("cuMemsetD8Async", address, 0, size, self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        with self._push_context() as driver:
            driver("cuMemcpyDtoDAsync_v2", target, source, size, self._stream)

    def write(self, address: int, values: NDArray[Any]) -> None:
        values = np.ascontiguousarray(values)
        source = values.ctypes.data
        size = values.nbytes
        is_staged = self._staged_bytes + size <= _STAGING_BYTES
        with self._push_context() as driver:
            if is_staged:
                self._staging = self._staging or driver.get_result("cuMemHostAlloc", _STAGING_BYTES, 0)
                source = ctypes.memmove(self._staging + self._staged_bytes, source, size)
                self._staged_bytes += size + -size % 64
            driver("cuMemcpyHtoDAsync_v2", address, source, size, self._stream)
        if not is_staged:
            self.synchronize()  # the driver may still be reading `values`

    def read(self, address: int, out: NDArray[Any]) -> None:
        with self._push_context() as driver:
            driver("cuMemcpyDtoHAsync_v2", out.ctypes.data, address, out.nbytes, self._stream)
            driver("cuStreamSynchronize", self._stream)
        self._staged_bytes = 0

    def compile_graph(self, launches: Sequence[KernelLaunch]) -> Callable[[], None]:
        variants = [KernelVariant.from_launch(launch) for launch in launches]
        self._load_kernels([variant for variant in dict.fromkeys(variants) if variant not in self._loaded_kernels])
        graph = self._capture_graph(
            [(launch, self._loaded_kernels[variant]) for launch, variant in zip(launches, variants, strict=True)]
        )

        # The CUDA graph holds raw addresses, so `retained` keeps the launches' allocations alive.
        def replay(retained: object = launches) -> None:
            with self._push_context() as driver:
                driver("cuGraphLaunch", graph, self._stream)

        weakref.finalize(replay, self._release_resource, "cuGraphExecDestroy", graph).atexit = False
        return replay

    def _allocate(self, size: int) -> int:
        with self._push_context() as driver:
            return int(driver.get_result("cuMemAllocAsync", size, self._stream))

    def _free(self, address: int) -> None:
        self._release_resource("cuMemFreeAsync", address, self._stream)

    def _release_resource(self, name: str, *arguments: int) -> None:
        # After a device fault every call fails, and the step has already reported it.
        with suppress(InferenceError), self._push_context() as driver:
            driver(name, *arguments)

    @contextmanager
    def _push_context(self) -> Iterator[Driver]:
        """Make the context current on this thread.

        It is pushed and popped, since a finalizer may run between calls that are for another GPU.
        """
        driver = self._driver
        self._context = self._context or driver.get_result("cuDevicePrimaryCtxRetain", self._device)
        driver("cuCtxPushCurrent_v2", self._context)
        try:
            self._stream = self._stream or driver.get_result("cuStreamCreate", CONSTANTS["CU_STREAM_NON_BLOCKING"])
            yield driver
        finally:
            driver.get_result("cuCtxPopCurrent_v2")

    def _capture_graph(self, launches: Sequence[tuple[KernelLaunch, _LoadedKernel]]) -> int:
        with self._push_context() as driver:
            # Capture on a separate stream, so that concurrent frees stay out of the graph.
            self._capture_stream = self._capture_stream or driver.get_result(
                "cuStreamCreate", CONSTANTS["CU_STREAM_NON_BLOCKING"]
            )
            driver("cuStreamBeginCapture_v2", self._capture_stream, CONSTANTS["CU_STREAM_CAPTURE_MODE_RELAXED"])
            graph = c_void_p()
            try:
                try:
                    for entry in launches:
                        self._launch_kernel(*entry)
                except BaseException:
                    with suppress(InferenceError):  # it would only report that the capture is invalid
                        driver("cuStreamEndCapture", self._capture_stream, byref(graph))
                    raise
                driver("cuStreamEndCapture", self._capture_stream, byref(graph))
                return int(driver.get_result("cuGraphInstantiateWithFlags", graph, 0))
            finally:
                if graph:
                    driver("cuGraphDestroy", graph)

    def _launch_kernel(self, launch: KernelLaunch, function: _LoadedKernel) -> None:
        attribute = LaunchAttribute(CONSTANTS["CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"], value=(1,))
        shape = *launch.grid, 32 * launch.warps, 1, 1, function.shared_bytes
        config = LaunchConfig(shape, self._capture_stream, ctypes.pointer(attribute), function.uses_dependent_launch)
        values = [
            _to_ctypes(value) for _, value in flatten_argument((*launch.arguments, *[Pointer(0)] * _SCRATCH_POINTERS))
        ]
        addresses = (c_void_p * len(values))(*map(ctypes.addressof, values))
        self._driver("cuLaunchKernelEx", byref(config), function.handle, addresses, None)

    def _load_kernels(self, variants: Sequence[KernelVariant]) -> None:
        compile_kernel = partial(
            compile_variant, architecture=self._architecture, max_shared_bytes=self._max_shared_bytes
        )
        with ThreadPoolExecutor(system.count_usable_cores(), "puna-compile") as pool:
            kernels = list(pool.map(compile_kernel, variants))
        shared_size = CONSTANTS["CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"]
        with self._push_context() as driver:
            for variant, kernel in zip(variants, kernels, strict=True):
                module = driver.get_result("cuModuleLoadData", kernel.asm["cubin"])
                function = driver.get_result("cuModuleGetFunction", module, kernel.metadata.name.encode())
                driver("cuFuncSetAttribute", function, shared_size, kernel.metadata.shared)
                self._loaded_kernels[variant] = _LoadedKernel(
                    function, kernel.metadata.shared, "griddepcontrol" in kernel.asm["ptx"]
                )


def _to_ctypes(value: Pointer | int | float) -> c_uint64 | c_int | c_float:
    if isinstance(value, Pointer):
        return c_uint64(value.address)
    return c_float(value) if isinstance(value, float) else c_int(value)
