"""Qwen2 and Qwen2.5: `DenseDecoder`'s graph, with QKV biases and an optional sliding window."""

from typing import ClassVar

from llmrun.models import hf_config
from llmrun.models.decoder import QKV_PROJECTIONS, DenseDecoder
from llmrun.models.metadata import MetadataReader
from llmrun.models.registry import register_architecture

HF_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}


@register_architecture
class Qwen2(DenseDecoder):
    name = "qwen2"
    hf_model_types: ClassVar = {"qwen2": HF_DEFAULTS}
    gguf_has_head_dim = False

    def parse_hf_windows(
        self, metadata: MetadataReader, layer_count: int
    ) -> tuple[int | None, ...]:
        return parse_qwen_windows(metadata, layer_count)

    def parse_hf_biases(self, metadata: MetadataReader) -> tuple[str, ...]:
        return QKV_PROJECTIONS


def parse_qwen_windows(metadata: MetadataReader, layer_count: int) -> tuple[int | None, ...]:
    if not metadata.get_bool("use_sliding_window"):
        return (None,) * layer_count
    first_sliding_layer = metadata.get_int("max_window_layers", min_value=0)
    default = [layer >= first_sliding_layer for layer in range(layer_count)]
    return hf_config.parse_windows(metadata, hf_config.parse_layer_types(metadata, default))
