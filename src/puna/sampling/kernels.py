"""The sampler's vectorized passes over one row of logits: top-k selection and the softmax CDF."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.jit import F32, F64, I32, I64, CompiledKernel, Isa, Kernel, kernel, math_ops
from puna.jit.control import Variable, allocate_stack, if_then, iterate_vectors, loop, loop_while
from puna.jit.values import Pointer, Value, concat, constant, maximum, minimum, select
from puna.sampling.noise import draw_index
from puna.sampling.params import TokenMask

LogitsRow = NDArray[np.float32]

MAX_CANDIDATES = 128  # the largest `top_k` that the kernel sorts
MAX_F32 = float(np.finfo(np.float32).max)
_MASK_WORD_BITS = 32  # also the lane count of these kernels
_CDF_BLOCK_SIZE = 256  # tokens per entry of the coarse CDF
_BUCKET_COUNT = 2 * MAX_CANDIDATES
_INFINITY_BITS = 0x7F800000


def _load_padded(row: Pointer, first: Value | int, count: int, padding: float) -> Value:
    """Load `count` logits, padded to a full vector, because LLVM cannot compile every operation at every odd width."""
    if count == _MASK_WORD_BITS:
        return row.load(first, _MASK_WORD_BITS)
    return concat([row[first + lane] if lane < count else constant(F32, padding) for lane in range(_MASK_WORD_BITS)])


def _load_masked(row: Pointer, mask: Pointer | None, first: Value | int, count: int) -> Value:
    """Like `_load_padded`, with -inf for the padding and for the tokens that `mask` disallows."""
    values = _load_padded(row, first, count, -math.inf)
    if mask is None:
        return values
    bits = constant(I32, [1 << lane for lane in range(_MASK_WORD_BITS)])
    return select((mask[first // _MASK_WORD_BITS] & bits).not_equals(0), values, -math.inf)


@kernel(F32.pointer, I32.pointer, I64, I64.pointer, F64.pointer, returns=I64)
def topk_candidates(
    isa: Isa,
    row: Pointer,
    mask_words: Pointer,
    top_k: Value,
    ids: Pointer,
    top_logits: Pointer,
    *,
    vocab_size: int,
    has_mask: bool,
) -> Value:
    """Write the `top_k` highest allowed logits and their `ids` in descending order, and return how many were found.

    Return 0 if any logit is not finite. The first pass takes the maximum of each of _BUCKET_COUNT strided buckets.
    The k-th largest maximum is a lower bound that few logits reach, and the second pass insertion-sorts those.
    """
    mask = mask_words if has_mask else None
    bucket_maxima = allocate_stack(F32, _BUCKET_COUNT)
    for start in range(0, _BUCKET_COUNT, _MASK_WORD_BITS):
        bucket_maxima[start] = constant(F32.with_lanes(_MASK_WORD_BITS), -MAX_F32)
    max_magnitude_bits = Variable(constant(I32.with_lanes(_MASK_WORD_BITS), 0))
    for first, lanes in iterate_vectors(vocab_size, _MASK_WORD_BITS):
        max_magnitude_bits.value = maximum(
            max_magnitude_bits.value, _load_padded(row, first, lanes, 0).view(I32) & 0x7FFFFFFF
        )
        index = first & _BUCKET_COUNT - 1
        bucket_maxima[index] = maximum(
            bucket_maxima.load(index, _MASK_WORD_BITS), _load_masked(row, mask, first, lanes)
        )

    threshold = Variable(constant(F32.with_lanes(_MASK_WORD_BITS), -MAX_F32))
    for first in loop(0, _BUCKET_COUNT, _MASK_WORD_BITS):
        maxima = bucket_maxima.load(first, _MASK_WORD_BITS)
        ranks = Variable(constant(I32.with_lanes(_MASK_WORD_BITS), 1))
        with if_then(top_k > 1):
            ranks.value -= 1
            for other in loop(_BUCKET_COUNT):
                ranks.value = select(bucket_maxima[other] >= maxima, ranks.value + 1, ranks.value)
        threshold.value = maximum(threshold.value, select(ranks.value >= top_k.to(I32), maxima, -MAX_F32))

    min_logit = threshold.value.max()
    found_count = Variable(constant(I64, 0))
    with if_then(max_magnitude_bits.value.max() < _INFINITY_BITS):
        for first, lanes in iterate_vectors(vocab_size, _MASK_WORD_BITS):
            is_candidate = _load_masked(row, mask, first, lanes) >= min_logit
            with if_then(is_candidate.any()):
                for lane in _iterate_set_lanes(is_candidate):
                    token = lane + first
                    _insert_sorted(ids, top_logits, found_count.value, token, row[token].to(F64))
                    found_count.value = minimum(found_count.value + 1, top_k)
    return found_count.value


def _iterate_set_lanes(flags: Value) -> Iterator[Value]:
    """Emit a loop over the indices of the true lanes of `flags`, in ascending order."""
    remaining = Variable(select(flags, constant(I32, range(flags.lanes)), _MASK_WORD_BITS))
    with loop_while(lambda: remaining.value.min() < _MASK_WORD_BITS):
        lane = remaining.value.min()
        remaining.value = select(remaining.value.equals(lane), _MASK_WORD_BITS, remaining.value)
        yield lane.to(I64)


def _insert_sorted(ids: Pointer, values: Pointer, count: Value, token: Value, value: Value) -> None:
    """Insert (`token`, `value`) among `count` entries sorted by descending value. Both arrays need one spare entry."""
    index = Variable(count)
    with loop_while(lambda: (index.value > 0) & (values[maximum(index.value - 1, 0)] < value)):
        ids[index.value] = ids[index.value - 1]
        values[index.value] = values[index.value - 1]
        index.value -= 1
    ids[index.value] = token
    values[index.value] = value


@kernel(F32.pointer, I32.pointer, F32, F32, F64.pointer)
def _compute_block_cdf(
    isa: Isa,
    row: Pointer,
    mask_words: Pointer,
    max_logit: Value,
    inverse_temperature: Value,
    block_cdf: Pointer,
    *,
    vocab_size: int,
    has_mask: bool,
) -> None:
    """Write the unnormalized softmax CDF of the allowed tokens at the end of each _CDF_BLOCK_SIZE tokens."""
    total = Variable(constant(F64, 0))
    for start, length in iterate_vectors(vocab_size, _CDF_BLOCK_SIZE):
        weights = Variable(constant(F32.with_lanes(_MASK_WORD_BITS), 0))
        for offset, lanes in iterate_vectors(length, _MASK_WORD_BITS):
            shifted_logits = _load_masked(row, mask_words if has_mask else None, start + offset, lanes) - max_logit
            weights.value += math_ops.exp(shifted_logits * inverse_temperature)
        total.value += weights.value.sum().to(F64)
        block_cdf[start // _CDF_BLOCK_SIZE] = total.value


class LogitsScanner:
    """Runs the kernels for one `vocab_size`. It reuses its output arrays, so it is not thread-safe."""

    def __init__(self, vocab_size: int, isa: Isa | None = None) -> None:
        self._vocab_size = vocab_size
        self._ids = np.zeros(MAX_CANDIDATES + 1, np.int64)
        self._values = np.zeros(MAX_CANDIDATES + 1)
        self._outputs = self._ids.ctypes.data, self._values.ctypes.data
        self._block_cdf = np.zeros(-(-vocab_size // _CDF_BLOCK_SIZE))
        self._kernels: dict[tuple[Kernel, bool], CompiledKernel] = {}
        for has_mask in (False, True):  # compiled now, so that no request waits for the compiler
            for function in (topk_candidates, _compute_block_cdf):
                self._kernels[function, has_mask] = function.compile(isa, vocab_size=vocab_size, has_mask=has_mask)

    def find_top_k(
        self, row: LogitsRow, mask: TokenMask | None, top_k: int
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return the ids and logits of the `top_k` highest allowed tokens, or empty arrays if a logit is not finite.

        Ties go to the lower id. The order is by descending logit if `top_k` <= MAX_CANDIDATES, else by id.
        The next call may overwrite the arrays.
        """
        found_count = self._run_kernel(
            topk_candidates, row, mask, top_k if top_k <= MAX_CANDIDATES else 1, *self._outputs
        )
        if top_k <= MAX_CANDIDATES or not found_count:
            return self._ids[:found_count], self._values[:found_count]
        ids = np.arange(self._vocab_size)
        if mask is not None:
            ids = np.flatnonzero(_unpack_mask(mask, self._vocab_size))
        values = row if mask is None else row[ids]
        if top_k < len(ids):
            threshold = np.partition(values, -top_k)[-top_k]
            kept = values > threshold
            kept[np.flatnonzero(values == threshold)[: top_k - np.count_nonzero(kept)]] = True
            ids = ids[kept]
            values = values[kept]
        return ids, values.astype(np.float64)

    def compute_total_mass(
        self, row: LogitsRow, mask: TokenMask | None, max_logit: float, inverse_temperature: float = 1.0
    ) -> float:
        """Return the sum of exp((logit - max_logit) * inverse_temperature) over the allowed tokens."""
        self._run_kernel(_compute_block_cdf, row, mask, max_logit, inverse_temperature, self._block_cdf.ctypes.data)
        return self._block_cdf.item(-1)

    def draw_token(
        self,
        row: LogitsRow,
        mask: TokenMask | None,
        max_logit: float,
        inverse_temperature: float,
        seed: int,
        position: int,
    ) -> int:
        """Draw an allowed token from the softmax over the whole vocabulary: first a block, then a token of it."""
        self.compute_total_mass(row, mask, max_logit, inverse_temperature)
        block_ids = ~np.arange(len(self._block_cdf), dtype=np.int64)  # negative, so that no token shares their noise
        start = draw_index(seed, position, block_ids, np.diff(self._block_cdf, prepend=0.0)) * _CDF_BLOCK_SIZE
        shifted_logits = row[start : start + _CDF_BLOCK_SIZE].astype(np.float64) - max_logit
        if mask is not None:
            shifted_logits[_unpack_mask(mask[start // _MASK_WORD_BITS :], len(shifted_logits)) == 0] = -math.inf
        ids = np.arange(start, start + len(shifted_logits), dtype=np.int64)
        return start + draw_index(seed, position, ids, np.exp(shifted_logits * inverse_temperature))

    def _run_kernel(self, kernel: Kernel, row: LogitsRow, mask: TokenMask | None, *arguments: float) -> Any:
        assert row.strides == (4,) and len(row) == self._vocab_size
        assert mask is None or (mask.strides == (4,) and len(mask) * _MASK_WORD_BITS >= self._vocab_size)
        mask_words = None if mask is None else mask.ctypes.data
        return self._kernels[kernel, mask is not None].native(row.ctypes.data, mask_words, *arguments)


def _unpack_mask(mask: TokenMask, count: int) -> NDArray[np.uint8]:
    return np.unpackbits(mask.view(np.uint8), count=count, bitorder="little")
