"""Gemma 4's text model.

It differs from Gemma 3 in its wider full-attention heads, a norm on V, and a scalar on each layer's
output. E2B and E4B add per-layer embeddings and shared KV caches, and 26B-A4B adds experts.
"""

import math
import re
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from llmrun.core.checkpoint import Checkpoint
from llmrun.core.config import ModelConfig
from llmrun.core.rope_scaling import FreqFactorScaling, round_to_float32
from llmrun.core.tensor import Tensor
from llmrun.graph import Buffer, Graph, GraphBuilder, Linear
from llmrun.graph.caches import KVCache
from llmrun.models import gemma4_config, moe
from llmrun.models.architecture import ConfigSummary, Tensors
from llmrun.models.gemma3 import Gemma3
from llmrun.models.gemma4_config import HF_DEFAULTS, HF_UNIFIED_DEFAULTS, Gemma4Config
from llmrun.models.layers import LayerBuilder, build_lm_head
from llmrun.models.metadata import MetadataReader
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_spec import TensorSpec

_KV_WEIGHTS = ("key", "value", "key_norm")
_KV_TENSOR = re.compile(r"(?:model\.layers|blk)\.(\d{1,4})\.(?:self_attn\.|attn_)[kv][._].+")


@register_architecture
class Gemma4(Gemma3):
    name = "gemma4"
    hf_model_types: ClassVar = {
        "gemma4": HF_DEFAULTS,
        "gemma4_text": HF_DEFAULTS,
        "gemma4_unified": HF_UNIFIED_DEFAULTS,
        "gemma4_unified_text": HF_UNIFIED_DEFAULTS,
    }
    gguf_rope_scalings = (FreqFactorScaling,)
    gguf_applied_keys: ClassVar[tuple[str, ...]] = (
        *("attention.key_length_swa", "attention.value_length", "attention.value_length_swa"),
        "rope.dimension_count_swa",
    )

    def build_graph(self, checkpoint: Checkpoint) -> Graph:
        graph = GraphBuilder(checkpoint.config.vocab_size, checkpoint.config.context)
        x, _ = self.build_layers(graph, checkpoint)
        return graph.build(build_lm_head(graph, checkpoint, x))

    def build_layers(
        self, graph: GraphBuilder, checkpoint: Checkpoint
    ) -> tuple[Buffer, list[KVCache]]:
        """Return the final norm's input, and the cache that each layer attends to."""
        config = get_gemma4_config(checkpoint.config)
        x = graph.embed(checkpoint.embedding, config.embedding_scale)
        per_layer = _build_per_layer_inputs(graph, checkpoint, x) if config.per_layer_dim else None
        caches: list[KVCache] = []
        for index in graph.iterate_layers(config.n_layers):
            shared_cache = None
            if index >= config.first_shared_kv_layer:
                source = config.find_last_kv_layer(config.is_sliding(index))
                assert source is not None
                shared_cache = caches[source]
            layer = LayerBuilder(graph, checkpoint, index)
            x, cache = build_decoder_layer(layer, x, shared_cache, per_layer)
            caches.append(cache)
        return x, caches

    def get_layer_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        config = get_gemma4_config(config).get_layer_config(layer)
        specs = {spec.local_name: spec for spec in super().get_layer_tensors(config, layer)}
        # The attention scale is 1, so trained key norms have weights near 1 / sqrt(head_dim).
        key_norm_range = _get_random_range(config.head_dim**-0.5)
        specs["key_norm"] = replace(specs["key_norm"], random_range=key_norm_range)
        if layer >= config.first_shared_kv_layer:
            specs = {name: spec for name, spec in specs.items() if name not in _KV_WEIGHTS}
        elif config.global_value_is_key and not config.is_sliding(layer):
            del specs["value"]
        output_scale = TensorSpec.from_parameter(
            "output_scale", (1,), "layer_scalar", "LAYER_OUT_SCALE", random_range=(0.5, 1)
        )
        optional = *_get_expert_tensors(config), *_get_per_layer_tensors(config)
        return [*specs.values(), *optional, output_scale]

    def get_global_tensors(self, config: ModelConfig) -> list[TensorSpec]:
        config, specs = get_gemma4_config(config), super().get_global_tensors(config)
        if not config.per_layer_dim:
            return specs
        spec, width = TensorSpec.from_module, config.n_layers * config.per_layer_dim
        return [
            *specs,
            spec("per_layer_embedding", (config.vocab_size, width),
                 "model.embed_tokens_per_layer", "PER_LAYER_TOKEN_EMBD"),
            spec("per_layer_projection", (width, config.dim),
                 "model.per_layer_model_projection", "PER_LAYER_MODEL_PROJ"),
            spec("per_layer_norm", (config.per_layer_dim,),
                 "model.per_layer_projection_norm", "PER_LAYER_PROJ_NORM"),
        ]  # fmt: skip

    def convert_hf_tensors(self, config: ModelConfig, tensors: Tensors) -> Tensors:
        """Unlike Gemma 3's, the norm weights have no offset."""
        return _drop_shared_kv_tensors(config, tensors)

    def convert_gguf_tensors(self, config: ModelConfig, tensors: Tensors) -> Tensors:
        return _drop_shared_kv_tensors(config, tensors)

    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        return gemma4_config.parse_hf_config(metadata, self.name)

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        return gemma4_config.parse_gguf_config(metadata, tensors, self.name)

    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        values = super().export_gguf_config(config)
        return values | gemma4_config.export_gguf_config(get_gemma4_config(config))

    def get_gguf_attention_scale(self, config: ModelConfig) -> float:
        return 1.0

    def find_unsupported_gguf_feature(self, config: ModelConfig) -> str | None:
        config = get_gemma4_config(config)
        if not any(config.windows):
            return "no sliding-window layer"
        first_shared = config.first_shared_kv_layer
        sources = config.find_last_kv_layer(True), config.find_last_kv_layer(False)
        if 0 < first_shared < config.n_layers and sources != (first_shared - 2, first_shared - 1):
            return "shared KV layers that do not follow a sliding and then a full-attention layer"
        return super().find_unsupported_gguf_feature(config)

    def summarize_config(self, config: ModelConfig) -> list[ConfigSummary]:
        config = get_gemma4_config(config)
        head_dim, kv_head_count = config.global_head_dim, config.global_kv_head_count
        text = (
            f"{config.n_heads} of size {config.head_dim}, over {config.n_kv_heads} KV heads; "
            f"in full-attention layers, of size {head_dim} over {kv_head_count}"
        )
        values = {"global_head_dim": head_dim, "global_kv_head_count": kv_head_count}
        summaries = [ConfigSummary("Heads", text, values)]
        if count := config.shared_kv_layer_count:
            text = f"in the last {count} layers"
            text += ", whose feed-forward is twice as wide" if config.has_double_wide_mlp else ""
            summaries.append(ConfigSummary("Shared KV", text, {"shared_kv_layer_count": count}))
        if dim := config.per_layer_dim:
            text = f"embeddings {dim} wide, read on demand"
            summaries.append(ConfigSummary("Per layer", text, {"per_layer_dim": dim}))
        if config.moe:
            text = f"{config.n_layers}, {config.dim} wide, with a feed-forward of "
            summaries.append(ConfigSummary("Layers", f"{text}{config.hidden_dim} and experts", {}))
        return summaries


