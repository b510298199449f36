"""The Device interface, which a GPU and Triton's interpreter implement, and the description of a kernel launch."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

ELEMENT_BYTES = {"u8": 1, "i8": 1, "u16": 2, "fp16": 2, "i32": 4, "fp32": 4, "i64": 8, "fp64": 8}


@dataclass(frozen=True)
class Pointer:
    address: int
    dtype: str = "fp32"  # Triton's name for the element type
    owner: object = field(default=None, compare=False)  # keeps the memory alive

    def __add__(self, elements: int) -> Pointer:
        return Pointer(self.address + elements * ELEMENT_BYTES[self.dtype], self.dtype, self.owner)

    def cast(self, dtype: str) -> Pointer:
        return Pointer(self.address, dtype, self.owner)


type Argument = Pointer | int | float | tuple[Argument, ...]


class KernelLaunch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Argument, ...]
    constants: dict[str, Any]  # constexpr arguments
    warps: int


def make_launch(
    kernel: Any, grid: Sequence[int], *arguments: Argument, warps: int = 4, **constants: Any
) -> KernelLaunch:
    x, y, z = (*grid, 1, 1)[:3]
    return KernelLaunch(kernel, (x, y, z), arguments, constants, warps)


def flatten_argument(
    argument: Argument, path: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], Pointer | int | float]]:
    """Yield each scalar or pointer in `argument`, with its index path through the nested tuples."""
    if isinstance(argument, tuple):
        for index, item in enumerate(argument):
            yield from flatten_argument(item, (*path, index))
    else:
        yield path, argument


class _Owner:
    pass


class Device(ABC):
    """Operations run asynchronously, in submission order. `read` waits for all earlier ones."""

    name: str
    allocated_bytes = 0
    sm_count = 128

    def allocate(self, count: int, dtype: str = "fp32") -> Pointer:
        """Allocate `count` zeroed elements, freed with the last Pointer to them. Raise MemoryError if VRAM is full."""
        size = max(count * ELEMENT_BYTES[dtype], 16)
        owner = _Owner()
        address = self._allocate(size)
        self.allocated_bytes += size
        weakref.finalize(owner, self._release_allocation, address, size).atexit = False
        self.fill_zeros(address, size)
        return Pointer(address, dtype, owner)

    def upload(self, values: NDArray[Any], dtype: str = "fp32") -> Pointer:
        pointer = self.allocate(ceil_div(values.nbytes, ELEMENT_BYTES[dtype]), dtype)
        self.write(pointer.address, values)
        return pointer

    def release_idle_context(self) -> None:  # noqa: B027
        """Release the CUDA context if nothing is allocated, since the context itself takes VRAM."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all submitted operations."""

    def _release_allocation(self, address: int, size: int) -> None:
        self.allocated_bytes -= size
        self._free(address)

    @abstractmethod
    def _allocate(self, size: int) -> int: ...

    @abstractmethod
    def _free(self, address: int) -> None: ...

    @abstractmethod
    def get_free_bytes(self) -> int: ...

    @abstractmethod
    def fill_zeros(self, address: int, size: int) -> None: ...

    @abstractmethod
    def copy(self, target: int, source: int, size: int) -> None: ...

    @abstractmethod
    def write(self, address: int, values: NDArray[Any]) -> None:
        """Copy `values` to `address` in C order. The caller may modify the array as soon as this returns."""

    @abstractmethod
    def read(self, address: int, out: NDArray[Any]) -> None: ...

    @abstractmethod
    def compile_graph(self, launches: Sequence[KernelLaunch]) -> Callable[[], None]:
        """Compile `launches`, and return a function that enqueues them."""


class CountingDevice(Device):
    """Counts allocated bytes for memory estimation, and runs nothing."""

    name = "counting device"

    def _allocate(self, size: int) -> int:
        return 0

    def get_free_bytes(self) -> int:
        return 0

    def _do_nothing(self, *_: Any, **__: Any) -> Any:
        pass

    _free = fill_zeros = copy = write = read = compile_graph = _do_nothing


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_two(count: int) -> int:
    """Return the smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
