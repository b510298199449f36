"""Selects a layer's token mixer: attention or a recurrent block."""

from puna.formats.gguf import keys
from puna.graph.ops import Linear, Norm
from puna.models.builder import GraphBuilder
from puna.models.family import TokenMixer
from puna.models.layers.attention import add_attention
from puna.models.layers.gated_delta_net import add_gated_delta_net
from puna.models.layers.latent_attention import add_latent_attention
from puna.models.layers.mamba2 import add_mamba2
from puna.models.layers.short_conv import add_short_conv

# Each adds a block on `norm(source)`, and returns its output buffer and its output projection.
_BLOCK_BUILDERS = {
    TokenMixer.ATTENTION: add_attention,
    TokenMixer.LATENT_ATTENTION: add_latent_attention,
    TokenMixer.GATED_DELTA_NET: add_gated_delta_net,
    TokenMixer.MAMBA2: add_mamba2,
    TokenMixer.SHORT_CONV: add_short_conv,
}


def add_token_mixer(
    builder: GraphBuilder, layer: int, source: str, norm: Norm | None, target: str, accumulate: bool
) -> None:
    """Add ops for `target (+)= mixer(norm(source))`."""
    attention = builder.family.attention
    mixer = attention.mixer
    if attention.recurrent_mixer and _is_recurrent_layer(builder, layer):
        mixer = attention.recurrent_mixer
    output, projection = _BLOCK_BUILDERS[mixer](builder, layer, source, norm)
    builder.add_ops(Linear(output, ((target, projection),), scale=builder.residual_scale, accumulate=accumulate))


def _is_recurrent_layer(builder: GraphBuilder, layer: int) -> bool:
    if period := builder.family.attention.full_attention_interval:
        return builder.hparams.is_layer_in_pattern(f"{keys.RECURRENT_LAYERS}|full_attention_interval", period, layer)
    return builder.hparams.get_int(keys.HEAD_COUNT_KV, layer=layer, minimum=0) == 0
