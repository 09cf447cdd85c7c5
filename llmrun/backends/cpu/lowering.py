"""The lowerings of the ops that have kernels of their own on the CPU."""

import math
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmrun.backends.cpu.kernels import attention, experts, matmul, rope
from llmrun.backends.cpu.kernels.activations import TILE_BYTES, TILE_SIZE
from llmrun.compiler.jit import compile_kernel
from llmrun.compiler.targets import TARGETS
from llmrun.core.quant_types import GROUP_SIZE
from llmrun.graph import ops
from llmrun.graph.buffers import DType
from llmrun.graph.caches import KVCache
from llmrun.graph.graph import Graph
from llmrun.runtime.batch_metadata import build_expert_bound
from llmrun.runtime.device import DeviceArray
from llmrun.runtime.kernels.attention import pad_head_dim
from llmrun.runtime.kernels.row_access import RowVariant
from llmrun.runtime.lowering import (
    Arguments,
    LoweringRegistry,
    bind_attention,
    bind_rope_and_cache,
    build_panel_table,
    describe_expert_matrix,
    get_heads,
    get_rows,
    make_missing_kernel_error,
)
from llmrun.runtime.shared_lowerings import SHARED_LOWERINGS
from llmrun.runtime.stages import ALL_ROWS, Stage
from llmrun.runtime.weight_loader import get_quant_type
from llmrun.runtime.workspace import Workspace

_ROWS_PER_TASK, _ATTENTION_SLICE_ROWS = 96, 43 * TILE_SIZE
_ATTENTION_SCRATCH_FLOATS = 1 << 13  # scores and weights of a tile of queries

CPU_LOWERINGS = LoweringRegistry(SHARED_LOWERINGS)


def compute_worker_scratch_bytes(graph: Graph, max_batch_tokens: int) -> int:
    """Return the largest scratch size of any kernel: gated matmul, attention or its merge."""
    caches = (cache for op in graph.ops for cache in op.caches)
    head_dim = max((cache.head_dim for cache in caches if isinstance(cache, KVCache)), default=0)
    merged_heads = (GROUP_SIZE + 1) * pad_head_dim(head_dim)
    return 4 * max(max_batch_tokens * 2 * GROUP_SIZE, _ATTENTION_SCRATCH_FLOATS, merged_heads)


