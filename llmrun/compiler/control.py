"""Run-time loops and branches."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir

from llmrun.compiler.values import Operand, Type, Value, as_value, get_builder


def allocate_stack_slot(llvm_type: Type, count: int = 1) -> Any:
    with get_builder().goto_entry_block():
        return get_builder().alloca(llvm_type, count)


class Variable:
    """A value that a run-time loop carries. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._slot = allocate_stack_slot(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(get_builder().load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        get_builder().store(new.raw, self._slot)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """Like `range`, but the body is emitted once, exactly as written, and repeats at run time."""
    builder = get_builder()
    test, body, after = (builder.append_basic_block(name) for name in ("test", "body", "after"))
    index = Variable(as_value(start))
    builder.branch(test)
    builder.position_at_end(test)
    current = index.value
    builder.cbranch((current < stop).raw, body, after)
    builder.position_at_end(body)
    yield current
    index.value = current + step
    builder.branch(test).set_metadata("llvm.loop", _create_loop_metadata(builder.module))
    builder.position_at_end(after)


def _create_loop_metadata(module: Any) -> Any:
    """Disable unrolling and vectorization. LLVM requires the node's first operand to be itself."""
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.disable_nonforced")])
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, hint)
    return node


def when(condition: Value) -> AbstractContextManager[Any]:
    block: AbstractContextManager[Any] = get_builder().if_then(condition.raw)
    return block


def switch(value: Value, options: Iterable[int]) -> Iterator[int]:
    """Emit the body once for each option, as a Python int. The one that equals `value` runs."""
    for option in options:
        with when(value.equals(option)):
            yield option
