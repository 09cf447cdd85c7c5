"""The sizes of cache blocks, and their storage on a device."""

from itertools import accumulate

import numpy as np

from llmrun.core.quant_types import GROUP_SIZE
from llmrun.graph.caches import Cache, CacheGroup, KVCache
from llmrun.graph.graph import Graph
from llmrun.runtime.device import Allocation, Device
from llmrun.runtime.kernels.attention import compute_head_block_bytes


def compute_entry_bytes(cache: Cache) -> int:
    """Return the size of one layer's part of a block."""
    if isinstance(cache, KVCache):
        return cache.kv_head_count * compute_head_block_bytes(cache.head_dim)
    return 4 * cache.row_count * (cache.width + -cache.width % GROUP_SIZE)


def compute_block_bytes(group: CacheGroup) -> int:
    return sum(map(compute_entry_bytes, group.caches))


def compute_cache_bytes(graph: Graph, position_count: int, max_batch_tokens: int) -> int:
    """Return the peak size of the cache blocks of a sequence of `position_count` tokens."""
    return sum(
        compute_block_bytes(group) * group.get_peak_block_count(position_count, max_batch_tokens)
        for group in graph.cache_groups
    )


class BlockStore(dict[int, Allocation]):
    """One cache group's blocks, by id. A block is allocated when its id is first used."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, device: Device, group: CacheGroup, group_index: int) -> None:
        self._device, self.group, self.group_index = device, group, group_index
        *starts, self._block_bytes = accumulate(map(compute_entry_bytes, group.caches), initial=0)
        self.offsets: dict[Cache, int] = dict(zip(group.caches, starts))  # within a block

    def __missing__(self, block_id: int) -> Allocation:
        name = f"block {block_id} of cache group {self.group_index}"
        self[block_id] = self._device.allocate(name, (self._block_bytes,), np.uint8).allocation
        return self[block_id]

    def free_block(self, block_id: int) -> None:
        if block := self.pop(block_id, None):
            self._device.free(block)
