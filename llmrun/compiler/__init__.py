"""The kernel DSL: explicit SIMD vectors that emit LLVM IR, which numba compiles.

A function marked `@kernel` runs once, at compile time. Its Python loops unroll, `loop` and `when`
emit run-time control flow, and each operator on a `Value` emits one IEEE or integer instruction.
Nothing is reassociated or contracted, so results are bitwise identical on all targets.
"""

from llmrun.compiler.control import Variable, switch, loop, when
from llmrun.compiler.kernel import (
    Bytes, Float, Floats, Int, Ints, Kernel, Longs, Shorts, kernel,
)  # fmt: skip
from llmrun.compiler.memory import Pointer
from llmrun.compiler.targets import Target, get_target
from llmrun.compiler.values import (
    F32, I8, I16, I32, I64, Value, constant, fma, reduce_lanes, maximum, minimum, sqrt, where,
)  # fmt: skip

__all__ = [
    "F32",
    "I8",
    "I16",
    "I32",
    "I64",
    "Bytes",
    "Float",
    "Floats",
    "Int",
    "Ints",
    "Kernel",
    "Longs",
    "Pointer",
    "Shorts",
    "Target",
    "Value",
    "Variable",
    "constant",
    "fma",
    "get_target",
    "kernel",
    "loop",
    "maximum",
    "minimum",
    "reduce_lanes",
    "sqrt",
    "switch",
    "when",
    "where",
]  # fmt: skip
