"""Matmul kernels on tensor cores, with F32 accumulators. `epilogue` describes the `matrices` argument.

Unless the matmul is ROUTED to experts, grid axis 2 is the split-K index: each split covers `split_size` units of K,
and writes its partial sums `capacity` rows after the previous split's.
"""

import triton
import triton.language as tl

from puna.backends.cuda.kernels.dequantize import dequantize_chunk, load_float_weights
from puna.backends.cuda.kernels.epilogue import select_matrix, store_output
from puna.backends.cuda.kernels.primitives import apply_norm_weights, compute_norm_statistics, ptx


@triton.jit
def convert_activations(
    count: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    slots_per_token: tl.tensor,
    WIDTH: tl.constexpr,
    NORM: tl.constexpr,
    SPAN: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Apply NORM to a row of `source` (rows, WIDTH) and convert it, with a per-row scale so that F16 cannot overflow.

    One program per row. If SPAN is 0 the output is row-major. Otherwise it is in `matmul_fused_dequant`'s order:
    groups of eight values, interleaved over TOKENS rows and four spans.
    """
    ptx.launch_dependents()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)[None, :]
    if row >= tl.load(count) * slots_per_token:
        return
    mask = columns < WIDTH
    ptx.wait_for_previous()
    x = tl.load(source + row * WIDTH + columns, mask, 0.0)
    if NORM is not None:
        mean, factor = compute_norm_statistics(x, mask, WIDTH, NORM)
        x = apply_norm_weights((x - mean) * factor, weight + columns, bias + columns, mask, NORM)
    scale = tl.maximum(tl.max(tl.abs(x)) / 1024, 1e-30) if target.dtype.element_ty == tl.float16 else 1.0
    x = (x * (1 / scale)).to(target.dtype.element_ty)
    tl.store(scales + row, scale)
    if SPAN:
        PADDED: tl.constexpr = (WIDTH + 4 * SPAN - 1) // (4 * SPAN) * 4 * SPAN
        group_starts = 8 * tl.arange(0, TILE // 8)[:, None]
        columns_in_span = group_starts // (4 * SPAN) * SPAN + group_starts % SPAN
        offsets = columns_in_span * (4 * TOKENS) + group_starts // SPAN % 4 * 8
        target += row // TOKENS * (TOKENS * PADDED) + row % TOKENS * 32
        tl.store(target + offsets + tl.arange(0, 8)[None, :], tl.reshape(x, (TILE // 8, 8)), group_starts < PADDED)
    else:
        tl.store(target + row * WIDTH + columns, x, mask)


@triton.jit
def _stack_values(values: tl.tuple) -> tl.tensor:
    """Stack a power-of-two number of 1-D tensors along a new last axis."""
    threads: tl.constexpr = values[0].shape[0]
    total: tl.constexpr = len(values)
    for _ in tl.static_range(6):
        if len(values) > 1:
            pairs: tl.tuple = ()
            for index in tl.static_range(len(values) // 2):
                pairs = pairs + (tl.join(values[index], values[index + len(values) // 2]),)  # noqa: RUF005
            values = pairs
    return tl.reshape(values[0], (threads, total))


@triton.jit
def _multiply_chunk(
    upper: tl.tuple,
    lower: tl.tuple,
    live: tl.tensor,
    inputs: tl.tensor,
    step: tl.tensor,
    sums: tl.tuple,
    FORMAT: tl.constexpr,
    GROUP_TOKENS: tl.constexpr,
) -> tl.tuple:
    """Multiply 32 weights of each of a thread's two rows into `sums`. Token groups are `step` apart in `inputs`."""
    zero = ptx.splat_f16x2(tl.full(live.shape, 1024.0 + FORMAT.zero_point, tl.float32))
    for octet in tl.static_range(4):
        halves: tl.tuple = ()
        for index in tl.static_range(4):
            chunk = lower if index % 2 else upper
            scale = ptx.splat_f16x2(chunk[8 + octet // 2 * 2]) & live
            offset = ptx.splat_f16x2(chunk[9 + octet // 2 * 2]) & live
            halves = halves + (ptx.dequantize_f16x2(chunk[2 * octet + index // 2], zero, scale, offset),)  # noqa: RUF005
        updated: tl.tuple = ()
        for group in tl.static_range(len(sums)):
            words = ptx.load_four_words(inputs + group * step + octet * 32 * GROUP_TOKENS)
            total = ptx.multiply_tile(halves[0], halves[1], words[0], words[1], sums[group])
            updated = updated + (ptx.multiply_tile(halves[2], halves[3], words[2], words[3], total),)  # noqa: RUF005
        sums = updated
    return sums


@triton.jit
def matmul_fused_dequant(
    count: tl.tensor,
    inputs: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    expert_ids: tl.tensor,
    matrices: tl.tuple,
    blocks: tl.tensor,
    split_size: tl.tensor,
    capacity: tl.tensor,
    slots_per_token: tl.tensor,
    slots_per_input: tl.tensor,
    FORMAT: tl.constexpr,
    READ: tl.constexpr,
    DECODE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ROUTED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROW_WARPS: tl.constexpr,
    SPAN_WARPS: tl.constexpr,
    PREFETCH_DISTANCE: tl.constexpr,
) -> None:
    """Quantized matmul for decode: dequantize weights in registers, and feed them straight to the tensor cores.

    The grid is (token tiles, row tiles, splits), and a tile is TOKENS x 16 * ROW_WARPS. A thread loads one span of two
    rows, so that it decodes whole blocks, and a warp covers four spans (a quad) of 16 rows. SPAN_WARPS warps divide
    the quads and are summed at the end. If ROUTED, each of a token's `slots_per_token` slots is its own tile.
    """
    ptx.launch_dependents()
    slot = tl.program_id(0) * TOKENS
    slot_count = tl.load(count).to(tl.int32) * slots_per_token
    if slot >= slot_count:
        return
    if ROUTED:
        ptx.wait_for_previous()
    expert = tl.load(expert_ids + slot) if ROUTED else 0
    BLOCKS: tl.constexpr = FORMAT.span // FORMAT.block_weights
    GROUPS: tl.constexpr = (TOKENS + 7) // 8
    GROUP_TOKENS: tl.constexpr = TOKENS // GROUPS
    ROWS: tl.constexpr = 16 * ROW_WARPS // (1 + EPILOGUE.gated)
    threads = tl.arange(0, 32 * ROW_WARPS * SPAN_WARPS)
    tile_row = threads // 4 % (8 * ROW_WARPS) * 2
    span_warp = threads // (32 * ROW_WARPS)
    first_row, matrix = select_matrix(tl.program_id(1), matrices, ROWS)
    panels = tl.cdiv(matrix[3], 32)
    quads = tl.cdiv(blocks, 4 * BLOCKS)
    row = tl.minimum(first_row + tile_row % ROWS, panels * 32 - 2)
    weights = tl.where(tile_row < ROWS, matrix[0], matrices[1][0]) if EPILOGUE.gated else matrix[0]
    weights += (expert * panels + row // 32).to(tl.int64) * blocks * (32 * FORMAT.block_bytes)
    source = slot // slots_per_input
    step = quads * (4 * FORMAT.span * GROUP_TOKENS)
    inputs += (source // GROUP_TOKENS).to(tl.int64) * step + threads % (4 * GROUP_TOKENS) * 8
    first = tl.program_id(2) * split_size
    end = tl.minimum((tl.program_id(2) + 1) * split_size, quads)
    is_prefetcher = (threads < 32 * ROW_WARPS) & (threads % 4 == 0) & (row % 32 == 0)

    zeros = tl.zeros(threads.shape, tl.float32)
    sums: tl.tuple = ()
    for _ in tl.static_range(GROUPS):
        sums = sums + ((zeros, zeros, zeros, zeros),)  # noqa: RUF005
    for start in range(first, end, SPAN_WARPS):
        quad = tl.minimum(start + span_warp, end - 1)
        pairs: tl.tuple = ()
        for index in tl.static_range(BLOCKS):
            block = tl.minimum((4 * quad + threads % 4) * BLOCKS + index, blocks - 1)
            pairs = pairs + (READ(weights, block * FORMAT.block_bytes, row % 32),)  # noqa: RUF005
        if PREFETCH_DISTANCE:
            low = (start + tl.where(start == first, 1, PREFETCH_DISTANCE) * SPAN_WARPS) * (4 * BLOCKS)
            high = tl.minimum(tl.minimum(start + (PREFETCH_DISTANCE + 1) * SPAN_WARPS, end) * (4 * BLOCKS), blocks)
            PANEL: tl.constexpr = 32 * FORMAT.block_bytes
            ptx.prefetch(weights + low * PANEL, tl.where(is_prefetcher, (high - low) * PANEL, 0))
        if start == first:
            ptx.wait_for_previous()
        live = tl.where(start + span_warp < end, -1, 0)
        quad_inputs = inputs + quad * (4 * FORMAT.span * GROUP_TOKENS)
        for index in tl.static_range(BLOCKS):
            for chunk in tl.static_range(FORMAT.block_weights // 32):
                upper = DECODE(pairs[index][0], table, chunk)
                lower = DECODE(pairs[index][1], table, chunk)
                chunk_inputs = quad_inputs + (index * FORMAT.block_weights + 32 * chunk) * (4 * GROUP_TOKENS)
                sums = _multiply_chunk(upper, lower, live, chunk_inputs, step, sums, FORMAT, GROUP_TOKENS)

    values: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        values = values + sums[group]
    # Axes: span warp, up or gate, row pair, token pair, token group, row in the pair, token in the pair.
    total = tl.reshape(_stack_values(values), (SPAN_WARPS, 1 + EPILOGUE.gated, ROWS // 2, 4, GROUPS, 2, 2))
    total = tl.reshape(tl.permute(tl.sum(total, 0), (3, 2, 5, 1, 4, 0)), (8 * GROUPS, 16 * ROW_WARPS))
    tokens = tl.arange(0, 8 * GROUPS)
    mask = (tokens < TOKENS) & (slot + tokens < slot_count)
    total *= tl.load(scales + source + tokens, mask, 0.0)[:, None]
    slots = slot + tokens + tl.program_id(2) * capacity
    store_output(total, slots, mask, first_row, expert, matrix, matrices[len(matrices) - 1], EPILOGUE)


@triton.jit
def matmul_tiled(
    count: tl.tensor,
    inputs: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    expert_slots: tl.tensor,
    matrices: tl.tuple,
    blocks: tl.tensor,
    split_size: tl.tensor,
    capacity: tl.tensor,
    slots_per_input: tl.tensor,
    FORMAT: tl.constexpr,
    READ: tl.constexpr,
    DECODE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ROUTED: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """Tiled matmul for prefill and float weights: TOKENS x TILE_ROWS outputs per program, from row-major `inputs`.

    The grid is (token tiles, row tiles, splits). If ROUTED, axis 2 is the expert, whose rows are in `expert_slots`.
    """
    ptx.launch_dependents()
    ptx.wait_for_previous()
    expert = tl.program_id(2).to(tl.int64) if ROUTED else tl.zeros((), tl.int64)
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    slot_count = tl.load(count + expert).to(tl.int32)
    if tl.program_id(0) * TOKENS >= slot_count:
        return
    first_row, matrix = select_matrix(tl.program_id(1), matrices, TILE_ROWS // (1 + EPILOGUE.gated))
    tile_rows = tl.arange(0, TILE_ROWS)
    height = matrix[3]
    weights = tl.where(tile_rows % 2 == 0, matrix[0], matrices[1][0]) if EPILOGUE.gated else matrix[0]
    # Padding lanes recompute the last token and the last row, and are masked when stored.
    slots = tl.minimum(tokens, slot_count - 1)
    row = tl.minimum(first_row + tile_rows // (1 + EPILOGUE.gated), height - 1)
    if ROUTED:
        slots = tl.load(expert_slots + expert * capacity + slots)
        sources = slots // slots_per_input
        first = 0
        end = blocks
    else:
        sources = slots
        first = tl.program_id(2) * split_size
        slots = slots + tl.program_id(2) * capacity
        end = tl.minimum(first + split_size, blocks)
    total = tl.zeros((TOKENS, TILE_ROWS), tl.float32)
    if READ is None:
        # The rounding changes no value, but tells the compiler the alignment.
        blocks = blocks // ALIGNMENT * ALIGNMENT
        first = first // 64 * 64
        end = end // ALIGNMENT * ALIGNMENT
        columns = first + tl.arange(0, 64)
        inputs += (sources.to(tl.int64) * blocks)[:, None] + columns[None, :]
        weights = (weights + (expert * height + row) * blocks)[None, :] + columns[:, None]
        for start in range(first, end, 64):
            mask = tl.arange(0, 64) < (64 if ALIGNMENT == 64 else end - start)
            x = tl.load(inputs, mask[None, :], 0.0)
            tile = load_float_weights(weights, mask[:, None], FORMAT)
            total = tl.dot(x, tile.to(x.dtype), total, input_precision="tf32x3")
            inputs = inputs + 64
            weights = weights + 64
    else:
        inputs += (sources.to(tl.int64) * blocks * FORMAT.block_weights)[:, None]
        first_block = (expert * tl.cdiv(height, 32) + row // 32) * blocks
        # Manual double buffering: Triton's own pipelining takes minutes to compile with this many loads.
        next_fields = READ(weights, (first_block + first) * FORMAT.block_bytes, row % 32)
        for block in tl.range(first, end, num_stages=1):
            fields = next_fields
            next_fields = READ(weights, (first_block + tl.minimum(block + 1, end - 1)) * FORMAT.block_bytes, row % 32)
            for chunk in tl.static_range(FORMAT.block_weights // 32):
                x = tl.load(inputs + (block * FORMAT.block_weights + 32 * chunk + tl.arange(0, 32))[None, :])
                tile = dequantize_chunk(DECODE(fields, table, chunk), FORMAT).to(tl.float16)
                total = tl.dot(x, tl.trans(tile), total)
    total *= tl.load(scales + sources)[:, None]
    store_output(total, slots, tokens < slot_count, first_row, expert, matrix, matrices[len(matrices) - 1], EPILOGUE)
