"""Threads for the CPU-bound work of requests: parsing, tokenizing and serializing."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from llmrun.server.errors import QueueFullError

MAX_QUEUED_JOBS = 512  # in each size class
_MIN_CLASS_BYTES, _CLASS_RATIO = 4096, 4
_MAX_RUNNING_JOBS = 8  # in each size class
_MAX_THREADS = 64  # more than all size classes can use; threads start on demand
# Tokenizing needs about 100 times the text's size, so larger classes run one job at a time.
_MAX_CONCURRENT_BYTES = 256 * 1024
# Parsing JSON holds the GIL throughout, so consecutive large jobs would starve all other threads.
_PAUSE_SECONDS_PER_BYTE = 30e-9


class WorkerPool:
    """Jobs are queued by size class, so that a job never waits behind much larger ones."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_MAX_THREADS, "worker")
        self._executor.submit(int).result()  # starts the one thread that `_start_job` relies on
        self._semaphores: dict[int, asyncio.Semaphore] = {}
        self._job_counts: Counter[int] = Counter()

    async def run_job[T](
        self, job: Callable[[], T], byte_count: int, can_reject: bool = False
    ) -> T:
        """Run `job`, which reads or writes about `byte_count` bytes.

        With `can_reject`, raises `QueueFullError` if too many jobs of its size class are queued.
        """
        size_class = _MIN_CLASS_BYTES
        while size_class < byte_count:
            size_class *= _CLASS_RATIO
        if can_reject and self._job_counts[size_class] >= MAX_QUEUED_JOBS:
            raise QueueFullError(MAX_QUEUED_JOBS, "requests of similar size")
        max_running_count = min(max(_MAX_CONCURRENT_BYTES // size_class, 1), _MAX_RUNNING_JOBS)
        semaphore = self._semaphores.setdefault(size_class, asyncio.Semaphore(max_running_count))
        self._job_counts[size_class] += 1
        try:
            await semaphore.acquire()
            pause_seconds = byte_count * _PAUSE_SECONDS_PER_BYTE
            result = self._start_job(job, pause_seconds if max_running_count == 1 else 0)
            # A running job cannot be cancelled, so it keeps its slot even if the caller is.
            result.add_done_callback(lambda _: semaphore.release())
            await asyncio.wait([result])
            return result.result()
        finally:
            self._job_counts[size_class] -= 1

    def _start_job[T](self, job: Callable[[], T], pause_seconds: float) -> asyncio.Future[T]:
        future: Future[T] = Future()

        def pause_and_run() -> None:
            if pause_seconds:
                time.sleep(pause_seconds)
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

        # Under a memory or process limit, `submit` may fail to start another thread. It has queued
        # the job by then, and an existing thread will run it.
        with suppress(RuntimeError):
            self._executor.submit(pause_and_run)
        result = asyncio.wrap_future(future)
        result.add_done_callback(asyncio.Future.exception)  # asyncio logs one that nobody reads
        return result
