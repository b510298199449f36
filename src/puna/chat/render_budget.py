"""Limits the CPU time and memory of one template rendering. A downloaded template is untrusted."""

import time
from collections.abc import Iterable, Mapping, MappingView
from typing import Any

from msgspec import Struct, structs

from puna.chat.conversation import TemplateError
from puna.tokenizer.cancellation import raise_if_cancelled

TIMEOUT_SECONDS = 2.0
BASE_SIZE = 1 << 20
MAX_GROWTH_FACTOR = 8  # output size per unit of input size; allows for escaping and repeated text
_TOTAL_ALLOCATION_FACTOR = 256  # the total size of all intermediate values, as a multiple of `max_size`
_STEPS_PER_CLOCK_CHECK = 32
MAX_SOURCE_LENGTH = 1 << 18


def validate_source_length(source: str) -> None:
    if len(source) > MAX_SOURCE_LENGTH:
        raise TemplateError(f"template error: a template may have at most {MAX_SOURCE_LENGTH:,} characters.")


class RenderBudget:
    """Limits that scale with the size of `inputs`. A size counts characters, plus a few per number or member."""

    def __init__(self, inputs: Any) -> None:
        # Maps id(value) to (size, value). Holding the value prevents its id from being reused.
        self._size_cache: dict[int, tuple[int, Any]] = {}
        self._step_count = 0
        size = self.measure_size(inputs)
        self.max_size = BASE_SIZE + MAX_GROWTH_FACTOR * size
        self._remaining_allocation = _TOTAL_ALLOCATION_FACTOR * self.max_size
        self._timeout_seconds = TIMEOUT_SECONDS * (1 + size / BASE_SIZE)
        # CPU time, not wall time, so that a loaded machine does not fail a valid template.
        self._deadline = time.thread_time() + self._timeout_seconds

    def count_step(self) -> None:
        self._step_count += 1
        if self._step_count % _STEPS_PER_CLOCK_CHECK:
            return
        raise_if_cancelled()
        if time.thread_time() > self._deadline:
            raise TemplateError(f"template error: the template ran for more than {self._timeout_seconds:.0f} seconds.")

    def measure_size(self, value: Any) -> int:
        if isinstance(value, str | bytes):
            return len(value) + 1
        if isinstance(value, int):
            return value.bit_length() + 1
        if isinstance(value, range):
            return 8 * len(value) + 1
        if isinstance(value, Struct):
            return sum(map(self.measure_size, structs.astuple(value)))
        if not isinstance(value, list | tuple | Mapping | MappingView | set):
            return 8
        if id(value) not in self._size_cache:
            members: Any = [*value, *value.values()] if isinstance(value, Mapping) else value
            self._size_cache[id(value)] = (8 + sum(self.measure_size(member) + 4 for member in members), value)
        return self._size_cache[id(value)][0]

    def reserve_size(self, size: int) -> None:
        """Charge `size` to the budget. Call this before allocating the value."""
        self.count_step()
        self._remaining_allocation -= size
        self.check_size(size)

    def check_size(self, size: int) -> None:
        if size > self.max_size or self._remaining_allocation < 0:
            raise TemplateError(f"template error: the template wrote more than {self.max_size:,} characters.")

    def join_text(self, parts: Iterable[str]) -> str:
        accepted_parts = []
        size = 0
        for part in parts:
            size += len(part)
            if size > self.max_size:
                break
            accepted_parts.append(part)
        self.reserve_size(size)
        return "".join(accepted_parts)
