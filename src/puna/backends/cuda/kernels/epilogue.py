"""The matmul epilogue: bias, activation, gating and the store.

A matrix is a tuple (weights, bias, target, height). A launch takes up to three that share their inputs. If the
epilogue is gated, the second is the gate of the first, and their rows alternate in the accumulator.
"""

import triton
import triton.language as tl

from puna.backends.cuda.kernels.primitives import ADD, MULTIPLY, activate, clamp


@triton.jit
def select_matrix(tile: tl.tensor, matrices: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """Return the first row and the matrix of row tile `tile`. The matrices' tiles are numbered consecutively."""
    weights, bias, target, height = matrices[0]
    for index in tl.static_range(1, len(matrices)):
        is_past = tile >= tl.cdiv(height, ROWS)
        tile -= tl.where(is_past, tl.cdiv(height, ROWS), 0)
        weights = tl.where(is_past, matrices[index][0], weights)
        bias = tl.where(is_past, matrices[index][1], bias)
        target = tl.where(is_past, matrices[index][2], target)
        height = tl.where(is_past, matrices[index][3], height)
    return tile * ROWS, (weights, bias, target, height)


@triton.jit
def _apply_gate(gate: tl.tensor, up: tl.tensor, activation: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Return activation(gate) * up, or gpt-oss's clamped SwiGLU if `limit` is positive."""
    if limit > 0:
        gate = tl.where(gate > limit, limit, gate)
        values = gate / (1 + tl.exp(-1.702 * gate)) * (clamp(up, limit) + 1)
    else:
        values = activate(gate, activation) * up
    return values


@triton.jit
def store_result(
    target: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    scale: tl.tensor,
    activation: tl.tensor,
    store_mode: tl.tensor,
    limit: tl.tensor,
) -> None:
    if store_mode == MULTIPLY:
        tl.store(target, _apply_gate(values, tl.load(target, mask, 0.0), activation, limit), mask)
    elif store_mode == ADD:
        # There is one writer, but an atomic add does not wait for the old value to load.
        tl.atomic_add(target, activate(values, activation) * scale, mask, sem="relaxed")
    else:
        tl.store(target, activate(values, activation) * scale, mask)


@triton.jit
def store_output(
    sums: tl.tensor,
    slots: tl.tensor,
    present: tl.tensor,
    first_row: tl.tensor,
    expert: tl.tensor,
    matrix: tl.tuple,
    gate: tl.tuple,
    EPILOGUE: tl.constexpr,
) -> None:
    """Apply the epilogue to `sums` (slots, tile rows), and store the rows of `slots` where `present` is true."""
    _, bias, target, height = matrix
    height = height // EPILOGUE.alignment * EPILOGUE.alignment  # tells the compiler the alignment
    rows = first_row + tl.arange(0, sums.shape[1] // (1 + EPILOGUE.gated))[None, :]
    target = target + slots.to(tl.int64)[:, None] * height + rows
    mask = present[:, None] & (rows < height)
    if EPILOGUE.gated:
        sums, gates = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
    if EPILOGUE.has_bias:
        sums += tl.load(bias + expert * height + rows, rows < height, 0.0)
        if EPILOGUE.gated:
            gates += tl.load(gate[1] + expert * height + rows, rows < height, 0.0)
    if EPILOGUE.gated:
        tl.store(target, _apply_gate(gates, sums, EPILOGUE.activation, EPILOGUE.swiglu_limit), mask)
    else:
        store_result(
            target, sums, mask, EPILOGUE.scale, EPILOGUE.activation, EPILOGUE.store_mode, EPILOGUE.swiglu_limit
        )
