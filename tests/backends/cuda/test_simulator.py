"""The simulator detects the errors that would corrupt results on a GPU."""

import numpy as np
import pytest

from llmrun.backends.cuda.kernels.threads import THREAD_COUNT, get_lane_id, get_ptx, get_thread_id
from llmrun.backends.cuda.simulator.device import Simulator
from llmrun.compiler import I32, Bytes, Int, Ints, kernel, when
from llmrun.runtime.stages import Stage, build_stage_table

VALUES = np.arange(THREAD_COUNT, dtype=np.int32)


@kernel
def reverse_values(scratch: Bytes, values: Ints, sync_count: Int, byte_offset: Int) -> None:
    """Each thread reads `byte_offset` past its own value. The first `sync_count` threads sync."""
    shared, thread = scratch.view(I32), get_thread_id()
    shared[thread] = (values.view(scratch.element) + byte_offset).view(I32)[thread]
    with when(thread < sync_count):
        get_ptx().sync_block()
    values[thread] = shared[THREAD_COUNT - 1 - thread]


@kernel
def swap_adjacent_lanes(values: Ints, lane_count: Int) -> None:
    with when(get_lane_id() < lane_count):
        values[get_thread_id()] = get_ptx().shuffle_xor(values[get_thread_id()], 1)


def run_kernel(kernel, **arguments):
    device = Simulator(1 << 20)
    values, count = device.upload("values", VALUES), device.upload("count", np.ones(1, np.int64))
    stage = Stage(kernel, 1, 1, count, dict(values=values, **arguments))
    table = device.upload("stage table", build_stage_table([stage] * 2, [0, 0]))  # one is padding
    device.compile([kernel])(table.address, 1)
    return device.download(values, THREAD_COUNT)[:, 0].tolist()


def test_missing_sync_changes_the_result():
    expected = VALUES[::-1].tolist()
    assert run_kernel(reverse_values, sync_count=THREAD_COUNT, byte_offset=0) == expected
    assert run_kernel(reverse_values, sync_count=0, byte_offset=0) != expected


def test_divergent_sync_raises():
    with pytest.raises(RuntimeError, match="wait at different barriers"):
        run_kernel(reverse_values, sync_count=64, byte_offset=0)


def test_divergent_shuffle_raises():
    assert run_kernel(swap_adjacent_lanes, lane_count=32) == (VALUES ^ 1).tolist()
    with pytest.raises(RuntimeError, match="wait at different barriers"):
        run_kernel(swap_adjacent_lanes, lane_count=16)


@pytest.mark.parametrize("byte_offset", [2, 4, -4, 1 << 40])
def test_misaligned_or_out_of_bounds_access_raises(byte_offset):
    with pytest.raises(RuntimeError, match="misaligned or invalid address"):
        run_kernel(reverse_values, sync_count=THREAD_COUNT, byte_offset=byte_offset)
