"""MPI's split by columns sums in another order, so its first reduction has its own tolerance.

Nothing has been rounded to int8 since that order changed, so the bound can be very tight: it
detects a bias or a residual that is added twice, or a lost shard, however small they are.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmrun.backends import Backend, open_backend
from llmrun.graph.buffers import Buffer
from llmrun.graph.graph import Graph
from llmrun.graph.ops import Op
from llmrun.verify.checks import MismatchError
from llmrun.verify.parity import BASELINE_CONFIG
from llmrun.verify.runner import describe_op, split_into_chunks

_MIN_GROUP_SIZE = 16
_ROUNDING_ERROR = 2.0**-24  # of one float32 addition, relative to its result


def check_first_reduction(graph: Graph, backend: Backend, token_ids: Sequence[int]) -> str:
    """Check the first op of layer 0 whose output differs from the baseline's."""
    batch = split_into_chunks(graph, token_ids)[:1]
    ops = takewhile(lambda op: op.location in ("input", "layer 0"), backend.graph.ops)
    with open_backend(graph, BASELINE_CONFIG) as baseline:
        for index, op in enumerate(ops):
            outputs = (each.read_intermediates(batch, index) for each in (backend, baseline))
            for buffer, actual, expected in zip(op.outputs, *outputs):
                if actual is not None and expected is not None and (actual != expected).any():
                    return _check_sum(op, buffer, actual, expected)
    return "bit-identical"


def _check_sum(op: Op, buffer: Buffer, actual: NDArray[Any], expected: NDArray[Any]) -> str:
    # A matmul adds its groups, the bias and the residual. Other ops are not reordered.
    addition_count = op.inputs[0].width // _MIN_GROUP_SIZE + 2 if op.reads_int8 else 0
    tolerance = 2 * addition_count * _ROUNDING_ERROR * np.abs(expected).max(axis=1, keepdims=True)
    errors = np.abs(actual - expected)
    for row, column in np.argwhere(~(errors <= tolerance))[:1]:
        raise MismatchError(
            f"{describe_op(op)}: {buffer.name}[position {row}, element {column}] is "
            f"{actual[row, column]!s}, not {expected[row, column]!s} ± {tolerance[row, 0]:.1g}"
        )
    return f"largest error {errors.max():.1g}; float32 rounding allows {tolerance.max():.1g}"
