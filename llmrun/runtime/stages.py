"""A lowered graph: a table of stages, each a kernel with its arguments bound."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmrun.compiler import Kernel
from llmrun.runtime.device import DeviceArray

ALL_ROWS = 1 << 40  # a unit size: each work item covers the whole batch, unless that is empty

# The columns of a stage table. A stage has ITEMS_PER_UNIT * ceil(count / UNIT_SIZE) work items,
# where the count is read from COUNT_ADDRESS at each step. Each backend defines its PREFETCH words.
KERNEL, ITEMS_PER_UNIT, UNIT_SIZE, COUNT_ADDRESS, PREFETCH = range(5)
ARGUMENTS = PREFETCH + 3
STAGE_WORDS = 40
STAGE_BYTES = 8 * STAGE_WORDS

type StageTable = NDArray[np.int64]


class Stage(NamedTuple):
    """Independent work items, followed by a barrier."""

    kernel: Kernel
    items_per_unit: int
    unit_size: int  # records of `table` in a unit
    table: DeviceArray  # from `BatchMetadata.get_table`
    arguments: dict[str, Any]
    weights: DeviceArray | None = None  # what earlier stages should prefetch for this one


def build_stage_table(stages: Sequence[Stage], kernel_ids: Sequence[int]) -> StageTable:
    """Leave the PREFETCH words zero."""
    table = np.zeros((len(stages), STAGE_WORDS), np.int64)
    for row, stage, kernel_id in zip(table, stages, kernel_ids):
        header = kernel_id, stage.items_per_unit, stage.unit_size, stage.table.address, 0, 0, 0
        words = *header, *stage.kernel.pack(**stage.arguments)
        row[: len(words)] = words
    return table


def partition_range(item_count: int, worker: int, worker_count: int) -> tuple[int, int]:
    """Return the start and end of a worker's items. Worker 0 has one if any worker does."""
    return -(-item_count * worker // worker_count), -(-item_count * (worker + 1) // worker_count)
