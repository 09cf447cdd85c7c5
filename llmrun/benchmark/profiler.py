"""A CPU backend's time per stage, measured inside real steps."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from llmrun.api import Model
from llmrun.backends import Backend
from llmrun.backends.cpu.backend import CpuBackend
from llmrun.benchmark.kernels import CLOCK_ID, compile_timestamp_kernel
from llmrun.benchmark.roofline import Roofline
from llmrun.benchmark.workloads import Workload, WorkloadTimer
from llmrun.core.batch import Batch, StepResult
from llmrun.runtime.costs import SequenceShape, StepCost, compute_op_costs
from llmrun.runtime.stages import ARGUMENTS, KERNEL, StageTable

BATCH_METADATA, OUTSIDE_BACKEND = "batch metadata", "outside the backend"
_RUN_COUNT = 3


@dataclass(frozen=True)
class ProfileEntry:
    """Its fields are keys of `bench --json`."""

    name: str
    seconds_per_token: float
    time_share: float
    limit_share: float | None  # of the roofline: the slower of peak compute and bandwidth


class _StepRecord(NamedTuple):
    batch: list[SequenceShape]
    start_time: float
    timestamps: NDArray[np.int64]  # [stage, (seconds, nanoseconds)]; zeros for an empty stage
    end_time: float


class _RecordingBackend:
    def __init__(self, backend: CpuBackend) -> None:
        self._backend = backend
        self.timestamps = np.zeros((len(backend.stages), 8), np.int64)  # a cache line each
        self.steps: list[_StepRecord] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def step(self, batch: Batch, *arguments: Any) -> StepResult:
        self.timestamps.fill(0)
        start_time = time.clock_gettime(CLOCK_ID)
        result = self._backend.step(batch, *arguments)
        end_time = time.clock_gettime(CLOCK_ID)
        shapes = [SequenceShape(each.start, each.end, each.output_count) for each in batch]
        self.steps.append(_StepRecord(shapes, start_time, self.timestamps.copy(), end_time))
        return result


def profile_workload(
    backend: CpuBackend, workload: Workload, roofline: Roofline,
    create_model: Callable[[Backend], Model],
) -> list[ProfileEntry]:  # fmt: skip
    """Use the fastest of a few runs. A stage lasts until the next begins, so its barrier counts."""
    recorder, runs, peak, bandwidth = _RecordingBackend(backend), [], 0.0, 0.0
    with create_model(cast(Backend, recorder)) as model:
        timer = WorkloadTimer(model, workload)
        timer.run()  # the backend rewrites its stage table while sequences grow
        for _ in range(_RUN_COUNT):
            with _record_timestamps(backend.program.table, recorder.timestamps):
                token_count, seconds = timer.run(on_start=recorder.steps.clear)
            runs.append((seconds, recorder.steps[:]))
            peak = max(peak, roofline.measure_peak())
            bandwidth = max(bandwidth, roofline.measure_bandwidth())
    seconds, steps = min(runs, key=lambda run: run[0])

    durations: dict[str, float] = defaultdict(float)
    min_durations: dict[str, float] = defaultdict(float)
    for step in steps:
        for name, duration, cost in _split_step(step, backend):
            durations[name] += duration
            min_durations[name] += max(cost.multiply_adds / peak, cost.bytes_read / bandwidth)
    durations[OUTSIDE_BACKEND] = seconds - sum(durations.values())
    return [
        ProfileEntry(
            name, total / token_count, total / seconds, min_durations[name] / total or None
        )
        for name, total in durations.items()
    ]


@contextmanager
def _record_timestamps(table: StageTable, timestamps: NDArray[np.int64]) -> Iterator[None]:
    """Route every stage of a program through the timestamp kernel."""
    original = table.copy()
    try:
        table[:, KERNEL] = compile_timestamp_kernel().address
        for row, original_row, timestamp in zip(table, original, timestamps):
            arrays = original_row[KERNEL:], original_row[ARGUMENTS:], timestamp
            row[ARGUMENTS : ARGUMENTS + len(arrays)] = [array.ctypes.data for array in arrays]
        yield
    finally:
        table[:] = original


def _split_step(step: _StepRecord, backend: CpuBackend) -> Iterator[tuple[str, float, StepCost]]:
    stage_indices = np.flatnonzero(step.timestamps.any(axis=1))
    start_times = (step.timestamps[stage_indices, :2] @ [1, 1e-9]).tolist()
    metadata_seconds, *durations = np.diff([step.start_time, *start_times, step.end_time]).tolist()
    yield BATCH_METADATA, metadata_seconds, StepCost()
    costs = dict(enumerate(compute_op_costs(backend.graph, step.batch)))
    op_indices = np.searchsorted(backend.first_stages, stage_indices, side="right") - 1
    for stage_index, op_index, duration in zip(stage_indices, op_indices, durations):
        op, name = backend.graph.ops[op_index], backend.stages[stage_index].kernel.emit.__name__
        if op.reads_int8:
            name = f"matmul {op.inputs[0].name} -> {', '.join(out.name for out in op.outputs)}"
        yield name, duration, costs.pop(op_index, StepCost())  # an op's first stage has its cost
