"""MoE routing kernels. A row's k-th selected expert has slot row * TOP_K + k."""

import triton
import triton.language as tl


@triton.jit
def topk_softmax(
    count: tl.tensor,
    scores: tl.tensor,
    scales: tl.tensor,
    expert_ids: tl.tensor,
    routing_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Select each row's TOP_K experts from `scores` (rows, EXPERTS), and their softmax weights."""
    row = tl.program_id(0)
    experts = tl.arange(0, TILE)
    if row >= tl.load(count):
        return
    logits = tl.load(scores + row * EXPERTS + experts, experts < EXPERTS, float("-inf"))
    weights = tl.exp(logits - tl.max(logits))
    # With NaN logits the expert ids stay distinct and in range, and the NaN propagates through the routing weights.
    remaining = tl.where(experts < EXPERTS, tl.where(logits > -3e38, logits, -3e38), float("-inf"))
    ranks = experts * 0 + TOP_K
    for rank in range(TOP_K):
        best = experts == tl.min(tl.where(remaining == tl.max(remaining), experts, TILE))
        remaining = tl.where(best, float("-inf"), remaining)
        ranks = tl.where(best, rank, ranks)
    chosen = ranks < TOP_K
    weights /= tl.sum(tl.where(chosen, weights, 0.0) if RENORMALIZE else weights)
    if SCALED:
        weights *= tl.load(scales + experts, chosen, 0.0)
    tl.store(expert_ids + row * TOP_K + ranks, experts, chosen)
    tl.store(routing_weights + row * TOP_K + ranks, weights, chosen)


@triton.jit
def group_tokens_by_expert(
    count: tl.tensor,
    expert_ids: tl.tensor,
    expert_slots: tl.tensor,
    slot_counts: tl.tensor,
    capacity: tl.tensor,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """List the slots routed to each expert in `expert_slots` (experts, capacity). One program per expert."""
    expert = tl.program_id(0)
    slots = tl.load(count).to(tl.int32) * TOP_K
    size = 0
    for start in range(0, slots, TILE):
        slot = start + tl.arange(0, TILE)
        is_routed = (tl.load(expert_ids + slot, slot < slots, -1) == expert).to(tl.int32)
        tl.store(expert_slots + expert * capacity + size + tl.cumsum(is_routed, 0) - 1, slot, is_routed > 0)
        size += tl.sum(is_routed)
    tl.store(slot_counts + expert, size)


@triton.jit
def moe_sum(
    count: tl.tensor,
    results: tl.tensor,
    routing_weights: tl.tensor,
    target: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Sum each row's expert outputs, `results` (slots, WIDTH), times their routing weights."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    if row >= tl.load(count):
        return
    mask = columns < WIDTH
    total = tl.load(target + row * WIDTH + columns, mask, 0.0) if ACCUMULATE else tl.zeros((TILE,), tl.float32)
    for rank in tl.static_range(TOP_K):
        slot = row * TOP_K + rank
        total += tl.load(routing_weights + slot) * tl.load(results + slot * WIDTH + columns, mask, 0.0)
    tl.store(target + row * WIDTH + columns, total, mask)
