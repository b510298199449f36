"""The recurrent ops of short-convolution and Mamba2 layers."""

from dataclasses import dataclass

from puna.graph.ops import Activation, Op
from puna.graph.state import RecurrentStateSpec


@dataclass(frozen=True)
class CausalConv(Op):
    """target = activation(conv(source) + bias): a depthwise convolution over each token and earlier ones.

    `weight` has shape (channel_count, kernel_size), and its last tap multiplies the token itself.
    """

    source: str
    target: str
    state_index: int
    channel_count: int
    kernel_size: int
    weight: str
    bias: str | None = None
    activation: Activation = Activation.IDENTITY
    dilation: int = 1

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.source,)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)

    @property
    def state_spec(self) -> RecurrentStateSpec:
        history_length = (self.kernel_size - 1) * self.dilation
        return RecurrentStateSpec(self.state_index, history_length * self.channel_count, matrix_state_size=0)


@dataclass(frozen=True)
class SelectiveScan(Op):
    """Mamba2's state space model, with one (state_size, head_size) matrix S per head.

    `source` holds x for each head, then B and then C for each group of consecutive heads. For each token:

        dt = softplus(time_step + time_step_bias)
        S = exp(decay_rate * dt) * S + outer(B, dt * x)
        target = C @ S + skip_weight * x
    """

    source: str
    time_step: str
    target: str
    state_index: int
    num_heads: int
    head_size: int
    group_count: int
    state_size: int
    decay_rate: str
    time_step_bias: str
    skip_weight: str

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.source, self.time_step)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)

    @property
    def state_spec(self) -> RecurrentStateSpec:
        return RecurrentStateSpec(self.state_index, 0, self.num_heads * self.state_size * self.head_size)
