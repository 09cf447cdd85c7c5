"""Tensor parallelism: rewrites a graph as one rank's ops on shards, with collectives between.

Every buffer's columns are split among the ranks, and a rank holds the matrix rows that produce its
own columns. A matmul therefore leaves its output sharded, and it is gathered when an op needs all
of it. Each op's `plan_shards` and `shard` methods state its rule.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate
from typing import cast

from llmrun.core.quant_types import GROUP_SIZE
from llmrun.core.tensor import Tensor
from llmrun.graph.buffers import Buffer
from llmrun.graph.caches import Cache
from llmrun.graph.graph import Graph
from llmrun.graph.ops import AllGather, Linear, MatMul, Op, Partitioner

type ShardOffsets = tuple[int, ...]
"""Rank r has the elements from offsets[r] to offsets[r + 1]."""


def compute_shard_offsets(count: int, alignment: int, shares: Sequence[float]) -> ShardOffsets:
    """Split `count` elements in proportion to `shares`, at multiples of `alignment`."""
    unit_count, ends = -(-count // alignment), list(accumulate(map(Fraction, shares)))
    rounded = (math.floor(unit_count * end / ends[-1] + Fraction(1, 2)) for end in ends)
    return 0, *(min(end * alignment, count) for end in rounded)


class GraphPartitioner(Partitioner):
    """One rank's view of an optimized graph. All ranks derive the same offsets and collectives.

    With `reduces_columns`, a matmul on a sharded input sums partial products over the ranks.
    """

    def __init__(
        self, graph: Graph, shares: Sequence[float], rank: int, reduces_columns: bool
    ) -> None:
        self.rank, self.reduces_columns, self._shares = rank, reduces_columns, shares
        self._alignments: dict[Buffer, int] = {}
        self._offsets: dict[Buffer, ShardOffsets] = {}
        self._head_offsets: dict[Cache, ShardOffsets] = {}
        self._local_buffers: dict[Buffer, Buffer] = {}
        self._local_caches: dict[Cache, Cache] = {}
        self._local_weights: dict[Tensor, Tensor] = {}
        self._sharded: set[Buffer] = set()
        self._ops: list[Op] = []
        self.op_counts: list[int] = []  # for each op of `graph`, the local ops up to its end

        use_counts = Counter(buffer for op in graph.ops for buffer in op.inputs)
        self._splittable = {
            buffer
            for op in graph.ops
            for buffer in op.outputs
            if buffer.heads or (type(op) is MatMul and not op.residual and use_counts[buffer] == 1)
        }
        for op in reversed(graph.ops):
            op.plan_shards(self)
        for op in graph.ops:
            op.shard(self)
            for buffer in op.outputs:
                if buffer in graph.outputs.values():
                    self.gather(buffer, root_only=True)
            self.op_counts.append(len(self._ops))
        self.local_graph = replace(graph, ops=tuple(self._ops))

    def align_shards(self, buffer: Buffer, alignment: int) -> None:
        """Split `buffer` only at multiples of `alignment`, which the default is a factor of."""
        self._alignments[buffer] = alignment

    def split_heads(self, cache: Cache, head_count: int, out: Buffer) -> None:
        """Split the heads of `cache` among the ranks, and the columns of `out` with them."""
        head_width, alignment = out.width // head_count, self._get_alignment(out)
        head_alignment = alignment // math.gcd(alignment, head_width)
        head_offsets = compute_shard_offsets(head_count, head_alignment, self._shares)
        head_offsets = self._head_offsets.setdefault(cache, head_offsets)
        self._offsets[out] = tuple(head * head_width for head in head_offsets)

    def keep_sharded(self, buffer: Buffer, cache: Cache) -> None:
        """Split `buffer` by the heads of `cache`. A rank stores only its part and never gathers.

        This has no effect on a buffer that is needed whole, or that is computed whole.
        """
        if buffer not in self._splittable:
            return
        head_offsets = self._head_offsets[cache]
        self._offsets[buffer] = tuple(h * buffer.width // head_offsets[-1] for h in head_offsets)
        start, end = self.get_local_columns(buffer)
        local_head_count = len(self.get_local_heads(cache))
        heads = buffer.heads and buffer.heads._replace(kv_head_count=local_head_count)
        self._local_buffers[buffer] = replace(buffer, width=end - start, heads=heads)

    def get_local_heads(self, cache: Cache) -> range:
        return range(*self._head_offsets[cache][self.rank : self.rank + 2])

    def get_local_cache[C: Cache](self, cache: C) -> C:
        if cache not in self._local_caches:
            head_count = self._head_offsets[cache][-1]
            self._local_caches[cache] = cache.slice_heads(self.get_local_heads(cache), head_count)
        return cast(C, self._local_caches[cache])

    def get_local_columns(self, buffer: Buffer) -> tuple[int, int]:
        offsets = self._get_offsets(buffer)
        return offsets[self.rank], offsets[self.rank + 1]

    def get_shard(self, buffer: Buffer) -> Buffer:
        """Return this rank's columns of `buffer`."""
        local = self._local_buffers.get(buffer)
        return local or buffer.slice_columns(*self.get_local_columns(buffer))

    def get_head_shard(self, buffer: Buffer, cache: Cache) -> Buffer:
        """Return the columns of `buffer` that belong to this rank's heads of `cache`."""
        if buffer in self._local_buffers:
            return self._local_buffers[buffer]
        self.gather(buffer)
        heads, width = self.get_local_heads(cache), buffer.width // self._head_offsets[cache][-1]
        return buffer.slice_columns(heads.start * width, heads.stop * width)

    def write_shard(self, buffer: Buffer) -> Buffer:
        """Like `get_shard`, for an op that writes only those columns."""
        self._sharded.add(buffer)
        return self.get_shard(buffer)

    def is_sharded(self, buffer: Buffer) -> bool:
        return buffer in self._sharded

    def gather(self, buffer: Buffer, root_only: bool = False) -> None:
        """Make all columns of `buffer` valid, if they are not yet."""
        if buffer in self._local_buffers:
            raise ValueError(f"{buffer.name} is split by heads and cannot be gathered")
        if buffer in self._sharded:
            self._sharded.remove(buffer)
            shard, offsets = self.get_shard(buffer), self._get_offsets(buffer)
            self.emit(AllGather(shard, offsets, buffer, root_only))

    def slice_linear(self, linear: Linear, out: Buffer) -> Linear:
        """Return the part of `linear` that produces this rank's columns of `out`."""
        columns = self.get_local_columns(out)
        weight = self._local_weights.setdefault(linear.weight, linear.weight.slice_rows(*columns))
        return Linear(weight, linear.bias and linear.bias.slice_columns(*columns), linear.name)

    def emit(self, op: Op) -> None:
        self._ops.append(op)

    def _get_alignment(self, buffer: Buffer) -> int:
        """A group is also a panel of weight rows, and a whole number of cache lines."""
        return self._alignments.get(buffer, GROUP_SIZE)

    def _get_offsets(self, buffer: Buffer) -> ShardOffsets:
        if buffer not in self._offsets:
            alignment = self._get_alignment(buffer)
            self._offsets[buffer] = compute_shard_offsets(buffer.width, alignment, self._shares)
        return self._offsets[buffer]
