"""A small typed SIMD language, embedded in Python, that LLVM JIT-compiles to CPU machine code.

@kernel(F32.pointer, I64)
def scale(isa: Isa, values: Pointer, count: Value, *, factor: float) -> None:
    for i in loop(0, count, isa.lanes):
        values.store(i, values.load(i, isa.lanes) * factor)

scale.compile(factor=2.0)(array, len(array))
"""

from puna.jit.compiler import CompiledKernel, Kernel, kernel
from puna.jit.control import Variable, allocate_stack, call, if_then, iterate_vectors, loop, loop_while
from puna.jit.isa import Isa, get_selected_isa
from puna.jit.types import BOOL, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, PointerType, Type
from puna.jit.values import Pointer, Value, concat, constant, fma, maximum, minimum, select

__all__ = [
    "BOOL", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64",
    "CompiledKernel", "Isa", "Kernel", "Pointer", "PointerType", "Type", "Value", "Variable",
    "allocate_stack", "call", "concat", "constant", "fma", "get_selected_isa", "if_then", "iterate_vectors",
    "kernel", "loop", "loop_while", "maximum", "minimum", "select",
]  # fmt: skip
