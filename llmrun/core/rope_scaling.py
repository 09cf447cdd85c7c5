"""RoPE scaling types. Each reduces to a frequency divisor per pair and one attention factor.

The arithmetic is decimal, because libm's logarithms and powers differ between machines.
"""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from decimal import Context, Decimal, localcontext
from typing import Any, ClassVar

import numpy as np

_TAU = Decimal("6.283185307179586476925286766559")


def round_to_float32(value: Any) -> float:
    """Constants are rounded as GGUF stores them, so that all formats are bitwise identical."""
    with np.errstate(over="ignore"):
        return float(np.float32(float(value)))


@dataclass(frozen=True)
class LinearScaling:
    name: ClassVar[str] = "linear"
    attention_factor: ClassVar[float] = 1.0

    factor: float

    def compute_freq_factors(self, dims: int, theta: float) -> tuple[float, ...]:
        return (self.factor,) * (dims // 2)


@dataclass(frozen=True)
class FreqFactorScaling:
    """An explicit divisor for each pair, which is how GGUF stores Llama 3's scaling."""

    name: ClassVar[str] = "divisors"
    attention_factor: ClassVar[float] = 1.0

    freq_factors: tuple[float, ...]

    @classmethod
    def from_llama3(
        cls, dims: int, theta: float, factor: float, low: float, high: float, original_context: int
    ) -> "FreqFactorScaling":
        """Like YaRN, but the ramp is linear in a pair's rotation count, from `low` to `high`."""
        with _use_high_precision():
            step = (-2 * Decimal(theta).ln() / dims).exp()
            rotation_counts = [original_context * step**i / _TAU for i in range(dims // 2)]
            width = Decimal(high) - Decimal(low)
            ramp = [(Decimal(high) - count) / width for count in rotation_counts]
            return cls(tuple(_interpolate_freq_factor(weight, factor) for weight in ramp))

    def compute_freq_factors(self, dims: int, theta: float) -> tuple[float, ...]:
        return self.freq_factors


@dataclass(frozen=True)
class YarnScaling:
    """Divides by `factor` the frequencies with under `beta_slow` rotations in `original_context`.

    Those with over `beta_fast` rotations are unchanged, and a linear ramp joins the two ranges.
    """

    name: ClassVar[str] = "yarn"

    factor: float
    original_context: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    attention_factor: float

    def compute_freq_factors(self, dims: int, theta: float) -> tuple[float, ...]:
        def find_pair_index(rotation_count: float) -> Decimal:
            wavelength = self.original_context / Decimal(rotation_count)
            return dims * (wavelength / _TAU).ln() / (2 * Decimal(theta).ln())

        with _use_high_precision():
            low, high = find_pair_index(self.beta_fast), find_pair_index(self.beta_slow)
            if self.truncate:
                low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
            low, high = max(low, Decimal(0)), min(high, Decimal(dims - 1))
            width = high - low or Decimal("0.001")
            ramp = [(i - low) / width for i in range(dims // 2)]
            return tuple(_interpolate_freq_factor(weight, self.factor) for weight in ramp)


@dataclass(frozen=True)
class LongRopeScaling:
    """`long_factors` replace `short_factors` if the context exceeds `original_context`.

    The choice is made at load, not for each sequence, so that cached keys stay valid.
    """

    name: ClassVar[str] = "longrope"

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_context: int
    attention_factor: float

    def compute_freq_factors(self, dims: int, theta: float) -> tuple[float, ...]:
        return self.short_factors


RopeScaling = LinearScaling | FreqFactorScaling | YarnScaling | LongRopeScaling


def compute_yarn_attention_factor(factor: float, mscale: float = 1.0) -> float:
    with _use_high_precision():
        return round_to_float32(1 + Decimal(mscale) * Decimal(max(factor, 1)).ln() / 10)


def compute_longrope_attention_factor(factor: float, original_context: int) -> float:
    with _use_high_precision():
        log_ratio = Decimal(max(factor, 1)).ln() / Decimal(original_context).ln()
        return round_to_float32((1 + log_ratio).sqrt())


def _interpolate_freq_factor(weight: Decimal, factor: float) -> float:
    """Return the divisor that moves a frequency f toward f / `factor` by `weight` in [0, 1]."""
    weight = min(max(weight, Decimal(0)), Decimal(1))
    return round_to_float32(1 / (1 - weight + weight / Decimal(factor)))


def _use_high_precision() -> AbstractContextManager[Context]:
    return localcontext(Context(prec=30))
