"""Seeded weights for any config, for benchmarks and checks that need no download.

A weight depends only on the seed, the tensor name and its index. It is derived from PCG64's raw
output, which is stable across numpy versions, by arithmetic that rounds identically everywhere.
"""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmrun.core.checkpoint import Checkpoint
from llmrun.core.config import ModelConfig
from llmrun.core.quant_types import Q8_0, SUPER_BLOCK_SIZE, QuantizedRows, QuantType
from llmrun.core.tensor import Rows, Tensor
from llmrun.loader.files import get_directory_name
from llmrun.loader.hf_config import read_hf_config
from llmrun.loader.model_files import ModelFiles
from llmrun.models import get_architecture
from llmrun.models.decoder import ATTENTION_PROJECTIONS, MLP_PROJECTIONS
from llmrun.models.tensor_spec import TensorSpec

_BYTE_VALUES = np.arange(-255, 256, 2) / 255  # maps a random byte to [-1, 1]
_SEED_NAMES = {"lm_head": "classifier"}  # the golden digests depend on these strings


def open_random_model(path: Path, context: int | None) -> ModelFiles:
    """Open the model that a config.json describes, with seeded weights and no tokenizer."""
    config = read_hf_config(path).with_context(context)
    name = get_directory_name(path.parent) if path.name == "config.json" else path.stem
    return ModelFiles(name, create_random_checkpoint(config), (), lambda: None)


def create_random_checkpoint(
    config: ModelConfig,
    seed: int = 0,
    *,
    tied: bool = False,
    biases: bool = False,
    head_norms: bool = False,
    post_norms: bool = False,
    quant_type: QuantType | None = Q8_0,
) -> Checkpoint:
    """Create the weights of `config.family`. The flags are shortcuts that modify `config`.

    `head_norms` selects Qwen3's layers, and `post_norms` Gemma 3's, which have head norms too.
    A matrix is float32 if `quant_type` is None or its block size does not divide the row length.
    """
    if tied:
        config = replace(config, tie_word_embeddings=True)
    if biases:
        config = replace(config, biased_projections=ATTENTION_PROJECTIONS + MLP_PROJECTIONS)
    if head_norms or post_norms:
        config = replace(config, family="gemma3" if post_norms else "qwen3")
    specs = get_architecture(config.family).iterate_tensor_specs(config)
    weights = {spec.name: create_random_tensor(spec, seed, quant_type) for spec in specs}
    origin = partial(create_random_checkpoint, config, seed, quant_type=quant_type)
    return Checkpoint(config, weights, origin)


def create_random_tensor(spec: TensorSpec, seed: int, quant_type: QuantType | None) -> Tensor:
    column_count, quant_type = spec.shape[-1], quant_type and (spec.random_quant_type or quant_type)
    entropy = (seed, int.from_bytes(_SEED_NAMES.get(spec.name, spec.name).encode(), "little"))
    if quant_type and spec.is_matrix and column_count % _get_block_size(quant_type) == 0:
        generator = _QuantizedRowGenerator(entropy, column_count, quant_type)
        return Tensor(spec.name, spec.shape, quant_type.name, quant_type, generator.read)

    if spec.random_range:
        low, high = spec.random_range
        values = low + (high - low) * (_BYTE_VALUES + 1) / 2
    elif spec.output_axis == -2:
        values = _BYTE_VALUES * math.sqrt(3 / column_count)  # preserves the input's variance
    else:
        values = _BYTE_VALUES / 4 + (1 if spec.tensor_kind == "norm" else 0)
    table = values.astype(np.float32)

    def read(start: int, stop: int) -> Rows:
        return table[_generate_bytes(entropy, start, stop, column_count)]

    return Tensor(spec.name, spec.shape, "F32", None, read)


class _QuantizedRowGenerator:
    """Uniform quants, with scales that roughly preserve the variance of a matmul's input."""

    def __init__(self, entropy: tuple[int, ...], column_count: int, quant_type: QuantType) -> None:
        self._entropy, self._column_count, self._quant_type = entropy, column_count, quant_type
        value_count = 256 if quant_type.table else 1 << quant_type.bits
        mean_scale_factor = 32 if quant_type.has_super_blocks else 1
        scale = math.sqrt(12 / column_count) / value_count / mean_scale_factor
        scales = scale * (1 + _BYTE_VALUES / 2)
        self._offsets = (scales * (1 - value_count) / 2).astype(np.float16)  # for a mean of 0
        # Signs alternate, as in real files, so that the mean quant of -0.5 does not bias the sums.
        signs = 1 if quant_type.has_offset else np.resize([1, -1], 256)
        self._scales = (scales * signs).astype(quant_type.scale_type)
        if quant_type.scale_type == "uint8":  # exponents, for values up to 12 instead of 128
            self._scales = (np.frexp(scales * 12)[1] + 127).astype(np.uint8)

    def read(self, start: int, stop: int) -> QuantizedRows:
        def generate(stream: int, columns_per_byte: int) -> NDArray[np.uint8]:
            row_size = self._column_count // columns_per_byte
            return _generate_bytes((*self._entropy, stream), start, stop, row_size)

        quant_type = self._quant_type
        quants, scale_indices = generate(1, 1), generate(2, _get_block_size(quant_type))
        if quant_type.bits < 8:
            quants &= (1 << quant_type.bits) - 1
        arrays: dict[str, Any] = {"scales": self._scales.take(scale_indices)}
        if quant_type.has_offset:
            arrays["offsets"] = self._offsets.take(scale_indices)
        if quant_type.has_super_blocks:
            noise = generate(3, quant_type.group_size).view(np.int8)
            arrays["scale_factors"] = noise & 63 if quant_type.has_offset else noise >> 1
            if quant_type.has_offset:  # close to the scale factor, to keep each mean near 0
                arrays["offset_factors"] = (noise ^ noise >> 6 & 3) & 63
        return QuantizedRows(quant_type, quants, **arrays)


def _get_block_size(quant_type: QuantType) -> int:
    return SUPER_BLOCK_SIZE if quant_type.has_super_blocks else quant_type.group_size


def _generate_bytes(
    entropy: tuple[int, ...], start: int, stop: int, row_size: int
) -> NDArray[np.uint8]:
    """Return rows [start, stop) of the random stream, viewed as rows of `row_size` bytes."""
    first_word, byte_offset = divmod(start * row_size, 8)
    size = (stop - start) * row_size
    generator = np.random.PCG64(entropy)
    generator.advance(first_word)
    words = generator.random_raw(-(-(byte_offset + size) // 8))
    return words.view(np.uint8)[byte_offset : byte_offset + size].reshape(stop - start, row_size)
