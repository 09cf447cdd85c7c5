"""Opening a GGUF model."""

from functools import partial
from pathlib import Path

from llmrun.core.checkpoint import Checkpoint
from llmrun.loader.gguf_container import SHARD_SUFFIX, read_container
from llmrun.loader.model_files import ModelFiles
from llmrun.loader.sampling_defaults import parse_gguf_sampling
from llmrun.loader.vocabularies import parse_gguf_vocabulary
from llmrun.loader.weights import find_stored_name, group_specs, load_weights
from llmrun.models import get_architectures
from llmrun.models.metadata import MetadataReader


def open_gguf(path: Path, context: int | None) -> ModelFiles:
    container = read_container(path)
    metadata = MetadataReader(path, container.keys)
    metadata.require_value("general.type", "model")  # not an adapter or a vision projector
    metadata.require_value("prism.hadamard.version")  # weights in a rotated basis
    architectures = get_architectures()
    architecture = architectures[metadata.get_choice("general.architecture", architectures)]
    config = architecture.parse_gguf_config(
        metadata.with_prefix(f"{architecture.name}."), container.tensors
    ).with_context(context)

    config_tensors = architecture.get_gguf_config_tensors(config)  # already read into the config
    stored = {name: each for name, each in container.tensors.items() if name not in config_tensors}
    tensors = architecture.convert_gguf_tensors(config, stored)
    specs = architecture.iterate_tensor_specs(config)
    groups = group_specs(specs, lambda spec: find_stored_name(spec.gguf_names, tensors))
    weights = load_weights(path, tensors, groups, partial(architecture.convert_gguf_tensor, config))
    return ModelFiles(
        name=Path(SHARD_SUFFIX.sub("", path.name)).stem,
        checkpoint=Checkpoint(config, weights),
        paths=container.paths,
        load_vocabulary=partial(parse_gguf_vocabulary, container.keys, path),
        defaults=parse_gguf_sampling(metadata, config),
    )
