"""Gated residual streams (hyper-connections): each block reads a mix of the streams, and adds its output to each."""

from collections.abc import Iterator
from contextlib import contextmanager

from puna.formats.gguf import keys
from puna.graph.model_graph import HIDDEN
from puna.graph.ops import Activation, BroadcastGate, Elementwise, Linear, LinearWeight, Normalize, StridedSlice
from puna.graph.stream_ops import MixStreams
from puna.models.builder import GraphBuilder

STREAMS = "streams"  # the buffer that holds all residual streams; `HIDDEN` then holds a block's input


def add_stream_expansion(builder: GraphBuilder) -> None:
    """Start each stream as a copy of the embedding."""
    builder.declare_buffer(STREAMS, builder.hparams.get_int(keys.HYPER_CONNECTION_COUNT) * builder.hidden_size)
    builder.add_ops(StridedSlice(HIDDEN, STREAMS, start=0, size=builder.hidden_size, stride=0))


@contextmanager
def add_hyper_connection(builder: GraphBuilder, layer: int, name: str) -> Iterator[str]:
    """Mix the streams into `HIDDEN`, and yield the buffer for the output of the block that the caller then adds."""
    prefix = keys.format_layer_name(layer)
    stream_count = builder.hparams.get_int(keys.HYPER_CONNECTION_COUNT)
    row_counts = {f"{name}_down": builder.hparams.get_int(keys.HYPER_CONNECTION_RANK), f"{name}_inject": stream_count}
    down, inject = builder.require_projections(
        prefix, f"{name}_down_inject", row_counts, builder.buffer_widths[STREAMS]
    )
    injection_logits = builder.declare_buffer("injection_logits", stream_count)
    _add_stream_mix(builder, f"{prefix}.{name}", down, (injection_logits, inject))
    branch = builder.declare_buffer("branch", builder.hidden_size)
    yield branch
    builder.add_ops(BroadcastGate(branch, injection_logits, STREAMS, Activation.SIGMOID, scale=2.0, accumulate=True))


def add_output_mix(builder: GraphBuilder, stem: str = "output_hc") -> None:
    """Mix the streams into `HIDDEN` for the output head. This takes the place of the output norm."""
    rank = builder.hparams.get_int(keys.HYPER_CONNECTION_RANK)
    down = builder.require_linear(f"{stem}_down", rank, builder.buffer_widths[STREAMS])
    _add_stream_mix(builder, stem, down)


def _add_stream_mix(builder: GraphBuilder, stem: str, down: LinearWeight, *others: tuple[str, LinearWeight]) -> None:
    """`others` are further projections of the normalized streams, which join the matmul of `down`."""
    width = builder.buffer_widths[STREAMS]
    rank = builder.hparams.get_int(keys.HYPER_CONNECTION_RANK)
    normed = builder.declare_buffer("normed_streams", width)
    low_rank = builder.declare_buffer("low_rank_gate", rank)
    gate = builder.declare_buffer("stream_gate", width)
    builder.add_ops(
        Normalize(STREAMS, normed, builder.require_norm(f"{stem}_norm", width), builder.hidden_size),
        Linear(normed, ((low_rank, down), *others), scale=builder.hidden_size / width),
        Elementwise(low_rank, low_rank, Activation.SILU),
        Linear(low_rank, ((gate, builder.require_linear(f"{stem}_up", width, rank)),)),
        MixStreams(normed, gate, HIDDEN),
    )
