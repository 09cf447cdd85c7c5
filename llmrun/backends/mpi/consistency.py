"""Checks that all ranks have the same source, options and graph."""

import hashlib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from llmrun.backends.mpi import world
from llmrun.core.tensor import Tensor
from llmrun.graph.graph import Graph

_PACKAGE = Path(__file__).parents[2]
_SAMPLE_COUNT, _SAMPLE_SIZE = 4, 1 << 14  # the weights of each tensor that are compared
_MAX_SHOWN_LENGTH = 60


def check_consistency(values: Mapping[str, Any], source: object = None) -> None:
    """Compare each value with rank 0's. `source` is where this rank read them."""
    suffix = "" if source is None else f" in {source}"
    (expected, root_suffix), *others = world.all_gather_object((values, suffix))
    for rank, (actual, rank_suffix) in enumerate(others, start=1):
        for name in {**expected, **actual}:
            if expected.get(name) != actual.get(name):
                shown = [repr(expected.get(name)), repr(actual.get(name))]
                if max(map(len, shown)) > _MAX_SHOWN_LENGTH:
                    shown = ["one value", "another"]
                raise world.CollectiveError(
                    f"the ranks disagree on {name}: rank 0 has {shown[0]}{root_suffix}, "
                    f"but rank {rank} has {shown[1]}{rank_suffix}"
                )


def describe_software() -> dict[str, str]:
    """Hash the source, since two checkouts can have the same version number."""
    digest = hashlib.sha256()
    for source in sorted(_PACKAGE.rglob("*.py")):
        digest.update(source.read_bytes())
    return {"the version of llmrun": digest.hexdigest()[:12]}


def describe_graph(graph: Graph) -> dict[str, Any]:
    """List every op's parameters and samples of its weights: no rank reads the whole model."""
    values: dict[str, Any] = {
        "the model's context": graph.context_length,
        "the model's op count": len(graph.ops),
    }
    for index, op in enumerate(graph.ops):
        name = f"op {index} ({op.location}, {type(op).__name__})"
        values[f"the widths of {name}"] = [buffer.width for buffer in op.inputs + op.outputs]
        for field in fields(op):
            if "Tensor(" not in (text := repr(getattr(op, field.name))) and "Buffer(" not in text:
                values[f"{field.name} of {name}"] = text
        for tensor in op.weights:
            values[f"the model's tensor {tensor.name} in op {index}"] = _hash_samples(tensor)
    return values


def _hash_samples(tensor: Tensor) -> str:
    digest, row_count = hashlib.sha256(), max(1, _SAMPLE_SIZE // tensor.column_count)
    last_start = max(0, tensor.row_count - row_count)
    for start in sorted({last_start * i // (_SAMPLE_COUNT - 1) for i in range(_SAMPLE_COUNT)}):
        digest.update(tensor.dequantize(start, min(start + row_count, tensor.row_count)).tobytes())
    return f"{tensor.dtype_name} {digest.hexdigest()[:12]}"
