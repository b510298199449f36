"""Liveness analysis of a graph's buffers."""

from collections.abc import Sequence

from puna.graph.ops import GatherOutputs, Op


def find_live_buffers(ops: Sequence[Op]) -> tuple[str, ...]:
    """Return the sorted names of the buffers that `ops` read before they overwrite them."""
    live: set[str] = set()
    for op in reversed(ops):
        live.difference_update(op.output_buffers)
        live.update(op.input_buffers)
    return tuple(sorted(live))


def insert_output_gather(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Insert `GatherOutputs` after the last stateful op. Later ops need only the rows whose logits are requested."""
    split_index = 1 + max(index for index, op in enumerate(ops) if op.state_spec)
    later_ops = ops[split_index:]
    return (*ops[:split_index], GatherOutputs(find_live_buffers(later_ops)), *later_ops)
