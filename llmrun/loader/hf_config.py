"""Reading a config.json with the architecture that its `model_type` selects."""

from pathlib import Path

from llmrun.core.config import ModelConfig
from llmrun.loader import safetensors
from llmrun.loader.files import read_json
from llmrun.models import get_architectures
from llmrun.models.metadata import MetadataReader

# In a multimodal config, these are read at the top level, and all others in `text_config`.
_TOP_LEVEL_KEYS = (
    "model_type",
    "tie_word_embeddings",
    "quantization_config",
    "backbone_hidden_size",
)


def read_hf_config(path: Path) -> ModelConfig:
    metadata = MetadataReader(path, read_json(path))
    architectures = {
        model_type: architecture
        for architecture in get_architectures().values()
        for model_type in architecture.hf_model_types
    }
    model_type = metadata.get_choice("model_type", sorted(architectures))
    metadata.require_value("transformers_weights", safetensors.WEIGHTS_NAME, safetensors.INDEX_NAME)
    values = metadata.values
    if metadata.has("text_config"):
        top_level = {key: values[key] for key in _TOP_LEVEL_KEYS if metadata.has(key)}
        text_config = metadata.get_object("text_config")
        values = text_config | top_level | {"text_model_type": text_config.get("model_type")}
    architecture = architectures[model_type]
    metadata = MetadataReader(path, {**architecture.hf_model_types[model_type], **values})
    architecture.check_hf_quantization(metadata)
    return architecture.parse_hf_config(metadata)
