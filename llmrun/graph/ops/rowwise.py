"""Ops that compute each row from the same row of their inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llmrun.core.tensor import Tensor
from llmrun.graph.buffers import Buffer
from llmrun.graph.ops.base import Array, EvaluationContext, Op


@dataclass(frozen=True, eq=False)
class RMSNorm(Op):
    """out = x / rms(x) * weight + residual, for each head of `head_dim` columns.

    `weight` is as wide as x or as one head.
    """

    x: Buffer
    weight: Tensor
    eps: float
    head_dim: int
    out: Buffer
    residual: Buffer | None = None

    can_write_int8 = True

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        x, *residual = inputs
        return [sum(residual, apply_rms_norm(x, self.weight, self.eps, self.head_dim))]


def apply_rms_norm(x: Array, weight: Tensor, eps: float, head_dim: int) -> Array:
    heads = x.reshape(len(x), -1, head_dim)
    normed = heads / np.sqrt(np.mean(heads * heads, axis=-1, keepdims=True) + eps)
    return np.asarray(normed * weight.dequantize().reshape(-1, head_dim)).reshape(x.shape)


@dataclass(frozen=True, eq=False)
class HiddenStateInput(Op):
    """A draft head's second input: for each token, the hidden state that produced it."""

    out: Buffer

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        assert context.hidden_states is not None
        return [context.hidden_states]


@dataclass(frozen=True, eq=False)
class ArgMax(Op):
    """out = the lowest index of the row's maximum; -1 if that is infinite or the row has a NaN."""

    x: Buffer
    out: Buffer

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        (x,) = inputs
        return [np.where(np.isfinite(x.max(axis=1)), x.argmax(axis=1), -1)[:, None]]


@dataclass(frozen=True, eq=False)
class Quantize(Op):
    """Copy x as int8 groups, where its producer cannot write those itself."""

    x: Buffer
    out: Buffer

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        return inputs


@dataclass(frozen=True, eq=False)
class SelectOutputRows(Op):
    """Gather the rows that need an output. In the interpreter, that is every row."""

    x: Buffer
    out: Buffer

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        return inputs
