"""One rank's part of a model: a CPU backend that pauses for each collective."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from llmrun.backends.cpu.backend import CpuBackend
from llmrun.backends.cpu.lowering import CPU_LOWERINGS
from llmrun.backends.mpi import world
from llmrun.backends.mpi.collectives import CollectiveFactory
from llmrun.backends.mpi.rank_cost import RankCost
from llmrun.core.backend_config import BackendConfig
from llmrun.core.batch import Batch, OutputKind, StepResult
from llmrun.core.progress import Progress
from llmrun.graph.buffers import Buffer, DType, RowScope
from llmrun.graph.graph import Graph
from llmrun.graph.ops import AllGather, AllReduce, Op
from llmrun.graph.tensor_parallel import GraphPartitioner
from llmrun.runtime.backend import Intermediates, count_rows
from llmrun.runtime.lowering import LoweringRegistry
from llmrun.runtime.stages import Stage
from llmrun.runtime.workspace import Workspace

_SHARD_LOWERINGS = LoweringRegistry(CPU_LOWERINGS)


@_SHARD_LOWERINGS.register(AllGather, AllReduce)
def _lower_collective(op: Op, workspace: Workspace) -> Iterator[Stage]:
    """A collective has no stages: `Shard` runs it between them."""
    return iter(())


class _LocalBackend(CpuBackend):
    lowerings = _SHARD_LOWERINGS


class Shard:
    """All ranks call each method together. `graph` is the whole optimized graph."""

    def __init__(self, graph: Graph, config: BackendConfig, progress: Progress) -> None:
        shares = config.shares or [1] * world.SIZE
        self.graph = graph
        self._partitioner = GraphPartitioner(graph, shares, world.RANK, config.split == "columns")
        local_config = replace(
            config, backend="threaded", split="rows", shares=None, reduce="ordered"
        )
        self.cpu = _LocalBackend(self._partitioner.local_graph, local_config, progress)
        self._factory = CollectiveFactory(self.cpu.workspace, config.reduce == "ordered")
        self._collectives = [
            (index, self.cpu.first_stages[index], self._factory.prepare(op), op.scope)
            for index, op in enumerate(self.cpu.graph.ops)
            if isinstance(op, AllGather | AllReduce)
        ]
        self._cost = RankCost()

    def step(self, batch: Batch, kinds: Collection[OutputKind]) -> StepResult:
        """Only rank 0's result is complete."""
        self._run_ops(batch, self.cpu.count_ops_for(kinds))
        return self.cpu.download_result(batch, kinds)

    def read_intermediates(self, batch: Batch, op_index: int) -> Intermediates:
        self._run_ops(batch, self._partitioner.op_counts[op_index])
        return [
            None if buffer.dtype is DType.QUERY else self._gather_buffer(buffer, batch)
            for buffer in self.graph.ops[op_index].outputs
        ]

    def allocate_block(self, group_index: int, block_id: int) -> None:
        world.run_on_all_or_none(lambda: self.cpu.allocate_block(group_index, block_id))

    def free_block(self, group_index: int, block_id: int) -> None:
        self.cpu.free_block(group_index, block_id)

    def copy_block(self, group_index: int, source_id: int, target_id: int) -> None:
        self.cpu.copy_block(group_index, source_id, target_id)

    def count_free_blocks(self) -> int:
        """Ranks on one host share its memory."""
        sizes = world.all_gather_object((world.HOST, self.cpu.compute_cache_bytes(1)))
        host_bytes = sum(size for host, size in sizes if host == world.HOST)
        return min(world.all_gather_object(self.cpu.get_available_memory() // max(host_bytes, 1)))

    def call_and_gather(self, function: Callable[[CpuBackend], Any]) -> list[Any]:
        world.all_gather_object(None)  # a barrier: ranks that time something must start together
        return world.all_gather_object(function(self.cpu))

    def take_costs(self) -> list[RankCost]:
        cost, self._cost = self._cost, RankCost()
        return world.all_gather_object(cost)

    def close(self) -> None:
        self._collectives.clear()
        self._factory.close()
        self.cpu.close()

    def _gather_buffer(self, buffer: Buffer, batch: Batch) -> Any:
        row_count = count_rows(batch, buffer.scope)
        if buffer in self.graph.outputs.values():  # rank 0 already has all of it
            return self.cpu.workspace.download(buffer, row_count).copy()
        shard = self.cpu.workspace.download(self._partitioner.get_shard(buffer), row_count)
        return np.hstack(world.all_gather_object(shard))

    def _run_ops(self, batch: Batch, op_count: int) -> None:
        self.cpu.prepare(batch)
        run_stages, row_counts = self.cpu.executor.run, {s: count_rows(batch, s) for s in RowScope}
        start_time, next_stage, collective_seconds, bytes_sent = perf_counter(), 0, 0.0, 0
        with np.errstate(all="ignore"):  # the sampler reports a NaN
            for op_index, stage, collective, scope in self._collectives:
                if op_index < op_count and (row_count := row_counts[scope]):
                    run_stages(next_stage, stage)
                    next_stage, collective_start = stage, perf_counter()
                    bytes_sent += collective.run(row_count)
                    collective_seconds += perf_counter() - collective_start
        run_stages(next_stage, self.cpu.first_stages[op_count])
        self._cost.compute_seconds += perf_counter() - start_time - collective_seconds
        self._cost.collective_seconds += collective_seconds
        self._cost.bytes_sent += bytes_sent
