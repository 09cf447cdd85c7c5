"""The CPU's panels as a GPU reads them: a word of each of the 32 rows is one coalesced load."""

from llmrun.backends.cuda.kernels.threads import get_ptx
from llmrun.runtime.kernels import panels
from llmrun.runtime.kernels.panels import PANEL_SIZE, get_bit_planes
from llmrun.compiler import I32, Value
from llmrun.compiler.values import as_value

_BYTE_SPLAT = 0x01010101


class WeightGroup(panels.WeightGroup):
    """`step` is a run-time value here, since it may differ between the lanes of a warp."""

    def load_values(self, step: Value | int) -> Value:
        words, planes = self._get_field("quants").view(I32, PANEL_SIZE), []
        for low_bit, width in get_bit_planes(self.quant_type):
            first_bit = as_value(step) * width
            bits = words.row(first_bit // 8 + low_bit).load(self.first_row, self.lane_count)
            planes.append(
                (bits >> (first_bit % 8).to(I32) & (2**width - 1) * _BYTE_SPLAT) << low_bit
            )
        quants = planes[0] if len(planes) == 1 else planes[0] | planes[1]
        return (
            get_ptx().lookup_bytes(self.quant_type.table, quants)
            if self.quant_type.table
            else quants
        )

    def load_signed_values(self, step: Value | int) -> Value:
        """With the zero point moved to 128, no byte carries, and an XOR converts to signed."""
        if not self.quant_type.zero_point:
            return self.load_values(step)
        return (
            self.load_values(step) + (128 - self.quant_type.zero_point) * _BYTE_SPLAT
        ) ^ 128 * _BYTE_SPLAT
