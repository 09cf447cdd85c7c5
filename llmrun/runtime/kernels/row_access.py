"""Abstracts how a device iterates over rows, so that a row kernel is written once.

Such a kernel computes on groups of 32 columns. A group is a 32-lane vector on the CPU, and one
scalar in each lane of a warp on the GPU.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmrun.compiler import F32, Pointer, Value, Variable, constant, fma, maximum, sqrt
from llmrun.compiler.kernel import format_variant
from llmrun.compiler.math import round_to_int
from llmrun.core.quant_types import QuantType


class RowAccess(ABC):
    lane_count: int  # of the value that holds a group
    int8_tile_size: int  # an int8 buffer is [tile of rows][group][int8_tile_bytes]
    int8_tile_bytes: int
    dot_task_shape: tuple[int, int]  # the rows and outputs in a task of `float_matmul`

    @abstractmethod
    def count_items(self, width: int) -> tuple[int, int]:
        """Return (n, r) such that a row kernel has n work items for every r rows."""

    @abstractmethod
    def iterate_rows(
        self, item: Value, row_count: Value, width: Value
    ) -> Iterator[tuple[Value, Iterable[Value]]]:
        """Yield each row of a work item, with the first columns of its groups in that item."""

    @abstractmethod
    def iterate_groups(self, width: Value) -> Iterator[list[Value]]:
        """Yield the first column of every group, in order, in runs whose loads may overlap."""

    @abstractmethod
    def count_task_items(self, task_count: int) -> int:
        """Return the work items for a unit of `task_count` tasks, each one group wide."""

    @abstractmethod
    def iterate_tasks(self, item: Value, task_count: Value) -> Iterator[tuple[Value, Value]]:
        """Yield a work item's unit, and its task within that unit."""

    @abstractmethod
    def iterate_unrolled(self, count: Value) -> Iterator[list[Value]]:
        """Yield `range(count)`, a multiple of 32, in runs whose loads may overlap."""

    @abstractmethod
    def get_columns(self, column: Value) -> Value:
        """Return the int32 column index of each lane."""

    @abstractmethod
    def load(self, row: Pointer, column: Value) -> Value: ...

    @abstractmethod
    def store(self, row: Pointer, column: Value, x: Value) -> None: ...

    @abstractmethod
    def store_int8(self, buffer: Pointer, row: Value, column: Value, x: Value) -> None: ...

    @abstractmethod
    def load_weights(
        self, quant_type: QuantType, panels: Pointer, row: Value, column: Value
    ) -> Value:
        """Dequantize one group of one row of a packed matrix."""

    @abstractmethod
    def reduce(self, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce a group to a scalar, by recursive halving."""

    @abstractmethod
    def prefetch(self, row: Pointer, column: Value) -> None: ...

    @abstractmethod
    def dequantize(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Convert a host copy of an int8 buffer to [row, column]."""

    def sum_squares(self, load: Callable[[Value], Value], width: Value) -> Value:
        """`load(column)` must return zeros from `width` to the end of the last group."""
        total = Variable(constant(0.0, F32, self.lane_count))
        for columns in self.iterate_groups(width):
            for x in [load(column) for column in columns]:
                total.value = fma(x, x, total.value)
        return self.reduce(total.value, operator.add)

    def compute_inverse_rms(
        self, load: Callable[[Value], Value], width: Value, eps: Value
    ) -> Value:
        return 1.0 / sqrt(self.sum_squares(load, width) / width.to(F32) + eps)


class RowVariant(NamedTuple):
    """The compile-time parameters of a row kernel."""

    access: RowAccess
    writes_int8: bool = False
    option: Any = None  # the kernel's own

    @property
    def name(self) -> str:
        return format_variant(("int8" if self.writes_int8 else "float", self.option))

    def store(self, out: Pointer, row: Value, column: Value, x: Value) -> None:
        if self.writes_int8:
            self.access.store_int8(out, row, column, x)
        else:
            self.access.store(replace(out, element=x.element).row(row), column, x)


def quantize_group(x: Value, absmax: Value) -> tuple[Value, Value]:
    """Return the int8 quants and the scale of a group of activations."""
    return round_to_int(x, 127.0 / maximum(absmax, 1e-30)), absmax * (1 / 127)
