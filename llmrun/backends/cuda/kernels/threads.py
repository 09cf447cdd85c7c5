"""Thread indices, and the loops and reductions that a warp or a block runs together."""

from collections.abc import Callable, Iterator
from typing import cast

from llmrun.backends.cuda.kernels.ptx import Ptx
from llmrun.compiler import F32, I8, I32, Pointer, Value, get_target, loop, maximum, when
from llmrun.compiler.math import compute_absmax

WARP_SIZE = 32
WARP_COUNT = 8  # in a block
THREAD_COUNT = WARP_SIZE * WARP_COUNT
SCRATCH_BYTES = 32 << 10  # of shared memory, which is a kernel's `scratch`
_CACHE_LINE_BYTES = 128


def get_ptx() -> Ptx:
    return cast(Ptx, get_target())


def get_thread_id() -> Value:
    # The modulo tells the compiler the value's range.
    return get_ptx().read_special_register("tid") % THREAD_COUNT


def get_warp_id() -> Value:
    return get_thread_id() // WARP_SIZE


def get_lane_id() -> Value:
    return get_thread_id() % WARP_SIZE


def grid_stride_loop(count: Value) -> Iterator[Value]:
    """Yield this block's part of `range(count)`."""
    return loop(
        get_ptx().read_special_register("ctaid"), count, get_ptx().read_special_register("nctaid")
    )


def count_items[T: (int, Value)](warps_per_row: T) -> T:
    return (warps_per_row + (WARP_COUNT - 1)) // WARP_COUNT


def iterate_warp_tasks(item: Value, warps_per_row: Value) -> Iterator[tuple[Value, Value]]:
    """Yield this warp's row and its index within that row. An excess warp skips the body."""
    index = item % count_items(warps_per_row) * WARP_COUNT + get_warp_id()
    with when(index < warps_per_row):
        yield item // count_items(warps_per_row), index


def unrolled_loop(count: Value, *factors: int) -> Iterator[list[Value]]:
    """Yield `range(count)` in order, in the longest runs that fit, so that loads overlap."""
    start = count * 0
    for factor in (*factors, 1):
        end = count - (count - start) % factor
        for first in loop(start, end, factor):
            yield [first + offset for offset in range(factor)]
        start = end


def warp_reduce(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce by recursive halving, as `reduce_lanes` does. Every lane gets the result."""
    for distance in (16, 8, 4, 2, 1):
        x = combine(x, get_ptx().shuffle_xor(x.view(I32), distance).view(x.element))
    return x


def compute_warp_absmax(x: Value) -> Value:
    return warp_reduce(compute_absmax(x).view(I32), maximum).view(F32)


def prefetch(base: Pointer, start: Value | int, end: Value | int) -> None:
    """The block prefetches the bytes from `start` to `end` into the L2 cache."""
    stride = THREAD_COUNT * _CACHE_LINE_BYTES
    for offset in loop(get_thread_id() * _CACHE_LINE_BYTES + start, end, stride):
        get_ptx().prefetch(base.view(I8) + offset)
