"""Activations. Each buffer is written by one op; the runtime decides which share storage."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple


class DType(StrEnum):
    FLOAT32 = "float32"
    INT32 = "int32"
    INT8 = "int8"  # groups of 32 columns with a scale each: the input of a matmul
    QUERY = "query"  # int16 heads with a scale each: the input of attention


class RowScope(StrEnum):
    """The rows of a batch that a buffer holds."""

    ALL = "all"
    OUTPUT = "output"  # the last `output_count` rows of each sequence


class HeadShape(NamedTuple):
    kv_head_count: int
    queries_per_kv_head: int
    head_dim: int


@dataclass(frozen=True, eq=False)
class Buffer:
    """[row, width], with one row for each token of the batch that is in `scope`."""

    name: str
    width: int
    dtype: DType = DType.FLOAT32
    scope: RowScope = RowScope.ALL
    heads: HeadShape | None = None  # set for DType.QUERY
    parent: "Buffer | None" = None  # set for a view of another buffer's columns
    column_offset: int = 0

    @property
    def base(self) -> "Buffer":
        return self.parent or self

    def slice_columns(self, start: int, end: int) -> "Buffer":
        """Return a view. A kernel that writes it, or reads it as int8, needs whole groups."""
        offset = self.column_offset + start
        return replace(self, width=end - start, parent=self.base, column_offset=offset)
