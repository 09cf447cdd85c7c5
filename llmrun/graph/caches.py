"""State that outlives a step, and the groups in which it is allocated.

A block of a group holds one entry for every cache of that group, and a sequence has one block
table for each group. A table maps a key to a block id.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from llmrun.core.batch import KV_BLOCK_SIZE, count_blocks


@dataclass(frozen=True, eq=False)
class KVCache:
    """One layer's keys and values."""

    kv_head_count: int
    head_dim: int
    window: int | None = None  # a token attends to this many positions, its own included

    def slice_heads(self, heads: range, head_count: int) -> Self:
        return replace(self, kv_head_count=len(heads))


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """One layer's float32 state, which is zero before the first token."""

    row_count: int
    width: int

    def slice_heads(self, heads: range, head_count: int) -> Self:
        return replace(self, width=self.width // head_count * len(heads))


type Cache = KVCache | RecurrentState


@dataclass(frozen=True, eq=False)
class AttentionGroup:
    """Key i is the block of positions from `i * KV_BLOCK_SIZE` on."""

    caches: tuple[KVCache, ...]
    window: int | None

    @property
    def keeps_all_blocks(self) -> bool:
        return self.window is None

    def get_keys(self, start: int, end: int) -> Sequence[int]:
        """Return the keys that computing positions `start` to `end` reads or writes."""
        first_visible = max(0, start + 1 - self.window) if self.window else 0
        return range(first_visible // KV_BLOCK_SIZE, count_blocks(end))

    def get_peak_block_count(self, position_count: int, max_batch_tokens: int) -> int:
        """Return the peak block count of a sequence of `position_count` positions."""
        if self.window is None:
            return count_blocks(position_count)
        live_count = count_blocks(self.window + max_batch_tokens - 2) + 1
        return min(count_blocks(position_count), live_count)


@dataclass(frozen=True, eq=False)
class RecurrentGroup:
    """Key p is the state after p tokens.

    A step reads the state at its start and writes every later key that the table has. It never
    updates a state in place, so a snapshot and a rollback cost no copy.
    """

    caches: tuple[RecurrentState, ...]

    keeps_all_blocks = False

    def get_keys(self, start: int, end: int) -> Sequence[int]:
        return sorted({start, end} - {0})

    def get_peak_block_count(self, position_count: int, max_batch_tokens: int) -> int:
        return 2


type CacheGroup = AttentionGroup | RecurrentGroup


def group_caches(caches: Iterable[Cache]) -> tuple[CacheGroup, ...]:
    """Group KV caches by window, in order of first use, and put all recurrent state last."""
    by_window: dict[int | None, list[KVCache]] = {}
    states = []
    for cache in dict.fromkeys(caches):
        if isinstance(cache, KVCache):
            by_window.setdefault(cache.window, []).append(cache)
        else:
            states.append(cache)
    groups = tuple(AttentionGroup(tuple(members), window) for window, members in by_window.items())
    return (*groups, RecurrentGroup(tuple(states))) if states else groups
