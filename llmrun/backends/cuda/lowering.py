"""The lowerings of the ops that have kernels of their own on the GPU."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from llmrun.backends.cuda.kernels import attention, experts, matmul, rope
from llmrun.backends.cuda.kernels.activations import TILE_SIZE
from llmrun.backends.cuda.kernels.threads import WARP_COUNT, count_items
from llmrun.compiler import Kernel
from llmrun.core.config import Activation
from llmrun.core.quant_types import GROUP_SIZE, QUANT_TYPES, QuantType
from llmrun.graph import ops
from llmrun.graph.buffers import Buffer, DType
from llmrun.graph.graph import Graph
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

_QUERIES_PER_TASK = 2 * WARP_COUNT

CUDA_LOWERINGS = LoweringRegistry(SHARED_LOWERINGS)


@CUDA_LOWERINGS.register(ops.MatMul, ops.HeadMatMul)
def lower_matmul(op: ops.MatMul, workspace: Workspace) -> Iterator[Stage]:
    table = np.vstack([_build_table(workspace, *pair) for pair in zip(op.linears, op.outs)])
    kernel = _specialize_matmul(workspace.graph, None)
    yield _bind_matmul(workspace, kernel, op, table, accumulate=op.residual is not None)


@CUDA_LOWERINGS.register(ops.GatedMatMul)
def lower_gated_matmul(op: ops.GatedMatMul, workspace: Workspace) -> Iterator[Stage]:
    if op.out.dtype is not DType.INT8:
        raise make_missing_kernel_error(op, workspace, "with a float32 output")
    gate, up = (
        _build_table(workspace, linear, workspace.get_temporary(name, op.out.width))
        for linear, name in ((op.gate, "gate"), (op.up, "up"))
    )
    table = np.hstack([gate, up]).reshape(-1, gate.shape[1])  # their panels alternate
    kernel = _specialize_matmul(workspace.graph, op.activation)
    yield _bind_matmul(workspace, kernel, op, table, gated=op.out)


@CUDA_LOWERINGS.register(ops.RopeKVCacheWrite)
def lower_rope_and_cache(op: ops.RopeKVCacheWrite, workspace: Workspace) -> Iterator[Stage]:
    arguments = bind_rope_and_cache(op, workspace)
    head_count = sum(buffer.width for buffer in op.inputs) // op.cache.head_dim
    arguments["head_count"] = head_count
    yield Stage(rope.rope_and_cache, count_items(head_count), 1, arguments["rows"], arguments)


@CUDA_LOWERINGS.register(ops.Attention)
def lower_attention(op: ops.Attention, workspace: Workspace) -> Iterator[Stage]:
    kv_head_count, queries_per_kv_head, _ = get_heads(op.query)
    variant = RowVariant(workspace.row_access, op.out.dtype is DType.INT8)
    merge_kernel = attention.merge_attention_states.specialize(variant)
    item_counts = workspace.row_access.count_items(op.out.width)
    rows_per_task = max(1, _QUERIES_PER_TASK // queries_per_kv_head)
    for attend, merge in bind_attention(op, workspace, rows_per_task, TILE_SIZE):
        yield Stage(attention.attend_to_block, kv_head_count, 1, attend["tasks"], attend)
        yield Stage(merge_kernel, *item_counts, merge["rows"], merge)


@CUDA_LOWERINGS.register(ops.ExpertUpMatMul)
def lower_expert_up_matmul(op: ops.ExpertUpMatMul, workspace: Workspace) -> Iterator[Stage]:
    arguments = dict(matrix_count=len(op.linears))
    yield _bind_expert_matmul(workspace, experts.expert_up_matmul, op, op.activation, arguments)


@CUDA_LOWERINGS.register(ops.ExpertDownMatMul)
def lower_expert_down_matmul(op: ops.ExpertDownMatMul, workspace: Workspace) -> Iterator[Stage]:
    arguments = dict(routing_weights=workspace[op.routing_weights])
    yield _bind_expert_matmul(workspace, experts.expert_down_matmul, op, "silu", arguments)


def _bind_expert_matmul(
    workspace: Workspace, kernel: Kernel, op: ops.ExpertMatMul, activation: Activation,
    arguments: Arguments,
) -> Stage:  # fmt: skip
    (out,), (_, row_count, column_count) = op.outputs, op.linears[0].weight.shape
    matrices = [
        describe_expert_matrix(workspace, each, _get_kernel_id(each)) for each in op.linears
    ]
    arguments.update(
        matrices=workspace.device.upload("expert matrices", np.array(matrices)),
        panel_count=row_count // GROUP_SIZE, expert_ids=workspace[op.expert_ids], top_k=op.top_k,
        x=workspace[op.x], group_count=column_count // GROUP_SIZE, out=workspace[out],
    )  # fmt: skip
    variant = matmul.MatmulVariant(_get_quant_types(workspace.graph, type(op)), activation)
    item_count, rows = count_items(out.width // GROUP_SIZE), get_rows(workspace, op.scope)
    return Stage(kernel.specialize(variant), item_count, 1, rows, arguments)


def _get_quant_types(graph: Graph, *op_types: type[ops.Op]) -> tuple[QuantType, ...]:
    """One variant serves all ops of these types, which keeps the persistent kernel small."""
    matrices = (m for op in graph.ops if isinstance(op, op_types) for m in chain(*op.matrices))
    return tuple(sorted(set(map(get_quant_type, matrices)), key=QUANT_TYPES.index))


def _specialize_matmul(graph: Graph, activation: Activation | None) -> Kernel:
    activations = (op.activation for op in graph.ops if isinstance(op, ops.GatedMatMul))
    quant_types = _get_quant_types(graph, ops.MatMul, ops.GatedMatMul)
    variant = matmul.MatmulVariant(quant_types, activation or next(activations, "silu"))
    return matmul.matmul.specialize(variant)


def _get_kernel_id(linear: ops.Linear) -> int:
    return QUANT_TYPES.index(get_quant_type(linear.weight))


def _build_table(workspace: Workspace, linear: ops.Linear, out: Buffer) -> NDArray[np.int64]:
    return build_panel_table(workspace, linear, _get_kernel_id(linear), workspace[out])


def _bind_matmul(
    workspace: Workspace, kernel: Kernel, op: ops.MatMul | ops.GatedMatMul,
    table: NDArray[np.int64], accumulate: bool = False, gated: Buffer | None = None,
) -> Stage:  # fmt: skip
    panels, rows = workspace.device.upload("panel table", table), get_rows(workspace, op.scope)
    panels_per_item = 2 if gated else 1
    arguments = dict(
        panels=panels, panels_per_item=panels_per_item, x=workspace[op.x], rows=rows,
        group_count=-(-op.matrices[0][0].column_count // GROUP_SIZE), accumulate=accumulate,
        gated=gated and workspace[gated],
    )  # fmt: skip
    return Stage(kernel, len(table) // panels_per_item, ALL_ROWS, rows, arguments, panels)
