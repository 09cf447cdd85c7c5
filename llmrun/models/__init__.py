"""Model architectures: one module for each, with its config parsing, weights and graph.

`architecture` is the interface, and `decoder` the Llama-like base class with the default graph.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from llmrun.core.checkpoint import Checkpoint
from llmrun.graph import Graph
from llmrun.models.architecture import Architecture
from llmrun.models.registry import get_architecture, get_architectures

__all__ = ["Architecture", "build_graph", "get_architecture", "get_architectures"]


def build_graph(checkpoint: Checkpoint) -> Graph:
    graph = get_architecture(checkpoint.config.family).build_graph(checkpoint)
    if (open_checkpoint := checkpoint.origin) is None:
        return graph
    # The keywords are repeated so that an MPI rank can replace `name` with its own model path.
    keywords = open_checkpoint.keywords  # type: ignore[attr-defined]  # mypy sees a Callable
    origin = partial(_rebuild_graph, open_checkpoint, **keywords)
    return replace(graph, origin=origin)


def _rebuild_graph(open_checkpoint: Callable[..., Checkpoint], /, **kwargs: Any) -> Graph:
    return build_graph(open_checkpoint(**kwargs))
