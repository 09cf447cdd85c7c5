"""A lazily read tensor: its rows stay in the file until they are requested."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmrun.core.quant_types import QuantizedRows, QuantType

Rows = NDArray[Any] | QuantizedRows
"""Quantized rows, or a C-contiguous 2-D array of float32, float16 or bfloat16."""


def dequantize_rows(rows: Rows) -> NDArray[np.float32]:
    return (
        rows.dequantize()
        if isinstance(rows, QuantizedRows)
        else rows.astype(np.float32, copy=False)
    )


def map_arrays(transform: Callable[[NDArray[Any]], NDArray[Any]], rows: Rows) -> Rows:
    """Apply `transform` to a float array, or to each array of quantized rows."""
    if not isinstance(rows, QuantizedRows):
        return transform(rows)
    arrays = {name: part for name, part in vars(rows).items() if isinstance(part, np.ndarray)}
    return QuantizedRows(rows.quant_type, **{name: transform(a) for name, a in arrays.items()})


def concatenate_rows(parts: Sequence[Rows]) -> Rows:
    """All parts must have the same type."""
    if not isinstance(first := parts[0], QuantizedRows):
        return np.concatenate(parts)  # type: ignore[arg-type]
    names = [name for name, array in vars(first).items() if isinstance(array, np.ndarray)]
    arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    return QuantizedRows(first.quant_type, **arrays)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A row-major N-D tensor, read as a matrix whose rows run over all axes but the last.

    A weight matrix is [outputs, inputs], so that y = W @ x. A vector is one row.
    """

    name: str
    shape: tuple[int, ...]
    dtype_name: str  # the file format's name for the type
    quant_type: QuantType | None  # None if `read` returns floats
    read: Callable[[int, int], Rows]  # returns rows [start, stop); thread-safe

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def column_count(self) -> int:
        return self.shape[-1]

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    def dequantize(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        return dequantize_rows(self.read(start, self.row_count if stop is None else stop))

    def slice_rows(self, first: int, end: int) -> "Tensor":
        """Return a 2-D view of rows [first, end)."""

        def read(start: int, stop: int) -> Rows:
            return self.read(first + start, first + stop)

        return replace(self, shape=(end - first, self.column_count), read=read)

    def select(self, index: int) -> "Tensor":
        """Return a 2-D view of one index of the first axis."""
        row_count = self.row_count // self.shape[0]
        return self.slice_rows(index * row_count, (index + 1) * row_count)

    def slice_matrix_rows(self, first: int, end: int) -> "Tensor":
        """Return a view of `[:, first:end]` of a 3-D tensor."""
        return stack_tensors([self.select(i).slice_rows(first, end) for i in range(self.shape[0])])

    def slice_columns(self, first: int, end: int) -> "Tensor":
        """If the tensor is quantized, `first` and `end` must be at block boundaries."""

        def slice_array(array: NDArray[Any]) -> NDArray[Any]:
            stride = self.column_count // array.shape[1]  # tensor columns per array column
            return np.ascontiguousarray(array[:, first // stride : end // stride])

        def read(start: int, stop: int) -> Rows:
            return map_arrays(slice_array, self.read(start, stop))

        return replace(self, shape=(*self.shape[:-1], end - first), read=read)


def stack_tensors(parts: Sequence[Tensor]) -> Tensor:
    """Return a view with a new first axis. All parts must have the same shape and type."""
    row_count = parts[0].row_count

    def read(start: int, stop: int) -> Rows:
        chunks = [
            parts[index].read(max(0, start - offset), min(row_count, stop - offset))
            for index in range(start // row_count, -(-stop // row_count))
            for offset in [index * row_count]
        ]
        return chunks[0] if len(chunks) == 1 else concatenate_rows(chunks)

    return replace(parts[0], shape=(len(parts), *parts[0].shape), read=read)
