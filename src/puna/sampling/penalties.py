"""Applies the logit bias and the repeat, presence and frequency penalties to a row of logits, and undoes them."""

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence

from puna.jit import F32, F64, I64, Isa, Pointer, Value, if_then, kernel, loop, math_ops, select
from puna.sampling.kernels import MAX_F32
from puna.sampling.params import SamplingParams


@kernel(F32.pointer, I64, I64.pointer, F64.pointer, I64, F64, F64, F64)
def _update_logits(
    isa: Isa,
    row: Pointer,
    vocab_size: Value,
    ids: Pointer,
    amounts: Pointer,
    count: Value,
    repeat_penalty: Value,
    amount_scale: Value,
    offset: Value,
) -> None:
    """Apply `repeat_penalty` at each of `ids`, and subtract `amount * amount_scale + offset`.

    Each of `amounts` is replaced by the original logit. A non-finite logit is kept, so that the sampler detects it.
    """
    for index in loop(count):
        token = ids[index]
        with if_then((token >= 0) & (token < vocab_size)):
            logit = row[token].to(F64)
            penalized = select(logit > 0, logit / repeat_penalty, logit * repeat_penalty)
            updated = math_ops.clamp(penalized - (amounts[index] * amount_scale + offset), -MAX_F32, MAX_F32)
            row[token] = select(abs(logit) <= MAX_F32, updated, logit).to(F32)
            amounts[index] = logit


@kernel(F32.pointer, I64, I64.pointer, F64.pointer, I64)
def _restore_logits(isa: Isa, row: Pointer, vocab_size: Value, ids: Pointer, logits: Pointer, count: Value) -> None:
    for index in loop(count):
        token = ids[index]
        with if_then((token >= 0) & (token < vocab_size)):
            row[token] = logits[index].to(F32)


class LogitsAdjuster:
    """Modifies rows of `vocab_size` logits in place. They must stay allocated until `restore_rows`. Not thread-safe."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._update_kernel = _update_logits.compile().native
        self._restore_kernel = _restore_logits.compile().native
        self._undo_log: list[tuple[int, array[int], array[float]]] = []  # a row's address, ids and original logits

    def adjust_row(self, address: int, params: SamplingParams, history: Sequence[int], history_length: int) -> None:
        """Apply the logit bias, and then the penalties for `history[:history_length]`, to the row at `address`."""
        if params.logit_bias:
            self._update_row(address, params.logit_bias, 1.0, -1.0, 0.0)
        if params.repeat_penalty > 0 and params.repeat_penalty != 1:
            recent_tokens = dict.fromkeys(params.get_recent_tokens(history, history_length), 0.0)
            self._update_row(address, recent_tokens, params.repeat_penalty, 0.0, 0.0)
        if params.frequency_penalty or params.presence_penalty:
            counts = Counter(params.get_counted_tokens(history, history_length))
            self._update_row(address, counts, 1.0, params.frequency_penalty, params.presence_penalty)

    def restore_rows(self) -> None:
        while self._undo_log:
            address, ids, logits = self._undo_log.pop()
            self._restore_kernel(address, self._vocab_size, ids.buffer_info()[0], *logits.buffer_info())

    def _update_row(
        self, address: int, amounts: Mapping[int, float], repeat_penalty: float, amount_scale: float, offset: float
    ) -> None:
        ids = array("q", [*amounts])
        values = array("d", [*amounts.values()])
        self._update_kernel(
            address, self._vocab_size, ids.buffer_info()[0], *values.buffer_info(), repeat_penalty, amount_scale, offset
        )
        self._undo_log.append((address, ids, values))
