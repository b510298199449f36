"""The interfaces between the engine and a back end: `Backend`, `ModelRunner`, and the plain data that they exchange."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from puna.formats.tensor import Tensor
from puna.graph.image_inputs import ImageInputSpec
from puna.graph.lora import LoraAdapter
from puna.graph.model_graph import ModelGraph
from puna.sampling.params import SampledToken, SamplingParams, TokenMask


class ImageRun(NamedTuple):
    """Consecutive image tokens. If they attend to each other in both directions, the run includes the last of them."""

    offset: int  # the index of the first in `ScheduledSequence.tokens`
    embeddings: NDArray[np.float32]  # the vision tower's output rows


@dataclass(frozen=True, slots=True)
class ImageInputs:
    """What a sequence with images needs besides its token ids. All sequences of a batch have the same `spec`."""

    spec: ImageInputSpec
    runs: Sequence[ImageRun]
    rope_positions: NDArray[np.int32] | None = None  # (tokens, 3), for M-RoPE


@dataclass(slots=True)
class ScheduledSequence:
    """One sequence's tokens in a step: a prefill chunk, or a decode token and any draft tokens."""

    sequence_id: int
    tokens: Sequence[int]
    output_count: int = 0  # each of the last `output_count` tokens yields one output row
    sampling: SamplingParams | None = None  # None returns the rows themselves: logits, or a pooled output
    history: Sequence[int] = ()  # the sequence's tokens up to the end of `tokens`, for penalties
    # One mask for each output row. A function lets the caller compute them during the forward pass.
    masks: Sequence[TokenMask | None] | Callable[[], Sequence[TokenMask | None]] | None = None
    token_type_boundary: int | None = None  # the index in `tokens` at which token type 1, the second text, starts
    pooling_start: int = 0  # mean and CLS pooling skip the tokens before this index
    image_inputs: ImageInputs | None = None  # only the CPU back end takes them

    def get_masks(self) -> Sequence[TokenMask | None]:
        """Return the mask of each output, where None allows all tokens. May block while they are computed."""
        if callable(self.masks):
            return self.masks()
        return self.masks or [None] * self.output_count


@dataclass(slots=True)
class SequenceOutput:
    sampled_tokens: Sequence[SampledToken] = ()
    rows: NDArray[np.float32] | None = None
    is_finite: bool = True  # False if the output had a NaN or an infinity, which invalidates the other fields

    @classmethod
    def from_rows(cls, rows: NDArray[np.float32]) -> SequenceOutput:
        return cls(rows=rows, is_finite=bool(np.isfinite(rows).all()))


@dataclass(frozen=True)
class GpuLayerRange:
    """The layers that one GPU runs. The last layer includes the output head, and on CUDA, layer 0 the embedding."""

    gpu_index: int
    layers: range
    cache_bytes: int = 0  # this GPU's part of `RunnerOptions.cache_bytes`
    cpu_expert_layers: tuple[int, ...] = ()  # those of `layers` whose routed experts stay on the CPU


class WeightCache(Protocol):
    """A saved copy of a runner's repacked weights."""

    def map_weights(self, memory: memoryview, layout: str, code_fingerprint: str, thread_count: int) -> bool:
        """Map the copy over `memory`, and return True. On a miss it stays zeroed, for the runner to fill."""

    def is_stale(self) -> bool:
        """Return whether the mapped copy was modified after its verification."""

    def refill_weights(self, fill_memory: Callable[[], None]) -> None:
        """Replace a stale mapping with zeroed memory, and call `fill_memory`. If that raises, it remains stale."""


