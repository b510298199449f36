"""Resolves a model's activation function."""

from puna.errors import UnsupportedError
from puna.graph.ops import Activation
from puna.models.builder import GraphBuilder

ACTIVATION_KEY = "hidden_activation"  # present only if the activation differs from the family's

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "swiglu": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "relu2": Activation.RELU_SQUARED,
    "tanh": Activation.TANH,
    "sigmoid": Activation.SIGMOID,
}


def get_activation(builder: GraphBuilder) -> Activation:
    if ACTIVATION_KEY not in builder.hparams:
        return builder.family.feed_forward.activation
    return parse_activation(builder.hparams.get_string(ACTIVATION_KEY), builder.hparams.origin)


def parse_activation(name: str, origin: str) -> Activation:
    """`name` is as in a transformers config."""
    if name not in _ACTIVATIONS:
        raise UnsupportedError(
            f"{origin}: the activation {name!r} is not supported. Choose a model with one of {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]
