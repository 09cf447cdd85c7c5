"""Activations on the GPU.

A matmul's input is stored in tiles of rows. In a tile, each group of 32 columns has the quants of
all rows, then their scales, then the factors of a weight's offset. Words of quants are in the order
0 4 1 5 2 6 3 7, since a lane of a tensor core takes words n and n + 4.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llmrun.backends.cuda.kernels.panels import WeightGroup
from llmrun.backends.cuda.kernels.ptx import unpack_lanes
from llmrun.backends.cuda.kernels.threads import (
    WARP_COUNT, compute_warp_absmax, count_items, get_lane_id, iterate_warp_tasks, unrolled_loop,
    warp_reduce,
)  # fmt: skip
from llmrun.compiler import F32, I8, I32, Pointer, Value, loop, when
from llmrun.core.quant_types import GROUP_SIZE, QuantType
from llmrun.runtime.kernels.row_access import RowAccess, quantize_group
from llmrun.runtime.kernels.panels import PANEL_SIZE

ROWS_PER_WARP = 40  # on the tensor cores; a warp reads them even past the batch's end
TILE_SIZE = ROWS_PER_WARP * WARP_COUNT
_GROUP = np.dtype(
    [
        ("quants", np.int8, (TILE_SIZE, 4, 2, 4)),
        ("scales", np.float32, TILE_SIZE),
        ("sums", np.float32, TILE_SIZE),
    ]
)


def count_groups[T: (int, Value)](width: T) -> T:
    return (width + (GROUP_SIZE - 1)) // GROUP_SIZE


@dataclass(frozen=True)
class ActivationGroup:
    """One int8 group of every row of a tile."""

    start: Pointer

    @staticmethod
    def from_tile(tile: Pointer, group: Value) -> "ActivationGroup":
        return ActivationGroup(tile + group * _GROUP.itemsize)

    @property
    def scales(self) -> Pointer:
        return (self.start + TILE_SIZE * GROUP_SIZE).view(F32)

    @property
    def sums(self) -> Pointer:
        """-128 times the sum of a row's quants, times its scale."""
        return self.scales + TILE_SIZE

    def load_words(self, row: Value) -> list[Value]:
        """Load a row's quants, in column order."""
        stored = [word for i in (0, 4) for word in unpack_lanes(self._get_row(row).load(i, 4))]
        return stored[::2] + stored[1::2]

    def load_word_pair(self, row: Value, first: Value) -> list[Value]:
        """Load words `first` and `first + 4`."""
        return unpack_lanes(self._get_row(row).load(2 * first, 2))

    def store(self, row: Value, x: Value) -> None:
        """Quantize a warp's 32 floats."""
        quant, scale = quantize_group(x, compute_warp_absmax(x))
        total, word = warp_reduce(quant, operator.add), get_lane_id() // 4
        self._get_row(row).view(I8)[word % 4 * 8 + word // 4 * 4 + get_lane_id() % 4] = quant.to(I8)
        with when(get_lane_id().equals(0)):
            self.scales[row], self.sums[row] = scale, (total * -128).to(F32) * scale

    def _get_row(self, row: Value) -> Pointer:
        return (self.start + row * GROUP_SIZE).view(I32)


class CudaRowAccess(RowAccess):
    """A warp computes one group of a row, and a lane one column.

    Each warp reduces a whole row for itself, which is faster than waiting for another warp.
    """

    lane_count, int8_tile_size, int8_tile_bytes = 1, TILE_SIZE, _GROUP.itemsize
    dot_task_shape = 1, 1

    def __init__(self, unroll_factors: tuple[int, ...] = (32, 4)) -> None:
        self._unroll_factors = unroll_factors

    def count_items(self, width: int) -> tuple[int, int]:
        return count_items(count_groups(width)), 1

    def iterate_rows(
        self, item: Value, row_count: Value, width: Value
    ) -> Iterator[tuple[Value, Iterable[Value]]]:
        for row, group in iterate_warp_tasks(item, count_groups(width)):
            yield row, [group * GROUP_SIZE]

    def iterate_groups(self, width: Value) -> Iterator[list[Value]]:
        for groups in unrolled_loop(count_groups(width), *self._unroll_factors):
            yield [group * GROUP_SIZE for group in groups]

    def count_task_items(self, task_count: int) -> int:
        return count_items(task_count)

    def iterate_tasks(self, item: Value, task_count: Value) -> Iterator[tuple[Value, Value]]:
        return iterate_warp_tasks(item, task_count)

    def iterate_unrolled(self, count: Value) -> Iterator[list[Value]]:
        return ([first + offset for offset in range(8)] for first in loop(0, count, 8))

    def get_columns(self, column: Value) -> Value:
        return (column + get_lane_id()).to(I32)

    def load(self, row: Pointer, column: Value) -> Value:
        return (row + get_lane_id())[column]

    def store(self, row: Pointer, column: Value, x: Value) -> None:
        row[column + get_lane_id()] = x

    def store_int8(self, buffer: Pointer, row: Value, column: Value, x: Value) -> None:
        tile = buffer.row(row // TILE_SIZE)
        ActivationGroup.from_tile(tile, column // GROUP_SIZE).store(row % TILE_SIZE, x)

    def load_weights(
        self, quant_type: QuantType, panels: Pointer, row: Value, column: Value
    ) -> Value:
        panel, lane = panels.row(row // PANEL_SIZE), get_lane_id()
        weights = WeightGroup(quant_type, panel, column // GROUP_SIZE, row % PANEL_SIZE, 1)
        quant_value = weights.load_values(lane // 4) >> (lane % 4 * 8).to(I32) & 0xFF
        scale = weights.load_scales(lane // quant_type.group_size)  # type: ignore[arg-type]
        x: Value = (quant_value - quant_type.zero_point).to(F32) * scale
        return x + weights.load_offsets() if quant_type.has_offset else x

    def reduce(self, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
        return warp_reduce(x, combine)

    def prefetch(self, row: Pointer, column: Value) -> None:
        """Other warps hide the latency."""

    def dequantize(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        groups = tiles.view(_GROUP)  # [tile, group]
        quants = groups["quants"].swapaxes(3, 4).reshape(*groups.shape, TILE_SIZE, GROUP_SIZE)
        floats: NDArray[np.float32] = quants * groups["scales"][..., None]
        return floats.swapaxes(1, 2).reshape(len(tiles) * TILE_SIZE, -1)
