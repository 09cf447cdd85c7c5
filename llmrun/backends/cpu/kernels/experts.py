"""The matmuls of a mixture of experts. Rows are sorted by expert, so each panel is read once.

The host knows only a bound on the number of selected experts: the record count of `bound`. The work
items of that bound are mapped evenly onto those that exist.
"""

from collections.abc import Iterator
from typing import NamedTuple

from llmrun.backends.cpu.kernels.activations import TILE_SIZE, ActivationGroup, count_tiles
from llmrun.backends.cpu.kernels.matmul import call_multiply_panel
from llmrun.compiler import (
    F32, I64, Bytes, Floats, Int, Ints, Longs, Pointer, Value, Variable, constant, fma, kernel,
    loop, minimum, when, where,
)  # fmt: skip
from llmrun.compiler.math import apply_activation, zeros
from llmrun.core.config import Activation
from llmrun.core.quant_types import GROUP_SIZE
from llmrun.runtime.kernels.tables import ExpertMatrix, Panel, load_count, locate_expert_panel
from llmrun.runtime.kernels.panels import PANEL_SIZE


class ExpertTask(NamedTuple):
    """A selected expert's sorted rows. Record 0 of a table holds only the number of the others."""

    expert: Value
    first_row: Value  # the start of a tile
    row_count: Value


@kernel
def sort_by_expert(
    rows: Longs, expert_ids: Ints, top_k: Int, expert_count: Int, cursors: Longs, tasks: Longs,
    sources: Longs,
) -> None:  # fmt: skip
    """A counting sort. `sources` gets the (row, slot) of each sorted row."""

    def iterate_slots() -> Iterator[tuple[Value, Value, Value]]:
        for row in loop(0, load_count(rows)):
            for slot in loop(0, top_k):
                yield row, slot, expert_ids.row(row)[slot].to(I64)

    task_count, first_row = Variable(constant(0, I64)), Variable(constant(0, I64))
    for expert in loop(0, expert_count):
        cursors[expert] = constant(0, I64)
    for _, _, expert in iterate_slots():
        cursors[expert] += 1
    for expert in loop(0, expert_count):
        row_count, cursors[expert] = cursors[expert], first_row.value
        with when(row_count > 0):
            task_count.value += 1
            for field, value in enumerate(ExpertTask(expert, first_row.value, row_count)):
                tasks.row(task_count.value)[field] = value
            first_row.value += count_tiles(row_count) * TILE_SIZE
    tasks[0] = task_count.value
    for row, slot, expert in iterate_slots():
        source = sources.row(cursors[expert])
        source[0], source[1], cursors[expert] = row, slot, cursors[expert] + 1


@kernel
def gather_expert_rows(
    item: Int, bound: Longs, tasks: Longs, sources: Longs, x: Bytes, group_count: Int,
    slot_count: Int, out: Bytes,
) -> None:  # fmt: skip
    """Copy int8 rows into sorted order. If `slot_count` is above 1, x has columns for each slot."""
    for index in _iterate_items(item, bound, tasks):
        task = _load_task(tasks, index)
        for _, sorted_row, row, slot in _iterate_rows(task, sources):
            for group in loop(0, group_count):
                column = (group * slot_count + minimum(slot, slot_count - 1)) * GROUP_SIZE
                target = ActivationGroup.from_buffer(out, sorted_row, group * GROUP_SIZE)
                target.copy_from(ActivationGroup.from_buffer(x, row, column))


