"""Lowering turns an op into stages. This has the registry, and the arguments that devices share."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmrun.compiler import Kernel
from llmrun.core.batch import KV_BLOCK_SIZE
from llmrun.core.errors import Error
from llmrun.core.quant_types import GROUP_SIZE
from llmrun.graph import ops
from llmrun.graph.buffers import Buffer, DType, HeadShape, RowScope
from llmrun.graph.ops import Op
from llmrun.runtime import batch_metadata as tables
from llmrun.runtime.device import DeviceArray
from llmrun.runtime.kernels.attention import count_partial_words, pad_head_dim
from llmrun.runtime.kernels.panels import PANEL_SIZE
from llmrun.runtime.kernels.row_access import RowVariant
from llmrun.runtime.kernels.tables import ExpertMatrix, Panel
from llmrun.runtime.rope import compute_cos_sin
from llmrun.runtime.stages import Stage
from llmrun.runtime.weight_loader import get_panel_bytes
from llmrun.runtime.workspace import Workspace

type Lowering[T: Op] = Callable[[T, Workspace], Iterator[Stage]]
type Arguments = dict[str, Any]


class LoweringRegistry:
    """Lowerings by op type. One that a registry lacks is looked up in its parent."""

    def __init__(self, parent: "LoweringRegistry | None" = None) -> None:
        self._parent = parent
        self._lowerings: dict[type[Op], Lowering[Any]] = {}

    def register[F: Lowering[Any]](self, *op_types: type[Op]) -> Callable[[F], F]:
        def add_lowering(lowering: F) -> F:
            self._lowerings.update(dict.fromkeys(op_types, lowering))
            return lowering

        return add_lowering

    def lower(self, op: Op, workspace: Workspace) -> Iterator[Stage]:
        if type(op) in self._lowerings:
            return self._lowerings[type(op)](op, workspace)
        if self._parent:
            return self._parent.lower(op, workspace)
        raise make_missing_kernel_error(op, workspace)


def make_missing_kernel_error(op: Op, workspace: Workspace, variant: str = "") -> Error:
    what = f"{type(op).__name__} {variant}".strip()
    return Error(f"the {workspace.config.backend} backend has no kernel for {what} ({op.location})")


def get_rows(workspace: Workspace, scope: RowScope) -> DeviceArray:
    """Return the table of each row's position, which also serves as the row count."""
    return workspace.metadata.get_table(scope, tables.build_positions)


def bind_row_kernel(
    workspace: Workspace, kernel: Kernel, out: Buffer, *, rows: DeviceArray | None = None,
    option: Any = None, **arguments: Any,
) -> Stage:  # fmt: skip
    """Bind a kernel with a `RowVariant` that computes `out`. Buffers become their arrays."""
    rows = rows or get_rows(workspace, out.scope)
    variant = RowVariant(workspace.row_access, out.dtype is DType.INT8, option)
    arguments = {n: workspace[v] if isinstance(v, Buffer) else v for n, v in arguments.items()}
    arguments.update(rows=rows, width=out.width, out=workspace[out].view(np.uint8))
    item_counts = workspace.row_access.count_items(out.width)
    return Stage(kernel.specialize(variant), *item_counts, rows, arguments)


def build_panel_table(
    workspace: Workspace, linear: ops.Linear, kernel_id: int, out: DeviceArray | None
) -> NDArray[np.int64]:
    """Return a `Panel` record for each panel of a matrix, or of one matrix for each head."""
    weight, bias = linear.weight, workspace.weights.get_floats(linear.bias)
    panels = workspace.weights.panels[weight]
    indices = np.arange(panels.row_count)
    heads, offsets = indices * PANEL_SIZE // max(1, weight.shape[-2]), 4 * PANEL_SIZE * indices
    head_bytes = weight.column_count // GROUP_SIZE * workspace.row_access.int8_tile_bytes
    fields: Any = (
        kernel_id, panels.address + indices * panels.stride, get_panel_bytes(weight),
        bias.address + offsets if bias else 0, out.address + offsets if out else 0,
        out.stride if out else 0, heads * head_bytes,
    )  # fmt: skip
    return np.stack(np.broadcast_arrays(*Panel(*fields)), axis=1)


