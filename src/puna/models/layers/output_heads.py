"""Output heads: the LM head, pooling for embeddings, and the reranker's classifier. Each returns its output buffer."""

from puna.errors import ModelFileError, UnsupportedError
from puna.formats.gguf import keys
from puna.graph.model_graph import HIDDEN, Task
from puna.graph.ops import Activation, Elementwise, GatedActivation, Linear, LinearWeight, Norm, Normalize, Pool
from puna.models.builder import GraphBuilder
from puna.models.layers.activation import parse_activation
from puna.models.task import PoolingType, get_pooling_type, is_causal

POOLING_STEPS_KEY = "pooling_steps"  # the steps after pooling, in order: "dense", "normalize" or an activation
FIRST_DENSE_INDEX = 2  # in sentence-transformers, module 0 is the encoder and module 1 the pooling

_POOLER_PREFIXES = (keys.CLS_WEIGHT, "cls.bias", "cls.norm.")  # of the tensors that only a classifier reads
_POOL_METHODS = {PoolingType.FIRST: Pool.Method.FIRST, PoolingType.LAST: Pool.Method.LAST}


def add_lm_head(builder: GraphBuilder, norm: Norm | None) -> str:
    vocab_size = builder.get_shape(keys.TOKEN_EMBD_WEIGHT)[0]
    stem = "output" if builder.has_weight("output") else "token_embd"
    matrix = builder.require_linear(stem, vocab_size, builder.hidden_size)
    target = builder.declare_buffer("logits", vocab_size)
    _add_token_logits(builder, HIDDEN, target, matrix, norm)
    return target


def _add_token_logits(builder: GraphBuilder, source: str, target: str, matrix: LinearWeight, norm: Norm | None) -> None:
    """Apply `matrix`, which is the LM head or some of its rows, with the model's logit scale and softcap."""
    hparams = builder.hparams
    scale = hparams.get_float("logit_scale", 0.0) or 1.0
    if builder.family.logit_scale_divides:
        scale = 1 / scale
    builder.add_ops(Linear(source, ((target, matrix),), norm, scale))
    if softcap := hparams.get_float("final_logit_softcapping", 0.0):
        builder.add_ops(Elementwise(target, target, Activation.TANH, inner_scale=1 / softcap, scale=softcap))


def add_embedding_head(builder: GraphBuilder, norm: Norm | None) -> str:
    hparams = builder.hparams
    current = _add_pooling(builder, norm, _POOL_METHODS.get(get_pooling_type(hparams), Pool.Method.MEAN))
    builder.ignore_tensors(*(name for name in builder.tensors if name.startswith(_POOLER_PREFIXES)))
    if builder.family.output_projection:
        output_size = hparams.get_int(keys.EMBEDDING_LENGTH_OUT)
        projected = builder.declare_buffer("projected", output_size)
        projection = builder.require_linear("output", output_size, builder.hidden_size)
        builder.add_ops(Linear(current, ((projected, projection),)))
        current = projected
    dense_stems = (f"dense_{FIRST_DENSE_INDEX}", f"dense_{FIRST_DENSE_INDEX + 1}")
    default_steps = ["dense" for stem in dense_stems if builder.has_weight(stem)]
    default_steps += ["normalize"] if hparams.get("normalize_embeddings") else []
    dense_index = FIRST_DENSE_INDEX
    for step in hparams.get_string_list(POOLING_STEPS_KEY) or default_steps:
        width = builder.buffer_widths[current]
        if step == "dense":
            stem = f"dense_{dense_index}"
            output_size = builder.get_shape(f"{stem}.weight")[0]
            target = builder.declare_buffer(stem, output_size)
            builder.add_ops(Linear(current, ((target, builder.require_linear(stem, output_size, width)),)))
            current = target
            dense_index += 1
        elif step == "normalize":
            # L2 normalization is an RMSNorm divided by sqrt(width).
            builder.add_ops(Normalize(current, current, Norm(epsilon=1e-24)))
            builder.add_ops(Elementwise(current, current, scale=width**-0.5))
        else:
            builder.add_ops(Elementwise(current, current, parse_activation(step, hparams.origin)))
    return current