@kernel
def expert_up_matmul(
    variant: tuple[Activation, int], item: Int, scratch: Bytes, bound: Longs, tasks: Longs,
    sources: Longs, matrices: Longs, panel_count: Int, x: Bytes, group_count: Int, top_k: Int,
    out: Bytes,
) -> None:  # fmt: skip
    """An item is one panel of one expert. The variant is (activation, number of matrices)."""
    activation, matrix_count = variant
    for index in _iterate_items(item, bound, tasks):
        task, panel_index = _load_task(tasks, index // panel_count), index % panel_count
        next_expert = _load_task(tasks, minimum((index + 1) // panel_count, tasks[0] - 1)).expert
        records = [matrices.load_record(i, ExpertMatrix) for i in range(matrix_count)]
        panels = [locate_expert_panel(matrix, task.expert, panel_index) for matrix in records]
        panels.append(locate_expert_panel(records[0], next_expert, (index + 1) % panel_count))
        results = [
            scratch.view(F32, PANEL_SIZE).row(i * task.row_count) for i in range(matrix_count)
        ]
        for panel, next_panel, result in zip(panels, panels[1:], results):
            _multiply_panel(panel, next_panel, task, x, group_count, result)
        for offset, _, row, slot in _iterate_rows(task, sources):
            target = ActivationGroup.from_buffer(
                out, row, (panel_index * top_k + slot) * GROUP_SIZE
            )
            target.prefetch_for_write()
            projections = (result.row(offset).load(0, PANEL_SIZE) for result in results)
            results[0].row(offset)[0] = apply_activation(activation, *projections)
        for offset, _, row, slot in _iterate_rows(task, sources):
            target = ActivationGroup.from_buffer(
                out, row, (panel_index * top_k + slot) * GROUP_SIZE
            )
            target.store(results[0].row(offset).load(0, PANEL_SIZE))


@kernel
def expert_down_matmul(
    item: Int, scratch: Bytes, rows: Longs, tasks: Longs, sources: Longs, matrices: Longs,
    x: Bytes, group_count: Int, routing_weights: Floats, out: Floats,
) -> None:  # fmt: skip
    """An item is one panel of every selected expert, whose results it adds in order."""
    row_count, matrix = load_count(rows), matrices.load_record(0, ExpertMatrix)
    totals = scratch.view(F32, PANEL_SIZE)
    result = totals.row(row_count)
    for row in loop(0, row_count):
        totals.row(row)[0] = zeros()
    for index in loop(0, tasks[0]):
        task, is_last = _load_task(tasks, index), (index + 1).equals(tasks[0])
        next_expert = _load_task(tasks, where(is_last, 0 * index, index + 1)).expert
        next_panel = locate_expert_panel(matrix, next_expert, where(is_last, item + 1, item))
        _multiply_panel(
            locate_expert_panel(matrix, task.expert, item), next_panel, task, x, group_count, result
        )
        for offset, _, row, slot in _iterate_rows(task, sources):
            y, total = (
                array.load(0, PANEL_SIZE) for array in (result.row(offset), totals.row(row))
            )
            totals.row(row)[0] = fma(y, routing_weights.row(row)[slot], total)
    for row in loop(0, row_count):
        out.row(row)[item * PANEL_SIZE] = totals.row(row).load(0, PANEL_SIZE)


def _iterate_items(item: Value, bound: Pointer, tasks: Pointer) -> Iterator[Value]:
    return loop(item * tasks[0] // load_count(bound), (item + 1) * tasks[0] // load_count(bound))


def _load_task(tasks: Pointer, index: Value) -> ExpertTask:
    return tasks.load_record(index + 1, ExpertTask)


def _iterate_rows(task: ExpertTask, sources: Pointer) -> Iterator[tuple[Value, ...]]:
    """Yield each row's index in the task, its sorted index, its index in the batch and its slot."""
    for offset in loop(0, task.row_count):
        source = sources.row(task.first_row + offset)
        yield offset, task.first_row + offset, source[0], source[1]


def _multiply_panel(
    panel: Panel[Value], next_panel: Panel[Value], task: ExpertTask, x: Pointer, group_count: Value,
    out: Pointer,
) -> None:  # fmt: skip
    tiles = x.row(task.first_row // TILE_SIZE)
    call_multiply_panel(
        panel, tiles, task.row_count, group_count, out, next_panel=next_panel.weights
    )
