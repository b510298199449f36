"""Rewrites a text model's graph for steps that have images. For text tokens, it computes the same bits as before."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from puna.graph.attention_ops import SelectKeyBlocks, SparseAttention
from puna.graph.model_graph import HIDDEN
from puna.graph.ops import Attention, HadamardTransform, Op, Rope


class ImageAttention(Enum):
    """The layers in which an image's tokens attend to each other in both directions."""

    CAUSAL = auto()  # none
    BIDIRECTIONAL = auto()
    BIDIRECTIONAL_IF_SLIDING = auto()


@dataclass(frozen=True)
class ImageInputSpec:
    deepstack_count: int = 0  # feature n is added to the image tokens' residual stream after layer n
    mrope_sections: tuple[int, ...] | None = None  # the RoPE pairs for time, height and width
    is_mrope_interleaved: bool = False
    attention: ImageAttention = ImageAttention.CAUSAL
    uses_pad_token: bool = False  # per-layer embeddings look up token 0 for an image token


@dataclass(frozen=True)
class InputEmbeddings(Op):
    """In the rows of image tokens, target (+)= output `output_index` of the vision tower."""

    target: str
    output_index: int
    accumulate: bool = False

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.target,)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)


def insert_image_inputs(ops: Sequence[Op], spec: ImageInputSpec) -> tuple[Op, ...]:
    """`ops` start with the token embedding, and have more than `spec.deepstack_count` layers."""
    # A Hadamard-folded token embedding is complete only after its inverse transform.
    embedding_op_count = 2 if isinstance(ops[1], HadamardTransform) and ops[1].is_inverse else 1
    rewritten = [*ops[:embedding_op_count], InputEmbeddings(HIDDEN, 0)]
    next_layer = 1
    for op in ops[embedding_op_count:]:
        if op.layer_index == next_layer <= spec.deepstack_count:
            rewritten.append(InputEmbeddings(HIDDEN, next_layer, accumulate=True))
            next_layer += 1
        if isinstance(op, Attention):
            rewritten.append(_rewrite_attention(op, spec))
        elif isinstance(op, SelectKeyBlocks | SparseAttention):
            rewritten.append(replace(op, rope=_add_mrope_axes(op.rope, spec)))
        else:
            rewritten.append(op)
    return tuple(rewritten)


def _add_mrope_axes(rope: Rope, spec: ImageInputSpec) -> Rope:
    if not spec.mrope_sections:
        return rope
    return replace(rope, axes=tuple(_get_mrope_axis(spec, pair) for pair in range(len(rope.frequencies))))


def _rewrite_attention(op: Attention, spec: ImageInputSpec) -> Attention:
    if op.rope:
        op = replace(op, rope=_add_mrope_axes(op.rope, spec))
    is_bidirectional = spec.attention is ImageAttention.BIDIRECTIONAL or (
        spec.attention is ImageAttention.BIDIRECTIONAL_IF_SLIDING and op.sliding_window is not None
    )
    return replace(op, uses_key_spans=is_bidirectional)


def _get_mrope_axis(spec: ImageInputSpec, pair: int) -> int:
    sections = spec.mrope_sections
    assert sections is not None
    if spec.is_mrope_interleaved:
        axis = pair % 3
        return axis if pair < 3 * sections[axis] else 0
    return (pair >= sections[0]) + (pair >= sections[0] + sections[1])
