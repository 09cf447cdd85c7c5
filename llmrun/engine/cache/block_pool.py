"""Allocates one model's blocks within its memory budget, and evicts those that are idle."""

import itertools
from collections import OrderedDict
from collections.abc import Callable

from llmrun.core.errors import OutOfMemoryError
from llmrun.engine.cache.prefix_tree import Block, PrefixNode, detach_block
from llmrun.engine.memory_budget import MemoryQuota
from llmrun.runtime.backend import Backend
from llmrun.runtime.cache_layout import compute_block_bytes

# Ids are unique in the process, since several pools may use one backend. The lowest are left to
# callers that step a backend themselves.
_block_ids = itertools.count(1 << 20)
_clock = itertools.count(1)
_CHECK_INTERVAL_BYTES = 32 << 20  # asking the system for its free memory takes up to a millisecond


class BlockPool:
    """A block is in use, idle (unreferenced but cached in a node) or free. All take memory."""

    def __init__(
        self, backend: Backend, quota: MemoryQuota, on_eviction: Callable[[PrefixNode], None]
    ) -> None:
        self._backend, self._quota, self._on_eviction = backend, quota, on_eviction
        self.block_bytes = [compute_block_bytes(group) for group in backend.graph.cache_groups]
        self.allocated_bytes = self.in_use_bytes = self._next_check_bytes = 0
        self.allocation_error: OutOfMemoryError | None = None  # the last that the backend raised
        self._free: list[list[Block]] = [[] for _ in self.block_bytes]
        # For each group, in eviction order.
        self.idle: list[OrderedDict[Block, None]] = [OrderedDict() for _ in self.block_bytes]
        quota.pools.append(self)

    def allocate(self, group_index: int, key: int) -> Block | None:
        """Return a block in use, or None if blocks in use fill the budget."""
        free, size = self._free[group_index], self.block_bytes[group_index]
        while not free:
            pools = self._quota.find_exhausted_pools(size)
            if pools is None and self._must_reuse_memory():
                pools = [self]
            if pools is None:
                if self._create_block(group_index):
                    break
                # The system's limit is lower than the budget: restore some headroom.
                if not self._quota.free_unused_blocks():
                    return None
                continue
            victims = [(*victim, pool) for pool in pools if (victim := pool.find_victim())]
            if not victims:
                return None
            _, victim_group, pool = min(victims, key=lambda victim: victim[0])
            pool.evict_next(victim_group)
            if pool is not self or victim_group != group_index:
                pool.deallocate_free_block(victim_group)
        block = free.pop()
        block.key = key
        self.acquire(block)
        return block

    def acquire(self, block: Block) -> None:
        if not block.ref_count:
            self.idle[block.group_index].pop(block, None)
            self.in_use_bytes += self.block_bytes[block.group_index]
        block.ref_count += 1

    def release(self, block: Block, evict_first: bool = False) -> None:
        block.ref_count -= 1
        if block.ref_count:
            return
        self.in_use_bytes -= self.block_bytes[block.group_index]
        if block.node is None:
            self._free[block.group_index].append(block)
            return
        block.last_use = 0 if evict_first else next(_clock)
        self.idle[block.group_index][block] = None
        self.idle[block.group_index].move_to_end(block, last=not evict_first)

    def uncache(self, block: Block) -> None:
        """Remove a block from the prefix tree. If it is idle, it becomes free."""
        detach_block(block)
        if not block.ref_count:
            del self.idle[block.group_index][block]
            self._free[block.group_index].append(block)

    def find_victim(self) -> tuple[int, int] | None:
        """Return the last use and the group of the next block to reclaim: free, else LRU idle."""
        victims = [(-1, group) for group, blocks in enumerate(self._free) if blocks]
        victims += [(next(iter(idle)).last_use, g) for g, idle in enumerate(self.idle) if idle]
        return min(victims, default=None)

    def evict_next(self, group_index: int) -> None:
        """Evict the group's first idle block, unless it has a free block."""
        if not self._free[group_index]:
            self.evict(next(iter(self.idle[group_index])))

    def evict(self, block: Block) -> None:
        node = block.node
        assert node
        self.uncache(block)
        self._on_eviction(node)

    def deallocate_free_block(self, group_index: int) -> None:
        """Return the memory of one free block to the device."""
        self.allocated_bytes -= self.block_bytes[group_index]
        self._next_check_bytes = 0
        self._backend.free_block(group_index, self._free[group_index].pop().id)

    def free_unused_blocks(self) -> bool:
        """Deallocate all free and idle blocks. Return whether there was any."""
        had_unused = self.allocated_bytes > self.in_use_bytes
        while victim := self.find_victim():
            self.evict_next(victim[1])
            self.deallocate_free_block(victim[1])
        return had_unused

    def _must_reuse_memory(self) -> bool:
        """Return whether there are unused blocks while the system is low on memory."""
        if not max(self.in_use_bytes, self._next_check_bytes) < self.allocated_bytes:
            return False
        if not (is_low := self._backend.is_low_on_memory()):
            self._next_check_bytes = self.allocated_bytes + _CHECK_INTERVAL_BYTES
        return is_low

    def _create_block(self, group_index: int) -> bool:
        block = Block(group_index, next(_block_ids))
        try:
            self._backend.allocate_block(group_index, block.id)
        except OutOfMemoryError as error:
            self.allocation_error = error.with_traceback(None)
            self._backend.free_block(group_index, block.id)  # other MPI ranks may have succeeded
            return False
        self.allocated_bytes += self.block_bytes[group_index]
        self._free[group_index].append(block)
        return True
