"""The race check: each worker's partition of a stage runs alone, from one snapshot of memory.

Their writes show overlaps, gaps and dependence on order, independently of thread timing.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from llmrun.backends.cpu.backend import CpuBackend
from llmrun.backends.cpu.executor.serial import ShuffledExecutor
from llmrun.core.batch import KV_BLOCK_SIZE
from llmrun.graph.buffers import DType
from llmrun.graph.ops import Op
from llmrun.runtime.device import Allocation
from llmrun.verify.checks import MismatchError
from llmrun.verify.runner import describe_op, split_into_chunks

_ROW_COUNT = 19  # three tiles and one row

type Bytes = NDArray[np.uint8]
type Writes = dict[Allocation, tuple[NDArray[np.intp], Bytes]]  # byte offsets, and their values


def check_races(backend: CpuBackend, token_ids: Sequence[int]) -> str:
    """Use a batch that crosses into a second block. Skip inner layers with no new op type."""
    executor, ops = backend.executor, backend.graph.ops
    assert isinstance(executor, ShuffledExecutor)
    start = max(0, min(KV_BLOCK_SIZE - _ROW_COUNT // 2, len(token_ids) - _ROW_COUNT))
    sizes = start or _ROW_COUNT, _ROW_COUNT
    *earlier_chunks, chunk = split_into_chunks(
        backend.graph, token_ids[: start + _ROW_COUNT], sizes
    )
    for each in earlier_chunks:
        backend.step([each._replace(output_count=0)])
    backend.prepare([chunk._replace(token_ids=chunk.token_ids[::-1])])  # invalidates old results

    first_layers = {type(op): op.location for op in reversed(ops) if op.location != "input"}
    last_layer = [op.location for op in ops if op.location != "output"][-1]
    checked_locations = {"input", *first_layers.values(), last_layer, "output"}
    snapshot = _Snapshot(backend)
    for index, op in enumerate(ops):
        for stage in range(*backend.first_stages[index : index + 2]):
            if op.location not in checked_locations:
                executor.run_items(stage, 0, backend.program.count_items(stage))
            elif problem := _check_stage(executor, stage, snapshot, op):
                raise MismatchError(f"{describe_op(op)}: {problem}")
    return "no overlap, gap or dependence on order"


class _Snapshot:
    """Covers every allocation of the device but the packed matrices."""

    def __init__(self, backend: CpuBackend) -> None:
        self._workspace, device = backend.workspace, backend.device
        weights = self._workspace.weights.memory.allocation
        self._live = {each: device.get_bytes(each) for each in device.allocations if each.size}
        self._live.pop(weights, None)
        self._saved = {allocation: live.copy() for allocation, live in self._live.items()}

    def save(self) -> None:
        for allocation, live in self._live.items():
            np.copyto(self._saved[allocation], live)

    def record_writes(self, run: Callable[[], None]) -> Writes:
        """Return the bytes that `run` changes, and undo the changes."""
        run()
        writes = {}
        for allocation, live in self._live.items():
            saved = self._saved[allocation]
            if (offsets := _find_changed_bytes(live, saved)).size:
                writes[allocation] = offsets, live[offsets]
                live[offsets] = saved[offsets]
        return writes

    def describe_byte(self, op: Op, allocation: Allocation, offset: int) -> str:
        for buffer in op.outputs:
            array = self._workspace[buffer]
            if array.allocation is allocation and buffer.dtype is DType.FLOAT32:
                row, column = divmod(offset, array.stride)
                return f"{buffer.name}[row {row}, element {column // array.dtype.itemsize}]"
        return f"{allocation.name}[byte {offset}]"


def _find_changed_bytes(live: Bytes, saved: Bytes) -> NDArray[np.intp]:
    """Compare words first, which is several times faster."""
    words = np.flatnonzero(live.view(np.int32) != saved.view(np.int32))
    offsets = (4 * words[:, None] + np.arange(4)).ravel()
    changed: NDArray[np.intp] = offsets[live[offsets] != saved[offsets]]
    return changed


def _check_stage(executor: ShuffledExecutor, stage: int, snapshot: _Snapshot, op: Op) -> str | None:
    run_in_order = partial(executor.run_items, stage, 0, executor.program.count_items(stage))
    snapshot.save()
    expected = snapshot.record_writes(run_in_order)
    all_workers = range(executor.worker_count)
    by_worker = [
        snapshot.record_writes(partial(executor.run_worker, stage, w)) for w in all_workers
    ]
    run_in_order()
    for allocation in dict.fromkeys(each for writes in (expected, *by_worker) for each in writes):
        no_writes = np.empty(0, np.intp), np.empty(0, np.uint8)
        expected_offsets, expected_values = expected.get(allocation, no_writes)
        parts = [writes.get(allocation, no_writes) for writes in by_worker]
        offsets, values = map(np.concatenate, zip(*parts))
        workers = np.repeat(all_workers, [len(part[0]) for part in parts])
        order = np.argsort(offsets, kind="stable")
        offsets, values, workers = offsets[order], values[order], workers[order]

        describe = partial(snapshot.describe_byte, op, allocation)
        for i in np.flatnonzero(offsets[1:] == offsets[:-1])[:1]:
            return f"workers {workers[i]} and {workers[i + 1]} both write {describe(offsets[i])}"
        # An incorrect value can share bytes with the old one, so values are reported before gaps.
        is_wrong = ~np.isin(offsets * 256 + values, expected_offsets * 256 + expected_values)
        for i in np.flatnonzero(is_wrong)[:1]:
            return f"worker {workers[i]} alone writes a different value to {describe(offsets[i])}"
        for offset in np.setdiff1d(expected_offsets, offsets, assume_unique=True)[:1]:
            return f"no worker writes {describe(offset)}"
    return None
