"""The mpi backend: rank 0's proxy for the shards of all ranks."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from llmrun.backends.cpu.backend import CpuBackend
from llmrun.backends.mpi import join_process_group
from llmrun.backends.mpi.rank_cost import RankCost
from llmrun.core.backend_config import BackendConfig
from llmrun.core.batch import Batch, OutputKind, StepResult
from llmrun.core.errors import Error
from llmrun.core.progress import Progress
from llmrun.graph.graph import Graph
from llmrun.runtime.backend import Backend, Intermediates
from llmrun.runtime.weight_loader import compute_weight_bytes


class MpiBackend(Backend):
    """Its sizes are totals over all ranks, and its thread count is rank 0's."""

    def __init__(self, graph: Graph, config: BackendConfig, progress: Progress) -> None:
        self._group = join_process_group(asdict(config))
        self._shard_id = self._group.open_shard(graph, config, progress)
        shard = self._group.shards[self._shard_id]
        self.graph, self.memory_name = shard.graph, shard.cpu.memory_name
        self.config = replace(config, threads=shard.cpu.config.threads, isa=shard.cpu.config.isa)
        self.weight_bytes = compute_weight_bytes(self.graph.ops)
        self.scratch_bytes_per_block = sum(self.call_on_each_rank(_get_scratch_bytes_per_block))

    def step(
        self, batch: Batch, kinds: Collection[OutputKind] = (OutputKind.LOGITS,)
    ) -> StepResult:
        self.check_step(batch, kinds)  # after the broadcast, an error would abort the job
        result: StepResult = self._call_shards("step", batch, kinds)
        return result

    def read_intermediates(self, batch: Batch, op_index: int) -> Intermediates:
        self.check_step(batch)
        outputs: Intermediates = self._call_shards("read_intermediates", batch, op_index)
        return outputs

    def allocate_block(self, group_index: int, block_id: int) -> None:
        self._call_shards("allocate_block", group_index, block_id)

    def free_block(self, group_index: int, block_id: int) -> None:
        with suppress(Error):  # `close` has freed every block; any other failure aborts the job
            self._call_shards("free_block", group_index, block_id)

    def copy_block(self, group_index: int, source_id: int, target_id: int) -> None:
        self._call_shards("copy_block", group_index, source_id, target_id)

    def get_available_memory(self) -> int:
        """Return the total size of the caches at which the first machine is full."""
        return int(self._call_shards("count_free_blocks") * self.compute_cache_bytes(1))

    def call_on_each_rank[T](self, function: Callable[[CpuBackend], T]) -> list[T]:
        """Apply a picklable function to each rank's local backend."""
        results: list[T] = self._call_shards("call_and_gather", function)
        return results

    def take_rank_costs(self) -> list[RankCost]:
        """Return what each rank has spent on steps since the last call."""
        costs: list[RankCost] = self._call_shards("take_costs")
        return costs

    def close(self) -> None:
        if self._shard_id in self._group.shards:
            self._call_shards("close")

    def _call_shards(self, method: str, *arguments: Any) -> Any:
        return self._group.call_shards(method, self._shard_id, *arguments)


def _get_scratch_bytes_per_block(backend: CpuBackend) -> int:
    return backend.scratch_bytes_per_block
