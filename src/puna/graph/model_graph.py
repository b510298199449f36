"""A model's forward pass as a list of ops."""

from dataclasses import dataclass, field
from enum import Enum, auto

from puna.graph.ops import Op
from puna.graph.state import KVCacheSpec, StateSpec

HIDDEN = "hidden"  # the buffer that holds the residual stream


class Task(Enum):
    GENERATE = auto()  # logits for each token
    EMBED = auto()  # one embedding for each sequence
    RANK = auto()  # one relevance logit for each sequence


@dataclass(frozen=True)
class ModelGraph:
    ops: tuple[Op, ...]
    buffer_widths: dict[str, int] = field(hash=False)  # floats per row, for every buffer
    output_buffer: str  # holds the logits or, after a `Pool`, the pooled outputs
    context_length: int  # the trained length
    long_rope_threshold: int | None = None  # a longer sequence uses `Rope.long_frequencies` at every position
    task: Task = Task.GENERATE

    @property
    def state_specs(self) -> list[StateSpec]:
        """The state of each stateful op, in execution order."""
        return [spec for op in self.ops if (spec := op.state_spec)]

    @property
    def supports_rollback(self) -> bool:
        """Whether a sequence's latest tokens can be removed without recomputation, as speculative decoding needs."""
        return all(spec.supports_rollback for spec in self.state_specs)

    @property
    def needs_snapshots(self) -> bool:
        """Whether some layer discards earlier tokens' state, so that a prefix is reusable only from a snapshot."""
        has_window = any(isinstance(spec, KVCacheSpec) and spec.sliding_window for spec in self.state_specs)
        return has_window or not self.supports_rollback
