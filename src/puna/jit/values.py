"""SSA values and pointers. Operators are elementwise, and scalars and Python numbers broadcast to vectors."""

import struct
from collections.abc import Callable, Sequence
from typing import Self

from puna.jit.function import get_builder
from puna.jit.types import BOOL, I32, I64, U8, Type

Operator = Callable[["Value", "Value | float"], "Value"]


def _make_arithmetic_operator(
    signed: str, unsigned: str, floating: str = "", identity: int | None = None, swap: bool = False
) -> Operator:
    def operator(self: Value, other: Value | float) -> Value:
        if isinstance(other, int) and other == identity and self.type.kind != "f":
            return self
        a, b = _unify_types(other, self) if swap else _unify_types(self, other)
        instruction = {"i": signed, "u": unsigned, "f": floating}[a.type.kind]
        assert instruction, f"the operator is unsupported for {a.type}"
        return Value.emit(a.type, f"{instruction} {a.ir}, {b.name}")

    return operator


def _make_comparison_operator(integer: str, floating: str) -> Operator:
    def operator(self: Value, other: Value | float) -> Value:
        a, b = _unify_types(self, other)
        sign = "" if integer in ("eq", "ne") else "s" if a.type.kind == "i" else "u"
        predicate = f"fcmp {floating}" if a.type.kind == "f" else f"icmp {sign}{integer}"
        return Value.emit(BOOL.with_lanes(a.lanes), f"{predicate} {a.ir}, {b.name}")

    return operator


