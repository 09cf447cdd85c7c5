"""The safetensors container, in one file or in several shards."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from llmrun.core.errors import Error
from llmrun.core.tensor import Tensor
from llmrun.loader.files import DataFile, read_json
from llmrun.loader.tensor_types import FLOAT_TYPES, TensorType

WEIGHTS_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"


def get_weight_paths(directory: Path) -> list[Path]:
    """Return the expected paths of a directory's weight files, whether or not they exist."""
    index_path = directory / INDEX_NAME
    if (directory / WEIGHTS_NAME).exists() or not index_path.exists():
        return [directory / WEIGHTS_NAME]
    weight_map = read_json(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise Error(f"{index_path} lacks a weight_map")
    for name in weight_map.values():
        # Only the name is checked: in the hub's cache, every file is a symlink to elsewhere.
        if not (isinstance(name, str) and name.isprintable() and Path(name).name == name != ".."):
            raise Error(f"{index_path} names the shard {name!r}, which is outside its directory")
    return [directory / name for name in sorted(set(weight_map.values()))]


def read_tensors(
    path: Path,
    name_filter: Callable[[str], bool],
    tensor_types: Mapping[str, TensorType] = FLOAT_TYPES,
) -> dict[str, Tensor]:
    file = DataFile(path)
    header_size = int.from_bytes(file.read_bytes(0, 8), "little")
    data_start = 8 + header_size
    file.require_size(data_start)
    header = file.read_json(8, header_size)
    header.pop("__metadata__", None)

    tensors, extents = {}, []
    for name, entry in header.items():
        if not _is_valid_entry(entry):
            raise Error(f"{path} is corrupt: the header entry of tensor {name!r} is malformed")
        start, end = (data_start + offset for offset in entry["data_offsets"])
        extents.append((start, end, name))
        if not name_filter(name):
            continue
        if (tensor_type := tensor_types.get(entry["dtype"])) is None:
            raise Error(
                f"{path}: tensor {name!r} has type {entry['dtype']!r}, "
                f"which is not supported (only {', '.join(tensor_types)})"
            )
        tensor = tensors[name] = tensor_type.create_tensor(file, name, entry["shape"], start)
        if (size := tensor_type.get_byte_count(tensor.element_count)) != end - start:
            raise Error(
                f"{path} is corrupt: tensor {name!r} needs {size:,} bytes, but has {end - start:,}"
            )
    file.check_extents(extents)
    return tensors


def _is_valid_entry(entry: Any) -> bool:
    match entry:
        case {"dtype": str(), "shape": [*shape], "data_offsets": [start, end]}:
            return all(type(n) is int and 0 <= n < 2**63 for n in (*shape, start, end))
    return False
