"""Ops on weight matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from llmrun.core.config import Activation
from llmrun.core.quant_types import GROUP_SIZE, SUPER_BLOCK_SIZE
from llmrun.core.tensor import Tensor
from llmrun.graph.buffers import Buffer
from llmrun.graph.ops.base import (
    Array,
    Cost,
    EvaluationContext,
    Linear,
    Op,
    Partitioner,
    round_to_int8,
)
from llmrun.graph.ops.collectives import AllReduce
from llmrun.graph.ops.elementwise import apply_activation

_WEIGHTS_PER_READ = 1 << 22


@dataclass(frozen=True, eq=False)
class Embedding(Op):
    """out = table[token] * scale. A token outside the table yields -0.0, the additive identity."""

    table: Tensor
    scale: float
    out: Buffer
    first_token_id: int = 0  # of the table's first row

    @property
    def matrices(self) -> Sequence[tuple[Tensor, ...]]:
        return [(self.table,)]

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        rows = [context.read_rows(self.table, token, token + 1) for token in context.token_ids]
        return [np.concatenate(rows) * self.scale]

    def shard(self, partitioner: Partitioner) -> None:
        """Split the vocabulary as for the logits, so that a tied `lm_head` stays one tensor."""
        vocabulary = Buffer("vocabulary", self.table.row_count)
        table = partitioner.slice_linear(Linear(self.table), vocabulary).weight
        start, _ = partitioner.get_local_columns(vocabulary)
        partial = replace(self.out, name="partial")
        partitioner.emit(replace(self, table=table, out=partial, first_token_id=start))
        partitioner.emit(AllReduce(partial, self.out))


@dataclass(frozen=True, eq=False)
class OnDemandEmbedding(Op):
    """out = table[token] * scale, for a table that is never loaded: each step reads its rows."""

    table: Tensor
    scale: float
    out: Buffer

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        rows = [self.table.dequantize(token, token + 1) for token in context.token_ids]
        return [np.concatenate(rows, dtype=np.float64) * self.scale]


@dataclass(frozen=True, eq=False)
class MatMul(Op):
    """outs[i] = linears[i](x), in one pass. A single output may add a `residual`, in place."""

    x: Buffer
    linears: tuple[Linear, ...]
    outs: tuple[Buffer, ...]
    residual: Buffer | None = None

    reads_int8 = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_shapes()

    def _check_shapes(self) -> None:
        for linear, out in zip(self.linears, self.outs, strict=True):
            check_linear(linear, self.x, out)
            if self.residual and self.residual.width != out.width:
                raise ValueError(f"residual must have width {out.width}, got {self.residual.width}")

    @property
    def matrices(self) -> Sequence[tuple[Tensor, ...]]:
        return [(linear.weight,) for linear in self.linears]

    @property
    def in_place_input(self) -> Buffer | None:
        return self.residual

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        x, *residual = inputs
        return [sum(residual, apply_linear(context, linear, x)) for linear in self.linears]

    def compute_cost(self, positions: Sequence[range]) -> Cost:
        return _compute_matmul_cost(self.linears, positions)

    def plan_shards(self, partitioner: Partitioner) -> None:
        quant_types = [linear.weight.quant_type for linear in self.linears]
        if partitioner.reduces_columns and any(q and q.has_super_blocks for q in quant_types):
            partitioner.align_shards(self.x, SUPER_BLOCK_SIZE)

    def shard(self, partitioner: Partitioner) -> None:
        if partitioner.reduces_columns and partitioner.is_sharded(self.x) and len(self.outs) == 1:
            self._shard_inner_dimension(partitioner)
            return
        partitioner.gather(self.x)
        partitioner.emit(
            replace(
                self,
                linears=tuple(map(partitioner.slice_linear, self.linears, self.outs)),
                outs=tuple(map(partitioner.write_shard, self.outs)),
                residual=self.residual and partitioner.get_shard(self.residual),
            )
        )

    def _shard_inner_dimension(self, partitioner: Partitioner) -> None:
        """Each rank multiplies its own columns of x. Rank 0 adds the bias and the residual."""
        (linear,), (out,) = self.linears, self.outs
        weight = linear.weight.slice_columns(*partitioner.get_local_columns(self.x))
        bias, residual = (linear.bias, self.residual) if partitioner.rank == 0 else (None, None)
        if self.residual:
            partitioner.gather(self.residual)
        partial, local = replace(out, name="partial"), Linear(weight, bias, linear.name)
        partitioner.emit(MatMul(partitioner.get_shard(self.x), (local,), (partial,), residual))
        partitioner.emit(AllReduce(partial, out))


@dataclass(frozen=True, eq=False)
class GatedMatMul(Op):
    """out = activation(gate(x)) * up(x)."""

    x: Buffer
    gate: Linear
    up: Linear
    activation: Activation
    out: Buffer

    reads_int8 = can_write_int8 = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for linear in (self.gate, self.up):
            check_linear(linear, self.x, self.out)

    @property
    def matrices(self) -> Sequence[tuple[Tensor, ...]]:
        return [(self.gate.weight, self.up.weight)]

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        gate, up = (apply_linear(context, linear, *inputs) for linear in (self.gate, self.up))
        return [apply_activation(self.activation, gate, up)]

    def compute_cost(self, positions: Sequence[range]) -> Cost:
        return _compute_matmul_cost((self.gate, self.up), positions)

    def shard(self, partitioner: Partitioner) -> None:
        partitioner.gather(self.x)
        gate, up = (partitioner.slice_linear(linear, self.out) for linear in (self.gate, self.up))
        partitioner.emit(replace(self, gate=gate, up=up, out=partitioner.write_shard(self.out)))


@dataclass(frozen=True, eq=False)
class HeadMatMul(MatMul):
    """Each head of x has its own matrix: the one weight is [head, output, input]."""

    def _check_shapes(self) -> None:
        _, row_count, column_count = self.linears[0].weight.shape
        self.require_multiple(GROUP_SIZE, rows=row_count, columns=column_count)

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        (x, *residual), weight = inputs, self.linears[0].weight
        heads = enumerate(np.split(x, weight.shape[0], axis=1))
        ys = [apply_linear(context, Linear(weight.select(index)), head) for index, head in heads]
        return [sum(residual, np.hstack(ys))]

    def plan_shards(self, partitioner: Partitioner) -> None:
        partitioner.align_shards(self.outs[0], self.linears[0].weight.shape[1])

    def shard(self, partitioner: Partitioner) -> None:
        for buffer in self.inputs:
            partitioner.gather(buffer)
        (linear,), (out,) = self.linears, self.outs
        _, row_count, column_count = linear.weight.shape
        start, end = partitioner.get_local_columns(out)
        shape = (end - start) // row_count, row_count, column_count
        weight = replace(linear.weight.slice_rows(start, end), shape=shape)
        x = self.x.slice_columns(start // row_count * column_count, end // row_count * column_count)
        residual = self.residual and self.residual.slice_columns(start, end)
        outs = (partitioner.write_shard(out),)
        partitioner.emit(
            replace(self, x=x, linears=(Linear(weight),), outs=outs, residual=residual)
        )


@dataclass(frozen=True, eq=False)
class FloatMatMul(Op):
    """out = linear(x) without any quantization, for small matrices such as a router's."""

    x: Buffer
    linear: Linear
    out: Buffer

    def __post_init__(self) -> None:
        super().__post_init__()
        check_linear(self.linear, self.x, self.out)

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        return [apply_linear(EvaluationContext(context.token_ids), self.linear, *inputs)]

    def compute_cost(self, positions: Sequence[range]) -> Cost:
        return _compute_matmul_cost([self.linear], positions)


