"""int8 matmul. A thread block multiplies a panel of weights with every row of the batch.

A group's products have an exact sum, so any warp may compute it. Only the chain of FMAs that adds
the groups has an order, and one thread follows it for each output, as on the CPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from llmrun.backends.cuda.kernels.activations import ROWS_PER_WARP, TILE_SIZE, ActivationGroup
from llmrun.backends.cuda.kernels.panels import WeightGroup
from llmrun.backends.cuda.kernels.ptx import pack_lanes, unpack_lanes
from llmrun.backends.cuda.kernels.threads import (
    SCRATCH_BYTES, WARP_COUNT, get_lane_id, get_ptx, get_warp_id, grid_stride_loop, prefetch,
    unrolled_loop,
)  # fmt: skip
from llmrun.compiler import (
    F32, I32, I64, Bytes, Int, Longs, Pointer, Value, Variable, constant, fma, kernel, loop,
    minimum, switch, when,
)  # fmt: skip
from llmrun.compiler.math import ROUNDING_BIAS, ROUNDING_BIAS_BITS, apply_activation, zeros
from llmrun.core.config import Activation
from llmrun.core.quant_types import GROUP_SIZE, QUANT_TYPES, QuantType
from llmrun.runtime.kernels.tables import Panel, load_count
from llmrun.runtime.kernels.panels import PANEL_SIZE, STEPS_PER_GROUP, compute_group_bytes

_GROUPS_PER_WARP = 4  # in flight
_GROUPS_PER_BLOCK = WARP_COUNT * _GROUPS_PER_WARP

type Term = tuple[Value, Value]  # the factors of a product that is added to an output


class MatmulVariant(NamedTuple):
    quant_types: tuple[QuantType, ...]
    activation: Activation

    @property
    def name(self) -> str:
        return "_".join([*(quant_type.name for quant_type in self.quant_types), self.activation])


@kernel
def matmul(
    variant: MatmulVariant, item: Int, scratch: Bytes, panels: Longs, panels_per_item: Int,
    x: Bytes, rows: Longs, group_count: Int, accumulate: Int, gated: Bytes,
) -> None:  # fmt: skip
    """out = weights @ x + bias, or with `accumulate`, out += the same.

    If `gated` is not null, an item has a gate panel and an up panel, which produce one group of it.
    """
    for first_row in loop(0, load_count(rows), TILE_SIZE):
        row_count, tile = minimum(load_count(rows) - first_row, TILE_SIZE), first_row // TILE_SIZE
        for index in loop(item * panels_per_item, (item + 1) * panels_per_item):
            panel = panels.load_record(index, Panel)
            inputs = x.row(tile) + panel.input_offset
            operands = panel, inputs, first_row, row_count, group_count, accumulate
            for kernel_id in switch(panel.kernel_id, map(QUANT_TYPES.index, variant.quant_types)):
                product = _PanelProduct(QUANT_TYPES[kernel_id], *operands)
                with when(row_count <= WARP_COUNT):
                    product.multiply_with_dp4a(scratch.view(F32, SCRATCH_BYTES // 8))
                with when(row_count > WARP_COUNT):
                    product.multiply_with_mma()
            get_ptx().sync_block()
        with when(gated.is_not_null):
            outs = [_get_out(panels.load_record(2 * item + index, Panel)) for index in range(2)]
            for row in loop(get_warp_id(), row_count, WARP_COUNT):
                gate, up = (out.row(first_row + row)[get_lane_id()] for out in outs)
                hidden = apply_activation(variant.activation, gate, up)
                ActivationGroup.from_tile(gated.row(tile), item).store(row, hidden)


def prefetch_panels(table_address: Value, panel_count: Value, max_bytes: Value) -> None:
    """The whole grid prefetches the start of each panel."""
    panels = Pointer.from_address(table_address, I64, 8 * len(Panel._fields))
    for index in grid_stride_loop(panel_count):
        panel = panels.load_record(index, Panel)
        prefetch(Pointer.from_address(panel.weights), 0, minimum(panel.byte_count, max_bytes))


def _get_out(panel: Panel[Value]) -> Pointer:
    return Pointer.from_address(panel.out, F32, panel.out_stride)


class GroupFactors:
    """A group's scales and offsets, loaded once for all rows."""

    def __init__(self, weights: WeightGroup) -> None:
        quant_type = weights.quant_type
        self.scales = [
            weights.load_scales(part) for part in range(GROUP_SIZE // quant_type.group_size)
        ]
        self.offsets = [weights.load_offsets() * (-1 / 128)] if quant_type.has_offset else []

    def get_terms(self, sums: Sequence[Value], x_scale: Value, x_sum: Value) -> list[Term]:
        """`sums` has each part's integer sum. LLVM drops the load of an unused `x_sum`."""
        products = [(total, scales * x_scale) for total, scales in zip(sums, self.scales)]
        return products + [(offsets, x_sum) for offsets in self.offsets]


def compute_group_terms(
    values: list[Value], factors: GroupFactors, x: ActivationGroup, row: Value
) -> list[Term]:
    """Multiply one group of a lane's weights with one row."""
    sums = [constant(0, I32)] * len(factors.scales)
    for step, pair in enumerate(zip(values, x.load_words(row))):
        part = step * len(sums) // STEPS_PER_GROUP
        sums[part] = get_ptx().dp4a(sums[part], *pair)
    return factors.get_terms([total.to(F32) for total in sums], x.scales[row], x.sums[row])


@dataclass(frozen=True)
class _PanelProduct:
    """One panel times one tile of rows."""

    quant_type: QuantType
    panel: Panel[Value]
    x: Pointer
    first_row: Value
    row_count: Value
    group_count: Value
    accumulate: Value

    def multiply_with_dp4a(self, shared: Pointer) -> None:
        """For a few rows, where bandwidth is the limit. A lane owns a row of weights.

        The warps split a run of groups and store their terms in one half of `shared`. Then warp n
        sums those of row n, while the others fill the other half.
        """
        total, half = Variable(zeros(1)), Variable(self.row_count * 0)
        lane, slot = get_lane_id(), get_warp_id() * _GROUPS_PER_WARP
        for first in loop(0, self.group_count, _GROUPS_PER_BLOCK):
            self._prefetch(first + _GROUPS_PER_BLOCK)
            groups = [
                minimum(first + slot + i, self.group_count - 1) for i in range(_GROUPS_PER_WARP)
            ]
            weights = [self._get_weights(group, lane, 1) for group in groups]
            values = [
                [each.load_signed_values(step) for step in range(STEPS_PER_GROUP)]
                for each in weights
            ]
            factors = [GroupFactors(each) for each in weights]
            inputs = [ActivationGroup.from_tile(self.x, group) for group in groups]
            # The first row is peeled off the loop, so that its loads join those of the weights.
            for row in chain([self.row_count * 0], loop(1, self.row_count)):
                stored = shared.row(half.value).view(F32, 2 * PANEL_SIZE) + 2 * lane
                terms = [compute_group_terms(*each, row) for each in zip(values, factors, inputs)]
                terms_per_group = len(terms[0])
                for index, term in enumerate(chain(*terms)):
                    stored.row(slot * terms_per_group + index)[0] = pack_lanes(term)
                get_ptx().sync_block()
                with when(get_warp_id().equals(row)):
                    run_length = minimum(self.group_count - first, _GROUPS_PER_BLOCK)
                    for indices in unrolled_loop(run_length * terms_per_group, 16):
                        for pair in [stored.row(index).load(0, 2) for index in indices]:
                            total.value = fma(pair.lane(0), pair.lane(1), total.value)
                half.value ^= 1
        with when(get_warp_id() < self.row_count):
            self._store(total.value, get_warp_id(), get_lane_id())

    def multiply_with_mma(self) -> None:
        """For many rows. Each warp takes some of them, in fragments of eight, through all groups.

        A lane owns four adjacent rows of weights, and two rows of each fragment.
        """
        quad, quad_lane = get_lane_id() // 4, get_lane_id() % 4
        fragments = [get_warp_id() * ROWS_PER_WARP + row for row in range(0, ROWS_PER_WARP, 8)]
        totals = [[Variable(zeros(4)) for _ in range(2)] for _ in fragments]
        for first in loop(0, self.group_count, _GROUPS_PER_BLOCK):
            self._prefetch(first + _GROUPS_PER_BLOCK)
            with when(fragments[0] < self.row_count):
                for group in loop(first, minimum(first + _GROUPS_PER_BLOCK, self.group_count)):
                    weights = self._get_weights(group, 4 * quad, 4)
                    values = [
                        unpack_lanes(weights.load_signed_values(quad_lane + i)) for i in (0, 4)
                    ]
                    x, factors = ActivationGroup.from_tile(self.x, group), GroupFactors(weights)
                    for fragment, pair in zip(fragments, totals):
                        sums = self._mma(values, x.load_word_pair(fragment + quad, quad_lane))
                        row = fragment + 2 * quad_lane
                        floats = [unpack_lanes(each.load(row, 2)) for each in (x.scales, x.sums)]
                        for total, row_sums, x_scale, x_sum in zip(pair, sums, *floats):
                            for term in factors.get_terms(row_sums, x_scale, x_sum):
                                total.value = fma(*term, total.value)
            get_ptx().sync_block()  # keeps all warps on the same weights
        for fragment, pair in zip(fragments, totals):
            for index, total in enumerate(pair):
                with when((row := fragment + 2 * quad_lane + index) < self.row_count):
                    self._store(total.value, row, 4 * quad)

    def _mma(self, values: list[list[Value]], words: list[Value]) -> list[list[Value]]:
        """Return [row][part] sums for four rows of weights. Both inputs come by half-group."""
        sums: list[list[Value]] = [[], []]
        bias = constant(ROUNDING_BIAS_BITS, I32)  # the result then reads as a float, unconverted
        for halves in [(0, 1)] if self.quant_type.group_size == GROUP_SIZE else [(0,), (1,)]:
            biased = []
            for first in (0, 2):
                left = [word for half in halves for word in values[half][first : first + 2]]
                biased += get_ptx().mma(left, [words[half] for half in halves], bias)
            for row, parts in enumerate(sums):
                parts.append(pack_lanes(biased[row::2]).view(F32) - ROUNDING_BIAS)
        return sums

    def _get_weights(self, group: Value, first_row: Value, row_count: int) -> WeightGroup:
        panel = Pointer.from_address(self.panel.weights)
        return WeightGroup(self.quant_type, panel, group, first_row, row_count)

    def _prefetch(self, first_group: Value) -> None:
        group_bytes = compute_group_bytes(self.quant_type)
        end = minimum((first_group + _GROUPS_PER_BLOCK) * group_bytes, self.panel.byte_count)
        prefetch(Pointer.from_address(self.panel.weights), first_group * group_bytes, end)

    def _store(self, sums: Value, row: Value, column: Value) -> None:
        total, out = Variable(sums), _get_out(self.panel).row(self.first_row + row)
        bias = Pointer.from_address(self.panel.bias, F32)
        with when(bias.is_not_null):
            total.value += bias.load(column, sums.lane_count)
        with when(self.accumulate > 0):
            total.value += out.load(column, sums.lane_count)
        out[column] = total.value
