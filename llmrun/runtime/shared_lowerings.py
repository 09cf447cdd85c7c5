"""The lowerings of the ops whose kernels are written once for all devices."""

from collections.abc import Callable, Iterator

import numpy as np

from llmrun.core.batch import KV_BLOCK_SIZE, Batch, Floats
from llmrun.core.quant_types import GROUP_SIZE
from llmrun.graph import ops
from llmrun.graph.buffers import Buffer, DType
from llmrun.runtime import batch_metadata as tables
from llmrun.runtime.kernels import elementwise, recurrent, rowwise, selection
from llmrun.runtime.kernels.row_access import RowVariant
from llmrun.runtime.lowering import (
    Arguments,
    LoweringRegistry,
    bind_row_kernel,
    get_rows,
    make_missing_kernel_error,
)
from llmrun.runtime.stages import Stage
from llmrun.runtime.weight_loader import get_quant_type
from llmrun.runtime.workspace import Workspace

SHARED_LOWERINGS = LoweringRegistry()


@SHARED_LOWERINGS.register(ops.Embedding)
def lower_embedding(op: ops.Embedding, workspace: Workspace) -> Iterator[Stage]:
    yield bind_row_kernel(
        workspace, rowwise.embed, op.out, option=get_quant_type(op.table),
        rows=workspace.metadata.get_table(op.scope, tables.build_token_ids),
        panels=workspace.weights.panels[op.table], first_token_id=op.first_token_id,
        token_count=op.table.row_count, scale=op.scale,
    )  # fmt: skip


@SHARED_LOWERINGS.register(ops.RMSNorm)
def lower_rms_norm(op: ops.RMSNorm, workspace: Workspace) -> Iterator[Stage]:
    weight = workspace.weights.get_floats(op.weight)
    arguments: Arguments = dict(x=op.x, weight=weight, eps=op.eps)
    if op.head_dim == op.x.width:
        arguments.update(option=op.residual and "residual", residual=op.residual)
        yield bind_row_kernel(workspace, rowwise.rms_norm, op.out, **arguments)
        return
    if op.head_dim % GROUP_SIZE:
        raise make_missing_kernel_error(op, workspace, f"over heads of {op.head_dim} columns")
    arguments.update(head_dim=op.head_dim, weight_width=op.weight.column_count)
    yield bind_row_kernel(workspace, rowwise.rms_norm_heads, op.out, **arguments)


@SHARED_LOWERINGS.register(ops.Add)
def lower_add(op: ops.Add, workspace: Workspace) -> Iterator[Stage]:
    yield bind_row_kernel(workspace, elementwise.add, op.out, x=op.x, y=op.y)


@SHARED_LOWERINGS.register(ops.SoftCap)
def lower_soft_cap(op: ops.SoftCap, workspace: Workspace) -> Iterator[Stage]:
    yield bind_row_kernel(workspace, elementwise.soft_cap, op.out, x=op.x, cap=op.cap)


@SHARED_LOWERINGS.register(ops.Quantize)
def lower_quantize(op: ops.Quantize, workspace: Workspace) -> Iterator[Stage]:
    rows = workspace.metadata.get_table(op.scope, tables.build_scope_rows)
    yield bind_row_kernel(workspace, elementwise.gather_rows, op.out, rows=rows, x=op.x)


@SHARED_LOWERINGS.register(ops.SelectOutputRows)
def lower_select_output_rows(op: ops.SelectOutputRows, workspace: Workspace) -> Iterator[Stage]:
    rows = workspace.metadata.get_table(op.scope, tables.build_batch_rows)
    yield bind_row_kernel(workspace, elementwise.gather_rows, op.out, rows=rows, x=op.x)


