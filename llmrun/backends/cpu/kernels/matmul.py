"""int8 matmul. A work item multiplies a panel of weights with every row of the batch.

Each lane owns one output. It sums a group's products exactly, in int32, and adds the groups from
left to right, so the result is bitwise identical for every tile shape and instruction set.
"""

from llmrun.backends.cpu.kernels.activations import (
    TILE_BYTES, TILE_SIZE, ActivationGroup, count_tiles,
)  # fmt: skip
from llmrun.compiler import (
    F32, I32, Bytes, Floats, Int, Longs, Pointer, Value, Variable, constant, fma, get_target,
    kernel, loop, minimum, switch, when, where,
)  # fmt: skip
from llmrun.compiler.math import apply_activation, zeros
from llmrun.compiler.values import Operand, as_value
from llmrun.core.config import Activation
from llmrun.core.quant_types import GROUP_SIZE, QuantType
from llmrun.runtime.kernels.tables import Panel, load_count
from llmrun.runtime.kernels.panels import (
    PANEL_SIZE,
    STEPS_PER_GROUP,
    WeightGroup,
    compute_group_bytes,
)

_WEIGHT_PREFETCH_BYTES, _INPUT_PREFETCH_BYTES = 4096, 1024  # distances


@kernel
def matmul(
    item: Int, panels: Longs, x: Bytes, rows: Longs, group_count: Int, accumulate: Int
) -> None:
    """out = weights @ x + bias, or with `accumulate`, out += the same."""
    panel = panels.load_record(item, Panel)
    out = Pointer.from_address(panel.out, F32, panel.out_stride)
    call_multiply_panel(
        panel, x + panel.input_offset, load_count(rows), group_count, out, accumulate
    )


@kernel
def gated_matmul(
    variant: Activation, item: Int, scratch: Bytes,
    gate_panels: Longs, up_panels: Longs, x: Bytes, rows: Longs, group_count: Int, out: Bytes,
) -> None:  # fmt: skip
    """activation(gate @ x) * (up @ x). One panel of each produces one group of `out`."""
    row_count, gate = load_count(rows), scratch.view(F32, PANEL_SIZE)
    up = gate.row(row_count)
    for panels, result in ((gate_panels, gate), (up_panels, up)):
        panel = panels.load_record(item, Panel)
        call_multiply_panel(panel, x, row_count, group_count, result)
    for row in loop(0, row_count):
        ActivationGroup.from_buffer(out, row, item * GROUP_SIZE).prefetch_for_write()
        gate_row, up_row = (result.row(row).load(0, PANEL_SIZE) for result in (gate, up))
        gate.row(row)[0] = apply_activation(variant, gate_row, up_row)
    for row in loop(0, row_count):
        hidden = gate.row(row).load(0, PANEL_SIZE)
        ActivationGroup.from_buffer(out, row, item * GROUP_SIZE).store(hidden)


def call_multiply_panel(
    panel: Panel[Value], x: Pointer, row_count: Value, group_count: Value, out: Pointer,
    accumulate: Operand = 0, next_panel: Value | None = None,
) -> None:  # fmt: skip
    """`next_panel` is the address to prefetch, unless that follows this panel."""
    jump = 0 if next_panel is None else next_panel - (panel.weights + panel.byte_count)
    multiply_panel.call(
        panel.kernel_id, panel=Pointer.from_address(panel.weights),
        bias=Pointer.from_address(panel.bias, F32), x=x, row_count=row_count,
        group_count=group_count, out=out, accumulate=as_value(accumulate),
        prefetch_jump=as_value(jump),
    )  # fmt: skip


@kernel
def multiply_panel(
    variant: tuple[QuantType, bool], panel: Bytes, bias: Floats, x: Bytes, row_count: Int,
    group_count: Int, out: Floats, accumulate: Int, prefetch_jump: Int,
) -> None:  # fmt: skip
    """If the variant's flag is set, the next panel starts `prefetch_jump` bytes after this one."""
    quant_type, has_jump = variant
    tile_count, group_bytes = count_tiles(row_count), compute_group_bytes(quant_type)
    # Weights are prefetched at a constant rate over all tiles, as far ahead as the first needs.
    panel_bytes = group_count * group_bytes
    prefetch_offset = Variable(panel_bytes - panel_bytes // tile_count + _WEIGHT_PREFETCH_BYTES)

    for tile in loop(0, tile_count):
        tile_rows = minimum(row_count - tile * TILE_SIZE, TILE_SIZE)
        for count in switch(tile_rows, range(1, TILE_SIZE + 1)):
            lane_count = get_target().choose_lane_count(count, get_target().matmul_accumulators)
            pass_count = tile_count * (PANEL_SIZE // lane_count)
            prefetch_stride = (pass_count + (group_bytes - 1)) // pass_count
            results = out.row(tile * TILE_SIZE)
            for row in range(count):
                results.row(row).prefetch(PANEL_SIZE, write=True)
            for first in loop(0, PANEL_SIZE, lane_count):
                totals = [Variable(zeros(lane_count)) for _ in range(count)]
                for group in loop(0, group_count):
                    offset = prefetch_offset.value
                    if has_jump:
                        offset += where(offset < panel_bytes, 0, prefetch_jump)
                    (panel + offset).prefetch(prefetch_stride)
                    prefetch_offset.value += prefetch_stride
                    inputs = x.row(tile) + group * TILE_BYTES
                    (inputs + _INPUT_PREFETCH_BYTES).prefetch(count * TILE_BYTES // TILE_SIZE)
                    weights = WeightGroup(quant_type, panel, group, first, lane_count)
                    _add_group(totals, weights, [ActivationGroup(inputs, i) for i in range(count)])
                _store_totals(totals, bias, first, results + first, accumulate)


def _add_group(totals: list[Variable], weights: WeightGroup, rows: list[ActivationGroup]) -> None:
    quant_type = weights.quant_type
    max_quant_value = max(quant_type.table or [2**quant_type.bits - 1])
    is_signed = get_target().needs_signed_weights(max_quant_value)
    load_values = weights.load_signed_values if is_signed else weights.load_values
    part_count = GROUP_SIZE // quant_type.group_size
    for part in range(part_count):
        sums = [constant(0, I32)] * len(rows)
        if quant_type.zero_point and not is_signed:  # start at -zero_point * sum(x)
            shift = (128 // quant_type.zero_point).bit_length() - 1
            sums = [row.load_correction(part, part_count) >> shift for row in rows]
        steps = range(
            part * STEPS_PER_GROUP // part_count, (part + 1) * STEPS_PER_GROUP // part_count
        )
        operands = ((load_values(step), (x.load_quants(step) for x in rows)) for step in steps)
        sums = get_target().dot_steps(sums, operands, max_quant_value)
        scales = weights.load_scales(part)
        for total, group_sum, row in zip(totals, sums, rows):
            total.value = fma(group_sum.to(F32), scales * row.load_scale(), total.value)
    if quant_type.has_offset:
        offsets = weights.load_offsets() * (-1 / 128)
        for total, row in zip(totals, rows):
            total.value = fma(
                offsets, row.load_correction().to(F32) * row.load_scale(), total.value
            )


def _store_totals(
    totals: list[Variable], bias: Pointer, first_row: Value, out: Pointer, accumulate: Value
) -> None:
    lane_count = totals[0].value.lane_count
    with when(bias.is_not_null):
        for total in totals:
            total.value += bias.load(first_row, lane_count)
    with when(accumulate > 0):
        for row, total in enumerate(totals):
            total.value += out.row(row).load(0, lane_count)
    for row, total in enumerate(totals):
        out.row(row)[0] = total.value
