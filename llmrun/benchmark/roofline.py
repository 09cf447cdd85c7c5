"""This CPU's read bandwidth and peak int8 throughput, for a given thread count."""

import time
from contextlib import closing
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from llmrun.backends import Backend
from llmrun.backends.cpu.backend import CpuBackend
from llmrun.backends.cpu.executor import create_executor
from llmrun.backends.cpu.executor.base import Program
from llmrun.backends.mpi.backend import MpiBackend
from llmrun.benchmark import kernels
from llmrun.compiler import Kernel, Target
from llmrun.compiler.jit import compile_kernel
from llmrun.compiler.memory import CACHE_LINE_BYTES
from llmrun.compiler.targets import choose_target
from llmrun.runtime.device import HostDevice
from llmrun.runtime.host_memory import allocate_host_array
from llmrun.runtime.stages import Stage, build_stage_table

_SCRATCH_BYTES = 4096
_SUSTAINED_SECONDS = 0.04  # long enough to exclude short bursts
_PROBE_SECONDS = 0.005
_ITEMS_PER_THREAD = 8  # so that a slow thread's items can be stolen
_PREFETCH_DISTANCES = (0, 1024, 4096)
_BEST_PATTERN_COUNT = 3
_ITERATION_COUNT = 20_000


def measure_stage_rate(
    kernel: Kernel, target: Target, *, thread_count: int, item_count: int, stage_count: int = 1,
    seconds: float = _SUSTAINED_SECONDS, **arguments: Any,
) -> float:  # fmt: skip
    """Return how many times per second the thread pool runs a stage of this kernel."""
    device = HostDevice()
    stage = Stage(kernel, item_count, 1, device.upload("count", np.ones(1, np.int64)), arguments)
    row = build_stage_table([stage], [compile_kernel(kernel, target).address])
    scratch = allocate_host_array((thread_count, _SCRATCH_BYTES), np.uint8)
    with closing(create_executor("threaded", Program(row.repeat(stage_count, 0), scratch))) as pool:
        pool.run(0, stage_count)  # wakes its threads
        run_count, start_time = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start_time) < seconds or not run_count:
            pool.run(0, stage_count)
            run_count += 1
    return run_count * stage_count / elapsed


class Roofline:
    """For a backend's own threads and instruction set. Each call measures again."""

    def __init__(self, backend: CpuBackend) -> None:
        config = backend.config
        self._thread_count = (config.threads or 1) if config.backend == "threaded" else 1
        self._target = choose_target(config.isa)
        # The weights themselves have the right size and page size, and take no more memory.
        memory = backend.device.get_bytes(backend.workspace.weights.memory.allocation)
        self._chunks = split_memory(memory, self._thread_count * _ITEMS_PER_THREAD)
        patterns = [
            (n, distance) for n in kernels.STREAM_COUNTS for distance in _PREFETCH_DISTANCES
        ]
        patterns.sort(key=lambda pattern: -self._measure_reads(pattern, _PROBE_SECONDS))
        self._patterns = patterns[:_BEST_PATTERN_COUNT]

    def measure_bandwidth(self) -> float:
        """Return bytes per second."""
        return max(self._measure_reads(pattern, _SUSTAINED_SECONDS) for pattern in self._patterns)

    def measure_peak(self) -> float:
        """Return multiply-adds per second."""
        item_count = self._thread_count * _ITEMS_PER_THREAD
        rates = (
            measure_stage_rate(
                kernels.multiply_in_registers, self._target, thread_count=self._thread_count,
                item_count=item_count, iteration_count=_ITERATION_COUNT,
            )
            for _ in range(2)
        )  # fmt: skip
        return (
            item_count * _ITERATION_COUNT * kernels.count_multiply_adds(self._target) * max(rates)
        )

    def _measure_reads(self, pattern: tuple[int, int], seconds: float) -> float:
        (stream_count, prefetch_distance), (item_count, size) = pattern, self._chunks.shape
        return self._chunks.size * measure_stage_rate(
            kernels.read_memory, choose_target(), thread_count=self._thread_count,
            item_count=item_count, seconds=seconds,
            stage_count=max(1, min(100, 10**7 // self._chunks.size)),  # hides Python's overhead
            chunks=self._chunks, size=size, stream_count=stream_count,
            prefetch_distance=prefetch_distance,
            out=allocate_host_array((item_count, CACHE_LINE_BYTES), np.int32),
        )  # fmt: skip


class MpiRoofline:
    """The sums over all ranks, measured at the same time, since ranks may share a memory bus."""

    def __init__(self, backend: MpiBackend) -> None:
        self._backend = backend

    def measure_bandwidth(self) -> float:
        return sum(self._backend.call_on_each_rank(_measure_rank_bandwidth))

    def measure_peak(self) -> float:
        return sum(self._backend.call_on_each_rank(_measure_rank_peak))


_rank_rooflines: WeakKeyDictionary[CpuBackend, Roofline] = WeakKeyDictionary()


def _get_rank_roofline(backend: CpuBackend) -> Roofline:
    if backend not in _rank_rooflines:
        _rank_rooflines[backend] = Roofline(backend)
    return _rank_rooflines[backend]


def _measure_rank_bandwidth(backend: CpuBackend) -> float:
    return _get_rank_roofline(backend).measure_bandwidth() if backend.weight_bytes else 0.0


def _measure_rank_peak(backend: CpuBackend) -> float:
    return _get_rank_roofline(backend).measure_peak() if backend.weight_bytes else 0.0


def create_roofline(backend: Backend) -> Roofline | MpiRoofline | None:
    if isinstance(backend, MpiBackend):
        return MpiRoofline(backend)
    return Roofline(backend) if isinstance(backend, CpuBackend) else None


def split_memory(memory: NDArray[np.uint8], max_count: int) -> NDArray[np.uint8]:
    """Return equal chunks that every stream count divides into whole cache lines."""
    alignment = max(kernels.STREAM_COUNTS) * CACHE_LINE_BYTES
    count = min(max_count, memory.size // alignment)
    return memory[: memory.size // (count * alignment) * count * alignment].reshape(count, -1)
