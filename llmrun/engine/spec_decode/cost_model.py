"""What draft tokens cost, in plain decode steps. The bytes that a step reads set its time."""

from functools import cache, cached_property

from llmrun.graph.caches import RecurrentGroup
from llmrun.graph.graph import Graph
from llmrun.runtime.cache_layout import compute_block_bytes
from llmrun.runtime.costs import SequenceShape, compute_step_cost

# The arithmetic of one more row. With an int8 dot product, it mostly overlaps the reads.
_ROW_COST, _ROW_COSTS_BY_ISA = 0.03, {"avx2": 0.15, "portable": 0.15}


class CostModel:
    """Shared by all requests of a model. `draft_graph` is that of any draft model or head."""

    def __init__(
        self, graph: Graph, draft_graph: Graph | None = None, *, isa: str | None = None
    ) -> None:
        self._graph, self._draft_graph = graph, draft_graph
        self._row_cost = _ROW_COSTS_BY_ISA.get(str(isa), _ROW_COST)
        self.initial_balance = 0.0  # a drafter's loss carries over to the next request
        self.get_verification_cost = cache(self._compute_verification_cost)

    @cached_property
    def draft_step_cost(self) -> float:
        assert self._draft_graph
        return _compute_step_bytes(self._draft_graph, 1) / self._step_bytes

    @cached_property
    def _step_bytes(self) -> int:
        return _compute_step_bytes(self._graph, 1)

    def _compute_verification_cost(self, draft_count: int) -> float:
        """Each draft token selects more experts, and stores the recurrent state for a rollback."""
        groups = (group for group in self._graph.cache_groups if isinstance(group, RecurrentGroup))
        state_bytes = 2 * sum(map(compute_block_bytes, groups))  # a write also reads the line
        byte_count = _compute_step_bytes(self._graph, 1 + draft_count) + draft_count * state_bytes
        return byte_count / self._step_bytes - 1 + self._row_cost * draft_count


def _compute_step_bytes(graph: Graph, row_count: int) -> int:
    return compute_step_cost(graph, [SequenceShape(0, row_count, row_count)]).bytes_read
