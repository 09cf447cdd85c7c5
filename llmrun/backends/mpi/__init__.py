"""Tensor parallelism over MPI. See docs/distributed.md.

`graph.tensor_parallel` rewrites the graph for one rank, and a `shard` runs that with its
`collectives`. Rank 0 holds the `backend`, whose `process_group` broadcasts each call to all ranks.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llmrun.backends.mpi.process_group import ProcessGroup

_process_group: "ProcessGroup | None" = None


def join_process_group(options: Mapping[str, Any]) -> "ProcessGroup":
    """On the first call, connect to the other ranks and compare options. Only rank 0 returns.

    The others execute its commands until it exits, and then raise `SystemExit`.
    """
    global _process_group
    if _process_group is None:
        from llmrun.backends.mpi.startup import start_mpi

        start_mpi()
        from llmrun.backends.mpi.process_group import ProcessGroup

        _process_group = ProcessGroup(options)
    return _process_group