@SHARED_LOWERINGS.register(ops.ArgMax)
def lower_argmax(op: ops.ArgMax, workspace: Workspace) -> Iterator[Stage]:
    width = -(-op.x.width // selection.ARGMAX_CHUNK_SIZE) * GROUP_SIZE
    keys, indices = (
        workspace.get_temporary(name, width, DType.INT32, op.scope)
        for name in ("argmax keys", "argmax indices")
    )
    yield bind_row_kernel(
        workspace, selection.argmax_chunks, indices, x=op.x, column_count=op.x.width, keys=keys
    )
    yield bind_row_kernel(
        workspace, selection.argmax, op.out, keys=keys, indices=indices, column_count=width
    )


@SHARED_LOWERINGS.register(ops.OnDemandEmbedding)
def lower_on_demand_embedding(op: ops.OnDemandEmbedding, workspace: Workspace) -> Iterator[Stage]:
    def read_rows(batch: Batch) -> Floats:
        rows = [op.table.dequantize(t, t + 1) for sequence in batch for t in sequence.token_ids]
        return np.concatenate(rows) * np.float32(op.scale)

    yield _bind_host_input(workspace, op.out, read_rows)


@SHARED_LOWERINGS.register(ops.HiddenStateInput)
def lower_hidden_state_input(op: ops.HiddenStateInput, workspace: Workspace) -> Iterator[Stage]:
    yield _bind_host_input(workspace, op.out, lambda batch: workspace.hidden_states)


def _bind_host_input(
    workspace: Workspace, out: Buffer, read_rows: Callable[[Batch], Floats]
) -> Stage:
    x = workspace.add_host_input(out.name, out.width, read_rows)
    rows = workspace.metadata.get_table(out.scope, tables.build_batch_rows)
    return bind_row_kernel(workspace, elementwise.gather_rows, out, rows=rows, x=x)


@SHARED_LOWERINGS.register(ops.Activate)
def lower_activate(op: ops.Activate, workspace: Workspace) -> Iterator[Stage]:
    option = op.activation, op.up is not None, op.x.width < op.out.width
    yield bind_row_kernel(workspace, elementwise.activate, op.out, option=option, x=op.x, up=op.up)


@SHARED_LOWERINGS.register(ops.Scale)
def lower_scale(op: ops.Scale, workspace: Workspace) -> Iterator[Stage]:
    yield bind_row_kernel(workspace, elementwise.scale, op.out, x=op.x, factor=op.factor)


@SHARED_LOWERINGS.register(ops.ScaleByPosition)
def lower_scale_by_position(op: ops.ScaleByPosition, workspace: Workspace) -> Iterator[Stage]:
    def compute_block(index: int) -> Floats:
        factors = op.compute_factors(index * KV_BLOCK_SIZE, (index + 1) * KV_BLOCK_SIZE)
        return factors.astype(np.float32)

    factors = workspace.get_context_array(
        (op.beta, op.period), "position factors", (KV_BLOCK_SIZE, 1), np.float32, compute_block
    )
    yield bind_row_kernel(workspace, elementwise.scale_by_position, op.out, x=op.x, factors=factors)


@SHARED_LOWERINGS.register(ops.SliceColumns)
def lower_slice_columns(op: ops.SliceColumns, workspace: Workspace) -> Iterator[Stage]:
    x = op.x.slice_columns(op.start, op.start + op.out.width)
    yield bind_row_kernel(workspace, elementwise.scale, op.out, x=x, factor=1.0)


@SHARED_LOWERINGS.register(ops.Concatenate)
def lower_concatenate(op: ops.Concatenate, workspace: Workspace) -> Iterator[Stage]:
    end = 0
    for part in op.parts:
        out = op.out.slice_columns(end, end := end + part.width)
        yield bind_row_kernel(workspace, elementwise.scale, out, x=part, factor=1.0)


@SHARED_LOWERINGS.register(ops.FloatMatMul)
def lower_float_matmul(op: ops.FloatMatMul, workspace: Workspace) -> Iterator[Stage]:
    access, rows, weights = workspace.row_access, get_rows(workspace, op.scope), workspace.weights
    row_count, output_count = access.dot_task_shape
    arguments = dict(
        rows=rows, width=op.out.width, out=workspace[op.out], x=workspace[op.x],
        weight=weights.get_floats(op.linear.weight), bias=weights.get_floats(op.linear.bias),
        column_count=op.x.width,
    )  # fmt: skip
    kernel = rowwise.float_matmul.specialize(RowVariant(access))
    item_count = access.count_task_items(-(-op.out.width // output_count))
    yield Stage(kernel, item_count, row_count, rows, arguments)


@SHARED_LOWERINGS.register(ops.RouteToExperts)
def lower_route_to_experts(op: ops.RouteToExperts, workspace: Workspace) -> Iterator[Stage]:
    (expert_ids, routing_weights), config = op.outs, op.config
    yield bind_row_kernel(
        workspace, selection.route_to_experts, routing_weights, option=config.scoring,
        logits=op.logits, expert_count=op.logits.width, expert_ids=expert_ids,
        selection_bias=workspace.weights.get_floats(op.selection_bias),
        expert_scales=workspace.weights.get_floats(op.expert_scales),
        normalize=config.normalize, norm_eps=config.norm_eps, scale=config.scale,
    )  # fmt: skip


@SHARED_LOWERINGS.register(ops.CausalConv)
def lower_causal_conv(op: ops.CausalConv, workspace: Workspace) -> Iterator[Stage]:
    store = workspace.cache_stores[op.state]
    yield bind_row_kernel(
        workspace, recurrent.causal_conv, op.out, option=(op.weight.column_count, op.activation),
        rows=workspace.metadata.get_table(op.scope, tables.build_state_rows, store), x=op.x,
        weight=workspace.weights.get_floats(op.weight, transpose=True),
        bias=workspace.weights.get_floats(op.bias), state_offset=store.offsets[op.state],
    )  # fmt: skip


@SHARED_LOWERINGS.register(ops.GatedDeltaRule, ops.SelectiveScan)
def lower_linear_recurrence(
    op: ops.GatedDeltaRule | ops.SelectiveScan, workspace: Workspace
) -> Iterator[Stage]:
    store, get_floats = workspace.cache_stores[op.state], workspace.weights.get_floats
    sequences = workspace.metadata.get_table(op.scope, tables.build_sequence_rows)
    beta = workspace[op.beta] if isinstance(op, ops.GatedDeltaRule) else None
    arguments = dict(
        sequences=sequences, width=op.out.width, out=workspace[op.out],
        rows=workspace.metadata.get_table(op.scope, tables.build_state_rows, store),
        query=workspace[op.query], key=workspace[op.key], value=workspace[op.value],
        dt=workspace[op.dt], dt_bias=get_floats(op.dt_bias), decay_rate=get_floats(op.decay_rate),
        beta=beta, skip=get_floats(op.skip) if isinstance(op, ops.SelectiveScan) else None,
        key_head_dim=op.state.row_count, value_head_dim=op.value_head_dim,
        values_per_key_run=op.values_per_key_run, key_head_count=op.key_head_count,
        first_column=op.first_column, state_offset=store.offsets[op.state],
    )  # fmt: skip
    option = beta is not None, op.value_head_dim % GROUP_SIZE > 0
    kernel = recurrent.linear_recurrence.specialize(RowVariant(workspace.row_access, option=option))
    item_count = workspace.row_access.count_task_items(op.out.width // GROUP_SIZE)
    yield Stage(kernel, item_count, 1, sequences, arguments)
