"""A graph's weights on a device: matrices as panels, in the order in which a step reads them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import accumulate, groupby

import numpy as np

from llmrun.compiler import Target
from llmrun.core.progress import Progress
from llmrun.core.quant_types import GROUP_SIZE, Q8_0, QuantizedRows, QuantType
from llmrun.core.sizes import format_size
from llmrun.core.tensor import Tensor
from llmrun.graph.ops import Embedding, Op
from llmrun.runtime import machine
from llmrun.runtime.device import Device, DeviceArray, DeviceUnavailableError
from llmrun.runtime.kernels.packing import check_finite, pack_panels, quantize_to_int8
from llmrun.runtime.kernels.panels import PANEL_SIZE, compute_panel_bytes
from llmrun.runtime.stages import partition_range

_WEIGHTS_PER_READ = 1 << 19

type Interleaved = tuple[Tensor, ...]
"""Matrices whose panels alternate in memory, because one work item reads a panel of each."""


def get_quant_type(matrix: Tensor) -> QuantType:
    """Float matrices are quantized as they load."""
    return matrix.quant_type or Q8_0


def count_panels(matrix: Tensor) -> int:
    return -(-matrix.row_count // PANEL_SIZE)


def get_panel_bytes(matrix: Tensor) -> int:
    return compute_panel_bytes(get_quant_type(matrix), matrix.column_count)


def compute_matrix_bytes(matrix: Tensor) -> int:
    return count_panels(matrix) * get_panel_bytes(matrix)


def compute_weight_bytes(ops: Iterable[Op], excluded: Iterable[Tensor] = ()) -> int:
    matrices = {matrix for op in ops for interleaved in op.matrices for matrix in interleaved}
    return sum(map(compute_matrix_bytes, matrices - {*excluded}))


class DeviceWeights:
    """Matrices get their addresses on construction, and their content from `load`."""

    def __init__(
        self, ops: Sequence[Op], device: Device, loaded: Mapping[Tensor, DeviceArray]
    ) -> None:
        """`loaded` has the matrices that another graph keeps on the same device."""
        self._device, self.byte_count = device, compute_weight_bytes(ops, loaded)
        if self.byte_count > (free_bytes := device.get_free_memory()):
            raise DeviceUnavailableError(
                f"the weights need {format_size(self.byte_count)} of {device.memory_name}, "
                f"but {device.name} has only {format_size(free_bytes)} free"
            )
        self.memory = device.allocate("weights", (self.byte_count,), np.uint8)
        self.panels: dict[Tensor, DeviceArray] = dict(loaded)  # [panel, bytes]
        self._vectors: dict[Tensor, DeviceArray] = {}
        self._matrices_by_op: list[list[Interleaved]] = []
        offset = 0
        # Embeddings go last: a tied one lies where its matmul reads it.
        for op in sorted(ops, key=lambda op: isinstance(op, Embedding)):
            self._matrices_by_op.append([m for m in op.matrices if m[0] not in self.panels])
            for matrices in self._matrices_by_op[-1]:
                *starts, stride = accumulate(map(get_panel_bytes, matrices), initial=0)
                array = self.memory._replace(row_count=count_panels(matrices[0]), stride=stride)
                for matrix, start in zip(matrices, starts):
                    self.panels[matrix] = array.skip_bytes(offset + start)
                offset += array.row_count * stride

    def get_floats(self, tensor: Tensor | None, transpose: bool = False) -> DeviceArray | None:
        """Return a small weight as float32, with its rows padded with zeros to whole groups."""
        if tensor is None:
            return None
        if tensor not in self._vectors:
            values = tensor.dequantize().T if transpose else tensor.dequantize()
            row_count, width = values.shape
            padded = np.zeros((row_count, width + -width % GROUP_SIZE), np.float32)
            padded[:, :width] = values
            check_finite(tensor.name, padded)
            self._vectors[tensor] = self._device.upload(tensor.name, padded)
        return self._vectors[tensor]

    def load(self, worker_count: int, target: Target, progress: Progress) -> None:
        """Pack the matrices on all threads. Each NUMA node first touches what it will read."""
        futures: list[Future[int]] = []
        nodes = machine.get_worker_nodes(worker_count)
        with ExitStack() as stack:
            for cpus, group in groupby(range(worker_count), nodes.__getitem__):
                workers = list(group)
                pool = ThreadPoolExecutor(
                    len(workers), "llmrun-load", machine.set_cpu_affinity, (cpus,)
                )
                stack.callback(pool.shutdown, cancel_futures=True)
                for matrices, panels in self._iterate_chunks(workers, worker_count):
                    futures.append(pool.submit(self._load_chunk, matrices, panels, target))
            for loaded_bytes in accumulate(future.result() for future in futures):
                progress("Loading weights", loaded_bytes, self.byte_count)

    def _iterate_chunks(
        self, workers: list[int], worker_count: int
    ) -> Iterator[tuple[Interleaved, range]]:
        """Yield the panels that the consecutive `workers` own, a bounded number at a time."""
        for op_matrices in self._matrices_by_op:
            counts = [count_panels(matrices[0]) for matrices in op_matrices]
            start = partition_range(sum(counts), workers[0], worker_count)[0]
            end = partition_range(sum(counts), workers[-1], worker_count)[1]
            for matrices, count in zip(op_matrices, counts):
                owned = range(max(start, 0), min(end, count))
                if column_count := matrices[0].column_count:  # an MPI rank may have none
                    step = max(1, _WEIGHTS_PER_READ // (PANEL_SIZE * column_count))
                    yield from ((matrices, owned[i : i + step]) for i in range(0, len(owned), step))
                start, end = start - count, end - count

    def _load_chunk(self, matrices: Interleaved, panels: range, target: Target) -> int:
        array, offset = self.panels[matrices[0]].slice_rows(panels.start, panels.stop), 0
        with self._device.map_for_writing(array) as packed:
            for matrix in matrices:
                stop = min(panels.stop * PANEL_SIZE, matrix.row_count)
                rows = matrix.read(panels.start * PANEL_SIZE, stop)
                if not isinstance(rows, QuantizedRows):
                    rows = quantize_to_int8(rows, target)
                check_finite(matrix.name, rows.scales, rows.offsets)
                pack_panels(rows, packed[:, offset : (offset := offset + get_panel_bytes(matrix))])
        return packed.size
