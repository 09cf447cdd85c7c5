"""Ops with recurrent state. Each follows one token-by-token recurrence, however it is chunked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from llmrun.core.config import L2_NORM_EPS, Activation
from llmrun.core.quant_types import GROUP_SIZE
from llmrun.core.tensor import Tensor
from llmrun.graph.buffers import Buffer
from llmrun.graph.caches import RecurrentState
from llmrun.graph.ops.base import Array, Cost, EvaluationContext, Op, Partitioner
from llmrun.graph.ops.elementwise import apply_activation, compute_sigmoid


@dataclass(frozen=True, eq=False)
class CausalConv(Op):
    """A depthwise convolution over time. `weight` is [channel, tap]; the last tap is the newest.

    The state holds the previous inputs, one for each tap but the last.
    """

    x: Buffer
    weight: Tensor
    bias: Tensor | None
    activation: Activation | None
    state: RecurrentState
    out: Buffer

    can_write_int8 = True

    @property
    def writes_cache(self) -> bool:
        return True

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        (x,), taps = inputs, self.weight.dequantize().T
        padded = np.pad(x, ((len(taps) - 1, 0), (0, 0)))
        y = np.sum([tap * padded[index:][: len(x)] for index, tap in enumerate(taps)], axis=0)
        return [apply_activation(self.activation, y + self.bias.dequantize() if self.bias else y)]


@dataclass(frozen=True, eq=False)
class LinearRecurrence(Op):
    """For each value column, a state vector s: s = decay * s + key * update; out = s . query.

    decay = exp(decay_rate * softplus(dt + dt_bias)), with one of each for a value head.
    Column c uses query and key head c // values_per_key_run % key_head_count, whose size is the
    state's row count.
    """

    query: Buffer
    key: Buffer
    value: Buffer
    dt: Buffer
    dt_bias: Tensor
    decay_rate: Tensor  # negative
    state: RecurrentState
    value_width: int  # of all heads; `value` may be a rank's part, from `first_column` on
    first_column: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_multiple(
            GROUP_SIZE, key_head_dim=self.state.row_count, values_per_key=self.values_per_key_run
        )
        self.require_multiple(GROUP_SIZE // 2, value_head_dim=self.value_head_dim)

    @property
    def value_head_dim(self) -> int:
        return self.value_width // self.dt.width

    @property
    def key_head_count(self) -> int:
        return self.key.width // self.state.row_count

    @property
    def values_per_key_run(self) -> int:
        """The number of consecutive value columns that share a key head."""
        return self.value_width // self.key_head_count

    @property
    def writes_cache(self) -> bool:
        return True

    def compute_cost(self, positions: Sequence[range]) -> Cost:
        return Cost(3 * sum(map(len, positions)) * self.state.row_count * self.state.width)

    def plan_shards(self, partitioner: Partitioner) -> None:
        partitioner.split_heads(self.state, self.value_width // GROUP_SIZE, self.outputs[0])

    def shard(self, partitioner: Partitioner) -> None:
        (out,) = self.outputs
        for buffer in self.inputs:
            partitioner.gather(buffer)
        start, end = partitioner.get_local_columns(out)
        local = self.replace_buffers({out: partitioner.write_shard(out)})
        value, state = self.value.slice_columns(start, end), partitioner.get_local_cache(self.state)
        partitioner.emit(replace(local, value=value, state=state, first_column=start))

    def _split_heads(self, query: Array, key: Array, value: Array, dt: Array) -> list[Array]:
        """Return the query, key, value, time step and decay as [position, value head, channel]."""
        length, head_count = dt.shape
        first_columns = np.arange(head_count) * self.value_head_dim
        key_heads = first_columns // self.values_per_key_run % self.key_head_count
        shape = length, self.key_head_count, -1
        query, key = (x.reshape(shape)[:, key_heads] for x in (query, key))
        time_step = np.logaddexp(0, dt + self.dt_bias.dequantize())
        decay = np.exp(self.decay_rate.dequantize() * time_step)
        return [query, key, *(x.reshape(length, head_count, -1) for x in (value, time_step, decay))]


@dataclass(frozen=True, eq=False)
class GatedDeltaRule(LinearRecurrence):
    """Gated DeltaNet: update = sigmoid(beta) * (value - decay * s . key).

    Queries and keys are L2-normalized, and queries are divided by the square root of their size.
    Value heads cycle through the key heads, as in GGUF, whose output projection has super-blocks
    that span two heads and so cannot be reordered.
    """

    beta: Buffer
    out: Buffer

    @property
    def values_per_key_run(self) -> int:
        return self.value_head_dim

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        query, key, value, _, decay = self._split_heads(*inputs[:4])
        query, key = (
            x / np.sqrt((x * x).sum(-1, keepdims=True) + L2_NORM_EPS) for x in (query, key)
        )
        state, outputs = np.zeros((*value.shape[1:], key.shape[-1])), []
        for q, k, v, d, beta in zip(query, key, value, decay, compute_sigmoid(inputs[4])):
            state *= d[..., None]
            update = beta[:, None] * (v - np.einsum("hvk,hk->hv", state, k))
            state += update[..., None] * k[:, None]
            outputs.append(np.einsum("hvk,hk->hv", state, q).ravel())
        return [np.array(outputs) / np.sqrt(key.shape[-1])]


@dataclass(frozen=True, eq=False)
class SelectiveScan(LinearRecurrence):
    """Mamba-2, with C as the query and B as the key: update = softplus(dt + dt_bias) * value.

    The output also has the value times `skip`, which is Mamba's D.
    """

    skip: Tensor
    out: Buffer

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        query, key, value, time_step, decay = self._split_heads(*inputs)
        state, outputs = np.zeros((*value.shape[1:], key.shape[-1])), []
        for q, k, update, d in zip(query, key, value * time_step, decay):
            state = d[..., None] * state + update[..., None] * k[:, None]
            outputs.append(np.einsum("hvk,hk->hv", state, q))
        return [(outputs + value * self.skip.dequantize().T).reshape(len(value), -1)]
