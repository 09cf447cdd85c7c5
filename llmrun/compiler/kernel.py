"""Kernels: Python functions that emit code, and how arguments reach the code they emit.

Every compiled kernel is the C function `void(int64 *arguments, int64 item, char *scratch)`, so a
backend can run any of them from a table of addresses.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, get_args

import numpy as np
from llvmlite import ir

from llmrun.compiler.control import allocate_stack_slot
from llmrun.compiler.memory import Pointer
from llmrun.compiler.targets import TARGET, Target
from llmrun.compiler.values import BUILDER, F32, I8, I16, I32, I64, Value, as_value, get_builder

Int = Annotated[Value, I64, np.int64]
Float = Annotated[Value, F32, np.float32]
Bytes = Annotated[Pointer, I8, np.uint8]
Shorts = Annotated[Pointer, I16, np.int16]
Ints = Annotated[Pointer, I32, np.int32]
Longs = Annotated[Pointer, I64, np.int64]
Floats = Annotated[Pointer, F32, np.float32]

SIGNATURE = ir.FunctionType(ir.VoidType(), [I64, I64, I64])


@dataclass(frozen=True)
class Kernel:
    """Parameters named `item` and `scratch` come from the caller; `variant` is a constant.

    The rest are packed into 64-bit words: one for a number, two (address, stride) for an array.
    """

    emit: Callable[..., None]
    variant: Any = None

    def specialize(self, variant: Any) -> "Kernel":
        """Return this kernel with a compile-time constant, which `format_variant` can name."""
        return replace(self, variant=variant)

    @property
    def name(self) -> str:
        return format_variant((self.emit.__name__, self.variant))

    def pack(self, **arguments: Any) -> list[int]:
        """Return the argument words. The caller keeps the numpy or device arrays alive."""
        words: list[int] = []
        for name, (kind, _, dtype) in _get_parameters(self.emit).items():
            value = arguments.pop(name)
            if kind is Value:
                words.append(
                    int(np.float32(value).view(np.int32) if dtype is np.float32 else value)
                )
            elif value is None:
                words += 0, 0
            elif value.dtype != dtype:
                raise TypeError(f"{self.name}: {name} must be {dtype.__name__}, got {value.dtype}")
            elif not isinstance(value, np.ndarray):
                words += value.address, value.stride
            elif value.size and value.strides[-1] != value.itemsize:
                raise TypeError(f"{self.name}: the rows of {name} must be contiguous")
            else:
                words += value.ctypes.data, value.strides[0]
        if arguments:
            raise TypeError(f"{self.name} has no parameter {', '.join(arguments)}")
        return words

    def call(self, address: Value, **arguments: Any) -> None:
        """From inside another kernel, call the variant that was compiled to `address`."""
        words: list[Value] = []
        for name, (kind, _, _) in _get_parameters(self.emit).items():
            value = arguments[name]
            words += [value] if kind is Value else [value.address, as_value(value.stride)]
        packed = Pointer(
            get_builder().bitcast(allocate_stack_slot(I64, len(words)), I8.as_pointer()), I64
        )
        for index, word in enumerate(words):
            packed[index] = word
        function = get_builder().inttoptr(address.raw, SIGNATURE.as_pointer())
        get_builder().call(function, [packed.address.raw, I64(0), I64(0)])

    def define(self, module: Any, target: Target, cpu: str) -> Any:
        """Add this kernel to an LLVM module, to run on any `cpu` with the target's features."""
        function = ir.Function(module, SIGNATURE, f"llmrun_{self.name}_{target.name}")
        features = ",".join(f"+{feature}" for feature in (*target.features, *target.tuning))
        settings = {"target-cpu": cpu, "tune-cpu": "generic", "target-features": features}
        # llvmlite's own `add` rejects attributes that it does not know.
        set.update(function.attributes, (f'"{key}"="{text}"' for key, text in settings.items()))
        function.attributes.add("noinline")  # a caller's features must not leak in
        BUILDER.set(ir.IRBuilder(function.append_basic_block("entry")))
        TARGET.set(target)
        self.emit(**self.unpack(*map(Value, function.args)))
        get_builder().ret_void()
        return function

    def unpack(self, words_address: Value, item: Value, scratch: Value) -> dict[str, Any]:
        words, index = Pointer.from_address(words_address, I64), 0
        arguments = {
            "item": item,
            "scratch": Pointer.from_address(scratch),
            "variant": self.variant,
        }
        for name, (kind, element, _) in _get_parameters(self.emit).items():
            if kind is Value:
                arguments[name] = (words + index).view(element)[0]
            else:
                arguments[name] = Pointer.from_address(
                    words[index], element, stride=words[index + 1]
                )
            index += 1 if kind is Value else 2
        return {name: arguments[name] for name in inspect.signature(self.emit).parameters}


def format_variant(variant: Any) -> str:
    """Name a value by its `name`, its items if it is a tuple, or itself. None is omitted."""
    if type(variant) is tuple:
        return "_".join(format_variant(item) for item in variant if item is not None)
    return str(getattr(variant, "name", variant))


@cache
def _get_parameters(emit: Callable[..., None]) -> dict[str, tuple[Any, ...]]:
    """Return the (Python type, LLVM type, dtype) of each parameter that is packed into words."""
    implicit = "item", "scratch", "variant", "return"
    return {name: get_args(t) for name, t in emit.__annotations__.items() if name not in implicit}


def kernel(emit: Callable[..., None]) -> Kernel:
    return Kernel(emit)
