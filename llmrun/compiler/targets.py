"""The instruction sets: the CPU features, registers and exact dot products of each."""

import platform
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from itertools import chain, islice

from llvmlite import binding, ir

from llmrun.core.errors import Error
from llmrun.compiler.values import (
    F16, F32, I8, I16, I32, Value, broadcast, concatenate, constant, get_builder, intrinsic,
    make_type, where,
)  # fmt: skip

_ONES = constant(0x00010001, I32)  # a pair of int16
# For each four columns: their weights, and each row's inputs.
Steps = Iterator[tuple[Value, Iterator[Value]]]


class Target:
    """Plain LLVM that any CPU runs. Each subclass substitutes its own instructions."""

    name = "portable"
    features: tuple[str, ...] = ()
    tuning: tuple[str, ...] = ()
    lane_count = 4  # 32-bit lanes in a register
    matmul_accumulators = 6  # registers for the integer sums of the kernel's tile
    attention_accumulators = 8
    max_unsigned_weight = 0  # above this, `dot4` needs signed weights

    def choose_lane_count(self, row_count: int, register_count: int) -> int:
        """Return the widest slice of a 32-lane panel whose accumulators fit in the registers."""
        fitting = (n for n in (32, 16, 8) if row_count * n <= register_count * self.lane_count)
        return next(fitting, self.lane_count)

    def needs_signed_weights(self, max_weight: int) -> bool:
        """Return whether `dot4` needs such weights as signed bytes, less their zero point."""
        return max_weight > self.max_unsigned_weight

    def dot4(self, sums: Value, weights: Value, inputs: Value, signed: bool) -> Value:
        """Add to each 32-bit lane the four products of its bytes. Inputs are never -128."""
        return self._map_registers(partial(self._dot4, signed=signed), sums, weights, inputs)

    def dot_steps(self, sums: list[Value], steps: Steps, max_weight: int) -> list[Value]:
        """`dot4` for each row, over several steps."""
        signed = self.needs_signed_weights(max_weight)
        for weights, inputs in steps:
            sums = [self.dot4(total, weights, x, signed) for total, x in zip(sums, inputs)]
        return sums

    def dot2(self, sums: Value, left: Value, right: Value) -> Value:
        """Add to each 32-bit lane the two products of its signed halves."""
        return self._map_registers(self._dot2, sums, left, right)

    def lookup_bytes(self, table: tuple[int, ...], quants: Value) -> Value:
        """Replace each byte of the 32-bit lanes by one of 16 others."""
        return self._map_registers(lambda part: self._lookup_bytes(table, part), quants)

    def convert_float16(self, halves: Value) -> Value:
        """Convert the bits of float16 values to float32."""
        if self.features:
            return halves.view(F16).to(F32)
        # Without the instruction LLVM would call a helper that numba does not link.
        bits = (halves.to(I32) << 13) & 0x8FFFFFFF
        finite = (halves & 0x7C00) < 0x7C00
        return where(finite, bits, bits | 0x70000000).view(F32) * 2.0**112

    def _map_registers(self, apply: Callable[..., Value], *operands: Value) -> Value:
        parts = zip(*(value.split(self.lane_count) for value in broadcast(*operands)))
        return concatenate([apply(*part) for part in parts])

    def _dot4(self, sums: Value, weights: Value, inputs: Value, signed: bool) -> Value:
        def sign_extend(words: Value) -> tuple[Value, Value]:
            pairs = words.view(I16)
            return ((pairs << 8) >> 8).view(I32), (pairs >> 8).view(I32)

        for left, right in zip(sign_extend(weights), sign_extend(inputs)):
            sums = self._dot2(sums, left, right)
        return sums

    def _dot2(self, sums: Value, left: Value, right: Value) -> Value:
        products = left.view(I16).to(I32) * right.view(I16).to(I32)
        even, odd = (products.shuffle(range(first, products.lane_count, 2)) for first in (0, 1))
        return sums + (even + odd)

    def _lookup_bytes(self, table: tuple[int, ...], quants: Value) -> Value:
        indices, entries = quants.view(I8), constant(table, I8)
        values = [entries.lane(indices.lane(byte)).splat(2) for byte in range(indices.lane_count)]
        return concatenate(values).shuffle(range(0, 2 * indices.lane_count, 2)).view(I32)


def _call_x86(name: str, element: object, *arguments: Value) -> Value:
    """Call an intrinsic whose result is as wide as its first argument."""
    result = arguments[0].view(element).raw.type
    return intrinsic(f"llvm.x86.{name}", result, *arguments)


def _pin_in_register(register: Value) -> Value:
    """Empty assembly. Without it LLVM regroups a tile's integer sums until they all spill."""
    llvm_type = register.raw.type
    return Value(
        get_builder().asm(ir.FunctionType(llvm_type, [llvm_type]), "", "=x,0", [register.raw], True)
    )


