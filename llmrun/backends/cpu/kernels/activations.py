"""Activations on the CPU. A matmul's input is rows of int8 groups, each with its own scale.

Rows are stored in tiles of six, which share every load of a weight. For each group of 32 columns a
tile has four cache lines of its own. They hold, for each row, 32 quants, a float32 scale and
-128 times the quants' sum; and then, for each row, the sum of its first 16 quants.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llmrun.compiler import (
    F32, I8, I16, I32, Pointer, Value, constant, get_target, loop, minimum, reduce_lanes,
)  # fmt: skip
from llmrun.compiler.math import compute_absmax
from llmrun.compiler.values import concatenate
from llmrun.core.quant_types import GROUP_SIZE, QuantType
from llmrun.runtime.kernels.row_access import RowAccess, quantize_group
from llmrun.runtime.kernels.panels import PANEL_SIZE, STEPS_PER_GROUP, WeightGroup

TILE_SIZE = 6
TILE_BYTES = 256  # for one group
_ROW = np.dtype([("quants", np.int8, GROUP_SIZE), ("scale", np.float32), ("correction", np.int32)])
_HALF_SUMS_OFFSET = TILE_SIZE * _ROW.itemsize


def iterate_tile_rows(tile: Value, row_count: Value) -> Iterator[Value]:
    return loop(tile * TILE_SIZE, minimum(tile * TILE_SIZE + TILE_SIZE, row_count))


def count_tiles(row_count: Value) -> Value:
    return (row_count + (TILE_SIZE - 1)) // TILE_SIZE


def get_lane_indices() -> Value:
    return constant(range(GROUP_SIZE), I32)


@dataclass(frozen=True)
class ActivationGroup:
    """One int8 group of one row."""

    tile: Pointer
    row: Value | int  # within the tile

    @staticmethod
    def from_buffer(tiles: Pointer, row: Value, column: Value) -> "ActivationGroup":
        tile = tiles.row(row // TILE_SIZE) + column * (TILE_BYTES // GROUP_SIZE)
        return ActivationGroup(tile, row % TILE_SIZE)

    @property
    def _words(self) -> Pointer:
        return (self.tile + self.row * _ROW.itemsize).view(I32)

    @property
    def _half_sum(self) -> Pointer:
        return (self.tile + _HALF_SUMS_OFFSET).view(I16) + self.row

    def load_quants(self, step: int) -> Value:
        """Load four quants as one word."""
        return self._words[step]

    def load_scale(self) -> Value:
        return self._words.view(F32)[8]

    def load_correction(self, part: int = 0, part_count: int = 1) -> Value:
        """Load -128 times the sum of the quants, or of one half of them."""
        if part_count == 1:
            return self._words[9]
        first_half = self._half_sum[0].to(I32) * -128
        return self._words[9] - first_half if part else first_half

    def prefetch_for_write(self) -> None:
        self._words.prefetch(write=True)

    def copy_from(self, source: "ActivationGroup") -> None:
        self._words[0], self._words[8] = source._words.load(0, 8), source._words.load(8, 2)
        self._half_sum[0] = source._half_sum[0]

    def store(self, x: Value) -> None:
        """Quantize 32 floats."""
        quants, scale = quantize_group(x, compute_absmax(x))
        first, second = (reduce_lanes(half, operator.add) for half in quants.split(GROUP_SIZE // 2))
        self._words.view(I8)[0] = quants.to(I8)
        self._words.view(F32)[8] = scale
        self._words[9] = (first + second) * -128
        self._half_sum[0] = first.to(I16)


def get_used_byte_ranges(row_count: int) -> list[tuple[int, int]]:
    """Return the (offset, size) ranges of a group that hold its tile's first rows."""
    return [(0, row_count * _ROW.itemsize), (_HALF_SUMS_OFFSET, row_count * 2)]


class CpuRowAccess(RowAccess):
    """A work item is a tile of rows."""

    lane_count, int8_tile_size, int8_tile_bytes = GROUP_SIZE, TILE_SIZE, TILE_BYTES
    dot_task_shape = 48, 3

    def count_items(self, width: int) -> tuple[int, int]:
        return 1, TILE_SIZE

    def iterate_rows(
        self, item: Value, row_count: Value, width: Value
    ) -> Iterator[tuple[Value, Iterable[Value]]]:
        for row in iterate_tile_rows(item, row_count):
            yield row, loop(0, width, GROUP_SIZE)

    def iterate_groups(self, width: Value) -> Iterator[list[Value]]:
        return ([column] for column in loop(0, width, GROUP_SIZE))

    def count_task_items(self, task_count: int) -> int:
        return task_count

    def iterate_tasks(self, item: Value, task_count: Value) -> Iterator[tuple[Value, Value]]:
        yield item // task_count, item % task_count

    def iterate_unrolled(self, count: Value) -> Iterator[list[Value]]:
        return ([index] for index in loop(0, count))

    def get_columns(self, column: Value) -> Value:
        return get_lane_indices() + column.to(I32)

    def load(self, row: Pointer, column: Value) -> Value:
        return row.load(column, GROUP_SIZE)

    def store(self, row: Pointer, column: Value, x: Value) -> None:
        row[column] = x

    def store_int8(self, buffer: Pointer, row: Value, column: Value, x: Value) -> None:
        ActivationGroup.from_buffer(buffer, row, column).store(x)
        ActivationGroup.from_buffer(buffer, row + TILE_SIZE, column).prefetch_for_write()

    def load_weights(
        self, quant_type: QuantType, panels: Pointer, row: Value, column: Value
    ) -> Value:
        lane_count, panel = get_target().lane_count, panels.row(row // PANEL_SIZE)
        lane, first_row = row % lane_count, row % PANEL_SIZE // lane_count * lane_count
        weights = WeightGroup(quant_type, panel, column // GROUP_SIZE, first_row, lane_count)
        parts = []
        for step in range(STEPS_PER_GROUP):
            quant_values = weights.load_values(step).lane(lane).view(I8).zero_extend(I32)
            scale = weights.load_scales(step * 4 // quant_type.group_size).lane(lane)
            x = (quant_values - quant_type.zero_point).to(F32) * scale
            parts.append(x + weights.load_offsets().lane(lane) if quant_type.has_offset else x)
        return concatenate(parts)

    def reduce(self, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
        return reduce_lanes(x, combine)

    def prefetch(self, row: Pointer, column: Value) -> None:
        (row + column).prefetch(GROUP_SIZE)

    def dequantize(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        records = tiles.reshape(len(tiles), -1, TILE_BYTES)[..., :_HALF_SUMS_OFFSET].view(_ROW)
        groups = records.swapaxes(1, 2)
        floats: NDArray[np.float32] = groups["quants"] * groups["scale"][..., None]
        return floats.reshape(len(tiles) * TILE_SIZE, -1)
