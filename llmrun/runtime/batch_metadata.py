"""Validates a batch and converts it to the tables that kernels read without any check."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from llmrun.core.batch import KV_BLOCK_SIZE, Batch, ScheduledSequence, count_blocks
from llmrun.core.errors import Error
from llmrun.graph.buffers import RowScope
from llmrun.graph.caches import AttentionGroup
from llmrun.graph.graph import Graph
from llmrun.runtime.cache_layout import BlockStore
from llmrun.runtime.device import Device, DeviceArray

_INITIAL_WORD_COUNT = 1 << 13


type Segment = tuple[ScheduledSequence, int, int, int, int]
"""The rows of one sequence that are in a scope.

It has their start and end positions, and their first row within the scope and within all rows.
"""
type Records = Sequence[int] | Sequence[tuple[int, ...]]
type TableBuilder = Callable[..., Records]
"""Takes the segments of a scope, and then the arguments given to `BatchMetadata.get_table`."""


class BatchMetadata:
    """The tables that lowerings request, in one allocation, so that one copy uploads them all.

    It starts with a (record count, address) pair for each table.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._words = device.allocate("batch metadata", (_INITIAL_WORD_COUNT,), np.int64)
        self._indices: dict[tuple[RowScope, TableBuilder, tuple[Hashable, ...]], int] = {}
        # For each table, also the index of any that differs only in having the other scope.
        self._tables: list[tuple[bool, TableBuilder, tuple[Hashable, ...], int | None]] = []

    def get_table(self, scope: RowScope, build: TableBuilder, *arguments: Hashable) -> DeviceArray:
        if (key := (scope, build, arguments)) not in self._indices:
            equivalents = (self._indices.get((other, build, arguments)) for other in RowScope)
            equal_index = next((index for index in equivalents if index is not None), None)
            self._indices[key] = len(self._tables)
            self._tables.append((scope is RowScope.ALL, build, arguments, equal_index))
        return self._words.skip_bytes(16 * self._indices[key])

    def write(self, batch: Batch) -> None:
        """Upload the tables of a valid batch. This may reallocate them."""
        all_rows, output_rows = split_segments(batch)
        address, header, words = self._words.address, list[int](), list[int]()
        body_address = address + 16 * len(self._tables)
        for has_all_rows, build, arguments, equal_index in self._tables:
            if equal_index is not None and output_rows is all_rows:
                header += header[2 * equal_index : 2 * equal_index + 2]
                continue
            records: Any = build(all_rows if has_all_rows else output_rows, *arguments)
            header += len(records), body_address + 8 * len(words)
            words += chain(*records) if records and type(records[0]) is tuple else records
        if (size := 8 * (len(header) + len(words))) > self._words.allocation.size:
            self._device.resize(self._words.allocation, 2 * size)
            return self.write(batch)
        return self._device.write_bytes(self._words, array("q", header + words).tobytes())


def split_segments(batch: Batch) -> tuple[list[Segment], list[Segment]]:
    """Return the segments of `RowScope.ALL` and `RowScope.OUTPUT`: one list, if they are equal."""
    all_rows, row, output_row = [], 0, 0
    for sequence in batch:
        token_ids, start, _, output_count = sequence
        all_rows.append((sequence, start, start + len(token_ids), row, row))
        row, output_row = row + len(token_ids), output_row + output_count
    if row == output_row:
        return all_rows, all_rows
    output_rows, output_row = [], 0
    for sequence, start, end, row, _ in all_rows:
        if count := sequence.output_count:
            output_rows.append((sequence, end - count, end, output_row, row + end - count - start))
            output_row += count
    return all_rows, output_rows


