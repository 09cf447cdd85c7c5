"""Embedding, norm and float32 matmul, for every device. `rows` has a record for each row."""

import operator
from functools import partial

from llmrun.compiler import (
    F32, I64, Bytes, Float, Floats, Int, Longs, Variable, constant, fma, kernel, loop, minimum,
    when,
)  # fmt: skip
from llmrun.runtime.kernels.row_access import RowVariant
from llmrun.runtime.kernels.tables import load_count, load_entry


@kernel
def embed(
    variant: RowVariant, item: Int, rows: Longs, width: Int, out: Bytes,
    panels: Bytes, first_token_id: Int, token_count: Int, scale: Float,
) -> None:  # fmt: skip
    """`rows` holds the token ids, and the variant's option is the table's quant type."""
    access = variant.access
    for row, columns in access.iterate_rows(item, load_count(rows), width):
        index = load_entry(rows, row) - first_token_id
        for column in columns:
            x = Variable(constant(-0.0, F32, access.lane_count))
            with when((index >= 0) & (index < token_count)):
                x.value = access.load_weights(variant.option, panels, index, column) * scale
            variant.store(out, row, column, x.value)


@kernel
def rms_norm(
    variant: RowVariant, item: Int, rows: Longs, width: Int, out: Bytes,
    x: Floats, weight: Floats, eps: Float, residual: Floats,
) -> None:  # fmt: skip
    """The variant's option says whether there is a residual."""
    access = variant.access
    for row, columns in access.iterate_rows(item, load_count(rows), width):
        load = partial(access.load, x.row(row))
        inverse_rms = access.compute_inverse_rms(load, width, eps)
        for column in columns:
            y = load(column) * inverse_rms * access.load(weight, column)
            if variant.option:
                y = access.load(residual.row(row), column) + y
            variant.store(out, row, column, y)
            access.prefetch(x.row(row + 1), column)


@kernel
def rms_norm_heads(
    variant: RowVariant, item: Int, rows: Longs, width: Int, out: Bytes,
    x: Floats, weight: Floats, weight_width: Int, eps: Float, head_dim: Int,
) -> None:  # fmt: skip
    access = variant.access
    for row, columns in access.iterate_rows(item, load_count(rows), width):
        head, inverse_rms = Variable(constant(-1, I64)), Variable(constant(0.0, F32))
        for column in columns:
            with when(column // head_dim > head.value):
                head.value = column // head_dim
                load = partial(access.load, x.row(row) + head.value * head_dim)
                inverse_rms.value = access.compute_inverse_rms(load, head_dim, eps)
            y = access.load(x.row(row), column) * inverse_rms.value
            variant.store(out, row, column, y * access.load(weight, column % weight_width))
            access.prefetch(x.row(row + 1), column)


@kernel
def float_matmul(
    variant: RowVariant, item: Int, rows: Longs, width: Int, out: Floats,
    x: Floats, weight: Floats, bias: Floats, column_count: Int,
) -> None:  # fmt: skip
    """A task is a few outputs of a few rows. Each lane sums every 32nd product, in order."""
    access = variant.access
    row_count, output_count = access.dot_task_shape
    for tile, task in access.iterate_tasks(item, (width + output_count - 1) // output_count):
        outputs = [minimum(task * output_count + i, width - 1) for i in range(output_count)]
        for row in loop(tile * row_count, minimum((tile + 1) * row_count, load_count(rows))):
            totals = [Variable(constant(0.0, F32, access.lane_count)) for _ in outputs]
            sources = x.row(row), *map(weight.row, outputs)
            for columns in access.iterate_groups(column_count):
                for y, *weights in [[access.load(each, c) for each in sources] for c in columns]:
                    for total, w in zip(totals, weights):
                        total.value = fma(w, y, total.value)
            for output, total in zip(outputs, totals):
                result = Variable(access.reduce(total.value, operator.add))
                with when(bias.is_not_null):
                    result.value += bias[output]
                out.row(row)[output] = result.value
