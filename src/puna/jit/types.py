"""Scalar, vector and pointer types of the kernel language."""

from typing import NamedTuple


class Type(NamedTuple):
    kind: str  # as in NumPy: "i", "u" or "f"
    bits: int
    lanes: int = 1

    def with_lanes(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def size(self) -> int:
        return self.bits * self.lanes // 8

    @property
    def pointer(self) -> PointerType:
        return PointerType(self)

    @property
    def ir(self) -> str:
        scalar = {16: "half", 32: "float", 64: "double"}[self.bits] if self.kind == "f" else f"i{self.bits}"
        return scalar if self.lanes == 1 else f"<{self.lanes} x {scalar}>"

    @property
    def suffix(self) -> str:
        """The type suffix in the names of LLVM intrinsics, such as `v8f32`."""
        vector_prefix = f"v{self.lanes}" if self.lanes > 1 else ""
        return f"{vector_prefix}{'f' if self.kind == 'f' else 'i'}{self.bits}"


class PointerType(NamedTuple):
    element: Type

    @property
    def ir(self) -> str:
        return "ptr"


BOOL = Type("u", 1)
I8, I16, I32, I64 = (Type("i", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("u", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("f", bits) for bits in (16, 32, 64))
