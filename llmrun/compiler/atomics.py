"""Atomics, prefetch and indirect calls, as intrinsics for numba code.

An atomic's operand is the first element of an int64 array.
"""

import platform
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic as numba_intrinsic

from llmrun.compiler.kernel import SIGNATURE
from llmrun.compiler.memory import Pointer
from llmrun.compiler.values import BUILDER, I32, I64, Value, constant, intrinsic


def _define_intrinsic(emit: Callable[..., Any], *types: Any) -> Any:
    """Return a signature with an int64 result, and code that passes `emit` arrays as pointers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def get_operand(numba_type: Any, value: Any) -> Any:
            is_array = isinstance(numba_type, numba.types.Array)
            if not is_array:
                return value
            return context.make_array(numba_type)(context, builder, value).data

        BUILDER.set(builder)
        result = emit(builder, *map(get_operand, signature.args, arguments))
        return result if getattr(result, "type", None) == I64 else I64(0)

    return numba.int64(*types), generate


@numba_intrinsic
def load_acquire(typing: Any, word: Any) -> Any:
    return _define_intrinsic(
        lambda builder, pointer: builder.load_atomic(pointer, "acquire", 8), word
    )


@numba_intrinsic
def store_release(typing: Any, word: Any, value: Any) -> Any:
    def emit(builder: Any, pointer: Any, new: Any) -> None:
        builder.store_atomic(new, pointer, "release", 8)

    return _define_intrinsic(emit, word, numba.int64)


@numba_intrinsic
def fetch_add(typing: Any, word: Any, amount: Any) -> Any:
    def emit(builder: Any, pointer: Any, addend: Any) -> Any:
        return builder.atomic_rmw("add", pointer, addend, "acq_rel")

    return _define_intrinsic(emit, word, numba.int64)


@numba_intrinsic
def compare_and_swap(typing: Any, word: Any, expected: Any, value: Any) -> Any:
    """Return the word's previous value, which equals `expected` if the swap succeeded."""

    def emit(builder: Any, pointer: Any, old: Any, new: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(pointer, old, new, "acq_rel", "acquire"), 0)

    return _define_intrinsic(emit, word, numba.int64, numba.int64)


@numba_intrinsic
def pause(typing: Any) -> Any:
    """Tell the CPU that this is a spin loop."""

    def emit(builder: Any) -> None:
        if platform.machine() == "x86_64":
            intrinsic("llvm.x86.sse2.pause", ir.VoidType())
        else:
            intrinsic("llvm.aarch64.hint", ir.VoidType(), constant(1, I32))

    return _define_intrinsic(emit)


@numba_intrinsic
def load_word(typing: Any, address: Any) -> Any:
    return _define_intrinsic(
        lambda builder, word: Pointer.from_address(Value(word), I64)[0].raw, numba.int64
    )


@numba_intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    return _define_intrinsic(
        lambda builder, word: Pointer.from_address(Value(word)).prefetch(locality=2), numba.int64
    )


@numba_intrinsic
def call_kernel(typing: Any, address: Any, arguments: Any, item: Any, scratch: Any) -> Any:
    """`arguments` and `scratch` are arrays or addresses."""

    def emit(builder: Any, function: Any, words: Any, index: Any, memory: Any) -> None:
        words, memory = (x if x.type == I64 else builder.ptrtoint(x, I64) for x in (words, memory))
        builder.call(builder.inttoptr(function, SIGNATURE.as_pointer()), (words, index, memory))

    return _define_intrinsic(emit, numba.int64, arguments, numba.int64, scratch)


# Declared by name: a ctypes pointer would keep numba from caching their callers.
sched_yield = numba.types.ExternalFunction("sched_yield", numba.int32())
usleep = numba.types.ExternalFunction("usleep", numba.int32(numba.uint32))
