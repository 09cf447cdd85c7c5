"""A kernel's code depends neither on what was compiled before it nor on what the cache holds."""

import os
import subprocess
import sys

import pytest
from llvmlite import ir

from llmrun.compiler.targets import TARGETS
from tests import tiny
from tests.compiler.test_targets import KERNELS

PROGRAM = """
import sys
from llmrun.runtime.kernels.packing import quantize_weights
from llmrun.compiler.jit import compile_kernel
from llmrun.compiler.targets import TARGETS
for isa in sys.argv[1:]:
    print(isa, compile_kernel(quantize_weights, TARGETS[isa]).cache_hits)
"""


@pytest.mark.skipif(len(tiny.HOST_ISAS) < 2, reason="this CPU has one instruction set")
def test_each_isa_has_its_own_cache_entry(tmp_path):
    def count_cache_hits(*isas):
        environment = {"HOME": str(tmp_path), "XDG_CACHE_HOME": ""}
        command = [sys.executable, "-c", PROGRAM, *isas]
        return subprocess.check_output(
            command, env=os.environ | environment, text=True
        ).splitlines()

    best = tiny.HOST_ISAS[0]
    assert count_cache_hits("portable") == ["portable 0"]
    assert count_cache_hits(best, "portable") == [f"{best} 0", "portable 1"]


def test_ir_is_independent_of_compile_order_and_has_no_fast_math():
    def emit_ir(builds):
        texts = {}
        for kernel, isa in builds:
            texts[kernel.name, isa] = str(kernel.define(ir.Module(), TARGETS[isa], "generic"))
        return texts

    builds = [(kernel, isa) for kernel in KERNELS[2:] for isa in ("avx2", "neon-dot")]
    expected = emit_ir(builds)
    assert expected == emit_ir(reversed(builds))
    words = {word for text in expected.values() for word in text.split()}
    assert "fmul" in words
    assert not words & {"fast", "reassoc", "contract", "nnan", "ninf", "nsz", "arcp", "afn"}
