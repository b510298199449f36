"""Allocation of NumPy arrays for kernels."""

import math

import numpy as np
from numpy.typing import NDArray

from puna import system


def allocate_array[Element: np.generic](
    shape: tuple[int, ...], element: type[Element], use_huge_pages: bool = False
) -> NDArray[Element]:
    """Return a zeroed, page-aligned array whose pages are committed on first access.

    `use_huge_pages` requests 2 MB pages where available: access is faster, but memory is committed in larger steps.
    """
    element_count = math.prod(shape)
    memory = system.map_anonymous_memory(element_count * np.dtype(element).itemsize, use_huge_pages)
    return np.frombuffer(memory, element, element_count).reshape(shape)
