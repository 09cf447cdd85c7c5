"""Collectives in two phases: preparing one allocates its memory, and `run` reuses that.

Ranks send directly to each other, in place, so a collective on a small batch takes one hop.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from llmrun.backends.cpu.kernels.activations import TILE_BYTES, TILE_SIZE, get_used_byte_ranges
from llmrun.backends.mpi.world import COMM, PEERS, RANK, SIZE, wait_for_requests
from llmrun.core.batch import Floats
from llmrun.core.quant_types import GROUP_SIZE
from llmrun.graph.buffers import Buffer, DType
from llmrun.graph.ops import AllGather, AllReduce
from llmrun.graph.tensor_parallel import compute_shard_offsets
from llmrun.runtime.host_memory import allocate_host_array
from llmrun.runtime.workspace import Workspace

_MAX_ONE_HOP_FLOATS = 1 << 14  # beyond this, an all-to-all of whole buffers costs more than a hop

type Message = tuple[int, NDArray[Any], int, MPI.Datatype]  # peer, start, count, datatype


class Collective(Protocol):
    def run(self, row_count: int) -> int:
        """Run on the first rows, together with all ranks. Return the bytes sent."""


class _PersistentMessages:
    """Messages that are described to MPI once, and sent many times."""

    def __init__(self, sends: Iterable[Message], receives: Iterable[Message]) -> None:
        self.requests: list[MPI.Prequest] = []
        self._bytes_sent = 0
        for peer, array, count, datatype in receives:
            if count * datatype.size:
                self.requests.append(COMM.Recv_init((array, count, datatype), peer))
        for peer, array, count, datatype in sends:
            if count * datatype.size:
                self.requests.append(COMM.Send_init((array, count, datatype), peer))
                self._bytes_sent += count * datatype.size

    def run(self) -> int:
        MPI.Prequest.Startall(self.requests)
        wait_for_requests(self.requests)
        return self._bytes_sent


class CollectiveFactory:
    """Prepares collectives on a workspace. Those on the same storage share one object."""

    def __init__(self, workspace: Workspace, is_ordered: bool) -> None:
        self._workspace, self._is_ordered = workspace, is_ordered
        self._prepared: dict[object, Collective] = {}
        self._handles: list[MPI.Prequest | MPI.Datatype] = []

    def prepare(self, op: AllGather | AllReduce) -> Collective:
        is_gather, out = isinstance(op, AllGather), self._get_array(op.out)
        details = (op.offsets, op.root_only) if isinstance(op, AllGather) else ()
        key = is_gather, details, self._workspace[op.inputs[0]], self._workspace[op.out]
        if key not in self._prepared:
            if isinstance(op, AllGather):
                self._prepared[key] = _AllGather(self, op, out)
            elif self._is_ordered:
                self._prepared[key] = _OrderedAllReduce(self, self._get_array(op.partial), out)
            else:
                self._prepared[key] = _NativeAllReduce(self._get_array(op.partial), out)
        return self._prepared[key]

    def close(self) -> None:
        self._prepared.clear()
        while self._handles:
            self._handles.pop().Free()

    def create_messages(
        self, sends: Iterable[Message], receives: Iterable[Message]
    ) -> _PersistentMessages:
        messages = _PersistentMessages(sends, receives)
        self._handles += messages.requests
        return messages

    def commit_datatype(self, datatype: MPI.Datatype) -> MPI.Datatype:
        self._handles.append(datatype.Commit())
        return datatype

    def _get_array(self, buffer: Buffer) -> NDArray[Any]:
        array = self._workspace[buffer]
        return self._workspace.device.download(array, array.row_count)  # a view, on the CPU


class _AllGather(Collective):
    def __init__(self, factory: CollectiveFactory, op: AllGather, array: NDArray[Any]) -> None:
        self._factory, self._op, self._array = factory, op, array
        self._get_messages = cache(self._create_messages)

    def run(self, row_count: int) -> int:
        return self._get_messages(row_count).run()

    def _create_messages(self, row_count: int) -> _PersistentMessages:
        to_all, local = not self._op.root_only, self._describe_shard(RANK, row_count)
        sends = [(peer, *local) for peer in PEERS if to_all or peer == 0]
        senders = PEERS if to_all or RANK == 0 else []
        receives = [(peer, *self._describe_shard(peer, row_count)) for peer in senders]
        return self._factory.create_messages(sends, receives)

    def _describe_shard(self, rank: int, row_count: int) -> tuple[NDArray[Any], int, MPI.Datatype]:
        start, end = (-(-column // GROUP_SIZE) for column in self._op.offsets[rank : rank + 2])
        group_count, stride, is_int8 = (
            end - start,
            self._array.strides[0],
            self._op.out.dtype is DType.INT8,
        )
        group_bytes = TILE_BYTES if is_int8 else GROUP_SIZE * self._array.itemsize
        if is_int8 and row_count < TILE_SIZE:  # a decode step fills only a part of its tile
            offsets, sizes = zip(*get_used_byte_ranges(row_count))
            group = self._factory.commit_datatype(MPI.BYTE.Create_hindexed(sizes, offsets))
            datatype = group.Create_hvector(group_count, 1, group_bytes)
        else:
            count = -(-row_count // TILE_SIZE) if is_int8 else row_count
            datatype = MPI.BYTE.Create_hvector(count, group_count * group_bytes, stride)
        first_byte = self._array.view(np.uint8).ravel()[start * group_bytes :]
        return first_byte, 1, self._factory.commit_datatype(datatype)


class _OrderedAllReduce(Collective):
    """Each element is ((rank 0's + rank 1's) + rank 2's) + ..., whichever rank adds.

    Every rank sums all of a small batch. Of a large one, each sums a part and broadcasts it.
    """

    def __init__(self, factory: CollectiveFactory, source: Floats, out: Floats) -> None:
        self._factory, self._stride = factory, source.shape[1]
        self._source, self._out = source.ravel(), out.ravel()
        part_size = max(_MAX_ONE_HOP_FLOATS, source.size // SIZE + 2 * GROUP_SIZE)
        shape = len(PEERS), source.size if SIZE <= 2 else part_size
        self._receive_buffers = dict(zip(PEERS, allocate_host_array(shape, np.float32)))
        self._get_phases = cache(self._create_phases)

    def run(self, row_count: int) -> int:
        scatter, additions, gather = self._get_phases(row_count)
        bytes_sent = scatter.run()
        for add in additions:
            add()
        return bytes_sent + gather.run() if gather else bytes_sent

    def _create_phases(
        self, row_count: int
    ) -> tuple[_PersistentMessages, list[Callable[[], Any]], _PersistentMessages | None]:
        def describe(peer: int, floats: Floats) -> Message:
            return peer, floats, floats.size, MPI.FLOAT

        size = row_count * self._stride
        is_one_hop = SIZE <= 2 or size <= _MAX_ONE_HOP_FLOATS
        offsets = compute_shard_offsets(size, GROUP_SIZE, [1] * SIZE)
        parts = [slice(size) if is_one_hop else slice(*offsets[r : r + 2]) for r in range(SIZE)]
        total = self._out[parts[RANK]]
        terms = {peer: buffer[: total.size] for peer, buffer in self._receive_buffers.items()}
        terms[RANK] = self._source[parts[RANK]]

        scatter = self._factory.create_messages(
            [describe(peer, self._source[parts[peer]]) for peer in PEERS],
            [describe(peer, terms[peer]) for peer in PEERS],
        )
        additions: list[Callable[[], Any]] = [
            partial(np.add, total if rank > 1 else terms[0], terms[rank], total)
            for rank in range(1, SIZE)
        ] or [partial(np.copyto, total, terms[0])]
        gather = None if is_one_hop else self._factory.create_messages(
            [describe(peer, total) for peer in PEERS],
            [describe(peer, self._out[parts[peer]]) for peer in PEERS],
        )  # fmt: skip
        return scatter, additions, gather


class _NativeAllReduce(Collective):
    """MPI chooses the order, from the size of the message among other things."""

    def __init__(self, source: Floats, out: Floats) -> None:
        self._source, self._out = source, out

    def run(self, row_count: int) -> int:
        source = self._source[:row_count]
        wait_for_requests([COMM.Iallreduce(source, self._out[:row_count])])
        return 2 * source.nbytes * (SIZE - 1) // SIZE  # MPI does not report it; this is the minimum
