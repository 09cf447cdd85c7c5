"""Qwen3: the dense decoder with RMSNorm on each query and key head."""

from typing import ClassVar

from llmrun.core.config import ModelConfig
from llmrun.graph import Buffer
from llmrun.models.decoder import DenseDecoder, get_qk_norm_tensors
from llmrun.models.layers import LayerBuilder
from llmrun.models.metadata import MetadataReader
from llmrun.models.qwen2 import HF_DEFAULTS, parse_qwen_windows
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_spec import TensorSpec


@register_architecture
class Qwen3(DenseDecoder):
    name = "qwen3"
    hf_model_types: ClassVar = {"qwen3": {**HF_DEFAULTS, "head_dim": 128}}

    def build_layer(self, layer: LayerBuilder, x: Buffer) -> Buffer:
        x = layer.graph.add(x, layer.attention(layer.rms_norm(x, "attention_norm"), qk_norm=True))
        return layer.graph.add(x, layer.gated_mlp(layer.rms_norm(x, "feed_forward_norm")))

    def parse_hf_windows(
        self, metadata: MetadataReader, layer_count: int
    ) -> tuple[int | None, ...]:
        return parse_qwen_windows(metadata, layer_count)

    def get_layer_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        return super().get_layer_tensors(config, layer) + get_qk_norm_tensors(config.head_dim)
