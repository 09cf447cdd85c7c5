"""The backends: kernels, layouts and a launcher for each kind of device."""

from llmrun.core.backend_config import BackendConfig
from llmrun.core.progress import Progress, ignore_progress
from llmrun.graph.graph import Graph
from llmrun.graph.passes import optimize
from llmrun.runtime.backend import Backend, DeviceBackend, resolve_batch_tokens

__all__ = ["Backend", "open_backend"]


def open_backend(
    graph: Graph, config: BackendConfig, progress: Progress = ignore_progress,
    target: DeviceBackend | None = None,
) -> Backend:  # fmt: skip
    """`target` is the backend of `graph.target`, if `graph` is a draft head."""
    if config.backend == "mpi":
        from llmrun.backends.mpi.backend import MpiBackend

        return MpiBackend(graph, resolve_batch_tokens(config, graph), progress)

    if config.backend == "cuda":
        from llmrun.backends.cuda.backend import CudaBackend

        return CudaBackend(optimize(graph), config, progress, target=target)

    from llmrun.backends.cpu.backend import CpuBackend

    return CpuBackend(optimize(graph), config, progress, target)