def add_rerank_head(builder: GraphBuilder, norm: Norm | None) -> str:
    origin = builder.hparams.origin
    hidden_size = builder.hidden_size
    causal = is_causal(builder.hparams)
    shape = builder.get_shape(keys.CLS_OUTPUT_WEIGHT) if builder.has_weight("cls.output") else (hidden_size,)
    label_count = shape[0] if len(shape) > 1 else 1
    if label_count > 2:
        raise UnsupportedError(
            f"{origin}: this is a classifier with {label_count} labels, and a reranker has one or two. "
            "Choose another model."
        )
    current = _add_pooling(builder, norm, Pool.Method.LAST) if causal else _add_pooler(builder, norm)
    target = builder.declare_buffer("score", 1)
    if label_count == 1:
        _add_label_logit(builder, current, target, builder.require_linear("cls.output", 1, hidden_size))
        return target
    # Output the difference of the two logits: its sigmoid equals the softmax probability of the positive label.
    negative, positive = builder.require_fused_linear("cls.output", [1, 1], hidden_size)
    if builder.hparams.get_string_list(keys.CLASSIFIER_OUTPUT_LABELS)[:1] == ["yes"]:
        negative, positive = positive, negative
    negative_logit = builder.declare_buffer("negative_logit", 1)
    _add_label_logit(builder, current, target, positive)
    _add_label_logit(builder, current, negative_logit, negative)
    builder.add_ops(Elementwise(negative_logit, target, scale=-1.0, accumulate=True))
    return target


def _add_pooler(builder: GraphBuilder, norm: Norm | None) -> str:
    """Add an encoder's pooling, and the dense layer that precedes its classifier."""
    hparams = builder.hparams
    family = builder.family
    if not (builder.has_weight("cls") and builder.has_weight("cls.output")):
        raise ModelFileError(
            f"{hparams.origin}: this reranker's pooler is missing, so its scores would be incorrect. "
            "llama.cpp's converter drops the pooler; run or convert the model's original directory with puna."
        )
    default_pooling = PoolingType.MEAN if family.classifier_pools_mean else PoolingType.FIRST
    pools_mean = hparams.get_int(keys.CLASSIFIER_POOLING_TYPE, default_pooling) == PoolingType.MEAN
    pooled = _add_pooling(builder, norm, Pool.Method.MEAN if pools_mean else Pool.Method.FIRST)
    dense = builder.require_linear("cls", builder.hidden_size, builder.hidden_size)
    activation_name = hparams.get_string(keys.CLASSIFIER_ACTIVATION, family.classifier_activation)
    target = builder.declare_buffer("classified", builder.hidden_size)
    builder.add_ops(GatedActivation(pooled, target, dense, parse_activation(activation_name, hparams.origin)))
    if family.classifier_norm:
        builder.add_ops(Normalize(target, target, builder.require_norm("cls.norm")))
    return target


def _add_label_logit(builder: GraphBuilder, source: str, target: str, matrix: LinearWeight) -> None:
    if builder.hparams.get(keys.CLASSIFIER_IS_LM_HEAD):
        _add_token_logits(builder, source, target, matrix, None)
    else:
        builder.add_ops(Linear(source, ((target, matrix),)))


def _add_pooling(builder: GraphBuilder, norm: Norm | None, method: Pool.Method) -> str:
    builder.ignore_tensors(keys.OUTPUT_WEIGHT, keys.OUTPUT_BIAS)
    if norm:
        builder.add_ops(Normalize(HIDDEN, HIDDEN, norm))
    pooled = builder.declare_buffer("pooled", builder.hidden_size)
    builder.add_ops(Pool(HIDDEN, pooled, method))
    return pooled


HEAD_BUILDERS = {Task.GENERATE: add_lm_head, Task.EMBED: add_embedding_head, Task.RANK: add_rerank_head}
