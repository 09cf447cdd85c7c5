"""Attention in the manner of FlashAttention, with the CPU's blocks and order of summation.

A thread block takes one KV block of one head, so a long context spreads over the GPU. Its warps
each take a query, and pass the keys and then the values through shared memory, a tile at a time.
Scores live only in registers. `merge_attention_states` combines the partials after a grid sync.
"""

import operator
from collections.abc import Iterator

from llmrun.backends.cuda.kernels.ptx import unpack_lanes
from llmrun.backends.cuda.kernels.rope import store_split
from llmrun.backends.cuda.kernels.threads import (
    WARP_COUNT, WARP_SIZE, get_lane_id, get_ptx, get_warp_id, prefetch, unrolled_loop, warp_reduce,
)  # fmt: skip
from llmrun.compiler import (
    F32, I32, Bytes, Floats, Int, Ints, Longs, Pointer, Value, Variable, constant, fma, kernel,
    loop, maximum, minimum, when, where,
)  # fmt: skip
from llmrun.compiler.math import exp2, round_to_int, zeros
from llmrun.core.batch import KV_BLOCK_SIZE
from llmrun.runtime.kernels.attention import (
    MASK_VALUE, WEIGHT_BITS, KVHeadBlock, compute_head_block_bytes, compute_sink_weight,
    count_partial_words, count_query_words, get_visible_blocks, get_visible_slots, load_sink_score,
    pad_head_dim,
)  # fmt: skip
from llmrun.runtime.kernels.row_access import RowVariant
from llmrun.runtime.kernels.tables import AttentionTask, RowPosition, load_count, load_record
from llmrun.runtime.kernels.panels import PANEL_SIZE

# A tile is 32 channels of a block. Each warp loads one subtile of it: 32 positions.
_PAIR_COUNT = PANEL_SIZE // 2
_SUBTILE_WORDS = _PAIR_COUNT * PANEL_SIZE
assert KV_BLOCK_SIZE == WARP_COUNT * PANEL_SIZE


