"""Connects the event loop, which handles requests, to the engine thread, which steps the model."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress

from llmrun.api import Model, Stream
from llmrun.core.errors import GrammarError
from llmrun.server.errors import APIError, ClientDisconnectedError, QueueFullError, ShutdownError
from llmrun.server.inference import InferenceRequest, OutputEvent, Usage

MAX_CHOICES = 128  # in one request
MAX_QUEUED_CHOICES = 256  # in addition to the `max_streams` that are running
# The event loop shares its cores with the model, so a fast stream's events are sent in batches.
_FLUSH_INTERVAL_SECONDS = 0.03
_PROBE_TIMEOUT_SECONDS = 10


class RequestGroup:
    """The streams of one `InferenceRequest`, one for each choice. Create it on the event loop."""

    def __init__(self) -> None:
        self.streams: list[Stream] = []
        self.choice_count = 0  # the queue slots that it holds
        self.usage = Usage()
        self.error: APIError | None = None
        self.loop = asyncio.get_running_loop()
        self.output_ready = asyncio.Event()
        self._events: deque[OutputEvent] = deque()
        self._finished_count, self._next_flush_time = 0, 0.0
        self._is_streaming = False
        self._uncounted_prompts: set[int] = set()  # choices whose cached tokens are not in `usage`

    @property
    def is_finished(self) -> bool:
        return 0 < self.choice_count == self._finished_count

    def create_streams(self, request: InferenceRequest) -> None:
        model, prompts, n = request.model, request.prompts, request.choices_per_prompt
        if len(prompts) == 1:
            streams = model.stream_choices(prompts[0], n, **request.options)
        else:  # its errors name the prompt's index
            streams = model.stream_many(prompts, n, **request.options)
        self._is_streaming = request.stream
        self._uncounted_prompts = set(range(0, len(streams), n))
        self.usage.prompt_token_count = sum(len(stream.prompt_tokens) for stream in streams[::n])
        self.streams = streams  # last, because the engine thread starts to poll them
        if self.error:  # `abort` ran on another thread, possibly before the streams existed
            self._close_streams()
            raise self.error

    async def wait_until_finished(self) -> None:
        while not self.is_finished:
            await self.output_ready.wait()
            self._acknowledge_output()

    async def iterate_event_batches(
        self, timeout_seconds: float
    ) -> AsyncIterator[list[OutputEvent]]:
        """Yield the events since the last batch, or none after `timeout_seconds` without any."""
        is_finished = False
        while not is_finished:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_seconds):
                    await self.output_ready.wait()
            self._acknowledge_output()
            is_finished = self.is_finished  # read first: the engine thread may still add events
            yield [self._events.popleft() for _ in range(len(self._events))]

    def abort(self, error: APIError) -> None:
        """Stop all choices, and raise `error` in the consumer. Thread-safe."""
        if self.error is None:
            self.error = error
            self._close_streams()
            self.loop.call_soon_threadsafe(self.output_ready.set)

    def poll_streams(self) -> bool:
        """Collect a step's output, on the engine thread. Returns whether there was any."""
        has_output = False
        for index, stream in enumerate(self.streams):
            if pieces := stream.poll():
                has_output = True
                if index in self._uncounted_prompts:
                    self._uncounted_prompts.remove(index)
                    self.usage.cached_token_count += stream.reply.timings.cached_tokens
                self.usage.output_token_count += sum(len(piece.tokens) for piece in pieces)
                if self._is_streaming:
                    self._events.extend(OutputEvent(index, piece) for piece in pieces)
                self._finished_count += pieces[-1].finish_reason is not None
        return has_output

    def schedule_flush(self, now: float) -> bool:
        """Return whether the consumer must be woken now, and if so set the next flush time."""
        if self._events and now >= self._next_flush_time:
            # Aligned to a common clock, so that one wake-up of the loop serves all groups.
            self._next_flush_time = now - now % _FLUSH_INTERVAL_SECONDS + _FLUSH_INTERVAL_SECONDS
            return True
        return self.is_finished

    def _acknowledge_output(self) -> None:
        self.output_ready.clear()
        if self.error:
            raise self.error

    def _close_streams(self) -> None:
        for stream in self.streams:
            stream.close()


