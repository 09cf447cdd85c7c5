"""Continuous batching. A step schedules rows from the requests, runs them, and commits results."""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llmrun.core.backend_config import DEFAULT_BATCH_TOKENS
from llmrun.core.batch import OutputKind, ScheduledSequence
from llmrun.core.errors import Error, OutOfMemoryError
from llmrun.core.interrupts import defer_interrupts
from llmrun.engine.cache.manager import CacheManager
from llmrun.engine.cache.prefix_tree import count_common_prefix
from llmrun.engine.memory_budget import MemoryQuota
from llmrun.engine.request import Request
from llmrun.runtime.backend import CLOSED_MESSAGE

MAX_STREAMS = 128
_MAX_PREFILL_ROWS_BESIDE_DECODE = 126  # less than a full batch, which bounds inter-token latency
_MAX_SCORED_ROWS = DEFAULT_BATCH_TOKENS  # of prompts in a step: a row of logits can take 1 MB
_MAX_SPECULATIVE_ROWS = 12  # with draft tokens; beyond this, a step becomes compute-bound


class ScheduledRequest(NamedTuple):
    sequence: ScheduledSequence
    draft_token_ids: list[int]  # the last tokens of `sequence`


type SchedulerOutput = dict[Request, ScheduledRequest]


class Scheduler:
    """It has no thread: each thread that waits for a request runs steps for all of them.

    `caches` are the model's and then any draft model's. `advance_others` steps other models, and
    returns whether any of them holds memory.
    """

    def __init__(
        self, caches: Sequence[CacheManager], quota: MemoryQuota, context: int, max_streams: int,
        advance_others: Callable[["Scheduler"], bool],
    ) -> None:  # fmt: skip
        self.cache, *self.draft_caches = caches
        self.backend, self.quota, self.context = self.cache.backend, quota, context
        self._max_batch_tokens = self.backend.config.max_batch_tokens
        self._max_streams = min(max_streams, self._max_batch_tokens)
        self._advance_others = advance_others
        self._arrivals: deque[Request] = deque()
        self._requests: list[Request] = []  # oldest first
        # Entered directly, because KeyboardInterrupt can leave a Condition locked.
        self._lock = threading.RLock()
        self._step_finished, self._is_closed = threading.Condition(self._lock), False
        self._stepping_thread: tuple[int, int] | None = None  # process and thread id
        self._starved_step_count = 0

    @property
    def has_requests(self) -> bool:
        return bool(self._requests or self._arrivals)

    def submit(self, request: Request) -> None:
        if self._is_closed:
            raise Error(CLOSED_MESSAGE)
        self._arrivals.append(request)

    def run_until(self, is_ready: Callable[[], object]) -> None:
        while not is_ready():
            self.advance(is_ready)

    def advance(self, is_ready: Callable[[], object] = bool) -> None:
        """Wait for any other thread's step, and then run one unless `is_ready()` holds."""
        is_stepping = False
        try:
            with self._lock:
                while (stepping_thread := self._stepping_thread) and not is_ready():
                    _check_can_wait_for(*stepping_thread)
                    self._step_finished.wait(1)  # an interrupt may have cut the notification short
                if is_ready():
                    return
                self._stepping_thread, is_stepping = (os.getpid(), threading.get_ident()), True
            with defer_interrupts():
                is_starved = self._step()
        finally:
            if is_stepping:
                self._stepping_thread = None
                with self._lock:
                    self._step_finished.notify_all()
        # Counts consecutive steps in which nothing ran and no other model could free memory.
        is_deadlocked = is_starved and not self._advance_others(self)
        self._starved_step_count = self._starved_step_count + 1 if is_deadlocked else 0

    def close(self) -> None:
        """Fail all requests and free all blocks."""
        self._is_closed = True
        self.advance()
        with self.quota.budget.lock, defer_interrupts():
            for pool in self.quota.pools:
                pool.free_unused_blocks()
            self.quota.budget.quotas.discard(self.quota)

    def _step(self) -> bool:
        """Return whether requests are waiting and none could be scheduled."""
        while self._arrivals:
            self._requests.append(self._arrivals.popleft())
        if self._is_closed:
            _fail_requests(self._requests, Error(CLOSED_MESSAGE))
        self._free_finished_requests()
        if scheduled := self._schedule_batch():
            self._execute_batch(scheduled)
        elif self._starved_step_count >= 3:  # the system has less memory than the budget
            error = self.cache.pool.allocation_error or OutOfMemoryError("out of KV memory")
            _fail_requests(self._sort_prefills(self._requests)[:1], error)
        self._free_finished_requests()
        return bool(self._requests) and not scheduled

    def _schedule_batch(self) -> SchedulerOutput:
        """Schedule one row for each decoding request, any draft tokens, and then prompt chunks."""
        scheduled: SchedulerOutput = {}
        decodes = [r for r in self._requests if r.block_table and r.pending_token_count == 1]
        prefills = [r for r in self._requests if not r.block_table or r.pending_token_count > 1]
        max_rows = min(_MAX_SPECULATIVE_ROWS, self._max_batch_tokens)
        max_draft_count = max(0, max_rows // max(len(decodes), 1) - 1)
        for request in decodes:
            if self._allocate_or_preempt(request, 1, scheduled):
                draft_token_ids = self._propose_tokens(request, max_draft_count)
                scheduled[request] = _schedule_tokens(request, 1, draft_token_ids)
        if prefills:
            token_budget = self._max_batch_tokens
            if scheduled:
                token_budget -= sum(len(each.sequence.token_ids) for each in scheduled.values())
                token_budget = min(token_budget, _MAX_PREFILL_ROWS_BESIDE_DECODE)
            token_counts = self._schedule_prefills(prefills, token_budget)
            for request, token_count in _limit_output_rows(token_counts).items():
                if token_count and self._allocate_or_preempt(request, token_count, scheduled):
                    scheduled[request] = _schedule_tokens(request, token_count, [])
        return scheduled

    def _schedule_prefills(self, prefills: list[Request], token_budget: int) -> dict[Request, int]:
        """Split `token_budget`: half for the first request, and the rest shortest first."""
        token_counts: dict[Request, int] = {}
        if self._admit(first := self._sort_prefills(prefills)[0]):
            token_counts[first] = min(first.pending_token_count, token_budget // 2)
        can_admit = bool(token_counts)  # no request takes memory that the first is waiting for
        token_budget -= sum(token_counts.values())
        prefilling_groups = {
            r.scheduling_group for r in prefills if r.block_table and r.pending_token_count > 1
        }
        for request in self._sort_prefills(sorted(prefills, key=lambda r: r.pending_token_count)):
            if not request.block_table and request.scheduling_group in prefilling_groups:
                continue  # it will find its whole prompt in the cache
            if token_budget and (request.block_table or (can_admit and self._admit(request))):
                if request.pending_token_count > 1:
                    prefilling_groups.add(request.scheduling_group)
                previous_count = token_counts.get(request, 0)
                count = min(request.pending_token_count - previous_count, token_budget)
                token_counts[request], token_budget = previous_count + count, token_budget - count
            else:
                can_admit = False
        return token_counts

    def _sort_prefills(self, requests: list[Request]) -> list[Request]:
        """Move waiting requests back by the number that their group already has running."""
        running_counts = Counter(
            request.scheduling_group for request in self._requests if request.block_table
        )
        return sorted(
            requests, key=lambda r: 0 if r.block_table else running_counts[r.scheduling_group]
        )

    def _admit(self, request: Request) -> bool:
        if request.block_table:
            return True
        if sum(bool(other.block_table) for other in self._requests) < self._max_streams:
            max_cached_count = request.first_output_position
            if not request.reuses_cache and request.cached_token_count is None:
                max_cached_count = 0
            request.block_table = self.cache.allocate_blocks(
                request.token_ids, max_cached_count, request.cache_salt, request.checkpoints,
                request.priority_checkpoints,
            )  # fmt: skip
            if request.block_table and request.cached_token_count is None:
                request.cached_token_count = request.block_table.computed_token_count
        return request.block_table is not None

    def _allocate_or_preempt(
        self, request: Request, token_count: int, scheduled: SchedulerOutput
    ) -> bool:
        """Allocate blocks for the next tokens, preempting the newest requests if none are free.

        Return False if `request` itself was preempted.
        """
        while table := request.block_table:
            start = table.computed_token_count
            if self.cache.extend(table, start, start + token_count):
                return True
            newest = next(other for other in reversed(self._requests) if other.block_table)
            scheduled.pop(newest, None)
            self._free_blocks(newest)
        return False

    def _propose_tokens(self, request: Request, max_count: int) -> list[int]:
        assert request.block_table
        length = len(request.token_ids)
        drafts = request.propose_tokens(min(max_count, self.context - length))
        end = length + len(drafts)
        if drafts and not self.cache.extend(request.block_table, length - 1, end, len(drafts)):
            return []
        return drafts

    def _execute_batch(self, scheduled: SchedulerOutput) -> None:
        batch = [each.sequence for each in scheduled.values()]
        kinds = {request.output_kind for request in scheduled}
        if self.draft_caches and any(request.needs_hidden_states for request in scheduled):
            kinds.add(OutputKind.EMBEDDINGS)
        try:
            result = self.backend.step(batch, kinds)
        except (OutOfMemoryError, MemoryError) as error:  # scratch grows with the longest sequence
            if not self.quota.free_unused_blocks():
                longest = max(scheduled, key=lambda request: scheduled[request].sequence.end)
                _fail_requests([longest], error)
            return
        except Exception as error:
            _fail_requests(list(scheduled), error)
            return
        row = 0
        for request, (sequence, drafts) in scheduled.items():
            assert request.block_table
            outputs = result.slice_rows(row, row := row + sequence.output_count)
            try:
                request.process_outputs(outputs, drafts)
            except Exception as error:
                request.fail(error)
                continue
            except BaseException:  # from a callback; the other requests repeat the step
                request.fail(Error("interrupted"))
                raise
            end = sequence.end
            if drafts:
                first = end - len(drafts)
                end = first + count_common_prefix(drafts, request.token_ids[first:])
            self.cache.commit(request.block_table, request.token_ids, end)

    def _free_finished_requests(self) -> None:
        for request in [request for request in self._requests if request.done]:
            self._free_blocks(request)
            self._requests.remove(request)
            request.release()

    def _free_blocks(self, request: Request) -> None:
        table, request.block_table = request.block_table, None
        if table:
            self.cache.free(table)
            request.free_draft_blocks()


def _limit_output_rows(token_counts: dict[Request, int]) -> dict[Request, int]:
    """Shorten prompt chunks that need logits, which are outside the memory budget."""
    limited_counts, row_budget = {}, _MAX_SCORED_ROWS
    for request, token_count in token_counts.items():
        assert request.block_table
        start = request.block_table.computed_token_count
        first_output_row = max(0, request.first_output_position - start)
        limited_counts[request] = min(token_count, first_output_row + max(1, row_budget))
        row_budget -= max(0, limited_counts[request] - first_output_row)
    return limited_counts


def _schedule_tokens(request: Request, token_count: int, drafts: list[int]) -> ScheduledRequest:
    assert request.block_table
    start = request.block_table.computed_token_count
    token_ids = request.token_ids[start : start + token_count] + drafts
    output_count = max(0, start + len(token_ids) - max(start, request.first_output_position))
    return ScheduledRequest(request.block_table.schedule(token_ids, start, output_count), drafts)


def _fail_requests(requests: list[Request], error: BaseException) -> None:
    for request in requests:
        if not request.done:
            request.fail(error)


def _check_can_wait_for(process_id: int, thread_id: int) -> None:
    if process_id != os.getpid():
        raise Error("this process was forked while another thread ran the model; load it again")
    if thread_id == threading.get_ident():
        raise Error("the model cannot be used from a callback that it is running")
