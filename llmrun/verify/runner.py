"""Runs one sequence on a backend in chunks, without a scheduler."""

from collections.abc import Iterable, Sequence
from itertools import cycle

import numpy as np

from llmrun.backends import Backend
from llmrun.core.backend_config import DEFAULT_BATCH_TOKENS
from llmrun.core.batch import BlockIds, Floats, ScheduledSequence, count_blocks
from llmrun.graph.caches import AttentionGroup
from llmrun.graph.graph import Graph
from llmrun.graph.ops import Op


def split_into_chunks(
    graph: Graph, token_ids: Sequence[int], sizes: Iterable[int] = (DEFAULT_BATCH_TOKENS,)
) -> list[ScheduledSequence]:
    """Return chunks of these sizes, cyclically, with an output for every row.

    Block ids count from 0 in each cache group. Recurrent state alternates between two blocks.
    """
    chunks: list[ScheduledSequence] = []
    start, kv_block_ids = 0, range(count_blocks(len(token_ids)))
    for size in cycle(sizes):
        if not (chunk := token_ids[start : start + size]):
            break
        state_ids = {start: len(chunks) % 2, start + len(chunk): (len(chunks) + 1) % 2}
        tables: list[BlockIds] = [
            kv_block_ids if isinstance(group, AttentionGroup) else state_ids
            for group in graph.cache_groups
        ]
        chunks.append(ScheduledSequence(chunk, start, tables, len(chunk)))
        start += size
    return chunks


def compute_logits(
    backend: Backend, token_ids: Sequence[int], sizes: Iterable[int] = (DEFAULT_BATCH_TOKENS,)
) -> Floats:
    chunks = split_into_chunks(backend.graph, token_ids, sizes)
    return np.concatenate([backend.step([chunk]).logits.copy() for chunk in chunks])


def describe_op(op: Op) -> str:
    """Return a label such as "layer 3, MatMul of hidden"."""
    return f"{op.location}, {type(op).__name__}" + (f" of {op.inputs[0].name}" if op.inputs else "")
