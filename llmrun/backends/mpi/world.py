"""The communicator, with polling waits, object collectives and error propagation."""

import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI

from llmrun.core.errors import Error, OutOfMemoryError

COMM = MPI.COMM_WORLD.Dup()  # isolates llmrun's messages from the calling program's
RANK, SIZE, HOST = COMM.rank, COMM.size, MPI.Get_processor_name()
PEERS = [rank for rank in range(SIZE) if rank != RANK]

# Seconds of polling before a rank sleeps. A long message progresses only while both ends poll.
_STEP_SPIN_SECONDS, _IDLE_SPIN_SECONDS = 1.0, 0.005
_MAX_SLEEP_SECONDS = 0.02
_EXIT_FAILURE, _EXIT_INTERRUPTED = 1, 130


def wait_for_requests(
    requests: Sequence[MPI.Request], spin_timeout_seconds: float = _STEP_SPIN_SECONDS
) -> None:
    """`MPI_Wait` would spin indefinitely, and never yield to a rank on the same core."""
    start_time = time.perf_counter()
    while not MPI.Request.Testall(requests):
        if (elapsed := time.perf_counter() - start_time) < spin_timeout_seconds:
            os.sched_yield()
        else:
            time.sleep(min(elapsed / 16, _MAX_SLEEP_SECONDS))


def broadcast(value: Any = None) -> Any:
    """Return rank 0's `value` on every rank."""
    message = np.frombuffer(pickle.dumps(value), np.uint8)
    size = np.array([message.size])
    wait_for_requests([COMM.Ibcast(size)], _IDLE_SPIN_SECONDS)
    if RANK:
        message = np.empty(size[0], np.uint8)
    wait_for_requests([COMM.Ibcast(message)])
    return pickle.loads(message.data) if RANK else value


def all_gather_object[T](value: T) -> list[T]:
    """Return the `value` of every rank, on every rank."""
    wait_for_requests([COMM.Ibarrier()], _IDLE_SPIN_SECONDS)
    return COMM.allgather(value)


def run_on_all_or_none[T](function: Callable[[], T]) -> T:
    """If `function` raises an `Error` on any rank, the lowest rank's is raised on all ranks."""
    failure: tuple[bool, str] | None = None
    try:
        result = function()
    except Error as error:
        failure = (
            isinstance(error, OutOfMemoryError),
            _prefix_with_rank(error) if RANK else str(error),
        )
    if failure := next(filter(None, all_gather_object(failure)), None):
        is_out_of_memory, message = failure
        raise (CollectiveOutOfMemoryError if is_out_of_memory else CollectiveError)(message)
    return result


class CollectiveError(Error):
    """Every rank raises it at the same point, so they stay synchronized. Rank 0 reports it."""


class CollectiveOutOfMemoryError(CollectiveError, OutOfMemoryError):
    pass


@contextmanager
def abort_on_failure() -> Iterator[None]:
    """Abort the job on an exception that only this rank raises, which would deadlock the others."""
    try:
        yield
    except BaseException as error:
        if SIZE == 1 or isinstance(error, CollectiveError):
            raise
        if isinstance(error, KeyboardInterrupt):
            _abort_job(_EXIT_INTERRUPTED)
        if not isinstance(error, Error):
            traceback.print_exc()
        abort(error)


def abort(cause: object) -> NoReturn:
    with suppress(OSError):
        print(f"error: {_prefix_with_rank(cause)}", file=sys.stderr, flush=True)
    time.sleep(0.1)  # lets the launcher forward the message
    _abort_job(_EXIT_FAILURE)


def _abort_job(exit_code: int) -> NoReturn:
    signal.alarm(1)  # kills this rank if `Abort` blocks on an unreachable launcher
    COMM.Abort(exit_code)


def _prefix_with_rank(cause: object) -> str:
    return f"rank {RANK} on {HOST}: {cause}"
