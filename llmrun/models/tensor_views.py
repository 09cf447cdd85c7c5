"""Lazy tensor views that convert between a file's layout and `Checkpoint`'s."""

import threading
from dataclasses import replace
from decimal import Context, Decimal
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmrun.core.errors import Error
from llmrun.core.tensor import Rows, Tensor, concatenate_rows, map_arrays, stack_tensors


def cast_to_float32(tensor: Tensor) -> Tensor:
    return replace(tensor, quant_type=None, read=tensor.dequantize)


def add_offset(tensor: Tensor, offset: float) -> Tensor:
    return replace(
        tensor, quant_type=None, read=lambda start, stop: tensor.dequantize(start, stop) + offset
    )


def convert_log_to_decay_rate(tensor: Tensor) -> Tensor:
    """Return -exp(tensor). Decimal's exponential, unlike libm's, is the same on every machine."""

    def read(start: int, stop: int) -> Rows:
        rows, context = tensor.dequantize(start, stop), Context(prec=20, traps=[])
        rates = [-float(context.exp(Decimal(value))) for value in rows.ravel().tolist()]
        with np.errstate(over="ignore"):
            return np.array(rates, np.float32).reshape(rows.shape)

    return replace(tensor, quant_type=None, read=read)


def gather_row_blocks(tensor: Tensor, block_size: int, block_indices: NDArray[np.intp]) -> Tensor:
    """Return a 2-D view whose block i of `block_size` rows is block `block_indices[i]`."""

    def read(start: int, stop: int) -> Rows:
        blocks, offsets = np.divmod(np.arange(start, stop), block_size)
        indices = block_indices[blocks] * block_size + offsets
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        parts = [tensor.read(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]
        return concatenate_rows(parts) if len(parts) > 1 else (parts or [tensor.read(0, 0)])[0]

    return replace(tensor, shape=(len(block_indices) * block_size, tensor.column_count), read=read)


def gather_column_blocks(
    tensor: Tensor, block_size: int, block_indices: NDArray[np.intp]
) -> Tensor:
    """Like `gather_row_blocks`, for the columns of a tensor that is not quantized."""

    def gather(array: NDArray[Any]) -> NDArray[Any]:
        blocks = array.reshape(len(array), tensor.column_count // block_size, block_size)
        return blocks.take(block_indices, axis=1).reshape(len(array), column_count)

    def read(start: int, stop: int) -> Rows:
        return map_arrays(gather, tensor.read(start, stop))

    column_count = len(block_indices) * block_size
    return replace(tensor, shape=(*tensor.shape[:-1], column_count), read=read)


def transpose_matrices(tensor: Tensor, cache: threading.local) -> Tensor:
    """Swap the last two axes of a 3-D tensor that is not quantized.

    Each row of the view needs a whole matrix, so `cache` keeps the last one that a thread read.
    """
    matrix_count, row_count, column_count = tensor.shape

    def read(index: int, start: int, stop: int) -> Rows:
        if getattr(cache, "key", None) != (tensor, index):
            cache.key, cache.matrix = (tensor, index), tensor.select(index).read(0, row_count)
        return np.ascontiguousarray(cache.matrix[:, start:stop].T)

    matrix = replace(tensor, shape=(column_count, row_count))
    return stack_tensors([replace(matrix, read=partial(read, i)) for i in range(matrix_count)])


def require_shape(tensor: Tensor, expected: tuple[int, ...]) -> Tensor:
    """Validate a stored tensor before a view rearranges it."""
    if tensor.shape != expected:
        raise Error(
            f"{tensor.name} has shape {list(tensor.shape)}, "
            f"but the config requires {list(expected)}"
        )
    return tensor


def permute_to_neox(tensor: Tensor, head_dim: int) -> Tensor:
    """Move each head's RoPE pairs from outputs (2i, 2i + 1) to (i, i + head_dim / 2)."""
    return _permute_heads(tensor, np.arange(head_dim).reshape(-1, 2).T.ravel())


def permute_from_neox(tensor: Tensor, head_dim: int) -> Tensor:
    """The inverse of `permute_to_neox`."""
    return _permute_heads(tensor, np.arange(head_dim).reshape(2, -1).T.ravel())


def _permute_heads(tensor: Tensor, permutation: NDArray[np.intp]) -> Tensor:
    """Output i of each head of the view is output `permutation[i]` of that head in `tensor`."""
    head_dim = len(permutation)

    def get_source_indices(start: int, stop: int) -> NDArray[np.intp]:
        indices = np.arange(start, stop)
        head_offsets = indices % head_dim
        return np.asarray(indices - head_offsets + permutation[head_offsets])

    def read_bias(start: int, stop: int) -> Rows:
        indices = get_source_indices(0, tensor.column_count)
        return tensor.dequantize(start, stop).take(indices, axis=1)

    def read_matrix(start: int, stop: int) -> Rows:
        first, end = start - start % head_dim, stop + -stop % head_dim
        indices = get_source_indices(start, stop) - first
        return map_arrays(lambda array: array[indices], tensor.read(first, end))

    return replace(tensor, read=read_bias if len(tensor.shape) == 1 else read_matrix)
