"""The storage layout of each tensor type: three float types, and GGUF's quantized blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.typing import NDArray

from llmrun.core import quant_types
from llmrun.core.errors import Error
from llmrun.core.quant_types import GROUP_SIZE, SUPER_BLOCK_SIZE, QuantizedRows, QuantType
from llmrun.core.tensor import Rows, Tensor
from llmrun.loader.files import DataFile

Blocks = NDArray[Any]  # [rows, blocks per row], of a structured dtype
Bytes = NDArray[np.uint8]
Fields = dict[str, NDArray[Any]]  # the arrays of `QuantizedRows`, with any axes after the first


@dataclass(frozen=True)
class TensorType:
    name: str
    block_dtype: np.dtype[Any]
    quant_type: QuantType | None = None
    unpack: Callable[[Blocks], Fields] | None = None

    @property
    def block_size(self) -> int:
        """The number of elements in a block."""
        if self.quant_type is None:
            return 1
        return SUPER_BLOCK_SIZE if self.quant_type.has_super_blocks else GROUP_SIZE

    def get_byte_count(self, element_count: int) -> int:
        return element_count // self.block_size * self.block_dtype.itemsize

    def decode_blocks(self, blocks: Blocks) -> Rows:
        if self.quant_type is None or self.unpack is None:
            return blocks
        fields = {
            name: np.ascontiguousarray(array).reshape(len(blocks), math.prod(array.shape[1:]))
            for name, array in self.unpack(blocks).items()
        }
        return QuantizedRows(self.quant_type, **fields)

    def create_tensor(self, file: DataFile, name: str, shape: Sequence[int], offset: int) -> Tensor:
        shape = tuple(shape) or (1,)
        column_count = shape[-1]
        blocks_per_row, remainder = divmod(column_count, self.block_size)
        if remainder:
            raise Error(
                f"{file.path}: tensor {name!r} has {column_count} columns, "
                f"but {self.name} requires a multiple of {self.block_size}"
            )

        def read(start: int, stop: int) -> Rows:
            row_offset = offset + self.get_byte_count(start * column_count)
            blocks = file.read(row_offset, self.block_dtype, (stop - start) * blocks_per_row)
            return self.decode_blocks(blocks.reshape(stop - start, blocks_per_row))

        return Tensor(name, shape, self.name, self.quant_type, read)


def _unpack_bit_fields(packed: Bytes, bits: int, stride: int) -> Bytes:
    """Each `stride` bytes hold 8 / `bits` runs of `stride` values, the first in the lowest bits."""
    row_count, block_count, size = packed.shape
    runs = np.ascontiguousarray(packed).reshape(row_count, block_count, size // stride, stride)
    fields: list[Any] = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.concatenate(fields, axis=-1).reshape(row_count, block_count, size * 8 // bits)


def _unpack_q8(blocks: Blocks) -> Fields:
    quants = blocks["quants"].copy()
    quants ^= 0x80  # from signed to unsigned
    return {"quants": quants, "scales": blocks["scale"]}


def _unpack_nibbles(blocks: Blocks) -> Fields:
    """Blocks of 32 four-bit quants, with an optional fifth bit and an optional offset."""
    names = blocks.dtype.names or ()
    fields = {"quants": _unpack_bit_fields(blocks["low"], 4, 16), "scales": blocks["scale"]}
    if "high" in names:
        high_bits = np.unpackbits(blocks["high"].ravel(), bitorder="little")
        fields["quants"] |= high_bits.reshape(fields["quants"].shape) * 16
    if "offset" in names:
        fields["offsets"] = blocks["offset"]
    return fields


def _unpack_k(blocks: Blocks) -> Fields:
    """Q4_K and Q5_K: eight groups, whose 6-bit scale and minimum factors share twelve bytes."""
    quants = _unpack_bit_fields(blocks["low"], 4, 32)
    if "high" in (blocks.dtype.names or ()):
        quants |= _unpack_bit_fields(blocks["high"], 1, 32) * 16
    scales, minimums, nibbles = np.split(blocks["factors"], 3, axis=-1)

    def unpack_factors(first_four: Bytes, last_four_low_bits: Bytes) -> NDArray[np.int8]:
        last_four = last_four_low_bits | first_four >> 6 << 4
        return np.concatenate([first_four & 63, last_four], axis=-1).view(np.int8)

    return {
        "quants": quants,
        "scales": blocks["scale"],
        "offsets": -blocks["minimum"],
        "scale_factors": unpack_factors(scales, nibbles & 15),
        "offset_factors": unpack_factors(minimums, nibbles >> 4),
    }


def _unpack_q6_k(blocks: Blocks) -> Fields:
    quants = _unpack_bit_fields(blocks["low"], 4, 64)
    quants |= _unpack_bit_fields(blocks["high"], 2, 32) * 16
    return {"quants": quants, "scales": blocks["scale"], "scale_factors": blocks["factors"]}


def _define_type(
    quant_type: QuantType, unpack: Callable[[Blocks], Fields], **block_fields: str
) -> TensorType:
    return TensorType(quant_type.name, np.dtype(list(block_fields.items())), quant_type, unpack)


F32 = TensorType("F32", np.dtype(np.float32))
F16 = TensorType("F16", np.dtype(np.float16))
BF16 = TensorType("BF16", np.dtype(bfloat16))
Q8_0 = _define_type(quant_types.Q8_0, _unpack_q8, scale="f2", quants="32u1")
Q4_0 = _define_type(quant_types.Q4_0, _unpack_nibbles, scale="f2", low="16u1")
Q4_1 = _define_type(quant_types.Q4_1, _unpack_nibbles, scale="f2", offset="f2", low="16u1")
Q5_0 = _define_type(quant_types.Q5_0, _unpack_nibbles, scale="f2", high="4u1", low="16u1")
Q5_1 = _define_type(
    quant_types.Q5_1, _unpack_nibbles, scale="f2", offset="f2", high="4u1", low="16u1"
)
IQ4_NL = _define_type(quant_types.IQ4_NL, _unpack_nibbles, scale="f2", low="16u1")
MXFP4 = _define_type(quant_types.MXFP4, _unpack_nibbles, scale="u1", low="16u1")
Q4_K = _define_type(
    quant_types.Q4_K, _unpack_k, scale="f2", minimum="f2", factors="12u1", low="128u1"
)
Q5_K = _define_type(
    quant_types.Q5_K, _unpack_k, scale="f2", minimum="f2", factors="12u1", high="32u1", low="128u1"
)
Q6_K = _define_type(
    quant_types.Q6_K, _unpack_q6_k, low="128u1", high="64u1", factors="16i1", scale="f2"
)

FLOAT_TYPES = {each.name: each for each in (F32, F16, BF16)}
# Safetensors types of quantized data, which only an architecture can interpret.
RAW_TYPES = {
    name: TensorType(name, np.dtype(dtype))
    for name, dtype in (("U8", np.uint8), ("F8_E4M3", float8_e4m3fn))
}
GGUF_TYPES = FLOAT_TYPES | {  # by their names in `gguf.GGMLQuantizationType`
    each.name: each for each in (Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, Q4_K, Q5_K, Q6_K, MXFP4)
}
