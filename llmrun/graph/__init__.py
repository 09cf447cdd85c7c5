"""The compute graph: ops on buffers, built once at load and run by every backend."""

from llmrun.graph.buffers import Buffer
from llmrun.graph.builder import GraphBuilder
from llmrun.graph.caches import KVCache
from llmrun.graph.graph import Graph
from llmrun.graph.ops import Linear, RoutingConfig

__all__ = ["Buffer", "Graph", "GraphBuilder", "KVCache", "Linear", "RoutingConfig"]
