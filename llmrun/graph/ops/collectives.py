"""Communication between ranks. Only `graph.tensor_parallel` puts these ops in a graph."""

from dataclasses import dataclass

from llmrun.graph.buffers import Buffer
from llmrun.graph.ops.base import Op


@dataclass(frozen=True, eq=False)
class AllGather(Op):
    """Fill `out`, of which rank r has columns offsets[r] to offsets[r + 1] in `shard_view`."""

    shard_view: Buffer
    offsets: tuple[int, ...]
    out: Buffer
    root_only: bool = False  # whether only rank 0 receives


@dataclass(frozen=True, eq=False)
class AllReduce(Op):
    """out = the sum of every rank's `partial`."""

    partial: Buffer
    out: Buffer
