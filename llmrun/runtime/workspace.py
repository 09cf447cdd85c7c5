"""All device memory of one graph: weights, activations, cache blocks and batch metadata."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from llmrun.core.backend_config import BackendConfig
from llmrun.core.batch import Batch, Floats, count_blocks
from llmrun.core.quant_types import GROUP_SIZE
from llmrun.graph.buffers import Buffer, DType, RowScope
from llmrun.graph.graph import Graph
from llmrun.runtime.batch_metadata import BatchMetadata
from llmrun.runtime.buffer_planner import plan_buffers
from llmrun.runtime.cache_layout import BlockStore
from llmrun.runtime.device import Device, DeviceArray
from llmrun.runtime.kernels.attention import count_query_words
from llmrun.runtime.kernels.row_access import RowAccess
from llmrun.runtime.weight_loader import DeviceWeights

_GROWTH_BLOCK_COUNT = 32  # context arrays are allocated for this many KV blocks at a time


class _ContextArray(NamedTuple):
    array: DeviceArray  # the rows of the first KV block
    fill: Callable[[int], NDArray[Any]] | None  # computes the rows of a KV block


def count_scratch_blocks(position_count: int, context_length: int) -> int:
    """Return how many KV blocks the context arrays cover once a sequence has that length."""
    block_count = count_blocks(position_count)
    return min(block_count + -block_count % _GROWTH_BLOCK_COUNT, count_blocks(context_length))


class Workspace:
    """Provides the device arrays that lowerings bind to kernel arguments."""

    weights: DeviceWeights

    def __init__(
        self, graph: Graph, config: BackendConfig, device: Device, row_access: RowAccess,
        target: "Workspace | None" = None,
    ) -> None:  # fmt: skip
        """`target` is the workspace of `graph.target`."""
        self.graph, self.config, self.device, self.row_access = graph, config, device, row_access
        self.weights = DeviceWeights(graph.ops, device, target.weights.panels if target else {})
        self.metadata = BatchMetadata(device)
        self.hidden_states: Floats = np.empty((0, 0), np.float32)  # a draft head's next input
        self.block_stores: list[BlockStore] = [
            BlockStore(device, g, i) for i, g in enumerate(graph.cache_groups)
        ]
        if target and not self.block_stores:
            self.block_stores = target.block_stores
        self.cache_stores = {cache: s for s in self.block_stores for cache in s.group.caches}
        self._owners = plan_buffers(graph)
        self._arrays = {
            owner: self._allocate(owner) for owner in dict.fromkeys(self._owners.values())
        }
        self._temporaries: dict[Hashable, Buffer] = {}
        self._scratch_arrays: dict[Hashable, DeviceArray] = {}
        self._host_inputs: list[tuple[DeviceArray, Callable[[Batch], Floats]]] = []
        self._context_arrays: dict[Hashable, _ContextArray] = {}
        self.scratch_block_count = count_scratch_blocks(1, graph.context_length)
        self._filled_block_count = 0

    @property
    def scratch_bytes_per_block(self) -> int:
        return sum(array.row_count * array.stride for array, _ in self._context_arrays.values())

    def __getitem__(self, buffer: Buffer) -> DeviceArray:
        array = self._arrays[self._owners[buffer.base]]
        if not buffer.column_offset:
            return array
        if buffer.dtype is DType.INT8:
            group = buffer.column_offset // GROUP_SIZE
            return array.skip_bytes(group * self.row_access.int8_tile_bytes)
        return array.skip_bytes(buffer.column_offset * array.dtype.itemsize)

    def get_temporary(
        self, name: str, width: int, dtype: DType = DType.FLOAT32, scope: RowScope = RowScope.ALL
    ) -> Buffer:
        """Return a buffer for use within one op. Calls with equal arguments share one."""
        if (key := (name, width, dtype, scope)) not in self._temporaries:
            self._temporaries[key] = buffer = Buffer(*key)
            self._owners[buffer], self._arrays[buffer] = buffer, self._allocate(buffer)
        return self._temporaries[key]

    def get_scratch_array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """Like `get_temporary`, for an array whose rows are not those of the batch."""
        if (key := (name, shape)) not in self._scratch_arrays:
            self._scratch_arrays[key] = self.device.allocate(name, shape, dtype)
        return self._scratch_arrays[key]

    def add_host_input(
        self, name: str, width: int, read_rows: Callable[[Batch], Floats]
    ) -> DeviceArray:
        """Return an array that each step fills from the host, with a row for each token."""
        array = self._allocate(Buffer(name, width))
        self._host_inputs.append((array, read_rows))
        return array

    def get_context_array(
        self, key: Hashable, name: str, block_shape: tuple[int, int], dtype: DTypeLike,
        fill: Callable[[int], NDArray[Any]] | None = None,
    ) -> DeviceArray:  # fmt: skip
        """Return an array with `block_shape` for each KV block of the longest sequence so far.

        Equal keys share one. A long context costs no memory until a sequence fills it.
        """
        if key not in self._context_arrays:
            row_count, width = block_shape
            array = self.device.allocate(name, (self.scratch_block_count * row_count, width), dtype)
            self._context_arrays[key] = _ContextArray(array.slice_rows(0, row_count), fill)
        return self._context_arrays[key].array

    def prepare(self, batch: Batch) -> None:
        """Upload a valid batch. This may reallocate arrays, which changes `layout_version`."""
        position_count = max([sequence.end for sequence in batch])
        if count_blocks(position_count) > self._filled_block_count:
            self._extend_context_arrays(position_count)
        self.metadata.write(batch)
        for array, read_rows in self._host_inputs:
            rows = read_rows(batch)
            self.device.write(array, np.pad(rows, ((0, 0), (0, array.stride // 4 - rows.shape[1]))))

    def download(self, buffer: Buffer, row_count: int) -> NDArray[Any]:
        """Return [row, column], with int8 groups dequantized. It is valid until the next step."""
        array = self._arrays[self._owners[buffer.base]]
        if buffer.dtype is DType.INT8:
            rows = self.row_access.dequantize(self.device.download(array, array.row_count))
        else:
            rows = self.device.download(array, row_count)
        return rows[:row_count, buffer.column_offset : buffer.column_offset + buffer.width]

    def _allocate(self, buffer: Buffer) -> DeviceArray:
        row_count, access = self.config.max_batch_tokens, self.row_access
        if buffer.heads:
            kv_head_count, queries_per_kv_head, head_dim = buffer.heads
            word_count = row_count * queries_per_kv_head * count_query_words(head_dim)
            return self.device.allocate(buffer.name, (kv_head_count, word_count), np.int32)
        group_count = -(-buffer.width // GROUP_SIZE) | 1  # an odd stride spreads over cache sets
        if buffer.dtype is DType.INT8:
            shape = -(-row_count // access.int8_tile_size), group_count * access.int8_tile_bytes
            return self.device.allocate(buffer.name, shape, np.uint8)
        shape = row_count, group_count * GROUP_SIZE
        return self.device.allocate(buffer.name, shape, buffer.dtype.value)

    def _extend_context_arrays(self, position_count: int) -> None:
        """If an allocation fails, the next batch allocates the arrays again, at its own size."""
        if count_blocks(position_count) > self.scratch_block_count:
            self.scratch_block_count = self._filled_block_count = 0
            block_count = count_scratch_blocks(position_count, self.graph.context_length)
            for array, _ in self._context_arrays.values():
                self.device.resize(array.allocation, block_count * array.row_count * array.stride)
            self.scratch_block_count = block_count
        for index in range(self._filled_block_count, count_blocks(position_count)):
            for array, fill in self._context_arrays.values():
                if fill:
                    rows = index * array.row_count, (index + 1) * array.row_count
                    self.device.write(array.slice_rows(*rows), fill(index))
        self._filled_block_count = count_blocks(position_count)
