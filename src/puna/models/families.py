"""The supported model families. Each is declared by its differences from a related family."""

from dataclasses import replace

from puna.errors import UnsupportedError
from puna.graph.ops import Activation
from puna.models.family import (
    AttentionScale,
    AttentionSpec,
    Family,
    FeedForwardSpec,
    GateLayout,
    GatingFunction,
    HfLayout,
    NormLayout,
    PositionEncoding,
    TokenMixer,
)
from puna.models.hf import tensor_names
from puna.models.hparams import HParams

LLAMA = Family(
    architecture="llama",
    attention=AttentionSpec(PositionEncoding.ROPE_INTERLEAVED),
    feed_forward=FeedForwardSpec(Activation.SILU),
    hf_layout=HfLayout(tensor_names.LLAMA, permute_qk=True),
)
MISTRAL3 = replace(LLAMA, architecture="mistral3")
SMOLLM3 = replace(LLAMA, architecture="smollm3", attention=replace(LLAMA.attention, rope_pattern=4))
GRANITE = replace(
    LLAMA,
    architecture="granite",
    attention=replace(LLAMA.attention, rope_enabled_key="rope.scaling.finetuned"),
    logit_scale_divides=True,
)
GRANITE_MOE = replace(GRANITE, architecture="granitemoe")
GRANITE_HYBRID = replace(
    GRANITE,
    architecture="granitehybrid",
    attention=replace(GRANITE.attention, recurrent_mixer=TokenMixer.MAMBA2),
    feed_forward=replace(LLAMA.feed_forward, gated_shared_expert=False),
    hf_layout=replace(LLAMA.hf_layout, names=tensor_names.GRANITE_HYBRID),
)

QWEN2 = replace(
    LLAMA,
    architecture="qwen2",
    attention=AttentionSpec(PositionEncoding.ROPE_NEOX),
    hf_layout=HfLayout(tensor_names.LLAMA),
)
QWEN2_MOE = replace(QWEN2, architecture="qwen2moe", feed_forward=replace(QWEN2.feed_forward, renormalize=False))
QWEN3 = replace(QWEN2, architecture="qwen3", attention=replace(QWEN2.attention, qk_norm=True))
QWEN3_MOE = replace(QWEN3, architecture="qwen3moe")
# These use M-RoPE. Text has the same position on all three axes, which is equivalent to plain RoPE.
QWEN2_VL = replace(QWEN2, architecture="qwen2vl")
QWEN3_VL = replace(QWEN3, architecture="qwen3vl")
QWEN3_VL_MOE = replace(QWEN3, architecture="qwen3vlmoe")
QWEN35 = Family(
    architecture="qwen35",
    attention=replace(
        QWEN3.attention, gated=True, recurrent_mixer=TokenMixer.GATED_DELTA_NET, full_attention_interval=4
    ),
    feed_forward=FeedForwardSpec(Activation.SILU, norm_name="post_attention_norm"),
    hf_layout=HfLayout(tensor_names.QWEN35, zero_centered_gamma=True),
)
QWEN35_MOE = replace(QWEN35, architecture="qwen35moe")
QWEN3_NEXT = replace(
    QWEN35,
    architecture="qwen3next",
    attention=replace(QWEN35.attention, grouped_value_heads=True),
    hf_layout=replace(QWEN35.hf_layout, names=tensor_names.QWEN3_NEXT),
)
QWEN4 = replace(
    QWEN35,
    architecture="qwen4exp",
    attention=replace(QWEN35.attention, sparse=True, delta_gate_activation=Activation.SIGMOID),
    hf_layout=replace(QWEN35.hf_layout, names=tensor_names.QWEN4),
    norm_layout=NormLayout.HYPER_CONNECTIONS,
)

_SIGMOID_MOE = FeedForwardSpec(Activation.SILU, gating=GatingFunction.SIGMOID, gated_shared_expert=False)
FLINT = Family(
    architecture="flint",
    attention=replace(QWEN3.attention, sinks=True, sliding_window_pattern=4, rope_in_sliding_layers_only=True),
    feed_forward=_SIGMOID_MOE,
    hf_layout=HfLayout(tensor_names.FLINT),
)
_OPTIONAL_WINDOW = replace(QWEN3.attention, sliding_window_pattern=4, optional_window=True)
LAGUNA = Family(
    architecture="laguna",
    attention=replace(_OPTIONAL_WINDOW, output_gate=Activation.SOFTPLUS, sliding_rope_base=1e4),
    feed_forward=_SIGMOID_MOE,
    hf_layout=HfLayout(tensor_names.LAGUNA),
)
DEEPSEEK2 = Family(
    architecture="deepseek2",
    attention=replace(LLAMA.attention, mixer=TokenMixer.LATENT_ATTENTION),
    feed_forward=FeedForwardSpec(Activation.SILU, renormalize=False, gated_shared_expert=False),
    hf_layout=HfLayout(tensor_names.DEEPSEEK2),
)

