"""The kernels of the ops with recurrent state, for every device. `rows` holds `StateRow`s."""

from functools import partial

from llmrun.compiler import (
    F32, I32, Bytes, Floats, Int, Longs, Pointer, Value, Variable, constant, fma, kernel, loop,
    minimum, sqrt, when, where,
)  # fmt: skip
from llmrun.compiler.math import apply_activation, exp, sigmoid, softplus
from llmrun.compiler.values import as_value
from llmrun.core.config import L2_NORM_EPS
from llmrun.core.quant_types import GROUP_SIZE
from llmrun.runtime.kernels.row_access import RowAccess, RowVariant
from llmrun.runtime.kernels.tables import SequenceRows, StateRow, load_count, load_record


@kernel
def causal_conv(
    variant: RowVariant, item: Int, rows: Longs, width: Int, out: Bytes,
    x: Floats, weight: Floats, bias: Floats, state_offset: Int,
) -> None:  # fmt: skip
    """`weight` is [tap, column], and the state has the same stride.

    The variant's option is (tap count, activation).
    """
    access, (tap_count, activation) = variant.access, variant.option
    for row, columns in access.iterate_rows(item, load_count(rows), width):
        offset, source_address, target_address = load_record(rows, row, StateRow)
        source, target = (
            Pointer.from_address(address + state_offset, F32, weight.stride)
            for address in (source_address, target_address)
        )
        ages = range(tap_count - 1, -1, -1)
        inputs = [
            where(offset >= age, x.row(row - age).address, source.row(offset + tap).address)
            for tap, age in enumerate(ages)
        ]
        for column in columns:
            total = Variable(constant(0.0, F32, access.lane_count))
            with when(bias.is_not_null):
                total.value = access.load(bias, column)
            for tap, (age, address) in enumerate(zip(ages, inputs)):
                y = Variable(constant(0.0, F32, access.lane_count))
                with when((offset >= age) | (source_address > 0)):
                    y.value = access.load(Pointer.from_address(address, F32), column)
                if tap:
                    with when(target_address > 0):
                        access.store(target.row(tap - 1), column, y.value)
                total.value = fma(access.load(weight.row(tap), column), y.value, total.value)
            variant.store(out, row, column, apply_activation(activation, total.value))
            access.prefetch(x.row(row + 1), column)


@kernel
def linear_recurrence(
    variant: RowVariant, item: Int, sequences: Longs, rows: Longs, width: Int, out: Floats,
    query: Floats, key: Floats, value: Floats, dt: Floats, dt_bias: Floats, decay_rate: Floats,
    beta: Floats, skip: Floats, key_head_dim: Int, value_head_dim: Int, values_per_key_run: Int,
    key_head_count: Int, first_column: Int, state_offset: Int,
) -> None:  # fmt: skip
    """A task runs one group of value columns through all rows of one sequence.

    Its state is [key channel][column], which stays in the L1 cache. The variant's option is
    (whether it is the delta rule, whether a group can span two value heads).
    """
    access, (is_delta_rule, spans_heads) = variant.access, variant.option
    zero, origin = constant(0.0, F32, access.lane_count), as_value(0)
    for sequence, group in access.iterate_tasks(item, width // GROUP_SIZE):
        first_row, last_row = load_record(sequences, sequence, SequenceRows)
        column = group * GROUP_SIZE
        key_column = (first_column + column) // values_per_key_run % key_head_count * key_head_dim
        queries, keys = query + key_column, key + key_column
        load_head = partial(_load_head, access, first_column + column, value_head_dim, spans_heads)
        get_state = partial(_get_state, state_offset + 4 * column * key_head_dim)

        # The state after the last row is also the working memory.
        final_address = load_record(rows, last_row, StateRow).target_address
        address = Variable(load_record(rows, first_row, StateRow).source_address)
        with when(address.value.equals(0)):
            address.value = final_address
            for channel in loop(0, key_head_dim):
                access.store(get_state(final_address).row(channel), origin, zero)
        state_dot_key = Variable(zero)  # for the next row
        if is_delta_rule:
            for channels in access.iterate_unrolled(key_head_dim):
                states = [access.load(get_state(address.value).row(i), origin) for i in channels]
                for channel, state in zip(channels, states):
                    state_dot_key.value = fma(
                        state, keys.row(first_row)[channel], state_dot_key.value
                    )
                    access.prefetch(get_state(final_address).row(channel), origin)

        for row in loop(first_row, last_row + 1):
            q, k, next_k = queries.row(row), keys.row(row), keys.row(minimum(row + 1, last_row))
            access.prefetch(value.row(row + 2), column)
            for channel in loop(0, key_head_dim, GROUP_SIZE):
                for heads in (queries, keys):
                    access.prefetch(heads.row(row + 2), channel)
            v = access.load(value.row(row), column)
            time_step = softplus(load_head(dt.row(row)) + load_head(dt_bias))
            decay = exp(time_step * load_head(decay_rate))
            if is_delta_rule:
                q_scale, k_scale = (_compute_inverse_norm(access, x, key_head_dim) for x in (q, k))
                update_scale = sigmoid(load_head(beta.row(row))) * k_scale
                update = (v - state_dot_key.value * (decay * k_scale)) * update_scale
            else:
                update = v * time_step

            snapshot_address = load_record(rows, row, StateRow).target_address
            source = get_state(address.value)
            address.value = where(snapshot_address > 0, snapshot_address, final_address)
            target, total, state_dot_key.value = get_state(address.value), Variable(zero), zero
            for channels in access.iterate_unrolled(key_head_dim):
                loaded = [
                    (access.load(source.row(i), origin), q[i], k[i], next_k[i]) for i in channels
                ]
                for channel, (state, q_i, k_i, next_k_i) in zip(channels, loaded):
                    state = fma(update, k_i, state * decay)
                    access.store(target.row(channel), origin, state)
                    total.value = fma(state, q_i, total.value)
                    if is_delta_rule:
                        state_dot_key.value = fma(state, next_k_i, state_dot_key.value)
            if is_delta_rule:
                y = total.value * (q_scale / sqrt(key_head_dim.to(F32)))
            else:
                y = fma(v, load_head(skip), total.value)
            access.store(out.row(row), column, y)


def _get_state(offset: Value, block_address: Value) -> Pointer:
    return Pointer.from_address(block_address + offset, F32, 4 * GROUP_SIZE)


def _load_head(
    access: RowAccess, column: Value, head_dim: Value, spans_heads: bool, values: Pointer
) -> Value:
    """Load the value that belongs to the head of each of a group's columns."""
    first = values[column // head_dim]
    if not spans_heads:
        return first
    middle = column + GROUP_SIZE // 2
    return where(access.get_columns(column) < middle.to(I32), first, values[middle // head_dim])


def _compute_inverse_norm(access: RowAccess, head: Pointer, size: Value) -> Value:
    return 1.0 / sqrt(access.sum_squares(partial(access.load, head), size) + L2_NORM_EPS)
