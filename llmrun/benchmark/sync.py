"""Synchronization microbenchmarks: a barrier, false sharing, an atomic and a mutex."""

import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from llmrun.backends.cpu.executor.protocol import COUNTER_WORDS
from llmrun.benchmark import kernels
from llmrun.benchmark.roofline import measure_stage_rate
from llmrun.compiler.cache import report_compilation
from llmrun.compiler.targets import choose_target
from llmrun.core.progress import Progress, ignore_progress
from llmrun.runtime.host_memory import allocate_host_array

_INCREMENT_COUNT = 2_000_000  # per sample, over all threads


@dataclass(frozen=True)
class SyncCost:
    """Its fields are keys of `bench --json`."""

    name: str
    threads: int
    nanoseconds: float  # per barrier, or per increment by one thread
    samples: list[float]


def measure_sync_costs(
    thread_count: int, repeat_count: int, progress: Progress = ignore_progress
) -> list[SyncCost]:
    with report_compilation(progress):
        increment, init_mutex, increment_with_mutex = kernels.compile_counter_functions()
    count = _INCREMENT_COUNT // thread_count
    padded = allocate_host_array((thread_count, COUNTER_WORDS), np.int64)
    packed, mutex = (
        allocate_host_array((thread_count,), np.int64),
        allocate_host_array((COUNTER_WORDS,), np.int64),
    )
    init_mutex(mutex)
    loops: dict[str, Callable[[int], None]] = {
        "own counters, padded": lambda worker: increment(padded[worker], count),
        "own counters, falsely shared": lambda worker: increment(packed[worker:], count),
        "one counter, atomic": lambda worker: increment(packed, count),
        "one counter, mutex": lambda worker: increment_with_mutex(packed, count, mutex),
    }
    timers = {"barrier": partial(_time_barrier, thread_count)}
    for name, loop in loops.items():
        timers[name] = partial(time_concurrent_loops, loop, thread_count, count)
    rounds = [[1e9 * timer() for timer in timers.values()] for _ in range(repeat_count)]
    return [
        SyncCost(name, thread_count, statistics.median(samples), list(samples))
        for name, samples in zip(timers, zip(*rounds))
    ]


def _time_barrier(thread_count: int) -> float:
    """Return the seconds per stage in which each worker has one empty item."""
    return 1 / measure_stage_rate(
        kernels.multiply_in_registers, choose_target(), thread_count=thread_count,
        item_count=thread_count, stage_count=1000, iteration_count=0,
    )  # fmt: skip


def time_concurrent_loops(
    loop: Callable[[int], None], thread_count: int, iteration_count: int
) -> float:
    """Run `loop(worker)` on all threads at once, and return the mean seconds per iteration."""
    start_barrier = threading.Barrier(thread_count)

    def time_loop(worker: int) -> float:
        start_barrier.wait()
        start_time = time.perf_counter()
        loop(worker)
        return time.perf_counter() - start_time

    with ThreadPoolExecutor(thread_count) as pool:
        try:
            return statistics.mean(pool.map(time_loop, range(thread_count))) / iteration_count
        finally:
            start_barrier.abort()  # if a thread failed to start, the others must not wait for it
