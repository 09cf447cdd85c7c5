"""Single-threaded executors: the baseline, and a reproducible simulation of many workers."""

import random
from functools import cache
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from llmrun.backends.cpu.executor.base import Executor, Program
from llmrun.compiler.atomics import call_kernel
from llmrun.compiler.cache import compile_cached
from llmrun.runtime.stages import ARGUMENTS, KERNEL, partition_range


def _run_items(stage: NDArray[np.int64], start: int, end: int, scratch: NDArray[np.uint8]) -> None:
    for item in range(start, end):
        call_kernel(stage[KERNEL], stage[ARGUMENTS:], item, scratch)


@cache
def _compile_run_items() -> Any:
    signature = "void(int64[::1], int64, int64, uint8[::1])"
    return compile_cached(numba.njit, signature, _run_items, nogil=True)


class SequentialExecutor(Executor):
    """The calling thread runs every item, in order."""

    def __init__(self, program: Program) -> None:
        self.program, self._run_items = program, _compile_run_items()

    def run(self, start: int, end: int) -> None:
        for stage in range(start, end):
            self.run_items(stage, 0, self.program.count_items(stage))

    def close(self) -> None:
        """There are no threads to release."""

    def run_items(self, stage: int, start: int, end: int, worker: int = 0) -> None:
        self._run_items(self.program.table[stage], start, end, self.program.scratch[worker])


class ShuffledExecutor(SequentialExecutor):
    """The calling thread runs each worker's partition in turn, in a seeded random order."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.worker_count, self._rng = len(program.scratch), random.Random(0)

    def run(self, start: int, end: int) -> None:
        for stage in range(start, end):
            for worker in self._rng.sample(range(self.worker_count), self.worker_count):
                self.run_worker(stage, worker)

    def run_worker(self, stage: int, worker: int) -> None:
        items = partition_range(self.program.count_items(stage), worker, self.worker_count)
        self.run_items(stage, *items, worker)
