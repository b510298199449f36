"""The matmul microkernel: one weight panel times one chunk of tokens, for any quant format and instruction set.

One group of quantized weights is unpacked into registers and reused for every token. Each vector lane holds one
output row, so there is no horizontal reduction. Integer sums are exact and float sums have a fixed order, so a
token's result is bitwise independent of the batch.
"""

from collections.abc import Iterator, Sequence

from puna.backends.common.panels import get_panel_rows
from puna.backends.cpu.kernels.activation_format import (
    MAX_CHUNK_TOKENS,
    ActivationFormat,
    choose_activation_format,
    has_deferred_zero_point,
)
from puna.backends.cpu.kernels.tiled_matmul import WEIGHT_PREFETCHES, TiledMatmul
from puna.jit import (
    F32,
    I32,
    I64,
    U8,
    U32,
    Isa,
    Pointer,
    Value,
    Variable,
    allocate_stack,
    constant,
    fma,
    if_then,
    kernel,
    loop,
    loop_while,
)
from puna.jit.primitives import (
    add_bytes,
    broadcast,
    dot_i8,
    dot_i8_two_inputs,
    dot_i16,
    has_vnni,
    interleave_row_pairs,
    load_words,
    pack_i16_pair,
    pack_scale,
    uses_unsigned_codes,
)
from puna.quant.block import BlockReader
from puna.quant.format import BlockQuantFormat, FloatFormat, QuantFormat, multiply_scales
from puna.quant.int16 import Int16Format

_INTERLEAVED_TOKENS = 2  # four are barely faster, and take longer to compile


@kernel(U8.pointer, U8.pointer, I64, I64, F32.pointer)
def matmul_panel(
    isa: Isa,
    weights: Pointer,
    activations: Pointer,
    block_count: Value,
    token_count: Value,
    output: Pointer,
    *,
    format: QuantFormat,
    is_multi_token: bool,
) -> None:
    """Write `activations` times the transposed panel `weights` to `output`, of shape (token_count, panel rows).

    `weights` holds `block_count` quant blocks per row (see `PanelLayout`), and `activations` comes from
    `quantize_activations`. `token_count` is at most MAX_CHUNK_TOKENS, and must be 1 unless `is_multi_token`.
    """
    rows = get_panel_rows(isa)
    activation_format = choose_activation_format(format, isa, is_multi_token)
    variable_token_count = token_count if is_multi_token else None
    # For a single token, LLVM promotes this stack array to registers.
    sums = output if is_multi_token else allocate_stack(F32, rows)
    for index in loop(token_count) if is_multi_token else [0]:
        sums[index * rows] = constant(F32.with_lanes(rows), 0)
    if isinstance(format, BlockQuantFormat):
        stream = _ActivationStream(activation_format, activations, variable_token_count, rows)
        accumulate_block = _accumulate_multi_group_block if format.group_count > 1 else _accumulate_single_group_block
        for index in loop(block_count):
            panel = _PanelBlock(weights + index * (format.block_bytes * rows), format, stream)
            accumulate_block(format, isa, panel, stream, sums)
    else:
        assert isinstance(format, FloatFormat | Int16Format)
        TiledMatmul(isa, format, activation_format, variable_token_count).accumulate(
            weights, activations, block_count, sums
        )
    if not is_multi_token:
        output[0] = sums.load(0, rows)


class _ActivationStream:
    """A cursor over quantized activations. `token_count` is None in a single-token kernel, which emits no loops."""

    def __init__(
        self, activation_format: ActivationFormat, activations: Pointer, token_count: Value | None, panel_rows: int
    ) -> None:
        self.format = activation_format
        self.token_count = token_count
        self.panel_rows = panel_rows
        self._cursor = Variable(activations.cast(I32))

    @property
    def max_tokens(self) -> int:
        return 1 if self.token_count is None else MAX_CHUNK_TOKENS

    def iterate_tokens(self, *widths: int, step: int = 1) -> Iterator[tuple[Value, list[Pointer]]]:
        """Consume one array per entry of `widths` (words per token), and emit a loop over every `step`-th token.

        Yield the offset of the token's sums and the token's pointer into each array.
        """
        pointers = self._consume_arrays(widths)
        if self.token_count is None:
            yield constant(I64, 0), pointers
            return
        sum_offset = Variable(constant(I64, 0))
        cursors = [Variable(pointer) for pointer in pointers]
        end = self.token_count * self.panel_rows
        with loop_while(lambda: sum_offset.value < end, at_least_once=True):
            yield sum_offset.value, [cursor.value for cursor in cursors]
            sum_offset.value += step * self.panel_rows
            for cursor, width in zip(cursors, widths, strict=True):
                cursor.value += step * width

    def iterate_token_groups(self, *widths: int, group_size: int) -> Iterator[list[tuple[Value, list[Pointer]]]]:
        """Like `iterate_tokens`, but yield `group_size` tokens at a time, and the remainder singly."""
        assert self.token_count is not None
        pointers = self._consume_arrays(widths)
        grouped_end = self.token_count & -group_size
        for first, end, count in ((0, grouped_end, group_size), (grouped_end, self.token_count, 1)):
            for token in loop(first, end, count):
                starts = [(pointer + token * width, width) for pointer, width in zip(pointers, widths, strict=True)]
                yield [
                    ((token + index) * self.panel_rows, [start + index * width for start, width in starts])
                    for index in range(count)
                ]

    def _consume_arrays(self, widths: Sequence[int]) -> list[Pointer]:
        pointers = []
        for width in widths:
            pointers.append(self._cursor.value)
            self._cursor.value += width if self.token_count is None else self.token_count * width
        return pointers


