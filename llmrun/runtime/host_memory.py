"""Zeroed, page-aligned memory that costs nothing until it is touched."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from llmrun.core.errors import OutOfMemoryError
from llmrun.core.sizes import format_size

_HUGE_PAGE_BYTES = 2 << 20


def allocate_host_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    is_huge = size >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE")
    # For alignment, and because kernels read slightly past the end.
    padding = mmap.PAGESIZE + (_HUGE_PAGE_BYTES if is_huge else 0)
    try:
        pages = mmap.mmap(-1, size + padding, mmap.MAP_PRIVATE)
    except OSError as error:
        raise OutOfMemoryError(f"cannot allocate {format_size(size)}: {error.strerror}") from None
    start = 0
    if is_huge:  # streaming through small pages thrashes the TLB
        start = -np.frombuffer(pages, np.uint8).ctypes.data % _HUGE_PAGE_BYTES
        with suppress(OSError):
            pages.madvise(
                mmap.MADV_HUGEPAGE, start, round(size / _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
            )
    return np.ndarray(shape, dtype, pages, start)
