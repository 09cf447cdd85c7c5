"""Compiles every kernel with NVIDIA's compilers, which need no GPU."""

import re
import subprocess
from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest

from llmrun.backends.cuda.kernels.matmul import MatmulVariant, matmul
from llmrun.backends.cuda.kernels.threads import SCRATCH_BYTES, THREAD_COUNT
from llmrun.core.quant_types import Q4_K, Q6_K, QUANT_TYPES
from llmrun.loader import create_random_checkpoint
from llmrun.runtime.kernels.row_access import RowVariant
from llmrun.runtime.kernels.rowwise import embed
from tests import graphs, tiny
from tests.backends.cuda.simulation import open_simulator

pytest.importorskip("numba_cuda", reason="needs the cuda extra")

from cuda.pathfinder import find_nvidia_binary_utility
from numba import cuda

from llmrun.backends.cuda.backend import CudaBackend
from llmrun.backends.cuda.compiler import LAUNCH_BOUNDS, SIGNATURE, build_persistent_kernel

MIXED_TYPES = Q4_K, Q6_K
SINGLE_TYPES = {each.name: (each,) for each in QUANT_TYPES if each not in MIXED_TYPES}


@cache
def list_kernels(name):
    """Return the kernels that depend on one quant type, or "all": every kernel, on mixed types."""
    quant_types = SINGLE_TYPES.get(name, MIXED_TYPES)
    access, activation = CudaBackend.row_access, "gelu" if name == "all" else "silu"
    kernels = {embed.specialize(RowVariant(access, option=each)) for each in quant_types}
    kernels.add(matmul.specialize(MatmulVariant(quant_types, activation)))
    if name == "all":
        kernels |= {k for k in iterate_lowered_kernels() if k.emit not in (matmul.emit, embed.emit)}
    return sorted(kernels, key=lambda kernel: kernel.name)


def iterate_lowered_kernels():
    checkpoint = create_random_checkpoint(tiny.create_config(logit_cap=5.0), post_norms=True)
    names = "unfused", "delta_rule", "experts", "columns"
    for source in (checkpoint, *(graphs.GRAPHS[name]() for name in names)):
        with open_simulator(source) as backend:
            yield from backend.kernels


def compile_ptx(kernels, major):
    device = SimpleNamespace(compute_capability=(major, 0))
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=device):
        function = build_persistent_kernel(kernels)
        return cuda.compile_ptx(function, SIGNATURE, cc=(major, 0), launch_bounds=LAUNCH_BOUNDS)[0]


@pytest.mark.parametrize("major", [8, 9])
@pytest.mark.parametrize("name", ["all", *SINGLE_TYPES])
def test_ptx_uses_cpu_rounding_and_assembles(name, major, tmp_path):
    ptx = compile_ptx(list_kernels(name), major)
    assert f".target sm_{major}0" in ptx and "cudaCGSynchronize" in ptx
    instructions = set(re.findall(r"^\s+(?:@\S+\s+)?([a-z]\w*(?:\.\w+)+)", ptx, re.MULTILINE))
    assert {"dp4a.s32.s32", "fma.rn.f32", "mul.rn.f32"} <= instructions
    assert any(each.startswith("mma.sync") for each in instructions)
    # ptxas may fuse a product and a sum that do not state their rounding.
    assert not find_matches(instructions, r"(add|sub|mul|mad|div)\.f32|.*\.(approx|full|ftz|f64)")
    # The read-only cache would not see what another block wrote in an earlier stage.
    assert not find_matches(instructions, r"ldu|ld.*\.nc")
    # The simulator has one address space, so it cannot detect a shared/global mismatch.
    assert not find_matches(instructions, r"cvta.*shared|(ld|st)\.(?!global|shared|param)")

    if not (ptxas := find_nvidia_binary_utility("ptxas")):
        pytest.skip("compiled, but ptxas is not installed")
    (tmp_path / "kernel.ptx").write_text(ptx)
    command = [ptxas, "--compile-only", "--verbose", f"--gpu-name=sm_{major}0", "kernel.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    registers, shared = re.search(r"Used (\d+) registers.* (\d+) bytes smem", log).groups()
    assert int(registers) * THREAD_COUNT * 2 <= 1 << 16, "two blocks must fit a multiprocessor"
    assert int(shared) == SCRATCH_BYTES


def find_matches(instructions, pattern):
    return [each for each in instructions if re.match(pattern, each)]
