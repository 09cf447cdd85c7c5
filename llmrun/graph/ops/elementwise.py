"""Ops that compute or copy each element on its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Context

import numpy as np

from llmrun.core.config import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation
from llmrun.core.quant_types import GROUP_SIZE
from llmrun.graph.buffers import Buffer
from llmrun.graph.ops.base import Array, EvaluationContext, Op, Partitioner


def compute_sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def apply_activation(activation: Activation | None, x: Array, up: Array | float = 1.0) -> Array:
    """Return activation(x) * up. The clamped variant also transforms `up`."""
    if activation == "clamped_swiglu":
        x, up = np.minimum(x, SWIGLU_LIMIT), np.clip(up, -SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
        x = x * compute_sigmoid(SWIGLU_ALPHA * x)
    elif activation == "gelu":
        x = x * compute_sigmoid(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x))
    elif activation == "silu":
        x = x * compute_sigmoid(x)
    elif activation == "sigmoid":
        x = compute_sigmoid(x)
    elif activation == "relu2":
        x = np.square(np.maximum(x, 0))
    return np.asarray(x * up)


@dataclass(frozen=True, eq=False)
class Add(Op):
    x: Buffer
    y: Buffer
    out: Buffer

    can_write_int8 = True

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        x, y = inputs
        return [x + y]


@dataclass(frozen=True, eq=False)
class Activate(Op):
    """out = activation(x) * up, where either may be absent. An x of width 1 is broadcast."""

    x: Buffer
    activation: Activation | None
    up: Buffer | None
    out: Buffer

    can_write_int8 = True

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        return [apply_activation(self.activation, *inputs)]


@dataclass(frozen=True, eq=False)
class Scale(Op):
    x: Buffer
    factor: float
    out: Buffer

    can_write_int8 = True

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        return [inputs[0] * self.factor]


@dataclass(frozen=True, eq=False)
class ScaleByPosition(Op):
    """out = x * (1 + beta * ln(1 + position // period)): attention temperature tuning."""

    x: Buffer
    beta: float
    period: int
    out: Buffer

    def compute_factors(self, start: int, stop: int) -> Array:
        """Decimal's logarithm, unlike libm's, is the same on every machine."""
        counts, indices = np.unique(np.arange(start, stop) // self.period, return_inverse=True)
        logarithms = np.array([float(Context(prec=20).ln(1 + int(count))) for count in counts])
        return np.asarray(1 + self.beta * logarithms[indices, None])

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        return [inputs[0] * self.compute_factors(0, len(context.token_ids))]


@dataclass(frozen=True, eq=False)
class SoftCap(Op):
    """out = cap * tanh(x / cap)."""

    x: Buffer
    cap: float
    out: Buffer

    @property
    def in_place_input(self) -> Buffer:
        return self.x

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        return [self.cap * np.tanh(inputs[0] / self.cap)]

    def shard(self, partitioner: Partitioner) -> None:
        x, out = partitioner.get_shard(self.x), partitioner.write_shard(self.out)
        partitioner.emit(replace(self, x=x, out=out))


@dataclass(frozen=True, eq=False)
class SliceColumns(Op):
    """out = as many columns of x as it has, from `start` on."""

    x: Buffer
    start: int
    out: Buffer

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_multiple(GROUP_SIZE, start=self.start, width=self.out.width)

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        return [inputs[0][:, self.start :][:, : self.out.width]]


@dataclass(frozen=True, eq=False)
class Concatenate(Op):
    """out = the columns of each part in turn."""

    parts: tuple[Buffer, ...]
    out: Buffer

    can_write_int8 = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for part in self.parts[:-1]:
            self.require_multiple(GROUP_SIZE, width=part.width)

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        return [np.hstack(inputs)]
