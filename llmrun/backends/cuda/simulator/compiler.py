"""Compiles a kernel for the CPU as a coroutine, with the GPU's instructions emulated."""

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock

from llmrun.backends.cuda.kernels.ptx import Ptx, get_access_size, pack_lanes
from llmrun.backends.cuda.program import emit_stage
from llmrun.backends.cuda.simulator.scheduler import (
    BLOCK, BLOCK_COUNT, BOUNDS, EXCHANGE, FAULT, FINISHED, FRAME, MMA_16, MMA_32, RECORD_WORDS,
    RESUME, SHARED, SHUFFLE, SUSPEND_REASON, SUSPEND_SITE, SYNC, THREAD,
)  # fmt: skip
from llmrun.compiler import (
    I8, I16, I32, I64, Kernel, Pointer, Target, Value, constant, reduce_lanes, when,
)  # fmt: skip
from llmrun.compiler.kernel import SIGNATURE
from llmrun.compiler.targets import TARGET
from llmrun.compiler.values import BUILDER, as_value, get_builder, intrinsic

GRANULE_BYTES = 16  # of device memory for each entry of the validity map
_BYTE_POINTER, _VOID, _FALSE = I8.as_pointer(), ir.VoidType(), ir.IntType(1)(0)


class _Token(ir.Type):  # type: ignore[misc]
    null = "none"

    def _to_string(self) -> str:
        return "token"


_TOKEN = _Token()
_NO_TOKEN = Value(_TOKEN(None))


class _CheckingBuilder(ir.IRBuilder):  # type: ignore[misc]
    """A `Pointer` states an alignment, which distinguishes its accesses from a `Variable`'s."""

    def load(self, pointer: Any, align: int | None = None) -> Any:
        return super().load(self.check_pointer(pointer) if align else pointer, align=align)

    def store(self, value: Any, pointer: Any, align: int | None = None) -> Any:
        return super().store(value, self.check_pointer(pointer) if align else pointer, align=align)

    def check_pointer(self, pointer: Any) -> Any:
        size, thread = I64(get_access_size(pointer.type.pointee)), self.function.args[2]
        address = self.call(
            self.module.globals["check"], [self.ptrtoint(pointer, I64), size, thread]
        )
        return self.inttoptr(address, pointer.type)


class _SimulatedPtx(Ptx):
    def __init__(self) -> None:
        """Begin the coroutine, whose frame is in its thread's record."""
        null, self._site_count = Value(_BYTE_POINTER(None)), 0
        token = intrinsic("llvm.coro.id", _TOKEN, constant(16, I32), null, null, null)
        frame = Value(get_builder().bitcast(self._get_field_pointer(FRAME), _BYTE_POINTER))
        self._handle = intrinsic("llvm.coro.begin", _BYTE_POINTER, token, frame)
        with when(intrinsic("llvm.coro.size.i64", I64) > 8 * (RECORD_WORDS - FRAME)):
            intrinsic("llvm.trap", _VOID)
        self._exit_block = get_builder().append_basic_block("leave")
        with get_builder().goto_block(self._exit_block):
            intrinsic("llvm.coro.end", _VOID, self._handle, Value(_FALSE), _NO_TOKEN)
            get_builder().ret(self._handle.raw)
        self.suspend(SYNC)

    def suspend(self, reason: int) -> None:
        self._site_count += 1
        self._store_fields(SUSPEND_REASON, as_value(reason))
        self._store_fields(SUSPEND_SITE, as_value(self._site_count))
        state = intrinsic("llvm.coro.suspend", I8, _NO_TOKEN, Value(_FALSE))
        resumed = get_builder().append_basic_block("resumed")
        get_builder().switch(state.raw, self._exit_block).add_case(I8(0), resumed)
        get_builder().position_at_end(resumed)

    def read_special_register(self, name: str) -> Value:
        return self._load_field({"tid": THREAD, "ctaid": BLOCK, "nctaid": BLOCK_COUNT}[name])

    def declare_shared_memory(self, size: int) -> Pointer:
        return Pointer.from_address(self._load_field(SHARED))

    def sync_block(self) -> None:
        self.suspend(SYNC)

    def shuffle_xor(self, word: Value, distance: int) -> Value:
        self._store_fields(EXCHANGE, word.to(I64), as_value(distance))
        self.suspend(SHUFFLE)
        return self._load_field(EXCHANGE + 2).to(I32)

    def prefetch(self, pointer: Pointer) -> None:
        get_builder().check_pointer(pointer.base)

    def dp4a(self, total: Value, left: Value, right: Value) -> Value:
        return total + reduce_lanes(left.view(I8).to(I32) * right.view(I8).to(I32), operator.add)

    def dp2a(self, total: Value, pair: Value, word: Value, high: bool) -> Value:
        low_bytes, high_bytes = word.view(I8).split(2)
        factors = high_bytes.to(I32) if high else low_bytes.zero_extend(I32)
        return total + reduce_lanes(pair.view(I16).to(I32) * factors, operator.add)

    def mma(self, left: Sequence[Value], right: Sequence[Value], start: Value) -> list[Value]:
        words = [*left, *right, right[0]]
        self._store_fields(
            EXCHANGE + 4, *(pack_lanes(pair).view(I64) for pair in zip(words[::2], words[1::2]))
        )
        self.suspend(MMA_16 if len(right) == 1 else MMA_32)
        return [start + self._load_field(EXCHANGE + index).to(I32) for index in range(4)]

    def permute(self, low: Value, high: Value, selectors: Value) -> Value:
        source_bytes = pack_lanes([low, high]).view(I8)
        return pack_lanes(
            [source_bytes.lane(selectors >> 4 * index & 7) for index in range(4)]
        ).view(I32)

    convert_float16 = Target.convert_float16

    def _get_field_pointer(self, field: int) -> Any:
        address = Value(get_builder().function.args[2]) + 8 * field
        return get_builder().inttoptr(address.raw, I64.as_pointer())

    def _load_field(self, field: int) -> Value:
        return Value(get_builder().load(self._get_field_pointer(field)))

    def _store_fields(self, first: int, *words: Value) -> None:
        for field, word in enumerate(words, first):
            get_builder().store(word.raw, self._get_field_pointer(field))


