"""Activation quantization: the layout in which the matmul kernel reads a chunk of tokens, as one sequential stream.

For each quant block, the stream holds a record per group and token (ordered by group, then token), followed by a
header per token. A record is the group's values, and a header is the block's scale. A word is 32 bits.
"""

from typing import NamedTuple

from puna.jit import F32, I8, I16, I32, I64, U8, Isa, Pointer, Value, constant, kernel, loop, math_ops, maximum, select
from puna.jit.primitives import has_vnni, uses_16_bit_sums, uses_unsigned_codes
from puna.quant import int16
from puna.quant.format import BlockQuantFormat, QuantFormat

MAX_CHUNK_TOKENS = 64  # tokens per call of the matmul kernel
_MAX_CODE = 127
_MAX_I16 = 32767
# The least share of a 16-bit sum's range, in activation codes, that one word gets. Q8_0 then sums no words together.
_MIN_CODE_SUM_PER_WORD = 66


class ActivationFormat(NamedTuple):
    bits: int  # per value: 8 for int8, 16 for int16, 32 for f32
    block_size: int
    group_size: int
    max_code: int = 0  # the int8 code of the block's largest magnitude
    weight_zero_point: int = 0  # nonzero if records correct for unsigned weight codes
    has_group_sums: bool = False  # whether the header holds each group's sum after the scale
    pair_count: int = 0  # see `pairing_biases`
    words_per_sum: int = 0  # words whose products share a 16-bit sum, on instruction sets that `uses_16_bit_sums`
    max_code_sum: int = 0  # if nonzero, the scale grows until no such sum's codes of one sign add up to more than this

    @property
    def group_count(self) -> int:
        return self.block_size // self.group_size

    @property
    def group_words(self) -> int:
        return self.group_size * self.bits // 32

    @property
    def has_correction(self) -> bool:
        """Whether a record ends with a word that is the initial value of the group's dot product."""
        return bool(self.weight_zero_point or self.pair_count)

    @property
    def record_words(self) -> int:
        return self.group_words + self.has_correction

    @property
    def header_words(self) -> int:
        return (self.bits < 32) + self.has_group_sums * -(-self.group_count // 2)

    def get_token_bytes(self, block_count: int) -> int:
        """Return the stream's size for one token of `block_count` blocks."""
        return 4 * block_count * (self.group_count * self.record_words + self.header_words)

    @property
    def pairing_biases(self) -> tuple[int, int]:
        """The biases of each of the first `pair_count` pairs of words in a record.

        Such a pair needs one multiplication instead of two, by Winograd's identity:

            (a0 + w1) * (a1 + w0) = a0 * w0 + a1 * w1 + a0 * a1 + w0 * w1

        The last two terms depend only on the token and only on the weight row, and are subtracted. The biases keep
        the first sum within an unsigned byte and the second within a signed byte, so the result is exact.
        """
        return self.max_code, self.max_code - 128


def choose_activation_format(format: QuantFormat, isa: Isa, is_multi_token: bool) -> ActivationFormat:
    """Return the activation format for weights in `format`. `is_multi_token` affects the layout, not the rounding."""
    if isinstance(format, int16.Int16Format):
        return ActivationFormat(16, format.block_weights, 32)
    if not isinstance(format, BlockQuantFormat):
        return ActivationFormat(32, 16, 16)
    # AMD cores have twice as many pipes for byte additions as for multiplications. Intel cores gain nothing.
    uses_pairing = has_vnni(isa) and isa.tune.startswith("znver") and format.max_code <= 15
    zero_point = format.zero_point if uses_unsigned_codes(isa) else 0
    defers_zero_point = has_deferred_zero_point(format, isa)
    words_per_sum, max_code_sum = _choose_16_bit_sums(format) if uses_16_bit_sums(isa) else (0, 0)
    return ActivationFormat(
        bits=8,
        block_size=format.block_weights,
        group_size=format.group_size,
        max_code=(255 - format.max_code) // 2 if uses_pairing else _MAX_CODE,
        weight_zero_point=0 if defers_zero_point else zero_point,
        has_group_sums=format.has_offsets or defers_zero_point,
        pair_count=format.group_size * 3 // 32 if uses_pairing and is_multi_token else 0,
        words_per_sum=words_per_sum,
        max_code_sum=max_code_sum,
    )


def has_deferred_zero_point(format: BlockQuantFormat, isa: Isa) -> bool:
    """Return whether the zero point is subtracted once per block, which avoids a 32-bit multiplication per group."""
    return bool(format.zero_point) and format.has_integer_group_scales and uses_16_bit_sums(isa)


def _choose_16_bit_sums(format: BlockQuantFormat) -> tuple[int, int]:
    """Return `words_per_sum` and `max_code_sum`.

    Sums of wide weight codes overflow only if neighbouring activations are all near the block's maximum. Bounding
    their sum costs a fraction of a bit on average, and takes a third fewer instructions than splitting off signs.
    """
    code_sum = _MAX_I16 // format.max_code
    words_per_sum = min(format.group_size // 4, 1 << (code_sum // _MIN_CODE_SUM_PER_WORD).bit_length() - 1)
    can_overflow = 2 * words_per_sum * _MAX_CODE > code_sum
    # Rounding adds at most a half to each of the two codes that a word contributes.
    return words_per_sum, code_sum - words_per_sum if can_overflow else 0


@kernel(F32.pointer, I64, I64, I64, U8.pointer)
def quantize_activations(
    isa: Isa,
    row: Pointer,
    block_count: Value,
    token_index: Value,
    token_count: Value,
    stream: Pointer,
    *,
    activation_format: ActivationFormat,
) -> None:
    """Write the f32 `row`, zero-padded to `block_count` blocks, to `stream` as token `token_index` of `token_count`."""
    for block in loop(block_count):
        values = row + block * activation_format.block_size
        start = (stream + block * token_count * activation_format.get_token_bytes(1)).cast(I32)
        records = [
            start + (token_count * group_index + token_index) * activation_format.record_words
            for group_index in range(activation_format.group_count)
        ]
        record_words = activation_format.group_count * activation_format.record_words
        header = start + token_count * record_words + token_index * activation_format.header_words
        if activation_format.bits == 8:
            _quantize_block_int8(activation_format, values, records, header)
        elif activation_format.bits == 16:
            scale, get_codes = int16.quantize_block(values.load, activation_format.block_size)
            header.cast(F32)[0] = scale
            for offset in range(0, activation_format.block_size, 16):
                group_index, position = divmod(offset, activation_format.group_size)
                records[group_index].cast(I16)[position] = get_codes(offset)
        else:
            records[0].cast(F32)[0] = values.load(0, activation_format.block_size)


def _sum_by_16_bit_lane(values: Value, words_per_sum: int) -> Value:
    """Replace each of a group's `values` by the sum of all those that share its 16-bit sum in `dot_i8`."""
    for distance in (1, *(4 << step for step in range(words_per_sum.bit_length() - 1))):
        values += values.shuffle([lane ^ distance for lane in range(values.lanes)])
    return values


def _quantize_block_int8(
    activation_format: ActivationFormat, values: Pointer, records: list[Pointer], header: Pointer
) -> None:
    """Quantize one block of `values` symmetrically, with a single absmax scale."""
    group_size = activation_format.group_size
    # Compared as integers, NaN is the maximum, so it propagates to the scale and then to the logits.
    absmax = constant(I32.with_lanes(group_size), 0)
    for index in range(activation_format.group_count):
        group = values.load(index * group_size, group_size)
        absmax = maximum(absmax, abs(group).view(I32))
        if activation_format.max_code_sum:
            # The larger of the sum of the positive values and that of the negative ones is (sum |x| + |sum x|) / 2.
            magnitudes = _sum_by_16_bit_lane(abs(group), activation_format.words_per_sum)
            magnitudes += abs(_sum_by_16_bit_lane(group, activation_format.words_per_sum))
            equivalent_absmax = magnitudes * (activation_format.max_code / (2 * activation_format.max_code_sum))
            absmax = maximum(absmax, equivalent_absmax.view(I32))
    absmax = absmax.max().view(F32)
    header.cast(F32)[0] = absmax / activation_format.max_code
    inverse_scale = select(absmax > 1e-30, activation_format.max_code / absmax, 0.0)
    first_bias, second_bias = activation_format.pairing_biases
    biases = [
        (first_bias, second_bias)[i // 4 % 2] if i < 8 * activation_format.pair_count else 0 for i in range(group_size)
    ]
    for index, record in enumerate(records):
        codes = math_ops.round_to_int(values.load(index * group_size, group_size) * inverse_scale)
        biased = codes + constant(I32, biases)
        record.cast(I8)[0] = biased.to(I8)
        if activation_format.has_correction:
            terms = codes * -activation_format.weight_zero_point
            if activation_format.pair_count:
                partners = biased.shuffle([i ^ 4 for i in range(group_size)])
                first_word_mask = constant(
                    I32, [-(i < 8 * activation_format.pair_count and i // 4 % 2 == 0) for i in range(group_size)]
                )
                terms -= biased * partners & first_word_mask
            record[activation_format.group_words] = (
                terms.sum() + 4 * activation_format.pair_count * first_bias * second_bias
            )
        if activation_format.has_group_sums and activation_format.group_count == 1:
            header.cast(F32)[1] = codes.sum().to(F32)
        elif activation_format.has_group_sums:
            (header + 1).cast(I16)[index] = codes.sum().to(I16)