@CPU_LOWERINGS.register(ops.MatMul, ops.HeadMatMul)
def lower_matmul(op: ops.MatMul, workspace: Workspace) -> Iterator[Stage]:
    tables = [_build_table(workspace, a, workspace[b]) for a, b in zip(op.linears, op.outs)]
    panels, rows = np.concatenate(tables), get_rows(workspace, op.scope)
    arguments = dict(
        panels=panels, x=workspace[op.x], rows=rows, accumulate=op.residual is not None,
        group_count=-(-op.linears[0].weight.column_count // GROUP_SIZE),
    )  # fmt: skip
    weights = workspace.weights.panels[op.linears[0].weight]
    yield Stage(matmul.matmul, len(panels), ALL_ROWS, rows, arguments, weights)


@CPU_LOWERINGS.register(ops.GatedMatMul)
def lower_gated_matmul(op: ops.GatedMatMul, workspace: Workspace) -> Iterator[Stage]:
    if op.out.dtype is not DType.INT8:
        raise make_missing_kernel_error(op, workspace, "with a float32 output")
    gate_panels, rows = _build_table(workspace, op.gate), get_rows(workspace, op.scope)
    arguments = dict(
        gate_panels=gate_panels, up_panels=_build_table(workspace, op.up), x=workspace[op.x],
        rows=rows, group_count=-(-op.x.width // GROUP_SIZE), out=workspace[op.out],
    )  # fmt: skip
    kernel = matmul.gated_matmul.specialize(op.activation)
    weights = workspace.weights.panels[op.gate.weight]
    yield Stage(kernel, len(gate_panels), ALL_ROWS, rows, arguments, weights)


@CPU_LOWERINGS.register(ops.RopeKVCacheWrite)
def lower_rope_and_cache(op: ops.RopeKVCacheWrite, workspace: Workspace) -> Iterator[Stage]:
    arguments = bind_rope_and_cache(op, workspace)
    yield Stage(
        rope.rope_and_cache, op.cache.kv_head_count, TILE_SIZE, arguments["rows"], arguments
    )


@CPU_LOWERINGS.register(ops.Attention)
def lower_attention(op: ops.Attention, workspace: Workspace) -> Iterator[Stage]:
    kv_head_count, queries_per_kv_head, head_dim = get_heads(op.query)
    heads_per_item = GROUP_SIZE // math.gcd(head_dim, GROUP_SIZE)  # the fewest that fill groups
    variant = RowVariant(workspace.row_access, op.out.dtype is DType.INT8)
    for attend, merge in bind_attention(op, workspace, _ROWS_PER_TASK, _ATTENTION_SLICE_ROWS):
        yield Stage(attention.attend_to_block, kv_head_count, 1, attend["tasks"], attend)
        yield Stage(
            attention.merge_attention_states.specialize(variant),
            -(-kv_head_count * queries_per_kv_head // heads_per_item), TILE_SIZE, merge["rows"],
            merge | {"heads_per_item": heads_per_item},
        )  # fmt: skip


@CPU_LOWERINGS.register(ops.ExpertUpMatMul)
def lower_expert_up_matmul(op: ops.ExpertUpMatMul, workspace: Workspace) -> Iterator[Stage]:
    arguments = yield from _sort_rows_by_expert(op, workspace, slot_count=1)
    bound, panel_count = _get_expert_bound(op, workspace), op.out.width // op.top_k // GROUP_SIZE
    arguments.update(bound=bound, panel_count=panel_count, top_k=op.top_k, out=workspace[op.out])
    kernel = experts.expert_up_matmul.specialize((op.activation, len(op.linears)))
    yield Stage(kernel, panel_count, 1, bound, arguments)


@CPU_LOWERINGS.register(ops.ExpertDownMatMul)
def lower_expert_down_matmul(op: ops.ExpertDownMatMul, workspace: Workspace) -> Iterator[Stage]:
    arguments = yield from _sort_rows_by_expert(op, workspace, slot_count=op.top_k)
    rows, weights = get_rows(workspace, op.scope), workspace[op.routing_weights]
    arguments.update(rows=rows, routing_weights=weights, out=workspace[op.out])
    yield Stage(experts.expert_down_matmul, op.out.width // GROUP_SIZE, ALL_ROWS, rows, arguments)


def _sort_rows_by_expert(
    op: ops.ExpertMatMul, workspace: Workspace, slot_count: int
) -> Generator[Stage, None, Arguments]:
    """Yield the stages that copy `op.x` into expert order. Return the matmul's shared arguments."""
    get_array, rows = workspace.get_scratch_array, get_rows(workspace, op.scope)
    tile_count = workspace.config.max_batch_tokens * op.top_k // TILE_SIZE + op.expert_count
    group_count = op.linears[0].weight.column_count // GROUP_SIZE
    x = get_array("sorted rows", (tile_count, (group_count | 1) * TILE_BYTES), np.uint8)
    order = dict(
        tasks=get_array("expert tasks", (op.expert_count + 1, 3), np.int64),
        sources=get_array("sorted row sources", (tile_count * TILE_SIZE, 2), np.int64),
    )
    sort = dict(
        rows=rows, expert_ids=workspace[op.expert_ids], top_k=op.top_k,
        expert_count=op.expert_count,
        cursors=get_array("expert cursors", (op.expert_count,), np.int64),
    )  # fmt: skip
    yield Stage(experts.sort_by_expert, 1, ALL_ROWS, rows, order | sort)
    bound, shared = _get_expert_bound(op, workspace), order | dict(group_count=group_count)
    gather = dict(bound=bound, x=workspace[op.x], slot_count=slot_count, out=x)
    yield Stage(experts.gather_expert_rows, 1, 1, bound, shared | gather)
    matrices = [
        describe_expert_matrix(workspace, a, _get_kernel_id(workspace, a, has_jump=True))
        for a in op.linears
    ]
    return shared | dict(x=x, matrices=np.array(matrices))


def _get_expert_bound(op: ops.ExpertMatMul, workspace: Workspace) -> DeviceArray:
    return workspace.metadata.get_table(op.scope, build_expert_bound, op.top_k, op.expert_count)


def _get_kernel_id(workspace: Workspace, linear: ops.Linear, has_jump: bool = False) -> int:
    kernel = matmul.multiply_panel.specialize((get_quant_type(linear.weight), has_jump))
    return int(compile_kernel(kernel, TARGETS[str(workspace.config.isa)]).address)


def _build_table(
    workspace: Workspace, linear: ops.Linear, out: DeviceArray | None = None
) -> NDArray[Any]:
    return build_panel_table(workspace, linear, _get_kernel_id(workspace, linear), out)
