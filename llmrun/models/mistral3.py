"""Ministral 3, and the text model of Mistral Small 3.1: Llama, with queries scaled by position."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from llmrun.core.config import ModelConfig
from llmrun.core.errors import Error
from llmrun.core.rope_scaling import YarnScaling, compute_yarn_attention_factor, round_to_float32
from llmrun.core.tensor import Rows, Tensor
from llmrun.graph import Buffer
from llmrun.models import hf_config
from llmrun.models.architecture import ConfigSummary, Tensors
from llmrun.models.decoder import QKV_PROJECTIONS
from llmrun.models.layers import LayerBuilder
from llmrun.models.llama import Llama
from llmrun.models.metadata import MetadataReader
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_views import require_shape

_FP8 = "F8_E4M3"
_HF_TEXT_DEFAULTS = {
    "mistral": Llama.hf_model_types["mistral"],
    "ministral3": {
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 34,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
    },
}
_HF_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True)
class Mistral3Config(ModelConfig):
    """Queries are multiplied by 1 + beta * ln(1 + position // period). Both are 0 if unused."""

    query_scale_beta: float = 0.0
    query_scale_period: int = 0


@register_architecture
class Mistral3(Llama):
    name = "mistral3"
    hf_model_types: ClassVar = {"ministral3": {}, "mistral3": {"tie_word_embeddings": True}}
    hf_raw_dtypes = (_FP8,)
    gguf_applied_keys = ("rope.scaling.yarn_log_multiplier",)

    def build_layer(self, layer: LayerBuilder, x: Buffer) -> Buffer:
        graph, config = layer.graph, layer.checkpoint.config
        assert isinstance(config, Mistral3Config)
        normed = layer.rms_norm(x, "attention_norm")
        query, key, value = graph.linears(normed, *map(layer.get_linear, QKV_PROJECTIONS))
        if 0 < (period := config.query_scale_period) < config.context:  # else each factor is 1
            query = graph.scale_by_position(query, config.query_scale_beta, period)
        attn_output = layer.compute_attention(query, key, value)
        x = graph.add(x, graph.linear(attn_output, layer.get_linear("output")))
        return graph.add(x, layer.gated_mlp(layer.rms_norm(x, "feed_forward_norm")))

    def summarize_config(self, config: ModelConfig) -> list[ConfigSummary]:
        assert isinstance(config, Mistral3Config)
        beta, period = config.query_scale_beta, config.query_scale_period
        text = f"1 + {beta:g} ln(1 + position // {period})"
        values = {"query_scale_beta": beta, "query_scale_period": period}
        return [ConfigSummary("Query scale", text, values)] if beta else []

    def check_hf_quantization(self, metadata: MetadataReader) -> None:
        values = metadata.get_object("quantization_config")
        if values.get("quant_method") != "fp8" or values.get("weight_block_size"):
            super().check_hf_quantization(metadata)

    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        text_type = "ministral3"
        if metadata.get("model_type") == "mistral3":
            text_type = metadata.get_choice("text_model_type", _HF_TEXT_DEFAULTS, "mistral")
        metadata = replace(metadata, values={**_HF_TEXT_DEFAULTS[text_type], **metadata.values})
        metadata.require_value("layer_types")
        if text_type == "mistral":
            return Mistral3Config(**vars(super().parse_hf_config(metadata)))
        if not metadata.has("rope_parameters"):
            metadata = metadata.with_overrides({"rope_parameters": _HF_DEFAULT_ROPE})
        rope = MetadataReader(metadata.path, hf_config.get_rope_parameters(metadata))
        beta = rope.get_optional_float("llama_4_scaling_beta") or 0.0
        return Mistral3Config(
            **vars(super().parse_hf_config(metadata)),
            query_scale_beta=beta,
            query_scale_period=rope.get_int("original_max_position_embeddings") if beta else 0,
        )

    def parse_hf_windows(
        self, metadata: MetadataReader, layer_count: int
    ) -> tuple[int | None, ...]:
        return hf_config.parse_windows(metadata, [True] * layer_count)

    def parse_hf_biases(self, metadata: MetadataReader) -> tuple[str, ...]:
        return ()

    def convert_hf_tensors(self, config: ModelConfig, tensors: Tensors) -> Tensors:
        """Decode FP8 matrices. As in transformers on a CPU, activations are not rounded to FP8."""
        converted = dict(tensors)
        for name, tensor in tensors.items():
            if tensor.dtype_name == _FP8 and name.endswith(".weight"):
                if not (scale := converted.pop(f"{name}_scale_inv", None)):
                    raise Error(f"the model lacks the tensor {tensor.name}_scale_inv")
                converted.pop(name.removesuffix("weight") + "activation_scale", None)
                converted[name] = _decode_fp8(tensor, scale)
        return converted

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        metadata.require_value("realtime_delay_tokens")  # Voxtral Realtime
        config = super().parse_gguf_hyperparameters(metadata, tensors)
        rope, mscale = config.global_rope, metadata.get_optional_float(self.gguf_applied_keys[0])
        if mscale and isinstance(rope.scaling, YarnScaling):
            divisor = compute_yarn_attention_factor(rope.scaling.factor, mscale)
            factor = round_to_float32(rope.attention_factor / divisor)
            scaling = replace(rope.scaling, attention_factor=factor)
            rope = replace(rope, attention_factor=factor, scaling=scaling)
        beta = metadata.get_optional_float("attention.temperature_scale") or 0.0
        period = metadata.get_int("rope.scaling.original_context_length", config.trained_context)
        return Mistral3Config(
            **vars(replace(config, ropes=(rope,) * config.n_layers)),
            query_scale_beta=beta,
            query_scale_period=period if beta else 0,
        )

    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        assert isinstance(config, Mistral3Config)
        values = super().export_gguf_config(config)
        if config.query_scale_beta:
            values["attention.temperature_scale"] = config.query_scale_beta
            values["rope.scaling.original_context_length"] = config.query_scale_period
        return values


def _decode_fp8(weight: Tensor, scale: Tensor) -> Tensor:
    if scale.element_count != 1:
        require_shape(scale, (1,))

    def read(start: int, stop: int) -> Rows:
        return weight.dequantize(start, stop) * scale.dequantize()

    return replace(weight, dtype_name="FP8", read=read)