@kernel
def attend_to_block(
    item: Int, scratch: Bytes, tasks: Longs, queries: Ints, cache_offset: Int, partials: Ints,
    window: Int, lookahead: Int, kv_head_count: Int, queries_per_kv_head: Int, head_dim: Int,
) -> None:  # fmt: skip
    """A work item is one task for one KV head, whose query heads count as more rows."""
    kv_head, task = item % kv_head_count, load_record(tasks, item // kv_head_count, AttentionTask)
    block = KVHeadBlock.from_address(task.block_address + cache_offset, kv_head, head_dim)
    width, query_count = pad_head_dim(head_dim), task.row_count * queries_per_kv_head
    queries = queries.row(kv_head).view(I32, count_query_words(head_dim))
    partials = partials.row(task.block_index * kv_head_count + kv_head)
    partials = partials.view(I32, count_partial_words(head_dim))
    tile = scratch.view(I32, _SUBTILE_WORDS)
    weights = tile.row(WARP_COUNT) + get_warp_id() * (KV_BLOCK_SIZE // 2)

    prefetch(block.key_scales, 0, compute_head_block_bytes(head_dim))
    for first in loop(0, query_count, WARP_COUNT):
        index = first + get_warp_id()
        is_active = index < query_count
        start, end = get_visible_slots(task, index // queries_per_kv_head, window, lookahead)
        query = queries.row(task.first_query_row * queries_per_kv_head + index)
        partial = partials.row(task.first_output_row * queries_per_kv_head + index)

        products = [_SplitSum() for _ in range(WARP_COUNT)]
        keys = block.keys.row(get_warp_id()).view(I32, _SUBTILE_WORDS)
        for tile_index in _stream_tiles(keys, width, tile):
            with when(is_active):
                _add_subtiles(products, query + tile_index * _PAIR_COUNT, tile)
        with when(is_active):
            scale = query.view(F32)[width // 2]
            max_score, total = _compute_softmax(products, scale, block, start, end, weights)
            with when(get_lane_id().equals(0)):
                partial.view(F32)[width], partial.view(F32)[width + 1] = max_score, total
        for tile_index in _stream_tiles(block.values + get_warp_id() * _SUBTILE_WORDS, width, tile):
            with when(is_active):
                weighted = _SplitSum()
                for subtile in loop(start // PANEL_SIZE, (end + (PANEL_SIZE - 1)) // PANEL_SIZE):
                    _add_subtiles([weighted], weights + subtile * _PAIR_COUNT, tile.row(subtile))
                partial[tile_index * PANEL_SIZE + get_lane_id()] = weighted.value


class _SplitSum:
    """An exact sum of int16 products. A GPU multiplies int16 by bytes, so it has two parts."""

    def __init__(self) -> None:
        self._low, self._high = Variable(constant(0, I32)), Variable(constant(0, I32))

    def add(self, pair: Value, split_pair: Value) -> None:
        self._low.value = get_ptx().dp2a(self._low.value, pair, split_pair, high=False)
        self._high.value = get_ptx().dp2a(self._high.value, pair, split_pair, high=True)

    @property
    def value(self) -> Value:
        return self._low.value + (self._high.value << 8)


def _add_subtiles(sums: list[_SplitSum], split_pairs: Pointer, subtiles: Pointer) -> None:
    """Add to each sum the products of 16 pairs with this lane's column of one subtile."""
    column, loads = subtiles + get_lane_id(), [split_pairs.load(i, 4) for i in range(0, 16, 4)]
    for pair, split_pair in enumerate(word for words in loads for word in unpack_lanes(words)):
        for subtile, total in enumerate(sums):
            total.add(column.row(subtile)[pair * PANEL_SIZE], split_pair)


def _stream_tiles(subtiles: Pointer, width: Value, tile: Pointer) -> Iterator[Value]:
    """Copy each tile into shared memory in turn, while the next one loads into registers."""
    source, target = subtiles + 4 * get_lane_id(), tile.row(get_warp_id()) + 4 * get_lane_id()
    offsets, tile_count = range(0, _SUBTILE_WORDS, 4 * WARP_SIZE), width // PANEL_SIZE
    registers = [Variable(source.load(offset, 4)) for offset in offsets]
    for index in loop(0, tile_count):
        get_ptx().sync_block()
        for offset, words in zip(offsets, registers):
            target[offset] = words.value
        get_ptx().sync_block()
        with when(index + 1 < tile_count):
            for offset, words in zip(offsets, registers):
                words.value = source.row(index + 1).load(offset, 4)
        yield index


def _compute_softmax(
    products: list[_SplitSum], scale: Value, block: KVHeadBlock, start: Value, end: Value,
    weights: Pointer,
) -> tuple[Value, Value]:  # fmt: skip
    """Convert one query's products to int16 weights. Return the max score and the weights' sum."""
    lane, scores = get_lane_id(), []
    slots = [lane + first for first in range(0, KV_BLOCK_SIZE, PANEL_SIZE)]
    inverse_scales = [block.value_inverse_scales[slot] for slot in slots]
    for slot, product in zip(slots, products):
        score = fma(
            product.value.to(F32) * block.key_scales[slot], scale, block.value_exponents[slot]
        )
        scores.append(where((slot >= start) & (slot < end), score, MASK_VALUE))
    max_score = constant(MASK_VALUE / 2, F32)
    for score in scores:
        max_score = maximum(score, max_score)  # this operand order skips a NaN, as on the CPU
    max_score, total = warp_reduce(max_score, maximum), zeros(1)
    for slot, score, inverse_scale in zip(slots, scores, inverse_scales):
        weight = exp2(score - max_score)
        total = fma(weight, inverse_scale, total)
        store_split(weights, slot, round_to_int(weight, 2.0**WEIGHT_BITS))
    return max_score, warp_reduce(total, operator.add) * 2.0**WEIGHT_BITS


@kernel
def merge_attention_states(
    variant: RowVariant, item: Int, rows: Longs, partials: Ints, sinks: Floats,
    window: Int, lookahead: Int, kv_head_count: Int, queries_per_kv_head: Int, head_dim: Int,
    out: Bytes,
) -> None:  # fmt: skip
    """A warp merges the blocks' partials for one group of a row's output."""
    width, head_count = pad_head_dim(head_dim), kv_head_count * queries_per_kv_head
    for row, (group,) in variant.access.iterate_rows(item, load_count(rows), head_count * head_dim):
        column = group + get_lane_id()
        first, end = get_visible_blocks(load_record(rows, row, RowPosition), window, lookahead)
        head = minimum(column // head_dim, head_count - 1)
        query = row * queries_per_kv_head + head % queries_per_kv_head
        partial = partials.row(first * kv_head_count + head // queries_per_kv_head)
        partial += query * count_partial_words(head_dim)
        partial = partial.view(I32, partials.stride // 4 * kv_head_count)  # a row for each block

        sink_score = load_sink_score(sinks, head)
        max_score = Variable(sink_score)
        for blocks in unrolled_loop(end - first, 8):
            for block in blocks:
                max_score.value = maximum(partial.row(block).view(F32)[width], max_score.value)
        total, merged = (
            Variable(compute_sink_weight(sink_score, max_score.value)),
            Variable(zeros(1)),
        )
        for blocks in unrolled_loop(end - first, 8):
            for words in map(partial.row, blocks):
                weight = exp2(words.view(F32)[width] - max_score.value)
                total.value = fma(weight, words.view(F32)[width + 1], total.value)
                merged.value = fma(words[column % head_dim].to(F32), weight, merged.value)
        result = where(column < head_count * head_dim, merged.value * (1.0 / total.value), 0.0)
        variant.store(out, row, group, result)
