import asyncio
import threading
from functools import partial

import pytest

from llmrun.server.errors import QueueFullError
from llmrun.server.workers import MAX_QUEUED_JOBS, WorkerPool

LARGE_BYTES = 300_000


def test_jobs_run_when_no_more_threads_can_start(monkeypatch):
    pool, failures = WorkerPool(), []

    def fail_to_start(thread):
        failures.append(thread)
        raise RuntimeError("can't start new thread")

    async def run_jobs():
        jobs = (pool.run_job(partial(str, index), 10) for index in range(20))
        return await asyncio.wait_for(asyncio.gather(*jobs), 10)

    monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    assert asyncio.run(run_jobs()) == [str(index) for index in range(20)]
    assert failures


def test_full_size_class_rejects_only_jobs_of_its_size():
    pool, release = WorkerPool(), threading.Event()

    async def fill_size_class():
        job = partial(release.wait, 10)
        tasks = [
            asyncio.create_task(pool.run_job(job, LARGE_BYTES)) for _ in range(MAX_QUEUED_JOBS)
        ]
        await asyncio.sleep(0)
        with pytest.raises(QueueFullError):
            await pool.run_job(int, LARGE_BYTES, can_reject=True)
        assert await pool.run_job(int, 10, can_reject=True) == 0
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        next_job = asyncio.create_task(pool.run_job(release.is_set, LARGE_BYTES, can_reject=True))
        await asyncio.sleep(0.05)
        release.set()
        assert await next_job  # it started only after the running, cancelled job had finished

    asyncio.run(fill_size_class())
