"""ISA-specific SIMD primitives (dot products, table lookups), each with an emulation in generic IR.

Operands are vectors of 32-bit words, whose length is a multiple of the ISA's lane count.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from puna.jit.function import get_builder
from puna.jit.isa import HOST_ARCHITECTURE, Isa
from puna.jit.math_ops import clamp
from puna.jit.types import I8, I16, I32, U8, U16, U32
from puna.jit.values import Pointer, Value, call_intrinsic, concat, constant, select


def has_vnni(isa: Isa) -> bool:
    return isa.targets_feature("avx512vnni") or isa.targets_feature("avxvnni")


def uses_unsigned_codes(isa: Isa) -> bool:
    """Return whether `dot_i8` takes codes as unsigned bytes, as x86 does. Otherwise it takes signed codes."""
    return isa.targets_feature("ssse3")


def uses_16_bit_sums(isa: Isa) -> bool:
    """Return whether `dot_i8` adds products in 16 bits before it widens them, as x86 without VNNI does."""
    return isa.targets_feature("ssse3") and not has_vnni(isa)


def dot_i8(
    accumulator: Value | None,
    codes: Sequence[Value],
    inputs: Sequence[Value],
    words_per_sum: int,
    scale: Value | None = None,
) -> Value:
    """Return accumulator + the per-word dot products of the bytes of `codes` and `inputs`, times `scale`, as I32.

    `inputs` are signed, and `uses_unsigned_codes` gives the signedness of `codes`. `scale` comes from `pack_scale`.
    If `uses_16_bit_sums`, the same half of `words_per_sum` consecutive words is summed in 16 bits, and must fit there.
    """
    isa = get_builder().isa
    if uses_16_bit_sums(isa):
        total = _dot_via_i16(codes, inputs, words_per_sum, pack_scale(constant(I32, 1)) if scale is None else scale)
        assert accumulator is None or scale is None
        return total if accumulator is None else total + accumulator
    total = constant(I32.with_lanes(codes[0].lanes), 0) if accumulator is None else accumulator.splat(codes[0].lanes)
    for code, input in zip(codes, inputs, strict=True):
        total = _map_registers(_dot_u8_i8 if uses_unsigned_codes(isa) else _dot_i8_i8, total, code, input)
    return total if scale is None else total * scale


def pack_scale(scale: Value) -> Value:
    """Return the integer `scale`, which must fit in 16 bits, in the form that `dot_i8` multiplies by."""
    if not uses_16_bit_sums(get_builder().isa):
        return scale.view(I32)
    return pack_i16_pair(scale, scale)


def pack_i16_pair(low: Value, high: Value) -> Value:
    """Return words that hold the low 16 bits of `low` and of `high`, for `dot_i16`."""
    return (low & 0xFFFF | high << 16).view(I32)


def interleave_row_pairs(codes: Sequence[Value]) -> list[list[Value]]:
    """Reorder words of codes for i8mm: two consecutive words of one row, then the same two of the next row."""
    lanes = codes[0].lanes
    word_pairs = zip(codes[::2], codes[1::2], strict=True)
    masks = [[row, lanes + row, row + 1, lanes + row + 1] for row in range(0, lanes, 2)]
    return [[even.shuffle(mask, odd) for mask in masks] for even, odd in word_pairs]


def dot_i8_two_inputs(codes: Sequence[Sequence[Value]], first: Pointer, second: Pointer) -> tuple[Value, Value]:
    """Compute `dot_i8` with i8mm for the input words at `first` and at `second`. See `interleave_row_pairs`."""
    tiles = [constant(I32.with_lanes(4), 0)] * len(codes[0])
    for code_index in range(0, len(codes), 2):
        first_words = first.load(2 * code_index, 4)
        second_words = second.load(2 * code_index, 4)
        for half in (0, 1):
            inputs = first_words.shuffle([2 * half + lane for lane in (0, 1, 4, 5)], second_words)
            tiles = [
                _matmul_2x2(tile, inputs, rows) for tile, rows in zip(tiles, codes[code_index + half], strict=True)
            ]
    return concat([tile[:2] for tile in tiles]), concat([tile[2:] for tile in tiles])


def _matmul_2x2(total: Value, inputs: Value, rows: Value) -> Value:
    """Add the product of a 2x8 and an 8x2 matrix of signed bytes to the 2x2 tile `total` (smmla)."""
    if not get_builder().isa.emulated:
        return call_intrinsic("llvm.aarch64.neon.smmla.v4i32.v16i8", total.type, total, inputs.view(I8), rows.view(I8))
    for word in (0, 1):
        left = inputs.shuffle([word, word, word + 2, word + 2])
        right = rows.shuffle([word, word + 2] * 2)
        total = _dot_i8_i8(total, right, left)
    return total


def dot_i16(accumulator: Value | None, a: Value, b: Value) -> Value:
    """Return accumulator + the per-word dot products of the signed 16-bit halves of `a` and `b`."""
    isa = get_builder().isa
    if accumulator is not None and has_vnni(isa) and not isa.emulated:
        name = f"llvm.x86.avx512.vpdpwssd.{32 * isa.lanes}"
        return _map_registers(
            lambda t, x, y: call_intrinsic(name, t.type, t, x.view(I16), y.view(I16)), accumulator, a, b
        )
    product = _map_registers(_multiply_add_i16, a, b)
    return product if accumulator is None else product + accumulator


def prevent_reassociation(total: Value) -> Value:
    """Return `total` unchanged. LLVM would reorder a chain of integer additions, and run out of registers."""
    isa = get_builder().isa
    if isa.emulated or not uses_16_bit_sums(isa):
        return total
    constraint = "v" if isa.lanes == 16 else "x"
    return _map_registers(lambda x: Value.emit(x.type, f'call {x.type.ir} asm "", "={constraint},0"({x.ir})'), total)


def add_bytes(a: Value, b: Value) -> Value:
    """Add `a` and `b` bytewise, with no carry between bytes."""
    lanes = max(a.lanes, b.lanes)
    return (a.splat(lanes).view(U8) + b.splat(lanes).view(U8)).view(a.type)


def lookup_u8(table: Sequence[int], indices: Value) -> Value:
    """Replace each byte of `indices`, which must be below 16, by that entry of `table`."""
    isa = get_builder().isa
    if isa.emulated or not isa.architecture or indices.lanes % isa.lanes:
        return Pointer.from_table(U8, table).gather(indices.view(U8)).view(indices.type)
    entries = constant(U8, [*table] * (isa.lanes // 4))
    name = (
        "llvm.aarch64.neon.tbl1.v16i8"
        if isa.targets_feature("neon")
        else _select_x86_intrinsic("ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512")
    )
    return _map_registers(lambda x: call_intrinsic(name, entries.type, entries, x.view(U8)).view(indices.type), indices)


def map_nibble(function: Callable[[Any], Any], words: Value) -> Value:
    """Return `function` of each word. It must depend only on the low four bits, and also take a Python integer.

    AVX-512 tabulates the function, and looks it up in one instruction.
    """
    isa = get_builder().isa
    if isa.emulated or isa.lanes != 16 or words.lanes % 16:
        return cast(Value, function(words))
    table = constant(U32, [function(nibble) % 2**32 for nibble in range(16)])
    return _map_registers(lambda x: call_intrinsic("llvm.x86.avx512.permvar.si.512", x.type, table, x), words)


def lookup_u16(table: Sequence[int], indices: Value) -> Value:
    """Replace each word of `indices` by that entry of `table`, whose length is a power of two and entries 16-bit."""
    isa = get_builder().isa
    # It is faster to permute within each 64-entry slice of a small table and select, than to gather.
    max_permuted_entries = 1024 if isa.tune.startswith("znver") else 512
    use_permute = isa.targets_feature("avx512bw") and indices.lanes == 32 and len(table) <= max_permuted_entries
    if isa.emulated or not use_permute:
        words = Pointer.from_table(U32, table)
        return _gather_avx2(words, indices) if isa.can_emit("avx2") and indices.lanes == 8 else words.gather(indices)
    entries = Pointer.from_table(U16, table)
    shorts = indices.to(U16)

    def lookup_slice(first: int, count: int) -> Value:
        if count == 64:
            low = entries.load(first, 32)
            high = entries.load(first + 32, 32)
            return call_intrinsic("llvm.x86.avx512.vpermi2var.hi.512", shorts.type, low, shorts, high)
        half = count // 2
        return select((shorts & half).equals(0), lookup_slice(first, half), lookup_slice(first + half, half))

    return lookup_slice(0, len(table)).to(U32)


def _gather_avx2(words: Pointer, indices: Value) -> Value:
    """Force vpgatherdd. LLVM scalarizes a generic gather where it rates the instruction slow, which is slower still."""
    name = "@llvm.x86.avx2.gather.d.d.256"
    type = U32.with_lanes(8)
    get_builder().globals[name] = f"declare {type.ir} {name}({type.ir}, ptr, {type.ir}, {type.ir}, i8)"
    operands = constant(type, 0).ir, words.ir, indices.ir, constant(type, 0xFFFFFFFF).ir
    return Value.emit(type, f"call {type.ir} {name}({', '.join(operands)}, i8 4)")


def load_words(words: Pointer, count: int) -> Iterator[Value]:
    """Yield `count` consecutive words for `broadcast`. NEON loads four at once, as it can multiply by one lane."""
    if get_builder().isa.targets_feature("neon") and count % 4 == 0:
        vectors = (words.load(first, 4) for first in range(0, count, 4))
        return (vector.shuffle([lane] * 4) for vector in vectors for lane in range(4))
    return (words[index] for index in range(count))


def broadcast(value: Value, lanes: int) -> Value:
    """Repeat a scalar, or a value from `load_words`, to fill `lanes` lanes."""
    return value.splat(lanes) if value.lanes == 1 else concat([value] * (lanes // value.lanes))


def emit_spin_hint() -> None:
    """Emit the CPU's spin-loop hint, if it has one."""
    if hint := {"x86_64": "pause", "aarch64": "isb"}.get(HOST_ARCHITECTURE):
        get_builder().lines.append(f'call void asm sideeffect "{hint}", ""()')


