"""Runtime LoRA (Punica's shrink and expand) and the split-K reduction. Each row may use a different adapter."""

import triton
import triton.language as tl

from puna.backends.common import lora
from puna.backends.cuda.kernels.epilogue import store_result
from puna.backends.cuda.kernels.primitives import ADAPTER, is_padding_row, load_sequence

LORA_RECORD_WORDS = tl.constexpr(4)
RANK, LORA_A, LORA_B, ROW_SCALE = map(tl.constexpr, range(4))  # A is (rank, columns), and B is (rank, rows)
MAX_LORA_RANK = tl.constexpr(lora.MAX_LORA_RANK)


@triton.jit
def _get_lora_record(lora_table: tl.tensor, rows: tl.tensor, row: tl.tensor) -> tl.tensor:
    return lora_table + tl.load(load_sequence(rows, row) + ADAPTER) * LORA_RECORD_WORDS


@triton.jit
def _load_float_pointer(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.pointer_type(tl.float32))


@triton.jit
def lora_shrink(
    count: tl.tensor,
    rows: tl.tensor,
    lora_table: tl.tensor,
    source: tl.tensor,
    lora_hidden: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Compute lora_hidden[row] = A @ source[row]. The grid is (rows, programs), and the programs stride over ranks."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)
    if is_padding_row(count):
        return
    record = _get_lora_record(lora_table, rows, row)
    x = tl.load(source + row * WIDTH + columns, columns < WIDTH, 0.0)
    for index in range(tl.program_id(1), tl.load(record + RANK).to(tl.int32), tl.num_programs(1)):
        lora_a = tl.load(_load_float_pointer(record + LORA_A) + index * WIDTH + columns, columns < WIDTH, 0.0)
        tl.store(lora_hidden + row * MAX_LORA_RANK + index, tl.sum(lora_a * x))


@triton.jit
def reduce_and_lora_expand(
    count: tl.tensor,
    rows: tl.tensor,
    lora_table: tl.tensor,
    lora_hidden: tl.tensor,
    partial_sums: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    capacity: tl.tensor,
    height: tl.tensor,
    EPILOGUE: tl.constexpr,
    SPLIT_K: tl.constexpr,
    HAS_LORA: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Sum SPLIT_K split-K partials, add lora_hidden @ B and DoRA's row scale, and apply the epilogue.

    `partial_sums` is (SPLIT_K, capacity, height). The grid is (rows, column tiles).
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    if is_padding_row(count):
        return
    mask = columns < height
    values = tl.zeros((TILE,), tl.float32)
    for part in tl.static_range(SPLIT_K):
        values += tl.load(partial_sums + (part * capacity + row) * height + columns, mask, 0.0)
    if HAS_LORA:
        record = _get_lora_record(lora_table, rows, row)
        for index in range(tl.load(record + RANK).to(tl.int32)):
            lora_b = tl.load(_load_float_pointer(record + LORA_B) + index * height + columns, mask, 0.0)
            values += lora_b * tl.load(lora_hidden + row * MAX_LORA_RANK + index)
        if tl.load(record + ROW_SCALE) != 0:
            values *= tl.load(_load_float_pointer(record + ROW_SCALE) + columns, mask, 0.0)
    values += tl.load(bias + columns, mask, 0.0)
    store_result(
        target + row * height + columns, values, mask, EPILOGUE.scale, EPILOGUE.activation, EPILOGUE.store_mode, 0.0
    )
