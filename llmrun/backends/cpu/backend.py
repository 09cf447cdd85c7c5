"""The sequential, batched and threaded backends, which differ only in their executor."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from llmrun.backends.cpu.executor import create_executor
from llmrun.backends.cpu.executor.base import PREFETCH_ADDRESS, PREFETCH_SIZE, Program
from llmrun.backends.cpu.kernels.activations import CpuRowAccess
from llmrun.backends.cpu.lowering import CPU_LOWERINGS, compute_worker_scratch_bytes
from llmrun.compiler.cache import report_compilation
from llmrun.compiler.jit import compile_kernel
from llmrun.compiler.targets import choose_target
from llmrun.core.backend_config import BackendConfig
from llmrun.core.batch import Batch, OutputKind, StepResult
from llmrun.core.interrupts import check_interrupts
from llmrun.core.progress import Progress
from llmrun.graph.buffers import RowScope
from llmrun.graph.graph import Graph
from llmrun.graph.ops import Attention
from llmrun.runtime import machine
from llmrun.runtime.backend import DeviceBackend, count_rows
from llmrun.runtime.device import HostDevice
from llmrun.runtime.host_memory import allocate_host_array
from llmrun.runtime.stages import STAGE_WORDS, build_stage_table

_MULTIPLY_ADDS_PER_SLICE = 4e9  # between two returns to Python, which handles SIGINT
_MIN_FREE_BYTES = 200 << 20  # for the heap, and for new threads' stacks and malloc arenas


class CpuBackend(DeviceBackend):
    lowerings, row_access = CPU_LOWERINGS, CpuRowAccess()
    device: HostDevice

    def __init__(
        self, graph: Graph, config: BackendConfig, progress: Progress,
        target: DeviceBackend | None = None,
    ) -> None:  # fmt: skip
        self._isa = choose_target(config.isa)
        thread_count = config.threads or machine.get_default_thread_count()[0]
        worker_count = 1 if config.backend == "sequential" else thread_count
        self._query_width = sum(op.query.width for op in graph.ops if isinstance(op, Attention))
        self._results: dict[object, StepResult] = {}
        with report_compilation(progress):
            load_config = replace(config, threads=thread_count, isa=self._isa.name)
            device = target.device if target else HostDevice()
            super().__init__(graph, load_config, device, progress, target)
            self.config = replace(self.config, threads=worker_count)
            scratch_bytes = compute_worker_scratch_bytes(graph, self.config.max_batch_tokens)
            table = np.zeros((len(self.stages), STAGE_WORDS), np.int64)
            self.program = Program(
                table, allocate_host_array((worker_count, scratch_bytes), np.uint8)
            )
            self.executor = create_executor(config.backend, self.program)

    def download_result(self, batch: Batch, kinds: Collection[OutputKind]) -> StepResult:
        """A result is views of the workspace, so it serves every step of the same shape."""
        key = count_rows(batch, RowScope.OUTPUT), *kinds
        if key not in self._results:
            self._results[key] = super().download_result(batch, kinds)
        return self._results[key]

    def is_low_on_memory(self) -> bool:
        return self.get_available_memory() < _MIN_FREE_BYTES

    def close(self) -> None:
        self.executor.close()
        self._results.clear()
        super().close()

    def _compile(self, progress: Progress) -> None:
        kernels = (compile_kernel(stage.kernel, self._isa) for stage in self.stages)
        self._kernel_addresses = [compiled.address for compiled in kernels]

    def _write_stage_table(self) -> None:
        table, next_weights = build_stage_table(self.stages, self._kernel_addresses), (0, 0)
        for row, stage in zip(table[::-1], reversed(self.stages)):
            row[PREFETCH_ADDRESS], row[PREFETCH_SIZE] = next_weights
            if stage.weights:
                next_weights = stage.weights.address, stage.items_per_unit * stage.weights.stride
        self.program.table[:] = table

    def _launch(self, batch: Batch, stage_count: int) -> None:
        multiply_adds = 0
        for token_ids, start, _, _ in batch:
            end = start + len(token_ids)
            multiply_adds += len(token_ids) * (self.weight_bytes + 2 * self._query_width * end)
        slice_size = max(1, int(stage_count * _MULTIPLY_ADDS_PER_SLICE / (multiply_adds + 1)))
        for start in range(0, stage_count, slice_size):
            check_interrupts()
            self.executor.run(start, min(start + slice_size, stage_count))