def _begin_function(
    module: Any, name: str, result: Any, builder_type: Any = ir.IRBuilder
) -> list[Value]:
    function = ir.Function(module, ir.FunctionType(result, SIGNATURE.args), name)
    BUILDER.set(builder_type(function.append_basic_block("entry")))
    return [Value(argument) for argument in function.args]


def _define_check(module: Any) -> None:
    """`check` returns a valid address unchanged. It records and replaces an invalid one."""
    address, size, thread = _begin_function(module, "check", I64)
    get_builder().function.attributes.add("noinline")
    record = Pointer.from_address(thread, I64)
    first, length, valid = (Pointer.from_address(record[BOUNDS], I64)[index] for index in range(3))
    offset = address - first
    with when((offset >= 0) & (offset < length) & (address & size - 1).equals(0)):
        allocated = Pointer.from_address(valid)[offset // GRANULE_BYTES] > 0
        with when(allocated):
            get_builder().ret(address.raw)
    record[FAULT] = address + (address.equals(0)).to(I64)
    get_builder().ret(first.raw)


def _define_thread(module: Any, kernel: Kernel) -> None:
    stage, _, _ = _begin_function(module, "thread", _BYTE_POINTER, _CheckingBuilder)
    set.add(get_builder().function.attributes, "presplitcoroutine")
    TARGET.set(gpu := _SimulatedPtx())
    emit_stage([kernel], stage)
    gpu.suspend(FINISHED)
    get_builder().unreachable()


def _define_entry(module: Any) -> None:
    stage, action, thread = _begin_function(module, "entry", _VOID)
    with get_builder().if_else(action.equals(RESUME).raw) as (resume, start):
        with resume:
            intrinsic(
                "llvm.coro.resume", _VOID, Value(Pointer.from_address(thread + 8 * FRAME).base)
            )
        with start:
            get_builder().call(module.globals["thread"], [stage.raw, action.raw, thread.raw])
    get_builder().ret_void()


@cache
@global_compiler_lock
def compile_thread(kernel: Kernel) -> tuple[int, Any]:
    """Return the address of a function that starts or resumes a thread, and its owning engine."""
    module = ir.Module()
    _define_check(module)
    _define_thread(module, kernel)
    _define_entry(module)

    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=0, jit=True
    )
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(0))
    passes.getModulePassManager().run(parsed, passes)  # includes coroutine splitting
    engine = binding.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return engine.get_function_address("entry"), engine
