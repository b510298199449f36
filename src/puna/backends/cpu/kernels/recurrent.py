"""What the kernels of recurrent ops share: access to a sequence's state, the convolution step, and the decay."""

from collections.abc import Iterator

from puna.backends.cpu.kernels.batch_layout import SequenceRecord
from puna.jit import Pointer, Value, fma, if_then, iterate_vectors, loop, math_ops, select
from puna.jit.function import get_builder
from puna.jit.records import IntField, PointerField, Record
from puna.kv_cache.recurrent import RecurrentStatePointers

PREFETCH_FLOATS = 1024  # the prefetch distance within a state


class RecurrentArgs(Record):
    sequences = PointerField()
    group_count = IntField()  # a sequence's RecurrentStatePointers follow this many block table addresses
    state_offset = IntField()  # of this op in a sequence's state, in floats


class StateSlice:
    """`size` floats of this layer's state for one sequence, from offset `start`."""

    def __init__(self, args: RecurrentArgs, sequence: SequenceRecord, start: Value, size: int) -> None:
        self._sequence = sequence
        self._pointers = RecurrentStatePointers(sequence.block_tables + args.group_count)
        self._start = args.state_offset + start
        self._size = size
        self.values = self._pointers.state + self._start

    def iterate_rows(self) -> Iterator[Value]:
        """Emit a loop over the sequence's rows, which copies the slice to the snapshot at `snapshot_length` tokens."""
        first = self._sequence.first_row
        snapshot_row = first + self._pointers.snapshot_length - self._sequence.start_position
        for row in loop(first, first + self._sequence.token_count):
            with if_then(row.equals(snapshot_row)):
                snapshot = self._pointers.snapshot + self._start
                for offset, lanes in iterate_vectors(self._size, get_builder().isa.lanes):
                    snapshot[offset] = self.values.load(offset, lanes)
            yield row


def convolve_vector(
    value: Value, history: Pointer, history_stride: int, weights: list[Value], dilation: int = 1
) -> Value:
    """Return the causal convolution that ends at `value`, and shift `value` into `history`, which is oldest first."""
    history_length = (len(weights) - 1) * dilation
    inputs = [*(history.load(age * history_stride, value.lanes) for age in range(history_length)), value]
    for age, later_input in enumerate(inputs[1:]):
        history[age * history_stride] = later_input
    convolved = inputs[0] * weights[0]
    for tap, weight in enumerate(weights[1:], 1):
        convolved = fma(inputs[tap * dilation], weight, convolved)
    return convolved


def compute_decay(exponent: Value) -> Value:
    """Return exp(exponent), with tiny results flushed to zero because subnormals are slow on some processors."""
    decay = math_ops.exp(exponent)
    return select(decay < 1e-20, 0.0, decay)
