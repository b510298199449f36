"""The matmul microkernel for float and int16 weights, which need no unpacking.

A register tile holds the accumulators of one panel for several tokens, over a span of columns. Spans start at fixed
columns, so a token's result does not depend on its tile.
"""

from puna.backends.common.panels import get_panel_rows
from puna.backends.cpu.kernels.activation_format import ActivationFormat
from puna.jit import F32, I32, I64, Isa, Pointer, Value, Variable, constant, fma, loop, minimum
from puna.jit.primitives import broadcast, dot_i16, load_words, prevent_reassociation
from puna.quant.block import BlockReader
from puna.quant.format import FloatFormat
from puna.quant.int16 import SCALE_BYTES, Int16Format

# (distance in bytes, cache locality) of each weight prefetch. L1 alone tracks too few misses to saturate memory.
WEIGHT_PREFETCHES = ((18432, 2), (2304, 3))
_FLOAT_SPAN_BLOCKS = 4
_UNROLLED_WORDS = 4


class TiledMatmul:
    """Emits the product of one panel and one chunk. `token_count` is None in a single-token kernel."""

    def __init__(
        self,
        isa: Isa,
        format: FloatFormat | Int16Format,
        activation_format: ActivationFormat,
        token_count: Value | None,
    ) -> None:
        self._format = format
        self._activation_format = activation_format
        self._rows = get_panel_rows(isa)
        self._is_multi_token = token_count is not None
        self._token_count = constant(I64, 1) if token_count is None else token_count
        # NEON also keeps each token's inputs in a register.
        tile_heights = (8, 4, 2, 1) if isa.targets_feature("neon") else (12, 8, 4, 2, 1)
        self._tile_heights = tile_heights if self._is_multi_token else (1,)
        # The bytes of a panel that one word of activations multiplies.
        self._word_bytes = self._rows * (4 if isinstance(format, Int16Format) else format.type.block_bytes)

    def accumulate(self, weights: Pointer, activations: Pointer, block_count: Value, sums: Pointer) -> None:
        """Add the product over all `block_count` blocks to `sums`, of shape (tokens, panel rows)."""
        format = self._format
        span_blocks = 1 if isinstance(format, Int16Format) else _FLOAT_SPAN_BLOCKS
        for first_block in loop(0, block_count, span_blocks):
            span_weights = weights + first_block * (format.block_bytes * self._rows)
            span_inputs = activations + first_block * self._token_count * self._activation_format.get_token_bytes(1)
            if isinstance(format, Int16Format):
                group_count = constant(I64, self._activation_format.group_count)
            else:
                group_count = minimum(span_blocks, block_count - first_block)
            first_token = constant(I64, 0)
            prefetch_cursor = Variable(span_weights)
            for height in self._tile_heights:
                end_token = self._token_count - (self._token_count - first_token) % height
                for token in loop(first_token, end_token, height):
                    self._accumulate_tile(
                        span_weights, span_inputs.cast(I32), group_count, token, height, prefetch_cursor, sums
                    )
                first_token = end_token

    def _accumulate_tile(
        self,
        weights: Pointer,
        inputs: Pointer,
        group_count: Value,
        first_token: Value,
        height: int,
        prefetch_cursor: Variable[Pointer],
        sums: Pointer,
    ) -> None:
        """Add the product of one span and `height` tokens from `first_token` to `sums`."""
        rows = self._rows
        is_int16 = isinstance(self._format, Int16Format)
        group_words = self._activation_format.group_words
        group_stride = self._token_count * group_words
        accumulators = [Variable(constant((I32 if is_int16 else F32).with_lanes(rows), 0)) for _ in range(height)]
        cursor = Variable(weights + SCALE_BYTES * rows * is_int16)
        # Each tile prefetches its share of a span's weights, which keeps the memory traffic even.
        prefetch_stride = (64 * height + self._token_count - 1) // self._token_count
        for group in loop(group_count):
            records = inputs + group * group_stride + first_token * group_words
            if self._is_multi_token:
                for token in range(height):
                    records.prefetch(group_stride + token * group_words)
            for word in loop(0, group_words, _UNROLLED_WORDS):
                self._prefetch_weights(prefetch_cursor, prefetch_stride)
                self._multiply_words(BlockReader(cursor.value, rows, rows), records + word, accumulators)
                cursor.value += _UNROLLED_WORDS * self._word_bytes
        input_scales = (inputs + group_count * group_stride).cast(F32) + first_token
        for token, accumulator in enumerate(accumulators):
            token_sums = sums + (first_token + token) * rows
            if is_int16:
                scaled = accumulator.value.to(F32) * BlockReader(weights, rows, rows).load_f32(0)
                token_sums[0] = fma(scaled, input_scales[token], token_sums.load(0, rows))
            else:
                token_sums[0] = accumulator.value + token_sums.load(0, rows)

    def _multiply_words(self, block: BlockReader, records: Pointer, accumulators: list[Variable[Value]]) -> None:
        """Multiply `_UNROLLED_WORDS` words of each token's record by the weights that `block` starts at."""
        format = self._format
        element = I32 if isinstance(format, Int16Format) else F32
        token_words = [
            load_words((records + token * self._activation_format.group_words).cast(element), _UNROLLED_WORDS)
            for token in range(len(accumulators))
        ]
        for index in range(_UNROLLED_WORDS):
            weight = format.load_weight(block, index) if isinstance(format, FloatFormat) else block.load_u32(4 * index)
            for accumulator, words in zip(accumulators, token_words, strict=True):
                activation = broadcast(next(words), self._rows)
                if isinstance(format, FloatFormat):
                    accumulator.value = fma(weight, activation, accumulator.value)
                else:
                    accumulator.value = prevent_reassociation(dot_i16(accumulator.value, weight, activation))

    def _prefetch_weights(self, cursor: Variable[Pointer], stride: Value) -> None:
        """Issue one prefetch for each cache line of `_UNROLLED_WORDS` words of weights, `stride` bytes apart."""
        line_count = -(-_UNROLLED_WORDS * self._word_bytes // 64)
        for line in range(line_count):
            for distance, locality in WEIGHT_PREFETCHES[:1] if self._is_multi_token else WEIGHT_PREFETCHES:
                cursor.value.prefetch(distance + stride * line, locality)
        cursor.value += stride * line_count
