"""The request checks detect each fault that is injected into the scheduler or cache manager."""

import pytest

from llmrun.backends.cpu.backend import CpuBackend
from llmrun.core.batch import StepResult, count_blocks
from llmrun.engine import scheduler
from llmrun.engine.cache.block_pool import BlockPool
from llmrun.engine.cache.manager import CacheManager
from llmrun.engine.cache.prefix_tree import Block
from llmrun.graph.caches import AttentionGroup
from llmrun.verify.checks import run_check
from llmrun.verify.requests import RequestChecks
from llmrun.verify.suite import TOKEN_COUNT
from tests import tiny
from tests.verify.harness import MODELS

WINDOW_PREFIX_REUSE, WINDOW_EVICTION = "sliding window, prefix reuse", "sliding window, eviction"


def find_failed_requests(model_name="heads-8"):
    files = MODELS[model_name]
    token_ids = tiny.generate_token_ids(TOKEN_COUNT, vocab_size=files.checkpoint.config.vocab_size)
    with tiny.create_backend(files.checkpoint) as backend:
        checks = RequestChecks(files, backend, token_ids).get_checks()
        results = [run_check(name, check) for name, check in checks.items()]
    return {result.name for result in results if result.status == "failed"}


def test_a_missing_block_copy_is_detected(monkeypatch):
    monkeypatch.setattr(CpuBackend, "copy_block", lambda *_: None)
    assert find_failed_requests() == {"prefix reuse"}


def test_sequences_that_share_a_block_are_detected(monkeypatch):
    step = CpuBackend.step

    def step_with_shared_blocks(self, batch, *arguments):
        others = [sequence._replace(block_tables=[[0, 1]]) for sequence in batch[1:]]
        return step(self, [batch[0], *others], *arguments)

    monkeypatch.setattr(CpuBackend, "step", step_with_shared_blocks)
    assert {"batching", "eviction"} <= find_failed_requests()


@pytest.mark.parametrize(
    ("model_name", "expected"),
    [("heads-8", {"eviction"}), ("heads-256", {"eviction", WINDOW_EVICTION})],
)
def test_a_preempted_request_that_is_not_recomputed_is_detected(monkeypatch, model_name, expected):
    admit = scheduler.Scheduler._admit

    def admit_without_recomputing(self, request):
        was_preempted = request.cached_token_count is not None and not request.block_table
        is_admitted = admit(self, request)
        if is_admitted and was_preempted:
            table, end = request.block_table, request.first_output_position
            assert self.cache.extend(table, table.computed_token_count, end)
            self.cache.commit(table, request.token_ids, end)
        return is_admitted

    monkeypatch.setattr(scheduler.Scheduler, "_admit", admit_without_recomputing)
    assert find_failed_requests(model_name) == expected


def test_reordered_draft_tokens_are_detected(monkeypatch):
    schedule_tokens = scheduler._schedule_tokens

    def schedule_reversed_drafts(request, token_count, drafts):
        return schedule_tokens(request, token_count, drafts[::-1])._replace(draft_token_ids=drafts)

    monkeypatch.setattr(scheduler, "_schedule_tokens", schedule_reversed_drafts)
    assert find_failed_requests() == {"speculation"}


def test_greedy_tokens_from_another_request_are_detected(monkeypatch):
    slice_rows = StepResult.slice_rows

    def slice_without_token_offset(self, start, end):
        return slice_rows(self, start, end)._replace(token_ids=self.token_ids[: end - start])

    monkeypatch.setattr(StepResult, "slice_rows", slice_without_token_offset)
    assert find_failed_requests() == {"device argmax"}


def test_a_reallocated_window_block_that_stays_cached_is_detected(monkeypatch):
    evict = BlockPool.evict

    def evict_and_leave_stale_entry(self, block):
        node, group = block.node, self._backend.graph.cache_groups[block.group_index]
        evict(self, block)
        if group.window and not block.ref_count:
            node.attach_block(stale := Block(block.group_index, block.id, block.key, ref_count=1))
            assert stale.node is node

    monkeypatch.setattr(BlockPool, "evict", evict_and_leave_stale_entry)
    assert WINDOW_PREFIX_REUSE in find_failed_requests("heads-256")


def test_a_window_block_that_is_released_too_early_is_detected(monkeypatch):
    """The block becomes reclaimable while its sequence still reads it."""
    commit = CacheManager.commit

    def commit_and_release_early(self, table, token_ids, end):
        commit(self, table, token_ids, end)
        for index, group in enumerate(self.backend.graph.cache_groups):
            if isinstance(group, AttentionGroup) and group.window and count_blocks(end) > 2:
                key = count_blocks(end) - 2
                if key in table.blocks[index]:
                    self.pool.release(table.blocks[index].pop(key), evict_first=True)

    monkeypatch.setattr(CacheManager, "commit", commit_and_release_early)
    assert WINDOW_EVICTION in find_failed_requests("heads-256")
