"""Schedules a block's threads, and executes the warp-wide instructions."""

from functools import cache
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from llmrun.backends.cuda.kernels.threads import WARP_SIZE, WARP_COUNT
from llmrun.compiler.cache import jit_internal
from llmrun.compiler.atomics import call_kernel

# A thread's record, in 64-bit words: its indices; the addresses of shared memory and of the memory
# bounds; why and where it is suspended; an invalid address that it used; the operands and results
# of a warp-wide instruction; and its coroutine's frame.
THREAD, BLOCK, BLOCK_COUNT, SHARED, BOUNDS, SUSPEND_REASON, SUSPEND_SITE, FAULT, EXCHANGE = range(9)
FRAME = 16
RECORD_WORDS = 2048
FINISHED, SYNC, SHUFFLE, MMA_16, MMA_32, DIVERGED = range(6)  # suspend reasons
START, RESUME = range(2)

Records = NDArray[np.int64]


def _run_block(
    entry_address: int, stage: NDArray[np.int64], threads: Records, order: Records
) -> int:
    """`order[0]` lists the warps and `order[1]` the lanes. Returns FINISHED or DIVERGED.

    A warp runs as far ahead of the others as it can, which exposes a missing sync.
    """
    for thread in threads:
        call_kernel(entry_address, stage, START, thread)
    while True:
        for warp in order[0, :WARP_COUNT]:
            lanes = threads[warp * WARP_SIZE : (warp + 1) * WARP_SIZE]
            while True:
                for lane in order[1]:
                    call_kernel(entry_address, stage, RESUME, lanes[lane])
                if not _is_converged(lanes):
                    return DIVERGED
                if lanes[0, SUSPEND_REASON] in (FINISHED, SYNC):
                    break
                if lanes[0, SUSPEND_REASON] == SHUFFLE:
                    _shuffle_xor(lanes)
                else:
                    _run_mma(lanes, 1 if lanes[0, SUSPEND_REASON] == MMA_16 else 2)
        if not _is_converged(threads):
            return DIVERGED
        if threads[0, SUSPEND_REASON] == FINISHED:
            return FINISHED


@jit_internal
def _is_converged(threads: Records) -> bool:
    difference = 0
    for thread in threads:
        difference |= thread[SUSPEND_SITE] ^ threads[0, SUSPEND_SITE]
    return not difference


@jit_internal
def _shuffle_xor(lanes: Records) -> None:
    """EXCHANGE holds a word and a distance, followed by the result."""
    for lane in range(WARP_SIZE):
        lanes[lane, EXCHANGE + 2] = lanes[lane ^ lanes[lane, EXCHANGE + 1], EXCHANGE]


@jit_internal
def _run_mma(lanes: Records, half_count: int) -> None:
    """`Ptx.mma`. EXCHANGE holds four sums, then the left and right words, two in each int64."""
    for row in range(16):
        for column in range(8):
            total = 0
            for word in range(4 * half_count):
                half, quarter = divmod(word, 4)
                left = _get_operand_word(lanes[row % 8 * 4 + quarter], 2 * half + row // 8)
                right = _get_operand_word(lanes[column * 4 + quarter], 2 * half_count + half)
                for shift in (0, 8, 16, 24):
                    total += int(np.int8(left >> shift)) * int(np.int8(right >> shift))
            lanes[row % 8 * 4 + column // 2, EXCHANGE + row // 8 * 2 + column % 2] = total


@jit_internal
def _get_operand_word(thread: Records, index: int) -> int:
    return int(thread[EXCHANGE + 4 + index // 2]) >> index % 2 * 32


@cache
def compile_block_runner() -> Any:
    signature = "int64(int64, int64[::1], int64[:, ::1], int64[:, ::1])"
    return numba.njit(signature, nogil=True)(_run_block)
