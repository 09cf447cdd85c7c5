"""Prepares weights at load: floats become int8 groups, and groups become panels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmrun.compiler import (
    F32,
    I8,
    I16,
    I32,
    Bytes,
    Int,
    Shorts,
    Target,
    Value,
    get_target,
    kernel,
    loop,
    maximum,
    minimum,
    switch,
)  # fmt: skip
from llmrun.compiler.math import compute_absmax, round_to_int
from llmrun.compiler.targets import choose_target
from llmrun.core.errors import Error
from llmrun.core.quant_types import GROUP_SIZE, Q8_0, QuantizedRows
from llmrun.runtime.kernels.panels import (
    PANEL_SIZE,
    STEPS_PER_GROUP,
    get_bit_planes,
    get_packed_block_dtype,
    get_quant_block_size,
)

_FLOAT_TYPES = ("float32", "float16", "bfloat16")
_FLOAT16_INFINITY_BITS = 0x7C00


def _load_floats(source: Bytes, start: Value, float_type: str) -> Value:
    if float_type == "float32":
        return source.view(F32).load(start, GROUP_SIZE)
    bits = source.view(I16).load(start, GROUP_SIZE)
    return (
        get_target().convert_float16(bits)
        if float_type == "float16"
        else (bits.to(I32) << 16).view(F32)
    )


@kernel
def quantize_weights(
    source: Bytes, type_index: Int, group_count: Int, quants: Bytes, scales: Shorts
) -> None:
    for index in switch(type_index, range(len(_FLOAT_TYPES))):
        for group in loop(0, group_count):
            weights = _load_floats(source, group * GROUP_SIZE, _FLOAT_TYPES[index])
            # The scale is rounded up to a float16 first, so that the quants fit what is stored.
            exact = compute_absmax(weights) * (2.0**-112 / 127)
            scale_bits = minimum(
                ((exact.view(I32) & 0x7FFFFFFF) - 1 >> 13) + 1, _FLOAT16_INFINITY_BITS
            ).to(I16)
            inverse_scale = 1.0 / maximum(get_target().convert_float16(scale_bits), 2.0**-24)
            quants[group * GROUP_SIZE] = (
                round_to_int(weights, inverse_scale) + Q8_0.zero_point
            ).to(I8)
            scales[group] = scale_bits


def quantize_to_int8(rows: NDArray[Any], target: Target | None = None) -> QuantizedRows:
    """Convert float rows to Q8_0, padded to whole groups. `check_finite` detects overflow."""
    from llmrun.compiler.jit import make_python_callable  # sizing weights must not import numba

    if rows.shape[1] % GROUP_SIZE:
        rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % GROUP_SIZE)))
    quants = np.empty(rows.shape, np.uint8)
    scales = np.empty((len(rows), rows.shape[1] // GROUP_SIZE), np.int16)
    make_python_callable(quantize_weights, target or choose_target())(
        source=np.ascontiguousarray(rows).view(np.uint8),
        type_index=_FLOAT_TYPES.index(rows.dtype.name),
        group_count=scales.size,
        quants=quants,
        scales=scales,
    )
    return QuantizedRows(Q8_0, quants, scales.view(np.float16))


def check_finite(name: str, *arrays: NDArray[Any] | None) -> None:
    for values in arrays:
        if values is None:
            continue
        if values.dtype == np.float16:  # numpy's own float16 arithmetic is slow
            finite = (
                values.view(np.uint16) & _FLOAT16_INFINITY_BITS
            ).max() < _FLOAT16_INFINITY_BITS
        elif values.dtype == np.uint8:  # exponents, of which the last means NaN
            finite = values.max() < 255
        else:
            finite = np.isfinite(values).all()
        if not finite:
            raise Error(f"tensor {name} holds NaN, infinity or a value too large to quantize")


def pack_panels(rows: QuantizedRows, panels: NDArray[np.uint8]) -> None:
    """Fill `panels`, which is [panel, bytes]. Padding rows and columns have zero weights."""
    quant_type = rows.quant_type
    blocks = panels.view(get_packed_block_dtype(quant_type))  # [panel, block]
    groups = blocks["groups"]  # [panel, block, group]
    height, width = len(panels) * PANEL_SIZE, blocks.shape[1] * get_quant_block_size(quant_type)

    quants = _pad_array(rows.quants, height, width, quant_type.zero_point).view(np.uint32)
    _transpose_into_panels(
        _split_bit_planes(quants.reshape(height, -1, STEPS_PER_GROUP), rows), groups["quants"]
    )
    for name in ("scales", "offsets", "scale_factors", "offset_factors"):
        if (values := getattr(rows, name)) is not None:
            field = (blocks if name in (blocks.dtype.names or ()) else groups)[name]
            _transpose_into_panels(_pad_array(values, height, field.size // height, 0), field)


def _split_bit_planes(steps: NDArray[np.uint32], rows: QuantizedRows) -> NDArray[np.uint32]:
    """Convert [row, group, step] words of four quants to [row, group, word] bit planes."""
    if rows.quant_type.bits == 8:
        return steps
    words = []
    for lowest, width in get_bit_planes(rows.quant_type):
        bits = (steps >> lowest) & (2**width - 1) * 0x01010101
        steps_per_word = 8 // width
        parts = (bits[..., i::steps_per_word] << i * width for i in range(steps_per_word))
        words.append(sum(parts))
    return np.concatenate(words, axis=-1)


def _pad_array(values: NDArray[Any], height: int, width: int, fill: int) -> NDArray[Any]:
    padding = (0, height - values.shape[0]), (0, width - values.shape[1])
    if values.shape == (height, width):
        return np.ascontiguousarray(values)
    return np.pad(values, padding, constant_values=fill)


def _transpose_into_panels(values: NDArray[Any], field: NDArray[Any]) -> None:
    """Copy [row, ...] into [panel, ..., row within the panel]."""
    field[...] = np.moveaxis(values.reshape(len(field), PANEL_SIZE, *field.shape[1:-1]), 1, -1)