class Value:
    """A scalar or vector. Floats follow IEEE 754 with no reassociation. `//` and `%` truncate toward zero."""

    __slots__ = ("name", "type")

    def __init__(self, type: Type, name: str) -> None:
        self.type = type
        self.name = name

    @classmethod
    def emit(cls, type: Type, instruction: str) -> Self:
        return cls(type, get_builder().emit(instruction))

    @property
    def ir(self) -> str:
        return f"{self.type.ir} {self.name}"

    @property
    def lanes(self) -> int:
        return self.type.lanes

    __add__ = _make_arithmetic_operator("add", "add", "fadd", 0)
    __radd__ = _make_arithmetic_operator("add", "add", "fadd", 0)
    __sub__ = _make_arithmetic_operator("sub", "sub", "fsub", 0)
    __rsub__ = _make_arithmetic_operator("sub", "sub", "fsub", swap=True)
    __mul__ = _make_arithmetic_operator("mul", "mul", "fmul", 1)
    __rmul__ = _make_arithmetic_operator("mul", "mul", "fmul", 1)
    __truediv__ = _make_arithmetic_operator("", "", "fdiv")
    __rtruediv__ = _make_arithmetic_operator("", "", "fdiv", swap=True)
    __floordiv__ = _make_arithmetic_operator("sdiv", "udiv", identity=1)
    __mod__ = _make_arithmetic_operator("srem", "urem")
    __and__ = _make_arithmetic_operator("and", "and")
    __or__ = _make_arithmetic_operator("or", "or", identity=0)
    __xor__ = _make_arithmetic_operator("xor", "xor", identity=0)
    __lshift__ = _make_arithmetic_operator("shl", "shl", identity=0)
    __rlshift__ = _make_arithmetic_operator("shl", "shl", swap=True)
    __rshift__ = _make_arithmetic_operator("ashr", "lshr", identity=0)
    __lt__ = _make_comparison_operator("lt", "olt")
    __le__ = _make_comparison_operator("le", "ole")
    __gt__ = _make_comparison_operator("gt", "ogt")
    __ge__ = _make_comparison_operator("ge", "oge")
    equals = _make_comparison_operator("eq", "oeq")
    not_equals = _make_comparison_operator("ne", "une")

    def __bool__(self) -> bool:
        raise TypeError("A Value has no truth value at compile time. Use `if_then` or `select`.")

    def __neg__(self) -> Value:
        return Value.emit(self.type, f"fneg {self.ir}") if self.type.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.type.kind == "f":
            return call_intrinsic(f"llvm.fabs.{self.type.suffix}", self.type, self)
        return call_intrinsic(f"llvm.abs.{self.type.suffix}", self.type, self, constant(BOOL, 0))

    def sqrt(self) -> Value:
        return call_intrinsic(f"llvm.sqrt.{self.type.suffix}", self.type, self)

    def to(self, element: Type) -> Value:
        """Convert each lane to `element`. Float to integer truncates; use `math_ops.round_to_int` to round."""
        source = self.type
        target = element.with_lanes(self.lanes)
        if source.ir == target.ir:
            return Value(target, self.name)
        if source.kind == "f" and target.kind == "f":
            cast = "fpext" if target.bits > source.bits else "fptrunc"
        elif "f" in (source.kind, target.kind):
            cast = {"fi": "fptosi", "fu": "fptoui", "if": "sitofp", "uf": "uitofp"}[source.kind + target.kind]
        else:
            cast = "trunc" if target.bits < source.bits else "sext" if source.kind == "i" else "zext"
        return Value.emit(target, f"{cast} {self.ir} to {target.ir}")

    def view(self, element: Type) -> Value:
        """Bitcast to lanes of `element`. A BOOL vector becomes an integer with one bit per lane."""
        target = element.with_lanes(self.type.bits * self.lanes // element.bits)
        if target.ir == self.type.ir:
            return Value(target, self.name)
        return Value.emit(target, f"bitcast {self.ir} to {target.ir}")

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"cannot broadcast {self.lanes} lanes to {lanes}"
        vector = self.type.with_lanes(lanes)
        return Value.emit(vector, f"insertelement {vector.ir} poison, {self.ir}, i32 0").shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """Select lanes by their indices in `order`. The lanes of `other` are numbered after this value's."""
        mask = constant(I32, order)
        second = other.ir if other is not None else f"{self.type.ir} poison"
        return Value.emit(self.type.with_lanes(len(order)), f"shufflevector {self.ir}, {second}, {mask.ir}")

    def __getitem__(self, lanes: int | slice | Value) -> Value:
        if isinstance(lanes, slice):
            order = range(self.lanes)[lanes]
            if len(order) == self.lanes:
                return self
            return self.shuffle(order) if len(order) > 1 else self[order[0]]
        if self.lanes == 1:
            return self
        return Value.emit(self.type.with_lanes(1), f"extractelement {self.ir}, {as_index(lanes).ir}")

    def split(self, lanes: int) -> list[Value]:
        return [self[first : first + lanes] for first in range(0, self.lanes, lanes)]

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce the lanes to a scalar with `combine`, as a tree in a fixed order."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        folded = combine(self[:half], self[half : 2 * half]).reduce(combine)
        return combine(folded, self[self.lanes - 1]) if self.lanes % 2 else folded

    def sum(self) -> Value:
        return self.reduce(lambda a, b: a + b)

    def max(self) -> Value:
        return self.reduce(maximum)

    def min(self) -> Value:
        return self.reduce(minimum)

    def any(self) -> Value:
        return self.view(Type("u", self.lanes)).not_equals(0)


class Pointer:
    """A typed pointer. Indices count elements. Accesses may be unaligned and are not bounds-checked."""

    __slots__ = ("element", "name")

    def __init__(self, element: Type, name: str) -> None:
        self.element = element
        self.name = name

    @classmethod
    def from_address(cls, address: Value, element: Type = U8) -> Self:
        return cls(element, get_builder().emit(f"inttoptr {address.ir} to ptr"))

    @classmethod
    def from_table(cls, element: Type, values: Sequence[float]) -> Self:
        """Return a pointer to `values`, which are stored as constant data in the kernel's object file."""
        name = f"@table{hash((element.bits, *values)) & (1 << 62) - 1}"
        if name not in get_builder().globals:
            items = ", ".join(constant(element, value).ir for value in values)
            get_builder().globals[name] = (
                f"{name} = private constant [{len(values)} x {element.ir}] [{items}], align 64"
            )
        return cls(element, name)

    @property
    def ir(self) -> str:
        return f"ptr {self.name}"

    @property
    def address(self) -> Value:
        return Value.emit(I64, f"ptrtoint {self.ir} to i64")

    def cast(self, element: Type) -> Pointer:
        return Pointer(element, self.name)

    def __add__(self, index: Value | int) -> Pointer:
        if isinstance(index, int) and index == 0:
            return self
        instruction = f"getelementptr inbounds {self.element.ir}, {self.ir}, {as_index(index).ir}"
        return Pointer(self.element, get_builder().emit(instruction))

    def load(self, index: Value | int = 0, lanes: int = 1) -> Value:
        type = self.element.with_lanes(lanes)
        return Value.emit(type, f"load {type.ir}, {(self + index).ir}, align 1")

    def store(self, index: Value | int, value: Value | float) -> None:
        value = value if isinstance(value, Value) else constant(self.element, value)
        assert value.type.with_lanes(1).ir == self.element.ir, f"cannot store {value.type} as {self.element}"
        get_builder().lines.append(f"store {value.ir}, {(self + index).ir}, align 1")

    __getitem__ = load
    __setitem__ = store

    def gather(self, indices: Value) -> Value:
        if indices.lanes == 1:
            return self[indices]
        type = self.element.with_lanes(indices.lanes)
        pointers_type = f"<{indices.lanes} x ptr>"
        pointers = get_builder().emit(f"getelementptr {self.element.ir}, {self.ir}, {indices.to(I32).ir}")
        name = f"@llvm.masked.gather.{type.suffix}.v{type.lanes}p0"
        mask = constant(BOOL.with_lanes(type.lanes), 1)
        get_builder().globals[name] = f"declare {type.ir} {name}({pointers_type}, {mask.type.ir}, {type.ir})"
        return Value.emit(
            type, f"call {type.ir} {name}({pointers_type} align 1 {pointers}, {mask.ir}, {type.ir} poison)"
        )

    def prefetch(self, index: Value | int = 0, locality: int = 3) -> None:
        """Prefetch the cache line at `index`, which may be out of bounds. `locality` 3 means L1, and 2 means L2."""
        address = get_builder().emit(f"getelementptr {self.element.ir}, {self.ir}, {as_index(index).ir}")
        get_builder().globals["prefetch"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
        get_builder().lines.append(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 {locality}, i32 1)")


def constant(type: Type, value: float | Sequence[float]) -> Value:
    """Return `value` in every lane of `type`, or for a sequence, a vector with one lane per item."""
    if isinstance(value, Sequence):
        if len(value) == 1:
            return constant(type.with_lanes(1), value[0])
        items = ", ".join(constant(type.with_lanes(1), item).ir for item in value)
        return Value(type.with_lanes(len(value)), f"<{items}>")
    if type.lanes > 1:
        return Value(type, f"splat ({constant(type.with_lanes(1), value).ir})")
    if type.kind == "f":
        rounded = struct.unpack("f", struct.pack("f", value))[0] if type.bits == 32 else value
        return Value(type, "0x" + struct.pack(">d", rounded).hex())
    assert value == int(value), f"{value} is not representable as {type}"
    if type.bits == 1:
        return Value(type, str(int(value) & 1))
    # LLVM writes integer constants as signed.
    sign_bit = 1 << type.bits - 1
    return Value(type, str((int(value) + sign_bit) % (2 * sign_bit) - sign_bit))


def as_index(index: Value | int) -> Value:
    return index.to(I64) if isinstance(index, Value) else constant(I64, index)


def _unify_types(*operands: Value | float) -> list[Value]:
    """Broadcast `operands` to one type, which has the signedness of the first `Value` among them."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    type = values[0].type.with_lanes(max(value.lanes for value in values))
    assert all(value.type.with_lanes(type.lanes).ir == type.ir for value in values), [value.type for value in values]
    return [Value(type, x.splat(type.lanes).name) if isinstance(x, Value) else constant(type, x) for x in operands]


def call_intrinsic(name: str, result: Type, *arguments: Value) -> Value:
    get_builder().globals[name] = f"declare {result.ir} @{name}({', '.join(a.type.ir for a in arguments)})"
    return Value.emit(result, f"call {result.ir} @{name}({', '.join(a.ir for a in arguments)})")


def select(condition: Value, if_true: Value | float, if_false: Value | float) -> Value:
    """Choose per lane. At least one of `if_true` and `if_false` must be a `Value`, which determines the type."""
    a, b = (value.splat(max(value.lanes, condition.lanes)) for value in _unify_types(if_true, if_false))
    return Value.emit(a.type, f"select {condition.ir}, {a.ir}, {b.ir}")


def maximum(a: Value | float, b: Value | float) -> Value:
    """Return the elementwise maximum, or `b` where either operand is NaN."""
    a, b = _unify_types(a, b)
    return select(a > b, a, b)


def minimum(a: Value | float, b: Value | float) -> Value:
    """Return the elementwise minimum, or `b` where either operand is NaN."""
    a, b = _unify_types(a, b)
    return select(a < b, a, b)


def fma(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """Return a * b + c, with a single rounding if the ISA has FMA."""
    a, b, c = _unify_types(a, b, c)
    if get_builder().isa.can_emit("fma"):
        return call_intrinsic(f"llvm.fma.{a.type.suffix}", a.type, a, b, c)
    return a * b + c


def concat(parts: Sequence[Value]) -> Value:
    """Concatenate any number of scalars, or a power-of-two number of vectors of equal length."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].lanes == 1:
        vector = Value(parts[0].type.with_lanes(len(parts)), "poison")
        for lane, part in enumerate(parts):
            vector = Value.emit(vector.type, f"insertelement {vector.ir}, {part.ir}, i32 {lane}")
        return vector
    low = concat(parts[: len(parts) // 2])
    high = concat(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)
