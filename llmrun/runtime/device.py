"""Memory on the host or on an accelerator, behind one interface."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from llmrun.core.errors import Error
from llmrun.runtime import machine
from llmrun.runtime.host_memory import allocate_host_array


class DeviceUnavailableError(Error):
    """This machine has no device that can run the model."""


@dataclass(eq=False)
class Allocation:
    """Zero-initialized device memory. `Device.resize` changes its address."""

    name: str
    size: int = 0
    address: int = 0


class DeviceArray(NamedTuple):
    """A two-dimensional view of an allocation."""

    allocation: Allocation
    row_count: int
    stride: int  # bytes from one row to the next
    dtype: np.dtype[Any]
    offset: int = 0  # in bytes

    @property
    def address(self) -> int:
        return self.allocation.address + self.offset

    def skip_bytes(self, byte_count: int) -> "DeviceArray":
        return self._replace(offset=self.offset + byte_count)

    def slice_rows(self, start: int, end: int) -> "DeviceArray":
        return self._replace(row_count=end - start, offset=self.offset + start * self.stride)

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        return self._replace(dtype=np.dtype(dtype))


class Device(ABC):
    """Each call takes effect after all earlier ones. Host arrays must be contiguous."""

    name: str
    memory_name = "memory"  # devices with the same value share a memory budget

    def __init__(self) -> None:
        self.allocations: dict[Allocation, None] = {}
        self.layout_version = 0  # increases when an existing allocation may have moved

    @abstractmethod
    def get_free_memory(self) -> int: ...

    @abstractmethod
    def write(self, target: DeviceArray, source: NDArray[Any]) -> None:
        """Copy `source` to the start of `target`."""

    @abstractmethod
    def download(self, array: DeviceArray, row_count: int) -> NDArray[Any]:
        """Return the first rows, `stride` bytes each. They are valid until the next step."""

    @abstractmethod
    def copy(self, source: Allocation, target: Allocation) -> None: ...

    @abstractmethod
    def _allocate(self, size: int) -> int:
        """Return the address of new zeroed memory, or raise `OutOfMemoryError`."""

    @abstractmethod
    def _free(self, allocation: Allocation) -> None: ...

    def write_bytes(self, target: DeviceArray, data: bytes) -> None:
        self.write(target, np.frombuffer(data, np.uint8))

    @contextmanager
    def map_for_writing(self, array: DeviceArray) -> Iterator[NDArray[Any]]:
        """Yield host rows whose content is in `array` after the block. Any thread may call it."""
        staging = np.empty((array.row_count, array.stride), np.uint8)
        yield staging.view(array.dtype)
        self.write(array, staging)

    def allocate(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        allocation, dtype = Allocation(name), np.dtype(dtype)
        stride = math.prod(shape[1:]) * dtype.itemsize
        self._assign_memory(allocation, shape[0] * stride)
        return DeviceArray(allocation, shape[0], stride, dtype)

    def upload(self, name: str, source: NDArray[Any]) -> DeviceArray:
        array = self.allocate(name, source.shape, source.dtype)
        self.write(array, source)
        return array

    def resize(self, allocation: Allocation, size: int) -> None:
        """Replace the content with `size` zero bytes. After a failure, the size is 0."""
        self.layout_version += 1
        self.free(allocation)
        self._assign_memory(allocation, size)

    def _assign_memory(self, allocation: Allocation, size: int) -> None:
        allocation.address, allocation.size = self._allocate(size), size
        self.allocations[allocation] = None

    def free(self, allocation: Allocation) -> None:
        if allocation in self.allocations:
            del self.allocations[allocation]
            self._free(allocation)
            allocation.address = allocation.size = 0

    def close(self) -> None:
        for allocation in list(self.allocations):
            self.free(allocation)


class HostDevice(Device):
    """The CPU's memory. Pages cost nothing until they are touched, and reads copy nothing."""

    name = "this machine"

    def __init__(self) -> None:
        super().__init__()
        self._memory: dict[int, NDArray[np.uint8]] = {}  # by address

    def get_free_memory(self) -> int:
        return machine.get_available_memory()

    def get_bytes(self, allocation: Allocation) -> NDArray[np.uint8]:
        return self._memory[allocation.address]

    def write(self, target: DeviceArray, source: NDArray[Any]) -> None:
        memory = self._memory[target.allocation.address]
        np.ndarray(source.shape, source.dtype, memory, target.offset)[...] = source

    def write_bytes(self, target: DeviceArray, data: bytes) -> None:
        """Each step calls this with cold caches, where a numpy call takes tens of microseconds."""
        memory = self._memory[target.allocation.address].data
        memory[target.offset : target.offset + len(data)] = data

    def download(self, array: DeviceArray, row_count: int) -> NDArray[Any]:
        shape = row_count, array.stride // array.dtype.itemsize
        return np.ndarray(shape, array.dtype, self._memory[array.allocation.address], array.offset)

    def copy(self, source: Allocation, target: Allocation) -> None:
        np.copyto(self.get_bytes(target), self.get_bytes(source))

    @contextmanager
    def map_for_writing(self, array: DeviceArray) -> Iterator[NDArray[Any]]:
        yield self.download(array, array.row_count)

    def _allocate(self, size: int) -> int:
        memory = allocate_host_array((max(size, 1),), np.uint8)
        self._memory[address := memory.ctypes.data] = memory
        return address

    def _free(self, allocation: Allocation) -> None:
        del self._memory[allocation.address]
