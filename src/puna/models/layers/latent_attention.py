"""Multi-head latent attention (MLA), which caches one low-rank vector per token instead of each head's key and value.

The key's up-projection is applied to the query, and the value's to the output, so the cache is never expanded.
"""

from puna.errors import UnsupportedError
from puna.formats.gguf import keys
from puna.graph.attention_ops import HeadwiseLinear, LatentAttention
from puna.graph.ops import Linear, LinearWeight, Norm, Normalize, StridedSlice
from puna.models.builder import GraphBuilder
from puna.models.layers.rope import compute_yarn_mscale, get_mscale_all_dim, require_rope
from puna.models.task import is_causal


def add_latent_attention(builder: GraphBuilder, layer: int, source: str, norm: Norm | None) -> tuple[str, LinearWeight]:
    """Add MLA on `norm(source)`. Return its output buffer and the output projection, which the caller applies."""
    hparams = builder.hparams
    if not is_causal(hparams):
        raise UnsupportedError(
            f"{hparams.origin}: a bidirectional {hparams.architecture} model is not supported, because puna "
            "implements only causal latent attention. Choose another model."
        )
    prefix = keys.format_layer_name(layer)
    hidden_size = builder.hidden_size
    num_heads = hparams.get_head_count(layer)
    latent_size = hparams.get_int(keys.KV_LORA_RANK)
    rope_size = hparams.get_int(keys.ROPE_DIMENSION_COUNT)
    key_size = hparams.get_int(keys.KEY_LENGTH_MLA, minimum=rope_size + 1)
    value_size = hparams.get_int(keys.VALUE_LENGTH_MLA)
    unrotated_size = key_size - rope_size

    query = builder.declare_buffer("query", num_heads * key_size)
    latent_query = builder.declare_buffer("latent_query", num_heads * latent_size)
    rope_query = builder.declare_buffer("rope_query", num_heads * rope_size)
    latent = builder.declare_buffer("latent", latent_size)
    rope_key = builder.declare_buffer("rope_key", rope_size)
    latent_output = builder.declare_buffer("latent_output", num_heads * latent_size)
    output = builder.declare_buffer("attention_output", num_heads * value_size)

    kv_matrices = builder.require_fused_linear(f"{prefix}.attn_kv_a_mqa", [latent_size, rope_size], hidden_size)
    kv_outputs = tuple(zip((latent, rope_key), kv_matrices, strict=True))
    if query_rank := hparams.get_int(keys.Q_LORA_RANK, 0, minimum=0):
        low_rank_query = builder.declare_buffer("low_rank_query", query_rank)
        down = builder.require_linear(f"{prefix}.attn_q_a", query_rank, hidden_size)
        up = builder.require_linear(f"{prefix}.attn_q_b", num_heads * key_size, query_rank)
        builder.add_ops(
            Linear(source, ((low_rank_query, down), *kv_outputs), norm),
            Linear(low_rank_query, ((query, up),), builder.require_norm(f"{prefix}.attn_q_a_norm", query_rank)),
        )
    else:
        matrix = builder.require_linear(f"{prefix}.attn_q", num_heads * key_size, hidden_size)
        builder.add_ops(Linear(source, ((query, matrix), *kv_outputs), norm))

    key_up = builder.require_tensor(f"{prefix}.attn_k_b.weight", num_heads, latent_size, unrotated_size)
    value_up = builder.require_tensor(f"{prefix}.attn_v_b.weight", num_heads, value_size, latent_size)
    mscale = compute_yarn_mscale(hparams.get_float(keys.ROPE_SCALING_FACTOR, 1.0), get_mscale_all_dim(builder))
    builder.add_ops(
        Normalize(latent, latent, builder.require_norm(f"{prefix}.attn_kv_a_norm", latent_size)),
        StridedSlice(query, rope_query, start=unrotated_size, size=rope_size, stride=key_size),
        HeadwiseLinear(query, latent_query, LinearWeight(key_up)),
        LatentAttention(
            latent_query,
            rope_query,
            latent,
            rope_key,
            latent_output,
            builder.count_kv_caches(),
            num_heads,
            latent_size,
            scale=mscale**2 * key_size**-0.5,
            rope=require_rope(builder, layer, rope_size),
        ),
        HeadwiseLinear(latent_output, output, LinearWeight(value_up)),
    )
    return output, builder.require_linear(f"{prefix}.attn_output", hidden_size, num_heads * value_size)