def describe_expert_matrix(
    workspace: Workspace, linear: ops.Linear, kernel_id: int
) -> ExpertMatrix[int]:
    weight, bias = linear.weight, workspace.weights.get_floats(linear.bias)
    panels = workspace.weights.panels[weight]
    return ExpertMatrix(
        kernel_id, panels.address, get_panel_bytes(weight), panels.stride,
        weight.shape[1] // PANEL_SIZE, bias.address if bias else 0, 4 * PANEL_SIZE * bool(bias),
    )  # fmt: skip


def get_heads(query: Buffer) -> HeadShape:
    assert query.heads, "only `fuse_rope_and_cache` produces the query of an attention"
    return query.heads


def bind_rope_and_cache(op: ops.RopeKVCacheWrite, workspace: Workspace) -> Arguments:
    """Return the arguments of a device's `rope_and_cache` kernel."""
    store, width = workspace.cache_stores[op.cache], pad_head_dim(op.cache.head_dim)

    def compute_block(block_index: int) -> NDArray[np.float32]:
        start = block_index * KV_BLOCK_SIZE
        return compute_cos_sin(op.rope, start, start + KV_BLOCK_SIZE, width)

    cos_sin_cache = workspace.get_context_array(
        (op.rope, width), "cos_sin_cache", (KV_BLOCK_SIZE, 2 * width), np.float32, compute_block
    )
    return dict(
        rows=get_rows(workspace, op.scope), query=workspace[op.query],
        blocks=workspace.metadata.get_table(op.scope, tables.build_block_addresses, store),
        key=op.key and workspace[op.key], value=op.value and workspace[op.value],
        query_norm=workspace.weights.get_floats(op.query_norm),
        key_norm=workspace.weights.get_floats(op.key_norm), eps=op.eps, cos_sin_cache=cos_sin_cache,
        pair_count=op.rope.dims // 2, scale=op.scale, cache_offset=store.offsets[op.cache],
        out=workspace[op.out], **get_heads(op.out)._asdict(),
    )  # fmt: skip


def bind_attention(
    op: ops.Attention, workspace: Workspace, rows_per_task: int, slice_size: int
) -> Iterator[tuple[Arguments, Arguments]]:
    """Yield the arguments of a device's `attend_to_block` and `merge_attention_states`.

    Both run once for each `slice_size` rows, a whole number of int8 tiles. This bounds the memory
    of the partial results, which grows with the rows times the positions.
    """
    store, heads = workspace.cache_stores[op.cache], get_heads(op.query)
    window = op.cache.window or workspace.graph.context_length
    lookahead = 0 if op.mask == "causal" else window - 1
    max_row_count, out = workspace.config.max_batch_tokens, workspace[op.out].view(np.uint8)
    query_count = min(max_row_count, slice_size) * heads.queries_per_kv_head
    block_shape = heads.kv_head_count, query_count * count_partial_words(heads.head_dim)
    partials = workspace.get_context_array(heads, "attention partials", block_shape, np.int32)
    shared = dict(partials=partials, window=window, lookahead=lookahead, **heads._asdict())
    tile_size = workspace.row_access.int8_tile_size if op.out.dtype is DType.INT8 else 1
    get_table, cache_offset = workspace.metadata.get_table, store.offsets[op.cache]
    for start in range(0, max_row_count, slice_size):
        rows = range(start, start + slice_size)
        tasks = get_table(
            op.scope, tables.build_attention_tasks, store, op.query.scope, lookahead, rows_per_task,
            rows,
        )  # fmt: skip
        attend = dict(tasks=tasks, queries=workspace[op.query], cache_offset=cache_offset)
        is_whole = max_row_count <= slice_size
        merge = dict(
            rows=get_table(op.scope, tables.build_positions, *([] if is_whole else [rows])),
            sinks=workspace.weights.get_floats(op.sinks),
            out=out.slice_rows(start // tile_size, out.row_count),
        )
        yield shared | attend, shared | merge
