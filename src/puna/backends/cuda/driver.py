"""ctypes bindings for the CUDA driver API functions that puna calls, as `cuda.h` declares them."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

from puna.errors import InferenceError

_HANDLE = c_void_p
_ADDRESS = c_uint64


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("shape", c_uint * 7),  # the grid, the threads and the shared memory
        ("stream", _HANDLE),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


PROTOTYPES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetName": [POINTER(ctypes.c_char), c_int, c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(_HANDLE), c_int],
    "cuDevicePrimaryCtxRelease_v2": [c_int],
    "cuCtxPushCurrent_v2": [_HANDLE],
    "cuCtxPopCurrent_v2": [POINTER(_HANDLE)],
    "cuMemGetInfo_v2": [POINTER(c_size_t), POINTER(c_size_t)],
    "cuMemAllocAsync": [POINTER(_ADDRESS), c_size_t, _HANDLE],
    "cuMemFreeAsync": [_ADDRESS, _HANDLE],
    "cuMemHostAlloc": [POINTER(c_void_p), c_size_t, c_uint],
    "cuMemFreeHost": [c_void_p],
    "cuMemsetD8Async": [_ADDRESS, c_ubyte, c_size_t, _HANDLE],
    "cuMemcpyHtoDAsync_v2": [_ADDRESS, c_void_p, c_size_t, _HANDLE],
    "cuMemcpyDtoHAsync_v2": [c_void_p, _ADDRESS, c_size_t, _HANDLE],
    "cuMemcpyDtoDAsync_v2": [_ADDRESS, _ADDRESS, c_size_t, _HANDLE],
    "cuStreamCreate": [POINTER(_HANDLE), c_uint],
    "cuStreamDestroy_v2": [_HANDLE],
    "cuStreamSynchronize": [_HANDLE],
    "cuStreamBeginCapture_v2": [_HANDLE, c_int],
    "cuStreamEndCapture": [_HANDLE, POINTER(_HANDLE)],
    "cuGraphInstantiateWithFlags": [POINTER(_HANDLE), _HANDLE, c_uint64],
    "cuGraphLaunch": [_HANDLE, _HANDLE],
    "cuGraphDestroy": [_HANDLE],
    "cuGraphExecDestroy": [_HANDLE],
    "cuModuleLoadData": [POINTER(_HANDLE), c_void_p],
    "cuModuleGetFunction": [POINTER(_HANDLE), _HANDLE, c_char_p],
    "cuFuncSetAttribute": [_HANDLE, c_int, c_int],
    "cuLaunchKernelEx": [POINTER(LaunchConfig), _HANDLE, POINTER(c_void_p), POINTER(c_void_p)],
}
CONSTANTS = {
    "CUDA_ERROR_OUT_OF_MEMORY": 2,
    "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": 16,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
    "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 97,
    "CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED": 115,
    "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": 8,
    "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION": 6,
    "CU_STREAM_NON_BLOCKING": 1,
    "CU_STREAM_CAPTURE_MODE_RELAXED": 2,
}


class Driver:
    def __init__(self, library: Any) -> None:
        self._functions = {name: getattr(library, name) for name in PROTOTYPES}
        for name, function in self._functions.items():
            function.argtypes = PROTOTYPES[name]
            function.restype = c_int

    def __call__(self, name: str, *arguments: Any) -> None:
        status = self._functions[name](*arguments)
        if status == CONSTANTS["CUDA_ERROR_OUT_OF_MEMORY"]:
            raise MemoryError(f"{name} found too little free VRAM")
        if status:
            self._functions["cuGetErrorString"](status, byref(text := c_char_p()))
            cause = (text.value or b"unknown").decode(errors="replace")
            raise InferenceError(
                f"NVIDIA's driver failed in {name}: {cause}. Check the GPU with `nvidia-smi`, then load the model "
                "again, or set PUNA_BACKEND=cpu."
            )

    def get_result(self, name: str, *arguments: Any) -> Any:
        """Call function `name`, and return the value of its first, output parameter."""
        self(name, byref(result := PROTOTYPES[name][0]._type_()), *arguments)
        return result.value

    def get_attribute(self, device: int, name: str) -> int:
        return int(self.get_result("cuDeviceGetAttribute", CONSTANTS[f"CU_DEVICE_ATTRIBUTE_{name}"], device))

    def get_architecture(self, device: int) -> int:
        major, minor = (self.get_attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        return 10 * major + minor