def _select_x86_intrinsic(*names: str) -> str:
    """Choose among the names for 128-, 256- and 512-bit registers."""
    return "llvm.x86." + names[get_builder().isa.lanes // 8]


def _map_registers(operation: Callable[..., Value], *operands: Value) -> Value:
    """Split `operands` into native registers, broadcasting scalars, apply `operation` and concatenate the results."""
    native_lanes = get_builder().isa.lanes
    lanes = max(operand.lanes for operand in operands)
    register_count = lanes // native_lanes
    parts = [
        operand.split(native_lanes) if operand.lanes == lanes else [operand.splat(native_lanes)] * register_count
        for operand in operands
    ]
    return concat([operation(*registers) for registers in zip(*parts, strict=True)])


def _emulate_dot(a: Value, b: Value, bits: int, parts: Sequence[int]) -> Value:
    """Return the dot product of the `bits`-wide fields numbered `parts`. Fields have their word's signedness."""
    x, y = ([(word << 32 - bits * (part + 1) >> 32 - bits).view(I32) for part in parts] for word in (a, b))
    return _sum_pairwise([left * right for left, right in zip(x, y, strict=True)])


def _dot_u8_i8(total: Value, code: Value, input: Value) -> Value:
    if get_builder().isa.emulated:
        return total + _emulate_dot(code.view(U32), input.view(I32), 8, range(4))
    return call_intrinsic(
        f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", total.type, total, code.view(U8), input.view(I8)
    )


def _dot_i8_i8(total: Value, code: Value, input: Value) -> Value:
    isa = get_builder().isa
    if isa.targets_feature("dotprod") and not isa.emulated:
        return call_intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, code.view(I8), input.view(I8))
    if isa.targets_feature("neon") and not isa.emulated:
        low, high = (code.view(I8).to(I16) * input.view(I8).to(I16)).split(8)
        shorts = call_intrinsic("llvm.aarch64.neon.addp.v8i16", low.type, low, high)
        return total + call_intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", total.type, shorts)
    # Multiply even and odd bytes separately in 16 bits. Extracting them needs only shifts, which every ISA has.
    a = code.view(I16)
    b = input.view(I16)
    pairs = ((a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8)).view(I32)
    return total + (pairs << 16 >> 16) + (pairs >> 16)


