"""Block tables for sequences, with prefix reuse across all cache groups.

Full attention keeps every block of a sequence. A sliding window releases the blocks that have left
it, and recurrent state keeps only its latest value. A sequence can resume at a position only if
every group still has what that position needs, so those two kinds retain blocks at checkpoints:
positions from which a later prompt is likely to diverge.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from llmrun.core.batch import KV_BLOCK_SIZE, ScheduledSequence, count_blocks
from llmrun.engine.cache.block_pool import BlockPool
from llmrun.engine.cache.prefix_tree import (
    Block,
    PrefixNode,
    Slot,
    count_common_prefix,
    detach_block,
)
from llmrun.engine.memory_budget import MemoryQuota
from llmrun.graph.caches import AttentionGroup, RecurrentGroup
from llmrun.runtime.backend import Backend

MAX_IDLE_SEQUENCES = 32  # cached after they finish; without a bound, memory would only grow
_MAX_WINDOW_CHECKPOINTS = 2  # retained for each sequence, besides its end
_MAX_STATE_SNAPSHOTS = 12  # retained for each sequence, besides its end
_MAX_PERIODIC_SNAPSHOTS = 8  # of those, at a fixed stride within the prompt


@dataclass(eq=False)
class BlockTable:
    """One sequence's blocks."""

    root: PrefixNode
    blocks: list[dict[int, Block]]  # for each cache group, by key
    block_ids: list[dict[int, int]]
    checkpoints: set[int]
    priority_checkpoints: Sequence[int]  # those of `checkpoints` that are evicted last
    nodes: list[PrefixNode] = field(default_factory=list)  # those of the computed tokens
    computed_token_count: int = 0

    def schedule(self, token_ids: list[int], start: int, output_count: int) -> ScheduledSequence:
        return ScheduledSequence(token_ids, start, self.block_ids, output_count)


