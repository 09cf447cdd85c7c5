"""What each block of the grid does with one row of the stage table."""

from collections.abc import Sequence

from llmrun.backends.cuda.kernels import matmul
from llmrun.backends.cuda.kernels.threads import SCRATCH_BYTES, get_ptx, grid_stride_loop, prefetch
from llmrun.compiler import I64, Kernel, Pointer, Value, minimum, switch, where
from llmrun.runtime.stages import (
    ARGUMENTS,
    COUNT_ADDRESS,
    ITEMS_PER_UNIT,
    KERNEL,
    PREFETCH,
    STAGE_BYTES,
    UNIT_SIZE,
)


def emit_stage(kernels: Sequence[Kernel], address: Value) -> None:
    """Run this block's items of the stage at `address`, whose unit size is 1 or `ALL_ROWS`."""
    stage, scratch = (
        Pointer.from_address(address, I64),
        get_ptx().declare_shared_memory(SCRATCH_BYTES),
    )
    prefetch(stage, STAGE_BYTES, 2 * STAGE_BYTES)
    count = Pointer.from_address(stage[COUNT_ADDRESS], I64)[0]
    unit_count = where(stage[UNIT_SIZE] > 1, minimum(count, 1), count)
    kernel_index = stage[KERNEL] if len(kernels) > 1 else count * 0  # the simulator passes one
    for index in switch(kernel_index, range(len(kernels))):
        for item in grid_stride_loop(stage[ITEMS_PER_UNIT] * unit_count):
            arguments = kernels[index].unpack((stage + ARGUMENTS).address, item, address)
            kernels[index].emit(
                **{n: scratch if n == "scratch" else a for n, a in arguments.items()}
            )
    # The memory bus would be idle through the syncs and small stages before the next matmul.
    matmul.prefetch_panels(*(stage[word] for word in range(PREFETCH, ARGUMENTS)))
