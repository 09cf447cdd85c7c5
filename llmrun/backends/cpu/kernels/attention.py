"""Attention: a partial softmax over each KV block, then a merge. No score matrix is stored."""

import operator

from llmrun.backends.cpu.kernels.activations import (
    TILE_SIZE, count_tiles, get_lane_indices, iterate_tile_rows,
)  # fmt: skip
from llmrun.compiler import (
    F32, I16, I32, Bytes, Floats, Int, Ints, Longs, Pointer, Value, Variable, constant, fma,
    get_target, kernel, loop, maximum, minimum, reduce_lanes, switch, when, where,
)  # fmt: skip
from llmrun.compiler.math import exp2, round_to_int, zeros
from llmrun.core.batch import KV_BLOCK_SIZE
from llmrun.core.quant_types import GROUP_SIZE
from llmrun.runtime.kernels.attention import (
    MASK_VALUE, WEIGHT_BITS, KVHeadBlock, compute_sink_weight, count_partial_words,
    count_query_words, get_visible_blocks, get_visible_slots, load_sink_score, pad_head_dim,
)  # fmt: skip
from llmrun.runtime.kernels.row_access import RowVariant
from llmrun.runtime.kernels.tables import AttentionTask, RowPosition, load_count, load_record
from llmrun.runtime.kernels.panels import PANEL_SIZE