class CacheManager:
    """Any thread may evict its idle blocks, so each public method holds the budget's lock."""

    def __init__(self, backend: Backend, quota: MemoryQuota) -> None:
        self.backend, self._quota, self._lock = backend, quota, quota.budget.lock
        self.pool = BlockPool(backend, quota, self._prune_node)
        self._groups = backend.graph.cache_groups
        self._full_groups = [i for i, group in enumerate(self._groups) if group.keeps_all_blocks]
        self._sliding_groups = [i for i in range(len(self._groups)) if i not in self._full_groups]
        self._has_state = any(isinstance(group, RecurrentGroup) for group in self._groups)
        self._roots: dict[Hashable, PrefixNode] = {}
        self._idle_leaves: OrderedDict[PrefixNode, None] = OrderedDict()  # least recent first
        self._table_count = 0

    def allocate_blocks(
        self, token_ids: list[int], max_cached_count: int, salt: Hashable = None,
        checkpoints: Iterable[int] = (), priority_checkpoints: Sequence[int] = (),
    ) -> BlockTable | None:  # fmt: skip
        """Start a sequence on the longest cached prefix of its first `max_cached_count` tokens.

        Return None if the budget has no space for all of `token_ids` now.
        """
        with self._lock:
            root = self._roots.setdefault(salt, PrefixNode(None, salt=salt))
            path, start, branch_point = self._find_prefix(root, token_ids[:max_cached_count])
            reused = [self._get_node(path, slot).blocks[slot] for slot in self._get_slots(start)]
            shared_bytes = sum(
                self.pool.block_bytes[block.group_index]
                for block in reused
                if block.ref_count and not self._is_partial(block, start)
            )
            needed_bytes = self.backend.compute_cache_bytes(len(token_ids)) - shared_bytes
            if needed_bytes > self._quota.get_reclaimable_bytes():
                self._prune_node(root)
                return None
            checkpoints = *checkpoints, *priority_checkpoints
            table = BlockTable(
                root, [{} for _ in self._groups], [{} for _ in self._groups],
                self._choose_checkpoints(len(token_ids), branch_point, checkpoints),
                priority_checkpoints, computed_token_count=start,
            )  # fmt: skip
            root.ref_count, self._table_count = root.ref_count + 1, self._table_count + 1
            self._touch_checkpoints(table.checkpoints, path, start)
            is_allocated = self._reuse_prefix(table, path, reused) and all(
                self._allocate_keys(table, group, range(count_blocks(len(token_ids))))
                for group in self._full_groups
            )
            if not is_allocated:
                self.free(table)
            return table if is_allocated else None

    def extend(self, table: BlockTable, start: int, end: int, draft_count: int = 0) -> bool:
        """Allocate what computing `start` to `end` needs, and a rollback of the last drafts."""
        if not self._sliding_groups and table.blocks and len(table.blocks[0]) >= count_blocks(end):
            return True
        with self._lock:
            for index, group in enumerate(self._groups):
                keys = list(group.get_keys(start, end))
                if isinstance(group, RecurrentGroup):
                    keys += range(end - draft_count, end)
                if not self._allocate_keys(table, index, keys):
                    return False
                if isinstance(group, RecurrentGroup):  # snapshots are optional
                    self._allocate_keys(
                        table, index, (p for p in table.checkpoints if start < p < end)
                    )
            return True

    def commit(self, table: BlockTable, token_ids: list[int], computed_token_count: int) -> None:
        """Record that the blocks hold `token_ids[:computed_token_count]`, and nothing beyond."""
        start, end = table.computed_token_count, computed_token_count
        with self._lock:
            for index in range(start // KV_BLOCK_SIZE, count_blocks(end)):
                self._fill_node(table, index, token_ids, end)
            table.computed_token_count = end
            for group_index in self._sliding_groups:
                live_keys = self._groups[group_index].get_keys(end, end)
                for key in [key for key in table.blocks[group_index] if key not in live_keys]:
                    self._release_block(table, group_index, key)
                self._limit_idle_blocks(group_index, table)

    def free(self, table: BlockTable) -> None:
        """End a sequence. Its computed blocks stay cached until their memory is needed."""
        with self._lock:
            table.checkpoints.add(table.computed_token_count)
            slots = [(g, key) for g, blocks in enumerate(table.blocks) for key in blocks]
            for slot in sorted(slots, key=self._get_node_index, reverse=True):  # evicted in order
                self._release_block(table, *slot)
            self._table_count -= 1
            for node in (table.root, *table.nodes):
                node.ref_count -= 1
            self._prune_node((table.nodes or [table.root])[-1], is_recent=True)
            while len(self._idle_leaves) > MAX_IDLE_SEQUENCES:
                self._evict_branch(next(iter(self._idle_leaves)))
            for group_index in self._sliding_groups:
                self._limit_idle_blocks(group_index, table)

    def _get_slots(self, position: int) -> list[Slot]:
        """Return the slots that hold the state of a sequence of `position` tokens."""
        return [
            slot for g in range(len(self._groups)) for slot in self._get_group_slots(g, position)
        ]

    def _get_group_slots(self, group_index: int, position: int) -> list[Slot]:
        return [
            (group_index, key) for key in self._groups[group_index].get_keys(position, position)
        ]

    def _get_node_index(self, slot: Slot) -> int:
        group_index, key = slot
        is_position = isinstance(self._groups[group_index], RecurrentGroup)
        return (key - 1) // KV_BLOCK_SIZE if is_position else key

    def _get_node(self, path: list[PrefixNode], slot: Slot) -> PrefixNode:
        return path[self._get_node_index(slot)]

    def _is_partial(self, block: Block, position: int) -> bool:
        """Return whether a sequence that resumes at `position` writes to `block`."""
        is_kv = isinstance(self._groups[block.group_index], AttentionGroup)
        return is_kv and block.key == position // KV_BLOCK_SIZE

    def _find_prefix(
        self, root: PrefixNode, token_ids: list[int]
    ) -> tuple[list[PrefixNode], int, int]:
        """Return the nodes and length of the longest resumable prefix, and the longest match."""
        path = root.match_full_nodes(token_ids)
        offset = len(path) * KV_BLOCK_SIZE
        rest = token_ids[offset : offset + KV_BLOCK_SIZE]
        children = (path[-1] if path else root).children
        matches = [(count_common_prefix(child.token_ids, rest), child) for child in children]
        branch_point = offset + max((length for length, _ in matches), default=0)
        # Longest first; among equals, the shortest node, which may need no copy.
        candidates = [
            (position, -len(child.token_ids), child)
            for length, child in matches
            for position in self._iterate_resume_positions(child, offset, offset + length)
        ]
        candidates.sort(key=lambda candidate: candidate[:2], reverse=True)
        for index, node in reversed(list(enumerate(path))):
            start = index * KV_BLOCK_SIZE
            positions = self._iterate_resume_positions(node, start, start + KV_BLOCK_SIZE)
            candidates += [(position, 0, node) for position in sorted(positions, reverse=True)]
        for position, _, node in candidates:
            nodes = [*path[: (position - 1) // KV_BLOCK_SIZE], node]
            slots = (s for g in self._sliding_groups for s in self._get_group_slots(g, position))
            if all(slot in self._get_node(nodes, slot).blocks for slot in slots) and all(
                (g, index) in nodes[index].blocks
                for index in reversed(range(len(nodes)))
                for g in self._full_groups
            ):
                return nodes, position, branch_point
        return [], 0, branch_point

    def _iterate_resume_positions(self, node: PrefixNode, start: int, end: int) -> Iterator[int]:
        if self._has_state:
            yield from (key for g, key in node.blocks if g == len(self._groups) - 1 and key <= end)
        elif end > start:
            yield end

    def _choose_checkpoints(
        self, length: int, branch_point: int, requested: Iterable[int]
    ) -> set[int]:
        if not self._sliding_groups:
            return set()
        checkpoints = {*requested, branch_point, length - 1}
        if self._has_state:
            stride = (
                KV_BLOCK_SIZE << (length // (_MAX_PERIODIC_SNAPSHOTS * KV_BLOCK_SIZE)).bit_length()
            )
            checkpoints.update(range(stride, length, stride))
        return checkpoints - {0}

    def _touch_checkpoints(
        self, positions: Iterable[int], path: list[PrefixNode], length: int
    ) -> None:
        """Mark the blocks of the checkpoints in the first `length` tokens as recently used."""
        for position in sorted(p for p in positions if 0 < p <= length):
            for slot in (
                s for g in self._sliding_groups for s in self._get_group_slots(g, position)
            ):
                nodes = [node := self._get_node(path, slot)]
                if node.parent and isinstance(self._groups[slot[0]], RecurrentGroup):
                    nodes = node.parent.children  # a fork leaves earlier snapshots in a sibling
                for block in filter(None, (each.blocks.get(slot) for each in nodes)):
                    self.pool.acquire(block)
                    self.pool.release(block)

    def _reuse_prefix(self, table: BlockTable, path: list[PrefixNode], blocks: list[Block]) -> bool:
        """Put cached blocks in a new table, copying those that it will write to."""
        start = table.computed_token_count
        needs_copy = start % KV_BLOCK_SIZE > 0 and (
            path[-1].ref_count > 0 or len(path[-1].token_ids) > start % KV_BLOCK_SIZE
        )
        for node in path[: len(path) - needs_copy]:
            self._acquire_node(table, node)
        for block in blocks:
            self.pool.acquire(block)
            self._set_block(table, block)
        for source in [block for block in blocks if needs_copy and self._is_partial(block, start)]:
            if copy := self.pool.allocate(source.group_index, source.key):
                self.backend.copy_block(source.group_index, source.id, copy.id)
                self._set_block(table, copy)
                self.pool.release(source)
            elif source.ref_count == 1:  # no memory for a copy, so take the original
                self.pool.evict(source)
            else:
                return False
        return True

    def _allocate_keys(self, table: BlockTable, group_index: int, keys: Iterable[int]) -> bool:
        for key in keys:
            if key not in table.blocks[group_index]:
                if (block := self.pool.allocate(group_index, key)) is None:
                    return False
                self._set_block(table, block)
        return True

    def _set_block(self, table: BlockTable, block: Block) -> None:
        table.blocks[block.group_index][block.key] = block
        table.block_ids[block.group_index][block.key] = block.id

    def _acquire_node(self, table: BlockTable, node: PrefixNode) -> None:
        node.ref_count += 1
        self._idle_leaves.pop(node, None)
        table.nodes.append(node)

    def _fill_node(self, table: BlockTable, index: int, token_ids: list[int], end: int) -> None:
        """Extend the table's node `index` with its tokens before `end`."""
        parent, offset = table.nodes[index - 1] if index else table.root, index * KV_BLOCK_SIZE
        if index == len(table.nodes):
            self._acquire_node(table, parent.add_child())
        node = table.nodes[index]
        node.token_ids += token_ids[offset + len(node.token_ids) : min(end, offset + KV_BLOCK_SIZE)]
        if node.is_full and (duplicate := self._find_duplicate_node(node)):  # same contents
            for block in list(node.blocks.values()):
                if (block.group_index, block.key) in duplicate.blocks:
                    self.pool.uncache(block)
                else:
                    detach_block(block)
                    duplicate.attach_block(block)
            parent.children.remove(table.nodes.pop())
            self._acquire_node(table, node := duplicate)
        for group, blocks in zip(self._groups, table.blocks):
            if isinstance(group, AttentionGroup):
                node.attach_block(blocks[index])

    def _find_duplicate_node(self, node: PrefixNode) -> PrefixNode | None:
        assert node.parent
        siblings = (child for child in node.parent.children if child is not node)
        return next((sibling for sibling in siblings if sibling.token_ids == node.token_ids), None)

    def _release_block(self, table: BlockTable, group_index: int, key: int) -> None:
        block, slot = table.blocks[group_index].pop(key), (group_index, key)
        del table.block_ids[group_index][key]
        is_retained = group_index in self._full_groups or any(
            key in self._groups[group_index].get_keys(position, position)
            for position in table.checkpoints
        )
        is_cacheable = self._get_node_index(slot) < len(table.nodes)
        if isinstance(self._groups[group_index], RecurrentGroup):
            is_cacheable &= is_retained and key <= table.computed_token_count
        if is_cacheable:
            self._get_node(table.nodes, slot).attach_block(block)
        self.pool.release(block, evict_first=not is_retained)

    def _limit_idle_blocks(self, group_index: int, table: BlockTable) -> None:
        """Bound what a window or recurrent group retains, by the number of cached sequences."""
        group, idle = self._groups[group_index], self.pool.idle[group_index]
        # A snapshot is of use only together with the window blocks of its position.
        limit = _MAX_STATE_SNAPSHOTS if self._has_state else _MAX_WINDOW_CHECKPOINTS
        blocks_per_checkpoint = 1
        if isinstance(group, AttentionGroup):
            blocks_per_checkpoint += count_blocks(group.window or 0)
        # A finished sequence also retains its end, which a running one has in use.
        retained_limit = limit * self._table_count + (limit + 1) * len(self._idle_leaves)
        while len(idle) > limit * blocks_per_checkpoint:
            if next(iter(idle)).last_use:
                if len(idle) <= retained_limit * blocks_per_checkpoint:
                    break
                length = min(table.computed_token_count, len(table.nodes) * KV_BLOCK_SIZE)
                self._touch_checkpoints(table.priority_checkpoints, table.nodes, length)
            self.pool.evict(next(iter(idle)))

    def _prune_node(self, node: PrefixNode, is_recent: bool = False) -> None:
        """Remove `node` and its ancestors while they are unused and have nothing cached."""
        while not (node.ref_count or node.children):
            if node.blocks:
                if is_recent or node not in self._idle_leaves:
                    self._idle_leaves[node] = None
                    self._idle_leaves.move_to_end(node, last=is_recent)
                return
            self._idle_leaves.pop(node, None)
            if node.parent is None:
                self._roots.pop(node.salt, None)
                return
            node.parent.children.remove(node)
            node = node.parent

    def _evict_branch(self, node: PrefixNode) -> None:
        """Evict a leaf, and the ancestors that no other cached sequence shares."""
        leaf, branch = node, [node]
        while (parent := branch[-1].parent) and not parent.ref_count and len(parent.children) == 1:
            branch.append(parent)
        for block in [block for node in branch for block in node.blocks.values()]:
            self.pool.uncache(block)
        self._prune_node(leaf)
