"""Lowers the ops that gate groups of columns, such as heads or residual streams."""

from collections.abc import Iterator

from puna.backends.cpu.context import LoweringContext
from puna.backends.cpu.kernels import gating
from puna.graph.ops import BroadcastGate
from puna.graph.stream_ops import MixStreams, StreamSimilarity
from puna.jit.records import PackedRecords


def lower_broadcast_gate(context: LoweringContext, op: BroadcastGate) -> Iterator[PackedRecords]:
    widths = context.buffer_widths
    kernel = gating.broadcast_gate.compile(
        context.isa,
        source_width=widths[op.source],
        width=widths[op.target],
        group_count=widths[op.gate],
        activation=op.activation,
        accumulate=op.accumulate,
    )
    arguments = _pack_arguments(context, op.source, op.gate, op.target, op.scale)
    yield context.make_row_phase(kernel, arguments, widths[op.target])


def lower_mix_streams(context: LoweringContext, op: MixStreams) -> Iterator[PackedRecords]:
    source_width = context.buffer_widths[op.source]
    width = context.buffer_widths[op.target]
    kernel = gating.mix_streams.compile(context.isa, width=width, stream_count=source_width // width)
    yield context.make_row_phase(kernel, _pack_arguments(context, op.source, op.gate, op.target), source_width)


def lower_stream_similarity(context: LoweringContext, op: StreamSimilarity) -> Iterator[PackedRecords]:
    source_width = context.buffer_widths[op.query]
    stream_count = context.buffer_widths[op.target]
    kernel = gating.compute_stream_similarity.compile(
        context.isa, width=source_width // stream_count, stream_count=stream_count
    )
    yield context.make_row_phase(kernel, _pack_arguments(context, op.query, op.key, op.target), source_width)


def _pack_arguments(context: LoweringContext, source: str, gate: str, target: str, scale: float = 1.0) -> PackedRecords:
    return gating.GatingArgs.pack(
        source=context.get_buffer(source), gate=context.get_buffer(gate), target=context.get_buffer(target), scale=scale
    )