def check_batch(batch: Batch, graph: Graph, max_batch_tokens: int) -> None:
    row_count = 0
    for token_ids, start, block_tables, output_count in batch:
        end, context = start + len(token_ids), graph.context_length
        if not 0 <= start < end <= context:
            raise Error(f"positions {start} to {end} do not fit a context of {context}")
        if min(token_ids) < 0 or max(token_ids) >= graph.vocab_size:
            raise Error(f"token ids must be from 0 to {graph.vocab_size - 1}")
        if not 0 <= output_count <= len(token_ids):
            raise ValueError(f"output_count must be in [0, {len(token_ids)}], got {output_count}")
        for index, (group, block_ids) in enumerate(
            zip(graph.cache_groups, block_tables, strict=True)
        ):
            keys = block_ids if isinstance(block_ids, dict) else range(len(block_ids))
            if missing := [key for key in group.get_keys(start, end) if key not in keys]:
                raise ValueError(f"the block table of cache group {index} lacks key {missing[0]}")
        row_count += len(token_ids)
    if not 0 < row_count <= max_batch_tokens:
        raise ValueError(f"a batch must have 1 to {max_batch_tokens} rows, got {row_count}")


def build_token_ids(segments: Sequence[Segment]) -> Records:
    return [t for each, start, *_ in segments for t in each.token_ids[start - each.start :]]


def build_scope_rows(segments: Sequence[Segment]) -> Records:
    """Each row's own index."""
    return range(sum([end - start for _, start, end, _, _ in segments]))


def build_batch_rows(segments: Sequence[Segment]) -> Records:
    """Each row's index within all rows."""
    return [row + i for _, start, end, _, row in segments for i in range(end - start)]


def build_positions(segments: Sequence[Segment], rows: range | None = None) -> Records:
    """A `RowPosition` for each row, or for those in `rows`."""
    positions = [(i, end) for _, start, end, _, _ in segments for i in range(start, end)]
    return positions if rows is None else positions[rows.start : rows.stop]


def build_sequence_rows(segments: Sequence[Segment]) -> Records:
    """A `SequenceRows` for each sequence."""
    return [(row, row + end - start - 1) for _, start, end, row, _ in segments]


def build_expert_bound(segments: Sequence[Segment], top_k: int, expert_count: int) -> Records:
    """As many records as there can be selected experts."""
    return range(min(expert_count, top_k * len(build_scope_rows(segments))))


def build_block_addresses(segments: Sequence[Segment], store: BlockStore) -> Records:
    """For each row, the address of the KV block that holds its position."""
    return [
        store[sequence.block_tables[store.group_index][position // KV_BLOCK_SIZE]].address
        for sequence, start, end, _, _ in segments
        for position in range(start, end)
    ]


def build_attention_tasks(
    segments: Sequence[Segment], store: BlockStore, query_scope: RowScope, lookahead: int,
    rows_per_task: int, rows: range,
) -> Records:  # fmt: skip
    """The `AttentionTask`s of `rows`, ordered by block, so that its keys stay in cache."""
    assert isinstance(store.group, AttentionGroup)
    tasks = []
    for sequence, start, length, first_row, first_batch_row in segments:
        if lookahead and sequence.start:
            raise ValueError("bidirectional attention needs a whole sequence in one batch")
        window, output_row = store.group.window or length, first_row - start - rows.start
        query_row = (first_batch_row if query_scope is RowScope.ALL else first_row) - start
        start, end = max(start, -output_row), min(length, len(rows) - output_row)
        if start >= end:
            continue
        block_ids = sequence.block_tables[store.group_index]
        first_block = max(0, start + 1 - window) // KV_BLOCK_SIZE
        for index in range(first_block, count_blocks(min(length, end + lookahead))):
            block = length, index, store[block_ids[index]].address
            if end - start == 1:  # decoding, where this loop is most of a step's Python time
                tasks.append((query_row + start, output_row + start, 1, start, *block))
                continue
            block_start = index * KV_BLOCK_SIZE
            stop = min(end, block_start + KV_BLOCK_SIZE - 1 + window)
            for position in range(max(start, block_start - lookahead), stop, rows_per_task):
                first_rows = query_row + position, output_row + position
                tasks.append((*first_rows, min(rows_per_task, stop - position), position, *block))
    return tasks


def build_state_rows(segments: Sequence[Segment], store: BlockStore) -> Records:
    """A `StateRow` for each row."""
    rows = []
    for sequence, start, end, _, _ in segments:
        block_ids: Any = sequence.block_tables[store.group_index]
        keys = [key for key in block_ids if start <= key <= end and key]
        addresses = {key: store[block_ids[key]].address for key in keys}
        source = addresses.get(start, 0)
        rows += [(i, source, addresses.get(start + i + 1, 0)) for i in range(end - start)]
    return rows
