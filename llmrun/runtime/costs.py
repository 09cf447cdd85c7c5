"""The minimum work of a step, from which its fraction of the roofline follows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llmrun.core.batch import KV_BLOCK_SIZE
from llmrun.graph.buffers import RowScope
from llmrun.graph.caches import KVCache
from llmrun.graph.graph import Graph
from llmrun.runtime.cache_layout import compute_entry_bytes
from llmrun.runtime.weight_loader import compute_weight_bytes


class StepCost(NamedTuple):
    multiply_adds: int = 0
    bytes_read: int = 0  # of weights, KV cache and recurrent state; not activations


class SequenceShape(NamedTuple):
    """The positions of one sequence in a batch."""

    start: int
    end: int
    output_count: int


def compute_step_cost(graph: Graph, batch: Sequence[SequenceShape]) -> StepCost:
    return StepCost(*map(sum, zip(*compute_op_costs(graph, batch))))


def compute_op_costs(graph: Graph, batch: Sequence[SequenceShape]) -> Iterator[StepCost]:
    positions = {
        RowScope.ALL: [range(shape.start, shape.end) for shape in batch],
        RowScope.OUTPUT: [range(shape.end - shape.output_count, shape.end) for shape in batch],
    }
    for op in graph.ops:
        cost = op.compute_cost(positions[op.scope])
        cache_bytes = sum(
            compute_entry_bytes(cache) * cost.kv_position_count // KV_BLOCK_SIZE
            if isinstance(cache, KVCache)
            else compute_entry_bytes(cache) * len(batch)  # each sequence reads its whole state
            for cache in op.caches
        )
        weight_bytes = int(cost.weight_fraction * compute_weight_bytes([op]))
        yield StepCost(cost.multiply_adds, weight_bytes + cache_bytes)
