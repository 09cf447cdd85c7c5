"""The `Executor` interface, and the `Program` that it runs."""

import ctypes
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from llmrun.runtime.stages import COUNT_ADDRESS, ITEMS_PER_UNIT, PREFETCH, UNIT_SIZE, StageTable

PREFETCH_ADDRESS, PREFETCH_SIZE = PREFETCH, PREFETCH + 1  # the weights of the next matmul


class Program(NamedTuple):
    table: StageTable  # its KERNEL words are addresses
    scratch: NDArray[np.uint8]  # [worker, bytes]

    def count_items(self, stage: int) -> int:
        row = self.table[stage].tolist()
        count = ctypes.c_int64.from_address(row[COUNT_ADDRESS]).value
        return int(row[ITEMS_PER_UNIT] * -(-count // row[UNIT_SIZE]))


class Executor(Protocol):
    def run(self, start: int, end: int) -> None:
        """Run these stages of the program, each after the previous one has finished."""

    def close(self) -> None:
        """Release any threads."""
