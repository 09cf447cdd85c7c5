"""The kernel that normalizes and rotates queries and keys, and writes the KV cache."""

from dataclasses import dataclass
from functools import partial

from llmrun.backends.cpu.kernels.activations import (
    TILE_SIZE, CpuRowAccess, count_tiles, get_lane_indices, iterate_tile_rows,
)  # fmt: skip
from llmrun.compiler import (
    F32, I16, I32, Bytes, Float, Floats, Int, Ints, Longs, Pointer, Value, Variable, fma, kernel,
    loop, maximum, when, where,
)  # fmt: skip
from llmrun.compiler.math import compute_absmax, round_to_int, zeros
from llmrun.core.batch import KV_BLOCK_SIZE
from llmrun.runtime.kernels.attention import (
    KVHeadBlock, compute_key_scale, compute_norm, compute_query_scale, compute_value_scale,
    count_query_words, pad_head_dim, quantize_head,
)  # fmt: skip
from llmrun.runtime.kernels.tables import RowPosition, load_count, load_entry, load_record
from llmrun.runtime.kernels.panels import PANEL_SIZE

_ACCESS = CpuRowAccess()


@kernel
def rope_and_cache(
    item: Int, scratch: Bytes, rows: Longs, blocks: Longs,
    query: Floats, key: Floats, value: Floats, query_norm: Floats, key_norm: Floats, eps: Float,
    cos_sin_cache: Floats, pair_count: Int, scale: Float, cache_offset: Int,
    kv_head_count: Int, queries_per_kv_head: Int, head_dim: Int, out: Ints,
) -> None:  # fmt: skip
    """A work item is one KV head, with its queries, of one tile of rows."""
    row_count, width = load_count(rows), pad_head_dim(head_dim)
    kv_head, tile = item // count_tiles(row_count), item % count_tiles(row_count)
    head = _Head(head_dim, scratch.view(F32) + width, scratch.view(F32) + 3 * width)
    query_words = count_query_words(head_dim)
    for row in iterate_tile_rows(tile, row_count):
        position = load_record(rows, row, RowPosition).position
        cos_sin, slot = cos_sin_cache.row(position), position % KV_BLOCK_SIZE
        block = KVHeadBlock.from_address(load_entry(blocks, row) + cache_offset, kv_head, head_dim)
        queries = out.row(kv_head).view(I32, query_words).row(row * queries_per_kv_head)
        with when(row + TILE_SIZE < row_count):  # no hardware prefetcher follows these strides
            sizes = queries_per_kv_head * head_dim, head_dim, head_dim
            for source, size in zip((query, key, value), sizes):
                (source.row(row + TILE_SIZE) + kv_head * size).prefetch(size)
            next_queries = queries.row(TILE_SIZE * queries_per_kv_head)
            next_queries.prefetch(queries_per_kv_head * query_words, write=True)
            _prefetch_slot(block, slot + PANEL_SIZE, width)

        for index in loop(0, queries_per_kv_head):
            head.load(query.row(row) + (kv_head * queries_per_kv_head + index) * head_dim)
            head.normalize(query_norm, eps)
            norm = head.rotate(cos_sin, pair_count)
            for channel in loop(0, width, PANEL_SIZE):
                queries.row(index)[channel // 2] = head.quantize(channel, norm)
            queries.row(index).view(F32)[width // 2] = compute_query_scale(norm, scale)

        with when(key.is_not_null):
            head.load(key.row(row) + kv_head * head_dim)
            head.normalize(key_norm, eps)
            norm = head.rotate(cos_sin, pair_count)
            block.key_scales[slot] = compute_key_scale(norm)
            keys = block.keys.row(slot // PANEL_SIZE) + slot % PANEL_SIZE
            for channel in loop(0, width, PANEL_SIZE):
                quants = head.quantize(channel, norm)
                (keys + channel // 2 * PANEL_SIZE).store_strided(PANEL_SIZE, quants)

            head.load(value.row(row) + kv_head * head_dim)
            head.store_value(block, slot)


def _prefetch_slot(block: KVHeadBlock, slot: Value, width: Value) -> None:
    """Prefetch, for writing, one position's share of the cache lines around it."""
    for floats in (block.key_scales, block.value_exponents, block.value_inverse_scales):
        (floats + slot).prefetch(write=True)
    (block.keys + slot * (width // 2)).prefetch(width // 2, write=True)
    for panel in loop(0, width // PANEL_SIZE):
        (block.values.row(panel) + slot * (PANEL_SIZE // 2)).prefetch(write=True)


@dataclass(frozen=True)
class _Head:
    """One head of one row in scratch memory. Both arrays hold zeros past the head's end."""

    size: Value
    x: Pointer
    rotated: Pointer

    def load(self, source: Pointer) -> None:
        for channel in loop(0, self.size, PANEL_SIZE):
            is_inside = get_lane_indices() < (self.size - channel).to(I32)
            self.x[channel] = where(is_inside, source.load(channel, PANEL_SIZE), 0.0)

    def normalize(self, weight: Pointer, eps: Value) -> None:
        with when(weight.is_not_null):
            load = partial(_ACCESS.load, self.x)
            inverse_rms = _ACCESS.compute_inverse_rms(load, self.size, eps)
            for channel in loop(0, self.size, PANEL_SIZE):
                self.x[channel] = load(channel) * inverse_rms * weight.load(channel, PANEL_SIZE)

    def rotate(self, cos_sin: Pointer, pair_count: Value) -> Value:
        """Apply RoPE from `x` into `rotated`. Return the Euclidean norm of the result."""
        cos, sin = cos_sin, cos_sin + pad_head_dim(self.size)
        for channel in loop(0, self.size, PANEL_SIZE):
            index, shifts = _ACCESS.get_columns(channel), (0 - pair_count, 0, pair_count)
            before, x, after = (self.x.load(channel + shift, PANEL_SIZE) for shift in shifts)
            partner = where(index < pair_count.to(I32), after, before)
            y = fma(partner, sin.load(channel, PANEL_SIZE), x * cos.load(channel, PANEL_SIZE))
            self.rotated[channel] = where(index < 2 * pair_count.to(I32), y, x)
        return compute_norm(_ACCESS.sum_squares(partial(_ACCESS.load, self.rotated), self.size))

    def quantize(self, channel: Value, norm: Value) -> Value:
        return quantize_head(self.rotated.load(channel, PANEL_SIZE), norm).view(I32)

    def store_value(self, block: KVHeadBlock, slot: Value) -> None:
        absmax = Variable(zeros(1))
        for channel in loop(0, self.size, PANEL_SIZE):
            absmax.value = maximum(compute_absmax(self.x.load(channel, PANEL_SIZE)), absmax.value)
        exponent, inverse_scale = compute_value_scale(absmax.value)
        block.value_exponents[slot], block.value_inverse_scales[slot] = exponent, inverse_scale
        for channel in loop(0, self.size, PANEL_SIZE):
            # Another worker may own the other position of these pairs, so store only halves.
            pairs = block.values.row(channel // PANEL_SIZE) + slot // 2 * PANEL_SIZE
            quants = round_to_int(self.x.load(channel, PANEL_SIZE), inverse_scale).to(I16)
            (pairs.view(I16) + slot % 2).store_strided(2, quants)
