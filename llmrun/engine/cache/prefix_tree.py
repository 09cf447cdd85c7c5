"""The radix tree of the prefix cache, with one node for each block of tokens."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from llmrun.core.batch import KV_BLOCK_SIZE

type Slot = tuple[int, int]
"""(cache group index, key); see `graph.caches`."""


@dataclass(eq=False)
class Block:
    group_index: int
    id: int
    key: int = 0
    ref_count: int = 0  # of the block tables that hold it
    node: "PrefixNode | None" = None  # set while other sequences can find it
    last_use: int = 0  # 0 for a block that should be evicted first


@dataclass(eq=False)
class PrefixNode:
    """Up to KV_BLOCK_SIZE tokens, and the blocks that are cached for them.

    A node that is not full has no children, and at most one block table extends it.
    """

    parent: "PrefixNode | None"
    token_ids: list[int] = field(default_factory=list)
    children: list["PrefixNode"] = field(default_factory=list)
    blocks: dict[Slot, Block] = field(default_factory=dict)
    ref_count: int = 0
    salt: Hashable = None  # of a root

    @property
    def is_full(self) -> bool:
        return len(self.token_ids) == KV_BLOCK_SIZE

    def add_child(self) -> "PrefixNode":
        self.children.append(child := PrefixNode(self))
        return child

    def find_child(self, token_ids: Sequence[int]) -> "PrefixNode | None":
        return next((child for child in self.children if child.token_ids == token_ids), None)

    def attach_block(self, block: Block) -> None:
        """Cache `block` here, unless this node already has one for that slot."""
        if (
            block.node is None
            and self.blocks.setdefault((block.group_index, block.key), block) is block
        ):
            block.node = self

    def match_full_nodes(self, token_ids: list[int]) -> list["PrefixNode"]:
        """Return the longest path of full descendants that `token_ids` starts with."""
        path: list[PrefixNode] = []
        node: PrefixNode | None = self
        while node and (end := (len(path) + 1) * KV_BLOCK_SIZE) <= len(token_ids):
            if node := node.find_child(token_ids[end - KV_BLOCK_SIZE : end]):
                path.append(node)
        return path


def detach_block(block: Block) -> None:
    if block.node:
        del block.node.blocks[block.group_index, block.key]
        block.node = None


def count_common_prefix(left: Sequence[int], right: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(left, right)) if a != b)
    return next(differences, min(len(left), len(right)))
