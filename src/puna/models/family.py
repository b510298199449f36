"""The types that declare a model family. Sizes and scales come from the file's hyperparameters instead."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from puna.graph.ops import Activation


class NormLayout(Enum):
    """The position of the norms in a layer."""

    PRE_NORM = auto()  # before attention and before the feed-forward block
    SANDWICH = auto()  # before and after each of the two
    BRANCH_OUTPUT = auto()  # after each of the two, before the residual addition
    PARALLEL = auto()  # both blocks read the layer's input, through one norm or (with `attn_norm_2`) one each
    POST_NORM = auto()  # after each residual addition
    ONE_BLOCK = auto()  # a layer has one norm, and then either a token mixer or a feed-forward block
    HYPER_CONNECTIONS = auto()  # each block reads a gated mix of several normalized residual streams


class TokenMixer(Enum):
    """The block through which a layer's tokens read earlier ones."""

    ATTENTION = auto()
    LATENT_ATTENTION = auto()
    GATED_DELTA_NET = auto()
    MAMBA2 = auto()
    SHORT_CONV = auto()


class PositionEncoding(Enum):
    ROPE_INTERLEAVED = auto()
    ROPE_NEOX = auto()
    ALIBI = auto()
    LEARNED = auto()
    NONE = auto()


class AttentionScale(Enum):
    """The divisor of attention scores, unless the file has `attention.scale`."""

    SQRT_HEAD_SIZE = auto()
    HEAD_SIZE = auto()
    NONE = auto()


class GateLayout(Enum):
    SEPARATE = auto()
    FUSED = auto()  # the first half of ffn_up
    NONE = auto()


class GatingFunction(IntEnum):
    """The values of GGUF's `expert_gating_func`."""

    SOFTMAX = 1
    SIGMOID = 2


@dataclass(frozen=True)
class AttentionSpec:
    positions: PositionEncoding
    scale: AttentionScale = AttentionScale.SQRT_HEAD_SIZE
    # The model size with this layer count scales by hidden_size / num_heads, which its GGUF does not record.
    hidden_size_scale_layer_count: int | None = None
    causal: bool = True
    mixer: TokenMixer = TokenMixer.ATTENTION
    recurrent_mixer: TokenMixer | None = None  # of the layers with no KV heads, or see `full_attention_interval`
    sparse: bool = False  # an indexer selects the keys that each query attends to
    qk_norm: bool = False  # requires a per-head norm of queries and keys
    qk_norm_across_heads: bool = False  # requires one norm over all query heads, and one over all key heads
    value_norm: bool = False  # has no weight; a full-attention layer without `attn_v` then uses its keys as values
    gated: bool = False  # each head's query rows are followed by as many rows for its output gate
    output_gate: Activation | None = None  # of the projection `attn_gate`, which has a row per head or per output
    sinks: bool = False
    relative_bias: bool = False  # a learned bias for each head and bucket of distances
    sliding_window_pattern: int = 0  # every Nth layer has full attention; with 0, a window applies to all layers
    full_attention_first: bool = False  # a period of `sliding_window_pattern` starts with its full-attention layer
    optional_window: bool = False  # some models have no window, and then have RoPE in every layer
    sliding_rope_base: float | None = None  # sliding-window layers use this RoPE base, with no scaling
    rope_in_sliding_layers_only: bool = False
    rope_pattern: int = 0  # every Nth layer has no RoPE
    neox_with_mrope: bool = False  # a GGUF with M-RoPE sections has its Q and K rows in NeoX order
    rope_enabled_key: str | None = None  # a hyperparameter that disables RoPE if it is false
    requires_rope_factors: bool = False  # otherwise `rope_freqs` is optional
    yarn_truncate: bool = True
    full_attention_interval: int | None = None  # every Nth layer has attention; the others are recurrent
    delta_gate_activation: Activation = Activation.SILU
    grouped_value_heads: bool = False  # see `GatedDeltaNet.grouped_heads`


@dataclass(frozen=True)
class FeedForwardSpec:
    """A layer that has a router tensor is an MoE layer; any other is a dense MLP."""

    activation: Activation
    gate: GateLayout = GateLayout.SEPARATE
    norm_name: str = "ffn_norm"
    renormalize: bool = True  # the default of `expert_weights_norm`: routing weights sum to 1
    gating: GatingFunction = GatingFunction.SOFTMAX  # the default of `expert_gating_func`
    gated_shared_expert: bool = True  # a shared expert's output is multiplied by a sigmoid gate
    swiglu_limit: float | None = None
    parallel_dense_mlp: bool = False  # an MoE layer also has a dense MLP, and each has its own norms


@dataclass(frozen=True)
class HfLayout:
    """How a Hugging Face checkpoint's tensors differ from GGUF's."""

    names: Mapping[str, str] = field(hash=False)  # module or tensor name to GGUF name, without layer prefixes
    permute_qk: bool = False  # Q and K rows are in NeoX order, and GGUF interleaves them
    qkv_interleaved_by_head: bool = False  # the rows are each KV head's queries, key and value in turn
    transposed: bool = False  # a layer's matrices have shape (inputs, outputs), as in GPT-2's Conv1D
    zero_centered_gamma: bool = False  # norms multiply by 1 + weight
    plain_norms: tuple[str, ...] = ("ssm_norm",)  # the exceptions to `zero_centered_gamma`
    folded_scales: bool = False  # GGUF's embedding and LM head are multiplied by scales from the config


@dataclass(frozen=True)
class Family:
    architecture: str
    attention: AttentionSpec
    feed_forward: FeedForwardSpec
    hf_layout: HfLayout
    norm_layout: NormLayout = NormLayout.PRE_NORM
    # The layout of a model whose first layer lacks the named norm.
    fallback_norm_layout: tuple[str, NormLayout] | None = None
    branch_norm_epsilon: float | None = None  # of the norms on a block's output, if it differs from the others'
    output_norm_name: str = "output_norm"
    use_layer_norm: bool = False
    requires_norm_biases: bool = False  # otherwise they are optional
    embedding_norm: bool = False
    omits_first_norm: bool = False  # the first layer's token mixer has no input norm
    weightless_embedding_norm: bool = False
    scaled_embedding: bool = False  # by sqrt(hidden_size)
    logit_scale_divides: bool = False
    per_layer_token_embedding: bool = True  # per-layer inputs have a table as well as a projection
    output_projection: bool = False  # `output` projects the pooled hidden state to the embedding
    # The defaults of `classifier.activation` and `classifier.pooling_type`, for an encoder's reranking head.
    classifier_activation: str = "tanh"
    classifier_pools_mean: bool = False
    classifier_norm: bool = False  # follows the activation
