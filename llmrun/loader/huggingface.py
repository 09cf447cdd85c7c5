"""Opening a Hugging Face directory: config.json, safetensors and tokenizer files."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from llmrun.core.checkpoint import Checkpoint
from llmrun.core.config import ModelConfig
from llmrun.core.errors import Error
from llmrun.core.tensor import Tensor, stack_tensors
from llmrun.loader import safetensors
from llmrun.loader.files import get_directory_name, read_json
from llmrun.loader.hf_config import read_hf_config
from llmrun.loader.model_files import ModelFiles
from llmrun.loader.sampling_defaults import parse_generation_config
from llmrun.loader.tensor_types import FLOAT_TYPES, RAW_TYPES
from llmrun.loader.vocabularies import read_vocabulary_directory
from llmrun.loader.weights import find_stored_name, group_specs, load_weights
from llmrun.models import Architecture, get_architecture
from llmrun.models.metadata import MetadataReader
from llmrun.models.tensor_spec import TensorSpec

_COMPARISON_CHUNK_SIZE = 1 << 18  # elements


def open_hf_directory(directory: Path, context: int | None) -> ModelFiles:
    _check_directory(directory)
    config = read_hf_config(directory / "config.json").with_context(context)
    architecture = get_architecture(config.family)
    paths = safetensors.get_weight_paths(directory)
    if not paths[0].exists() and any(directory.glob("pytorch_model*.bin")):
        raise Error(f"{directory} has only pickled weights, which can run code; use safetensors")

    untied_specs = architecture.get_global_tensors(replace(config, tie_word_embeddings=False))
    hf_names = {spec.name: spec.hf_name for spec in untied_specs}
    tensors = _read_text_model_tensors(paths, architecture, config)
    config = architecture.update_hf_config(config, tensors)
    if config.tie_word_embeddings and (lm_head := tensors.pop(hf_names["lm_head"], None)):
        # As in transformers, either may be stored alone, and two that differ are not tied.
        embedding = tensors.setdefault(hf_names["embedding"], lm_head)
        if not _are_tensors_equal(embedding, lm_head):
            tensors[hf_names["lm_head"]] = lm_head
            config = replace(config, tie_word_embeddings=False)

    specs = list(architecture.iterate_tensor_specs(config))
    try:
        converted = architecture.convert_hf_tensors(config, tensors)
    except Error as error:
        raise Error(f"{directory}: {error}") from None
    tensors = _stack_experts(directory, converted, specs)
    for name, tensor in tensors.items():
        if tensor.dtype_name in RAW_TYPES:
            raise Error(f"{directory}: tensor {name!r} has the unexpected type {tensor.dtype_name}")
    groups = group_specs(specs, lambda spec: find_stored_name(spec.hf_names, tensors))
    convert_tensor = partial(architecture.convert_hf_tensor, config)
    weights = load_weights(directory, tensors, groups, convert_tensor)
    return ModelFiles(
        name=get_directory_name(directory),
        checkpoint=Checkpoint(config, weights),
        paths=tuple(paths),
        load_vocabulary=partial(read_vocabulary_directory, directory),
        defaults=parse_generation_config(_read_generation_config(directory), config),
    )


def _check_directory(directory: Path) -> None:
    if (directory / "adapter_config.json").exists():
        raise Error(
            f"{directory} has a PEFT adapter (adapter_config.json), which is not supported; "
            "merge it into the base weights with PEFT's merge_and_unload()"
        )
    if not (directory / "config.json").exists():
        example = min(directory.glob("*.gguf"), default=None)
        hint = f"; pass the model file, such as {example}" if example else ""
        raise Error(f"{directory} is not a Hugging Face model, as it has no config.json{hint}")


def _read_generation_config(directory: Path) -> MetadataReader:
    """Without generation_config.json, transformers reads the same keys from config.json."""
    if not (path := directory / "generation_config.json").exists():
        path = directory / "config.json"
    return MetadataReader(path, read_json(path))


def _read_text_model_tensors(
    paths: list[Path], architecture: Architecture, config: ModelConfig
) -> dict[str, Tensor]:
    def is_used(stored_name: str) -> bool:
        return architecture.is_hf_tensor_used(config, architecture.rename_hf_tensor(stored_name))

    tensor_types = FLOAT_TYPES | {name: RAW_TYPES[name] for name in architecture.hf_raw_dtypes}
    tensors = {}
    for path in paths:
        for stored_name, tensor in safetensors.read_tensors(path, is_used, tensor_types).items():
            if (name := architecture.rename_hf_tensor(stored_name)) in tensors:
                raise Error(f"{path} has a duplicate of the tensor {stored_name!r}")
            tensors[name] = tensor
    return tensors


def _stack_experts(
    directory: Path, tensors: Mapping[str, Tensor], specs: Iterable[TensorSpec]
) -> dict[str, Tensor]:
    """Stack the per-expert tensors that match a name with `*` into one tensor of that name."""
    stacked = dict(tensors)
    for pattern, count in ((name, spec.shape[0]) for spec in specs for name in spec.hf_names):
        if "*" not in pattern or not (first := stacked.get(pattern.replace("*", "0"))):
            continue
        parts = []
        for name in (pattern.replace("*", str(index)) for index in range(count)):
            if not (part := stacked.pop(name, None)):
                raise Error(f"{directory} lacks the tensor {name}")
            if (part.shape, part.dtype_name) != (first.shape, first.dtype_name):
                raise Error(f"{directory}: {name} differs from {first.name} in shape or type")
            parts.append(part)
        stacked[pattern] = stack_tensors(parts)
    return stacked


def _are_tensors_equal(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if first.shape != second.shape or not first.element_count:
        return False
    step = max(_COMPARISON_CHUNK_SIZE // first.column_count, 1)
    for start in range(0, first.row_count, step):
        stop = min(start + step, first.row_count)
        if (first.dequantize(start, stop) != second.dequantize(start, stop)).any():
            return False
    return True
