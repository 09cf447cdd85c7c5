"""Writing llama2.c's version 2 checkpoints and their tokenizers, for runq.c."""

import math
from pathlib import Path
from typing import BinaryIO

import numpy as np

from llmrun.core.config import ModelConfig
from llmrun.core.errors import Error
from llmrun.core.quant_types import GROUP_SIZE, Q8_F32, QuantizedRows
from llmrun.core.rope_scaling import round_to_float32
from llmrun.core.tensor import Rows, Tensor
from llmrun.loader import llama2c
from llmrun.loader.export.atomic_file import AtomicFileWriter
from llmrun.loader.export.quantizer import Quantizer, WeightType, quantize_q8_0
from llmrun.loader.model_files import ModelFiles
from llmrun.loader.vocabularies import serialize_tokenizer_bin

_VERSION = 2


def write_llama2c(
    files: ModelFiles,
    output_path: Path,
    weight_type: WeightType,
    quantizer: Quantizer,
    file_writer: AtomicFileWriter,
) -> tuple[Path, ...]:
    config, weights = files.checkpoint.config, files.checkpoint.weights
    if features := _find_unsupported_features(config):
        raise Error(f"llama2.c cannot represent {files.name}: it has {', '.join(features)}")
    temp_path = file_writer.create_temp_file(output_path)
    tokenizer_path = _write_tokenizer(files, output_path, file_writer)

    group_size = _select_group_size(config)
    sizes = (config.dim, config.hidden_dim, config.n_layers, config.n_heads, config.n_kv_heads)
    sizes_and_flags = (*sizes, config.vocab_size, config.context, config.tie_word_embeddings)
    with temp_path.open("wb") as file:
        file.write(llama2c.HEADER.pack(llama2c.MAGIC, _VERSION, *sizes_and_flags, group_size))
        for spec in llama2c.get_ordered_specs(config, _VERSION):
            tensor = llama2c.ARCHITECTURE.export_gguf_tensor(config, spec, weights[spec.name])
            if spec.is_matrix:
                _write_matrix(file, tensor, group_size, quantizer)
            else:
                file.writelines(chunk.tobytes() for chunk in quantizer.iterate_float_chunks(tensor))
    return (output_path, tokenizer_path) if tokenizer_path else (output_path,)


def _find_unsupported_features(config: ModelConfig) -> list[str]:
    if config.family != llama2c.ARCHITECTURE.name:
        return [f"the {config.family} architecture"]
    rope, eps = config.global_rope, config.norm_eps
    features = {
        f"RoPE theta {rope.theta:g} (not 10000)": rope.theta != 10000,
        "RoPE scaling": rope.scaling is not None,
        f"norm epsilon {eps:g} (not 1e-05)": eps != round_to_float32(1e-5),
        "a sliding window": any(window and window < config.context for window in config.windows),
        "biases": bool(config.biased_projections),
        "n_heads * head_dim != dim": config.n_heads * config.head_dim != config.dim,
    }
    return [feature for feature, is_present in features.items() if is_present]


def _select_group_size(config: ModelConfig) -> int:
    """runq.c requires a group size that divides every row length.

    16 is avoided: llmrun would run such groups natively, and sum them in a different order than
    the source's groups of 32. Smaller groups load as floats, which requantize to the source's.
    """
    divisor = math.gcd(GROUP_SIZE, config.dim, config.hidden_dim)
    return divisor if divisor == GROUP_SIZE else min(divisor, GROUP_SIZE // 4)


def _write_tokenizer(
    files: ModelFiles, output_path: Path, file_writer: AtomicFileWriter
) -> Path | None:
    """Write tokenizer.bin, runq.c's default, unless that file belongs to another model."""
    if (vocabulary := files.load_vocabulary()) is None:
        return None
    if vocabulary.size != (row_count := files.checkpoint.config.vocab_size):
        raise Error(
            f"llama2.c cannot represent {files.name}: "
            f"it has {row_count} embedding rows for {vocabulary.size} tokens"
        )
    content = serialize_tokenizer_bin(vocabulary)

    def has_content(path: Path) -> bool:
        return (
            path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
        )

    path = output_path.with_name("tokenizer.bin")
    model_specific_path = llama2c.get_model_tokenizer_path(output_path)
    is_in_use = path == output_path or (path.exists() and not has_content(path))
    if is_in_use or model_specific_path.exists():
        path = model_specific_path
    if not has_content(path):
        file_writer.create_temp_file(path).write_bytes(content)
    return path


def _write_matrix(file: BinaryIO, tensor: Tensor, group_size: int, quantizer: Quantizer) -> None:
    """Groups smaller than `GROUP_SIZE` repeat their scale, so the weights equal Q8_0's."""
    scale_chunks = []
    for rows in quantizer.iterate_quantized_chunks(tensor, _quantize_int8):
        file.write((rows.quants[:, : tensor.column_count] ^ 0x80).tobytes())
        scales = rows.scales.astype(np.float32).repeat(GROUP_SIZE // group_size, axis=1)
        scale_chunks.append(scales[:, : tensor.column_count // group_size].tobytes())
    file.writelines(scale_chunks)


def _quantize_int8(rows: Rows) -> QuantizedRows:
    if isinstance(rows, QuantizedRows) and rows.quant_type == Q8_F32:
        return rows
    return quantize_q8_0(rows)