NEMOTRON_H = Family(
    architecture="nemotron_h",
    attention=AttentionSpec(PositionEncoding.NONE, recurrent_mixer=TokenMixer.MAMBA2),
    feed_forward=replace(_SIGMOID_MOE, activation=Activation.RELU_SQUARED, gate=GateLayout.NONE, renormalize=False),
    hf_layout=HfLayout(tensor_names.NEMOTRON_H, permute_qk=True),
    norm_layout=NormLayout.ONE_BLOCK,
)
NEMOTRON_H_MOE = replace(NEMOTRON_H, architecture="nemotron_h_moe")

LFM2 = Family(
    architecture="lfm2",
    attention=replace(QWEN3.attention, recurrent_mixer=TokenMixer.SHORT_CONV),
    feed_forward=_SIGMOID_MOE,
    hf_layout=HfLayout(tensor_names.LFM2),
    output_norm_name="token_embd_norm",
)
LFM2_MOE = replace(LFM2, architecture="lfm2moe")
LFM3 = Family(
    architecture="lfm3",
    attention=replace(LFM2.attention, output_gate=Activation.SIGMOID, sliding_window_pattern=2, sliding_rope_base=1e4),
    feed_forward=LLAMA.feed_forward,
    hf_layout=HfLayout(tensor_names.LFM3),
    norm_layout=NormLayout.SANDWICH,
    fallback_norm_layout=("post_attention_norm", NormLayout.PRE_NORM),
)

OLMO2 = replace(
    QWEN2,
    architecture="olmo2",
    attention=replace(_OPTIONAL_WINDOW, qk_norm=False, qk_norm_across_heads=True, sliding_rope_base=5e5),
    hf_layout=HfLayout(tensor_names.GEMMA2),
    norm_layout=NormLayout.BRANCH_OUTPUT,
)
EXAONE = replace(QWEN2, architecture="exaone", hf_layout=HfLayout(tensor_names.EXAONE))
EXAONE4 = replace(OLMO2, architecture="exaone4", attention=replace(_OPTIONAL_WINDOW, rope_in_sliding_layers_only=True))
GLM4 = Family(
    architecture="glm4",
    attention=replace(LLAMA.attention, neox_with_mrope=True),
    feed_forward=FeedForwardSpec(Activation.SILU, GateLayout.FUSED),
    hf_layout=HfLayout(tensor_names.GLM4),
    norm_layout=NormLayout.SANDWICH,
)
STABLELM = replace(
    QWEN2,
    architecture="stablelm",
    fallback_norm_layout=("ffn_norm", NormLayout.PARALLEL),
    use_layer_norm=True,
)

GEMMA = Family(
    architecture="gemma",
    attention=AttentionSpec(PositionEncoding.ROPE_NEOX),
    feed_forward=FeedForwardSpec(Activation.GELU_TANH),
    hf_layout=HfLayout(tensor_names.LLAMA, zero_centered_gamma=True),
    scaled_embedding=True,
)
GEMMA2 = replace(
    GEMMA,
    architecture="gemma2",
    norm_layout=NormLayout.SANDWICH,
    attention=replace(GEMMA.attention, sliding_window_pattern=2, hidden_size_scale_layer_count=46),
    hf_layout=replace(GEMMA.hf_layout, names=tensor_names.GEMMA2),
)
GEMMA3 = replace(
    GEMMA2,
    architecture="gemma3",
    attention=replace(
        GEMMA.attention, qk_norm=True, sliding_window_pattern=6, sliding_rope_base=1e4, hidden_size_scale_layer_count=62
    ),
)
GEMMA_EMBEDDING = replace(GEMMA3, architecture="gemma-embedding", attention=replace(GEMMA3.attention, causal=False))
GEMMA4 = replace(
    GEMMA3,
    architecture="gemma4",
    attention=replace(
        GEMMA3.attention,
        scale=AttentionScale.NONE,
        value_norm=True,
        requires_rope_factors=True,
        hidden_size_scale_layer_count=None,
    ),
    feed_forward=replace(GEMMA.feed_forward, parallel_dense_mlp=True),
    hf_layout=HfLayout(tensor_names.GEMMA4),
)
GEMMA_EMBEDDING2 = replace(
    GEMMA4,
    architecture="gemma-embedding2",
    attention=replace(GEMMA4.attention, causal=False, requires_rope_factors=False),
    hf_layout=HfLayout(tensor_names.GEMMA_EMBEDDING2),
    per_layer_token_embedding=False,
    output_projection=True,
)

PHI2 = Family(
    architecture="phi2",
    attention=AttentionSpec(PositionEncoding.ROPE_NEOX),
    feed_forward=FeedForwardSpec(Activation.GELU_TANH, GateLayout.NONE),
    hf_layout=HfLayout(tensor_names.PHI2),
    norm_layout=NormLayout.PARALLEL,
    use_layer_norm=True,
    requires_norm_biases=True,
)
PHI3 = replace(
    QWEN2,
    architecture="phi3",
    feed_forward=FeedForwardSpec(Activation.SILU, GateLayout.FUSED),
    hf_layout=HfLayout(tensor_names.PHI3),
)

