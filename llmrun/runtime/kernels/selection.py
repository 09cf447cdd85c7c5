"""Kernels that find a row's largest values: the greedy token, and a token's experts."""

import operator
from collections.abc import Callable

from llmrun.compiler import (
    F32, I32, I64, Bytes, Float, Floats, Int, Ints, Longs, Pointer, Value, Variable, constant,
    kernel, loop, maximum, minimum, when, where,
)  # fmt: skip
from llmrun.compiler.math import exp, sigmoid
from llmrun.core.quant_types import GROUP_SIZE
from llmrun.runtime.kernels.row_access import RowAccess, RowVariant
from llmrun.runtime.kernels.tables import load_count

ARGMAX_CHUNK_SIZE = 2048  # columns that `argmax_chunks` reduces to one group
_INT32_MAX, _INFINITY_BITS = 0x7FFFFFFF, 0x7F800000


def _compute_sort_key(x: Value) -> Value:
    """Return an int32 that sorts as the float does, with NaN above infinity."""
    magnitude = x.view(I32) & _INT32_MAX
    return where(x < 0.0, 0 - magnitude, magnitude)


class _RunningMax:
    """For each lane, the greatest key so far and the index at which it first occurred."""

    def __init__(self, access: RowAccess) -> None:
        self._access = access
        self.key = Variable(constant(-_INT32_MAX, I32, access.lane_count))
        self.index = Variable(constant(0, I32, access.lane_count))

    def update(self, key: Value, index: Value) -> None:
        self.index.value = where(key > self.key.value, index, self.index.value)
        self.key.value = maximum(key, self.key.value)

    def reduce(self) -> tuple[Value, Value]:
        """Return the greatest key of all lanes, and its lowest index."""
        key = self._access.reduce(self.key.value, maximum)
        candidates = where(self.key.value.equals(key), self.index.value, _INT32_MAX)
        return key, self._access.reduce(candidates, minimum)


@kernel
def argmax_chunks(
    variant: RowVariant, item: Int, rows: Longs, width: Int, out: Bytes,
    x: Floats, column_count: Int, keys: Ints,
) -> None:  # fmt: skip
    """Reduce each chunk of `x` to a group of sort keys in `keys`, and their columns in `out`."""
    access = variant.access
    for row, columns in access.iterate_rows(item, load_count(rows), width):
        for column in columns:
            start, best = column * (ARGMAX_CHUNK_SIZE // GROUP_SIZE), _RunningMax(access)
            for offsets in access.iterate_groups(minimum(column_count - start, ARGMAX_CHUNK_SIZE)):
                for offset, y in [(o, access.load(x.row(row), start + o)) for o in offsets]:
                    key, index = _compute_sort_key(y), access.get_columns(start + offset)
                    best.update(where(index < column_count.to(I32), key, -_INT32_MAX), index)
            access.store(keys.row(row), column, best.key.value)
            variant.store(out, row, column, best.index.value)


@kernel
def argmax(
    variant: RowVariant, item: Int, rows: Longs, width: Int, out: Bytes,
    keys: Ints, indices: Ints, column_count: Int,
) -> None:  # fmt: skip
    """Finish `argmax_chunks`, whose outputs have `column_count` columns."""
    access = variant.access
    for row, columns in access.iterate_rows(item, load_count(rows), width):
        best = _RunningMax(access)
        for offsets in access.iterate_groups(column_count):
            for pair in [[access.load(y.row(row), o) for y in (keys, indices)] for o in offsets]:
                best.update(*pair)
        key, index = best.reduce()
        token_id = where((key < _INFINITY_BITS) & (key > -_INFINITY_BITS), index, -1)
        for column in columns:
            variant.store(out, row, column, token_id.splat(access.lane_count))


@kernel
def route_to_experts(
    variant: RowVariant, item: Int, rows: Longs, width: Int, out: Bytes,
    logits: Floats, expert_count: Int, selection_bias: Floats, expert_scales: Floats,
    normalize: Int, norm_eps: Float, scale: Float, expert_ids: Ints,
) -> None:  # fmt: skip
    """`width` is top_k, and a lane holds one slot. The variant's option is the scoring function."""
    access = variant.access
    for row, columns in access.iterate_rows(item, load_count(rows), width):

        def load_keys(column: Value, row: Value = row) -> Value:
            key = Variable(access.load(logits.row(row), column))
            with when(selection_bias.is_not_null):
                key.value = sigmoid(key.value) + access.load(selection_bias, column)
            return _compute_sort_key(key.value)

        for column in columns:  # there is only one
            slots = access.get_columns(column)
            unsorted_ids = _select_top_k(access, load_keys, expert_count, width, slots)
            ids, expert_id = Variable(slots * 0), Variable(constant(-1, I32))
            selected = Variable(constant(-3e38, F32, access.lane_count))
            factors = Variable(scale.splat(access.lane_count))
            for slot in loop(0, width):
                remaining = where(unsorted_ids > expert_id.value, unsorted_ids, _INT32_MAX)
                expert_id.value = access.reduce(remaining, minimum)
                is_slot, index = slots.equals(slot.to(I32)), expert_id.value.to(I64)
                ids.value = where(is_slot, expert_id.value, ids.value)
                selected.value = where(is_slot, logits.row(row)[index], selected.value)
                with when(expert_scales.is_not_null):
                    factors.value = where(is_slot, scale * expert_scales[index], factors.value)

            max_logit, total = access.reduce(selected.value, maximum), Variable(constant(1.0, F32))
            is_softmax = variant.option == "softmax"
            scores = exp(selected.value - max_logit) if is_softmax else sigmoid(selected.value)
            scores = where(slots < width.to(I32), scores + (selected.value - selected.value), 0.0)
            with when(normalize > 0):
                total.value = access.reduce(scores, operator.add) + norm_eps
            if is_softmax:
                with when(normalize.equals(0)):
                    total.value = _sum_exponentials(
                        access, logits.row(row), expert_count, max_logit
                    )
            access.store(expert_ids.row(row), column, ids.value)
            variant.store(out, row, column, scores / total.value * factors.value)


def _select_top_k(
    access: RowAccess, load_keys: Callable[[Value], Value], count: Value, top_k: Value,
    slots: Value,
) -> Value:  # fmt: skip
    """Return the indices of the greatest keys, one in each of the first lanes; -1 in the others."""
    indices = Variable(constant(-1, I32, access.lane_count))
    last_key, last_index = Variable(constant(_INT32_MAX, I32)), Variable(constant(-1, I32))
    for slot in loop(0, top_k):
        best = _RunningMax(access)
        for column in loop(0, count, GROUP_SIZE):
            key, index = load_keys(column), access.get_columns(column)
            is_tied = key.equals(last_key.value) & (index > last_index.value)
            is_candidate = ((key < last_key.value) | is_tied) & (index < count.to(I32))
            best.update(where(is_candidate, key, -_INT32_MAX), index)
        last_key.value, last_index.value = best.reduce()
        indices.value = where(slots.equals(slot.to(I32)), last_index.value, indices.value)
    return indices.value


def _sum_exponentials(access: RowAccess, x: Pointer, count: Value, max_value: Value) -> Value:
    total = Variable(constant(0.0, F32, access.lane_count))
    for column in loop(0, count, GROUP_SIZE):
        terms = exp(access.load(x, column) - max_value)
        total.value += where(access.get_columns(column) < count.to(I32), terms, 0.0)
    return access.reduce(total.value, operator.add)
