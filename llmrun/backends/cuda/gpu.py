"""A real GPU, through numba-cuda."""

import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from cuda.core import CUDAError
from numba import cuda
from numba.cuda.core.errors import NumbaPerformanceWarning
from numba.cuda.cudadrv import libs, nvvm
from numba.cuda.cudadrv.driver import CudaAPIError, driver, find_driver
from numba.cuda.cudadrv.error import CudaSupportError
from numpy.typing import NDArray

from llmrun.backends.cuda.compiler import compile_persistent_kernel
from llmrun.backends.cuda.device import INSTALL_HINT, CudaDevice, Launch
from llmrun.backends.cuda.kernels.threads import THREAD_COUNT
from llmrun.compiler import Kernel
from llmrun.core.errors import Error, OutOfMemoryError
from llmrun.runtime.device import Allocation, DeviceArray, DeviceUnavailableError

_MIN_COMPUTE_CAPABILITY = (8, 0)  # for the tensor cores' int8 shapes


class Gpu(CudaDevice):
    """The first visible GPU. All work goes to the default stream, which keeps it in order."""

    def __init__(self) -> None:
        super().__init__()
        _require_driver()
        device = _get_usable_device()
        self.name, self.l2_cache_bytes = device.name, device.L2_CACHE_SIZE
        self._pinned_buffers: dict[Allocation, NDArray[np.uint8]] = {}
        weakref.finalize(self, _free_all, self.allocations)  # for a model that is dropped unclosed

    def get_free_memory(self) -> int:
        return int(self._call("cuMemGetInfo")[0])

    def write(self, target: DeviceArray, source: NDArray[Any]) -> None:
        self._call("cuMemcpyHtoD", target.address, source.ctypes.data, source.nbytes)

    def download(self, array: DeviceArray, row_count: int) -> NDArray[Any]:
        self._call("cuCtxSynchronize")  # even for no rows, so that a step reports its own failure
        size, pinned = row_count * array.stride, self._pinned_buffers.get(array.allocation)
        if pinned is None or pinned.size < size:
            with self._use_context():
                capacity = max(1, min(2 * size, array.allocation.size))
                pinned = self._pinned_buffers[array.allocation] = cuda.pinned_array(capacity, "u1")
        if size:
            self._call("cuMemcpyDtoH", pinned.ctypes.data, array.address, size)
        return pinned[:size].reshape(row_count, array.stride).view(array.dtype)

    def copy(self, source: Allocation, target: Allocation) -> None:
        self._call("cuMemcpyDtoD", target.address, source.address, source.size)

    def compile(self, kernels: Sequence[Kernel]) -> Launch:
        with self._use_context(), warnings.catch_warnings():
            warnings.simplefilter("ignore", NumbaPerformanceWarning)  # a small GPU has few blocks
            persistent_kernel = compile_persistent_kernel(kernels)
            (compiled,) = persistent_kernel.overloads.values()
            # A grid-wide sync requires all blocks to be resident, which limits the grid.
            configured = persistent_kernel[
                compiled.max_cooperative_grid_blocks(THREAD_COUNT), THREAD_COUNT
            ]

        def launch(address: int, stage_count: int) -> None:
            with self._use_context():
                configured(address, stage_count)

        return launch

    def _allocate(self, size: int) -> int:
        self.check_free_memory(size)
        address = int(self._call("cuMemAlloc", max(size, 1)))
        self._call("cuMemsetD8", address, 0, size)
        return address

    def _free(self, allocation: Allocation) -> None:
        self._pinned_buffers.pop(allocation, None)
        _free_all([allocation])

    def _call(self, function: str, *arguments: int) -> Any:
        with self._use_context():
            return getattr(driver, function)(*arguments)

    @contextmanager
    def _use_context(self) -> Iterator[None]:
        try:
            cuda.current_context()  # binds the GPU to whichever thread is running the model now
            yield
        except (CudaAPIError, CUDAError) as error:
            error_type = OutOfMemoryError if "OUT_OF_MEMORY" in str(error) else Error
            raise error_type(f"{self.name} failed: {_describe_error(error)}") from None


def _free_all(allocations: Iterable[Allocation]) -> None:
    for allocation in allocations:
        with suppress(CudaAPIError, CUDAError):  # a failed GPU has already reported its error
            cuda.current_context()
            driver.cuMemFree(allocation.address)


def _require_driver() -> None:
    try:
        find_driver()
    except CudaSupportError:
        raise DeviceUnavailableError(
            "the cuda backend needs NVIDIA's driver, which was not found"
        ) from None
    try:
        supported, _ = driver.get_version()
    except CudaSupportError:
        reason, *_ = driver.initialization_error.split(" (")  # drops the repeated error name
        raise DeviceUnavailableError(
            f"the cuda backend found no NVIDIA GPU to use: {reason}"
        ) from None
    if supported < (required := _get_compiler_version()):
        raise DeviceUnavailableError(
            f"the cuda backend needs a driver for CUDA {required}; this one is for CUDA {supported}"
        )


def _get_compiler_version() -> int:
    """Return the major CUDA version. numba-cuda does not install NVVM, NVRTC or cudadevrt."""
    with suppress(RuntimeError):  # without NVRTC
        if nvvm.is_available() and Path(libs.get_cudalib("cudadevrt", static=True)).is_file():
            return int(cuda.runtime.get_version()[0])
    raise DeviceUnavailableError(f"the cuda backend needs NVIDIA's compilers: {INSTALL_HINT}")


def _get_usable_device() -> Any:
    try:
        device = cuda.get_current_device()
    except (CudaAPIError, CUDAError) as error:  # such as exclusive use by another process
        raise DeviceUnavailableError(
            f"the cuda backend cannot use the GPU: {_describe_error(error)}"
        ) from None
    if device.compute_capability < _MIN_COMPUTE_CAPABILITY:
        capability = "{}.{}".format(*device.compute_capability)
        raise DeviceUnavailableError(
            f"the cuda backend needs compute capability 8.0; {device.name} has {capability}"
        )
    if not device.COOPERATIVE_LAUNCH:
        raise DeviceUnavailableError(
            f"the cuda backend needs cooperative launches; {device.name} has none"
        )
    return device


def _describe_error(error: Exception) -> str:
    return " ".join(str(getattr(error, "msg", error)).split())