GPT_OSS = Family(
    architecture="gpt-oss",
    attention=AttentionSpec(PositionEncoding.ROPE_NEOX, sinks=True, sliding_window_pattern=2, yarn_truncate=False),
    feed_forward=FeedForwardSpec(Activation.SILU, norm_name="post_attention_norm", swiglu_limit=7.0),
    hf_layout=HfLayout(tensor_names.GPT_OSS),
)

COMMAND_R = replace(
    LLAMA,
    architecture="command-r",
    norm_layout=NormLayout.PARALLEL,
    use_layer_norm=True,
    hf_layout=HfLayout(tensor_names.LLAMA),
)
COHERE2 = replace(
    COMMAND_R,
    architecture="cohere2",
    attention=replace(LLAMA.attention, sliding_window_pattern=4, rope_in_sliding_layers_only=True),
)

MUSE_GLIMMER = replace(
    LLAMA,
    architecture="muse-glimmer",
    attention=replace(COHERE2.attention, qk_norm=True, output_gate=Activation.SIGMOID),
    hf_layout=HfLayout(
        tensor_names.MUSE_GLIMMER, permute_qk=True, zero_centered_gamma=True, plain_norms=("output_norm",)
    ),
    norm_layout=NormLayout.SANDWICH,
    branch_norm_epsilon=1e-8,
    weightless_embedding_norm=True,
)

GPT2 = Family(
    architecture="gpt2",
    attention=AttentionSpec(PositionEncoding.LEARNED),
    feed_forward=FeedForwardSpec(Activation.GELU_TANH, GateLayout.NONE),
    hf_layout=HfLayout(tensor_names.GPT2, transposed=True),
    use_layer_norm=True,
    requires_norm_biases=True,
)
BLOOM = replace(
    GPT2,
    architecture="bloom",
    attention=AttentionSpec(PositionEncoding.ALIBI),
    hf_layout=HfLayout(tensor_names.BLOOM, qkv_interleaved_by_head=True),
    embedding_norm=True,
)
STARCODER = replace(GPT2, architecture="starcoder", hf_layout=HfLayout(tensor_names.GPT2, qkv_interleaved_by_head=True))
STARCODER2 = replace(
    GPT2, architecture="starcoder2", attention=QWEN2.attention, hf_layout=HfLayout(tensor_names.STARCODER2)
)
FALCON = replace(
    PHI2,
    architecture="falcon",
    feed_forward=FeedForwardSpec(Activation.GELU, GateLayout.NONE),
    hf_layout=HfLayout(tensor_names.FALCON, qkv_interleaved_by_head=True),
)
JAIS = replace(
    GPT2,
    architecture="jais",
    attention=AttentionSpec(PositionEncoding.ALIBI, scale=AttentionScale.HEAD_SIZE),
    feed_forward=FeedForwardSpec(Activation.SILU),
    hf_layout=HfLayout(tensor_names.JAIS, transposed=True, folded_scales=True),
)

BERT = Family(
    architecture="bert",
    attention=AttentionSpec(PositionEncoding.LEARNED, causal=False),
    feed_forward=FeedForwardSpec(Activation.GELU, GateLayout.NONE),
    hf_layout=HfLayout(tensor_names.BERT),
    norm_layout=NormLayout.POST_NORM,
    use_layer_norm=True,
    requires_norm_biases=True,
    embedding_norm=True,
)
NOMIC_BERT = replace(
    BERT,
    architecture="nomic-bert",
    attention=AttentionSpec(PositionEncoding.ROPE_NEOX, causal=False),
    feed_forward=FeedForwardSpec(Activation.SILU),
    hf_layout=HfLayout(tensor_names.NOMIC_BERT),
)
MPNET = replace(
    BERT,
    architecture="mpnet",
    attention=replace(BERT.attention, relative_bias=True),
    hf_layout=HfLayout(tensor_names.MPNET),
)
MODERN_BERT = Family(
    architecture="modern-bert",
    attention=replace(NOMIC_BERT.attention, sliding_window_pattern=3, full_attention_first=True, sliding_rope_base=1e4),
    feed_forward=FeedForwardSpec(Activation.GELU, GateLayout.FUSED),
    hf_layout=HfLayout(tensor_names.MODERN_BERT),
    use_layer_norm=True,
    embedding_norm=True,
    omits_first_norm=True,
    classifier_activation="gelu",
    classifier_pools_mean=True,
    classifier_norm=True,
)

FAMILIES = {family.architecture: family for family in list(globals().values()) if isinstance(family, Family)}


def get_family(hparams: HParams) -> Family:
    if hparams.architecture not in FAMILIES:
        raise UnsupportedError(
            f"{hparams.origin}: the architecture {hparams.architecture!r} is not supported. "
            f"Choose a model of one of these: {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[hparams.architecture]
