"""The cuda backend. A step is one copy to the device, one launch, and one copy back."""

import sys
from dataclasses import replace
from functools import cache

import numpy as np

from llmrun.backends.cuda.device import INSTALL_HINT, CudaDevice, is_simulator_enabled
from llmrun.backends.cuda.kernels.activations import CudaRowAccess
from llmrun.backends.cuda.lowering import CUDA_LOWERINGS
from llmrun.core.backend_config import BackendConfig
from llmrun.core.batch import Batch
from llmrun.core.progress import Progress
from llmrun.graph.graph import Graph
from llmrun.runtime import machine
from llmrun.runtime.backend import DeviceBackend
from llmrun.runtime.device import DeviceUnavailableError
from llmrun.runtime.stages import ARGUMENTS, PREFETCH, STAGE_WORDS, build_stage_table

_COMPILING = "Preparing the GPU's kernel"
_NEWEST_PYTHON = (3, 14)  # that numba-cuda has a build for


class CudaBackend(DeviceBackend):
    lowerings, row_access = CUDA_LOWERINGS, CudaRowAccess()
    device: CudaDevice

    def __init__(
        self, graph: Graph, config: BackendConfig, progress: Progress,
        device: CudaDevice | None = None, target: DeviceBackend | None = None,
    ) -> None:  # fmt: skip
        thread_count = config.threads or machine.get_default_thread_count()[0]  # for loading
        config = replace(config, threads=thread_count, isa=None)
        super().__init__(
            graph, config, target.device if target else device or open_device(), progress, target
        )

    def _compile(self, progress: Progress) -> None:
        self.kernels = sorted({stage.kernel for stage in self.stages}, key=lambda k: k.name)
        shape = len(self.stages) + 1, STAGE_WORDS  # each stage prefetches the next row
        self._stage_table = self.device.allocate("stage table", shape, np.int64)
        progress(_COMPILING, 0, 1)
        self._launch_kernel = self.device.compile(self.kernels)
        progress(_COMPILING, 1, 1)

    def _write_stage_table(self) -> None:
        table = build_stage_table(self.stages, [self.kernels.index(s.kernel) for s in self.stages])
        next_panels = 0, 0, 0
        for row, stage in zip(table[::-1], reversed(self.stages)):
            if panels := stage.weights:
                row[PREFETCH:ARGUMENTS] = next_panels
                # Half of a large L2 cache mirrors the other half, and activations need space too.
                prefetch_bytes = self.device.l2_cache_bytes // 4 // panels.row_count
                next_panels = panels.address, panels.row_count, prefetch_bytes
        self.device.write(self._stage_table, table)

    def _launch(self, batch: Batch, stage_count: int) -> None:
        self._launch_kernel(self._stage_table.address, stage_count)


def open_device() -> CudaDevice:
    if is_simulator_enabled():
        from llmrun.backends.cuda.simulator.device import Simulator

        _report_simulator()
        return Simulator()
    try:
        from llmrun.backends.cuda.gpu import Gpu
    except ImportError as error:
        if sys.version_info[:2] > _NEWEST_PYTHON:
            requirement = "Python {}.{}: numba-cuda has no build for {}.{}"
            requirement = requirement.format(*_NEWEST_PYTHON, *sys.version_info)
        else:
            requirement = f"numba-cuda ({error}): {INSTALL_HINT}"
        raise DeviceUnavailableError(f"the cuda backend needs {requirement}") from None
    return Gpu()


@cache
def _report_simulator() -> None:
    print("note: NUMBA_ENABLE_CUDASIM is set, so the CPU simulates the GPU", file=sys.stderr)
