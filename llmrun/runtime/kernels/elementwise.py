"""Row kernels that compute each element on its own, for every device."""

from llmrun.compiler import I32, Bytes, Float, Floats, Int, Longs, kernel, where
from llmrun.compiler.math import apply_activation, tanh
from llmrun.runtime.kernels.row_access import RowVariant
from llmrun.runtime.kernels.tables import RowPosition, load_count, load_entry, load_record


@kernel
def add(
    variant: RowVariant, item: Int, rows: Longs, width: Int, out: Bytes, x: Floats, y: Floats
) -> None:
    access = variant.access
    for row, columns in access.iterate_rows(item, load_count(rows), width):
        for column in columns:
            total = access.load(x.row(row), column) + access.load(y.row(row), column)
            variant.store(out, row, column, total)


@kernel
def activate(
    variant: RowVariant, item: Int, rows: Longs, width: Int, out: Bytes, x: Floats, up: Floats
) -> None:
    """The variant's option is (activation, whether there is an `up`, whether x is one column)."""
    access, (activation, has_up, is_broadcast) = variant.access, variant.option
    for row, columns in access.iterate_rows(item, load_count(rows), width):
        for column in columns:
            gate = x.row(row)[0] if is_broadcast else access.load(x.row(row), column)
            y = apply_activation(
                activation, gate, access.load(up.row(row), column) if has_up else 1.0
            )
            variant.store(
                out, row, column, where(access.get_columns(column) < width.to(I32), y, 0.0)
            )


@kernel
def scale(
    variant: RowVariant, item: Int, rows: Longs, width: Int, out: Bytes, x: Floats, factor: Float
) -> None:
    access = variant.access
    for row, columns in access.iterate_rows(item, load_count(rows), width):
        for column in columns:
            variant.store(out, row, column, access.load(x.row(row), column) * factor)


@kernel
def scale_by_position(
    variant: RowVariant, item: Int, rows: Longs, width: Int, out: Bytes, x: Floats, factors: Floats
) -> None:
    access = variant.access
    for row, columns in access.iterate_rows(item, load_count(rows), width):
        factor = factors[load_record(rows, row, RowPosition).position]
        for column in columns:
            variant.store(out, row, column, access.load(x.row(row), column) * factor)


@kernel
def soft_cap(
    variant: RowVariant, item: Int, rows: Longs, width: Int, out: Bytes, x: Floats, cap: Float
) -> None:
    access = variant.access
    for row, columns in access.iterate_rows(item, load_count(rows), width):
        for column in columns:
            y = access.load(x.row(row), column)
            variant.store(out, row, column, tanh(y / cap) * cap + (y - y))  # y - y keeps a NaN


@kernel
def gather_rows(
    variant: RowVariant, item: Int, rows: Longs, width: Int, out: Bytes, x: Floats
) -> None:
    """`rows` holds the row of `x` to copy into each row of `out`."""
    access = variant.access
    for row, columns in access.iterate_rows(item, load_count(rows), width):
        source = x.row(load_entry(rows, row))
        for column in columns:
            variant.store(out, row, column, access.load(source, column))
