"""The host's description and a benchmark's memory usage."""

import platform
import resource
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

import psutil
from llvmlite import binding

from llmrun.backends import Backend
from llmrun.benchmark.workloads import Workload
from llmrun.compiler.targets import get_host_targets
from llmrun.runtime.machine import get_default_thread_count


@dataclass(frozen=True)
class Machine:
    """Its fields are keys of `bench --json`."""

    cpu: str
    system: str
    isas: list[str]
    default_threads: int
    default_threads_reason: str
    memory_bytes: int
    versions: dict[str, str]


def describe_machine() -> Machine:
    return Machine(
        f"{platform.machine()} {binding.get_host_cpu_name()}",
        f"{platform.system()} {platform.release()}",
        [target.name for target in get_host_targets()],
        *get_default_thread_count(),
        psutil.virtual_memory().total,
        {"python": platform.python_version(), "numba": version("numba"), "numpy": version("numpy")},
    )


@dataclass(frozen=True)
class MemoryUsage:
    """Its fields are keys of `bench --json`."""

    peak_bytes: int  # resident, of the whole process
    weight_bytes: int
    kv_bytes: int
    bound_bytes: int  # the target for `peak_bytes`


def measure_memory_usage(backend: Backend, workloads: Sequence[Workload]) -> MemoryUsage:
    kv_bytes = max(workload.compute_cache_bytes(backend) for workload in workloads)
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
    bound_bytes = int(1.15 * backend.weight_bytes) + kv_bytes + 300_000_000
    return MemoryUsage(peak_bytes, backend.weight_bytes, kv_bytes, bound_bytes)
