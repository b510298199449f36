"""The ops of a forward pass, which every back end lowers to its own kernels.

Ops read and write named buffers, each with one float32 row per token of the batch. Weights are GGUF tensor names.
Only `Pool` and the ops with a state read other tokens' rows. `target (+)= ...` adds if `accumulate` is set.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar

from puna.graph.state import KVCacheSpec, RecurrentStateSpec, StateSpec


class Activation(Enum):
    IDENTITY = auto()
    SILU = auto()
    GELU = auto()  # exact, with erf
    GELU_TANH = auto()
    RELU = auto()
    SIGMOID = auto()
    TANH = auto()
    RELU_SQUARED = auto()
    SOFTPLUS = auto()


@dataclass(frozen=True)
class LinearWeight:
    """The operands of `weight @ x + bias`. `rows` selects a slice of a fused tensor and of its bias."""

    weight: str
    bias: str | None = None
    rows: range | None = None


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm if `centered`. When applied per head, `weight` spans one head or all heads."""

    epsilon: float
    weight: str | None = None
    bias: str | None = None
    centered: bool = False


@dataclass(frozen=True)
class Rope:
    """RoPE on the first `2 * len(frequencies)` values of each head. The frequencies include any scaling."""

    frequencies: tuple[float, ...]  # radians per position, for each pair
    interleaved: bool  # a pair is (2i, 2i + 1), not NeoX's (i, i + len(frequencies))
    attention_factor: float = 1.0  # multiplies cos and sin
    long_frequencies: tuple[float, ...] | None = None  # see `ModelGraph.long_rope_threshold`
    axes: tuple[int, ...] | None = None  # M-RoPE: which of a token's three positions rotates each pair
    group_count: int = 1  # NeoX pairs lie within one of this many equal slices of the rotated values


@dataclass(frozen=True)
class RelativeBias:
    """score += table[bucket, head], where the bucket depends on the key's position minus the query's."""

    table: str
    buckets: tuple[int, ...]  # for distances from -n to n. A longer distance has the bucket at its end of the range


@dataclass(frozen=True)
class Routing:
    """How `MoE` selects experts. The default is the `top_k` largest router logits, weighted by their softmax.

    With `group_count` equal groups of experts, only the best `top_group_count` groups are eligible. A group's score is
    the sum of its two largest scores if `sigmoid`, else its largest.
    """

    sigmoid: bool = False  # an expert's score is the sigmoid of its logit, not the softmax
    selection_bias: str | None = None  # added to sigmoid scores for selection, but not to the routing weights
    group_count: int = 1
    top_group_count: int = 1
    scale: float = 1.0  # multiplies the routing weights


@dataclass(frozen=True)
class Op(ABC):
    """An op declares its buffers, matrices and state, so that analyses need not know its type."""

    has_stacked_matrices: ClassVar[bool] = False  # whether `matrices` have a leading expert axis

    layer_index: int | None = field(default=None, kw_only=True)  # None for the embedding and the output head

    @property
    @abstractmethod
    def input_buffers(self) -> tuple[str, ...]:
        """The buffers that the op reads, including an output that it accumulates into."""

    @property
    @abstractmethod
    def output_buffers(self) -> tuple[str, ...]:
        """The buffers that the op writes."""

    @property
    def matrices(self) -> tuple[LinearWeight, ...]:
        """The matmul weights and embedding tables, in the order in which a back end lays them out."""
        return ()

    @property
    def state_spec(self) -> StateSpec | None:
        return None


@dataclass(frozen=True)
class Embed(Op):
    """target (+)= scale * table[index], where the index is the token id, the position or the token type."""

    class IndexBy(Enum):
        TOKEN = auto()
        POSITION = auto()
        TOKEN_TYPE = auto()

    target: str
    table: str
    index_by: IndexBy = IndexBy.TOKEN
    scale: float = 1.0
    accumulate: bool = False

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.target,) if self.accumulate else ()

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)

    @property
    def matrices(self) -> tuple[LinearWeight, ...]:
        return (LinearWeight(self.table),)


