"""The GPU as a target: the PTX instructions that kernels emit explicitly."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from llmrun.compiler import F32, I8, I32, I64, Pointer, Target, Value, constant
from llmrun.compiler.values import Type, get_builder, intrinsic, get_byte_size

_GLOBAL, _SHARED = 1, 3  # address spaces
_BUTTERFLY = 3  # a shuffle mode
_REGISTER_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "float": "f"}


def unpack_lanes(value: Value) -> list[Value]:
    return [value] if value.lane_count == 1 else value.split(1)


def pack_lanes(parts: Sequence[Value]) -> Value:
    """The inverse of `unpack_lanes`. A thread's vector is a few registers."""
    vector = parts[0].splat(len(parts))
    for index, part in enumerate(parts[1:], 1):
        vector = Value(get_builder().insert_element(vector.raw, part.raw, I32(index)))
    return vector


def get_access_size(value_type: Type) -> int:
    element_type = getattr(value_type, "element", value_type)
    return get_byte_size(element_type) * int(getattr(value_type, "count", 1))


def _emit_assembly(text: str, result: Type, *operands: Value, attribute: str = "readnone") -> Value:
    outputs = [] if result == ir.VoidType() else getattr(result, "elements", [result])
    inputs = [operand.raw.type for operand in operands]
    constraints = [f"={_REGISTER_CONSTRAINTS[str(value_type)]}" for value_type in outputs]
    constraints += [_REGISTER_CONSTRAINTS[str(value_type)] for value_type in inputs]
    code = ir.InlineAsm(
        ir.FunctionType(result, inputs), text, ",".join(constraints), attribute != "readnone"
    )
    return Value(
        get_builder().call(code, [operand.raw for operand in operands], attrs=(attribute,))
    )


def _make_rounded_op(name: str) -> Any:
    """Both NVVM and ptxas fuse a multiply with an add, unless these state their rounding."""

    def emit(self: Any, left: Any, right: Any) -> Any:
        pairs = zip(unpack_lanes(Value(left)), unpack_lanes(Value(right)))
        return pack_lanes(
            [_emit_assembly(f"{name}.rn.f32 $0, $1, $2;", F32, *pair) for pair in pairs]
        ).raw

    return emit


class PtxBuilder(ir.IRBuilder):  # type: ignore[misc]
    """Emits explicitly rounded float arithmetic and naturally aligned global accesses."""

    fadd, fsub, fmul, fdiv = map(_make_rounded_op, ("add", "sub", "mul", "div"))

    # The DSL declares accesses as unaligned, which a GPU would perform byte by byte.
    def load(self, pointer: Any, align: int | None = None) -> Any:
        return super().load(pointer, align=align and get_access_size(pointer.type.pointee))

    def store(self, value: Any, pointer: Any, align: int | None = None) -> Any:
        return super().store(value, pointer, align=align and get_access_size(value.type))

    def inttoptr(self, address: Any, value_type: Type) -> Any:
        return self.addrspacecast(super().inttoptr(address, I8.as_pointer(_GLOBAL)), value_type)


