"""Float functions built from IEEE operations alone, so that they are the same on every device."""

from llmrun.compiler.values import (
    F32, I32, Value, broadcast, constant, fma, maximum, minimum, reduce_lanes, where,
)  # fmt: skip
from llmrun.core.config import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation
from llmrun.core.quant_types import GROUP_SIZE

LOG2_E = 1.4426950408889634
ROUNDING_BIAS = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
ROUNDING_BIAS_BITS = 0x4B400000
# 2**f for |f| <= 1/2, highest power first, with a relative error under 3e-6.
_EXP2_SERIES = (0.009582853, 0.05590642, 0.24024099, 0.69312420, 1.0)


def zeros(lanes: int = GROUP_SIZE) -> Value:
    return constant(0.0, F32, lanes)


def round_to_int(x: Value, factor: Value | float = 1.0) -> Value:
    """The int32 nearest to x * factor, which must be below 2**22; ties go to even."""
    return fma(x, factor, ROUNDING_BIAS).view(I32) - ROUNDING_BIAS_BITS


def compute_absmax(x: Value) -> Value:
    """Compares bit patterns, in which NaN is the largest value, so a NaN propagates."""
    return reduce_lanes(x.view(I32) & 0x7FFFFFFF, maximum).view(F32)


def exp2(x: Value) -> Value:
    """2**x for x < 127, and exactly zero from -127 down, so masked terms add nothing."""
    x = maximum(x, -127.0)
    rounded = x + ROUNDING_BIAS
    fraction = x - (rounded - ROUNDING_BIAS)
    series = constant(_EXP2_SERIES[0], F32)
    for coefficient in _EXP2_SERIES[1:]:
        series = fma(series, fraction, coefficient)
    return (series.view(I32) + (rounded.view(I32) << 23)).view(F32)


def _one_plus_exp(x: Value, factor: float) -> Value:
    return exp2(minimum(x * (factor * LOG2_E), 100.0)) + 1.0


def exp(x: Value) -> Value:
    return exp2(x * LOG2_E)


def sigmoid(x: Value) -> Value:
    return 1.0 / _one_plus_exp(x, -1.0)


def softplus(x: Value) -> Value:
    """ln(1 + e**x) = max(x, 0) + 2 atanh(t / (2 + t)), where t = e**-|x|."""
    t = exp(minimum(x, 0.0 - x))
    z, series = t / (t + 2.0), constant(2 / 13, F32)
    for power in range(11, 0, -2):
        series = fma(series, z * z, 2 / power)
    return fma(series, z, where(x < 0.0, 0.0, x))


def apply_activation(activation: Activation | None, x: Value, up: Value | float = 1.0) -> Value:
    """Return activation(x) * up. A NaN in either propagates."""
    if activation == "silu":
        return x * up / _one_plus_exp(x, -1.0)
    if activation == "gelu":
        return x * up / _one_plus_exp(fma(x * x, 0.044715, 1.0) * x, -2 * 0.7978845608028654)
    if activation == "clamped_swiglu":
        x, up = broadcast(x, up)
        x, up = (where(y > SWIGLU_LIMIT, SWIGLU_LIMIT, y) for y in (x, up))
        up = where(up < -SWIGLU_LIMIT, -SWIGLU_LIMIT, up) + 1.0
        return x * up / _one_plus_exp(x, -SWIGLU_ALPHA)
    if activation == "sigmoid":
        return (x - x + up) / _one_plus_exp(x, -1.0)
    return where(x < 0.0, 0.0, x * x) * up if activation == "relu2" else x * up


def tanh(x: Value) -> Value:
    return 1.0 - 2.0 / _one_plus_exp(x, 2.0)
