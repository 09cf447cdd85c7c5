"""The backend configurations that `bench` and `verify` iterate over."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from llmrun.core.backend_config import BackendConfig


@dataclass(frozen=True)
class Sweep:
    """An empty list selects the command's default."""

    thread_counts: Sequence[int] = ()
    backends: Sequence[str] = ()
    isas: Sequence[str] = ()
    base: BackendConfig = field(default_factory=BackendConfig)  # supplies the mpi options

    def make_config(self, backend: str, threads: int | None, isa: str | None) -> BackendConfig:
        base = self.base if backend == "mpi" else BackendConfig()  # only mpi has a split
        thread_count = 1 if backend == "sequential" else threads
        return replace(base, backend=backend, threads=thread_count, isa=isa)

    def list_configs(self) -> list[BackendConfig]:
        """Return all combinations, with `BackendConfig`'s default for an empty list."""
        default = (None,)
        combinations = (
            self.make_config(backend, threads, isa)
            for isa in self.isas or default
            for backend in self.backends or [BackendConfig.backend]
            for threads in self.thread_counts or default
        )
        return list(dict.fromkeys(combinations))
