"""llama2.c checkpoints: version 0 (legacy float32), 1 (float32) and 2 (int8 groups)."""

import struct
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from llmrun.core.checkpoint import Checkpoint
from llmrun.core.config import ModelConfig, create_base_config
from llmrun.core.errors import Error
from llmrun.core.quant_types import Q8_F32, Q8_F32_16, QuantizedRows
from llmrun.core.tensor import Rows, Tensor
from llmrun.core.vocabulary import Vocabulary
from llmrun.loader.files import DataFile
from llmrun.loader.model_files import ModelFiles
from llmrun.loader.tensor_types import F32
from llmrun.loader.vocabularies import read_vocabulary_file
from llmrun.models.llama import Llama
from llmrun.models.tensor_spec import TensorSpec

ARCHITECTURE = Llama()  # the only one that the format has; its tensor layout is GGUF's
MAGIC = b"24ka"
HEADER = struct.Struct("<4si7iBi215x")  # magic, version, sizes, is tied, group size
_LEGACY_HEADER = struct.Struct("<7i")

_LEGACY_TENSOR_ORDER = (
    *("embedding", "attention_norm", "query", "key", "value", "output"),
    *("feed_forward_norm", "gate", "down", "up", "final_norm", "lm_head"),
)
_TENSOR_ORDER = (
    *("attention_norm", "feed_forward_norm", "final_norm", "embedding"),
    *("query", "key", "value", "output", "gate", "down", "up", "lm_head"),
)


@dataclass(frozen=True)
class _Header:
    version: int
    config: ModelConfig
    group_size: int


def open_llama2c(path: Path, context: int | None) -> ModelFiles:
    file = DataFile(path)
    header = _read_header(file)
    config = header.config.with_context(context)
    weights = {
        spec.name: ARCHITECTURE.convert_gguf_tensor(config, spec, tensor)
        for spec, tensor in _locate_tensors(file, header).items()
    }
    checkpoint = Checkpoint(config, weights)
    return ModelFiles(
        path.stem, checkpoint, (path,), lambda: _find_vocabulary(path, config.vocab_size)
    )


def get_ordered_specs(config: ModelConfig, version: int) -> list[TensorSpec]:
    """Return the specs in file order: by tensor, then by layer."""
    order = _TENSOR_ORDER if version else _LEGACY_TENSOR_ORDER
    specs = ARCHITECTURE.iterate_tensor_specs(config)
    return sorted(specs, key=lambda spec: order.index(spec.local_name))


def get_model_tokenizer_path(path: Path) -> Path:
    """Return the tokenizer path that is tried first, so that models can share a directory."""
    return path.with_suffix(".tokenizer.bin")


def _read_header(file: DataFile) -> _Header:
    path = file.path
    if file.first_bytes.startswith(MAGIC):
        _, version, *sizes, is_tied, group_size = HEADER.unpack(file.read_bytes(0, HEADER.size))
        if version not in (1, 2):
            raise Error(f"{path} has llama2.c version {version}; only 0, 1 and 2 are supported")
        if version == 2 and group_size < 1:
            raise Error(f"{path} is corrupt: its group size is {group_size}")
        return _Header(version, _create_config(path, sizes, bool(is_tied)), group_size)

    *sizes, vocab_size, context = _LEGACY_HEADER.unpack(file.read_bytes(0, _LEGACY_HEADER.size))
    try:
        config = _create_config(path, [*sizes, abs(vocab_size), context], is_tied=vocab_size > 0)
    except Error as error:  # version 0 has no magic number, so any unknown file fails here
        raise Error(f"{error}\nIt is neither a GGUF file nor a llama2.c checkpoint.") from None
    return _Header(0, config, 0)


def _create_config(path: Path, sizes: list[int], is_tied: bool) -> ModelConfig:
    """The format stores only sizes: all other hyperparameters are Llama 2's."""
    dim, hidden_dim, layer_count, head_count, kv_head_count, vocab_size, context = sizes
    config = create_base_config(
        path,
        ARCHITECTURE.name,
        dim=dim,
        hidden_dim=hidden_dim,
        n_layers=layer_count,
        n_heads=head_count,
        n_kv_heads=kv_head_count,
        head_dim=dim // max(head_count, 1),
        vocab_size=vocab_size,
        context=context,
    )
    if dim % head_count:
        raise Error(f"{path}: dim = {dim} is not a multiple of n_heads = {head_count}")
    return replace(config, tie_word_embeddings=is_tied)


def _locate_tensors(file: DataFile, header: _Header) -> dict[TensorSpec, Tensor]:
    config, tensors = header.config, {}
    offset = HEADER.size if header.version else _LEGACY_HEADER.size
    for spec in get_ordered_specs(config, header.version):
        if header.version == 2 and spec.is_matrix:
            tensor = _create_int8_tensor(file, spec, offset, header.group_size)
            scale_count = tensor.element_count // header.group_size
            offset += tensor.element_count + F32.get_byte_count(scale_count)
        else:
            tensor = F32.create_tensor(file, spec.name, spec.shape, offset)
            offset += F32.get_byte_count(tensor.element_count)
        tensors[spec] = tensor
        if header.version == 0 and spec.name == "final_norm":  # followed by unused RoPE tables
            offset += F32.get_byte_count(config.trained_context * config.head_dim)
    if offset != file.size:
        raise Error(
            f"{file.path} is truncated or corrupt: its llama2.c header "
            f"requires {offset:,} bytes, but it has {file.size:,}"
        )
    return tensors


def _create_int8_tensor(file: DataFile, spec: TensorSpec, offset: int, group_size: int) -> Tensor:
    """All quants precede all scales. Groups run over the flattened matrix."""
    row_count, column_count = spec.shape
    if row_count * column_count % group_size:
        raise Error(
            f"{file.path} is corrupt: the size of tensor {spec.name} "
            f"is not a multiple of the group size, {group_size}"
        )
    quant_type = None
    if column_count % group_size == 0:
        quant_type = next((q for q in (Q8_F32, Q8_F32_16) if group_size % q.group_size == 0), None)

    def read(start: int, stop: int) -> Rows:
        shape = (stop - start, column_count)
        first, end = start * column_count, stop * column_count
        first_group, end_group = first // group_size, -(-end // group_size)
        quants = file.read(offset + first, np.int8, end - first)
        scales_offset = offset + row_count * column_count + F32.get_byte_count(first_group)
        scales = file.read(scales_offset, np.float32, end_group - first_group)
        if quant_type is None:
            weights = quants * scales[np.arange(first, end) // group_size - first_group]
            return np.reshape(weights, shape)
        scales = scales.repeat(group_size // quant_type.group_size)
        return QuantizedRows(
            quant_type,
            (quants.view(np.uint8) ^ np.uint8(0x80)).reshape(shape),
            scales.reshape(stop - start, column_count // quant_type.group_size),
        )

    return Tensor(spec.name, spec.shape, f"int8/{group_size}", quant_type, read)


def _find_vocabulary(path: Path, size: int) -> Vocabulary | None:
    """Return the first tokenizer beside `path` with `size` tokens, or else the last one found."""
    names = ("tokenizer.bin", f"tok{size}.bin", "tokenizer.model", f"tok{size}.model")
    candidates = [get_model_tokenizer_path(path), *map(path.with_name, (*names, "tokenizer.json"))]
    vocabulary = None
    for candidate in filter(Path.exists, candidates):
        if (vocabulary := read_vocabulary_file(candidate)).size == size:
            break
    return vocabulary
