"""LFM2 and LFM2.5, dense and MoE: a gated convolution in most layers, attention in the rest."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from llmrun.core.config import ModelConfig, MoeConfig
from llmrun.graph import Buffer
from llmrun.models import gguf_config, hf_config, moe
from llmrun.models.architecture import ConfigSummary, Tensors
from llmrun.models.decoder import DenseDecoder, get_attention_tensors
from llmrun.models.layers import LayerBuilder
from llmrun.models.metadata import MetadataReader
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_spec import TensorSpec

_CONV_INPUTS = ("conv_input_gate", "conv_output_gate", "conv_value")  # B, C and x in `in_proj`
_MAX_KERNEL_SIZE = 1024
_ROUTING_EPS = 1e-6
_HF_SHARED_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
}
_HF_DEFAULTS = _HF_SHARED_DEFAULTS | {
    "intermediate_size": 12288,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}
_HF_MOE_DEFAULTS = _HF_SHARED_DEFAULTS | {
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "num_experts": 32,
    "num_experts_per_tok": 4,
}
_HF_MOE_NAMES = moe.HfMoeNames(
    router="feed_forward.gate.weight",
    selection_bias="feed_forward.expert_bias",
    experts="feed_forward.experts",
    projections=("w1", "w3", "w2"),
)


@dataclass(frozen=True)
class Lfm2Config(ModelConfig):
    conv_kernel_size: int = field(kw_only=True)
    is_recurrent: tuple[bool, ...] = field(kw_only=True)  # for each layer


@register_architecture
class Lfm2(DenseDecoder):
    name = "lfm2"
    hf_model_types: ClassVar = {"lfm2": _HF_DEFAULTS, "lfm2_vl": _HF_DEFAULTS}
    hf_final_norm_module = "model.embedding_norm"
    gguf_final_norm_member = "TOKEN_EMBD_NORM"
    gguf_has_head_dim = False

    def build_layer(self, layer: LayerBuilder, x: Buffer) -> Buffer:
        normed = layer.rms_norm(x, "attention_norm")
        if _cast_config(layer.checkpoint.config).is_recurrent[layer.index]:
            x = layer.graph.add(x, self._build_gated_conv(layer, normed))
        else:
            x = layer.graph.add(x, layer.attention(normed, qk_norm=True))
        normed = layer.rms_norm(x, "feed_forward_norm")
        return layer.graph.add(x, moe.build_feed_forward(layer, normed))

    def _build_gated_conv(self, layer: LayerBuilder, x: Buffer) -> Buffer:
        graph = layer.graph
        input_gate, output_gate, value = graph.linears(x, *map(layer.get_linear, _CONV_INPUTS))
        convolved = graph.causal_conv(graph.multiply(input_gate, value), layer.get_weight("conv"))
        return graph.linear(graph.multiply(output_gate, convolved), layer.get_linear("conv_output"))

    def get_layer_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        config, dim, spec = _cast_config(config), config.dim, TensorSpec.from_module
        if config.is_recurrent[layer]:
            conv_shape = (dim, config.conv_kernel_size)
            mixer = [
                *(spec(n, (dim, dim), "conv.in_proj", "SHORTCONV_INPROJ") for n in _CONV_INPUTS),
                TensorSpec.from_parameter("conv", conv_shape, "conv.conv.weight", "SHORTCONV_CONV"),
                spec("conv_output", (dim, dim), "conv.out_proj", "SHORTCONV_OUTPROJ"),
            ]
        else:
            *projections, output = get_attention_tensors(config)
            mixer = [
                *projections,
                replace(output, hf_name="self_attn.out_proj.weight"),
                spec("query_norm", (config.head_dim,), "self_attn.q_layernorm", "ATTN_Q_NORM"),
                spec("key_norm", (config.head_dim,), "self_attn.k_layernorm", "ATTN_K_NORM"),
            ]
        return [
            spec("attention_norm", (dim,), "operator_norm", "ATTN_NORM"),
            *mixer,
            spec("feed_forward_norm", (dim,), "ffn_norm", "FFN_NORM"),
            *self.get_feed_forward_tensors(config, layer),
        ]

    def get_feed_forward_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        if moe_config := config.get_layer_moe(layer):
            return moe.get_moe_tensors(config.dim, moe_config, _HF_MOE_NAMES)
        specs = zip(super().get_feed_forward_tensors(config, layer), _HF_MOE_NAMES.projections)
        return [replace(spec, hf_name=f"feed_forward.{module}.weight") for spec, module in specs]

    def summarize_config(self, config: ModelConfig) -> list[ConfigSummary]:
        config = _cast_config(config)
        layer_count = sum(config.is_recurrent)
        text = f"a gated convolution of {config.conv_kernel_size} taps in {layer_count} layers"
        return [ConfigSummary("Recurrent", text, {"recurrent_layer_count": layer_count})]

    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        metadata.require_values(
            {"attention_bias": (False,), "conv_bias": (False,), "text_model_type": ("lfm2",)}
        )
        tie_key = metadata.find_key("tie_embedding", "tie_word_embeddings")
        overrides = {
            "intermediate_size": self.parse_hf_hidden_dim(metadata),
            "rms_norm_eps": metadata.get_float("norm_eps"),
            "tie_word_embeddings": metadata.get_bool(tie_key),
        }
        config = super().parse_hf_config(metadata.with_overrides(overrides))
        has_indices = metadata.has("full_attn_idxs")
        indices = metadata.get_list("full_attn_idxs", int)
        default = [has_indices and layer not in indices for layer in range(config.n_layers)]
        return Lfm2Config(
            **vars(config),
            conv_kernel_size=metadata.get_int("conv_L_cache", max_value=_MAX_KERNEL_SIZE),
            is_recurrent=tuple(hf_config.parse_layer_types(metadata, default, "conv")),
        )

    def parse_hf_hidden_dim(self, metadata: MetadataReader) -> int:
        hidden_dim = metadata.get_int(metadata.find_key("block_ff_dim", "intermediate_size"))
        if not metadata.get_bool("block_auto_adjust_ff_dim"):
            return hidden_dim
        hidden_dim = 2 * hidden_dim // 3
        if not metadata.has(key := "block_ffn_dim_multiplier"):
            return hidden_dim
        metadata.get_float(key)  # validated, but used unrounded
        multiple = metadata.get_int("block_multiple_of")
        return -(-int(metadata.get(key) * hidden_dim) // multiple) * multiple

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        metadata.require_values({"attention.sliding_window": (0,), "decision.block_count": (0,)})
        key = "attention.head_count_kv"
        config = gguf_config.parse_base_config(metadata, tensors, self.name, per_layer_keys=[key])
        head_counts = metadata.get_layer_ints(key, config.n_layers, config.n_kv_heads)
        return Lfm2Config(
            **vars(config),
            conv_kernel_size=metadata.get_int("shortconv.l_cache", max_value=_MAX_KERNEL_SIZE),
            is_recurrent=tuple(count == 0 for count in head_counts),
        )

    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        config = _cast_config(config)
        head_counts = [0 if flag else config.n_kv_heads for flag in config.is_recurrent]
        return super().export_gguf_config(config) | {
            "attention.head_count_kv": head_counts,
            "shortconv.l_cache": config.conv_kernel_size,
        }

    def find_unsupported_gguf_feature(self, config: ModelConfig) -> str | None:
        if all(_cast_config(config).is_recurrent):
            return "no attention layer"
        return super().find_unsupported_gguf_feature(config)


@register_architecture
class Lfm2Moe(Lfm2):
    """The first layers are dense."""

    name = "lfm2moe"
    hf_model_types: ClassVar = {"lfm2_moe": _HF_MOE_DEFAULTS}

    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        config = super().parse_hf_config(metadata)
        dense_count = metadata.get_int("num_dense_layers", 2, min_value=0)
        moe_config = replace(
            _with_sigmoid_routing(moe.parse_hf_moe(metadata), min(dense_count, config.n_layers)),
            normalize=metadata.get_bool("norm_topk_prob", True),
            scale=metadata.get_float("routed_scaling_factor", 1),
            has_selection_bias=metadata.get_bool("use_expert_bias", True),
        )
        return replace(config, moe=moe_config)

    def parse_hf_hidden_dim(self, metadata: MetadataReader) -> int:
        return metadata.get_int("intermediate_size")

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        metadata.require_values(
            {
                "expert_gating_func": (2,),  # sigmoid
                "expert_shared_feed_forward_length": (0,),
                "expert_weights_norm": (True,),
                "expert_weights_scale": (0, 1),
            }
        )
        config = super().parse_gguf_hyperparameters(metadata, tensors)
        key = "leading_dense_block_count"
        dense_count = metadata.get_int(key, 0, min_value=0, max_value=config.n_layers)
        return replace(config, moe=_with_sigmoid_routing(moe.parse_gguf_moe(metadata), dense_count))

    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        assert config.moe
        return {
            **super().export_gguf_config(config),
            **moe.export_gguf_moe(config.moe),
            **moe.export_gguf_routing(config.moe),
            "leading_dense_block_count": len(config.moe.dense_layers),
        }

    def find_unsupported_gguf_feature(self, config: ModelConfig) -> str | None:
        assert config.moe
        if not config.moe.normalize:
            return "norm_topk_prob = false"
        if not config.moe.has_selection_bias:
            return "use_expert_bias = false"
        if config.moe.scale != 1:
            return f"routed_scaling_factor = {config.moe.scale:g}"
        return super().find_unsupported_gguf_feature(config)


def _with_sigmoid_routing(sizes: MoeConfig, dense_layer_count: int) -> MoeConfig:
    return replace(
        sizes,
        scoring="sigmoid",
        norm_eps=_ROUTING_EPS,
        has_selection_bias=True,
        dense_layers=tuple(range(dense_layer_count)),
    )


def _cast_config(config: ModelConfig) -> Lfm2Config:
    assert isinstance(config, Lfm2Config)
    return config
