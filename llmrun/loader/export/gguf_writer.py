"""Writing GGUF files that llama.cpp runs, and from which llmrun restores the same config."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import (
    GGML_QUANT_VERSION,
    GGMLQuantizationType,
    GGUFType,
    GGUFValueType,
    GGUFWriter,
    LlamaFileType,
)
from numpy.typing import NDArray

from llmrun.core.checkpoint import Checkpoint
from llmrun.core.errors import Error
from llmrun.core.quant_types import GROUP_SIZE, QuantizedRows
from llmrun.core.tensor import Tensor
from llmrun.loader.export.atomic_file import AtomicFileWriter
from llmrun.loader.export.quantizer import Quantizer, WeightType, quantize_q4_0, quantize_q8_0
from llmrun.loader.model_files import ModelFiles
from llmrun.loader.sampling_defaults import export_gguf_sampling
from llmrun.loader.tensor_types import F32, GGUF_TYPES, MXFP4, Q4_0, Q8_0, Blocks, TensorType
from llmrun.loader.vocabularies.gguf_keys import has_phi3_added_tokens, write_gguf_vocabulary
from llmrun.loader.weights import get_fused_shape, group_specs
from llmrun.models import get_architecture

_QUANTIZE_FUNCTIONS: dict[str, Callable[[Any], QuantizedRows]] = {
    Q8_0.name: quantize_q8_0,
    Q4_0.name: quantize_q4_0,
    MXFP4.name: lambda rows: rows,  # written only if the source has this type
}


@dataclass(frozen=True)
class _OutputTensor:
    tensor_type: TensorType
    shape: tuple[int, ...]
    parts: list[Tensor]  # in file order


def write_gguf(
    files: ModelFiles,
    output_path: Path,
    weight_type: WeightType,
    quantizer: Quantizer,
    file_writer: AtomicFileWriter,
) -> tuple[Path, ...]:
    config = files.checkpoint.config
    architecture = get_architecture(config.family)
    if feature := architecture.find_unsupported_gguf_feature(config):
        raise Error(f"GGUF cannot represent {files.name}: it has {feature}")
    temp_path = file_writer.create_temp_file(output_path)
    writer = GGUFWriter(temp_path, architecture.name)
    _add_general_metadata(writer, files, weight_type)
    _add_values(writer, architecture.export_gguf_config(config), f"{architecture.name}.")
    _add_values(writer, export_gguf_sampling(files.defaults, config))

    config_tensors = architecture.get_gguf_config_tensors(config)
    tensors = _plan_tensors(files.checkpoint, weight_type)
    for name, values in config_tensors.items():
        _add_tensor_info(writer, name, F32, (len(values),))
    for name, tensor in tensors.items():
        _add_tensor_info(writer, name, tensor.tensor_type, tensor.shape)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    # The data is streamed: the library writes only whole tensors, which may take gigabytes.
    streams = [iter([np.array(values, np.float32)]) for values in config_tensors.values()]
    streams += [_iterate_tensor_data(tensor, quantizer) for tensor in tensors.values()]
    with temp_path.open("ab") as file:
        for chunks in streams:
            writer.write_padding(file, file.tell())
            file.writelines(chunk.tobytes() for chunk in chunks)
        writer.write_padding(file, file.tell())
    return (output_path,)


def _add_general_metadata(writer: GGUFWriter, files: ModelFiles, weight_type: WeightType) -> None:
    writer.add_type(GGUFType.MODEL)
    writer.add_name(_get_general_name(files))
    writer.add_file_type(LlamaFileType[f"MOSTLY_{weight_type.upper()}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    if vocabulary := files.load_vocabulary():
        write_gguf_vocabulary(vocabulary, writer, files.checkpoint.config.vocab_size)
    else:
        writer.add_tokenizer_model("none")


def _get_general_name(files: ModelFiles) -> str:
    """If the name contains "phi3", llama.cpp requires Phi-3's added tokens and their flags."""
    name = files.name.encode(errors="replace").decode()  # a file name may not be UTF-8
    name = re.sub(r"(?i)(phi)-?3", r"\1 3", name)
    vocabulary = files.load_vocabulary()
    return f"{name} (phi3)" if vocabulary and has_phi3_added_tokens(vocabulary) else name


def _add_values(writer: GGUFWriter, values: dict[str, Any], prefix: str = "") -> None:
    for key, value in values.items():
        # llama.cpp requires unsigned hyperparameters, where the library would infer INT32.
        value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(prefix + key, value, value_type)


def _plan_tensors(checkpoint: Checkpoint, weight_type: WeightType) -> dict[str, _OutputTensor]:
    config, weights = checkpoint.config, checkpoint.weights
    architecture = get_architecture(config.family)
    groups = group_specs(architecture.iterate_tensor_specs(config), lambda spec: spec.gguf_names[0])
    tensors = {}
    for name, specs in groups.items():
        first = specs[0]
        if not first.is_matrix or first.shape[-1] % GROUP_SIZE:
            tensor_type = F32
        elif all(weights[spec.name].quant_type == MXFP4.quant_type for spec in specs):
            tensor_type = MXFP4  # exact, and smaller than either `weight_type`
        elif weight_type == "q8_0" or weights[first.name] is checkpoint.lm_head:
            tensor_type = Q8_0  # lm_head is the matrix most sensitive to quantization
        else:
            tensor_type = Q4_0
        parts = [architecture.export_gguf_tensor(config, s, weights[s.name]) for s in specs]
        if len(parts) > 1 and len(first.shape) > -first.output_axis:  # fused within each expert
            parts = [part.select(index) for index in range(first.shape[0]) for part in parts]
        tensors[name] = _OutputTensor(tensor_type, get_fused_shape(specs), parts)
    return tensors


def _add_tensor_info(
    writer: GGUFWriter, name: str, tensor_type: TensorType, shape: tuple[int, ...]
) -> None:
    byte_count = tensor_type.get_byte_count(math.prod(shape))
    ggml_type = GGMLQuantizationType[tensor_type.name]
    writer.add_tensor_info(name, shape, tensor_type.block_dtype, byte_count, ggml_type)


def _iterate_tensor_data(tensor: _OutputTensor, quantizer: Quantizer) -> Iterator[NDArray[Any]]:
    for part in tensor.parts:
        if tensor.tensor_type is F32:
            yield from quantizer.iterate_float_chunks(part)
        else:
            quantize = _QUANTIZE_FUNCTIONS[tensor.tensor_type.name]
            yield from map(_pack_blocks, quantizer.iterate_quantized_chunks(part, quantize))


def _pack_blocks(rows: QuantizedRows) -> Blocks:
    quants = rows.quants.reshape(-1, GROUP_SIZE)
    blocks: Blocks
    if rows.quant_type == Q8_0.quant_type:
        blocks = np.empty(len(quants), Q8_0.block_dtype)
        blocks["quants"] = quants ^ 0x80
    else:
        blocks = np.empty(len(quants), GGUF_TYPES[rows.quant_type.name].block_dtype)
        blocks["low"] = quants[:, : GROUP_SIZE // 2] | quants[:, GROUP_SIZE // 2 :] << 4
    blocks["scale"] = rows.scales.ravel()
    return blocks
