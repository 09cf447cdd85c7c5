"""The distance of a backend's results from the float64 interpreter's.

The kernels round to int8, and how far that moves the logits depends on the model. So the
interpreter runs twice, exactly and with that rounding, and their distance sets the tolerance.
"""

from collections.abc import Sequence

import numpy as np

from llmrun.backends import Backend
from llmrun.core.batch import Floats
from llmrun.graph.buffers import Buffer, DType
from llmrun.graph.graph import Graph
from llmrun.graph.interpreter import evaluate_graph
from llmrun.graph.ops import Array, EvaluationContext
from llmrun.graph.passes import optimize
from llmrun.verify.checks import MismatchError
from llmrun.verify.runner import describe_op, split_into_chunks

# A backend's rounding errors are another sample of the same noise, so they are about as large.
# These are quantiles, since a trained model can amplify the noise 100 times at one position.
_MARGINS_BY_QUANTILE = {0.5: 2, 0.9: 4}
_OUTLIER_MARGIN = 4  # times the largest noise; beyond that, each op is checked
# Rounding a group of 32 moves it by at most sqrt(32) / 254 of its norm, which is 2.2%. That bounds
# an op's int8 output. The rest is for attention's weights and the matrices' float16 scales.
_OP_TOLERANCE = 0.05
_FLOAT32_EPSILON = 2.0**-24
_OP_CHECK_TOKEN_COUNT = 13  # reading an op's output runs all earlier ops, so the cost is quadratic


class Reference:
    def __init__(self, graph: Graph, token_ids: Sequence[int]) -> None:
        self._optimized, self._token_ids = optimize(graph), token_ids
        self._exact = evaluate_graph(graph, token_ids)
        rounded = evaluate_graph(graph, token_ids, quantize_activations=True, quantize_weights=True)
        self._noise = _compute_distances(rounded, self._exact)

    def check_logits(self, backend: Backend, logits: Floats) -> str:
        """`backend` has just computed `logits` from the reference's tokens."""
        distances, noise = _compute_distances(logits, self._exact), self._noise
        detail = f"RMS {np.median(distances):.2g}; int8 rounding noise {np.median(noise):.2g}"
        is_close = all(
            np.quantile(distances, quantile) <= margin * np.quantile(noise, quantile)
            for quantile, margin in _MARGINS_BY_QUANTILE.items()
        )
        if not (is_close and distances.max() <= _OUTLIER_MARGIN * noise.max()):
            check_each_op(self._optimized, backend, self._token_ids)
        if not is_close:
            raise MismatchError(f"largest error at position {distances.argmax()} ({detail})")
        return detail

    def check_ops(self, backend: Backend) -> str:
        """Detect a fault in one layer that is smaller than the rounding noise of the logits."""
        ratio = check_each_op(self._optimized, backend, self._token_ids[:_OP_CHECK_TOKEN_COUNT])
        return f"the largest error is {ratio:.0%} of its tolerance"


def check_each_op(graph: Graph, backend: Backend, token_ids: Sequence[int]) -> float:
    """Evaluate each op of the optimized `graph` on the backend's own inputs, and compare.

    Return the largest ratio of an error to its tolerance.
    """
    chunks = split_into_chunks(graph, token_ids)
    context = EvaluationContext(token_ids, quantize_weights=True)
    values: dict[Buffer, Array] = {}
    max_ratio = 0.0
    for index, op in enumerate(graph.ops):
        inputs = [values[buffer] for buffer in op.inputs]
        by_chunk = [backend.read_intermediates([chunk], index) for chunk in chunks]
        expected_outputs = op.evaluate(context, *inputs)
        relative_tolerance = _OP_TOLERANCE + op.compute_extra_tolerance(context, *inputs)
        for buffer, expected, *parts in zip(op.outputs, expected_outputs, *by_chunk):
            values[buffer] = expected
            if parts[0] is None:  # the next op's check covers it
                continue
            values[buffer] = actual = np.concatenate(parts).astype(np.float64)
            residual = getattr(op, "residual", None)
            change = expected - values[residual] if residual else expected
            tolerance = relative_tolerance * _compute_rms(change)
            tolerance += _FLOAT32_EPSILON * _compute_rms(expected)
            if buffer.dtype is DType.INT32:  # indices must be exact
                tolerance[:] = 0
            errors = actual - expected
            for position in np.flatnonzero(~(_compute_rms(errors) <= tolerance))[:1]:
                column = (~(np.abs(errors[position]) <= tolerance[position])).argmax()
                raise MismatchError(
                    f"{describe_op(op)}: {buffer.name}[position {position}, element {column}] "
                    f"is {actual[position, column]:.4g}, not {expected[position, column]:.4g}"
                )
            ratios = _compute_rms(errors) / np.where(tolerance > 0, tolerance, 1)
            max_ratio = max(max_ratio, ratios.max())
        values = {buffer: x for buffer, x in values.items() if graph.last_uses[buffer] > index}
    return max_ratio


def _compute_rms(values: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("...i,...i", values, values) / values.shape[-1]))


def _compute_distances(actual: Array, expected: Array) -> Array:
    return np.array([_compute_rms(a - e) for a, e in zip(actual, expected)])
