"""Qwen3.5 and later, dense and MoE: Gated DeltaNet in most layers, gated attention in the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from llmrun.core.checkpoint import Checkpoint
from llmrun.core.config import ModelConfig, RopeConfig
from llmrun.core.tensor import Tensor
from llmrun.graph import Buffer, Graph, GraphBuilder, Linear
from llmrun.models import gated_delta_net, hf_config, moe
from llmrun.models.architecture import ConfigSummary, Tensors
from llmrun.models.decoder import DenseDecoder, get_attention_tensors, get_qk_norm_tensors
from llmrun.models.gated_delta_net import DeltaNetConfig
from llmrun.models.gguf_constants import get_gguf_tensor_name
from llmrun.models.layers import LayerBuilder
from llmrun.models.metadata import MetadataReader
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_spec import TensorSpec
from llmrun.models.tensor_views import add_offset, gather_row_blocks

_ATTENTION_INTERVAL = 4
_NORM_WEIGHT_OFFSET = 1  # safetensors store each norm weight but `delta_norm` minus this
_HF_DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_HF_MOE_DEFAULTS = _HF_DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


@dataclass(frozen=True)
class Qwen35Config(ModelConfig):
    delta_net: DeltaNetConfig = field(kw_only=True)
    is_recurrent: tuple[bool, ...] = field(kw_only=True)  # for each layer


@register_architecture
class Qwen35(DenseDecoder):
    name = "qwen35"
    hf_model_types: ClassVar = {"qwen3_5": _HF_DEFAULTS, "qwen3_5_text": _HF_DEFAULTS}
    gguf_applied_keys = ("nextn_predict_layers",)

    def build_layer(self, layer: LayerBuilder, x: Buffer) -> Buffer:
        config = _cast_config(layer.checkpoint.config)
        normed = layer.rms_norm(x, "attention_norm")
        if layer.find_weight("delta_output"):
            x = layer.graph.add(x, gated_delta_net.build_delta_net(layer, config.delta_net, normed))
        else:
            x = layer.graph.add(x, _build_gated_attention(layer, normed))
        normed = layer.rms_norm(x, "feed_forward_norm")
        return layer.graph.add(x, moe.build_feed_forward(layer, normed))

    def build_draft_head(
        self, checkpoint: Checkpoint, target: Checkpoint, target_graph: Graph
    ) -> Graph | None:
        if not (config := checkpoint.config).mtp_layer_count:
            return None
        graph = GraphBuilder(config.vocab_size, config.context)
        inputs = graph.embed(checkpoint.embedding), graph.read_hidden_state(config.dim)
        hidden = self.build_mtp_layer(graph, checkpoint, *inputs)
        logits = graph.linear(hidden, Linear(checkpoint.lm_head, name="logits"))
        return graph.build_draft_head(logits, hidden, target_graph)

    def build_mtp_layer(
        self, graph: GraphBuilder, checkpoint: Checkpoint, embedded: Buffer, hidden: Buffer
    ) -> Buffer:
        """Append the multi-token-prediction head, and return the input of `checkpoint.lm_head`.

        To predict token i + 2, `embedded` is the embedding of token i + 1, and `hidden` is the main
        model's state at position i after its final norm, as in llama.cpp and vLLM. The result is
        `hidden` for the next draft token. The head has a KV cache of its own.
        """
        layer = LayerBuilder(graph, checkpoint, 0, "mtp")  # all layers have the same RoPE
        normed = layer.rms_norm(embedded, "embedding_norm"), layer.rms_norm(hidden, "hidden_norm")
        x = graph.linear(graph.concatenate(*normed), layer.get_linear("input"))
        return layer.rms_norm(self.build_layer(layer, x), "final_norm")

    def get_layer_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        """`layer` is `n_layers` for the multi-token-prediction head."""
        config, spec = _cast_config(config), TensorSpec.from_module
        if layer < config.n_layers and config.is_recurrent[layer]:
            mixer = gated_delta_net.get_delta_net_tensors(config.dim, config.delta_net)
        else:
            query, *others = get_attention_tensors(config)
            query_and_gate = replace(query, shape=(2 * query.shape[0], config.dim))
            mixer = [query_and_gate, *others, *get_qk_norm_tensors(config.head_dim)]
        return [
            spec("attention_norm", (config.dim,), "input_layernorm", "ATTN_NORM"),
            *mixer,
            spec("feed_forward_norm", (config.dim,), "post_attention_layernorm", "ATTN_POST_NORM"),
            *self.get_feed_forward_tensors(config, layer),
        ]

    def iterate_tensor_specs(self, config: ModelConfig) -> Iterator[TensorSpec]:
        yield from super().iterate_tensor_specs(config)
        if not config.mtp_layer_count:
            return
        dim, spec = config.dim, TensorSpec.from_module
        layer_specs = self.get_layer_tensors(config, config.n_layers)
        for each in (
            spec("embedding_norm", (dim,), "pre_fc_norm_embedding", "NEXTN_ENORM"),
            spec("hidden_norm", (dim,), "pre_fc_norm_hidden", "NEXTN_HNORM"),
            spec("input", (dim, 2 * dim), "fc", "NEXTN_EH_PROJ"),
            *(layer_spec.with_hf_prefix("layers.0") for layer_spec in layer_specs),
            spec("final_norm", (dim,), "norm", "NEXTN_SHARED_HEAD_NORM"),
        ):
            yield replace(each.with_hf_prefix("mtp"), layer=config.n_layers, is_mtp=True)

    def summarize_config(self, config: ModelConfig) -> list[ConfigSummary]:
        config = _cast_config(config)
        delta_net, layer_count = config.delta_net, sum(config.is_recurrent)
        text = (
            f"Gated DeltaNet in {layer_count} layers: {delta_net.value_head_count} heads of size "
            f"{delta_net.value_head_dim}, over {delta_net.key_head_count} key heads"
        )
        mtp_text = "a multi-token-prediction head" if config.mtp_layer_count else ""
        return [
            ConfigSummary("Recurrent", text, {"recurrent_layer_count": layer_count}),
            ConfigSummary("Draft", mtp_text, {"mtp_layer_count": config.mtp_layer_count}),
        ]

    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        metadata.require_values(
            {
                "attention_bias": (False,),
                "attn_output_gate": (True,),
                "mtp_use_dedicated_embeddings": (False,),
                "output_gate_type": ("silu", "swish"),
            }
        )
        mtp_layer_count = metadata.get_int("mtp_num_hidden_layers", 0, min_value=0, max_value=1)
        config = replace(super().parse_hf_config(metadata), mtp_layer_count=mtp_layer_count)
        default = _get_default_recurrent_layers(metadata, config.n_layers)
        return Qwen35Config(
            **vars(config),
            delta_net=gated_delta_net.parse_hf_config(metadata),
            is_recurrent=tuple(hf_config.parse_layer_types(metadata, default, "linear_attention")),
        )

    def parse_hf_rope(self, metadata: MetadataReader, config: ModelConfig) -> RopeConfig:
        parameters = hf_config.get_rope_parameters(metadata)
        parameters.pop("mrope_section", None)  # a text token has the same position on every axis
        return hf_config.parse_rope(metadata, parameters, config, allow_partial=True)

    def rename_hf_tensor(self, stored_name: str) -> str:
        return super().rename_hf_tensor(stored_name).replace("model.mtp.", "mtp.")

    def is_hf_tensor_used(self, config: ModelConfig, name: str) -> bool:
        if name.startswith("mtp."):  # the head uses the main model's embedding and lm_head
            return not name.startswith(("mtp.embed_tokens.", "mtp.lm_head."))
        return super().is_hf_tensor_used(config, name)

    def update_hf_config(self, config: ModelConfig, tensors: Tensors) -> ModelConfig:
        """transformers drops the head when it saves a model, but keeps its config key."""
        return replace(config, mtp_layer_count=int(any(n.startswith("mtp.") for n in tensors)))

    def convert_hf_tensor(self, config: ModelConfig, spec: TensorSpec, tensor: Tensor) -> Tensor:
        if spec.tensor_kind == "norm" and spec.local_name != "delta_norm":
            return add_offset(tensor, _NORM_WEIGHT_OFFSET)
        return gated_delta_net.convert_hf_tensor(_cast_config(config).delta_net, spec, tensor)

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        mtp_block_count = metadata.get_int("nextn_predict_layers", 0, min_value=0, max_value=1)
        config = super().parse_gguf_hyperparameters(metadata, tensors)
        if get_gguf_tensor_name("NEXTN_EH_PROJ", config.n_layers) in tensors:
            config = replace(config, mtp_layer_count=mtp_block_count)
        is_recurrent = _get_default_recurrent_layers(metadata, config.n_layers)
        if metadata.has(key := "attention.recurrent_layers"):
            is_recurrent = metadata.get_list(key, bool)
            if len(is_recurrent) != (block_count := config.n_layers + mtp_block_count):
                raise metadata.make_value_error(key, f"a list of {block_count} booleans")
        return Qwen35Config(
            **vars(config),
            delta_net=gated_delta_net.parse_gguf_config(metadata),
            is_recurrent=tuple(is_recurrent[: config.n_layers]),
        )

    def convert_gguf_tensors(self, config: ModelConfig, tensors: Tensors) -> Tensors:
        """Drop the head's copies of the main model's embedding and lm_head."""
        members = ("NEXTN_EMBED_TOKENS", "NEXTN_SHARED_HEAD_HEAD")
        copies = [get_gguf_tensor_name(member, config.n_layers) for member in members]
        return {name: tensor for name, tensor in tensors.items() if name not in copies}

    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        config = _cast_config(config)
        is_recurrent = [*config.is_recurrent, *[False] * config.mtp_layer_count]
        pair_count = config.global_rope.dims // 2
        values = {
            "block_count": len(is_recurrent),
            "attention.recurrent_layers": is_recurrent,
            "full_attention_interval": [*is_recurrent, False].index(False) + 1,  # for older readers
            "rope.dimension_sections": [*(len(range(i, pair_count, 3)) for i in range(3)), 0],
        }
        if config.mtp_layer_count:
            values["nextn_predict_layers"] = config.mtp_layer_count
        values |= gated_delta_net.export_gguf_config(config.delta_net)
        return super().export_gguf_config(config) | values

    def find_unsupported_gguf_feature(self, config: ModelConfig) -> str | None:
        delta_net = _cast_config(config).delta_net
        if delta_net.key_head_dim != delta_net.value_head_dim:
            return "linear_key_head_dim != linear_value_head_dim"
        return super().find_unsupported_gguf_feature(config)


@register_architecture
class Qwen35Moe(Qwen35):
    """Every layer has experts, so `hidden_dim` is that of an expert."""

    name = "qwen35moe"
    hf_model_types: ClassVar = dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), _HF_MOE_DEFAULTS)

    def get_feed_forward_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        assert config.moe
        return moe.get_moe_tensors(config.dim, config.moe)

    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        metadata.require_values({"mlp_only_layers": ([],), "norm_topk_prob": (True,)})
        moe_config = replace(
            moe.parse_hf_moe(metadata),
            shared_hidden_dim=metadata.get_int("shared_expert_intermediate_size"),
            has_shared_output_gate=True,
        )
        metadata = metadata.with_overrides({"intermediate_size": moe_config.hidden_dim})
        return replace(super().parse_hf_config(metadata), moe=moe_config)

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        shared_key = metadata.find_key("expert_shared_feed_forward_length", "feed_forward_length")
        moe_config = replace(
            moe.parse_gguf_moe(metadata),
            shared_hidden_dim=metadata.get_int(shared_key),
            has_shared_output_gate=True,
        )
        metadata = metadata.with_overrides({"feed_forward_length": moe_config.hidden_dim})
        return replace(super().parse_gguf_hyperparameters(metadata, tensors), moe=moe_config)

    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        assert config.moe
        return super().export_gguf_config(config) | moe.export_gguf_moe(config.moe)


def _build_gated_attention(layer: LayerBuilder, x: Buffer) -> Buffer:
    """In the weight `query`, each head's rows are followed by those of its output gate."""
    graph, config = layer.graph, layer.checkpoint.config
    fused, head_blocks = layer.get_weight("query"), np.arange(0, 2 * config.n_heads, 2)
    query, key, value, gate = graph.linears(
        x,
        Linear(gather_row_blocks(fused, config.head_dim, head_blocks), name="query"),
        layer.get_linear("key"),
        layer.get_linear("value"),
        Linear(gather_row_blocks(fused, config.head_dim, head_blocks + 1), name="output_gate"),
    )
    attn_output = layer.compute_attention(query, key, value, qk_norm=True)
    return graph.linear(graph.activate(gate, "sigmoid", attn_output), layer.get_linear("output"))


def _get_default_recurrent_layers(metadata: MetadataReader, layer_count: int) -> list[bool]:
    interval = metadata.get_int("full_attention_interval", _ATTENTION_INTERVAL)
    return [(layer + 1) % interval != 0 for layer in range(layer_count)]


def _cast_config(config: ModelConfig) -> Qwen35Config:
    assert isinstance(config, Qwen35Config)
    return config
