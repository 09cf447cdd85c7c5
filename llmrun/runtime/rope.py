"""RoPE's cosines and sines, from IEEE arithmetic alone: libm's and numpy's differ by machine."""

import math
from decimal import Context, Decimal
from functools import cache

import numpy as np
from numpy.typing import NDArray

from llmrun.core.config import RopeConfig

_TAYLOR_TERM_COUNT = 11  # float32 needs no more for angles up to pi


@cache
def _compute_frequencies(rope: RopeConfig) -> NDArray[np.float64]:
    """Return each pair's frequency, in revolutions per position."""
    context = Context(prec=20)
    log_theta = context.ln(Decimal(rope.theta))
    exponents = (
        context.divide(context.multiply(log_theta, -i), rope.dims) for i in range(0, rope.dims, 2)
    )
    frequencies = np.array([float(context.exp(exponent)) for exponent in exponents])
    frequencies /= rope.freq_factors or 1.0
    frequencies /= math.tau
    return frequencies


def compute_cos_sin(rope: RopeConfig, start: int, stop: int, width: int) -> NDArray[np.float32]:
    """Return [position, (cos, sin), width]. A head x becomes x * cos + swap_halves(x) * sin."""
    revolutions = (np.arange(start, stop)[:, None] + rope.position_offset) * _compute_frequencies(
        rope
    )
    angles = (revolutions - np.rint(revolutions)) * math.tau
    squares, cos, sin = angles * angles, np.zeros_like(angles), np.zeros_like(angles)
    for term in reversed(range(_TAYLOR_TERM_COUNT)):
        cos = 1 / math.factorial(2 * term) - cos * squares
        sin = 1 / math.factorial(2 * term + 1) - sin * squares
    cos, sin = cos * rope.attention_factor, sin * angles * rope.attention_factor
    table = np.zeros((stop - start, 2, width), np.float32)
    table[:, 0, : rope.dims] = np.hstack([cos, cos])
    table[:, 1, : rope.dims] = np.hstack([-sin, sin])
    return table
