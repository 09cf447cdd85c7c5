"""The device interface that the GPU and the simulator implement."""

import os
from abc import abstractmethod
from collections.abc import Callable, Sequence

from llmrun.compiler import Kernel
from llmrun.core.errors import OutOfMemoryError
from llmrun.core.sizes import format_size
from llmrun.runtime.device import Device

INSTALL_HINT = "pip install '.[cuda]' in llmrun's checkout"

type Launch = Callable[[int, int], None]
"""Takes a stage table's address and a stage count. A grid-wide sync follows each stage."""


class CudaDevice(Device):
    memory_name = "GPU memory"
    l2_cache_bytes: int

    @abstractmethod
    def compile(self, kernels: Sequence[Kernel]) -> Launch:
        """The KERNEL word of a stage is an index into `kernels`."""

    def check_free_memory(self, size: int) -> None:
        if size > (free_bytes := self.get_free_memory()):
            raise OutOfMemoryError(
                f"{self.name} is out of memory: another {format_size(size)} is needed, "
                f"and {format_size(free_bytes)} is free"
            )


def is_simulator_enabled() -> bool:
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")
