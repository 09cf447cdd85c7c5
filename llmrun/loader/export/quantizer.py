"""Quantizing a model in chunks, while tracking the progress and the quantization error."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray

from llmrun.core import quant_types
from llmrun.core.checkpoint import Checkpoint
from llmrun.core.errors import Error
from llmrun.core.progress import Progress
from llmrun.core.quant_types import QuantizedRows
from llmrun.core.tensor import Rows, Tensor, dequantize_rows
from llmrun.loader import tensor_types

WeightType = Literal["q8_0", "q4_0"]

_CHUNK_SIZE = 1 << 18  # elements; keeps numpy's temporaries in the CPU cache


class Quantizer:
    """Each tensor of the checkpoint must pass through one of the iterators exactly once."""

    def __init__(self, checkpoint: Checkpoint, progress: Progress) -> None:
        self._progress = progress
        self._total_count = sum(tensor.element_count for tensor in checkpoint.weights.values())
        self._processed_count = 0
        self._squared_weight_sum = self._squared_error_sum = 0.0

    @property
    def relative_error(self) -> float:
        return math.sqrt(self._squared_error_sum / (self._squared_weight_sum or 1))

    def iterate_float_chunks(self, tensor: Tensor) -> Iterator[NDArray[np.float32]]:
        for rows in self._iterate_chunks(tensor):
            yield _dequantize_finite(tensor, rows)

    def iterate_quantized_chunks(
        self, tensor: Tensor, quantize: Callable[[Rows], QuantizedRows]
    ) -> Iterator[QuantizedRows]:
        for rows in self._iterate_chunks(tensor):
            original = _dequantize_finite(tensor, rows)
            with np.errstate(all="ignore"):
                quantized = quantize(rows)
            error = _dequantize_finite(tensor, quantized)[:, : tensor.column_count] - original
            self._squared_weight_sum += float(np.square(original).sum())
            self._squared_error_sum += float(np.square(error).sum())
            yield quantized

    def _iterate_chunks(self, tensor: Tensor) -> Iterator[Rows]:
        step = max(_CHUNK_SIZE // tensor.column_count, 1)
        for start in range(0, tensor.row_count, step):
            stop = min(start + step, tensor.row_count)
            yield tensor.read(start, stop)
            self._processed_count += (stop - start) * tensor.column_count
            self._progress("Quantizing", self._processed_count, self._total_count)


def quantize_q8_0(rows: Rows) -> QuantizedRows:
    """Round as weight loading does, so that the file's logits equal its source's bitwise."""
    from llmrun.runtime.kernels.packing import quantize_to_int8

    if not isinstance(rows, QuantizedRows):
        return quantize_to_int8(rows)
    return rows if rows.quant_type == quant_types.Q8_0 else quantize_to_int8(rows.dequantize())


def quantize_q4_0(rows: Rows) -> QuantizedRows:
    if isinstance(rows, QuantizedRows) and rows.quant_type == quant_types.Q4_0:
        return rows
    packed = quants.quantize(dequantize_rows(rows), GGMLQuantizationType.Q4_0)
    quantized = tensor_types.Q4_0.decode_blocks(packed.view(tensor_types.Q4_0.block_dtype))
    assert isinstance(quantized, QuantizedRows)
    return quantized


def _dequantize_finite(tensor: Tensor, rows: Rows) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        values = dequantize_rows(rows)
    if not np.isfinite(values).all():
        raise Error(f"tensor {tensor.name} has NaN, infinity or a value too large to quantize")
    return values
