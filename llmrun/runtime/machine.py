"""The resources that this process may use: cores, NUMA nodes and memory."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path("/")  # tests replace it with a mock file system


def _read_text(path: Path) -> str:
    """Return the content of a procfs or sysfs file, or an empty string if it is missing."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def _parse_cpu_list(text: str) -> set[int]:
    """Parse a list such as "0-3,8"."""
    ranges = (part.split("-") for part in text.split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _iterate_cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, v2 or v1. Any of them may set a limit."""
    for line in _read_text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative_path = Path(path.lstrip("/"))
            mount = ROOT / "sys/fs/cgroup" / (controllers and controller)
            yield from (mount / level for level in (relative_path, *relative_path.parents))


def get_allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _count_physical_cores(cpus: set[int]) -> int:
    directory = ROOT / "sys/devices/system/cpu"
    cores = {_read_text(directory / f"cpu{cpu}/topology/thread_siblings_list") for cpu in cpus}
    return len(cores) if all(cores) else psutil.cpu_count(logical=False) or len(cpus)


def _iterate_cpu_quotas() -> Iterator[int]:
    for group in _iterate_cgroups("cpu"):
        v1 = _read_text(group / "cpu.cfs_quota_us"), _read_text(group / "cpu.cfs_period_us")
        quota, period = _read_text(group / "cpu.max").split() or v1
        if quota.isdigit():
            yield max(1, int(quota) // int(period))


def get_default_thread_count() -> tuple[int, str]:
    """Return how many threads can run at full speed, and the reason for that limit."""
    cpus = get_allowed_cpus()
    limits = [
        (len(cpus), "CPUs in the affinity mask"),
        (_count_physical_cores(cpus), "physical cores"),
    ]
    limits += [(quota, "cgroup CPU quota") for quota in _iterate_cpu_quotas()]
    return min(limits, key=lambda limit: limit[0])


def get_worker_nodes(worker_count: int) -> list[frozenset[int] | None]:
    """Return the CPUs of each worker's NUMA node, or None on a machine with one node.

    Adjacent workers share a node, and nodes get workers in proportion to their CPUs.
    """
    lists = sorted((ROOT / "sys/devices/system/node").glob("node[0-9]*/cpulist"))
    nodes = [frozenset(_parse_cpu_list(_read_text(path)) & get_allowed_cpus()) for path in lists]
    cpu_nodes = [node for node in nodes for _ in node]
    if len(set(cpu_nodes)) < 2 or worker_count == 1:
        return [None] * worker_count
    return [cpu_nodes[worker * len(cpu_nodes) // worker_count] for worker in range(worker_count)]


def set_cpu_affinity(cpus: frozenset[int] | None) -> None:
    """Pin the calling thread to these CPUs, if the system allows it."""
    if cpus:
        with suppress(OSError):
            os.sched_setaffinity(0, cpus)


def get_available_memory() -> int:
    """Return the bytes that can be allocated without swapping, throttling or passing a limit."""
    free_bytes = [psutil.virtual_memory().available]
    for group in _iterate_cgroups("memory"):
        names = "memory.max", "memory.high", "memory.limit_in_bytes"
        if limits := [int(text) for name in names if (text := _read_text(group / name)).isdigit()]:
            # The group's own usage figure includes the page cache, which is freed on demand.
            usage = dict(line.split() for line in _read_text(group / "memory.stat").splitlines())
            free_bytes.append(min(limits) - int(usage.get("anon") or usage.get("total_rss") or 0))
    for name, field in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
        if (limit := resource.getrlimit(getattr(resource, name))[0]) != resource.RLIM_INFINITY:
            free_bytes.append(limit - getattr(psutil.Process().memory_info(), field, 0))
    return max(0, min(free_bytes))
