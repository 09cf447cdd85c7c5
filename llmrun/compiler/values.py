"""Scalars and vectors whose operators emit LLVM instructions."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

Type = Any  # an llvmlite type
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()

BUILDER: ContextVar[Any] = ContextVar("builder")


def get_builder() -> Any:
    """Return the IR builder of the kernel that is being compiled."""
    return BUILDER.get()


def get_byte_size(element: Type) -> int:
    return int({F16: 16, F32: 32}.get(element) or element.width) // 8


def make_type(element: Type, lane_count: int) -> Type:
    return element if lane_count == 1 else ir.VectorType(element, lane_count)


def _define_arithmetic(on_floats: str, on_integers: str) -> Callable[["Value", "Operand"], "Value"]:
    def apply(self: "Value", other: "Operand") -> "Value":
        emit = getattr(get_builder(), on_floats if self.element == F32 else on_integers)
        return Value(emit(*(value.raw for value in broadcast(self, other))))

    return apply


def _define_comparison(symbol: str) -> Callable[["Value", "Operand"], "Value"]:
    def apply(self: "Value", other: "Operand") -> "Value":
        emit = get_builder().fcmp_ordered if self.element == F32 else get_builder().icmp_signed
        return Value(emit(symbol, *(value.raw for value in broadcast(self, other))))

    return apply


class Value:
    """A scalar or a vector. As in numpy, a scalar broadcasts to the lanes of a vector."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self.element: Type = getattr(raw.type, "element", raw.type)
        self.lane_count: int = getattr(raw.type, "count", 1)

    __add__ = __radd__ = _define_arithmetic("fadd", "add")
    __mul__ = __rmul__ = _define_arithmetic("fmul", "mul")
    __sub__ = _define_arithmetic("fsub", "sub")
    __truediv__ = _define_arithmetic("fdiv", "")
    __floordiv__ = _define_arithmetic("", "udiv")  # operands are never negative
    __mod__ = _define_arithmetic("", "urem")
    __and__ = _define_arithmetic("", "and_")
    __or__ = _define_arithmetic("", "or_")
    __xor__ = _define_arithmetic("", "xor")
    __lshift__ = _define_arithmetic("", "shl")
    __rshift__ = _define_arithmetic("", "ashr")
    __lt__, __le__, __gt__, __ge__ = map(_define_comparison, ("<", "<=", ">", ">="))
    equals = _define_comparison("==")

    def __rsub__(self, other: float) -> "Value":
        return constant(other, self.element) - self

    def __rtruediv__(self, other: float) -> "Value":
        return constant(other, self.element) / self

    def __bool__(self) -> bool:
        raise TypeError(
            "a run-time value has no truth value at compile time: use `when` or `where`"
        )

    def to(self, element: Type) -> "Value":
        """Convert signed numbers to another type. Integers are truncated."""
        if element == F32:
            instruction = "fpext" if self.element == F16 else "sitofp"
        else:
            instruction = "sext" if element.width > self.element.width else "trunc"
        convert = getattr(get_builder(), instruction)
        return Value(convert(self.raw, make_type(element, self.lane_count)))

    def zero_extend(self, element: Type) -> "Value":
        return Value(get_builder().zext(self.raw, make_type(element, self.lane_count)))

    def view(self, element: Type) -> "Value":
        """Reinterpret the bits as another type."""
        lane_count = self.lane_count * get_byte_size(self.element) // get_byte_size(element)
        return Value(get_builder().bitcast(self.raw, make_type(element, lane_count)))

    def splat(self, lane_count: int) -> "Value":
        if self.lane_count == lane_count:
            return self
        empty = ir.Constant(make_type(self.element, lane_count), ir.Undefined)
        first_lane = Value(get_builder().insert_element(empty, self.raw, I32(0)))
        return first_lane.shuffle([0] * lane_count)

    def shuffle(self, indices: Iterable[int], following: "Value | None" = None) -> "Value":
        """Select lanes of the concatenation of this vector and `following`."""
        order = list(indices)
        if len(order) == 1:
            return self.lane(order[0])
        other = self if following is None else following
        return Value(get_builder().shuffle_vector(self.raw, other.raw, constant(order, I32).raw))

    def lane(self, index: "Operand") -> "Value":
        return Value(get_builder().extract_element(self.raw, as_value(index).raw))

    def split(self, lane_count: int) -> list["Value"]:
        return [
            self.shuffle(range(i, i + lane_count)) for i in range(0, self.lane_count, lane_count)
        ]


Operand = Value | int | float


def constant(number: float | Sequence[float], element: Type, lane_count: int = 1) -> Value:
    numbers = list(number) if isinstance(number, Sequence) else [number] * lane_count
    llvm_type = make_type(element, len(numbers))
    return Value(ir.Constant(llvm_type, numbers if len(numbers) > 1 else numbers[0]))


def as_value(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else constant(operand, I64)


def broadcast(*operands: Operand) -> list[Value]:
    """Convert the operands to values of one type and lane count."""
    widest = max((o for o in operands if isinstance(o, Value)), key=lambda value: value.lane_count)
    return [
        o.splat(widest.lane_count)
        if isinstance(o, Value)
        else constant(o, widest.element, widest.lane_count)
        for o in operands
    ]


def concatenate(parts: Sequence[Value]) -> Value:
    """The inverse of `Value.split`."""
    if len(parts) == 1:
        return parts[0]
    low, high = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lane_count), high)


def intrinsic(name: str, result: Type, *arguments: Value) -> Value:
    module = get_builder().module
    signature = ir.FunctionType(result, [argument.raw.type for argument in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(get_builder().call(function, [argument.raw for argument in arguments]))


def _call_float_intrinsic(name: str, *operands: Operand) -> Value:
    values = broadcast(*operands)
    suffix = "f32" if values[0].lane_count == 1 else f"v{values[0].lane_count}f32"
    return intrinsic(f"llvm.{name}.{suffix}", values[0].raw.type, *values)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once."""
    return _call_float_intrinsic("fma", a, b, c)


def sqrt(x: Value) -> Value:
    return _call_float_intrinsic("sqrt", x)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    values = broadcast(if_true, if_false)
    values = [value.splat(max(value.lane_count, condition.lane_count)) for value in values]
    return Value(get_builder().select(condition.raw, *(value.raw for value in values)))


def maximum(a: Value, b: Operand) -> Value:
    return where(a > b, a, b)


def minimum(a: Value, b: Operand) -> Value:
    return where(a < b, a, b)


def reduce_lanes(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce the lanes to a scalar, by recursive halving, in the same order on every target."""
    while value.lane_count > 1:
        value = combine(*value.split(value.lane_count // 2))
    return value
