"""Microbenchmark kernels: read bandwidth, int8 throughput and contended counters."""

import operator
import time
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from llmrun.compiler import (
    I32,
    Bytes,
    Int,
    Ints,
    Target,
    Variable,
    constant,
    get_target,
    kernel,
    loop,
    reduce_lanes,
    switch,
)
from llmrun.compiler.atomics import call_kernel, fetch_add
from llmrun.compiler.cache import compile_cached
from llmrun.compiler.memory import CACHE_LINE_BYTES

STREAM_COUNTS = (1, 2, 4, 8)
CLOCK_ID = int(time.CLOCK_MONOTONIC)
Words = NDArray[np.int64]


@kernel
def read_memory(
    item: Int, chunks: Bytes, size: Int, stream_count: Int, prefetch_distance: Int, out: Ints
) -> None:
    """Sum the words of one chunk as `stream_count` interleaved, prefetched streams."""
    total = Variable(constant(0, I32, CACHE_LINE_BYTES // 4))
    for count in switch(stream_count, STREAM_COUNTS):
        length = size // count
        for offset in loop(0, length, CACHE_LINE_BYTES):
            lines = [chunks.row(item) + stream * length + offset for stream in range(count)]
            for line in lines:
                (line + prefetch_distance).prefetch()
            total.value += reduce(
                operator.add, (x.view(I32).load(0, CACHE_LINE_BYTES // 4) for x in lines)
            )
    out.row(item)[0] = reduce_lanes(total.value, operator.add)


@kernel
def multiply_in_registers(scratch: Bytes, iteration_count: Int) -> None:
    """Run only int8 dot products. Each depends on its previous result, so none is hoisted."""
    words, lanes = scratch.view(I32), get_target().lane_count
    inputs = words.load(0, lanes) | 0x01030507
    sums = [Variable(inputs + index) for index in range(get_target().attention_accumulators)]
    for _ in loop(0, iteration_count):
        for total in sums:
            total.value = get_target().dot4(total.value, total.value, inputs, signed=False)
    words[0] = reduce(operator.xor, (total.value for total in sums))


def count_multiply_adds(target: Target) -> int:
    return 4 * target.lane_count * target.attention_accumulators


def _declare_libc_function(name: str, *parameters: Any) -> Any:
    return numba.types.ExternalFunction(name, numba.int32(*parameters))


_clock_gettime = _declare_libc_function(
    "clock_gettime", numba.int32, numba.types.CPointer(numba.int64)
)
_mutex_init = _declare_libc_function("pthread_mutex_init", numba.uintp, numba.uintp)
_mutex_lock = _declare_libc_function("pthread_mutex_lock", numba.uintp)
_mutex_unlock = _declare_libc_function("pthread_mutex_unlock", numba.uintp)


def _record_time_and_call(pointers: Any, item: int, scratch: Any) -> None:
    address, arguments, timestamp = pointers[0], pointers[1], pointers[2]
    if item == 0:
        _clock_gettime(CLOCK_ID, timestamp)
    call_kernel(address[0], arguments, item, scratch)


@cache
def compile_timestamp_kernel() -> Any:
    """Return a kernel that wraps another and records when its first item starts.

    Its arguments point to the wrapped kernel's address, to its arguments and to a timespec.
    """
    signature = "void(CPointer(CPointer(int64)), int64, voidptr)"
    return compile_cached(numba.cfunc, signature, _record_time_and_call)


def _increment_atomically(counter: Words, iteration_count: int) -> None:
    for _ in range(iteration_count):
        fetch_add(counter, 1)


def _init_mutex(mutex: Words) -> None:
    _mutex_init(mutex.ctypes.data, 0)


def _increment_with_mutex(counter: Words, iteration_count: int, mutex: Words) -> None:
    for _ in range(iteration_count):
        _mutex_lock(mutex.ctypes.data)
        counter[0] += 1
        _mutex_unlock(mutex.ctypes.data)


class CounterFunctions(NamedTuple):
    increment_atomically: Callable[[Words, int], None]
    init_mutex: Callable[[Words], None]
    increment_with_mutex: Callable[[Words, int, Words], None]


@cache
def compile_counter_functions() -> CounterFunctions:
    """The increment loops release the GIL."""
    compile_function = partial(compile_cached, numba.njit)
    return CounterFunctions(
        compile_function("void(int64[::1], int64)", _increment_atomically, nogil=True),
        compile_function("void(int64[::1])", _init_mutex),
        compile_function("void(int64[::1], int64, int64[::1])", _increment_with_mutex, nogil=True),
    )
