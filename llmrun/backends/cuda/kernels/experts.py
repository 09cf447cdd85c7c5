"""The matmuls of a mixture of experts. A warp multiplies one panel with one row.

Rows are not sorted by expert, so only the L2 cache saves repeated reads of a panel.
"""

from llmrun.backends.cuda.kernels.activations import TILE_SIZE, ActivationGroup
from llmrun.backends.cuda.kernels.matmul import GroupFactors, MatmulVariant, compute_group_terms
from llmrun.backends.cuda.kernels.panels import WeightGroup
from llmrun.backends.cuda.kernels.threads import get_lane_id, iterate_warp_tasks
from llmrun.compiler import (
    F32, I64, Bytes, Floats, Int, Ints, Longs, Pointer, Value, Variable, fma, kernel, loop, switch,
    when,
)  # fmt: skip
from llmrun.compiler.math import apply_activation, zeros
from llmrun.core.quant_types import QUANT_TYPES
from llmrun.runtime.kernels.tables import ExpertMatrix, Panel, locate_expert_panel
from llmrun.runtime.kernels.panels import PANEL_SIZE, STEPS_PER_GROUP


@kernel
def expert_up_matmul(
    variant: MatmulVariant, item: Int, matrices: Longs, matrix_count: Int, panel_count: Int,
    expert_ids: Ints, top_k: Int, x: Bytes, group_count: Int, out: Bytes,
) -> None:  # fmt: skip
    for row, group in iterate_warp_tasks(item, panel_count * top_k):
        expert = expert_ids.row(row)[group % top_k].to(I64)
        gate, up = Variable(zeros(1)), Variable(zeros(1) + 1.0)
        for index in loop(0, matrix_count):
            matrix = matrices.load_record(index, ExpertMatrix)
            panel = locate_expert_panel(matrix, expert, group // top_k)
            y = _multiply_panel(variant, panel, x, row, 0, 1, group_count)
            for position in switch(index, (0, 1)):
                (gate, up)[position].value = y
        hidden = apply_activation(variant.activation, gate.value, up.value)
        ActivationGroup.from_tile(out.row(row // TILE_SIZE), group).store(row % TILE_SIZE, hidden)


@kernel
def expert_down_matmul(
    variant: MatmulVariant, item: Int, matrices: Longs, panel_count: Int, expert_ids: Ints,
    top_k: Int, x: Bytes, group_count: Int, routing_weights: Floats, out: Floats,
) -> None:  # fmt: skip
    for row, index in iterate_warp_tasks(item, panel_count):
        matrix, total = matrices.load_record(0, ExpertMatrix), Variable(zeros(1))
        for slot in loop(0, top_k):
            panel = locate_expert_panel(matrix, expert_ids.row(row)[slot].to(I64), index)
            y = _multiply_panel(variant, panel, x, row, slot, top_k, group_count)
            total.value = fma(y, routing_weights.row(row)[slot], total.value)
        out.row(row)[index * PANEL_SIZE + get_lane_id()] = total.value


def _multiply_panel(
    variant: MatmulVariant, panel: Panel[Value], x: Pointer, row: Value, first_group: Value | int,
    group_stride: Value | int, group_count: Value,
) -> Value:  # fmt: skip
    """Return this lane's output of `panel`, for the given groups of one row of x."""
    total, tile = Variable(zeros(1)), x.row(row // TILE_SIZE)
    start, bias = Pointer.from_address(panel.weights), Pointer.from_address(panel.bias, F32)
    for kernel_id in switch(panel.kernel_id, map(QUANT_TYPES.index, variant.quant_types)):
        for group in loop(0, group_count):
            weights = WeightGroup(QUANT_TYPES[kernel_id], start, group, get_lane_id(), 1)
            values = [weights.load_signed_values(step) for step in range(STEPS_PER_GROUP)]
            inputs = ActivationGroup.from_tile(tile, group * group_stride + first_group)
            for term in compute_group_terms(values, GroupFactors(weights), inputs, row % TILE_SIZE):
                total.value = fma(*term, total.value)
    with when(bias.is_not_null):
        total.value += bias[get_lane_id()]
    return total.value
