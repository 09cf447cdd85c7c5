"""The `Backend` interface, and `DeviceBackend`, which implements it for a single device."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from typing import Any, Self

from numpy.typing import NDArray

from llmrun.compiler.targets import choose_target
from llmrun.core.backend_config import DEFAULT_BATCH_TOKENS, BackendConfig
from llmrun.core.batch import Batch, OutputKind, StepResult
from llmrun.core.errors import Error
from llmrun.core.progress import Progress
from llmrun.graph.buffers import DType, RowScope
from llmrun.graph.graph import Graph
from llmrun.runtime.batch_metadata import check_batch
from llmrun.runtime.cache_layout import compute_cache_bytes
from llmrun.runtime.device import Device
from llmrun.runtime.kernels.row_access import RowAccess
from llmrun.runtime.lowering import LoweringRegistry
from llmrun.runtime.workspace import Workspace, count_scratch_blocks

type Intermediates = list[NDArray[Any] | None]
"""An op's outputs as [row, column]; None for one that is in a kernel's private layout."""

CLOSED_MESSAGE = "the model has been closed"
_MAX_DEFAULT_BATCH_COUNT = 4  # times DEFAULT_BATCH_TOKENS; activations grow with the batch


class Backend(ABC):
    """Runs one graph. One thread at a time may step it; `free_block` may run concurrently."""

    graph: Graph  # optimized
    config: BackendConfig  # with its defaults resolved
    memory_name: str  # backends with the same value share a memory budget
    weight_bytes: int
    scratch_bytes_per_block: int  # for each KV block of the longest sequence

    @abstractmethod
    def step(
        self, batch: Batch, kinds: Collection[OutputKind] = (OutputKind.LOGITS,)
    ) -> StepResult:
        """Compute a batch. Repeating a step that raised gives the same result."""

    @abstractmethod
    def read_intermediates(self, batch: Batch, op_index: int) -> Intermediates:
        """Run the graph up to and including one op, and return copies of that op's outputs."""

    @abstractmethod
    def allocate_block(self, group_index: int, block_id: int) -> None:
        """Allocate a block now, instead of in the first step that uses it."""

    @abstractmethod
    def free_block(self, group_index: int, block_id: int) -> None: ...

    @abstractmethod
    def copy_block(self, group_index: int, source_id: int, target_id: int) -> None: ...

    @abstractmethod
    def get_available_memory(self) -> int:
        """Return the free bytes where this backend keeps its cache blocks."""

    @abstractmethod
    def close(self) -> None:
        """Free the weights, the caches and any threads."""

    def is_low_on_memory(self) -> bool:
        """Return whether another block would take memory that the rest of the process needs."""
        return False

    def compute_cache_bytes(self, position_count: int) -> int:
        """Return the peak size of the cache blocks of a sequence of this length."""
        return compute_cache_bytes(self.graph, position_count, self.config.max_batch_tokens)

    def compute_scratch_bytes(self, position_count: int) -> int:
        """Return the scratch memory that a sequence of this length adds to what loading took."""
        initial, grown = (
            count_scratch_blocks(count, self.graph.context_length) for count in (1, position_count)
        )
        return (grown - initial) * self.scratch_bytes_per_block

    def check_step(self, batch: Batch, kinds: Collection[OutputKind] = ()) -> None:
        graph = self.graph  # a draft head without cache groups takes its target's block tables
        graph = graph if graph.cache_groups else graph.target or graph
        check_batch(batch, graph, self.config.max_batch_tokens)
        for kind in kinds:
            if kind not in self.graph.outputs:
                raise Error(f"this model does not produce {kind.value}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class DeviceBackend(Backend):
    """A subclass supplies the kernels (`lowerings`), the layouts (`row_access`) and a launcher."""

    lowerings: LoweringRegistry
    row_access: RowAccess
    workspace: Workspace

    def __init__(
        self, graph: Graph, config: BackendConfig, device: Device, progress: Progress,
        target: "DeviceBackend | None" = None,
    ) -> None:  # fmt: skip
        """`target` runs `graph.target` on the same device, and frees all its memory at closing."""
        config = resolve_batch_tokens(config, graph)
        self.graph, self.config, self.device = graph, config, device
        self._is_draft_head = target is not None
        self.memory_name = device.memory_name
        self._op_counts = {kind: graph.count_ops_for(kind) for kind in graph.outputs}
        self._bound_version = -1
        with ExitStack() as on_failure:
            on_failure.callback(device.close)
            self.workspace = workspace = Workspace(
                graph, config, device, self.row_access, target.workspace if target else None
            )
            stages_by_op = [list(self.lowerings.lower(op, workspace)) for op in graph.ops]
            self.stages = [stage for stages in stages_by_op for stage in stages]
            # Op i has the stages from first_stages[i] to first_stages[i + 1].
            self.first_stages = list(accumulate(map(len, stages_by_op), initial=0))
            self.weight_bytes = workspace.weights.byte_count
            self.scratch_bytes_per_block = workspace.scratch_bytes_per_block
            self._compile(progress)
            workspace.weights.load(config.threads or 1, choose_target(config.isa), progress)
            on_failure.pop_all()

    @abstractmethod
    def _compile(self, progress: Progress) -> None:
        """Compile the kernels of `stages`."""

    @abstractmethod
    def _write_stage_table(self) -> None:
        """Bind `stages` to the current addresses of their arrays."""

    @abstractmethod
    def _launch(self, batch: Batch, stage_count: int) -> None:
        """Run the first stages on the batch that has been prepared."""

    def prepare(self, batch: Batch, kinds: Collection[OutputKind] = ()) -> None:
        """Validate `batch` and upload its metadata for the stages."""
        if not self.device.allocations:
            raise Error(CLOSED_MESSAGE)
        self.check_step(batch, kinds)
        self.workspace.prepare(batch)
        if self._bound_version != self.device.layout_version:
            self._write_stage_table()
            self._bound_version = self.device.layout_version

    def count_ops_for(self, kinds: Collection[OutputKind]) -> int:
        return max(map(self._op_counts.__getitem__, kinds))

    def download_result(self, batch: Batch, kinds: Collection[OutputKind]) -> StepResult:
        row_count, outputs = count_rows(batch, RowScope.OUTPUT), self.graph.outputs
        return StepResult(**{k: self.workspace.download(outputs[k], row_count) for k in kinds})

    def step(
        self, batch: Batch, kinds: Collection[OutputKind] = (OutputKind.LOGITS,)
    ) -> StepResult:
        self.prepare(batch, kinds)
        self._launch(batch, self.first_stages[self.count_ops_for(kinds)])
        return self.download_result(batch, kinds)

    def read_intermediates(self, batch: Batch, op_index: int) -> Intermediates:
        self.prepare(batch)
        self._launch(batch, self.first_stages[op_index + 1])
        return [
            None
            if buffer.dtype is DType.QUERY
            else self.workspace.download(buffer, count_rows(batch, buffer.scope)).copy()
            for buffer in self.graph.ops[op_index].outputs
        ]

    def allocate_block(self, group_index: int, block_id: int) -> None:
        _ = self.workspace.block_stores[group_index][block_id]

    def free_block(self, group_index: int, block_id: int) -> None:
        self.workspace.block_stores[group_index].free_block(block_id)

    def copy_block(self, group_index: int, source_id: int, target_id: int) -> None:
        store = self.workspace.block_stores[group_index]
        self.device.copy(store[source_id], store[target_id])

    def get_available_memory(self) -> int:
        return self.device.get_free_memory()

    def close(self) -> None:
        if not self._is_draft_head:
            self.device.close()


def resolve_batch_tokens(config: BackendConfig, graph: Graph) -> BackendConfig:
    """Choose `max_batch_tokens`, unless it is set."""
    preferred = max(op.preferred_batch_tokens for op in graph.ops)
    multiple = min(-(-preferred // DEFAULT_BATCH_TOKENS), _MAX_DEFAULT_BATCH_COUNT)
    return replace(
        config, max_batch_tokens=config.max_batch_tokens or multiple * DEFAULT_BATCH_TOKENS
    )


def count_rows(batch: Batch, scope: RowScope) -> int:
    if scope is RowScope.ALL:
        return sum([len(sequence.token_ids) for sequence in batch])
    return sum([sequence.output_count for sequence in batch])
