"""Gemma 3's text model: norms around each block, GELU, and sliding layers with their own RoPE."""

import math
from dataclasses import replace
from typing import Any, ClassVar

from llmrun.core.config import ModelConfig, RopeConfig, compute_inverse_sqrt
from llmrun.core.rope_scaling import round_to_float32
from llmrun.graph import Buffer
from llmrun.models import gguf_config, hf_config
from llmrun.models.architecture import Tensors
from llmrun.models.decoder import DenseDecoder, get_qk_norm_tensors
from llmrun.models.layers import LayerBuilder
from llmrun.models.metadata import MetadataReader
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_spec import TensorSpec
from llmrun.models.tensor_views import add_offset

_WINDOW_PERIOD = 6
_NORM_WEIGHT_OFFSET = 1  # safetensors store each norm weight minus this
_HF_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


@register_architecture
class Gemma3(DenseDecoder):
    name = "gemma3"
    hf_model_types: ClassVar = {"gemma3_text": _HF_DEFAULTS, "gemma3": _HF_DEFAULTS}

    def build_layer(self, layer: LayerBuilder, x: Buffer) -> Buffer:
        attn_output = layer.attention(layer.rms_norm(x, "attention_norm"), qk_norm=True)
        x = layer.graph.add(x, layer.rms_norm(attn_output, "post_attention_norm"))
        mlp_output = layer.gated_mlp(layer.rms_norm(x, "feed_forward_norm"))
        return layer.graph.add(x, layer.rms_norm(mlp_output, "post_feed_forward_norm"))

    def get_layer_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        shape, spec = (config.dim,), TensorSpec.from_module
        inherited = super().get_layer_tensors(config, layer)
        return [
            *(each for each in inherited if each.local_name != "feed_forward_norm"),
            *get_qk_norm_tensors(config.head_dim),
            spec("post_attention_norm", shape, "post_attention_layernorm", "ATTN_POST_NORM"),
            spec("feed_forward_norm", shape, "pre_feedforward_layernorm", "FFN_NORM"),
            spec("post_feed_forward_norm", shape, "post_feedforward_layernorm", "FFN_POST_NORM"),
        ]

    def convert_hf_tensors(self, config: ModelConfig, tensors: Tensors) -> Tensors:
        return {
            name: add_offset(each, _NORM_WEIGHT_OFFSET) if name.endswith("norm.weight") else each
            for name, each in tensors.items()
        }

    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        hf_config.check_dense_decoder_keys(metadata)
        metadata.require_value("hidden_activation", "gelu_pytorch_tanh")
        config = hf_config.parse_base_config(metadata, self.name)
        period = metadata.get_int("sliding_window_pattern", _WINDOW_PERIOD)
        default_pattern = gguf_config.get_sliding_pattern(config.n_layers, period)
        is_sliding = hf_config.parse_layer_types(metadata, default_pattern)
        windows = hf_config.parse_windows(metadata, is_sliding)
        global_rope, sliding_rope = _parse_hf_ropes(metadata, config)
        return replace(
            apply_gemma_config(config, metadata),
            attention_scale=compute_inverse_sqrt(metadata.get_float("query_pre_attn_scalar")),
            ropes=tuple(sliding_rope if window else global_rope for window in windows),
            windows=windows,
            biased_projections=self.parse_hf_biases(metadata),
        )

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        config = gguf_config.parse_base_config(
            metadata, tensors, self.name, default_window_period=_WINDOW_PERIOD
        )
        global_rope = config.global_rope
        sliding_rope = RopeConfig(global_rope.dims, metadata.get_float("rope.freq_base_swa", 1e4))
        return replace(
            apply_gemma_config(config, metadata),
            attention_scale=self.get_gguf_attention_scale(config),
            ropes=tuple(sliding_rope if window else global_rope for window in config.windows),
        )

    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        values = super().export_gguf_config(config)
        if sliding_rope := _find_sliding_rope(config):
            values["rope.freq_base_swa"] = float(sliding_rope.theta)
        if config.logit_cap:
            values["final_logit_softcapping"] = config.logit_cap
        return values

    def get_gguf_attention_scale(self, config: ModelConfig) -> float:
        if config.n_layers == 62:  # how llama.cpp recognizes Gemma 3 27B
            return compute_inverse_sqrt(max(config.dim // config.n_heads, 1))
        return super().get_gguf_attention_scale(config)

    def find_unsupported_gguf_feature(self, config: ModelConfig) -> str | None:
        if (sliding_rope := _find_sliding_rope(config)) and sliding_rope.scaling:
            return "RoPE scaling in its sliding-window layers"
        return super().find_unsupported_gguf_feature(config)


def apply_gemma_config(config: ModelConfig, metadata: MetadataReader) -> ModelConfig:
    """Set the fields that are read in the same way from both formats."""
    return replace(
        config,
        activation="gelu",
        embedding_scale=round_to_float32(math.sqrt(config.dim)),
        logit_cap=metadata.get_optional_float("final_logit_softcapping"),
    )


def _parse_hf_ropes(metadata: MetadataReader, config: ModelConfig) -> list[RopeConfig]:
    """Return the RoPE of the full-attention layers, then that of the sliding-window layers."""
    metadata.require_value("partial_rotary_factor", 1)
    nested = MetadataReader(metadata.path, metadata.get_object("rope_parameters"))
    if nested.has("rope_type"):
        raise metadata.make_value_error("rope_parameters", "an object for each layer type")
    ropes = []
    for layer_type, theta_key, default_theta, overrides in (
        ("full_attention", "rope_theta", 1e6, metadata.get_object("rope_scaling")),
        ("sliding_attention", "rope_local_base_freq", 1e4, {}),
    ):
        parameters = (nested.get_object(layer_type) or {"rope_type": "default"}) | overrides
        parameters.setdefault("rope_type", parameters.get("type"))
        parameters.setdefault("rope_theta", metadata.get_float(theta_key, default_theta))
        # With nested parameters, transformers ignores `truncate`, as it does a top-level
        # `original_max_position_embeddings`.
        parameters.pop("truncate", None)
        ropes.append(hf_config.parse_rope(metadata, parameters, config))
    return ropes


def _find_sliding_rope(config: ModelConfig) -> RopeConfig | None:
    return next((rope for rope, window in zip(config.ropes, config.windows) if window), None)
