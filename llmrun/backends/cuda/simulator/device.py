"""The simulator as a device. Its memory is a region of the host's, with gaps between arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmrun.backends.cuda.device import CudaDevice, Launch
from llmrun.backends.cuda.kernels.threads import SCRATCH_BYTES, THREAD_COUNT, WARP_COUNT, WARP_SIZE
from llmrun.backends.cuda.simulator import scheduler
from llmrun.backends.cuda.simulator.compiler import GRANULE_BYTES, compile_thread
from llmrun.compiler import Kernel
from llmrun.runtime import machine
from llmrun.runtime.device import Allocation, DeviceArray
from llmrun.runtime.host_memory import allocate_host_array
from llmrun.runtime.stages import KERNEL, STAGE_BYTES, STAGE_WORDS

_GAP_BYTES = 256  # also the alignment of an array, as on a GPU


class Simulator(CudaDevice):
    """It never reuses an address, so that a use after free is detected."""

    name = "the CUDA simulator"
    l2_cache_bytes = 1 << 16

    def __init__(
        self, memory_bytes: int | None = None, block_count: int = 3, seed: int = 0
    ) -> None:
        super().__init__()
        size = memory_bytes or machine.get_available_memory() // 2
        self._block_count, self._rng = block_count, np.random.default_rng(seed)
        self._memory = allocate_host_array((size,), np.uint8)
        self._valid = allocate_host_array((size // GRANULE_BYTES,), np.uint8)
        self._base, self._used_bytes = self._memory.ctypes.data, _GAP_BYTES
        valid_bytes = self._valid.size * GRANULE_BYTES
        self._bounds = np.array([self._base, valid_bytes, self._valid.ctypes.data])
        self._shared = self.allocate("shared memory", (SCRATCH_BYTES,), np.uint8)
        self._threads = allocate_host_array((THREAD_COUNT, scheduler.RECORD_WORDS), np.int64)
        self._threads[:, scheduler.THREAD] = range(THREAD_COUNT)
        self._threads[:, scheduler.BLOCK_COUNT] = block_count
        self._threads[:, scheduler.SHARED] = self._shared.address
        self._threads[:, scheduler.BOUNDS] = self._bounds.ctypes.data

    def get_free_memory(self) -> int:
        return max(0, self._memory.size - self._used_bytes)

    def write(self, target: DeviceArray, source: NDArray[Any]) -> None:
        self._get_bytes(target.address, source.nbytes)[:] = source.reshape(-1).view(np.uint8)

    def download(self, array: DeviceArray, row_count: int) -> NDArray[Any]:
        rows = self._get_bytes(array.address, row_count * array.stride)
        return rows.reshape(row_count, array.stride).view(array.dtype).copy()

    def copy(self, source: Allocation, target: Allocation) -> None:
        self._get_bytes(target.address, target.size)[:] = self._get_bytes(
            source.address, source.size
        )

    def compile(self, kernels: Sequence[Kernel]) -> Launch:
        return partial(self._launch, kernels)

    def _allocate(self, size: int) -> int:
        self.check_free_memory(size)
        address = int(self._base + self._used_bytes)
        self._used_bytes += size + -size % _GAP_BYTES + _GAP_BYTES
        self._get_validity(address, size)[:] = 1
        return address

    def _free(self, allocation: Allocation) -> None:
        self._get_validity(allocation.address, allocation.size)[:] = 0

    def _launch(self, kernels: Sequence[Kernel], address: int, stage_count: int) -> None:
        table = self._get_bytes(address, stage_count * STAGE_BYTES).view(np.int64)
        for stage in table.reshape(-1, STAGE_WORDS):
            for block in self._rng.permutation(self._block_count):
                self._run_block(kernels[stage[KERNEL]], stage, block)

    def _run_block(self, kernel: Kernel, stage: NDArray[np.int64], block: int) -> None:
        threads, permute = self._threads, self._rng.permutation
        threads[:, scheduler.BLOCK], threads[:, scheduler.FAULT] = block, 0
        self.write(self._shared, self._rng.bit_generator.random_raw(SCRATCH_BYTES // 8))
        order = np.array([np.resize(permute(WARP_COUNT), WARP_SIZE), permute(WARP_SIZE)])
        outcome = scheduler.compile_block_runner()(compile_thread(kernel)[0], stage, threads, order)
        if (faults := threads[:, scheduler.FAULT]).any():
            address = faults[faults.nonzero()][0]
            raise RuntimeError(f"{kernel.name} used a misaligned or invalid address, {address:#x}")
        if outcome == scheduler.DIVERGED:
            raise RuntimeError(f"the threads of {kernel.name} wait at different barriers")

    def _get_validity(self, address: int, size: int) -> NDArray[np.uint8]:
        start = address - self._base
        return self._valid[start // GRANULE_BYTES : -(-(start + size) // GRANULE_BYTES)]

    def _get_bytes(self, address: int, size: int) -> NDArray[np.uint8]:
        if not self._get_validity(address, size).all():
            raise RuntimeError(f"{size} bytes at {address:#x} are not all in one array")
        return self._memory[address - self._base :][:size]
