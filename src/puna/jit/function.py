"""The builder of a function's LLVM IR. Operations on values append instructions to the active builder."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from puna.jit.isa import Isa

_active_builder: ContextVar[FunctionBuilder] = ContextVar("function")


class FunctionBuilder:
    """Collects IR text: `globals` by name, the allocas of the `entry` block, and the `lines` of the body."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.globals: dict[str, str] = {}
        self.entry: list[str] = []
        self.lines: list[str] = []
        self._name_counter = itertools.count()

    def create_name(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._name_counter)}"

    def emit(self, instruction: str) -> str:
        """Append `instruction` and return the SSA name of its result."""
        name = self.create_name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def render(self, signature: str) -> str:
        return "\n".join([*self.globals.values(), signature + " {", *self.entry, *self.lines, "}"])


def get_builder() -> FunctionBuilder:
    return _active_builder.get()


@contextmanager
def build_function(isa: Isa) -> Iterator[FunctionBuilder]:
    """Make a new builder for `isa` the active one in this context."""
    token = _active_builder.set(FunctionBuilder(isa))
    try:
        yield get_builder()
    finally:
        _active_builder.reset(token)
