"""The layouts and arithmetic of attention that every device shares.

A block holds 256 positions, and a `KVHeadBlock` for each layer and KV head. Queries, keys and
values are int16 with a scale for each position: their dot products are exact on every instruction
set, twice as fast as float32, and cannot overflow as float16 does.

Attention takes a softmax over each block, and then merges those partial results from left to right.
Blocks lie at fixed positions, so the result depends on neither the batch nor the worker.
"""

from dataclasses import dataclass

from llmrun.compiler import (
    F32, I16, I32, Pointer, Value, Variable, constant, maximum, minimum, sqrt, when,
)  # fmt: skip
from llmrun.compiler.math import LOG2_E, exp2, round_to_int
from llmrun.core.batch import KV_BLOCK_SIZE
from llmrun.runtime.kernels.tables import AttentionTask, RowPosition
from llmrun.runtime.kernels.panels import PANEL_SIZE

# Queries and keys are scaled to this norm, so by Cauchy-Schwarz their products fit an int32.
_QUANTIZED_NORM = 32700.0
_VALUE_BITS = 11  # with WEIGHT_BITS and 8 bits of positions, a sum has 31 bits
WEIGHT_BITS = 12  # of a softmax weight
MASK_VALUE = -3e38
QUERY_TAIL = 16  # words after a query's quants; the first is its scale
PARTIAL_TAIL = 16  # words after a partial's sums; the first two are its max score and weight sum


def pad_head_dim[T: (int, Value)](head_dim: T) -> T:
    return (head_dim + (PANEL_SIZE - 1)) & -PANEL_SIZE


def compute_head_block_bytes[T: (int, Value)](head_dim: T) -> T:
    return KV_BLOCK_SIZE * (2 * 2 * pad_head_dim(head_dim) + 3 * 4)


def count_query_words[T: (int, Value)](head_dim: T) -> T:
    return pad_head_dim(head_dim) // 2 + QUERY_TAIL


def count_partial_words[T: (int, Value)](head_dim: T) -> T:
    return pad_head_dim(head_dim) + PARTIAL_TAIL


@dataclass(frozen=True)
class KVHeadBlock:
    """One KV head's part of a block. Each 32-bit word of keys or values is a pair of int16."""

    key_scales: Pointer  # [position]
    value_exponents: Pointer  # [position]; a value is its quant * 2 ** exponent
    value_inverse_scales: Pointer  # [position]; 2 ** -exponent
    keys: Pointer  # [panel of positions][pair of channels][position]
    values: Pointer  # [panel of channels][pair of positions][channel]

    @staticmethod
    def from_address(layer_address: Value, kv_head: Value, head_dim: Value) -> "KVHeadBlock":
        address = layer_address + kv_head * compute_head_block_bytes(head_dim)
        floats = Pointer.from_address(address, F32)
        keys = (floats + 3 * KV_BLOCK_SIZE).view(I32, pad_head_dim(head_dim) // 2 * PANEL_SIZE)
        values = keys.row(KV_BLOCK_SIZE // PANEL_SIZE).view(I32, KV_BLOCK_SIZE // 2 * PANEL_SIZE)
        return KVHeadBlock(floats, floats + KV_BLOCK_SIZE, floats + 2 * KV_BLOCK_SIZE, keys, values)


def _get_visible_range(
    row: RowPosition[Value], window: Value, lookahead: Value
) -> tuple[Value, Value]:
    end = row.position + 1
    return maximum(end - window, 0), minimum(end + lookahead, row.sequence_length)


def get_visible_slots(
    task: AttentionTask[Value], row: Value, window: Value, lookahead: Value
) -> tuple[Value, Value]:
    """Return the range of a task's block that its row `row` attends to. It is never empty."""
    position = RowPosition(task.position + row, task.sequence_length)
    start, end = _get_visible_range(position, window, lookahead)
    block_start = task.block_index * KV_BLOCK_SIZE
    return maximum(start - block_start, 0), minimum(end - block_start, KV_BLOCK_SIZE)


def get_visible_blocks(
    row: RowPosition[Value], window: Value, lookahead: Value
) -> tuple[Value, Value]:
    start, end = _get_visible_range(row, window, lookahead)
    return start // KV_BLOCK_SIZE, (end + (KV_BLOCK_SIZE - 1)) // KV_BLOCK_SIZE


def load_sink_score(sinks: Pointer, head: Value) -> Value:
    """Return the head's sink logit in base 2, or a score of weight zero if `sinks` is null."""
    score = Variable(constant(MASK_VALUE, F32))
    with when(sinks.is_not_null):
        score.value = sinks[head] * LOG2_E
    return score.value


def compute_sink_weight(sink_score: Value, max_score: Value) -> Value:
    return exp2(sink_score - max_score) * 2.0**WEIGHT_BITS


def compute_norm(sum_of_squares: Value) -> Value:
    return maximum(sqrt(sum_of_squares), 1e-18)


def quantize_head(x: Value, norm: Value) -> Value:
    return round_to_int(x, _QUANTIZED_NORM / norm).to(I16)


def compute_key_scale(norm: Value) -> Value:
    return norm * (1 / _QUANTIZED_NORM)


def compute_query_scale(norm: Value, attention_scale: Value) -> Value:
    return norm * attention_scale * (LOG2_E / _QUANTIZED_NORM)


def compute_value_scale(absmax: Value) -> tuple[Value, Value]:
    """Return the exponent that a value's quants share, and 2 ** -exponent."""
    # The margin keeps a quant from rounding up to 2 ** _VALUE_BITS.
    biased_exponent = maximum(absmax * 1.001, 2.0**-30).view(I32) >> 23
    exponent = biased_exponent - (126 + _VALUE_BITS)
    return exponent.to(F32), ((127 - exponent) << 23).view(F32)
