"""A draft head: a small network that predicts further tokens from its target model's last hidden state."""

from dataclasses import dataclass, replace

from puna.graph.liveness import find_live_buffers
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import Elementwise, GatherOutputs, Linear, Normalize, Op

PREVIOUS_HIDDEN = "previous_hidden"  # a head's input beside each token: the final hidden state of the token before it
FINAL_HIDDEN = "final_hidden"  # written by the target model after its last norm, and by a head for its next step


@dataclass(frozen=True)
class Concatenate(Op):
    """target = the rows of `sources`, side by side."""

    sources: tuple[str, ...]
    target: str

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return self.sources

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)


@dataclass(frozen=True)
class DraftHead:
    ops: tuple[Op, ...]  # from a token and PREVIOUS_HIDDEN to FINAL_HIDDEN and the input of the LM heads
    lm_head: Linear
    reduced_lm_head: Linear | None = None  # only the lowest token ids, which BPE gives to the most frequent tokens
    # These fill the head's own KV cache for the tokens that the target model computes. A head without them reads the
    # target model's caches, and drafts every token at the position after the last cached one.
    cache_ops: tuple[Op, ...] = ()


@dataclass(frozen=True, kw_only=True)
class DraftHeadGraph(ModelGraph):
    """A model with its draft head. They share weights and KV blocks, so `ops` lists the ops of both."""

    target: ModelGraph  # the forward pass, which also writes FINAL_HIDDEN for every token
    head: DraftHead


def find_lm_head(graph: ModelGraph) -> Linear:
    return next(op for op in graph.ops if isinstance(op, Linear) and graph.output_buffer in op.output_buffers)


def attach_draft_head(
    graph: ModelGraph, head: DraftHead, head_buffer_widths: dict[str, int], hidden_buffer: str | None = None
) -> DraftHeadGraph:
    """The head reads the target model's `hidden_buffer`, or else the input of its LM head."""
    lm_head = find_lm_head(graph)
    ops = [op for op in graph.ops if not isinstance(op, GatherOutputs)]
    lm_head_index = ops.index(lm_head)
    source = hidden_buffer or lm_head.source
    save_hidden = Normalize(source, FINAL_HIDDEN, lm_head.norm) if lm_head.norm else Elementwise(source, FINAL_HIDDEN)
    token_ops = (*ops[:lm_head_index], save_hidden)
    output_ops = (GatherOutputs(find_live_buffers(ops[lm_head_index:])), *ops[lm_head_index:])
    head_output_ops = filter(None, (head.lm_head, head.reduced_lm_head))
    buffer_widths = graph.buffer_widths | head_buffer_widths
    return DraftHeadGraph(
        (*token_ops, *head.cache_ops, *head.ops, *output_ops, *head_output_ops),
        buffer_widths,
        graph.output_buffer,
        graph.context_length,
        graph.long_rope_threshold,
        target=replace(graph, ops=(*token_ops, *output_ops), buffer_widths=buffer_widths),
        head=head,
    )