@dataclass(frozen=True)
class Normalize(Op):
    """target (+)= norm(source), over each group of `group_size` values or else the whole row. May run in place."""

    source: str
    target: str
    norm: Norm
    group_size: int | None = None
    accumulate: bool = False

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.source, self.target) if self.accumulate else (self.source,)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)


@dataclass(frozen=True)
class Linear(Op):
    """One matmul for each (target, matrix) of `outputs`: target (+)= scale * matrix(norm(source))."""

    source: str
    outputs: tuple[tuple[str, LinearWeight], ...]
    norm: Norm | None = None
    scale: float = 1.0
    accumulate: bool = False

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.source, *self.output_buffers) if self.accumulate else (self.source,)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return tuple(target for target, _ in self.outputs)

    @property
    def matrices(self) -> tuple[LinearWeight, ...]:
        return tuple(matrix for _, matrix in self.outputs)


@dataclass(frozen=True)
class GatedActivation(Op):
    """With x = norm(source): target = activation(gate(x)) * up(x), or activation(up(x)) if there is no gate."""

    source: str
    target: str
    up: LinearWeight
    activation: Activation
    gate: LinearWeight | None = None
    norm: Norm | None = None

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.source,)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)

    @property
    def matrices(self) -> tuple[LinearWeight, ...]:
        return (self.up, self.gate) if self.gate else (self.up,)


@dataclass(frozen=True)
class Elementwise(Op):
    """target (+)= scale * activation(inner_scale * source) * factor. May run in place.

    `factor` names a buffer, which is read from column `factor_offset`.
    """

    source: str
    target: str
    activation: Activation = Activation.IDENTITY
    inner_scale: float = 1.0
    scale: float = 1.0
    factor: str | None = None
    factor_offset: int = 0
    accumulate: bool = False

    @property
    def input_buffers(self) -> tuple[str, ...]:
        operands = (self.source, self.factor) if self.factor else (self.source,)
        return (*operands, self.target) if self.accumulate else operands

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)


@dataclass(frozen=True)
class BroadcastGate(Op):
    """target[g * size + j] (+)= scale * activation(gate[g]) * source[g * size + j], with one group per gate value.

    A `source` of only `size` values is shared by all groups. May run in place.
    """

    source: str
    gate: str
    target: str
    activation: Activation
    scale: float = 1.0
    accumulate: bool = False

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.source, self.gate, self.target) if self.accumulate else (self.source, self.gate)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)


@dataclass(frozen=True)
class Attention(Op):
    """Normalize each head, apply RoPE, append the keys and values to KV cache `cache_index`, and attend to it.

    If `key` and `value` are None, the op reads a cache that an earlier op has filled.
    """

    query: str
    key: str | None
    value: str | None
    target: str
    cache_index: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    causal: bool = True
    sliding_window: int | None = None  # counts the query's own token; applies in both directions unless `causal`
    softcap: float | None = None
    alibi_slopes: tuple[float, ...] | None = None  # per head: score += slope * (key position - query position)
    relative_bias: RelativeBias | None = None
    sinks: str | None = None  # a tensor with one logit per head, which joins the softmax and has no value
    # Each token has a key span. It extends a causal mask to the span's end, and replaces a bidirectional one.
    uses_key_spans: bool = False
    stores_only: bool = False  # append the keys and values, and neither read `query` nor write `target`

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return tuple(buffer for buffer in (self.query, self.key, self.value) if buffer)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)

    @property
    def state_spec(self) -> KVCacheSpec:
        # Bidirectional attention processes a whole sequence in one step, so it must keep every token.
        sliding_window = self.sliding_window if self.causal else None
        return KVCacheSpec(self.cache_index, self.num_kv_heads, self.head_size, sliding_window)


