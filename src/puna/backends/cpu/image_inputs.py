"""The text model's image inputs on the CPU: embedding rows, M-RoPE positions and bidirectional key spans."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu.attention import get_key_spans, get_rope_positions
from puna.backends.cpu.context import LoweringContext
from puna.backends.cpu.kernels.vision import InputEmbeddingsArgs, copy_input_embeddings
from puna.backends.interface import ScheduledSequence
from puna.graph.image_inputs import InputEmbeddings
from puna.jit.records import PackedRecords
from puna.kv_cache.paged import SequenceState


def lower_input_embeddings(context: LoweringContext, op: InputEmbeddings) -> Iterator[PackedRecords]:
    width = context.buffer_widths[op.target]
    arguments = InputEmbeddingsArgs.pack(
        addresses=_get_row_addresses(context),
        first_column=op.output_index * width,
        target=context.get_buffer(op.target),
    )
    kernel = copy_input_embeddings.compile(context.isa, width=width, accumulate=op.accumulate)
    yield context.make_row_phase(kernel, arguments, width)


def write_image_inputs(
    context: LoweringContext, batch: Sequence[ScheduledSequence], sequences: Sequence[SequenceState]
) -> None:
    """Describe every token of `batch` to the ops that `insert_image_inputs` adds or changes."""
    addresses = _get_row_addresses(context)
    key_spans = get_key_spans(context)
    rope_positions = get_rope_positions(context)
    first_row = 0
    for scheduled, sequence in zip(batch, sequences, strict=True):
        inputs = scheduled.image_inputs
        rows = slice(first_row, first_row + len(scheduled.tokens))
        addresses[rows] = 0
        key_spans[rows] = 0
        if inputs and inputs.rope_positions is not None:
            rope_positions[rows] = inputs.rope_positions
        else:
            rope_positions[rows] = sequence.length + np.arange(len(scheduled.tokens))[:, None]
        for offset, embeddings in inputs.runs if inputs else ():
            run_rows = slice(first_row + offset, first_row + offset + len(embeddings))
            addresses[run_rows] = embeddings.ctypes.data + embeddings.strides[0] * np.arange(len(embeddings))
            key_spans[run_rows, 1] = sequence.length + offset + len(embeddings)
        first_row = rows.stop


def _get_row_addresses(context: LoweringContext) -> NDArray[np.int64]:
    return context.workspace.get_array("embedding addresses", context.batch.tokens.capacity, 2).view(np.int64)[:, 0]
