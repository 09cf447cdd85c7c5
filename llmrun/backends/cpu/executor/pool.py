"""The process's one thread pool. Its workers run without the GIL, and the caller is worker 0."""

import os
import threading
import weakref
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np

from llmrun.backends.cpu.executor import protocol
from llmrun.backends.cpu.executor.base import Executor, Program
from llmrun.compiler.cache import compile_cached
from llmrun.core.backend_config import MAX_THREADS
from llmrun.core.errors import Error
from llmrun.runtime import machine
from llmrun.runtime.host_memory import allocate_host_array

_MAX_STAGE_COUNT = 4096  # in one submission


@cache
def _compile_protocol() -> tuple[Any, Any]:
    shared = "int64[:, ::1], int64[::1], int64[:, ::1]"
    submit_signature = f"void({shared}, int64[:, ::1], uint8[:, ::1])"
    return (
        compile_cached(numba.njit, submit_signature, protocol.submit_stages, nogil=True),
        compile_cached(numba.njit, f"void({shared}, int64)", protocol.run_worker_loop, nogil=True),
    )


class _WorkerThread(threading.Thread):
    """Sleeps in Python, on a lock that serves as a semaphore, whenever the pool is idle."""

    def __init__(self, cpus: frozenset[int] | None, arguments: tuple[Any, ...]) -> None:
        super().__init__(name="llmrun", daemon=True)
        self._cpus, self._arguments, self._is_stopping = cpus, arguments, False
        self._wake_lock = threading.Lock()
        self._wake_lock.acquire()

    def run(self) -> None:
        machine.set_cpu_affinity(self._cpus)
        while self._wake_lock.acquire() and not self._is_stopping:
            _compile_protocol()[1](*self._arguments)

    def wake(self) -> None:
        if self._wake_lock.locked():
            with suppress(RuntimeError):  # another thread has just released it
                self._wake_lock.release()

    def stop(self) -> None:
        self._is_stopping = True
        self.wake()


class ThreadPool:
    """Has as many workers as the largest open executor needs, and runs one program at a time."""

    def __init__(self) -> None:
        self._worker_counts: list[int] = []  # of the open executors
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """A forked child has no workers; its calling thread steals all their items."""
        self._lock = threading.RLock()  # reentrant, since a finalizer may run at any time
        self._workers: list[_WorkerThread] = []
        self._shared = (
            allocate_host_array((protocol.CLAIMS + MAX_THREADS, protocol.COUNTER_WORDS), np.int64),
            allocate_host_array((_MAX_STAGE_COUNT + 1,), np.int64),
            allocate_host_array((_MAX_STAGE_COUNT, 2), np.int64),
        )

    def acquire_workers(self, worker_count: int) -> None:
        self._submit_stages = _compile_protocol()[0]
        nodes = machine.get_worker_nodes(worker_count)
        with self._lock:
            self._worker_counts.append(worker_count)
            while (worker := len(self._workers) + 1) < worker_count:
                thread = _WorkerThread(nodes[worker], (*self._shared, worker))
                try:
                    thread.start()
                except RuntimeError as error:
                    self.release_workers(worker_count)
                    raise Error(f"cannot start {worker_count} threads: {error}") from None
                self._workers.append(thread)

    def release_workers(self, worker_count: int) -> None:
        with self._lock:
            self._worker_counts.remove(worker_count)
            needed_count = max(self._worker_counts, default=1) - 1
            self._workers, stopped = self._workers[:needed_count], self._workers[needed_count:]
            for thread in stopped:
                thread.stop()
            for thread in stopped:  # with the lock: a new worker with its index would share scratch
                if thread is not threading.current_thread():
                    thread.join()

    def run(self, program: Program, start: int, end: int) -> None:
        with self._lock:
            for thread in self._workers[: len(program.scratch) - 1]:
                thread.wake()
            for first in range(start, end, _MAX_STAGE_COUNT):
                table = program.table[first : min(first + _MAX_STAGE_COUNT, end)]
                self._submit_stages(*self._shared, table, program.scratch)


THREAD_POOL = ThreadPool()


class WorkStealingExecutor(Executor):
    """Runs a program on the thread pool, with one worker for each row of its scratch memory."""

    def __init__(self, program: Program) -> None:
        self.program, worker_count = program, len(program.scratch)
        self._node = machine.get_worker_nodes(worker_count)[0]
        THREAD_POOL.acquire_workers(worker_count)
        self._release = weakref.finalize(self, THREAD_POOL.release_workers, worker_count)

    def run(self, start: int, end: int) -> None:
        if self._node is None:
            THREAD_POOL.run(self.program, start, end)
            return
        caller_cpus = frozenset(machine.get_allowed_cpus())
        try:
            machine.set_cpu_affinity(self._node)
            THREAD_POOL.run(self.program, start, end)
        finally:
            machine.set_cpu_affinity(caller_cpus)

    def close(self) -> None:
        self._release()
