"""Qwen3 MoE and Qwen3-Coder: Qwen3's attention, with softmax-routed experts in place of the MLP."""

from dataclasses import replace
from typing import Any, ClassVar

from llmrun.core.config import ModelConfig
from llmrun.graph import Buffer
from llmrun.models import hf_config, moe
from llmrun.models.architecture import Tensors
from llmrun.models.layers import LayerBuilder
from llmrun.models.metadata import MetadataReader
from llmrun.models.qwen3 import Qwen3
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_spec import TensorSpec

_HF_DEFAULTS = {
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


@register_architecture
class Qwen3Moe(Qwen3):
    name = "qwen3moe"
    hf_model_types: ClassVar = {"qwen3_moe": _HF_DEFAULTS}

    def build_layer(self, layer: LayerBuilder, x: Buffer) -> Buffer:
        x = layer.graph.add(x, layer.attention(layer.rms_norm(x, "attention_norm"), qk_norm=True))
        normed = layer.rms_norm(x, "feed_forward_norm")
        return layer.graph.add(x, moe.build_feed_forward(layer, normed))

    def get_feed_forward_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        if moe_config := config.get_layer_moe(layer):
            return moe.get_moe_tensors(config.dim, moe_config)
        return super().get_feed_forward_tensors(config, layer)

    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        config = super().parse_hf_config(metadata)
        mlp_only_layers = metadata.get_list("mlp_only_layers", int)
        step = metadata.get_int("decoder_sparse_step", 1)
        dense_layers = tuple(
            layer
            for layer in range(config.n_layers)
            if layer in mlp_only_layers or (layer + 1) % step
        )
        moe_config = replace(
            moe.parse_hf_moe(metadata),
            normalize=metadata.get_bool("norm_topk_prob"),
            dense_layers=dense_layers,
        )
        return replace(config, moe=moe_config)

    def parse_hf_windows(
        self, metadata: MetadataReader, layer_count: int
    ) -> tuple[int | None, ...]:
        """Unlike in the dense model, `max_window_layers` has no effect."""
        is_sliding = metadata.get_bool("use_sliding_window")
        return hf_config.parse_windows(metadata, [is_sliding] * layer_count)

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        metadata.require_value("expert_shared_feed_forward_length", 0)
        config = super().parse_gguf_hyperparameters(metadata, tensors)
        return replace(config, moe=moe.parse_gguf_moe(metadata))

    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        assert config.moe
        return super().export_gguf_config(config) | moe.export_gguf_moe(config.moe)

    def find_unsupported_gguf_feature(self, config: ModelConfig) -> str | None:
        assert config.moe
        if config.moe.dense_layers:
            return "layers without experts"
        if not config.moe.normalize:
            return "norm_topk_prob = false"
        return super().find_unsupported_gguf_feature(config)
