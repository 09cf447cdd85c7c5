"""A matmul's weights: panels of 32 rows, laid out so that each vector lane owns one row.

For each group of 32 columns a panel holds its quants and then its scales. Quants come as words of
[32 rows][4 columns] bytes, in eight steps of four columns. Quants of under eight bits are split
into planes of 4, 2 or 1 bits, and several steps of a plane share a word. A K-quant
puts the scales of each super-block in front of its eight groups.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from llmrun.compiler import F32, I8, I16, I32, Pointer, Value, get_target, maximum
from llmrun.core.quant_types import GROUP_SIZE, SUPER_BLOCK_SIZE, QuantType

PANEL_SIZE = 32
STEPS_PER_GROUP = GROUP_SIZE // 4
_PLANE_WIDTHS = {8: (8,), 6: (4, 2), 5: (4, 1), 4: (4,)}  # low bits first


def get_bit_planes(quant_type: QuantType) -> list[tuple[int, int]]:
    """Return each plane's (lowest bit, width). A plane takes as many words as it is wide."""
    widths = _PLANE_WIDTHS[quant_type.bits]
    return [(sum(widths[:index]), width) for index, width in enumerate(widths)]


@cache
def get_packed_block_dtype(quant_type: QuantType) -> np.dtype[np.void]:
    """Return the record type of a packed group or super-block, with `QuantizedRows`' fields."""
    part_count = GROUP_SIZE // quant_type.group_size
    names = ["scale", "offset"] if quant_type.has_offset else ["scale"]
    quants = [("quants", np.uint32, (quant_type.bits, PANEL_SIZE))]
    if not quant_type.has_super_blocks:
        scales = [(f"{name}s", quant_type.scale_type, (part_count, PANEL_SIZE)) for name in names]
        return np.dtype([("groups", [*quants, *scales], (1,))])
    factors = [(f"{name}_factors", np.int8, (part_count, PANEL_SIZE)) for name in names]
    shared = [(f"{name}s", quant_type.scale_type, (1, PANEL_SIZE)) for name in names]
    return np.dtype([*shared, ("groups", [*quants, *factors], (SUPER_BLOCK_SIZE // GROUP_SIZE,))])


def get_quant_block_size(quant_type: QuantType) -> int:
    return SUPER_BLOCK_SIZE if quant_type.has_super_blocks else GROUP_SIZE


def compute_group_bytes(quant_type: QuantType) -> int:
    """Return a panel's mean size for each group of columns."""
    block_bytes = get_packed_block_dtype(quant_type).itemsize
    return block_bytes * GROUP_SIZE // get_quant_block_size(quant_type)


def compute_panel_bytes(quant_type: QuantType, column_count: int) -> int:
    return (
        -(-column_count // get_quant_block_size(quant_type))
        * get_packed_block_dtype(quant_type).itemsize
    )


@dataclass(frozen=True)
class WeightGroup:
    """One group of `lane_count` rows of a panel. It hides the quant type from a matmul."""

    quant_type: QuantType
    panel: Pointer
    group: Value
    first_row: Value
    lane_count: int

    def _get_field(self, name: str) -> Pointer:
        block = get_packed_block_dtype(self.quant_type)
        record, (group_count,) = block["groups"].base, block["groups"].shape
        assert block.fields and record.fields
        start: Pointer = self.panel + self.group // group_count * block.itemsize
        if name in block.fields:
            return start + int(block.fields[name][1])
        start += int(block.fields["groups"][1]) + int(record.fields[name][1])
        index: Value = self.group % group_count
        return start + index * record.itemsize

    def load_values(self, step: int) -> Value:
        """Load four columns of each row, as the unsigned bytes of a 32-bit lane."""
        words, planes = self._get_field("quants").view(I32, PANEL_SIZE), []
        for lowest, width in get_bit_planes(self.quant_type):
            word, shift = divmod(step * width, 8)
            bits = words.row(lowest + word).load(self.first_row, self.lane_count)
            shifted = bits >> (shift - lowest) if shift > lowest else bits << (lowest - shift)
            planes.append(shifted & (2**width - 1 << lowest) * 0x01010101)
        quants = planes[0] if len(planes) == 1 else planes[0] | planes[1]
        return (
            get_target().lookup_bytes(self.quant_type.table, quants)
            if self.quant_type.table
            else quants
        )

    def load_signed_values(self, step: int) -> Value:
        return (self.load_values(step).view(I8) - self.quant_type.zero_point).view(I32)

    def load_scales(self, part: int) -> Value:
        return self._load_factors("scale", part)

    def load_offsets(self) -> Value:
        return self._load_factors("offset", 0)

    def _load_factors(self, name: str, part: int) -> Value:
        index = self.first_row + part * PANEL_SIZE
        stored = self._get_field(f"{name}s")
        if self.quant_type.scale_type == "float32":
            return stored.view(F32).load(index, self.lane_count)
        if self.quant_type.scale_type == "uint8":
            exponent = stored.load(index, self.lane_count).zero_extend(I32)
            return maximum(exponent << 23, 1 << 22).view(F32) * 0.5
        if not self.quant_type.has_super_blocks:
            return get_target().convert_float16(stored.view(I16).load(index, self.lane_count))
        shared = get_target().convert_float16(
            stored.view(I16).load(self.first_row, self.lane_count)
        )
        return shared * self._get_field(f"{name}_factors").load(index, self.lane_count).to(F32)
