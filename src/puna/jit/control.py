"""Control flow in kernels. A Python `for` over `range` is unrolled; one over `loop` emits a run-time loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from puna.jit.function import get_builder
from puna.jit.types import Type
from puna.jit.values import Pointer, Value, as_index


class Variable[T: (Value, Pointer)]:
    """A mutable variable, which carries a value across loop iterations or out of `if_then`. It becomes a register."""

    def __init__(self, initial: T) -> None:
        self._initial: T = initial
        self._type: str = initial.type.ir if isinstance(initial, Value) else "ptr"
        self._address: str = get_builder().create_name()
        get_builder().entry.append(f"{self._address} = alloca {self._type}")
        self.value = initial

    @property
    def value(self) -> T:
        name = get_builder().emit(f"load {self._type}, ptr {self._address}")
        if isinstance(self._initial, Value):
            return Value(self._initial.type, name)
        return Pointer(self._initial.element, name)

    @value.setter
    def value(self, value: T) -> None:
        assert value.ir.startswith(self._type + " "), f"cannot assign {value.ir} to a variable of type {self._type}"
        get_builder().lines.append(f"store {value.ir}, ptr {self._address}")


def allocate_stack(element: Type, count: int) -> Pointer:
    """Allocate `count` uninitialized elements on the stack, 64-byte aligned. Keep the size under 64 kB."""
    name = get_builder().create_name()
    get_builder().entry.append(f"{name} = alloca {element.ir}, i64 {count}, align 64")
    return Pointer(element, name)


def _emit_branch(condition: Value, true_label: str, false_label: str) -> None:
    get_builder().lines += [f"br {condition.ir}, label %{true_label}, label %{false_label}"]


def _jump_to_new_block(label: str) -> None:
    get_builder().lines += [f"br label %{label}", f"{label}:"]


@contextmanager
def if_then(condition: Value) -> Iterator[None]:
    """Run the body of the `with` statement only if `condition` is true at run time."""
    body = get_builder().create_name("then")
    exit_label = get_builder().create_name("after")
    _emit_branch(condition, body, exit_label)
    get_builder().lines.append(f"{body}:")
    yield
    _jump_to_new_block(exit_label)


@contextmanager
def loop_while(condition: Callable[[], Value], at_least_once: bool = False) -> Iterator[None]:
    """Repeat the body of the `with` statement while `condition()` is true. `at_least_once` skips the first test."""
    body = get_builder().create_name("loop")
    exit_label = get_builder().create_name("after")
    if at_least_once:
        _jump_to_new_block(body)
    else:
        _emit_branch(condition(), body, exit_label)
        get_builder().lines.append(f"{body}:")
    yield
    _emit_branch(condition(), body, exit_label)
    get_builder().lines.append(f"{exit_label}:")


def loop(start: Value | int, stop: Value | int | None = None, step: int = 1) -> Iterator[Value]:
    """Emit a loop like `range`, with a positive `step` and an I64 index. `break` would leave the IR incomplete."""
    start, stop = (0, start) if stop is None else (start, stop)
    index = Variable(as_index(start))
    end = as_index(stop)
    is_nonempty = isinstance(start, int) and isinstance(stop, int) and start < stop
    with loop_while(lambda: index.value < end, at_least_once=is_nonempty):
        yield index.value
        index.value += step


def iterate_vectors(count: int, lanes: int) -> Iterator[tuple[Value | int, int]]:
    """Yield (start index, lane count) over `count` elements: a loop of full vectors, then the remainder if any."""
    vectorized_count = count - count % lanes
    if vectorized_count == lanes:
        yield 0, lanes
    elif vectorized_count:
        for first in loop(0, vectorized_count, lanes):
            yield first, lanes
    if count % lanes:
        yield vectorized_count, count % lanes


def call(function: Value, *arguments: Value | Pointer | int) -> None:
    """Call the void function at the address `function`, such as a `CompiledKernel.address`."""
    operands = ", ".join((as_index(argument) if isinstance(argument, int) else argument).ir for argument in arguments)
    get_builder().lines.append(f"call void {Pointer.from_address(function).name}({operands})")
