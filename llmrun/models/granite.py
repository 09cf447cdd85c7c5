"""Granite 4: Mamba-2 or attention in each layer, optional experts, and scalar multipliers."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from llmrun.core.checkpoint import Checkpoint
from llmrun.core.config import NO_ROPE, ModelConfig, RopeConfig
from llmrun.core.rope_scaling import round_to_float32
from llmrun.core.tensor import Rows, Tensor
from llmrun.graph import Buffer, Graph, GraphBuilder, Linear
from llmrun.models import gguf_config, hf_config, mamba2, moe
from llmrun.models.architecture import ConfigSummary, Tensors
from llmrun.models.decoder import get_attention_tensors
from llmrun.models.layers import LayerBuilder
from llmrun.models.llama import Llama
from llmrun.models.mamba2 import Mamba2Config
from llmrun.models.metadata import MetadataReader
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_spec import TensorSpec

_HF_DEFAULTS = {
    "max_position_embeddings": 2048,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
}
_HF_LEGACY_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}
_HF_MOE_NAMES = moe.HfMoeNames(
    router="block_sparse_moe.router.layer.weight",
    experts="block_sparse_moe",
    projections=("input_linear", "input_linear", "output_linear"),
    stacked_projections=("input_linear.weight", "input_linear.weight", "output_linear.weight"),
    shared_expert="shared_mlp",
)


@dataclass(frozen=True)
class GraniteConfig(ModelConfig):
    mamba: Mamba2Config | None = field(kw_only=True)  # None if no layer is recurrent
    is_recurrent: tuple[bool, ...] = field(kw_only=True)  # for each layer
    residual_scale: float = field(kw_only=True)  # multiplies each block's output
    logit_divisor: float = field(kw_only=True)


@register_architecture
class GraniteHybrid(Llama):
    name = "granitehybrid"
    hf_model_types: ClassVar = {"granitemoehybrid": _HF_DEFAULTS}

    def build_graph(self, checkpoint: Checkpoint) -> Graph:
        """The multipliers need no ops: `x` is the residual stream divided by `residual_scale`.

        Only norms read it, and they return the same values if their epsilon is scaled to match.
        """
        config = _cast_config(checkpoint.config)
        graph = GraphBuilder(config.vocab_size, config.context)
        eps = round_to_float32(config.norm_eps / (config.residual_scale * config.residual_scale))
        embedding_scale = round_to_float32(config.embedding_scale / config.residual_scale)
        x = graph.embed(checkpoint.embedding, embedding_scale)
        for index in graph.iterate_layers(config.n_layers):
            layer = LayerBuilder(graph, checkpoint, index)
            normed = graph.rms_norm(x, layer.get_weight("attention_norm"), eps)
            x = graph.add(x, self._build_mixer(layer, config, normed))
            normed = graph.rms_norm(x, layer.get_weight("feed_forward_norm"), eps)
            x = graph.add(x, moe.build_feed_forward(layer, normed))
        final_norm = _divide_tensor(checkpoint.weights["final_norm"], config.logit_divisor)
        normed = graph.rms_norm(x, final_norm, eps)
        return graph.build(graph.linear(normed, Linear(checkpoint.lm_head)))

    def _build_mixer(self, layer: LayerBuilder, config: GraniteConfig, x: Buffer) -> Buffer:
        if config.mamba and config.is_recurrent[layer.index]:
            return mamba2.build_mamba(layer, config.mamba, x)
        return layer.attention(x)

    def get_layer_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        config, spec = _cast_config(config), TensorSpec.from_module
        if config.mamba and config.is_recurrent[layer]:
            mixer = mamba2.get_mamba_tensors(config.dim, config.mamba, "mamba")
        else:
            mixer = get_attention_tensors(config)
        return [
            spec("attention_norm", (config.dim,), "input_layernorm", "ATTN_NORM"),
            *mixer,
            spec("feed_forward_norm", (config.dim,), "post_attention_layernorm", "FFN_NORM"),
            *self.get_feed_forward_tensors(config, layer),
        ]

    def get_feed_forward_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        if config.moe:
            return moe.get_moe_tensors(config.dim, config.moe, _HF_MOE_NAMES)
        specs = zip(super().get_feed_forward_tensors(config, layer), _HF_MOE_NAMES.projections)
        return [replace(spec, hf_name=f"shared_mlp.{module}.weight") for spec, module in specs]

    def summarize_config(self, config: ModelConfig) -> list[ConfigSummary]:
        config = _cast_config(config)
        mamba, layer_count = config.mamba, sum(config.is_recurrent)
        return [mamba2.summarize_mamba(mamba, layer_count)] if mamba else []

    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        metadata.require_value("attention_bias", False)
        moe_config, shared_dim = None, metadata.get_int("shared_intermediate_size")
        if metadata.get_int("num_local_experts", 0, min_value=0):
            sizes = moe.parse_hf_moe(metadata, hidden_dim_key="intermediate_size")
            moe_config = replace(sizes, shared_hidden_dim=shared_dim)
        else:
            metadata = metadata.with_overrides({"intermediate_size": shared_dim})
        config = super().parse_hf_config(metadata)
        is_recurrent = _parse_hf_layer_types(metadata, config.n_layers)
        attention_only_family = GraniteMoe.name if moe_config else Granite.name
        config = replace(
            config,
            family=self.name if any(is_recurrent) else attention_only_family,
            attention_scale=metadata.get_float("attention_multiplier", 1),
            embedding_scale=metadata.get_float("embedding_multiplier", 1),
            moe=moe_config,
        )
        return GraniteConfig(
            **vars(config),
            mamba=_parse_hf_mamba(metadata, config.dim) if any(is_recurrent) else None,
            is_recurrent=is_recurrent,
            residual_scale=metadata.get_float("residual_multiplier", 1),
            logit_divisor=metadata.get_float("logits_scaling", 1),
        )

    def parse_hf_rope(self, metadata: MetadataReader, config: ModelConfig) -> RopeConfig:
        has_rope = (
            metadata.get_choice("position_embedding_type", ("nope", "rope"), "nope") == "rope"
        )
        return super().parse_hf_rope(metadata, config) if has_rope else NO_ROPE

    def parse_hf_biases(self, metadata: MetadataReader) -> tuple[str, ...]:
        return ()

    def convert_hf_tensors(self, config: ModelConfig, tensors: Tensors) -> Tensors:
        mamba = _cast_config(config).mamba
        return mamba2.convert_hf_tensors(mamba, tensors, "mamba") if mamba else tensors

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        metadata.require_value("attention.sliding_window", 0)
        key = "attention.head_count_kv"
        has_rope = metadata.get_bool("rope.scaling.finetuned", True)  # llama.cpp's switch
        config = gguf_config.parse_base_config(
            metadata, tensors, self.name, per_layer_keys=[key], has_rope=has_rope
        )
        if has_rope:
            metadata.require_value("rope.dimension_count", config.head_dim)
        head_counts = metadata.get_layer_ints(key, config.n_layers, config.n_kv_heads)
        is_recurrent, mamba = tuple(count == 0 for count in head_counts), None
        if any(is_recurrent):
            mamba = mamba2.parse_gguf_config(metadata, tensors, is_recurrent.index(True))
        has_experts = metadata.get_int("expert_count", 0, min_value=0)
        config = replace(
            config,
            attention_scale=metadata.get_optional_float("attention.scale")
            or config.attention_scale,
            embedding_scale=metadata.get_optional_float("embedding_scale") or 1.0,
            moe=moe.parse_gguf_moe(metadata) if has_experts else None,
        )
        return GraniteConfig(
            **vars(config),
            mamba=mamba,
            is_recurrent=is_recurrent,
            residual_scale=metadata.get_optional_float("residual_scale") or 1.0,
            logit_divisor=metadata.get_optional_float("logit_scale") or 1.0,
        )

    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        config = _cast_config(config)
        values = super().export_gguf_config(config) | {
            "attention.scale": config.attention_scale,
            "embedding_scale": config.embedding_scale,
            "residual_scale": config.residual_scale,
            "logit_scale": config.logit_divisor,
            "rope.scaling.finetuned": config.global_rope != NO_ROPE,
        }
        if config.mamba:
            head_counts = [0 if flag else config.n_kv_heads for flag in config.is_recurrent]
            values["attention.head_count_kv"] = head_counts
            values |= mamba2.export_gguf_config(config.mamba)
        return values | (moe.export_gguf_moe(config.moe) if config.moe else {})

    def get_gguf_attention_scale(self, config: ModelConfig) -> float:
        return config.attention_scale

    def find_unsupported_gguf_feature(self, config: ModelConfig) -> str | None:
        config = _cast_config(config)
        if all(config.is_recurrent):
            return "no attention layer"
        if config.mamba and config.mamba.inner_dim != 2 * config.dim:
            return "mamba_expand != 2"
        if config.mamba and not config.mamba.has_conv_bias:
            return "mamba_conv_bias = false"
        return super().find_unsupported_gguf_feature(config)


@register_architecture
class Granite(GraniteHybrid):
    """GGUF's name for a model without Mamba-2 layers and without experts."""

    name = "granite"
    hf_model_types: ClassVar = {}


