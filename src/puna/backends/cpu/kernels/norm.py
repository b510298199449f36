"""RMSNorm and LayerNorm of one row, inlined into other kernels."""

from puna.backends.common.op_configs import NormConfig
from puna.jit import F32, Pointer, Value, Variable, constant, fma, iterate_vectors
from puna.jit.function import get_builder


def apply_norm(
    config: NormConfig | None,
    source: Pointer,
    target: Pointer,
    width: int,
    weight: Pointer,
    bias: Pointer,
    accumulate: bool = False,
) -> None:
    """Normalize `width` floats of `source` into `target`, which may alias it. With no `config`, copy them."""
    if config:
        mean = reduce_sum(source, width) / width if config.is_centered else None
        factor = 1.0 / (reduce_sum(source, width, squared=True, mean=mean) / width + config.epsilon).sqrt()
    for index, lanes in iterate_vectors(width, get_builder().isa.lanes):
        value = source.load(index, lanes)
        if config:
            value = (value if mean is None else value - mean) * factor
            value = value * weight.load(index, lanes) if config.has_weight else value
            value = value + bias.load(index, lanes) if config.has_bias else value
        target[index] = value + target.load(index, lanes) if accumulate else value


def reduce_sum(source: Pointer, width: int, squared: bool = False, mean: Value | None = None) -> Value:
    """Return the sum, or the sum of squares, of `width` floats of `source`, each minus `mean` if that is set."""
    sums: dict[int, Variable[Value]] = {}
    step = 4 * get_builder().isa.lanes  # four accumulator registers hide the latency of an addition
    for lanes in {step if width >= step else 0, width % step} - {0}:
        sums[lanes] = Variable(constant(F32.with_lanes(lanes), 0))
    for index, lanes in iterate_vectors(width, step):
        value = source.load(index, lanes) if mean is None else source.load(index, lanes) - mean
        sums[lanes].value = fma(value, value, sums[lanes].value) if squared else sums[lanes].value + value
    first, *rest = (accumulator.value.sum() for accumulator in sums.values())
    return sum(rest, first)
