"""Rewrites of a graph into the ops that backends have kernels for. No pass changes a result."""

from collections import defaultdict
from dataclasses import replace

from llmrun.core.config import NO_ROPE, RopeConfig
from llmrun.graph.buffers import Buffer, DType, HeadShape, RowScope
from llmrun.graph.graph import Graph
from llmrun.graph.ops import (
    Add,
    Attention,
    KVCacheWrite,
    MatMul,
    Op,
    Quantize,
    RMSNorm,
    Rope,
    RopeKVCacheWrite,
    SelectOutputRows,
)


def optimize(graph: Graph) -> Graph:
    for rewrite in (fuse_rope_and_cache, select_output_rows, fuse_residuals, quantize_inputs):
        graph = rewrite(graph)
    return graph


class _DataFlow:
    def __init__(self, graph: Graph) -> None:
        self.producers = {buffer: op for op in graph.ops for buffer in op.outputs}
        self.consumers: dict[Buffer, list[Op | None]] = defaultdict(list)
        for op in graph.ops:
            for buffer in op.inputs:
                self.consumers[buffer].append(op)
        for buffer in graph.outputs.values():
            self.consumers[buffer].append(None)  # the graph's caller

    def find_fusible_producer[T: Op](self, buffer: Buffer, op_type: type[T]) -> T | None:
        """Return the producer of `buffer`, if it is an `op_type` and has a single consumer."""
        producer = self.producers[buffer]
        is_fusible = isinstance(producer, op_type) and len(self.consumers[buffer]) == 1
        return producer if is_fusible else None  # type: ignore[return-value]


def _substitute(graph: Graph, substitutes: dict[Op, list[Op]]) -> Graph:
    return replace(graph, ops=tuple(new for op in graph.ops for new in substitutes.get(op, [op])))


def fuse_rope_and_cache(graph: Graph) -> Graph:
    """Merge the head norms, RoPE and cache write that feed each `Attention` into one op."""
    flow, substitutes = _DataFlow(graph), dict[Op, list[Op]]()
    writes = {op.cache: op for op in graph.ops if isinstance(op, KVCacheWrite)}

    def absorb_producers(x: Buffer, head_dim: int) -> tuple[Buffer, RMSNorm | None, RopeConfig]:
        if rope := flow.find_fusible_producer(x, Rope):
            x, substitutes[rope] = rope.x, []
        norm = flow.find_fusible_producer(x, RMSNorm)
        if norm and norm.head_dim == norm.weight.column_count == head_dim:
            x, substitutes[norm] = norm.x, []
        else:
            norm = None
        return x, norm, rope.config if rope else NO_ROPE

    for op in graph.ops:
        if not isinstance(op, Attention):
            continue
        cache, key, value, key_norm = op.cache, None, None, None
        query, query_norm, rope = absorb_producers(op.query, cache.head_dim)
        if write := writes.pop(cache, None):
            key, key_norm, key_rope = absorb_producers(write.key, cache.head_dim)
            value, substitutes[write] = write.value, []
            if key_rope != rope or (query_norm and key_norm and query_norm.eps != key_norm.eps):
                raise ValueError(f"{op.location}: query and key must share their RoPE and eps")
        queries_per_kv_head = query.width // (cache.kv_head_count * cache.head_dim)
        heads = HeadShape(cache.kv_head_count, queries_per_kv_head, cache.head_dim)
        rotated = Buffer("query", query.width, DType.QUERY, heads=heads)
        norm = query_norm or key_norm
        fused = RopeKVCacheWrite(
            query, key, value, query_norm.weight if query_norm else None,
            key_norm.weight if key_norm else None, norm.eps if norm else 0.0, rope, op.scale,
            cache, rotated, location=op.location,
        )  # fmt: skip
        substitutes[op] = [fused, replace(op, query=rotated)]
    return _substitute(graph, substitutes)


def select_output_rows(graph: Graph) -> Graph:
    """After the last cache write, compute only the rows that need an output."""
    split = 1 + max((index for index, op in enumerate(graph.ops) if op.writes_cache), default=0)
    head, tail = graph.ops[:split], replace(graph, ops=graph.ops[split:])
    produced = [buffer for op in tail.ops for buffer in op.outputs]
    selected = {buffer: replace(buffer, scope=RowScope.OUTPUT) for buffer in produced}
    selections = []
    for buffer in (*(buffer for op in tail.ops for buffer in op.inputs), *graph.outputs.values()):
        if buffer not in selected and buffer.dtype is not DType.QUERY:  # attention gathers its own
            selected[buffer] = out = replace(buffer, scope=RowScope.OUTPUT)
            selections.append(SelectOutputRows(buffer, out, location=head[-1].location))
    tail = tail.replace_buffers(selected)
    return replace(tail, ops=(*head, *selections, *tail.ops))


def fuse_residuals(graph: Graph) -> Graph:
    """Fold `x + matmul(...)` and `x + rms_norm(...)` into the op that computes the branch."""
    flow, substitutes = _DataFlow(graph), dict[Op, list[Op]]()
    for op in graph.ops:
        if not isinstance(op, Add):
            continue
        norm = flow.find_fusible_producer(op.y, RMSNorm)
        if norm and norm.head_dim == norm.x.width:
            substitutes |= {norm: [], op: [replace(norm, out=op.out, residual=op.x)]}
        matmul = flow.find_fusible_producer(op.y, MatMul)
        if matmul and len(matmul.outs) == 1 and flow.consumers[op.x][-1] is op:  # x is overwritten
            substitutes |= {matmul: [], op: [replace(matmul, outs=(op.out,), residual=op.x)]}
    return _substitute(graph, substitutes)


def quantize_inputs(graph: Graph) -> Graph:
    """Give each matmul an int8 input, from its producer if possible and else from `Quantize`."""
    flow, converted = _DataFlow(graph), dict[Buffer, Buffer]()
    ops: list[Op] = []
    for op in graph.ops:
        if op.reads_int8:
            op = replace(op, x=converted[op.inputs[0]])  # type: ignore[call-arg]
        conversions: list[Op] = []
        for out in op.outputs:
            consumers = flow.consumers[out]
            int8_consumers = {c for c in consumers if c and c.reads_int8 and c.inputs[0] is out}
            if not int8_consumers:
                continue
            converted[out] = replace(out, dtype=DType.INT8)
            if op.can_write_int8 and len(int8_consumers) == len(consumers):
                op = op.replace_buffers({out: converted[out]})
            else:
                conversions.append(Quantize(out, converted[out], location=op.location))
        ops += op, *conversions
    return replace(graph, ops=tuple(ops))
