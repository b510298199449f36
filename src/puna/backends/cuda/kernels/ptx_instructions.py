"""Inline PTX that Triton has no builtin for. Operands are 1-D tensors with one element per thread."""

from typing import Any

import triton
import triton.language as tl


@tl.core.builtin
def _is_hopper_or_later(_semantic: Any) -> tl.constexpr:
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")) >= 90)


@triton.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Select four bytes of (`low`, `high`), indexed by the four low nibbles of `choices`, each below 8."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choices], tl.int32, True, 1)


@triton.jit
def splat_f16x2(value: tl.tensor) -> tl.tensor:
    """Convert `value` to F16, and return it in both halves of a word."""
    return tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $1, $1;", "=r,f", [value], tl.int32, True, 1)


@triton.jit
def dequantize_f16x2(codes: tl.tensor, zero: tl.tensor, scale: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """Dequantize four byte codes to two f16x2 words: (1024 + code - zero) * scale + offset, with f16x2 terms."""
    return tl.inline_asm_elementwise(
        """{ .reg .b32 a, b;
        prmt.b32 a, $2, 0x64646464, 0x4140; prmt.b32 b, $2, 0x64646464, 0x4342;
        sub.f16x2 a, a, $3; sub.f16x2 b, b, $3;
        fma.rn.f16x2 $0, a, $4, $5; fma.rn.f16x2 $1, b, $4, $5; }""",
        "=&r,=r,r,r,r,r",
        [codes, zero, scale, offset],
        (tl.int32, tl.int32),
        True,
        1,
    )


@triton.jit
def multiply_tile(upper: tl.tuple, lower: tl.tuple, first: tl.tensor, second: tl.tensor, sums: tl.tuple) -> tl.tuple:
    """Run one m16n8k16 MMA: 16 weight rows, 8 tokens, 16 columns. A thread supplies four columns of two rows."""
    return tl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};",
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        [upper[0], lower[0], upper[1], lower[1], first, second, sums[0], sums[1], sums[2], sums[3]],
        (tl.float32, tl.float32, tl.float32, tl.float32),
        False,
        1,
    )


@triton.jit
def load_four_words(pointers: tl.tensor) -> tl.tuple:
    return tl.inline_asm_elementwise(
        "ld.global.v4.b32 {$0,$1,$2,$3}, [$4];",
        "=r,=r,=r,=r,l",
        [pointers.to(tl.int64)],
        (tl.int32, tl.int32, tl.int32, tl.int32),
        False,
        1,
    )


@triton.jit
def prefetch(pointers: tl.tensor, sizes: tl.tensor) -> None:
    """Prefetch `sizes` bytes at `pointers` into L2, for each thread whose size is positive."""
    if _is_hopper_or_later():
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r",
            [pointers.to(tl.int64), sizes],
            tl.int32,
            False,
            1,
        )


@triton.jit
def launch_dependents() -> None:
    """Let the next kernel start early (programmatic dependent launch). The caller must call `wait_for_previous`."""
    if _is_hopper_or_later():
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous() -> None:
    """Wait for the previous kernel. Before this, a kernel may read only weights and the batch descriptor."""
    if _is_hopper_or_later():
        tl.extra.cuda.gdc_wait()