@dataclass(frozen=True)
class RunnerOptions:
    cache_bytes: int  # the limit for KV cache and recurrent state; memory is committed on use
    max_num_batched_tokens: int = 512  # per step
    max_output_rows: int = 64  # per step
    thread_count: int | None = None
    cache_type: str = "f16"
    use_mmap: bool = False  # memory-map the weights that few tokens read, such as MoE experts
    gpu_ranges: tuple[GpuLayerRange, ...] = ()  # in layer order; the CPU runs any layers before the first
    weight_cache: WeightCache | None = None  # where the CPU back end may map its repacked weights from


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that a runner would allocate. `get_cache_bytes` includes VRAM; the other sizes are host memory."""

    weight_bytes: int
    scratch_bytes: int
    get_cache_bytes: Callable[[int], int]  # for one sequence, given its token count
    mapped_bytes: int = 0  # memory-mapped weights, excluding those that one token reads
    vram_by_device: Mapping[int, MemoryEstimate] = field(default_factory=dict)  # by GPU index
    is_unified: bool = False  # of a GPU whose memory is the host's, so that the host's sizes include these

    def get_host_cache_bytes(self, token_count: int) -> int:
        vram_bytes = sum(gpu.get_cache_bytes(token_count) for gpu in self.vram_by_device.values() if not gpu.is_unified)
        return self.get_cache_bytes(token_count) - vram_bytes


class ModelRunner(Protocol):
    """Owns a model's weights and each sequence's cached state. It is not thread-safe."""

    options: RunnerOptions
    description: str  # for the log
    state_key: str  # `import_state` accepts state only from a runner with the same weights and the same key

    def add_adapter(self, adapter: LoraAdapter) -> int:
        """Load a LoRA adapter, and return its id for `create_sequence`."""

    def remove_adapter(self, adapter_id: int) -> None: ...

    def create_sequence(self, adapter_id: int | None = None, long_rope: bool = False) -> int:
        """Return the id of a new, empty sequence."""

    def fork_sequence(self, sequence_id: int, length: int) -> tuple[int, int]:
        """Create a sequence that shares up to `length` tokens with `sequence_id`. Return its id and its length."""

    def truncate_sequence(self, sequence_id: int, length: int) -> int:
        """Return the new length, which a sliding window or recurrent state may make less than `length`."""

    def free_sequence(self, sequence_id: int) -> None: ...

    def allocate_slots(self, sequence_id: int, token_count: int) -> bool:
        """Allocate cache for `token_count` more tokens. If they do not fit, change nothing and return False."""

    def allocate_rollback_state(self, sequence_id: int, length: int) -> bool:
        """Prepare to verify draft tokens from position `length`. Call this before the step's `allocate_slots`.

        If it returns True, the sequence can be truncated exactly to any draft position, until the runner's next step.
        """

    def execute_model(self, batch: Sequence[ScheduledSequence]) -> list[SequenceOutput]:
        """Run one forward pass on a ragged batch, and return one output per entry.

        A sequence appears at most once, and `allocate_slots` must have succeeded for its tokens. A pooling model
        takes each whole sequence in a single step.
        """

    def export_state(self, sequence_id: int, length: int) -> bytes:
        """Serialize the cached state of up to `length` tokens, for `import_state`."""

    def import_state(self, sequence_id: int, data: bytes | memoryview) -> int:
        """Replace a sequence's state. Return its new length, which is 0 if `data` is invalid or does not fit."""

    def get_used_cache_bytes(self) -> int:
        """Return the bytes that sequences hold, which is 0 after all of them are freed."""

    def close(self) -> None: ...


@runtime_checkable
class DraftHeadRunner(Protocol):
    """A ModelRunner of a `DraftHeadGraph`."""

    def execute_draft_head(self, batch: Sequence[ScheduledSequence]) -> list[SequenceOutput]:
        """Predict one draft token for each entry, without changing the length of its sequence.

        An entry's `history` is the sequence's tokens, the token sampled after them, and the draft from the preceding
        calls. Its one token is the last of those. `allocate_slots` must have succeeded for the uncomputed tokens.
        """


class Backend(Protocol):
    """Creates runners of one kind. `registry.select_backend` returns the first that supports a model."""

    supports_gpu_ranges: bool  # whether the memory planner may assign this model's layers to NVIDIA GPUs

    def supports(self, graph: ModelGraph, gpu_ranges: Sequence[GpuLayerRange]) -> bool: ...

    def estimate_memory(
        self, graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions
    ) -> MemoryEstimate:
        """Predict what `create_runner` and its sequences would allocate, without reading any weights."""

    def create_runner(
        self, graph: ModelGraph, tensors: Mapping[str, Tensor], options: RunnerOptions
    ) -> ModelRunner: ...
