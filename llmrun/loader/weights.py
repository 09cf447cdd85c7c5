"""Matching a file's tensors to an architecture's `TensorSpec`s."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from llmrun.core.errors import Error
from llmrun.core.tensor import Tensor
from llmrun.models.tensor_spec import TensorSpec
from llmrun.models.tensor_views import cast_to_float32, gather_row_blocks


def group_specs(
    specs: Iterable[TensorSpec], get_stored_name: Callable[[TensorSpec], str]
) -> dict[str, list[TensorSpec]]:
    """Map each tensor name in a file to the specs that are concatenated in that tensor."""
    groups: dict[str, list[TensorSpec]] = {}
    for spec in specs:
        groups.setdefault(get_stored_name(spec), []).append(spec)
    return groups


def get_fused_shape(specs: list[TensorSpec]) -> tuple[int, ...]:
    shape, axis = list(specs[0].shape), specs[0].output_axis
    shape[axis] = sum(spec.shape[axis] for spec in specs)
    return tuple(shape)


def find_stored_name(names: Sequence[str], tensors: Mapping[str, Tensor]) -> str:
    """Return the first of `names` that is in `tensors`, or else the first."""
    return next((name for name in names if name in tensors), names[0])


def load_weights(
    path: Path,
    tensors: Mapping[str, Tensor],
    groups: Mapping[str, list[TensorSpec]],
    convert_tensor: Callable[[TensorSpec, Tensor], Tensor],
) -> dict[str, Tensor]:
    """Return `Checkpoint.weights`, after checking that `tensors` match `groups` one to one."""
    weights = {}
    for name, specs in groups.items():
        if name not in tensors:
            raise Error(f"{path} lacks the tensor {name}")
        tensor = _check_shape(path, name, tensors[name], get_fused_shape(specs))
        if not specs[0].is_matrix:
            tensor = cast_to_float32(tensor)
        for spec, part in zip(specs, _split_tensor(tensor, specs)):
            weights[spec.name] = convert_tensor(spec, part)
    if unused := tensors.keys() - groups.keys():  # ignoring one would skip a part of the model
        raise Error(f"{path} has the tensor {min(unused)!r}, which its config does not describe")
    return weights


def _check_shape(path: Path, name: str, tensor: Tensor, expected: tuple[int, ...]) -> Tensor:
    """Axes of size 1 before the last are optional, since formats differ in them."""

    def squeeze(shape: tuple[int, ...]) -> list[int]:
        return [*(size for size in shape[:-1] if size != 1), shape[-1]]

    if squeeze(tensor.shape) != squeeze(expected):
        raise Error(
            f"{path}: {name} has shape {list(tensor.shape)}, "
            f"but the config requires {list(expected)}"
        )
    return replace(tensor, shape=expected)


def _split_tensor(tensor: Tensor, specs: list[TensorSpec]) -> list[Tensor]:
    if len(specs) == 1:
        return [tensor]
    parts, start = [], 0
    for spec in specs:
        end = start + spec.shape[spec.output_axis]
        if spec.output_axis == -1:
            part = tensor.slice_columns(start, end)
        elif len(spec.shape) == 2:
            part = tensor.slice_rows(start, end)
        else:  # the same rows of each expert
            block_size = math.gcd(start, end, tensor.shape[-2])
            blocks = np.arange(tensor.row_count // block_size).reshape(tensor.shape[0], -1)
            selected = blocks[:, start // block_size : end // block_size].ravel()
            part = gather_row_blocks(tensor, block_size, selected)
        parts.append(replace(part, shape=spec.shape))
        start = end
    return parts
