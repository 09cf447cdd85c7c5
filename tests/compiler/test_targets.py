"""What each instruction set compiles to, whether or not this machine can run it."""

import re

import pytest
from llvmlite import binding, ir

from llmrun import Error
from llmrun.backends.cpu.kernels import attention, matmul, rope
from llmrun.backends.cpu.kernels.activations import CpuRowAccess
from llmrun.compiler.targets import TARGETS, choose_target
from llmrun.core.backend_config import ISAS
from llmrun.core.quant_types import IQ4_NL, Q8_0
from llmrun.runtime.kernels import elementwise, packing, recurrent, rowwise, selection
from llmrun.runtime.kernels.row_access import RowVariant
from tests import tiny

INT8, FLOAT = (RowVariant(CpuRowAccess(), writes_int8) for writes_int8 in (True, False))
KERNELS = [
    matmul.multiply_panel.specialize((Q8_0, False)),
    matmul.multiply_panel.specialize((IQ4_NL, True)),
    matmul.gated_matmul.specialize("silu"), attention.attend_to_block,
    attention.merge_attention_states.specialize(INT8), rope.rope_and_cache,
    rowwise.rms_norm.specialize(INT8), elementwise.soft_cap.specialize(FLOAT),
    recurrent.linear_recurrence.specialize(FLOAT._replace(option=(True, False))),
    selection.argmax_chunks.specialize(FLOAT),
    rowwise.embed.specialize(FLOAT._replace(option=Q8_0)), packing.quantize_weights,
]  # fmt: skip
AVX512 = r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)|\{1to|vpternlog"


def compile_to_assembly(isa):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    is_arm = isa == "neon-dot"
    module = ir.Module()
    module.triple = "aarch64-linux-gnu" if is_arm else "x86_64-linux-gnu"
    for kernel in KERNELS:
        kernel.define(module, TARGETS[isa], "generic" if is_arm else "x86-64")
    # The target machine has every feature, as numba's may, so each kernel must restrict itself.
    cpu = "neoverse-v2" if is_arm else "sapphirerapids"
    machine = binding.Target.from_triple(module.triple).create_target_machine(cpu, opt=1)
    return machine.emit_assembly(binding.parse_assembly(str(module)))


@pytest.mark.parametrize(
    ("isa", "used", "unused"),
    [
        ("avx512-vnni", [r"vpdpbusd\s.*%zmm", r"vpdpwssd\s.*%zmm"], r"call\w*\s+\w"),
        ("avx-vnni", [r"\{vex\}\s+vpdpbusd", r"\{vex\}\s+vpdpwssd"], AVX512),
        ("avx2", ["vpmaddubsw", "vpmaddwd", "vfmadd"], AVX512 + "|vpdp"),
        ("neon-dot", [r"\bsdot\b", r"\btbl\b", r"\bfmla\b"], r"\bz\d+\.|\bbl\s"),
        ("portable", ["%xmm"], r"%[yz]mm|\tv[a-z]|pshufb|hf2|hfsf"),
    ],
)
def test_each_target_emits_only_its_own_instructions(isa, used, unused):
    text = compile_to_assembly(isa)
    assert [pattern for pattern in used if not re.search(pattern, text)] == []
    assert re.search(unused, text) is None


def test_isa_option_lists_all_targets():
    assert tuple(TARGETS) == ISAS


def test_unsupported_isa_is_rejected():
    unsupported = next(name for name in ISAS if name not in tiny.HOST_ISAS)
    with pytest.raises(Error, match=f"lacks the instruction set '{unsupported}'.*portable"):
        choose_target(unsupported)
