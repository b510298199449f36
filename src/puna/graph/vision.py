"""A vision tower's forward pass, as stages of ops. A stage runs on any chunk of rows, so that encoding can pause.

Between stages, only the residual stream and the last layer's keys and values are live. Each stage of patches
therefore attends to the keys that the previous stage stored, and ends by storing the next layer's.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from puna.graph.model_graph import HIDDEN, ModelGraph
from puna.graph.ops import GatherOutputs, Op


@dataclass(frozen=True)
class _UnaryOp(Op):
    source: str
    target: str

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.source,)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)


@dataclass(frozen=True)
class Clamp(_UnaryOp):
    """target = min(max(source, low), high). May run in place."""

    low: float
    high: float


@dataclass(frozen=True)
class Standardize(_UnaryOp):
    """target = (source - bias) * scale, where both name vectors. May run in place."""

    bias: str
    scale: str


class StageInput(Enum):
    """What a stage's `source` buffer holds. The patches of one image token are consecutive rows."""

    PIXELS = auto()  # each patch's normalized pixels. The residual stream holds its position embedding
    PATCHES = auto()  # the residual stream
    CONCATENATED = auto()  # for each image token, the rows of its patches in sequence (pixel shuffle)
    INTERLEAVED = auto()  # the same values, ordered by column and then by patch (`unfold`)
    AVERAGED = auto()  # for each image token, the mean of its patches


@dataclass(frozen=True)
class VisionStage:
    input: StageInput
    source: str
    ops: tuple[Op, ...]
    target: str = HIDDEN
    output_index: int | None = None  # `target` is 0: the input embeddings, or n: deepstack feature n - 1
    is_windowed: bool = False  # a patch attends only to the patches of its window


@dataclass(frozen=True)
class VisionGraph:
    stages: tuple[VisionStage, ...]
    buffer_widths: dict[str, int] = field(hash=False)
    embedding_size: int  # the text model's hidden size

    @property
    def output_count(self) -> int:
        return sum(stage.output_index is not None for stage in self.stages)

    @property
    def output_width(self) -> int:
        """The floats of one image token: its input embedding, then its deepstack features."""
        return self.output_count * self.embedding_size

    @cached_property
    def model_graph(self) -> ModelGraph:
        """The ops of all stages, for the analyses of weights and state."""
        ops = (*(op for stage in self.stages for op in stage.ops), GatherOutputs(()))
        return ModelGraph(ops, self.buffer_widths, self.stages[-1].target, context_length=0)