class _PanelBlock:
    """The quant blocks at one column position of all rows of a panel."""

    def __init__(self, start: Pointer, format: QuantFormat, stream: _ActivationStream) -> None:
        self._start = start
        self._stream = stream
        self._cache_line_count = -(-format.block_bytes * stream.panel_rows // 64)

    def load_block(self) -> BlockReader:
        """Return a new reader. Use one per group: reloading a field costs less than keeping it in a register."""
        return BlockReader(self._start, self._stream.panel_rows, self._stream.panel_rows)

    def prefetch(self, group: int) -> None:
        """Issue this `group`'s fraction of the block's prefetches, which spreads them evenly over the block."""
        groups = self._stream.format.group_count
        for line in range(self._cache_line_count * group // groups, self._cache_line_count * (group + 1) // groups):
            for distance, locality in WEIGHT_PREFETCHES:
                self._start.prefetch(distance + 64 * line, locality)


def _is_intel_vnni(isa: Isa) -> bool:
    return has_vnni(isa) and not isa.tune.startswith("znver")


class _CodeGroup:
    """The integer weight codes of one quantization group, unpacked into registers."""

    def __init__(
        self, format: BlockQuantFormat, isa: Isa, block: BlockReader, group: int, stream: _ActivationStream
    ) -> None:
        self._isa = isa
        self._stream = stream
        self._activation_format = stream.format
        words = self._activation_format.group_words
        self._codes = [format.unpack_codes(block, group * words + index) for index in range(words)]
        if format.zero_point and not uses_unsigned_codes(isa):
            self._codes = [add_bytes(code, constant(U32, _broadcast_byte(-format.zero_point))) for code in self._codes]

    def iterate_dot_products(
        self, scale: Value | None, *extra_widths: int
    ) -> Iterator[tuple[Value, Value, list[Pointer]]]:
        """Like `_ActivationStream.iterate_tokens`, but also yield the token's dot product with the codes.

        With Winograd pairing, the caller must subtract `compute_pairing_correction`.
        """
        stream = self._stream
        activation_format = self._activation_format
        widths = activation_format.record_words, *extra_widths
        if stream.token_count is not None and _is_intel_vnni(self._isa):
            # Each VNNI instruction waits for the previous one of its token, so several tokens are interleaved.
            for tokens in stream.iterate_token_groups(*widths, group_size=_INTERLEAVED_TOKENS):
                initial_sums, token_words = zip(*(self._load_record(record) for _, (record, *_) in tokens), strict=True)
                dots = list(initial_sums)
                for index, code in enumerate(self._codes):
                    dots = [
                        dot_i8(dot, [code], [words[index]], 1) for dot, words in zip(dots, token_words, strict=True)
                    ]
                for (sum_offset, (_, *pointers)), dot in zip(tokens, dots, strict=True):
                    yield sum_offset, dot if scale is None else dot * scale, pointers
            return
        if stream.token_count is None or not self._isa.targets_feature("i8mm"):
            for sum_offset, (record, *pointers) in stream.iterate_tokens(*widths):
                yield sum_offset, self._compute_dot_product(*self._load_record(record), scale), pointers
            return
        # Arm's i8mm instructions multiply two rows by two tokens at once.
        codes = interleave_row_pairs(self._codes)
        for sum_offset, (record, *pointers) in stream.iterate_tokens(*widths, step=2):
            has_second_token = sum_offset + stream.panel_rows < stream.token_count * stream.panel_rows
            dot_pair = dot_i8_two_inputs(
                codes, record, record + has_second_token.to(I64) * activation_format.record_words
            )
            first, second = (dot if scale is None else dot * scale for dot in dot_pair)
            yield sum_offset, first, pointers
            with if_then(has_second_token):
                yield (
                    sum_offset + stream.panel_rows,
                    second,
                    [pointer + width for pointer, width in zip(pointers, extra_widths, strict=True)],
                )

    def compute_pairing_correction(self, scale: Value | None = None) -> Value:
        """Return the terms of Winograd's identity that depend only on the weights."""
        biases = [constant(U32, _broadcast_byte(bias)) for bias in self._activation_format.pairing_biases]
        return self._compute_dot_product(None, biases * self._activation_format.pair_count, scale)

    def _load_record(self, record: Pointer) -> tuple[Value | None, list[Value]]:
        """Return the initial value of a token's dot product, and its words of activations."""
        activation_format = self._activation_format
        initial_sum = record[activation_format.group_words] if activation_format.has_correction else None
        words = load_words(record.cast(U32), activation_format.group_words)
        return initial_sum, [broadcast(word, self._stream.panel_rows) for word in words]

    def _compute_dot_product(self, initial_sum: Value | None, activations: list[Value], scale: Value | None) -> Value:
        codes = self._codes
        paired = 2 * self._activation_format.pair_count
        left = codes[paired : len(activations)] + [add_bytes(activations[i], codes[i + 1]) for i in range(0, paired, 2)]
        right = activations[paired:] + [add_bytes(activations[i + 1], codes[i]) for i in range(0, paired, 2)]
        return dot_i8(initial_sum, left, right, self._activation_format.words_per_sum, scale)


def _broadcast_byte(value: int) -> int:
    return value % 256 * 0x01010101


def _accumulate_single_group_block(
    format: BlockQuantFormat, isa: Isa, panel: _PanelBlock, stream: _ActivationStream, sums: Pointer
) -> None:
    """Add one block that has a single scale, such as Q4_0 or Q8_0, to `sums`."""
    activation_format = stream.format
    block = panel.load_block()
    panel.prefetch(0)
    group = _CodeGroup(format, isa, block, 0, stream)
    scale = format.load_scale(block)
    offset = format.load_offset_scale(block)
    correction = group.compute_pairing_correction() if activation_format.pair_count else 0
    assert scale is not None
    for sum_offset, dot, (block_header,) in group.iterate_dot_products(None, activation_format.header_words):
        value = (dot - correction).to(F32) * scale
        if offset is not None:
            value = fma(offset, block_header.cast(F32)[1], value)
        sums[sum_offset] = fma(value, block_header.cast(F32)[0], sums.load(sum_offset, stream.panel_rows))


def _accumulate_multi_group_block(
    format: BlockQuantFormat, isa: Isa, panel: _PanelBlock, stream: _ActivationStream, sums: Pointer
) -> None:
    """Add one block that has a scale per group, such as a K-quant, to `sums`.

    Groups accumulate in integers unless their scales are floats. The block's scales are applied once, at the end.
    """
    activation_format = stream.format
    rows = stream.panel_rows
    correction = constant(I32.with_lanes(rows), 0)
    # On Intel, converting and one FMA take fewer operations than a 32-bit multiplication and an addition.
    has_float_totals = format.has_float_group_scales or (format.has_integer_group_scales and _is_intel_vnni(isa))
    totals = allocate_stack(F32 if has_float_totals else I32, stream.max_tokens * rows)
    for index in range(format.group_count):
        panel.prefetch(index)
        block = panel.load_block()
        group = _CodeGroup(format, isa, block, index, stream)
        scale = format.load_group_scale(block, index)
        if has_float_totals:
            scale = multiply_scales(scale)
            for sum_offset, dot, _ in group.iterate_dot_products(None):
                value = dot.to(F32)
                totals[sum_offset] = fma(value, scale, totals.load(sum_offset, rows)) if index else value * scale
            continue
        scale = None if scale is None else pack_scale(scale)
        if activation_format.pair_count:
            correction += group.compute_pairing_correction(scale)
        for sum_offset, dot, _ in group.iterate_dot_products(scale):
            totals[sum_offset] = dot + totals.load(sum_offset, rows) if index else dot
    block = panel.load_block()
    scale = format.load_scale(block)
    offset_scale = format.load_offset_scale(block)
    factor_pairs = _load_group_sum_factors(format, isa, block)
    for sum_offset, (block_header,) in stream.iterate_tokens(activation_format.header_words):
        offset = None
        for index, pair in enumerate(factor_pairs, 1):
            offset = dot_i16(offset, pair, block_header[index])
        value = totals.load(sum_offset, rows)
        if not has_float_totals:
            value = (value - (offset if offset is not None and offset_scale is None else correction)).to(F32)
        value = value if scale is None else value * scale
        if offset is not None and offset_scale is not None:
            value = fma(offset.to(F32), offset_scale, value)
        sums[sum_offset] = fma(value, block_header.cast(F32)[0], sums.load(sum_offset, rows))


def _load_group_sum_factors(format: BlockQuantFormat, isa: Isa, block: BlockReader) -> list[Value]:
    """Return, in pairs, what multiplies each group's sum of activations: its offset, or its scaled zero point."""
    groups = range(format.group_count)
    if has_deferred_zero_point(format, isa):
        scales = (format.load_group_scale(block, index) for index in groups)
        factors = [scale * format.zero_point for scale in scales if scale is not None]
    else:
        offsets = (format.load_group_offset(block, index) for index in groups)
        factors = [offset for offset in offsets if offset is not None]
    return [pack_i16_pair(low, high) for low, high in zip(factors[::2], factors[1::2], strict=True)]