class Ptx(Target):
    """Compute capability 8.0 and later. The simulator overrides each of these methods."""

    name = "ptx"

    def read_special_register(self, name: str) -> Value:
        """`tid` is the thread index, `ctaid` the block index and `nctaid` the block count."""
        # Without a side effect, NVVM hoists its users out of the stage loop and spills them.
        return _emit_assembly(f"mov.u32 $0, %{name}.x;", I32, attribute="nounwind").zero_extend(I64)

    def declare_shared_memory(self, size: int) -> Pointer:
        memory = ir.GlobalVariable(get_builder().module, ir.ArrayType(I8, size), "scratch", _SHARED)
        memory.initializer = ir.Constant(memory.value_type, ir.Undefined)
        memory.align, memory.linkage = 16, "internal"
        start = get_builder().bitcast(memory, I8.as_pointer(_SHARED))
        return Pointer(get_builder().addrspacecast(start, I8.as_pointer()), I8)

    def sync_block(self) -> None:
        intrinsic("llvm.nvvm.barrier0", ir.VoidType())

    def shuffle_xor(self, word: Value, distance: int) -> Value:
        """Return the `word` of lane `lane_id ^ distance`. All lanes must participate."""
        member_mask, mode, lane_mask, max_lane = (
            constant(n, I32) for n in (-1, _BUTTERFLY, distance, 31)
        )
        result = ir.LiteralStructType([I32, ir.IntType(1)])
        pair = intrinsic(
            "llvm.nvvm.shfl.sync.i32", result, member_mask, mode, word, lane_mask, max_lane
        )
        return Value(get_builder().extract_value(pair.raw, 0))

    def prefetch(self, pointer: Pointer) -> None:
        """Start to fetch a line into the L2 cache."""
        _emit_assembly("prefetch.L2 [$0];", ir.VoidType(), pointer.address, attribute="nounwind")

    def dp4a(self, total: Value, left: Value, right: Value) -> Value:
        """Add the four products of two words' signed bytes."""
        return _emit_assembly("dp4a.s32.s32 $0, $1, $2, $3;", I32, left, right, total)

    def dp2a(self, total: Value, pair: Value, word: Value, high: bool) -> Value:
        """Add two int16 times a word's low two bytes, unsigned, or its high two, signed."""
        modifiers = "hi.s32.s32" if high else "lo.s32.u32"
        return _emit_assembly(f"dp2a.{modifiers} $0, $1, $2, $3;", I32, pair, word, total)

    def mma(self, left: Sequence[Value], right: Sequence[Value], start: Value) -> list[Value]:
        """start + left @ right.T on int8, by the whole warp: 16 rows, 8 rows and 16 or 32 columns.

        With `row, quarter = divmod(lane, 4)`, a lane supplies word `quarter` of each 16 columns: of
        `row` and `row + 8` on the left, and of `row` on the right. It receives columns
        `2 * quarter` and the next of the result's `row`, and then those of `row + 8`.
        """
        placeholders = (f"${number}" for number in range(14))
        operands = ["{" + ", ".join(next(placeholders) for _ in range(count)) + "}"
                    for count in (4, len(left), len(right), 4)]  # fmt: skip
        name = f"mma.sync.aligned.m16n8k{16 * len(right)}.row.col.s32.s8.s8.s32"
        text, result = f"{name} {', '.join(operands)};", ir.LiteralStructType([I32] * 4)
        sums = _emit_assembly(text, result, *left, *right, *[start] * 4, attribute="convergent")
        return [Value(get_builder().extract_value(sums.raw, index)) for index in range(4)]

    def permute(self, low: Value, high: Value, selectors: Value) -> Value:
        """Select four of eight bytes by the low four nibbles of `selectors`, each under 8."""
        return _emit_assembly("prmt.b32 $0, $1, $2, $3;", I32, low, high, selectors)

    def convert_float16(self, halves: Value) -> Value:
        return pack_lanes(
            [_emit_assembly("cvt.f32.f16 $0, $1;", F32, half) for half in unpack_lanes(halves)]
        )

    def lookup_bytes(self, table: tuple[int, ...], quants: Value) -> Value:
        words = [int.from_bytes(table[i : i + 4], "little", signed=True) for i in (0, 4, 8, 12)]
        first, second, third, fourth = (constant(word, I32) for word in words)

        def lookup_word(word: Value) -> Value:
            pairs = (word | word >> 4) & 0x00FF00FF
            nibbles = pairs | pairs >> 8
            low = self.permute(first, second, nibbles & 0x7777)
            high = self.permute(third, fourth, nibbles & 0x7777)
            return self.permute(low, high, nibbles >> 1 & 0x4444 | 0x3210)

        return pack_lanes([lookup_word(word) for word in unpack_lanes(quants)])
