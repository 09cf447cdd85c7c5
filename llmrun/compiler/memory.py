"""Typed pointers. They check no bounds: each lowering must bind arrays that are large enough."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from llmrun.compiler.control import loop
from llmrun.compiler.values import (
    I8, I32, Operand, Type, Value, as_value, constant, get_builder, get_byte_size, intrinsic,
    make_type,
)  # fmt: skip

CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class Pointer:
    """An element of an array whose rows lie `stride` bytes apart."""

    base: Any  # an LLVM pointer to bytes
    element: Type
    stride: Operand = 0

    @staticmethod
    def from_address(address: Value, element: Type = I8, stride: Operand = 0) -> "Pointer":
        return Pointer(get_builder().inttoptr(address.raw, I8.as_pointer()), element, stride)

    @property
    def address(self) -> Value:
        return Value(get_builder().ptrtoint(self.base, ir.IntType(64)))

    @property
    def is_not_null(self) -> Value:
        """False for an array that was bound as None."""
        return self.address > 0

    def _add_bytes(self, size: Operand) -> "Pointer":
        return replace(self, base=get_builder().gep(self.base, [as_value(size).raw]))

    def __add__(self, count: Operand) -> "Pointer":
        return self._add_bytes(count * get_byte_size(self.element))

    def row(self, index: Operand) -> "Pointer":
        return self._add_bytes(self.stride * index)

    def view(self, element: Type, row_length: Operand = 0) -> "Pointer":
        return Pointer(self.base, element, row_length * get_byte_size(element))

    def load(self, index: Operand, lane_count: int) -> Value:
        pointer_type = make_type(self.element, lane_count).as_pointer()
        source = get_builder().bitcast((self + index).base, pointer_type)
        return Value(get_builder().load(source, align=1))

    def __getitem__(self, index: Operand) -> Value:
        return self.load(index, 1)

    def __setitem__(self, index: Operand, value: Value) -> None:
        """Store a scalar, or all the lanes of a vector from `index` on."""
        if value.element != self.element:
            raise TypeError(f"cannot store {value.element} in an array of {self.element}")
        target = get_builder().bitcast((self + index).base, value.raw.type.as_pointer())
        get_builder().store(value.raw, target, align=1)

    def store_strided(self, step: int, value: Value) -> None:
        """Store the lanes `step` elements apart, and leave what lies between them untouched."""
        for lane in range(value.lane_count):
            self[lane * step] = value.lane(lane)

    def load_record[R](self, index: Operand, record_type: Callable[..., R]) -> R:
        """Load one row of a table as a named tuple."""
        row, field_count = self.row(index), len(record_type._fields)  # type: ignore[attr-defined]
        return record_type(*(row[field] for field in range(field_count)))

    def prefetch(self, count: Operand = 1, locality: int = 3, write: bool = False) -> None:
        """Prefetch `count` elements. The address need not be mapped.

        `write` also requests exclusive ownership, which stores would obtain one line at a time.
        """
        size = count * get_byte_size(self.element)
        hints = [constant(hint, I32) for hint in (int(write), locality, 1)]  # 1 is for data
        for offset in (
            loop(0, size, CACHE_LINE_BYTES)
            if isinstance(size, Value)
            else range(0, int(size), CACHE_LINE_BYTES)
        ):
            intrinsic(
                "llvm.prefetch.p0", ir.VoidType(), Value(self._add_bytes(offset).base), *hints
            )