def _multiply_add_i16(a: Value, b: Value) -> Value:
    isa = get_builder().isa
    if isa.emulated or not isa.targets_feature("ssse3"):
        return _emulate_dot(a.view(I32), b.view(I32), 16, range(2))
    return call_intrinsic(
        _select_x86_intrinsic("sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"),
        I32.with_lanes(a.lanes),
        a.view(I16),
        b.view(I16),
    )


def _multiply_add_u8_i8(code: Value, input: Value) -> Value:
    if get_builder().isa.emulated:
        exact = (_emulate_dot(code.view(U32), input.view(I32), 8, pair) for pair in ((0, 1), (2, 3)))
        low, high = (clamp(total, -32768, 32767) for total in exact)  # the instruction saturates
        return (low & 0xFFFF | high << 16).view(U32)
    name = _select_x86_intrinsic("ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512")
    return call_intrinsic(name, I16.with_lanes(2 * code.lanes), code.view(U8), input.view(I8)).view(U32)


def _dot_via_i16(codes: Sequence[Value], inputs: Sequence[Value], words_per_sum: int, scale: Value) -> Value:
    """Implement `dot_i8` with pmaddubsw: sum in 16 bits, then widen and scale in one step."""
    products = [
        _map_registers(_multiply_add_u8_i8, code, input).view(I16) for code, input in zip(codes, inputs, strict=True)
    ]
    sums = [_sum_pairwise(products[first : first + words_per_sum]) for first in range(0, len(products), words_per_sum)]
    return _sum_pairwise([dot_i16(None, shorts.view(I32), scale) for shorts in sums])


def _sum_pairwise(values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return _sum_pairwise(values[:half]) + _sum_pairwise(values[half:])
