"""Mixture of experts: routing, and the two matmuls of the selected experts.

A row's selected experts are its slots, in ascending order of expert id. Between the matmuls, a row
holds every slot's hidden values as [group of 32 columns][slot][column], so that a range of groups
is one rank's part of all experts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from llmrun.core.config import Activation
from llmrun.core.errors import Error
from llmrun.core.quant_types import GROUP_SIZE
from llmrun.core.tensor import Tensor
from llmrun.graph.buffers import Buffer
from llmrun.graph.ops.base import Array, Cost, EvaluationContext, Linear, Op, Partitioner
from llmrun.graph.ops.elementwise import apply_activation, compute_sigmoid
from llmrun.graph.ops.matmul import apply_linear

MAX_TOP_K = GROUP_SIZE  # a row's slots are the lanes of one group
_ROWS_PER_EXPERT = 48  # in a prefill step: then arithmetic takes longer than reading the weights


@dataclass(frozen=True)
class RoutingConfig:
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # divide the selected scores by their sum plus `norm_eps`
    norm_eps: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class RouteToExperts(Op):
    """outs = (expert ids, weights) of the `top_k` highest scores. Ties go to the lowest id.

    `selection_bias` is added to sigmoid scores for the selection only. `expert_scales` multiplies
    each expert's weight.
    """

    logits: Buffer
    config: RoutingConfig
    selection_bias: Tensor | None
    expert_scales: Tensor | None
    outs: tuple[Buffer, Buffer]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.config.top_k <= (limit := min(MAX_TOP_K, self.logits.width)):
            raise Error(f"a token must use 1 to {limit} experts, got {self.config.top_k}")
        if self.selection_bias and self.config.scoring == "softmax":
            raise Error("softmax routing with a selection bias is not supported")

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        (logits,), config = inputs, self.config
        if config.scoring == "sigmoid":
            scores = compute_sigmoid(logits)
        else:
            scores = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        keys = scores + self.selection_bias.dequantize() if self.selection_bias else logits
        expert_ids = np.sort(np.argsort(-keys, kind="stable")[:, : config.top_k])
        weights = np.take_along_axis(scores, expert_ids, axis=1)
        if config.normalize:
            weights /= weights.sum(axis=1, keepdims=True) + config.norm_eps
        if self.expert_scales:
            weights *= self.expert_scales.dequantize()[0, expert_ids]
        return [expert_ids, weights * config.scale]


@dataclass(frozen=True, eq=False)
class ExpertMatMul(Op):
    """Each of its `linears` has a weight [expert, output, input] and any bias [expert, output]."""

    x: Buffer
    expert_ids: Buffer
    linears: tuple[Linear, ...]

    reads_int8 = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _, row_count, column_count = self.linears[0].weight.shape
        self.require_multiple(GROUP_SIZE, rows=row_count, columns=column_count)

    @property
    def expert_count(self) -> int:
        return self.linears[0].weight.shape[0]

    @property
    def top_k(self) -> int:
        return self.expert_ids.width

    @property
    def preferred_batch_tokens(self) -> int:
        return _ROWS_PER_EXPERT * self.expert_count // self.top_k

    @property
    def matrices(self) -> Sequence[tuple[Tensor, ...]]:
        return [tuple(linear.weight for linear in self.linears)]

    def compute_cost(self, positions: Sequence[range]) -> Cost:
        """The fraction of weights is the expected one under uniform routing."""
        row_count, share = sum(map(len, positions)), self.top_k / self.expert_count
        weight_count = sum(linear.weight.element_count for linear in self.linears)
        return Cost(round(row_count * weight_count * share), 1 - (1 - share) ** row_count)

    def _iterate_experts(self, expert_ids: Array) -> Iterator[tuple[Array, Array, list[Linear]]]:
        """Yield each selected expert's rows, its slot in each, and its matrices."""
        for expert in np.unique(expert_ids).astype(int).tolist():
            linears = [
                Linear(each.weight.select(expert), each.bias and each.bias.select(expert))
                for each in self.linears
            ]
            rows, slots = np.nonzero(expert_ids == expert)
            yield rows, slots, linears

    def _slice_outputs(self, start: int, end: int) -> tuple[Linear, ...]:
        """Return the same range of outputs of every expert."""
        return tuple(
            Linear(each.weight.slice_matrix_rows(start, end), bias, each.name)
            for each in self.linears
            for bias in [each.bias and each.bias.slice_columns(start, end)]
        )


@dataclass(frozen=True, eq=False)
class ExpertUpMatMul(ExpertMatMul):
    """For each slot, activation(gate(x)) * up(x). With a single linear, activation(up(x))."""

    activation: Activation
    out: Buffer

    can_write_int8 = True

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        x, expert_ids = inputs
        out = np.empty(
            (len(x), self.out.width // (self.top_k * GROUP_SIZE), self.top_k, GROUP_SIZE)
        )
        for rows, slots, linears in self._iterate_experts(expert_ids):
            projections = (apply_linear(context, linear, x[rows]) for linear in linears)
            hidden = apply_activation(self.activation, *projections)
            out[rows, :, slots] = hidden.reshape(len(rows), -1, GROUP_SIZE)
        return [out.reshape(len(x), -1)]

    def plan_shards(self, partitioner: Partitioner) -> None:
        partitioner.align_shards(self.out, self.top_k * GROUP_SIZE)

    def shard(self, partitioner: Partitioner) -> None:
        for buffer in self.inputs:
            partitioner.gather(buffer)
        start, end = (column // self.top_k for column in partitioner.get_local_columns(self.out))
        out = partitioner.write_shard(self.out)
        partitioner.emit(replace(self, linears=self._slice_outputs(start, end), out=out))


@dataclass(frozen=True, eq=False)
class ExpertDownMatMul(ExpertMatMul):
    """out = the sum over slots, in order, of the slot's routing weight times down(its hidden)."""

    routing_weights: Buffer
    out: Buffer

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        x, expert_ids, routing_weights = inputs
        hidden = x.reshape(len(x), -1, self.top_k, GROUP_SIZE)
        out = np.zeros((len(x), self.out.width))
        for rows, slots, (down,) in self._iterate_experts(expert_ids):
            y = apply_linear(context, down, hidden[rows, :, slots].reshape(len(rows), -1))
            out[rows] += routing_weights[rows, slots, None] * y
        return [out]

    def shard(self, partitioner: Partitioner) -> None:
        for buffer in self.inputs:
            partitioner.gather(buffer)
        linears = self._slice_outputs(*partitioner.get_local_columns(self.out))
        partitioner.emit(replace(self, linears=linears, out=partitioner.write_shard(self.out)))
