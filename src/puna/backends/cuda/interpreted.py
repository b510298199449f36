"""A Device on Triton's interpreter, in host memory. It is for tests, and far too slow for real models."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter

from puna.backends.cuda.device import Argument, Device, KernelLaunch, Pointer

_INTERPRETER_LOCK = threading.RLock()  # the interpreter keeps its state in globals


class InterpretedDevice(Device):
    name = "Triton's interpreter"
    sm_count = 2  # enough to exercise split-K and split-KV

    def __init__(self, capacity: int = 1 << 33) -> None:
        self.capacity = capacity
        self._arrays: dict[int, NDArray[np.uint8]] = {}

    def _allocate(self, size: int) -> int:
        if size > self.get_free_bytes():
            raise MemoryError
        array = np.empty(size + 255, np.uint8)
        address = int(array.ctypes.data) + -array.ctypes.data % 256
        self._arrays[address] = array
        return address

    def _free(self, address: int) -> None:
        del self._arrays[address]

    def get_free_bytes(self) -> int:
        return self.capacity - self.allocated_bytes

    def fill_zeros(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def write(self, address: int, values: NDArray[Any]) -> None:
        values = np.ascontiguousarray(values)
        self.copy(address, values.ctypes.data, values.nbytes)

    def read(self, address: int, out: NDArray[Any]) -> None:
        self.copy(out.ctypes.data, address, out.nbytes)

    def compile_graph(self, launches: Sequence[KernelLaunch]) -> Callable[[], None]:
        def run_launches() -> None:
            for launch in launches:
                interpret_launch(launch)

        return run_launches


def interpret_launch(launch: KernelLaunch) -> None:
    """Run `launch` on raw addresses. Triton's own launcher would copy the arguments as torch tensors."""
    arguments = _convert_argument(launch.arguments)
    kernel = launch.kernel.rewrite()
    builder = interpreter.interpreter_builder
    with _INTERPRETER_LOCK, np.errstate(all="ignore"):
        _enter_interpreter()
        builder.set_grid_dim(*launch.grid)
        for program in itertools.product(*map(range, launch.grid)):
            builder.set_grid_idx(*program)
            kernel(*arguments, **launch.constants)


@functools.cache
def _enter_interpreter() -> None:
    """Patch `triton.language` once. Triton would patch it on every function call, which dominates the run time."""
    for function in (interpret_launch, tl.standard.cdiv.fn):
        interpreter._patch_lang(function)
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # those checks apply only in debug mode
    # Triton's `create_splat` broadcasts a comparison result as integers, which it then rejects as a mask.
    builder.create_splat = lambda type, one: interpreter.TensorHandle(np.full(type.shape, one.data.flat[0]), one.dtype)
    interpreter.InterpretedFunction.__call__ = lambda self, *values, **named: self.rewrite()(*values, **named)


def _convert_argument(value: Argument) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_convert_argument, value))
    return _wrap_pointer(value) if isinstance(value, Pointer) else _wrap_scalar(value)


def _wrap_scalar(value: int | float) -> Any:
    """Wrap `value` as float32 or int32, as a compiled kernel receives it."""
    values, type = (np.float32, tl.float32) if isinstance(value, float) else (np.int32, tl.int32)
    return tl.tensor(interpreter.TensorHandle(np.array([value], values), type), type)


def _wrap_pointer(pointer: Pointer) -> Any:
    type = tl.str_to_ty(f"*{pointer.dtype}", None)
    return tl.tensor(interpreter.TensorHandle(np.array([pointer.address], np.uint64), type), type)
