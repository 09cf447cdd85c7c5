"""Compiles kernels to machine code through numba."""

import platform
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from llmrun.compiler.cache import compile_cached
from llmrun.compiler.kernel import Kernel
from llmrun.compiler.targets import Target
from llmrun.compiler.values import BUILDER, Value

# The baseline CPU of this architecture, to which a target adds its features.
_BASELINE = "x86-64" if platform.machine() in ("x86_64", "AMD64") else "generic"
_requested: dict[str, tuple[Kernel, Target]] = {}
_compiled: dict[str, Any] = {}


@intrinsic(prefer_literal=True)
def _run_kernel(typing_context: Any, key: Any, words: Any, item: Any, scratch: Any) -> Any:
    kernel, target = _requested[key.literal_value]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.call(kernel.define(builder.module, target, _BASELINE), arguments[1:])

    return numba.void(key, words, item, scratch), generate


def compile_kernel(kernel: Kernel, target: Target) -> Any:
    """Return a numba cfunc, from the disk cache if it is there."""
    key = f"{kernel.name}_{target.name}"
    if key not in _compiled:
        _requested[key] = kernel, target

        def entry(words: int, item: int, scratch: int) -> None:
            _run_kernel(key, words, item, scratch)

        entry.__qualname__ = key  # names its files in the cache
        _compiled[key] = compile_cached(numba.cfunc, "void(int64, int64, int64)", entry)
    return _compiled[key]


def make_python_callable(kernel: Kernel, target: Target) -> Callable[..., None]:
    """Return a Python function that runs a kernel once, without the GIL."""
    run = compile_kernel(kernel, target).ctypes

    def call(**arguments: Any) -> None:
        words = np.array(kernel.pack(**arguments), np.int64)
        run(words.ctypes.data, 0, 0)

    return call


def make_scalar_intrinsic(emit: Callable[[Value], Value]) -> Any:
    """Make a DSL function of one float32 callable from ordinary numba code."""

    def define(typing_context: Any, x: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            BUILDER.set(builder)
            return emit(Value(arguments[0])).raw

        return numba.float32(numba.float32), generate

    return intrinsic(define)
