"""Reference-counted blocks of cache memory. A back end subclasses KVBlock for its device."""

from abc import ABC, abstractmethod

import numpy as np

from puna.jit.memory import allocate_array


class KVBlock(ABC):
    """`size` bytes at `address`, which hold keys and values or a recurrent state."""

    def __init__(self, address: int, size: int) -> None:
        self.address = address
        self.size = size
        self.ref_count = 1

    @abstractmethod
    def fill(self, source: KVBlock | memoryview | None) -> None:
        """Overwrite the block with another block of the same cache, with bytes, or with zeros if `source` is None."""

    @abstractmethod
    def read_bytes(self) -> memoryview:
        """Return the block's contents in host memory. The result may alias the block."""


class HostKVBlock(KVBlock):
    def __init__(self, size: int) -> None:
        self._memory = allocate_array((size,), np.uint8, use_huge_pages=True)
        super().__init__(self._memory.ctypes.data, size)

    def fill(self, source: KVBlock | memoryview | None) -> None:
        source = source.read_bytes() if isinstance(source, KVBlock) else source
        self._memory[:] = 0 if source is None else np.frombuffer(source, np.uint8)

    def read_bytes(self) -> memoryview:
        return self._memory.data
