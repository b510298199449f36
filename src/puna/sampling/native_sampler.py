"""Samples many rows in one native call, for the common settings: greedy, or a small top-k with top-p and min-p."""

import math
import struct

import numpy as np

from puna.jit import F32, F64, I64, Isa, Pointer, Value, Variable, allocate_stack, constant, if_then, loop, math_ops
from puna.jit.pool import ThreadPool, make_phase, task_kernel
from puna.jit.records import IntField, PackedRecords, PointerField, Record
from puna.jit.values import select
from puna.sampling.kernels import MAX_CANDIDATES, topk_candidates
from puna.sampling.noise import emit_exponential_noise
from puna.sampling.params import SamplingParams, TokenMask


class _RowRecord(Record):
    token = IntField()  # the result: -1 if a logit is not finite or the mask allows no token
    find_top_k = IntField()  # the address of `topk_candidates`
    logits = PointerField(F32)
    mask = PointerField()
    top_k = IntField()  # 0 keeps `token`
    seed = IntField()
    position = IntField()
    # These three hold the bits of an F64.
    inverse_temperature = IntField()
    top_p = IntField()
    log_min_p = IntField()


_ROW_STRUCT = struct.Struct("q6Q3d")


@task_kernel
def _sample_rows(isa: Isa, arguments: Pointer, start: Value, end: Value, scratch: Pointer) -> None:
    for index in loop(start, end):
        row = _RowRecord(arguments, index)
        with if_then(row.top_k > 0):
            _sample_row(row)


def _sample_row(row: _RowRecord) -> None:
    ids = allocate_stack(I64, MAX_CANDIDATES + 1)
    logits = allocate_stack(F64, MAX_CANDIDATES + 1)
    cumulative = allocate_stack(F64, MAX_CANDIDATES + 1)  # the mass of the candidates before each one
    operands = ", ".join(operand.ir for operand in (row.logits, row.mask, row.top_k, ids, logits))
    count = Value.emit(I64, f"call i64 {Pointer.from_address(row.find_top_k).name}({operands})")
    cumulative[0] = constant(F64, 0)
    for index in loop(count):
        cumulative[index + 1] = cumulative[index] + math_ops.exp((logits[index] - logits[0]).to(F32)).to(F64)
    required_mass = row.top_p.view(F64) * cumulative[count]
    best_token = Variable(constant(I64, -1))
    best_score = Variable(constant(F32, -1))
    for index in loop(count):
        shifted_logit = logits[index] - logits[0]
        is_kept = (cumulative[index] < required_mass) & (shifted_logit >= row.log_min_p.view(F64))
        with if_then(is_kept | index.equals(0)):
            weight = math_ops.exp((shifted_logit * row.inverse_temperature.view(F64)).to(F32))
            score = weight / emit_exponential_noise(row.seed, row.position, ids[index])
            best_token.value = select(score > best_score.value, ids[index], best_token.value)
            best_score.value = select(score > best_score.value, score, best_score.value)
    row.token = best_token.value


def is_natively_supported(params: SamplingParams) -> bool:
    return params.temperature <= 0 or (0 < params.top_k <= MAX_CANDIDATES and params.typical_p >= 1)


class NativeSampler:
    """Each row is one work item of `pool`. Logit bias and penalties must already be applied. Not thread-safe."""

    def __init__(self, vocab_size: int, pool: ThreadPool) -> None:
        self._vocab_size = vocab_size
        self._pool = pool
        self._top_k_addresses = [
            topk_candidates.compile(vocab_size=vocab_size, has_mask=has_mask).address for has_mask in (False, True)
        ]
        self._kernel = _sample_rows.compile()
        self._row_capacity = 0
        self._mask: TokenMask | None = None
        self._mask_address = 0

    def reserve_rows(self, row_count: int) -> None:
        if row_count > self._row_capacity:
            records = PackedRecords(np.zeros(row_count * len(_RowRecord.fields), np.int64), ())
            count = np.zeros(1, np.int64)
            self._phase = make_phase(self._kernel, records, count)
            # Indexing a memoryview is several times faster than indexing an array.
            self._words = records.words.data
            self._count = count.data
            self._row_capacity = row_count

    def set_token(self, index: int, token: int) -> None:
        """Make the next call return `token` for row `index`."""
        _ROW_STRUCT.pack_into(self._words, index * _ROW_STRUCT.size, token, *[0] * (len(_RowRecord.fields) - 1))

    def set_row(
        self, index: int, logits_address: int, params: SamplingParams, mask: TokenMask | None, position: int
    ) -> None:
        """Describe row `index` of the next call. The caller keeps the logits and `mask` alive until it returns."""
        if mask is not None and mask is not self._mask:
            assert mask.strides == (4,) and len(mask) * 32 >= self._vocab_size
            self._mask = mask
            self._mask_address = mask.ctypes.data
        _ROW_STRUCT.pack_into(
            self._words,
            index * _ROW_STRUCT.size,
            0,
            self._top_k_addresses[mask is not None],
            logits_address,
            self._mask_address,
            params.top_k if params.temperature > 0 else 1,
            params.seed % 2**64,
            position,
            params.inverse_temperature,
            params.top_p if params.top_p < 1 else math.inf,
            params.log_min_p,
        )

    def draw_tokens(self, row_count: int) -> list[int]:
        """Return a token for each of the first `row_count` rows, or -1 where none can be drawn."""
        self._count[0] = row_count
        self._pool.run(self._phase)
        row_words = len(_RowRecord.fields)
        return self._words[: row_count * row_words : row_words].tolist()
