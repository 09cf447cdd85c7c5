"""Normalizes and rotates queries and keys, and writes a KV cache in the CPU's layout."""

from collections.abc import Callable, Iterator

from llmrun.backends.cuda.kernels.activations import CudaRowAccess
from llmrun.backends.cuda.kernels.threads import (
    WARP_SIZE, compute_warp_absmax, get_lane_id, iterate_warp_tasks,
)  # fmt: skip
from llmrun.compiler import (
    F32, I8, I16, I32, Float, Floats, Int, Ints, Longs, Pointer, Value, Variable, fma, kernel, loop,
    maximum, minimum, when, where,
)  # fmt: skip
from llmrun.compiler.math import compute_absmax, round_to_int, zeros
from llmrun.core.batch import KV_BLOCK_SIZE
from llmrun.runtime.kernels.attention import (
    KVHeadBlock, compute_key_scale, compute_norm, compute_query_scale, compute_value_scale,
    count_query_words, pad_head_dim, quantize_head,
)  # fmt: skip
from llmrun.runtime.kernels.tables import RowPosition, load_entry, load_record
from llmrun.runtime.kernels.panels import PANEL_SIZE

_ACCESS = CudaRowAccess(unroll_factors=(4,))  # enough loads in flight for the usual head

type Head = Callable[[Value], Value]
"""Computes a channel of a head; zero past its end."""


def store_split(words: Pointer, index: Value, quant: Value) -> None:
    """Store an int16 for `dp2a`: a word has the low bytes of a pair, and then the high bytes."""
    low = words.view(I8) + index // 2 * 4 + index % 2
    low[0], low[2] = quant.to(I8), (quant >> 8).to(I8)


@kernel
def rope_and_cache(
    item: Int, rows: Longs, blocks: Longs,
    query: Floats, key: Floats, value: Floats, query_norm: Floats, key_norm: Floats, eps: Float,
    cos_sin_cache: Floats, pair_count: Int, scale: Float, cache_offset: Int, head_count: Int,
    kv_head_count: Int, queries_per_kv_head: Int, head_dim: Int, out: Ints,
) -> None:  # fmt: skip
    """A warp takes one of a row's `head_count` heads: queries, then keys, then values."""
    width, first_key = pad_head_dim(head_dim), kv_head_count * queries_per_kv_head
    first_value = first_key + kv_head_count
    for row, index in iterate_warp_tasks(item, head_count):
        position = load_record(rows, row, RowPosition).position
        is_query, is_value = index < first_key, index >= first_value
        head = index - where(is_query, index * 0, where(is_value, first_value, first_key))
        source = _select(is_query, query.row(row), _select(is_value, value.row(row), key.row(row)))
        x, slot = _load_head(source + head * head_dim, head_dim), position % KV_BLOCK_SIZE
        block = KVHeadBlock.from_address(load_entry(blocks, row) + cache_offset, head, head_dim)
        with when(is_value):
            _store_value(x, width, block, slot)
        with when(is_value.equals(0)):
            cos_sin = cos_sin_cache.row(position)
            x = _normalize(x, head_dim, _select(is_query, query_norm, key_norm), eps, cos_sin)
            x = _rotate(x, width, cos_sin, pair_count)
            norm = compute_norm(_ACCESS.sum_squares(_make_group_loader(x), head_dim))
            queries = out.row(head // queries_per_kv_head).view(I32, count_query_words(head_dim))
            words = queries.row(row * queries_per_kv_head + head % queries_per_kv_head)
            keys = block.keys.row(slot // PANEL_SIZE) + slot % PANEL_SIZE
            for channel in _iterate_channels(width):
                quant = quantize_head(x(channel), norm)
                with when(is_query):
                    store_split(words, channel, quant)
                with when(is_query.equals(0)):
                    (keys + channel // 2 * PANEL_SIZE).view(I16)[channel % 2] = quant
            with when(get_lane_id().equals(0)):
                target = _select(is_query, words.view(F32) + width // 2, block.key_scales + slot)
                target[0] = where(
                    is_query, compute_query_scale(norm, scale), compute_key_scale(norm)
                )


def _select(condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer:
    address = where(condition, if_true.address, if_false.address)
    return Pointer.from_address(address, if_true.element)


def _iterate_channels(width: Value) -> Iterator[Value]:
    return loop(get_lane_id(), width, WARP_SIZE)


def _make_group_loader(x: Head) -> Callable[[Value], Value]:
    lane = get_lane_id()
    return lambda column: x(column + lane)


def _load_head(start: Pointer, size: Value) -> Head:
    return lambda channel: where(channel < size, start[minimum(channel, size - 1)], 0.0)


def _normalize(x: Head, size: Value, weight: Pointer, eps: Value, dummy: Pointer) -> Head:
    """Without a weight it loads `dummy`, since a branch would keep loads from overlapping."""
    inverse_rms, weights = Variable(zeros(1)), _select(weight.is_not_null, weight, dummy)
    with when(weight.is_not_null):
        inverse_rms.value = _ACCESS.compute_inverse_rms(_make_group_loader(x), size, eps)
    return lambda i: where(weight.is_not_null, x(i) * inverse_rms.value * weights[i], x(i))


def _rotate(x: Head, width: Value, cos_sin: Pointer, pair_count: Value) -> Head:
    def compute_channel(i: Value) -> Value:
        y, partner = x(i), x(where(i < pair_count, i + pair_count, i - pair_count))
        return where(i < 2 * pair_count, fma(partner, cos_sin[width + i], y * cos_sin[i]), y)

    return compute_channel


def _store_value(x: Head, width: Value, block: KVHeadBlock, slot: Value) -> None:
    absmax_bits = Variable(zeros(1).view(I32))
    for columns in _ACCESS.iterate_groups(width):
        for y in list(map(_make_group_loader(x), columns)):
            absmax_bits.value = maximum(compute_absmax(y).view(I32), absmax_bits.value)
    exponent, inverse_scale = compute_value_scale(compute_warp_absmax(absmax_bits.value.view(F32)))
    with when(get_lane_id().equals(0)):
        block.value_exponents[slot], block.value_inverse_scales[slot] = exponent, inverse_scale
    for channel in _iterate_channels(width):
        pair = block.values.row(channel // PANEL_SIZE) + slot // 2 * PANEL_SIZE + get_lane_id()
        pair.view(I16)[slot % 2] = round_to_int(x(channel), inverse_scale).to(I16)