@register_architecture
class GraniteMoe(GraniteHybrid):
    """GGUF's name for a model without Mamba-2 layers and with experts."""

    name = "granitemoe"
    hf_model_types: ClassVar = {}


def _parse_hf_layer_types(metadata: MetadataReader, layer_count: int) -> tuple[bool, ...]:
    if metadata.has(key := metadata.find_key("layers_block_type", "layer_types")):
        names = [_HF_LEGACY_LAYER_TYPES.get(name, name) for name in metadata.get_list(key, str)]
        metadata = metadata.with_overrides({"layer_types": names})
    return tuple(hf_config.parse_layer_types(metadata, [True] * layer_count, "linear_attention"))


def _parse_hf_mamba(metadata: MetadataReader, dim: int) -> Mamba2Config:
    metadata.require_value("mamba_proj_bias", False)
    mamba2.check_time_step_limit(metadata, "time_step_limit")
    inner_dim = metadata.get_int("mamba_expand", 2) * dim
    head_dim, remainder = divmod(inner_dim, metadata.get_int("mamba_n_heads"))
    if remainder:
        raise metadata.make_value_error("mamba_n_heads", f"a divisor of {inner_dim}")
    metadata.require_value("mamba_d_head", "auto", head_dim)
    keys = "mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"
    has_conv_bias = metadata.get_bool("mamba_conv_bias", True)
    return mamba2.parse_sizes(metadata, *keys, head_dim=head_dim, has_conv_bias=has_conv_bias)


def _divide_tensor(tensor: Tensor, divisor: float) -> Tensor:
    def read(start: int, stop: int) -> Rows:
        return tensor.dequantize(start, stop) / np.float32(divisor)

    return replace(tensor, quant_type=None, read=read)


def _cast_config(config: ModelConfig) -> GraniteConfig:
    assert isinstance(config, GraniteConfig)
    return config