class AsyncEngine:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._groups: list[RequestGroup] = []
        self._admission_lock = threading.Lock()
        self._work_available = threading.Event()
        self._probe_lock = asyncio.Lock()
        self._is_shutting_down = self._is_stopped = False
        self._has_failed = False  # reset when a later step produces output

    def count_choices(self) -> int:
        """Return the number of choices that are running or queued."""
        return sum(group.choice_count for group in self._groups[:])

    @contextmanager
    def open_group(self) -> Iterator[RequestGroup]:
        """Yield an empty group for `submit`. Leaving the block aborts its unfinished choices."""
        if self._is_shutting_down:
            raise ShutdownError
        group = RequestGroup()
        self._groups.append(group)
        try:
            yield group
        finally:
            self._groups.remove(group)
            group.abort(ClientDisconnectedError())

    def submit(self, group: RequestGroup, request: InferenceRequest) -> None:
        """Tokenize the prompts and queue their choices. It blocks: call it on a worker thread."""
        if request.choice_count > MAX_CHOICES:
            raise APIError(
                f"the request has {request.choice_count} choices; the limit is {MAX_CHOICES}"
            )
        with self._admission_lock:
            capacity = self._model.max_streams + MAX_QUEUED_CHOICES
            if self.count_choices() + request.choice_count > capacity:
                raise QueueFullError(MAX_QUEUED_CHOICES, "choices")
            group.choice_count = request.choice_count
        try:
            group.create_streams(request)
        finally:
            self._work_available.set()

    async def check_health(self) -> None:
        """Raise a 503 error unless the model can generate.

        After a failure it generates one token to find out: a load balancer sends no request that
        could show a recovery.
        """
        if self._is_shutting_down:
            raise ShutdownError
        async with self._probe_lock:
            if self._has_failed:
                with suppress(Exception), self.open_group() as group:
                    self.submit(group, InferenceRequest(self._model, [[0]], {"max_tokens": 1}))
                    await asyncio.wait_for(group.wait_until_finished(), _PROBE_TIMEOUT_SECONDS)
        if self._has_failed:
            raise APIError("the engine cannot generate", 503, code="engine_unavailable")

    def run(self) -> None:
        """The engine thread's loop: step the model whenever it has work, until `stop`."""
        while not self._is_stopped:
            self._work_available.wait()
            self._work_available.clear()
            while self._run_step() and not self._is_stopped:
                pass

    def abort_requests(self) -> None:
        """Abort all requests, and reject new ones."""
        self._is_shutting_down = True
        for group in self._groups[:]:
            group.abort(ShutdownError())

    def stop(self) -> None:
        self._is_stopped = True
        self._work_available.set()

    def _run_step(self) -> bool:
        """Return whether the model has more work."""
        try:
            has_work = self._model.advance()
        except Exception as error:
            # The scheduler reports a failed batch through its streams. This is a failure of the
            # scheduler itself, so no submitted request can be expected to finish.
            self._fail_groups(self._get_active_groups(), error)
            return False
        now, ready_groups = time.monotonic(), []
        for group in self._get_active_groups():
            try:
                if group.poll_streams():
                    self._has_failed = False
            except Exception as error:
                self._fail_groups([group], error)
            if group.schedule_flush(now):
                ready_groups.append(group)
        if ready_groups:
            ready_groups[0].loop.call_soon_threadsafe(_wake_consumers, ready_groups)
        return has_work

    def _get_active_groups(self) -> list[RequestGroup]:
        groups = self._groups[:]
        return [
            group for group in groups if group.streams and not (group.is_finished or group.error)
        ]

    def _fail_groups(self, groups: list[RequestGroup], error: Exception) -> None:
        # After validation, only its grammar can make a request fail through the client's fault.
        api_error = APIError.from_exception(error, 400 if isinstance(error, GrammarError) else 500)
        if api_error.status >= 500:
            self._has_failed = True
        for group in groups:
            group.abort(api_error)


def _wake_consumers(groups: list[RequestGroup]) -> None:
    for group in groups:
        group.output_ready.set()
