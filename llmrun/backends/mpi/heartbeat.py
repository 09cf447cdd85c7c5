"""Detects a rank that is suspended or unreachable. A launcher detects only those that exit."""

import threading
import time

from mpi4py import MPI

from llmrun.backends.mpi import world
from llmrun.backends.mpi.startup import get_timeout_seconds

_HEARTBEAT_TAG, _SHUTDOWN_TAG = range(2)
_PERIOD_SECONDS = 0.25


class Heartbeat:
    """The ranks form a ring, in which each monitors the previous one."""

    def __init__(self) -> None:
        self._comm, self._timeout_seconds = world.COMM.Dup(), get_timeout_seconds()
        self._previous_rank, self._next_rank = ((world.RANK + i) % world.SIZE for i in (-1, 1))
        self._stop_event = threading.Event()
        self._thread = threading.Thread(None, self._run, "llmrun-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """All ranks must call it. Each waits for the previous rank's shutdown message."""
        self._stop_event.set()
        self._thread.join()

    def _run(self) -> None:
        sends: list[MPI.Request] = []
        missed_count = 0  # counted, not timed, so that suspending the whole job is no timeout
        while not self._stop_event.wait(_PERIOD_SECONDS):
            if MPI.Request.Testall(sends):
                sends = [self._comm.Isend(b"", self._next_rank, _HEARTBEAT_TAG)]
            missed_count = 0 if self._receive_messages(_HEARTBEAT_TAG) else missed_count + 1
            self._check_timeout(missed_count * _PERIOD_SECONDS)
        sends.append(self._comm.Isend(b"", self._next_rank, _SHUTDOWN_TAG))
        start_time = time.monotonic()
        while not self._receive_messages(_SHUTDOWN_TAG):
            self._check_timeout(time.monotonic() - start_time)
            time.sleep(0.001)
        self._receive_messages(_HEARTBEAT_TAG)
        world.wait_for_requests(sends)

    def _receive_messages(self, tag: int) -> bool:
        """Drain the messages with `tag`, and return whether there were any."""
        has_received = False
        # A probe may only advance MPI's progress engine, so a single miss proves nothing.
        while any(self._comm.Iprobe(self._previous_rank, tag) for _ in range(8)):
            self._comm.Recv(bytearray(), self._previous_rank, tag)
            has_received = True
        return has_received

    def _check_timeout(self, seconds: float) -> None:
        if seconds >= self._timeout_seconds:
            world.abort(f"rank {self._previous_rank} has not responded for {seconds:.0f} seconds")