def build_decoder_layer(
    layer: LayerBuilder, x: Buffer, shared_cache: KVCache | None, per_layer: Buffer | None = None
) -> tuple[Buffer, KVCache]:
    """Return the layer's output and its cache, which it writes unless that is `shared_cache`."""
    graph = layer.graph
    attn_output, cache = _build_attention(layer, layer.rms_norm(x, "attention_norm"), shared_cache)
    x = graph.add(x, layer.rms_norm(attn_output, "post_attention_norm"))
    x = graph.add(x, layer.rms_norm(_build_feed_forward(layer, x), "post_feed_forward_norm"))
    if per_layer:
        x = graph.add(x, _build_per_layer_branch(layer, x, per_layer))
    return graph.scale(x, layer.get_weight("output_scale").dequantize().item()), cache


def _build_attention(
    layer: LayerBuilder, x: Buffer, cache: KVCache | None
) -> tuple[Buffer, KVCache]:
    graph, config = layer.graph, get_gemma4_config(layer.checkpoint.config)
    head_dim, rope = config.get_layer_config(layer.index).head_dim, config.ropes[layer.index]
    names = filter(layer.find_weight, ("query", "key", "value"))
    query, *key_and_value = graph.linears(x, *map(layer.get_linear, names))
    query = graph.rope(layer.rms_norm(query, "query_norm"), rope, head_dim)
    if cache is None:
        key, value = key_and_value[0], key_and_value[-1]  # one buffer if `value` has no weight
        value = graph.rms_norm(value, _create_unit_weight(head_dim), config.norm_eps)
        key = graph.rope(layer.rms_norm(key, "key_norm"), rope, head_dim)
        cache = graph.write_kv_cache(key, value, head_dim, config.windows[layer.index])
    attn_output = graph.attention(query, cache, config.attention_scale)
    return graph.linear(attn_output, layer.get_linear("output")), cache


