"""Under `mpiexec`, only rank 0 runs the command: it alone reads input, listens and prints."""

import io
import os
import sys
from collections.abc import Mapping
from typing import Any, cast

from llmrun.core.terminal import strip_control_characters

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")


def has_mpi_launcher() -> bool:
    return any(name in os.environ for name in _RANK_VARIABLES)


def join_mpi_job(options: Mapping[str, Any]) -> None:
    """If `options` select the mpi backend, return on rank 0 only; other ranks serve rank 0."""
    backends = options.get("backend") or ()
    backend_list = backends if isinstance(backends, str) else ",".join(backends)
    if "mpi" in map(str.strip, backend_list.split(",")):
        from llmrun.backends.mpi import join_process_group

        shared_options = {name: value for name, value in options.items() if name != "api_key"}
        join_process_group(shared_options)
        if not (sys.stdout.isatty() or options.get("as_json") or options.get("batch")):
            stdout = cast(io.TextIOWrapper, sys.stdout)
            sys.stdout = _SanitizedOutput(stdout.detach(), stdout.encoding, stdout.errors)


class _SanitizedOutput(io.TextIOWrapper):
    """Strips control characters: the launcher's pipe may be relayed to a terminal."""

    def write(self, text: str) -> int:
        super().write(strip_control_characters(text))
        return len(text)
