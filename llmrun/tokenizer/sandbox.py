"""Running chat templates in a pool of worker processes.

A template is untrusted code. Jinja's sandbox hides Python's internals from it, but does not stop
`10 ** 10 ** 10` or a gigabyte of padding, and neither can be interrupted within a process. A
worker is therefore killed when its template exceeds the CPU time limit.
"""

import atexit
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from llmrun.core.errors import Error
from llmrun.tokenizer.messages import dump_json

# Marks the control tokens that a template writes. Digits are unchanged by `upper` and `tojson`.
SENTINEL = f"{secrets.randbits(128):040d}"

CPU_TIMEOUT_SECONDS = 1.5
# A typical render takes a millisecond. If all workers stay busy this long, another one is started.
WORKER_WAIT_SECONDS = 0.025
MAX_IDLE_WORKERS = 4
# Large requests queue among themselves, which bounds their memory and leaves workers for the rest.
LARGE_REQUEST_BYTES = 256 << 10
MAX_CONCURRENT_LARGE_REQUESTS = 2

Worker = subprocess.Popen[bytes]


class TemplateRejectedError(Error):
    """The template failed on this input, and may accept another form of it."""


@dataclass(frozen=True)
class Template:
    source: str
    control_texts: Sequence[str]
    role_prefixes: Sequence[str]
    constants: Mapping[str, str]  # variables that every render has

    @cached_property
    def serialized(self) -> bytes:
        return _encode_line([SENTINEL, self.source, self.control_texts, self.role_prefixes])


def start_worker() -> None:
    """Start the first worker in the background, so that the first render need not wait for it."""
    _pool.start_first_worker()


def render(template: Template, variables: Mapping[str, Any]) -> str:
    request = _encode_line({**variables, **template.constants})
    with _pool.large_request_slots if len(request) > LARGE_REQUEST_BYTES else nullcontext():
        response = _pool.send_request(template.serialized + request)
    if "error" in response:
        error_type = TemplateRejectedError if response.get("depends_on_input") else Error
        raise error_type(f"the chat template failed: {response['error']}".replace(SENTINEL, ""))
    return str(response["text"])


def _encode_line(value: object) -> bytes:
    try:
        return dump_json(value).encode() + b"\n"
    except UnicodeEncodeError:
        raise Error("the chat or its template is not valid Unicode (a lone surrogate)") from None


class _WorkerPool:
    def __init__(self) -> None:
        self._reset()
        atexit.register(self._stop_workers)
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.large_request_slots = threading.Semaphore(MAX_CONCURRENT_LARGE_REQUESTS)
        self._condition = threading.Condition()
        self._idle_workers: list[Worker] = []
        self._busy_workers: set[Worker] = set()
        self._last_acquire_time = 0.0

    def start_first_worker(self) -> None:
        with self._condition:
            if not self._idle_workers and not self._busy_workers:
                self._idle_workers.append(_spawn_worker())

    def send_request(self, request: bytes) -> Any:
        worker = self._acquire_worker()
        assert worker.stdin and worker.stdout
        line = b""
        try:
            with suppress(BrokenPipeError):
                worker.stdin.write(request)
                worker.stdin.flush()
                line = worker.stdout.readline()
        finally:
            # Without a whole line, the worker died or KeyboardInterrupt left its response unread.
            is_complete = line.endswith(b"\n")
            self._release_worker(worker, is_reusable=is_complete)
        if is_complete:
            return json.loads(line)
        if worker.returncode == -signal.SIGPROF:
            return {"error": f"it ran for more than {CPU_TIMEOUT_SECONDS} s"}
        return {"error": f"its process exited with status {worker.returncode}"}

    def _acquire_worker(self) -> Worker:
        with self._condition:
            while self._busy_workers and not self._idle_workers:
                timeout = self._last_acquire_time + WORKER_WAIT_SECONDS - time.monotonic()
                if timeout <= 0:
                    break
                self._condition.wait(timeout)
            while self._idle_workers and self._idle_workers[-1].poll() is not None:
                _stop_worker(self._idle_workers.pop())
            worker = self._idle_workers.pop() if self._idle_workers else _spawn_worker()
            self._busy_workers.add(worker)
            self._last_acquire_time = time.monotonic()
            return worker

    def _release_worker(self, worker: Worker, *, is_reusable: bool) -> None:
        with self._condition:
            self._busy_workers.discard(worker)
            self._condition.notify()
            if is_reusable and len(self._idle_workers) < MAX_IDLE_WORKERS:
                self._idle_workers.append(worker)
                return
        _stop_worker(worker)

    def _stop_workers(self) -> None:
        for worker in list(self._busy_workers):
            worker.kill()  # its thread closes the pipes
        while self._idle_workers:
            _stop_worker(self._idle_workers.pop())


def _spawn_worker() -> Worker:
    script = Path(__file__).with_name("renderer.py")
    try:
        return subprocess.Popen(
            [sys.executable, "-P", script, str(CPU_TIMEOUT_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # only the parent handles SIGINT
        )
    except OSError as error:
        raise Error(f"cannot start a process for the chat template: {error.strerror}") from error


def _stop_worker(worker: Worker) -> None:
    with suppress(BrokenPipeError), worker:
        worker.kill()


_pool = _WorkerPool()