def _build_feed_forward(layer: LayerBuilder, x: Buffer) -> Buffer:
    """Apply the MLP and any experts. Each of them and the router has its own norm of `x`."""
    graph, config = layer.graph, layer.checkpoint.config
    dense = layer.gated_mlp(layer.rms_norm(x, "feed_forward_norm"))
    if config.moe is None:
        return dense
    dense = layer.rms_norm(dense, "post_mlp_norm")
    router_weight = _scale_weight(layer.get_weight("router_norm"), 1 / math.sqrt(config.dim))
    router_input = graph.rms_norm(x, router_weight, config.norm_eps)
    routing = moe.build_routing(layer, config.moe, router_input)
    routed = moe.build_experts(layer, config.moe, layer.rms_norm(x, "experts_norm"), routing)
    return graph.add(dense, layer.rms_norm(routed, "post_experts_norm"))


def _build_per_layer_inputs(graph: GraphBuilder, checkpoint: Checkpoint, x: Buffer) -> Buffer:
    """Return (table row * sqrt(per_layer_dim) + norm(projection(x) / sqrt(dim))) / sqrt(2).

    The result has `per_layer_dim` columns for each layer. The division by sqrt(dim) is folded into
    the norm's epsilon.
    """
    config, weights = get_gemma4_config(checkpoint.config), checkpoint.weights
    table_scale = round_to_float32(math.sqrt(config.per_layer_dim / 2))
    embedded = graph.embed_on_demand(weights["per_layer_embedding"], table_scale)
    projected = graph.linear(x, Linear(weights["per_layer_projection"], name="per_layer"))
    norm_weight = _scale_weight(weights["per_layer_norm"], math.sqrt(0.5))
    eps = round_to_float32(config.norm_eps * config.dim)
    return graph.add(embedded, graph.rms_norm(projected, norm_weight, eps))


def _build_per_layer_branch(layer: LayerBuilder, x: Buffer, per_layer: Buffer) -> Buffer:
    graph = layer.graph
    gate = graph.linear(x, layer.get_linear("per_layer_gate"))
    start = layer.index * gate.width
    layer_input = graph.slice_columns(per_layer, start, start + gate.width)
    gated = graph.activate(gate, layer.checkpoint.config.activation, layer_input)
    output = graph.linear(gated, layer.get_linear("per_layer_output"))
    return layer.rms_norm(output, "post_per_layer_norm")


def get_gemma4_config(config: ModelConfig) -> Gemma4Config:
    assert isinstance(config, Gemma4Config)
    return config


def _get_expert_tensors(config: Gemma4Config) -> list[TensorSpec]:
    if config.moe is None:
        return []
    shape, spec, parameter = (config.dim,), TensorSpec.from_module, TensorSpec.from_parameter
    names = moe.HfMoeNames(router="router.proj.weight", experts="experts")
    return [
        *moe.get_moe_tensors(config.dim, config.moe, names),
        parameter("router_norm", shape, "router.scale", "FFN_GATE_INP", gguf_suffix=".scale",
                  random_range=_get_random_range(math.sqrt(config.dim))),
        parameter("expert_scales", (config.moe.expert_count,), "router.per_expert_scale",
                  "FFN_DOWN_EXP", gguf_suffix=".scale", random_range=_get_random_range(1)),
        spec("post_mlp_norm", shape, "post_feedforward_layernorm_1", "FFN_POST_NORM_1"),
        spec("experts_norm", shape, "pre_feedforward_layernorm_2", "FFN_PRE_NORM_2"),
        spec("post_experts_norm", shape, "post_feedforward_layernorm_2", "FFN_POST_NORM_2"),
    ]  # fmt: skip


def _get_per_layer_tensors(config: Gemma4Config) -> list[TensorSpec]:
    if not (width := config.per_layer_dim):
        return []
    dim, spec = config.dim, TensorSpec.from_module
    return [
        spec("per_layer_gate", (width, dim), "per_layer_input_gate", "PER_LAYER_INP_GATE"),
        spec("per_layer_output", (dim, width), "per_layer_projection", "PER_LAYER_PROJ"),
        spec("post_per_layer_norm", (dim,), "post_per_layer_input_norm", "PER_LAYER_POST_NORM"),
    ]


def _drop_shared_kv_tensors(config: ModelConfig, tensors: Tensors) -> Tensors:
    """Published files have unused K and V weights in the layers that share a cache."""
    shared_layers = range(get_gemma4_config(config).first_shared_kv_layer, config.n_layers)
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not ((match := _KV_TENSOR.fullmatch(name)) and int(match[1]) in shared_layers)
    }


def _get_random_range(center: float) -> tuple[float, float]:
    return 0.75 * center, 1.25 * center


def _scale_weight(weight: Tensor, factor: float) -> Tensor:
    return replace(weight, read=lambda start, stop: weight.dequantize(start, stop) * factor)


def _create_unit_weight(width: int) -> Tensor:
    """Return the weight of a norm that has none."""
    ones = np.ones((1, width), np.float32)
    return Tensor("ones", (width,), "F32", None, lambda start, stop: ones[start:stop])
