"""How the pool's workers claim items and wait for each other. See docs/threading.md.

Every item that a pool ever runs has its own ticket, counted from the pool's start. A stage is a
range of tickets, so one monotonic counter says how far a worker's partition has been claimed, and
another how many items have finished. Nothing is ever reset.

A late worker reads only the pool's own arrays. It follows an address into a program only after
claiming an item, which proves that the program is still running.
"""

import numpy as np
from numpy.typing import NDArray

from llmrun.backends.cpu.executor.base import PREFETCH_ADDRESS, PREFETCH_SIZE
from llmrun.compiler.atomics import (
    call_kernel,
    compare_and_swap,
    fetch_add,
    load_acquire,
    load_word,
    pause,
    prefetch,
    sched_yield,
    store_release,
    usleep,
)
from llmrun.compiler.cache import jit_internal
from llmrun.compiler.memory import CACHE_LINE_BYTES
from llmrun.runtime import stages
from llmrun.runtime.stages import (
    ARGUMENTS,
    COUNT_ADDRESS,
    ITEMS_PER_UNIT,
    KERNEL,
    STAGE_BYTES,
    UNIT_SIZE,
)

type Words = NDArray[np.int64]

# The rows of the shared counters, each a pair of cache lines. Worker w's claims are at CLAIMS + w.
FINISHED, POSTED, CLAIMS = range(3)
COUNTER_WORDS = 16
_WORKER_COUNT, _TABLE, _SCRATCH, _SCRATCH_STRIDE = range(1, 5)  # the words after POSTED

_PREFETCH_BYTES = 1 << 16  # of its next weights that a waiting worker prefetches
_STEAL_DELAY = 32  # iterations before stealing: a stage that is about to end is not worth it
_SPIN_COUNT = 256  # then a waiting worker yields its core,
_YIELD_COUNT = 1024  # and then it sleeps

partition_range = jit_internal(stages.partition_range)


def submit_stages(
    counters: Words, tickets: Words, prefetches: Words, table: Words, scratch: NDArray[np.uint8]
) -> None:
    """Post the stages of `table`, and work on them as worker 0 until all have finished."""
    ticket = load_acquire(counters[POSTED])
    for index in range(len(table)):
        store_release(tickets[index:], ticket)
        stage = table[index]
        unit_count = (load_word(stage[COUNT_ADDRESS]) + stage[UNIT_SIZE] - 1) // stage[UNIT_SIZE]
        ticket += stage[ITEMS_PER_UNIT] * unit_count
        address, size = stage[PREFETCH_ADDRESS], stage[PREFETCH_SIZE]
        if prefetches[index, 0] != address or prefetches[index, 1] != size:  # keep lines shared
            prefetches[index, 0], prefetches[index, 1] = address, size
    store_release(tickets[len(table) :], ticket)
    store_release(counters[POSTED, _WORKER_COUNT:], len(scratch))
    store_release(counters[POSTED, _TABLE:], table.ctypes.data)
    store_release(counters[POSTED, _SCRATCH:], scratch.ctypes.data)
    store_release(counters[POSTED, _SCRATCH_STRIDE:], scratch.strides[0])
    store_release(counters[POSTED], ticket)
    _run_posted_stages(counters, tickets, prefetches, 0)


def run_worker_loop(counters: Words, tickets: Words, prefetches: Words, worker: int) -> None:
    """Work on whatever is posted. Return after an idle period, or if the worker is not needed."""
    wait_count = 0
    while wait_count < _SPIN_COUNT + _YIELD_COUNT:
        posted = load_acquire(counters[POSTED])
        if posted and worker >= load_acquire(counters[POSTED, _WORKER_COUNT:]):
            wait_count += _SPIN_COUNT  # the next submission may need it, so it leaves gradually
        else:
            _run_posted_stages(counters, tickets, prefetches, worker)
            wait_count = 0
        while wait_count < _SPIN_COUNT + _YIELD_COUNT and load_acquire(counters[POSTED]) == posted:
            wait_count = _wait(wait_count)


@jit_internal
def _run_posted_stages(counters: Words, tickets: Words, prefetches: Words, worker: int) -> None:
    posted = load_acquire(counters[POSTED])
    worker_count = load_acquire(counters[POSTED, _WORKER_COUNT:])
    table = load_acquire(counters[POSTED, _TABLE:])
    scratch = load_acquire(counters[POSTED, _SCRATCH:])
    scratch += worker * load_acquire(counters[POSTED, _SCRATCH_STRIDE:])
    finished, index, prefetched = load_acquire(counters[FINISHED]), 0, 0
    while finished < posted and worker < worker_count:
        while load_acquire(tickets[index + 1 :]) <= finished:
            index += 1
        start, end = load_acquire(tickets[index:]), load_acquire(tickets[index + 1 :])
        if load_acquire(counters[FINISHED]) >= posted:
            return  # this worker is late, and what it read may belong to the next submission

        stage, prefetch_size = table + index * STAGE_BYTES, prefetches[index, 1]
        finished = _run_partition(counters, stage, scratch, start, end, worker, worker_count)
        weights = prefetches[index, 0] + partition_range(prefetch_size, worker, worker_count)[0]
        if not weights <= prefetched <= weights + _PREFETCH_BYTES:
            prefetched = weights
        wait_count, victim = 0, worker + 1
        while finished < end:
            if wait_count >= _STEAL_DELAY and victim < worker + worker_count:
                owner = victim % worker_count
                finished = _run_partition(counters, stage, scratch, start, end, owner, worker_count)
                victim += 1
                continue
            if prefetch_size and prefetched < weights + _PREFETCH_BYTES:  # keep the memory bus busy
                for _ in range(8):
                    prefetch(prefetched)
                    prefetched += CACHE_LINE_BYTES
                wait_count += 1
            else:
                wait_count = _wait(wait_count)
            finished = load_acquire(counters[FINISHED])


@jit_internal
def _run_partition(
    counters: Words, stage: int, scratch: int, start: int, end: int, owner: int, worker_count: int
) -> int:
    """Run the unclaimed items of one worker's partition. Return the count of finished items."""
    first_item, end_item = partition_range(end - start, owner, worker_count)
    claims, run_count = counters[CLAIMS + owner], 0
    claimed = load_acquire(claims) if first_item < end_item else end
    while claimed < start + end_item:
        item = max(claimed - start, first_item)
        observed = compare_and_swap(claims, claimed, start + item + 1)
        if observed == claimed:
            call_kernel(load_word(stage + 8 * KERNEL), stage + 8 * ARGUMENTS, item, scratch)
            run_count, observed = run_count + 1, start + item + 1
        claimed = observed
    if not run_count:
        return int(load_acquire(counters[FINISHED]))
    return int(fetch_add(counters[FINISHED], run_count)) + run_count


@jit_internal
def _wait(wait_count: int) -> int:
    if wait_count < _SPIN_COUNT:
        pause()
    elif wait_count < _SPIN_COUNT + _YIELD_COUNT:
        sched_yield()
    else:
        usleep(50)
    return wait_count + 1
