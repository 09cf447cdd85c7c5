"""The state that all models of a process share."""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from weakref import WeakSet

from llmrun.core.batch import KV_BLOCK_SIZE, count_blocks
from llmrun.engine.cache.manager import CacheManager
from llmrun.engine.memory_budget import MemoryBudget, MemoryQuota, check_kv_memory
from llmrun.engine.scheduler import Scheduler
from llmrun.runtime.backend import Backend


class Engine:
    """Owns a memory budget for each kind of memory, and tracks every model's scheduler.

    The CPU backends likewise share one thread pool; see `backends.cpu.executor.pool`.
    """

    def __init__(self) -> None:
        self.budgets: dict[str, MemoryBudget] = defaultdict(MemoryBudget)
        self._schedulers: WeakSet[Scheduler] = WeakSet()

    def add_model(
        self, backends: Sequence[Backend], kv_memory: int | None, required_context: int | None,
        max_context: int, max_streams: int,
    ) -> Scheduler:  # fmt: skip
        """`backends` are a model's and then any draft model's.

        The scheduler's context is the longest that the budget holds, up to `max_context`.
        """
        budget = self.budgets[backends[0].memory_name]

        def compute_sizes(position_count: int) -> tuple[int, int]:
            counts = [min(position_count, backend.graph.context_length) for backend in backends]
            return (
                sum(backend.compute_cache_bytes(n) for backend, n in zip(backends, counts)),
                sum(backend.compute_scratch_bytes(n) for backend, n in zip(backends, counts)),
            )

        available_bytes = backends[0].get_available_memory()
        with budget.lock:
            budget.update_default(available_bytes)
            limit = kv_memory or max(0, budget.get_default_block_bytes())
            subject = f"a context of {required_context} tokens" if required_context else "one block"
            check_kv_memory(sum(compute_sizes(required_context or 1)), limit, subject)
            lengths = range(
                KV_BLOCK_SIZE, (count_blocks(max_context) + 1) * KV_BLOCK_SIZE, KV_BLOCK_SIZE
            )
            block_count = bisect_right(lengths, limit, key=lambda n: sum(compute_sizes(n)))
            context = min(max_context, max(block_count * KV_BLOCK_SIZE, required_context or 1))
            sequence_bytes, scratch_bytes = compute_sizes(context)
            max_block_bytes = kv_memory and kv_memory - scratch_bytes
            quota = MemoryQuota(budget, sequence_bytes, scratch_bytes, max_block_bytes)
            budget.quotas.add(quota)
            caches = [CacheManager(backend, quota) for backend in backends]
            scheduler = Scheduler(caches, quota, context, max_streams, self._advance_others)
            self._schedulers.add(scheduler)
        return scheduler

    def _advance_others(self, starved: Scheduler) -> bool:
        """Run a step of each other model whose requests hold memory that `starved` needs."""
        with starved.quota.budget.lock:
            others = [
                scheduler
                for scheduler in self._schedulers
                if scheduler is not starved and scheduler.quota.budget is starved.quota.budget
                and any(pool.in_use_bytes for pool in scheduler.quota.pools)
            ]  # fmt: skip
        for scheduler in others:
            scheduler.advance()
        return bool(others)

    def _reset_locks(self) -> None:
        for budget in self.budgets.values():
            budget.lock._at_fork_reinit()  # type: ignore[attr-defined]


ENGINE = Engine()
os.register_at_fork(after_in_child=ENGINE._reset_locks)
