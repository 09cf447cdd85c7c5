"""The GGUF container: metadata and tensors, in one file or in several shards.

The gguf package's reader takes seconds on a large vocabulary, and does not validate sizes.
"""

import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llmrun.core.errors import Error
from llmrun.core.tensor import Tensor
from llmrun.loader.files import DataFile
from llmrun.loader.tensor_types import GGUF_TYPES, TensorType
from llmrun.models.gguf_constants import get_gguf_type_names
from llmrun.models.metadata import MetadataReader

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 << 20  # a vocabulary of 262,144 tokens with its merges takes about 16 MB
MAX_ENTRIES = 1 << 16  # keys, or tensors
SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")

_SCALAR_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd"))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class GgufContainer:
    keys: dict[str, Any]
    tensors: dict[str, Tensor]
    paths: tuple[Path, ...]


def get_shard_paths(path: Path) -> list[Path]:
    """Return the paths of all shards, derived from the name of one."""
    if not (suffix := SHARD_SUFFIX.search(path.name)):
        return [path]
    return [
        path.with_name(SHARD_SUFFIX.sub(f"-{number:05}-of-{suffix[2]}", path.name))
        for number in range(1, max(int(suffix[2]), 1) + 1)
    ]


def read_container(path: Path) -> GgufContainer:
    paths = get_shard_paths(path)
    headers, tensors = [], dict[str, Tensor]()
    for index, shard_path in enumerate(paths):
        header = _HeaderParser(DataFile(shard_path))
        split = MetadataReader(shard_path, header.keys, "split.")
        number = split.get_int("no", 0, min_value=0) + 1
        count = split.get_int("count", 1, min_value=0) or 1
        if (number, count) != (index + 1, len(paths)):
            raise Error(
                f"{shard_path} is shard {number} of {count}, "
                f"so its name must end in -{number:05}-of-{count:05}.gguf"
            )
        if duplicates := tensors.keys() & header.tensors.keys():
            raise Error(f"{shard_path} has a duplicate of the tensor {min(duplicates)!r}")
        tensors |= header.tensors
        headers.append(header)
    return GgufContainer(headers[0].keys, tensors, tuple(paths))


class _HeaderParser:
    """Parses one file's header into `keys` and `tensors`."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._position = len(MAGIC)
        if file.read_bytes(0, len(MAGIC)) != MAGIC:
            raise Error(f"{file.path} is not a GGUF file: it starts with {file.first_bytes[:4]!r}")
        size = min(file.size, MAX_HEADER_BYTES)
        with mmap.mmap(file.descriptor, size, access=mmap.ACCESS_READ) as self._data:
            self._check_version()
            tensor_count, key_count = self._read_count("tensors"), self._read_count("keys")
            self.keys = {self._read_string(): self._read_value() for _ in range(key_count)}
            tensor_infos = [self._read_tensor_info() for _ in range(tensor_count)]

        alignment = MetadataReader(file.path, self.keys).get_int("general.alignment", 32)
        data_start = self._position + -self._position % alignment
        self.tensors: dict[str, Tensor] = {}
        extents = []
        for name, shape, tensor_type, offset in tensor_infos:
            if name in self.tensors:
                raise self._make_error(f"it lists the tensor {name!r} twice")
            if offset % alignment:
                raise self._make_error(f"tensor {name!r} is not aligned to {alignment} bytes")
            start = data_start + offset
            tensor = self.tensors[name] = tensor_type.create_tensor(file, name, shape, start)
            extents.append((start, start + tensor_type.get_byte_count(tensor.element_count), name))
        file.check_extents(extents)

    def _check_version(self) -> None:
        version = self._read_scalar("I")
        if version not in (2, 3):
            cause = "is big-endian" if version > 0xFFFF else f"has GGUF version {version}"
            raise Error(f"{self._file.path} {cause}; only little-endian versions 2 and 3 are read")

    def _read_count(self, label: str) -> int:
        count: int = self._read_scalar("Q")
        if count > MAX_ENTRIES:
            raise self._make_error(f"it declares {count:,} {label}; the limit is {MAX_ENTRIES:,}")
        return count

    def _read_value(self) -> Any:
        value_type = self._read_scalar("I")
        if value_type == _STRING:
            return self._read_string()
        if value_type != _ARRAY:
            return self._read_scalar(self._get_scalar_format(value_type))
        item_type, count = self._read_scalar("I"), self._read_scalar("Q")
        if item_type == _STRING:
            return self._read_strings(count)
        dtype = np.dtype("<" + self._get_scalar_format(item_type))
        return np.frombuffer(self._read_bytes(count * dtype.itemsize), dtype)

    def _read_tensor_info(self) -> tuple[str, list[int], TensorType, int]:
        name, rank = self._read_string(), self._read_scalar("I")
        if rank > 4:
            raise self._make_error(f"a tensor declares {rank:,} dimensions")
        shape = [self._read_scalar("Q") for _ in range(rank)][::-1]
        type_id, offset = self._read_scalar("I"), self._read_scalar("Q")
        if (type_name := get_gguf_type_names().get(type_id, str(type_id))) not in GGUF_TYPES:
            raise Error(
                f"{self._file.path}: tensor {name!r} has type {type_name}, "
                f"which is not supported (only {', '.join(GGUF_TYPES)})"
            )
        return name, shape, GGUF_TYPES[type_name], offset

    def _read_strings(self, count: int) -> list[str]:
        """The hot loop: it runs for every token and merge of the vocabulary."""
        self._check_bounds(self._position + count * _LENGTH.size)
        data, end, strings = self._data, self._position, []
        unpack_length, size = _LENGTH.unpack_from, len(data)
        for _ in range(count):
            start = end + 8
            end = start + unpack_length(data, end)[0] if start <= size else start
            if end > size:
                self._check_bounds(end)
            strings.append(data[start:end].decode("utf-8", "replace"))
        self._position = end
        return strings

    def _read_string(self) -> str:
        return self._read_strings(1)[0]

    def _get_scalar_format(self, value_type: int) -> str:
        if value_type not in _SCALAR_FORMATS:
            raise self._make_error(f"a key has the unknown value type {value_type}")
        return _SCALAR_FORMATS[value_type]

    def _read_scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self._read_bytes(struct.calcsize("<" + code)))[0]

    def _read_bytes(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        self._check_bounds(self._position)
        return self._data[start : self._position]

    def _check_bounds(self, end: int) -> None:
        self._file.require_size(end)
        if end > MAX_HEADER_BYTES:
            raise self._make_error(f"its header exceeds the limit of {MAX_HEADER_BYTES:,} bytes")

    def _make_error(self, cause: str) -> Error:
        return Error(f"{self._file.path} is corrupt: {cause}")