@kernel
def attend_to_block(
    item: Int, scratch: Bytes, tasks: Longs, queries: Ints, cache_offset: Int, partials: Ints,
    window: Int, lookahead: Int, kv_head_count: Int, queries_per_kv_head: Int, head_dim: Int,
) -> None:  # fmt: skip
    """A work item is one task for one KV head, whose query heads count as more rows."""
    width, task_count = pad_head_dim(head_dim), load_count(tasks)
    query_words, partial_words = count_query_words(head_dim), count_partial_words(head_dim)

    def locate_item(item: Value) -> tuple[Value, AttentionTask[Value], KVHeadBlock]:
        kv_head, task = item // task_count, load_record(tasks, item % task_count, AttentionTask)
        layer_address = task.block_address + cache_offset
        return kv_head, task, KVHeadBlock.from_address(layer_address, kv_head, head_dim)

    def get_slots(query: Value) -> tuple[Value, Value]:
        return get_visible_slots(task, query // queries_per_kv_head, window, lookahead)

    kv_head, task, block = locate_item(item)
    # Each read of this block prefetches the same word of the next item's block.
    *_, next_block = locate_item(minimum(item + 1, kv_head_count * task_count - 1))
    prefetch_distance = (next_block.keys.address - block.keys.address) >> 2
    queries = queries.row(kv_head).view(I32, query_words)
    queries = queries.row(task.first_query_row * queries_per_kv_head)
    partials = partials.row(task.block_index * kv_head_count + kv_head).view(I32, partial_words)
    partials = partials.row(task.first_output_row * queries_per_kv_head)

    tile_size, query_count = (
        get_target().attention_accumulators // 2,
        task.row_count * queries_per_kv_head,
    )
    scores = scratch.view(I32, KV_BLOCK_SIZE)
    weights = scores.row(tile_size).view(I32, KV_BLOCK_SIZE // 2)
    for first in loop(0, query_count, tile_size):
        count = minimum(query_count - first, tile_size)
        start, end = get_slots(first)[0] & -PANEL_SIZE, get_slots(first + count - 1)[1]
        partials.row(first).prefetch(count * partial_words, write=True)
        queries.row(first + tile_size).prefetch(count * query_words)
        for slot in loop(start, end, PANEL_SIZE):
            for floats in (block.key_scales, block.value_exponents, block.value_inverse_scales):
                (floats + slot + prefetch_distance).prefetch(PANEL_SIZE)
            keys = block.keys.row(slot // PANEL_SIZE)
            _multiply_int16(
                queries.row(first), count, keys, prefetch_distance, width // 2, scores + slot
            )
        for row in loop(0, count):
            scale = (queries.row(first + row) + width // 2).view(F32)[0]
            tail = (partials.row(first + row) + width).view(F32)
            tail[0], tail[1] = _compute_softmax(
                scores.row(row), scale, block, start, end, *get_slots(first + row), weights.row(row)
            )
        for channel in loop(0, width, PANEL_SIZE):
            values = block.values.row(channel // PANEL_SIZE) + start // 2 * PANEL_SIZE
            pair_count, sums = (end - start + 1) // 2, partials.row(first) + channel
            _multiply_int16(
                weights + start // 2, count, values, prefetch_distance, pair_count, sums
            )


def _multiply_int16(
    left: Pointer, row_count: Value, panel: Pointer, prefetch_distance: Value, pair_count: Value,
    out: Pointer,
) -> None:  # fmt: skip
    """out[row][lane] = the sum over pairs of left[row][pair] . panel[pair][lane], exactly."""
    target = get_target()
    for count in switch(row_count, range(1, target.attention_accumulators // 2 + 1)):
        lane_count = target.choose_lane_count(count, target.attention_accumulators)
        for first in loop(0, PANEL_SIZE, lane_count):
            sums = [Variable(constant(0, I32, lane_count)) for _ in range(count)]
            for pair in loop(0, pair_count):
                right = panel.load(pair * PANEL_SIZE + first, lane_count)
                (panel + prefetch_distance + pair * PANEL_SIZE + first).prefetch(lane_count)
                for row, total in enumerate(sums):
                    total.value = target.dot2(total.value, right, left.row(row)[pair])
            for row, total in enumerate(sums):
                out.row(row)[first] = total.value


def _compute_softmax(
    products: Pointer, scale: Value, block: KVHeadBlock, start: Value, end: Value,
    visible_start: Value, visible_end: Value, weights: Pointer,
) -> tuple[Value, Value]:  # fmt: skip
    """Convert one query's products to int16 weights. Return the max score and the weights' sum.

    A weight includes its value's scale, which is a power of two and so just adds to the score.
    """
    scores, maxima = products.view(F32), Variable(constant(MASK_VALUE / 2, F32, PANEL_SIZE))
    for slot in loop(start, end, PANEL_SIZE):
        product = products.load(slot, PANEL_SIZE).to(F32) * block.key_scales.load(slot, PANEL_SIZE)
        score = Variable(fma(product, scale, block.value_exponents.load(slot, PANEL_SIZE)))
        with when((slot < visible_start) | (slot + PANEL_SIZE > visible_end)):
            slots = get_lane_indices() + slot.to(I32)
            is_visible = (slots >= visible_start.to(I32)) & (slots < visible_end.to(I32))
            score.value = where(is_visible, score.value, MASK_VALUE)
        scores[slot], maxima.value = score.value, maximum(score.value, maxima.value)
    max_score, total = reduce_lanes(maxima.value, maximum), Variable(zeros())
    for slot in loop(start, end, PANEL_SIZE):
        weight = exp2(scores.load(slot, PANEL_SIZE) - max_score)
        total.value = fma(weight, block.value_inverse_scales.load(slot, PANEL_SIZE), total.value)
        weights.view(I16)[slot] = round_to_int(weight, 2.0**WEIGHT_BITS).to(I16)
    return max_score, reduce_lanes(total.value, operator.add) * 2.0**WEIGHT_BITS


@kernel
def merge_attention_states(
    variant: RowVariant, item: Int, scratch: Bytes, rows: Longs, partials: Ints, sinks: Floats,
    window: Int, lookahead: Int, kv_head_count: Int, queries_per_kv_head: Int, head_dim: Int,
    heads_per_item: Int, out: Bytes,
) -> None:  # fmt: skip
    """A work item is one tile of rows, and as many heads as fill whole groups."""
    row_count, merged = load_count(rows), scratch.view(F32)
    first_head, tile = (
        item // count_tiles(row_count) * heads_per_item,
        item % count_tiles(row_count),
    )
    head_count = minimum(kv_head_count * queries_per_kv_head - first_head, heads_per_item)
    partial_words = count_partial_words(head_dim)
    prefetch_distance = TILE_SIZE * queries_per_kv_head * partial_words  # to the next item's
    for row in iterate_tile_rows(tile, row_count):
        blocks = get_visible_blocks(load_record(rows, row, RowPosition), window, lookahead)
        for head in loop(first_head, first_head + head_count):
            query = row * queries_per_kv_head + head % queries_per_kv_head
            partial = partials.row(head // queries_per_kv_head) + query * partial_words
            _merge_head(
                partial.view(I32, partials.stride // 4 * kv_head_count), prefetch_distance, *blocks,
                load_sink_score(sinks, head), head_dim, merged + (head - first_head) * head_dim,
            )  # fmt: skip
        merged[head_count * head_dim] = zeros()
        for column in loop(0, head_count * head_dim, GROUP_SIZE):
            variant.store(out, row, first_head * head_dim + column, merged.load(column, GROUP_SIZE))


def _merge_head(
    partials: Pointer, prefetch_distance: Value, first_block: Value, end_block: Value,
    sink_score: Value, head_dim: Value, out: Pointer,
) -> None:  # fmt: skip
    """`partials` has one row for each block."""
    width, max_score = pad_head_dim(head_dim), Variable(sink_score)

    def get_tail(block: Value) -> Pointer:
        return (partials.row(block) + width).view(F32)

    for block in loop(first_block, end_block):
        max_score.value = maximum(get_tail(block)[0], max_score.value)
    total = Variable(compute_sink_weight(sink_score, max_score.value))
    for channel in loop(0, width, PANEL_SIZE):
        out[channel] = zeros()
    for block in loop(first_block, end_block):
        (partials.row(block) + prefetch_distance).prefetch(count_partial_words(head_dim))
        weight = exp2(get_tail(block)[0] - max_score.value)
        total.value = fma(weight, get_tail(block)[1], total.value)
        for channel in loop(0, width, PANEL_SIZE):
            sums = partials.row(block).load(channel, PANEL_SIZE).to(F32)
            out[channel] = fma(sums, weight, out.load(channel, PANEL_SIZE))
    for channel in loop(0, width, PANEL_SIZE):
        out[channel] = out.load(channel, PANEL_SIZE) * (1.0 / total.value)
