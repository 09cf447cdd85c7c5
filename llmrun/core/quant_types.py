"""Quantization types, and rows of weights in one of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

GROUP_SIZE = 32  # columns that share a scale, in activations and in most weights
SUPER_BLOCK_SIZE = 256  # columns that share a scale in a K-quant


@dataclass(frozen=True)
class QuantType:
    """weight = scale * (value - zero_point) + offset. The value is the quant or `table[quant]`."""

    name: str
    bits: int
    zero_point: int = 0
    group_size: int = GROUP_SIZE
    scale_type: str = "float16"  # a uint8 is an exponent e, for a scale of 2 ** (e - 128)
    has_offset: bool = False
    has_super_blocks: bool = False  # a group's scale is its super-block's times a small integer
    table: tuple[int, ...] = ()


_IQ4_NL_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

Q8_0 = QuantType("Q8_0", bits=8, zero_point=128)  # also what floats become as they load
Q8_F32 = QuantType("Q8_F32", bits=8, zero_point=128, scale_type="float32")
Q8_F32_16 = QuantType("Q8_F32_16", bits=8, zero_point=128, scale_type="float32", group_size=16)
Q4_0 = QuantType("Q4_0", bits=4, zero_point=8)
Q4_1 = QuantType("Q4_1", bits=4, has_offset=True)
Q5_0 = QuantType("Q5_0", bits=5, zero_point=16)
Q5_1 = QuantType("Q5_1", bits=5, has_offset=True)
IQ4_NL = QuantType(
    "IQ4_NL", bits=4, zero_point=128, table=tuple(value + 128 for value in _IQ4_NL_VALUES)
)
Q4_K = QuantType("Q4_K", bits=4, has_offset=True, has_super_blocks=True)
Q5_K = QuantType("Q5_K", bits=5, has_offset=True, has_super_blocks=True)
_E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
MXFP4 = QuantType(
    "MXFP4", bits=4, zero_point=16, scale_type="uint8", table=tuple(x + 16 for x in _E2M1_DOUBLED)
)
Q6_K = QuantType("Q6_K", bits=6, zero_point=32, group_size=16, has_super_blocks=True)

QUANT_TYPES = (Q8_0, Q8_F32, Q8_F32_16, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, Q4_K, Q5_K, Q6_K, MXFP4)


@dataclass(frozen=True)
class QuantizedRows:
    """Rows of quantized weights. Every array has one row for each of them."""

    quant_type: QuantType
    quants: NDArray[np.uint8]  # one for each column
    scales: NDArray[Any]  # one for each group, or for each super-block
    offsets: NDArray[np.float16] | None = None  # shaped as the scales
    scale_factors: NDArray[np.int8] | None = None  # one for each group
    offset_factors: NDArray[np.int8] | None = None

    def dequantize(self) -> NDArray[np.float32]:
        quant_type = self.quant_type
        values = np.array(quant_type.table)[self.quants] if quant_type.table else self.quants
        weights = values.astype(np.float32) - np.float32(quant_type.zero_point)
        weights *= self._expand_to_columns(self.scales, self.scale_factors)
        if self.offsets is not None:
            weights += self._expand_to_columns(self.offsets, self.offset_factors)
        return weights

    def _expand_to_columns(
        self, values: NDArray[Any], factors: NDArray[np.int8] | None
    ) -> NDArray[np.float32]:
        floats = values.astype(np.float32)
        if values.dtype == np.uint8:
            floats = np.ldexp(np.float32(1), values.astype(np.int32) - 128)
        if factors is not None:
            floats = floats.repeat(SUPER_BLOCK_SIZE // self.quant_type.group_size, axis=1) * factors
        return floats.repeat(self.quant_type.group_size, axis=1)
