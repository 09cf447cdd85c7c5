"""Llama 2 and 3, SmolLM2 and Mistral. The graph is `DenseDecoder.build_graph`, unchanged."""

from typing import ClassVar

from llmrun.core.config import ModelConfig
from llmrun.core.rope_scaling import FreqFactorScaling, LinearScaling, LongRopeScaling, YarnScaling
from llmrun.core.tensor import Tensor
from llmrun.models import hf_config
from llmrun.models.architecture import Tensors
from llmrun.models.decoder import ATTENTION_PROJECTIONS, MLP_PROJECTIONS, DenseDecoder
from llmrun.models.metadata import MetadataReader
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_spec import TensorSpec
from llmrun.models.tensor_views import permute_from_neox, permute_to_neox

# GGUF and llama2.c store these with interleaved RoPE pairs.
_ROTATED_TENSORS = ("query", "query.bias", "key", "key.bias")


@register_architecture
class Llama(DenseDecoder):
    name = "llama"
    hf_model_types: ClassVar = {
        "llama": {"max_position_embeddings": 2048},
        "mistral": {
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
        },
    }
    gguf_rope_scalings = (LinearScaling, YarnScaling, FreqFactorScaling, LongRopeScaling)
    gguf_biases = ATTENTION_PROJECTIONS + MLP_PROJECTIONS

    def parse_hf_windows(
        self, metadata: MetadataReader, layer_count: int
    ) -> tuple[int | None, ...]:
        if metadata.get("model_type") != "mistral":
            return (None,) * layer_count
        is_sliding = hf_config.parse_layer_types(metadata, [True] * layer_count)
        return hf_config.parse_windows(metadata, is_sliding)

    def parse_hf_biases(self, metadata: MetadataReader) -> tuple[str, ...]:
        if metadata.get("model_type") == "mistral":
            return ()
        mlp_biases = MLP_PROJECTIONS if metadata.get_bool("mlp_bias") else ()
        return super().parse_hf_biases(metadata) + mlp_biases

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        config = super().parse_gguf_hyperparameters(metadata, tensors)
        metadata.require_value("rope.dimension_count", config.head_dim)
        return config

    def convert_gguf_tensor(self, config: ModelConfig, spec: TensorSpec, tensor: Tensor) -> Tensor:
        is_rotated = spec.local_name in _ROTATED_TENSORS
        return permute_to_neox(tensor, config.head_dim) if is_rotated else tensor

    def export_gguf_tensor(self, config: ModelConfig, spec: TensorSpec, tensor: Tensor) -> Tensor:
        is_rotated = spec.local_name in _ROTATED_TENSORS
        return permute_from_neox(tensor, config.head_dim) if is_rotated else tensor
