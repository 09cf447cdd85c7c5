"""Reading model files, with errors that name the file and the cause."""

import json
import os
import stat
import weakref
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from llmrun.core.errors import Error

MAX_JSON_BYTES = 256 << 20  # the largest tokenizer.json files have about 35 MB

_HTML_PAGE = "an HTML page; download the file itself (on the hub, from /resolve/, not /blob/)"
_FAILED_DOWNLOAD_SIGNATURES = {
    b"version https://git-lfs": "a git-lfs pointer; run `git lfs pull` to get the real file",
    b"<!doctype html": _HTML_PAGE,
    b"<html": _HTML_PAGE,
}


class DataFile:
    """A thread-safe open file, which is closed when the last reference to it is dropped.

    It reads into new arrays: the pages of an mmap would stay in the process's RSS after their use.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise Error(f"{path} is not a regular file")
            self.descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size
        self.first_bytes = self.read_bytes(0, min(self.size, 256))
        for signature, description in _FAILED_DOWNLOAD_SIGNATURES.items():
            if self.first_bytes.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith(signature):
                raise Error(f"{path} is {description}")

    def require_size(self, min_size: int) -> None:
        if min_size > self.size:
            raise Error(
                f"{self.path} is truncated or corrupt: "
                f"it must have at least {min_size:,} bytes, but has {self.size:,}"
            )

    def check_extents(self, extents: Iterable[tuple[int, int, str]]) -> None:
        """Check that the tensors' (start, end, name) ranges are in the file and do not overlap."""
        ordered = sorted(extents)
        self.require_size(max((end for _, end, _ in ordered), default=0))
        for (_, end, name), (next_start, _, next_name) in pairwise(ordered):
            if end > next_start:
                raise Error(f"{self.path} is corrupt: tensors {name!r} and {next_name!r} overlap")

    def read(self, offset: int, dtype: DTypeLike, count: int) -> NDArray[Any]:
        size = count * np.dtype(dtype).itemsize
        self.require_size(offset + size)
        data = np.empty(size, np.uint8)
        position = 0
        while position < size:
            try:
                byte_count = os.preadv(self.descriptor, [data[position:].data], offset + position)
            except OSError as error:
                raise Error(f"cannot read {self.path}: {error.strerror}") from None
            if not byte_count:
                raise Error(f"{self.path} was truncated while it was being read")
            position += byte_count
        return data.view(dtype)

    def read_bytes(self, offset: int, size: int) -> bytes:
        return self.read(offset, np.uint8, size).tobytes()

    def read_json(self, offset: int, size: int) -> dict[str, Any]:
        if size > MAX_JSON_BYTES:
            raise Error(f"{self.path} has {size:,} bytes of JSON; the limit is {MAX_JSON_BYTES:,}")
        try:
            value = json.loads(self.read_bytes(offset, size))
        except (ValueError, RecursionError) as error:
            raise Error(f"{self.path} does not contain valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise Error(f"{self.path} must contain a JSON object")
        return value


def get_directory_name(directory: Path) -> str:
    """Return the last component of the absolute path, without resolving symlinks."""
    return Path(os.path.abspath(directory)).name  # noqa: PTH100 (pathlib would resolve them)


def read_json(path: Path) -> dict[str, Any]:
    file = DataFile(path)
    return file.read_json(0, file.size)
