"""Generates Triton dequantization functions from a quant format's description, by translating its LLVM IR."""

import functools
import linecache
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from puna.backends.cuda.kernels.primitives import lookup_nibbles
from puna.jit import F32, U32, Value
from puna.jit.function import build_function
from puna.jit.isa import ISAS
from puna.quant.block import FIELD_TYPES, BlockReader
from puna.quant.format import BlockQuantFormat, multiply_scales

CHUNK_SIZE = 32  # weights per `decode` call

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "ashr": ">>"}
_OPERATORS |= {
    "fadd": "+",
    "fsub": "-",
    "fmul": "*",
    "eq": "==",
    "ne": "!=",
    "gt": ">",
    "ge": ">=",
    "lt": "<",
    "le": "<=",
}
_TYPED = re.compile(r"(?:<(\d+) x (\w+)>|(\w+)) ?(.*)")
_SIGN = -(2**31)
_ELEMENTS = {1: "uint8", 2: "uint16", 4: "int32", 8: "int64"}


class Decoder(NamedTuple):
    """Triton functions that dequantize one format.

    `read(weights, offset, lane)` loads the block fields of row `lane` of a 32-row panel, at byte 32 * `offset`.
    `read_pair` loads those of rows `lane` and `lane + 1`, for an even `lane`.

    `decode(fields, table, chunk)` returns that 32-weight chunk as eight words of four codes, then a scale and an
    offset for each half: weight = scale * (code - zero) + offset.
    """

    read: Any
    read_pair: Any
    decode: Any
    fields: dict[int, int]  # sizes, by offset
    table: tuple[int, ...]


class _TracedBlock(BlockReader):
    def __init__(self) -> None:
        self.fields = {}
        self._values = {}
        self.table: tuple[int, ...] = (0,)

    def _load_field(self, offset: int, size: int) -> Value:
        self.fields[offset] = size
        return Value(FIELD_TYPES[size], f"%field{offset}")

    def lookup_nibbles(self, table: Sequence[int], nibbles: Value) -> Value:
        words = struct.unpack("<4i", bytes(table))
        return Value.emit(U32, f"lookup_nibbles {nibbles.name} {','.join(map(str, words))}")

    def lookup_entry(self, table: tuple[int, ...], index: Value, key: int) -> Value:
        self.table = table
        return Value.emit(U32, f"entry {index.name}")


