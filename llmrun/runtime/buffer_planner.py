"""Assigns storage to buffers. Those of one shape share it if their lifetimes do not overlap."""

from collections import defaultdict

from llmrun.graph.buffers import Buffer
from llmrun.graph.graph import Graph


def plan_buffers(graph: Graph) -> dict[Buffer, Buffer]:
    """Map each buffer that is not a view to the first buffer that uses the same storage."""
    owners: dict[Buffer, Buffer] = {}
    free_owners: dict[object, list[Buffer]] = defaultdict(list)
    last_uses = graph.last_uses
    for index, op in enumerate(graph.ops):
        overwritten = op.in_place_input and op.in_place_input.base
        if overwritten:
            if last_uses[overwritten] > index:
                raise ValueError(f"{op.location}: {overwritten.name} is read after its overwrite")
            owners[op.outputs[0].base] = owners[overwritten]
        for buffer in (output.base for output in op.outputs):
            if buffer not in owners:
                candidates = free_owners[_get_layout(buffer)]
                owners[buffer] = candidates.pop() if candidates else buffer
        for buffer in dict.fromkeys(used.base for used in reversed(op.inputs + op.outputs)):
            if last_uses[buffer] == index and buffer is not overwritten:
                free_owners[_get_layout(buffer)].append(owners[buffer])
    return owners


def _get_layout(buffer: Buffer) -> object:
    return buffer.width, buffer.dtype, buffer.heads
