"""Builds the persistent kernel, which runs a stage table with a grid sync after each stage."""

import hashlib
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda.extending import intrinsic

from llmrun.backends.cuda.kernels.ptx import Ptx, PtxBuilder
from llmrun.backends.cuda.kernels.threads import THREAD_COUNT
from llmrun.backends.cuda.program import emit_stage
from llmrun.compiler import I64, Kernel, Value
from llmrun.compiler.cache import compile_cached
from llmrun.compiler.targets import TARGET
from llmrun.compiler.values import BUILDER, get_builder
from llmrun.runtime.stages import STAGE_BYTES

SIGNATURE = "void(int64, int64)"
LAUNCH_BOUNDS = THREAD_COUNT, 2  # two blocks on a multiprocessor leave a thread 128 registers
_kernels_by_key: dict[str, Sequence[Kernel]] = {}

# numba-cuda 0.30 compiles nothing without this alias, which numpy 2.5 has dropped.
vars(np).setdefault("row_stack", np.vstack)


@intrinsic
def _run_stage(typing_context: Any, key: Any, address: Any) -> Any:
    if not isinstance(key, cuda.types.StringLiteral):
        return None  # numba then retries with the literal type
    kernels = _kernels_by_key[key.literal_value]

    def generate_call(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        function = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [I64]), "run_stage")
        function.linkage = "internal"
        function.attributes.add("alwaysinline")
        BUILDER.set(PtxBuilder(function.append_basic_block("entry")))
        TARGET.set(Ptx())
        emit_stage(kernels, Value(function.args[0]))
        get_builder().ret_void()
        _disable_unrolling(function)
        builder.call(function, arguments[1:])

    return cuda.void(key, cuda.int64), generate_call


def _disable_unrolling(function: Any) -> None:
    """NVVM ignores the hint of `loop`, and unrolled code would overflow the instruction cache."""
    module = function.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    for block in function.blocks:
        if hints := block.terminator.metadata.get("llvm.loop"):
            hints.operands += (hint,)


def build_persistent_kernel(kernels: Sequence[Kernel]) -> Callable[[int, int], None]:
    key = _compute_cache_key(kernels)
    _kernels_by_key[key] = kernels

    def run_stages(table_address: int, stage_count: int) -> None:
        grid = cuda.cg.this_grid()
        for stage in range(stage_count):
            _run_stage(key, table_address + stage * STAGE_BYTES)
            grid.sync()

    run_stages.__qualname__ = key  # names its files in the cache
    return run_stages


def compile_persistent_kernel(kernels: Sequence[Kernel]) -> Any:
    """Compile for the current GPU, or load the result from the disk cache."""

    def jit(signature: str, cache: bool, **cpu_options: Any) -> Any:
        return cuda.jit(signature, cache=cache, launch_bounds=LAUNCH_BOUNDS, lto=False)

    return compile_cached(jit, SIGNATURE, build_persistent_kernel(kernels))


def _compute_cache_key(kernels: Sequence[Kernel]) -> str:
    """Hash the inputs that the name of the cache directory does not cover."""
    digest = hashlib.sha256(repr([version("numba-cuda"), *(k.name for k in kernels)]).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return f"persistent_{digest.hexdigest()[:16]}"