def check_linear(linear: Linear, x: Buffer, out: Buffer) -> None:
    for tensor, expected in ((linear.weight, (out.width, x.width)), (linear.bias, (1, out.width))):
        if tensor and (actual := (tensor.row_count, tensor.column_count)) != expected:
            raise ValueError(f"{tensor.name} must have shape {expected}, got {actual}")


def apply_linear(context: EvaluationContext, linear: Linear, x: Array) -> Array:
    """The weights are read in bounded chunks and never kept."""
    if context.quantize_activations:
        x = round_to_int8(x)
    weight = linear.weight
    y = np.empty((len(x), weight.row_count))
    chunk_size = max(_WEIGHTS_PER_READ // weight.column_count, 1)
    for start in range(0, weight.row_count, chunk_size):
        stop = min(start + chunk_size, weight.row_count)
        y[:, start:stop] = x @ context.read_rows(weight, start, stop).T
    return y + linear.bias.dequantize() if linear.bias else y


def _compute_matmul_cost(linears: Sequence[Linear], positions: Sequence[range]) -> Cost:
    row_count = sum(map(len, positions))
    weight_count = sum(linear.weight.row_count * linear.weight.column_count for linear in linears)
    return Cost(row_count * weight_count, weight_fraction=min(row_count, 1))
