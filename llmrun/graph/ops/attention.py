"""RoPE, the KV cache write and attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from llmrun.core.config import RopeConfig
from llmrun.core.tensor import Tensor
from llmrun.graph.buffers import Buffer
from llmrun.graph.caches import KVCache
from llmrun.graph.ops.base import Array, Cost, EvaluationContext, Op, Partitioner
from llmrun.graph.ops.rowwise import apply_rms_norm

type Mask = Literal["causal", "bidirectional"]

_INT16_EPSILON = 2.0**-15


@dataclass(frozen=True, eq=False)
class Rope(Op):
    x: Buffer
    config: RopeConfig
    head_dim: int
    out: Buffer

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        return [_apply_rope(inputs[0], self.config, self.head_dim)]


@dataclass(frozen=True, eq=False)
class KVCacheWrite(Op):
    key: Buffer
    value: Buffer
    cache: KVCache

    @property
    def writes_cache(self) -> bool:
        return True

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        key, value = inputs
        context.kv_caches[self.cache] = key, value
        return []


@dataclass(frozen=True, eq=False)
class RopeKVCacheWrite(Op):
    """The fusion of per-head norms, `Rope` and `KVCacheWrite`. `out` is the rotated query.

    `key` and `value` are None in a layer that reads an earlier layer's cache.
    """

    query: Buffer
    key: Buffer | None
    value: Buffer | None
    query_norm: Tensor | None
    key_norm: Tensor | None
    eps: float
    rope: RopeConfig
    scale: float  # of the attention that follows; kernels fold it into the query's int16 scale
    cache: KVCache
    out: Buffer

    @property
    def writes_cache(self) -> bool:
        return self.key is not None

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        def rotate(x: Array, norm: Tensor | None) -> Array:
            normed = apply_rms_norm(x, norm, self.eps, self.cache.head_dim) if norm else x
            return _apply_rope(normed, self.rope, self.cache.head_dim)

        if self.writes_cache:
            context.kv_caches[self.cache] = rotate(inputs[1], self.key_norm), inputs[2]
        return [rotate(inputs[0], self.query_norm)]

    def plan_shards(self, partitioner: Partitioner) -> None:
        for buffer in self.inputs + self.outputs:
            partitioner.keep_sharded(buffer, self.cache)

    def shard(self, partitioner: Partitioner) -> None:
        shards = {buffer: partitioner.get_head_shard(buffer, self.cache) for buffer in self.inputs}
        local = self.replace_buffers(shards | {self.out: partitioner.write_shard(self.out)})
        partitioner.emit(replace(local, cache=partitioner.get_local_cache(self.cache)))


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Attention of each query over its own sequence in `cache`, within the cache's window.

    `sinks` has one more logit for each head, which takes part in the softmax and has no value.
    """

    query: Buffer
    cache: KVCache
    scale: float
    mask: Mask
    sinks: Tensor | None
    out: Buffer

    can_write_int8 = True

    def evaluate(self, context: EvaluationContext, *inputs: Array) -> Sequence[Array]:
        length = len(context.token_ids)
        queries, keys, values = (
            x.reshape(length, -1, self.cache.head_dim).swapaxes(0, 1)  # [head, position, channel]
            for x in (*inputs, *context.kv_caches[self.cache])
        )
        distance = np.subtract.outer(np.arange(length), np.arange(length))
        visible = np.abs(distance) < (self.cache.window or length)
        if self.mask == "causal":
            visible &= distance >= 0
        sinks = self.sinks.dequantize()[0] if self.sinks else np.full(len(queries), -np.inf)
        outputs = []
        for head, (query, sink) in enumerate(zip(queries, sinks)):
            kv_head = head * len(keys) // len(queries)
            scores = np.where(visible, query @ keys[kv_head].T * self.scale, -np.inf)
            max_score = np.maximum(scores.max(axis=1, keepdims=True), sink)
            weights = np.exp(scores - max_score)
            total = weights.sum(axis=1, keepdims=True) + np.exp(sink - max_score)
            outputs.append(weights / total @ values[kv_head])
        return [np.concatenate(outputs, axis=1)]

    def compute_extra_tolerance(self, context: EvaluationContext, *inputs: Array) -> float:
        """Queries and keys are int16, and an error in a score is a relative one in its weight.

        That matters where they have large norms, as Qwen2's biases make them.
        """
        max_score = self.scale
        for heads in (inputs[0], context.kv_caches[self.cache][0]):
            max_score *= float(np.linalg.norm(heads.reshape(-1, self.cache.head_dim), axis=1).max())
        return 2 * _INT16_EPSILON * max_score

    def compute_cost(self, positions: Sequence[range]) -> Cost:
        score_count = kv_position_count = 0
        for run in filter(None, positions):
            window, rows = self.cache.window or run.stop, np.arange(run.start, run.stop)
            ends = rows + 1 if self.mask == "causal" else np.minimum(rows + window, run.stop)
            score_count += int((ends - np.maximum(rows + 1 - window, 0)).sum())
            kv_position_count += run.stop - max(0, run.start + 1 - window)
        return Cost(2 * score_count * self.query.width, kv_position_count=kv_position_count)

    def plan_shards(self, partitioner: Partitioner) -> None:
        partitioner.split_heads(self.cache, self.cache.kv_head_count, self.out)

    def shard(self, partitioner: Partitioner) -> None:
        head_range = (end // self.cache.head_dim for end in partitioner.get_local_columns(self.out))
        partitioner.emit(
            replace(
                self,
                query=partitioner.get_shard(self.query),
                cache=partitioner.get_local_cache(self.cache),
                sinks=self.sinks and self.sinks.slice_columns(*head_range),
                out=partitioner.write_shard(self.out),
            )
        )


def _apply_rope(x: Array, rope: RopeConfig, head_dim: int) -> Array:
    pair_count = rope.dims // 2
    frequencies = rope.theta ** -np.linspace(0, 1, pair_count, endpoint=False)
    positions = np.arange(len(x)) + rope.position_offset
    angles = np.outer(positions, frequencies / np.array(rope.freq_factors or 1.0))[:, None]
    cos, sin = rope.attention_factor * np.cos(angles), rope.attention_factor * np.sin(angles)
    u, v, rest = np.split(x.reshape(len(x), -1, head_dim), [pair_count, rope.dims], axis=-1)
    return np.concatenate([u * cos - v * sin, u * sin + v * cos, rest], axis=-1).reshape(x.shape)
