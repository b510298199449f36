"""Builds a vision tower's graph from the metadata and tensors of an mmproj file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from puna.errors import ModelFileError, UnsupportedError
from puna.formats import views
from puna.formats.gguf import keys
from puna.formats.tensor import Tensor
from puna.graph.image_inputs import ImageAttention, ImageInputSpec
from puna.graph.model_graph import HIDDEN
from puna.graph.ops import Attention, Elementwise, Linear, LinearWeight, Norm, Normalize, Rope
from puna.graph.vision import StageInput, Standardize, VisionGraph
from puna.models.builder import get_origin
from puna.models.hparams import HParams
from puna.models.layers.rope import compute_rope_frequencies
from puna.models.vision import config as vision_keys
from puna.models.vision.builder import TowerBuilder
from puna.models.vision.config import VisionConfig, read_vision_config
from puna.models.vision.towers import GEMMA3, GEMMA4, GEMMA4_UNIFIED, PIXTRAL, PositionTable, ResizeMode, VisionRope

POSITION_TABLE = "v.position_embd.weight"
CLASS_EMBEDDING = "v.class_embd"
PATCH_EMBEDDING = "v.patch_embd.weight"
ROW_BREAK_EMBEDDING = "v.token_embd.img_break"  # llama.cpp's copy of a row of the token embedding

ROW_AXIS, COLUMN_AXIS = range(2)  # of a patch's position

_MROPE_ARCHITECTURES = ("qwen2vl", "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp")
_PATCH_NORM_EPSILON = 1e-5
_CAUSAL_GEMMA4_SIZES = (1536, 2560)  # E2B and E4B; llama.cpp's files do not record the attention type


@dataclass(frozen=True, eq=False)
class VisionModel:
    config: VisionConfig
    graph: VisionGraph
    tensors: Mapping[str, Tensor]  # as `graph` names them
    input_spec: ImageInputSpec  # how the text model takes the tower's output


def build_vision_model(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], text_hparams: HParams
) -> VisionModel:
    """Raise a `PunaError` for an unknown tower, a wrong tensor, or a tower of another text model."""
    config = read_vision_config(metadata, get_origin(tensors))
    builder = TowerBuilder(config, metadata, tensors)
    _require_position_table(builder)
    if config.tower.has_encoder:
        _add_encoder(builder, _get_activation_name(builder, metadata), text_hparams.hidden_size)
    else:
        _add_patch_embedder(builder)
    _add_projector(builder, text_hparams)
    builder.ignore_tensors(ROW_BREAK_EMBEDDING)
    builder.require_all_used()
    graph = VisionGraph(tuple(builder.stages), builder.buffer_widths, text_hparams.hidden_size)
    return VisionModel(
        config, graph, builder.graph_tensors, _build_input_spec(builder, text_hparams, graph.output_count - 1)
    )


def _add_encoder(builder: TowerBuilder, activation: str, embedding_size: int) -> None:
    layer_count = _get_layer_count(builder)
    deepstack_count = 0
    pixels = _add_embeddings(builder)
    _add_key_value_store(builder, 0)
    builder.end_stage(StageInput.PIXELS, pixels)
    for layer in range(layer_count):
        _add_layer(builder, layer, activation)
        if layer + 1 < layer_count:
            _add_key_value_store(builder, layer + 1)
        builder.end_stage(is_windowed=_is_windowed(builder, layer))
        if builder.hparams.get_int(vision_keys.DEEPSTACK_LAYERS, 0, layer=layer, minimum=0):
            deepstack_count += 1
            _add_deepstack_merger(builder, layer, deepstack_count, embedding_size)


def _add_patch_embedder(builder: TowerBuilder) -> None:
    """Add the one stage of patches of a tower that has no encoder."""
    hidden_size = builder.hidden_size
    pixel_count = 3 * builder.config.patch_size**2
    pixels = builder.declare_buffer("pixels", pixel_count)
    branch = builder.declare_buffer("branch", hidden_size)
    pixel_norm, patch_norm, position_norm = (
        replace(builder.require_norm(f"v.patch_norm.{index}", width), epsilon=_PATCH_NORM_EPSILON)
        for index, width in enumerate((pixel_count, hidden_size, hidden_size), 1)
    )
    builder.require_tensor("v.patch_embd.bias", hidden_size)
    builder.add_ops(
        Linear(pixels, ((branch, builder.require_linear("v.patch_embd", hidden_size, pixel_count)),), pixel_norm),
        Normalize(branch, HIDDEN, patch_norm, accumulate=True),
        Normalize(HIDDEN, HIDDEN, position_norm),
    )
    builder.end_stage(StageInput.PIXELS, pixels)


def _get_activation_name(builder: TowerBuilder, metadata: Mapping[str, Any]) -> str:
    default = builder.tower.activation
    if metadata.get("clip.use_silu"):
        default = "silu"
    elif metadata.get("clip.use_gelu") and not default.startswith("gelu"):
        default = "gelu"
    return builder.hparams.get_string(vision_keys.ACTIVATION, default)


def _get_layer_count(builder: TowerBuilder) -> int:
    """Return the layers that run. LLaVA takes its features from before the last layer, which most files omit."""
    hparams = builder.hparams
    stored_count = hparams.get_int(keys.BLOCK_COUNT)
    if not hparams.get(vision_keys.FEATURE_LAYERS):
        return stored_count
    layer_count = hparams.get_int(vision_keys.FEATURE_LAYERS, layer=0)
    if hparams.get(vision_keys.FEATURE_LAYERS) != [layer_count] or layer_count > stored_count:
        raise hparams.make_invalid_value_error(vision_keys.FEATURE_LAYERS, f"one layer, at most {stored_count}")
    builder.ignore_tensors(*(name for name in builder.tensors if keys.parse_layer_index(name[2:]) >= layer_count))
    return layer_count


def _is_windowed(builder: TowerBuilder, layer: int) -> bool:
    return builder.tower.has_windows and builder.hparams.is_layer_in_pattern(vision_keys.WINDOW_PATTERN, 8, layer)


def _add_embeddings(builder: TowerBuilder) -> str:
    """Add the patch convolution as a matmul, and return the buffer of pixels."""
    tower = builder.tower
    hidden_size = builder.hidden_size
    patch_size = builder.config.patch_size
    pixels = builder.declare_buffer("pixels", 3 * patch_size**2)
    bias = builder.require_tensor("v.patch_embd.bias", hidden_size) if tower.has_patch_bias else None
    for name in [PATCH_EMBEDDING, *(f"{PATCH_EMBEDDING}.{frame}" for frame in range(1, tower.frame_count))]:
        builder.require_tensor(name, hidden_size, 3, patch_size, patch_size)
        builder.graph_tensors[name] = views.reshape(builder.tensors[name], (hidden_size, 3 * patch_size**2))
        builder.add_ops(Linear(pixels, ((HIDDEN, LinearWeight(name, bias)),), accumulate=True))
        bias = None
    if tower.has_pre_norm:
        builder.add_ops(Normalize(HIDDEN, HIDDEN, builder.require_norm("v.pre_ln")))
    return pixels


def _require_position_table(builder: TowerBuilder) -> None:
    """Validate the tensors that `multimodal.patches` reads."""
    tower = builder.tower
    config = builder.config
    hidden_size = builder.hidden_size
    if tower.has_class_token:
        builder.require_tensor(CLASS_EMBEDDING, hidden_size)
    if tower.position_table is PositionTable.GRID:
        side = config.image_size // config.patch_size
        if not side or side % config.merge_size:
            raise builder.hparams.make_invalid_value_error(vision_keys.IMAGE_SIZE, "a whole number of image tokens")
        builder.require_tensor(POSITION_TABLE, side**2 + tower.has_class_token, hidden_size)
    elif tower.position_table is PositionTable.INTERPOLATED:
        builder.require_tensor(POSITION_TABLE, math.isqrt(builder.get_row_count("v.position_embd")) ** 2, hidden_size)
    elif tower.position_table is PositionTable.PER_AXIS:
        assert tower.resize_mode is ResizeMode.TOKEN_BUDGET
        stored_length = math.prod(builder.get_shape(POSITION_TABLE)[:-1]) // 2
        length = max(stored_length, config.soft_token_count * config.merge_size)
        builder.require_tensor(POSITION_TABLE, 2, length, hidden_size)


def _declare_attention(builder: TowerBuilder, layer: int) -> tuple[Attention, list[LinearWeight]]:
    """Return a layer's whole attention op, and its query, key and value matrices."""
    hparams = builder.hparams
    prefix = f"v.blk.{layer}"
    num_heads = hparams.get_head_count()
    num_kv_heads = hparams.get_kv_head_count()
    # Peers' converters do not record the head size.
    query_size = (
        builder.get_row_count(f"{prefix}.attn_q") if builder.has_weight(f"{prefix}.attn_q") else builder.hidden_size
    )
    head_size = hparams.get_int(vision_keys.HEAD_SIZE, query_size // num_heads)
    sizes = [num_heads * head_size, num_kv_heads * head_size, num_kv_heads * head_size]
    if builder.has_weight(f"{prefix}.attn_qkv"):
        matrices = builder.require_fused_linear(f"{prefix}.attn_qkv", sizes, builder.hidden_size)
    else:
        parts = zip("qkv", sizes, strict=True)
        matrices = [builder.require_linear(f"{prefix}.attn_{part}", size, builder.hidden_size) for part, size in parts]
    op = Attention(
        builder.declare_buffer("query", sizes[0]),
        builder.declare_buffer("key", sizes[1]),
        builder.declare_buffer("value", sizes[2]),
        builder.declare_buffer("attention_output", sizes[0]),
        layer % 2,  # a stage reads one layer's keys while it writes the next layer's
        num_heads,
        num_kv_heads,
        head_size,
        scale=head_size**-0.5,
        rope=_build_rope(builder, head_size),
        causal=False,
        uses_key_spans=True,
    )
    if builder.tower.has_sandwich_norms:
        query_norm, key_norm = (builder.require_norm(f"{prefix}.attn_{part}_norm", head_size) for part in "qk")
        op = replace(op, scale=1.0, query_norm=query_norm, key_norm=key_norm, value_norm=Norm(builder.epsilon))
    return op, matrices


def _build_rope(builder: TowerBuilder, head_size: int) -> Rope | None:
    layout = builder.tower.rope
    if layout is VisionRope.NONE:
        return None
    if head_size % 4:
        raise builder.hparams.make_invalid_value_error(keys.HEAD_COUNT, "such that the head size is a multiple of 4")
    base = builder.hparams.get_positive_float(keys.ROPE_FREQ_BASE, builder.tower.rope_base)
    all_frequencies = compute_rope_frequencies(base, head_size)
    second_frequencies = all_frequencies[1::2] if layout is VisionRope.ALTERNATING else all_frequencies[::2]
    is_per_axis = layout is VisionRope.NEOX_PER_AXIS
    axes = np.repeat((COLUMN_AXIS, ROW_AXIS) if is_per_axis else (ROW_AXIS, COLUMN_AXIS), head_size // 4)
    return Rope(
        (*all_frequencies[::2].tolist(), *second_frequencies.tolist()),
        interleaved=layout is VisionRope.ALTERNATING,
        axes=tuple(axes.tolist()),
        group_count=2 if is_per_axis else 1,
    )


def _add_key_value_store(builder: TowerBuilder, layer: int) -> None:
    op, (_, key_matrix, value_matrix) = _declare_attention(builder, layer)
    assert op.key and op.value
    norm = builder.require_norm(f"v.blk.{layer}.ln1")
    builder.add_linear(HIDDEN, [(op.key, key_matrix), (op.value, value_matrix)], norm)
    builder.add_ops(replace(op, stores_only=True))


def _add_layer(builder: TowerBuilder, layer: int, activation: str) -> None:
    """Add one transformer block, whose keys and values are already stored."""
    prefix = f"v.blk.{layer}"
    hidden_size = builder.hidden_size

    def add_residual(source: str, stem: str, sandwich_norm_stem: str) -> None:
        matrix = builder.require_linear(f"{prefix}.{stem}", hidden_size, builder.buffer_widths[source])
        if builder.tower.has_sandwich_norms:
            branch = builder.declare_buffer("branch", hidden_size)
            builder.add_linear(source, [(branch, matrix)])
            norm = builder.require_norm(f"{prefix}.{sandwich_norm_stem}")
            builder.add_ops(Normalize(branch, HIDDEN, norm, accumulate=True))
        else:
            builder.add_linear(source, [(HIDDEN, matrix)], accumulate=True)

    op, (query_matrix, _, _) = _declare_attention(builder, layer)
    builder.add_linear(HIDDEN, [(op.query, query_matrix)], builder.require_norm(f"{prefix}.ln1"))
    builder.add_ops(replace(op, key=None, value=None))
    add_residual(op.target, "attn_out", "attn_post_norm")
    gate_stem = f"{prefix}.ffn_gate" if builder.tower.is_gated else None
    norm = builder.require_norm(f"{prefix}.ln2")
    add_residual(
        builder.add_activation(HIDDEN, norm, f"{prefix}.ffn_up", activation, gate_stem), "ffn_down", "ffn_post_norm"
    )
    if builder.has_weight(f"{prefix}.out_scale"):
        builder.add_ops(Elementwise(HIDDEN, HIDDEN, scale=builder.read_scalar(f"{prefix}.out_scale.weight")))


def _add_deepstack_merger(builder: TowerBuilder, layer: int, output_index: int, embedding_size: int) -> None:
    prefix = f"v.deepstack.{layer}"
    merged = builder.declare_buffer("merged", builder.hidden_size * builder.config.merge_size**2)
    norm = builder.require_norm(f"{prefix}.norm", builder.buffer_widths[merged])
    output = _add_projection(builder, merged, norm, (f"{prefix}.fc1", f"{prefix}.fc2"), embedding_size)
    builder.end_stage(StageInput.CONCATENATED, merged, output, output_index)


def _add_projector(builder: TowerBuilder, text_hparams: HParams) -> None:
    """Add the stages that merge each image token's patches, and project them to the text model's hidden size."""
    tower = builder.tower
    hidden_size = builder.hidden_size
    merge_size = builder.config.merge_size
    has_patch_merger = tower is PIXTRAL and merge_size > 1
    if tower.has_post_norm or has_patch_merger:
        post_norm = builder.require_norm("mm.input_norm" if has_patch_merger else "v.post_ln")
        builder.add_ops(Normalize(HIDDEN, HIDDEN, post_norm))
        builder.end_stage()
    merged_size = hidden_size if tower.merge is StageInput.AVERAGED else hidden_size * merge_size**2
    merged = source = builder.declare_buffer("merged", merged_size)
    norm = None
    if has_patch_merger:
        source = builder.declare_buffer("branch", hidden_size)
        builder.add_linear(merged, [(source, builder.require_linear("mm.patch_merger", hidden_size, merged_size))])
    elif tower is GEMMA3:
        norm = Norm(builder.epsilon, builder.require_tensor("mm.soft_emb_norm.weight", hidden_size))
        name = f"{tower.projector[0]}.weight"
        builder.get_shape(name)
        builder.graph_tensors[name] = views.transpose(builder.tensors[name])
    elif tower is GEMMA4:
        builder.add_ops(Elementwise(merged, merged, scale=hidden_size**0.5))
        if "v.std_bias" in builder.tensors:
            bias, scale = (builder.require_tensor(f"v.std_{part}", hidden_size) for part in ("bias", "scale"))
            builder.add_ops(Standardize(merged, merged, bias, scale))
        norm = Norm(builder.epsilon)
    elif tower is GEMMA4_UNIFIED:
        norm = Norm(builder.epsilon)
    embedding_size = builder.get_row_count(tower.projector[-1])
    if embedding_size != text_hparams.hidden_size:
        raise _make_mismatch_error(
            builder, text_hparams, f"outputs {embedding_size} values per token, not {text_hparams.hidden_size}"
        )
    output = _add_projection(builder, source, norm, tower.projector, embedding_size)
    builder.end_stage(tower.merge, merged, output, output_index=0)


def _add_projection(
    builder: TowerBuilder, source: str, norm: Norm | None, stems: tuple[str, ...], embedding_size: int
) -> str:
    """Add one matmul, or two with an activation between them. Return the output buffer."""
    if len(stems) > 1:
        activation = builder.hparams.get_string(vision_keys.PROJECTOR_ACTIVATION, "gelu")
        source = builder.add_activation(source, norm, stems[0], activation)
        norm = None
    output = builder.declare_buffer("embeddings", embedding_size)
    matrix = builder.require_linear(stems[-1], embedding_size, builder.buffer_widths[source])
    builder.add_linear(source, [(output, matrix)], norm)
    return output


def _build_input_spec(builder: TowerBuilder, text_hparams: HParams, deepstack_count: int) -> ImageInputSpec:
    tower = builder.tower
    if deepstack_count >= text_hparams.layer_count:
        raise _make_mismatch_error(builder, text_hparams, f"has {deepstack_count} deepstack outputs")
    # Granite would also scale the tower's output.
    lacks_mrope = tower.uses_mrope and text_hparams.architecture not in _MROPE_ARCHITECTURES
    if lacks_mrope or text_hparams.get_float("embedding_scale", 0.0) not in (0.0, 1.0):
        raise UnsupportedError(
            f"{builder.hparams.origin}: a {tower.projector_type} projector is not supported with a text model of the "
            f"architecture {text_hparams.architecture!r}. Send only text, or choose another model."
        )
    sections: tuple[int, ...] | None = None
    if tower.uses_mrope:
        sections = (24, 20, 20) if tower.is_mrope_interleaved else (16, 24, 24)
        key = keys.ROPE_DIMENSION_SECTIONS
        if key in text_hparams:
            sections = tuple(text_hparams.get_int(key, layer=axis, minimum=0) for axis in range(3))
    is_causal_by_default = tower is GEMMA4 and text_hparams.hidden_size in _CAUSAL_GEMMA4_SIZES
    is_bidirectional = builder.hparams.get(vision_keys.IS_BIDIRECTIONAL, not is_causal_by_default)
    return ImageInputSpec(
        deepstack_count=deepstack_count,
        mrope_sections=sections,
        is_mrope_interleaved=tower.is_mrope_interleaved,
        attention=tower.text_attention if is_bidirectional else ImageAttention.CAUSAL,
        uses_pad_token=tower in (GEMMA4, GEMMA4_UNIFIED),
    )


def _make_mismatch_error(builder: TowerBuilder, text_hparams: HParams, cause: str) -> ModelFileError:
    return ModelFileError(
        f"{builder.hparams.origin}: this vision projector {cause}, so it does not belong to {text_hparams.origin}. "
        "Use the mmproj file that was published with that model."
    )
