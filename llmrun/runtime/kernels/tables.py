"""The batch metadata as kernels read it. A table argument points to (record count, address)."""

from collections.abc import Callable
from typing import NamedTuple

from llmrun.compiler import I64, Pointer, Value, constant


class RowPosition[T: (int, Value)](NamedTuple):
    position: T
    sequence_length: T  # after this step


class AttentionTask[T: (int, Value)](NamedTuple):
    """Consecutive rows of one sequence, attending to one of its KV blocks."""

    first_query_row: T
    first_output_row: T
    row_count: T
    position: T  # of the first row
    sequence_length: T
    block_index: T  # within the sequence
    block_address: T


class StateRow[T: (int, Value)](NamedTuple):
    """How one row uses the recurrent state. An address is 0 where there is no block."""

    offset: T  # the number of earlier rows of its sequence in this batch
    source_address: T  # the state before the sequence's first row
    target_address: T  # where to store the state after this row


class SequenceRows[T: (int, Value)](NamedTuple):
    first_row: T
    last_row: T


class Panel[T: (int, Value)](NamedTuple):
    """One panel of a matmul, whose matrices may differ in quant type and destination."""

    kernel_id: T  # for its quant type: an address on the CPU, an index into QUANT_TYPES on a GPU
    weights: T  # an address, as are `bias` and `out`
    byte_count: T
    bias: T  # 0 for none
    out: T
    out_stride: T
    input_offset: T  # bytes from the start of a tile of the input to the panel's first group


class ExpertMatrix[T: (int, Value)](NamedTuple):
    """One projection of all experts."""

    kernel_id: T
    weights: T
    byte_count: T  # of a panel
    panel_stride: T
    panel_count: T  # of one expert
    bias: T  # 0 for none
    bias_stride: T


def locate_expert_panel(matrix: ExpertMatrix[Value], expert: Value, index: Value) -> Panel[Value]:
    index, zero = expert * matrix.panel_count + index, constant(0, I64)
    weights = matrix.weights + index * matrix.panel_stride
    bias = matrix.bias + index * matrix.bias_stride
    return Panel(matrix.kernel_id, weights, matrix.byte_count, bias, zero, zero, zero)


def load_count(table: Pointer) -> Value:
    return table[0]


def load_entry(table: Pointer, index: Value) -> Value:
    """Load an element of a table of single integers."""
    return Pointer.from_address(table[1], I64)[index]


def load_record[R](table: Pointer, index: Value, record_type: Callable[..., R]) -> R:
    stride = 8 * len(record_type._fields)  # type: ignore[attr-defined]
    return Pointer.from_address(table[1], I64, stride).load_record(index, record_type)
