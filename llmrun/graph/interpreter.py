"""The reference: evaluates a graph in float64 numpy, on one whole sequence.

It shares no code with the kernels.
"""

from collections.abc import Sequence

from llmrun.core.batch import OutputKind
from llmrun.core.errors import Error
from llmrun.graph.buffers import Buffer
from llmrun.graph.graph import Graph
from llmrun.graph.ops import Array, EvaluationContext


def evaluate_graph(
    graph: Graph, token_ids: Sequence[int], kind: OutputKind = OutputKind.LOGITS, *,
    quantize_activations: bool = False, quantize_weights: bool = False,
    hidden_states: Array | None = None,
) -> Array:  # fmt: skip
    """Return one row of the output `kind` for each position. See `EvaluationContext`."""
    if len(token_ids) == 0 or not all(0 <= token < graph.vocab_size for token in token_ids):
        raise Error(f"expected one or more token ids from 0 to {graph.vocab_size - 1}")
    context = EvaluationContext(token_ids, quantize_activations, quantize_weights, hidden_states)
    values: dict[Buffer, Array] = {}
    for index, op in enumerate(graph.ops[: graph.count_ops_for(kind)]):
        values.update(zip(op.outputs, op.evaluate(context, *(values[x] for x in op.inputs))))
        values = {buffer: x for buffer, x in values.items() if graph.last_uses[buffer] > index}
    return values[graph.outputs[kind]]
