"""Opens the CUDA backend on a simulator with the given properties."""

from llmrun.backends.cuda.backend import CudaBackend
from llmrun.backends.cuda.simulator.device import Simulator
from llmrun.core.backend_config import DEFAULT_BATCH_TOKENS, BackendConfig
from llmrun.core.progress import ignore_progress
from llmrun.graph import Graph
from llmrun.graph.passes import optimize
from llmrun.models import build_graph


def open_simulator(source, memory_bytes=1 << 28, max_batch_tokens=DEFAULT_BATCH_TOKENS, **kwargs):
    """`source` is a checkpoint or a graph."""
    graph = optimize(source if isinstance(source, Graph) else build_graph(source))
    config = BackendConfig("cuda", 2, max_batch_tokens=max_batch_tokens)
    return CudaBackend(graph, config, ignore_progress, Simulator(memory_bytes, **kwargs))