@dataclass(frozen=True)
class StridedSlice(Op):
    """target[i * size + j] = source[start + i * stride + j], for j < size."""

    source: str
    target: str
    start: int
    size: int
    stride: int

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.source,)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)


@dataclass(frozen=True)
class HadamardTransform(Op):
    """target = H @ (signs * source), or signs * (H @ source) if `is_inverse`.

    H is the normalized Walsh-Hadamard matrix of each `block_size` values. The source is first divided into
    len(`slice_order`) equal slices, which are read in that order. With one slice, the op may run in place.
    """

    source: str
    target: str
    block_size: int
    signs: tuple[int, ...] = field(repr=False)
    slice_order: tuple[int, ...] = (0,)
    is_inverse: bool = False

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.source,)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)


@dataclass(frozen=True)
class MoE(Op):
    """Mixture of experts: target (+)= sum of routing_weight * down(activation(gate(x)) * up(x)) over `top_k` experts.

    x is norm(source). Weights and biases have a leading expert axis, and `LinearWeight.rows` slices each expert.
    With no `gate`, an expert is down(activation(up(x))). The routing weights are the selected experts' scores, divided
    by their sum if `renormalize`, times any `expert_scales`. With `swiglu_limit`, the gated activation is gpt-oss's
    g * sigmoid(1.702 * g) * (u + 1), clamped to g <= swiglu_limit and |u| <= swiglu_limit.
    """

    has_stacked_matrices: ClassVar[bool] = True

    source: str
    router_logits: str
    target: str
    top_k: int
    gate: LinearWeight | None
    up: LinearWeight
    down: LinearWeight
    activation: Activation
    norm: Norm | None = None
    renormalize: bool = True
    expert_scales: str | None = None
    swiglu_limit: float | None = None
    accumulate: bool = False
    routing: Routing = Routing()

    @property
    def input_buffers(self) -> tuple[str, ...]:
        operands = (self.source, self.router_logits)
        return (*operands, self.target) if self.accumulate else operands

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)

    @property
    def matrices(self) -> tuple[LinearWeight, ...]:
        return (self.gate, self.up, self.down) if self.gate else (self.up, self.down)


@dataclass(frozen=True)
class GatedDeltaNet(Op):
    """Linear attention with the gated delta rule, on recurrent state `state_index`: one matrix S per value head.

    `source` passes through a depthwise causal convolution and SiLU, and is split into queries, keys and values.
    Queries and keys are L2-normalized, and value head h uses key head h % num_key_heads, unless consecutive value heads
    share one (`grouped_heads`). For each token:

        S *= exp(decay_rate * softplus(alpha + decay_bias))
        S += outer(k, sigmoid(beta) * (v - k @ S))
        target = q @ S / sqrt(key_size)
    """

    source: str
    alpha: str
    beta: str
    target: str
    state_index: int
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    conv_kernel_size: int
    conv_weight: str
    decay_rate: str
    decay_bias: str
    grouped_heads: bool = False

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.source, self.alpha, self.beta)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)

    @property
    def state_spec(self) -> RecurrentStateSpec:
        channel_count = 2 * self.num_key_heads * self.key_size + self.num_value_heads * self.value_size
        return RecurrentStateSpec(
            self.state_index,
            conv_state_size=(self.conv_kernel_size - 1) * channel_count,
            matrix_state_size=self.num_value_heads * self.key_size * self.value_size,
        )


@dataclass(frozen=True)
class GatherOutputs(Op):
    """Keep only the output tokens' rows of `buffers`. Later ops run on those rows and read no other earlier buffer."""

    buffers: tuple[str, ...]

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return self.buffers

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return self.buffers


@dataclass(frozen=True)
class Pool(Op):
    """Reduce each sequence to one row: the mean, the first or the last. Later ops run on one row per sequence."""

    class Method(Enum):
        MEAN = auto()
        FIRST = auto()
        LAST = auto()

    source: str
    target: str
    method: Method

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.source,)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)