class _X86(Target):
    features: tuple[str, ...] = ("avx2", "fma", "f16c")
    lane_count, attention_accumulators = 8, 12

    def _lookup_bytes(self, table: tuple[int, ...], quants: Value) -> Value:
        name = "avx2.pshuf.b" if self.lane_count == 8 else "avx512.pshuf.b.512"
        return _call_x86(
            name, I8, constant(table * (self.lane_count // 4), I8), quants.view(I8)
        ).view(I32)


class Avx2(_X86):
    name = "avx2"
    max_unsigned_weight = 127  # above this, pmaddubsw's 16-bit pairs would saturate

    def dot_steps(self, sums: list[Value], steps: Steps, max_weight: int) -> list[Value]:
        """With small weights, several steps accumulate in 16 bits and are widened only once."""
        max_step_count = (2**15 - 1) // (2 * 127 * max_weight)
        if max_step_count < 2:
            return super().dot_steps(sums, steps, max_weight)
        for first in steps:
            pairs = [constant(0, I32)] * len(sums)
            for weights, inputs in chain([first], islice(steps, max_step_count - 1)):
                pairs = [
                    self._map_registers(self._add_pairs, total, weights, x)
                    for total, x in zip(pairs, inputs)
                ]
            sums = [self.dot2(total, addend, _ONES) for total, addend in zip(sums, pairs)]
        return sums

    def _add_pairs(self, pairs: Value, weights: Value, inputs: Value) -> Value:
        addend = _call_x86("avx2.pmadd.ub.sw", I16, weights.view(I8), inputs.view(I8))
        return _pin_in_register(pairs.view(I16) + addend).view(I32)

    def _dot4(self, sums: Value, weights: Value, inputs: Value, signed: bool) -> Value:
        w, x = weights.view(I8), inputs.view(I8)
        if signed:  # move the weights' signs to the inputs
            w, x = _call_x86("avx2.psign.b", I8, w, w), _call_x86("avx2.psign.b", I8, x, w)
        return _pin_in_register(
            self.dot2(sums, _call_x86("avx2.pmadd.ub.sw", I16, w, x).view(I32), _ONES)
        )

    def _dot2(self, sums: Value, left: Value, right: Value) -> Value:
        return sums + _call_x86("avx2.pmadd.wd", I32, left.view(I16), right.view(I16))


class AvxVnni(_X86):
    name = "avx-vnni"
    features: tuple[str, ...] = (*_X86.features, "avxvnni")
    tuning = ("fast-dpwssd", "prfchw")  # without the first, LLVM splits vpdpwssd in two
    matmul_accumulators, max_unsigned_weight = 12, 255

    def _dot4(self, sums: Value, weights: Value, inputs: Value, signed: bool) -> Value:
        return _call_x86(f"avx512.vpdpbusd.{32 * self.lane_count}", I32, sums, weights, inputs)

    def _dot2(self, sums: Value, left: Value, right: Value) -> Value:
        return _call_x86(f"avx512.vpdpwssd.{32 * self.lane_count}", I32, sums, left, right)


class Avx512Vnni(AvxVnni):
    name = "avx512-vnni"
    features = (*_X86.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
    lane_count, attention_accumulators = 16, 16


class NeonDot(Target):
    name = "neon-dot"
    features = ("neon", "dotprod")
    matmul_accumulators, attention_accumulators = 12, 16

    def _dot4(self, sums: Value, weights: Value, inputs: Value, signed: bool) -> Value:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return intrinsic(name, sums.raw.type, sums, weights.view(I8), inputs.view(I8))

    def _lookup_bytes(self, table: tuple[int, ...], quants: Value) -> Value:
        name = "llvm.aarch64.neon.tbl1.v16i8"
        return intrinsic(name, make_type(I8, 16), constant(table, I8), quants.view(I8)).view(I32)


TARGETS = {each.name: each() for each in (Avx512Vnni, AvxVnni, Avx2, NeonDot, Target)}  # best first
TARGET: ContextVar[Target] = ContextVar("target")


def get_target() -> Target:
    """Return the instruction set of the kernel that is being compiled."""
    return TARGET.get()


def get_host_targets() -> list[Target]:
    """Return the instruction sets that this CPU supports, best first."""
    present = {name for name, has in binding.get_host_cpu_features().items() if has}
    if platform.machine() in ("aarch64", "arm64") and _arm_has_dot_product():
        present |= set(NeonDot.features)
    return [each for each in TARGETS.values() if present.issuperset(each.features)]


def _arm_has_dot_product() -> bool:
    """LLVM does not report this feature on every system; numpy does."""
    from numpy._core._multiarray_umath import __cpu_features__

    return bool(__cpu_features__.get("ASIMDDP"))


def choose_target(name: str | None = None) -> Target:
    available = get_host_targets()
    if name is None:
        return available[0]
    if TARGETS.get(name) not in available:
        problem = "this CPU lacks the instruction set" if name in TARGETS else "no instruction set"
        raise Error(f"{problem} {name!r}; choose from {', '.join(t.name for t in available)}")
    return TARGETS[name]
