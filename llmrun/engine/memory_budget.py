"""The memory that all models of a process share for cache blocks and attention's scratch."""

import threading
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakSet

from llmrun.core.errors import Error
from llmrun.core.sizes import format_size


def check_kv_memory(needed_bytes: int, budget_bytes: int, subject: str = "this run") -> None:
    if needed_bytes > budget_bytes:
        raise Error(
            f"{subject} needs {format_size(needed_bytes)} of KV memory, "
            f"but the budget is {format_size(budget_bytes)}"
        )


class Pool(Protocol):
    """What the budget needs of a `BlockPool`."""

    allocated_bytes: int
    in_use_bytes: int

    def find_victim(self) -> tuple[int, int] | None: ...
    def evict_next(self, group_index: int) -> None: ...
    def deallocate_free_block(self, group_index: int) -> None: ...
    def free_unused_blocks(self) -> bool: ...


class MemoryBudget:
    """By default, half of the memory that was free for caches when a model last loaded.

    It is larger if the models' explicit quotas add up to more.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # guards the bookkeeping of every pool
        self.quotas: WeakSet[MemoryQuota] = WeakSet()
        self._default_bytes = 0

    @property
    def pools(self) -> list[Pool]:
        return [pool for quota in self.quotas for pool in quota.pools]

    def update_default(self, available_bytes: int) -> None:
        self._default_bytes = (available_bytes + sum(p.allocated_bytes for p in self.pools)) // 2

    def get_default_block_bytes(self) -> int:
        return self._default_bytes - sum(quota.scratch_bytes for quota in self.quotas)

    def get_max_block_bytes(self) -> int:
        explicit_bytes = sum(quota.max_block_bytes or 0 for quota in self.quotas)
        sequence_bytes = max((quota.sequence_bytes for quota in self.quotas), default=0)
        return max(self.get_default_block_bytes(), explicit_bytes, sequence_bytes)


@dataclass(eq=False)
class MemoryQuota:
    """The limits of one model and its draft model within a shared budget."""

    budget: MemoryBudget
    sequence_bytes: int  # of the blocks of one sequence that fills the context
    scratch_bytes: int  # reserved for such a sequence
    max_block_bytes: int | None  # None: only the budget limits it
    pools: list[Pool] = field(default_factory=list)

    def find_exhausted_pools(self, byte_count: int) -> list[Pool] | None:
        """Return the pools that must evict blocks before `byte_count` more bytes fit, if any."""
        for pools, limit in self._get_limits():
            if sum(pool.allocated_bytes for pool in pools) + byte_count > limit:
                return pools
        return None

    def get_reclaimable_bytes(self) -> int:
        """Return how much this model could allocate by evicting every idle block."""
        return min(
            limit - sum(p.in_use_bytes for p in pools) for pools, limit in self._get_limits()
        )

    def free_unused_blocks(self) -> bool:
        """Free the unused blocks of all models. Return whether there were any."""
        with self.budget.lock:
            return sum(pool.free_unused_blocks() for pool in self.budget.pools) > 0

    def _get_limits(self) -> list[tuple[list[Pool], int]]:
        shared = self.budget.pools, self.budget.get_max_block_bytes()
        if self.max_block_bytes is None:
            return [shared]
        return [(self.pools, self.max_block_bytes), shared]
