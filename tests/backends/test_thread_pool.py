import gc
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from llmrun.backends.cpu.executor.base import Program
from llmrun.backends.cpu.executor.pool import ThreadPool, WorkStealingExecutor
from llmrun.compiler import I64, Bytes, Int, Longs, Variable, constant, kernel, loop
from llmrun.compiler.jit import compile_kernel
from llmrun.compiler.targets import choose_target
from llmrun.core.batch import ScheduledSequence
from llmrun.loader import create_random_checkpoint
from llmrun.runtime.stages import ARGUMENTS, STAGE_WORDS, partition_range
from tests import tiny


@kernel
def sum_previous_stage(item: Int, scratch: Bytes, previous: Longs, out: Longs, count: Int) -> None:
    """A worker's scratch holds its number of delay iterations, and then its item count."""
    total, worker = Variable(constant(1, I64)), scratch.view(I64)
    for iteration in loop(0, worker[0]):
        worker[2] = worker[2] * 3 + iteration
    for index in loop(0, count):
        total.value += previous[index]
    out[item] = out[item] + total.value
    worker[1] = worker[1] + 1


class SumProgram:
    """An item that runs twice, early or never changes the last row of `rows`."""

    def __init__(self, worker_count, item_count, stage_count):
        self.rows = rows = np.zeros((stage_count + 1, item_count), np.int64)
        self.item_count = np.array([item_count])
        address = compile_kernel(sum_previous_stage, choose_target()).address
        table = np.zeros((stage_count, STAGE_WORDS), np.int64)
        for row, previous, out in zip(table, rows, rows[1:]):
            words = sum_previous_stage.pack(previous=previous, out=out, count=item_count)
            row[:4] = address, 1, 1, self.item_count.ctypes.data
            row[ARGUMENTS:][: len(words)] = words
        self.scratch = np.zeros((worker_count, 128), np.uint8)
        self.executor = WorkStealingExecutor(Program(table, self.scratch))

    def check_step(self, step):
        """Requires 9 items and 6 stages."""
        self.item_count[0] = count = step * 7 % 10
        self.rows[:] = 0
        self.executor.run(0, step % 6)
        self.executor.run(step % 6, 6)
        expected = [sum(count**power for power in range(6))] * count + [0] * (9 - count)
        assert self.rows[-1].tolist() == expected

    def close(self):
        self.executor.close()


def get_pool_threads():
    gc.collect()
    return [thread for thread in threading.enumerate() if thread.name == "llmrun"]


def test_partitions_cover_the_items_evenly():
    for item_count in range(40):
        for count in range(1, 70):
            ranges = [range(*partition_range(item_count, worker, count)) for worker in range(count)]
            assert [item for items in ranges for item in items] == list(range(item_count))
            assert max(map(len, ranges)) - min(map(len, ranges)) <= 1


@pytest.mark.parametrize("worker_count", [1, 2, 3, 8, 64])
def test_each_item_runs_once_and_after_the_previous_stage(worker_count):
    with closing(SumProgram(worker_count, item_count=9, stage_count=6)) as program:
        for step in range(3000):
            program.check_step(step)


def test_concurrent_programs_with_different_worker_counts_share_the_pool():
    def run_program(worker_count):
        with closing(SumProgram(worker_count, item_count=9, stage_count=6)) as program:
            for step in range(300):
                program.check_step(step)

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(run_program, [2, 5, 1, 8, 3, 2] * 3))


def test_items_of_a_slow_worker_are_stolen():
    with closing(SumProgram(worker_count=2, item_count=400, stage_count=1)) as program:
        counters = program.scratch.view(np.int64)
        counters[1, 0] = 50_000_000
        program.executor.run(0, 1)
    assert program.rows[1].tolist() == [1] * 400
    assert counters[0, 1] > 300


def test_random_batches_and_thread_counts_match_the_sequential_backend():
    """Consecutive steps differ, so a skipped item cannot pass on the previous step's output."""
    checkpoint, rng = create_random_checkpoint(tiny.create_config(n_layers=1)), random.Random(0)
    batches = [
        [
            ScheduledSequence(
                tiny.generate_token_ids(rng.randint(1, 8), seed + index), 0, [[index]], 1
            )
            for index in range(rng.randint(1, 3))
        ]
        for seed in range(50)
    ]
    with ExitStack() as stack:
        sequential = stack.enter_context(tiny.create_backend(checkpoint))
        expected = [sequential.step(batch).logits.tobytes() for batch in batches]
        backends = [
            stack.enter_context(tiny.create_backend(checkpoint, "threaded", thread_count))
            for thread_count in (1, 2, 3, 7)
        ]
        for step in range(40_000):
            index, backend = rng.randrange(len(batches)), backends[step // 200 % 4]
            assert backend.step(batches[index]).logits.tobytes() == expected[index]


def test_models_share_one_pool_that_sleeps_when_idle_and_shrinks_when_they_close():
    initial_count = len(get_pool_threads())  # fixtures of a wider scope may hold some
    checkpoint = create_random_checkpoint(tiny.create_config())
    closed, dropped = (
        tiny.create_backend(checkpoint, "threaded", initial_count + n) for n in (4, 3)
    )
    tiny.compute_logits(closed, [1, 2, 3])
    threads = get_pool_threads()
    assert len(threads) == initial_count + 3

    def get_cpu_times():
        return [time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads]

    for _ in range(50):
        previous_times = get_cpu_times()
        time.sleep(0.2)
        if get_cpu_times() == previous_times:
            break
    else:
        pytest.fail("the workers never stopped using the CPU")
    closed.close()
    assert len(get_pool_threads()) == initial_count + 2
    del dropped
    assert len(get_pool_threads()) == initial_count


def test_a_worker_index_is_not_reused_until_its_stopped_thread_has_exited(monkeypatch):
    """Two threads with one index would share their scratch memory."""
    pool, thread_counts = ThreadPool(), []
    pool.acquire_workers(2)
    (worker,) = pool._workers
    stop = worker.stop

    def acquire_and_count_threads():
        pool.acquire_workers(2)
        thread_counts.append(len(pool._workers) + worker.is_alive())

    def stop_late():
        loader.start()
        loader.join(0.2)
        stop()

    loader = threading.Thread(target=acquire_and_count_threads)
    monkeypatch.setattr(worker, "stop", stop_late)
    pool.release_workers(2)
    loader.join()
    pool.release_workers(2)
    assert thread_counts == [1]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_computes_the_same_logits_without_workers():
    with tiny.create_backend(
        create_random_checkpoint(tiny.create_config()), "threaded", 3
    ) as backend:
        expected = tiny.compute_digest(tiny.compute_logits(backend, tiny.generate_token_ids(50)))
        if (child_pid := os.fork()) == 0:
            try:
                signal.alarm(30)
                actual = tiny.compute_digest(
                    tiny.compute_logits(backend, tiny.generate_token_ids(50))
                )
                backend.close()
                os._exit(0 if actual == expected else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child_pid, 0)[1] == 0
