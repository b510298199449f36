"""Selects each row's top allowed logits, so that only those are copied to the host."""

import triton
import triton.language as tl

from puna.backends.cuda.kernels.primitives import ptx

LOGITS_PER_BLOCK = tl.constexpr(128)
MAX_CANDIDATES = tl.constexpr(254)
RECORD_WORDS = tl.constexpr(512)  # the candidate count, whether the row is finite, then (token id, logit) pairs
MIN_KEY = tl.constexpr(-(2**31))
NOT_FINITE = tl.constexpr(2**31 - 1)


@triton.jit
def _load_sort_keys(
    logits: tl.tensor, masks: tl.tensor, requests: tl.tensor, ids: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tl.tuple:
    """Return integer keys that sort as the logits do, with MIN_KEY for a masked token, and the logits' raw bits."""
    row = tl.program_id(0)
    in_vocabulary = ids < VOCAB_SIZE
    bits = tl.load(logits + row.to(tl.int64) * VOCAB_SIZE + ids, in_vocabulary, 0.0).to(tl.int32, bitcast=True)
    masked = tl.load(requests + 2 * row + 1) > 0
    word = tl.load(masks + row * ((VOCAB_SIZE + 31) // 32) + ids // 32, in_vocabulary & masked, -1)
    # Negative zero gets the same key as zero.
    keys = tl.where(in_vocabulary & (word >> ids % 32 & 1 > 0), tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), MIN_KEY)
    return tl.where(bits & 0x7F800000 == 0x7F800000, NOT_FINITE, keys), bits


@triton.jit
def compute_block_maxima(
    logits: tl.tensor,
    masks: tl.tensor,
    requests: tl.tensor,
    block_maxima: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Store the maximum key of each block of logits. `requests` is (rows, 2): the candidate count, and has-mask."""
    ptx.launch_dependents()
    if tl.load(requests + 2 * tl.program_id(0)) == 0:
        return
    ptx.wait_for_previous()
    blocks = tl.program_id(1) * TILE + tl.arange(0, TILE)
    ids = blocks[:, None] * LOGITS_PER_BLOCK + tl.arange(0, LOGITS_PER_BLOCK)[None, :]
    keys, _ = _load_sort_keys(logits, masks, requests, ids, VOCAB_SIZE)
    tl.store(block_maxima + tl.program_id(0) * BLOCK_COUNT + blocks, tl.max(keys, 1), blocks < BLOCK_COUNT)


@triton.jit
def topk_candidates(
    logits: tl.tensor,
    masks: tl.tensor,
    requests: tl.tensor,
    block_maxima: tl.tensor,
    records: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """List a superset of each row's top k, up to MAX_CANDIDATES. One program per row.

    The top k logits are all at least the k-th largest block maximum, so that is the threshold.
    """
    row = tl.program_id(0)
    count = tl.load(requests + 2 * row)
    if count == 0:
        return
    ptx.wait_for_previous()
    maxima = tl.load(block_maxima + row * BLOCK_COUNT + tl.arange(0, BLOCK_COUNT)).to(tl.int64)
    threshold = tl.max(maxima)
    if count > 1:
        threshold = tl.full((), MIN_KEY, tl.int64)
        for bit in range(32):
            trial = threshold + (tl.full((), 1, tl.int64) << 31 - bit)
            threshold = tl.where(tl.sum((maxima >= trial).to(tl.int32)) >= count, trial, threshold)
    # Overwrite the maxima with the indices of the blocks that reach the threshold.
    is_selected = ((maxima >= threshold) & (maxima > MIN_KEY)).to(tl.int32)
    blocks = block_maxima + row * BLOCK_COUNT
    selected_count = tl.sum(is_selected)
    tl.store(blocks + tl.cumsum(is_selected, 0) - 1, tl.arange(0, BLOCK_COUNT), is_selected > 0)
    tl.debug_barrier()
    record = records + row * RECORD_WORDS
    size = 0
    for start in range(0, selected_count, TILE // LOGITS_PER_BLOCK):
        indices = start + tl.arange(0, TILE) // LOGITS_PER_BLOCK
        selected_blocks = tl.load(blocks + indices, indices < selected_count, BLOCK_COUNT)
        ids = selected_blocks * LOGITS_PER_BLOCK + tl.arange(0, TILE) % LOGITS_PER_BLOCK
        keys, bits = _load_sort_keys(logits, masks, requests, ids, VOCAB_SIZE)
        is_candidate = ((keys >= threshold) & (keys > MIN_KEY)).to(tl.int32)
        positions = size + tl.cumsum(is_candidate, 0)
        tl.store(record + 2 * positions, ids, (is_candidate > 0) & (positions <= MAX_CANDIDATES))
        tl.store(record + 2 * positions + 1, bits, (is_candidate > 0) & (positions <= MAX_CANDIDATES))
        size += tl.sum(is_candidate)
    tl.store(record, size)
    tl.store(record + 1, (tl.max(maxima) < NOT_FINITE).to(tl.int32))