@functools.cache
def trace_decoder(format: BlockQuantFormat) -> Decoder:
    block = _TracedBlock()
    bodies = []
    for chunk in range(format.block_weights // CHUNK_SIZE):
        with build_function(ISAS["avx2"]) as function:
            results = [format.unpack_codes(block, 8 * chunk + index) for index in range(8)]
            groups = [(CHUNK_SIZE * chunk + first) // format.group_size for first in (0, CHUNK_SIZE // 2)]
            terms = {group: _trace_scale_and_offset(format, block, group) for group in dict.fromkeys(groups)}
            results += [term for group in groups for term in terms[group]]
        bodies.append(_IrTranslator(function.lines, f"chunk{chunk}_").emit_body(results))
    fields = dict(sorted(block.fields.items()))
    names = [f"field{offset}" for offset in fields]
    lines = [*_emit_loads("read", fields, 1), f"    return ({''.join(f'{name}.to(tl.int32), ' for name in names)})"]
    typed = [(name, 8 * size, f"tl.{_ELEMENTS[size]}") for name, size in zip(names, fields.values(), strict=True)]
    even = "".join(f"{name}.to({type}).to(tl.int32), " for name, _, type in typed)
    odd = "".join(f"({name} >> {bits}).to({type}).to(tl.int32), " for name, bits, type in typed)
    lines += [*_emit_loads("read_pair", fields, 2), f"    return ({even}), ({odd})"]
    lines += ["@triton.jit", "def decode(fields, table, CHUNK: tl.constexpr):"]
    lines.append(f"    {', '.join(names)}, = fields")
    for chunk, body in enumerate(bodies):
        lines += [f"    if CHUNK == {chunk}:", *(f"        {line}" for line in body)]
    functions = _compile_source(f"<puna {format.type.name}>", [*lines, "    return result"])
    return Decoder(functions["read"], functions["read_pair"], functions["decode"], fields, block.table)


def _emit_loads(name: str, fields: dict[int, int], rows: int) -> list[str]:
    lines = ["@triton.jit", f"def {name}(weights, offset, lane):"]
    for size in sorted(set(fields.values())):
        pointer = f"weights.to(tl.pointer_type(tl.{_ELEMENTS[size * rows]}))"
        lines.append(f"    of{size} = {pointer} + (offset * {32 // size // rows} + lane // {rows})")
    return lines + [f"    field{at} = tl.load(of{size} + {at * 32 // size // rows})" for at, size in fields.items()]


def _trace_scale_and_offset(format: BlockQuantFormat, block: BlockReader, group: int) -> tuple[Value, Value]:
    scale = multiply_scales(format.load_scale(block), format.load_group_scale(block, group))
    if not format.has_offsets:
        return scale, (scale.view(U32) & 0).view(F32)
    return scale, multiply_scales(format.load_offset_scale(block), format.load_group_offset(block, group))


def _compile_source(name: str, lines: list[str]) -> dict[str, Any]:
    """Execute generated source. It goes into `linecache`, since Triton reads functions through `inspect`."""
    source = "\n".join(lines) + "\n"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    scope = {"__name__": __name__, "triton": triton, "tl": tl, "lookup_nibbles": lookup_nibbles}
    exec(compile(source, name, "exec"), scope)
    return scope


class _IrTranslator:
    """Translates LLVM IR to Triton source. Integers widen to int32, and each vector lane becomes a variable."""

    def __init__(self, lines: Sequence[str], prefix: str) -> None:
        self._prefix = prefix
        self._lines: list[str] = []
        self._names: dict[str, list[str]] = {}
        self._variables: dict[str, str] = {}
        for line in lines:
            name, instruction = line.split(" = ")
            self._names[name] = [
                self._assign_variable(expression) for expression in self._translate_instruction(instruction)
            ]

    def emit_body(self, results: Sequence[Value]) -> list[str]:
        return [*self._lines, f"result = ({', '.join(self._get_lanes(value.name)[0] for value in results)})"]

    def _assign_variable(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            self._variables[expression] = name = f"{self._prefix}{len(self._lines)}"
            self._lines.append(f"{name} = {expression}")
        return self._variables[expression]

    def _get_lanes(self, operand: str, count: int = 1, bits: int = 32) -> list[str]:
        if operand.startswith("%"):
            return self._names.get(operand, [operand[1:]])
        number = operand.removesuffix(")").split()[-1]
        if number.startswith("0x"):
            return [repr(struct.unpack(">d", bytes.fromhex(number[2:]))[0])] * count
        return [str(int(number) % (1 << bits) if bits < 32 else (int(number) - _SIGN) % 2**32 + _SIGN)] * count

    def _parse_operand(self, text: str) -> tuple[str, list[str]]:
        """Return the element type and the per-lane expressions of a typed IR operand."""
        match = _TYPED.fullmatch(text)
        assert match, text
        type = match[2] or match[3]
        count = int(match[1] or 1)
        return type, self._get_lanes(match[4], count, _get_bit_width(type)) if match[4] else [""] * count

    def _translate_instruction(self, instruction: str) -> list[str]:
        opcode, rest = instruction.split(" ", 1)
        if opcode == "entry":
            return [f"tl.load(table + {self._get_lanes(rest)[0]})"]
        if opcode == "lookup_nibbles":
            return [f"lookup_nibbles({self._get_lanes(rest.split()[0])[0]}, {rest.split()[1]})"]
        if opcode == "fneg":
            return [f"-{lane}" for lane in self._parse_operand(rest)[1]]
        if opcode == "select":
            choices = zip(*(self._parse_operand(operand)[1] for operand in rest.split(", ")), strict=True)
            return [f"tl.where({', '.join(choice)})" for choice in choices]
        if " to " in rest:
            (source, lanes), (target, slots) = map(self._parse_operand, rest.split(" to "))
            return _translate_cast(opcode, source, lanes, target, len(slots))
        if opcode == "icmp":
            opcode, rest = rest.split(" ", 1)
        type, left = self._parse_operand(rest.split(", ")[0])
        right = self._get_lanes(rest.split(", ")[1], len(left), _get_bit_width(type))
        return [_translate_binary(opcode, _get_bit_width(type), a, b) for a, b in zip(left, right, strict=True)]


def _get_bit_width(type: str) -> int:
    return {"half": 16, "float": 32}.get(type) or int(type[1:])


def _translate_binary(opcode: str, bits: int, a: str, b: str) -> str:
    if opcode == "lshr":
        return f"{a} >> {b} & {(1 << bits - int(b)) - 1}"
    if opcode[1:] in ("gt", "ge", "lt", "le"):
        assert bits == 32 or opcode[0] == "u", f"{opcode} on {bits} bits"
        if bits == 32 and opcode[0] == "u":
            a = f"({a} ^ {_SIGN})"
            b = f"({b} ^ {_SIGN})"
        opcode = opcode[1:]
    if bits < 32 and opcode in ("add", "sub", "mul", "shl"):
        return f"({a} {_OPERATORS[opcode]} {b}) & {(1 << bits) - 1}"
    assert bits == 32 or opcode != "ashr"
    return f"{a} {_OPERATORS[opcode]} {b}"


def _translate_cast(opcode: str, source: str, lanes: list[str], target: str, count: int) -> list[str]:
    if count > len(lanes):
        return [
            f"{lanes[0]} >> {_get_bit_width(target) * i} & {(1 << _get_bit_width(target)) - 1}" for i in range(count)
        ]
    if count < len(lanes):
        return [" | ".join(f"{lane} << {_get_bit_width(source) * i}" for i, lane in enumerate(lanes))]
    assert opcode != "sext" and (opcode != "sitofp" or source == "i32")
    pattern = {
        "zext": "{}.to(tl.int32)" if source == "i1" else "{}",
        "uitofp": "{}.to(tl.uint32).to(tl.float32)",
        "trunc": f"{{}} & {(1 << _get_bit_width(target)) - 1}",
        "bitcast": {
            "half": "{}.to(tl.int16).to(tl.float16, bitcast=True)",
            "float": "{}.to(tl.float32, bitcast=True)",
        }.get(target, "{}.to(tl.int32, bitcast=True)"),
    }.get(opcode, "{}.to(tl.float32)")
    return [pattern.format(lane) for lane in lanes]
