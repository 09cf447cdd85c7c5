"""GLM-4.7-Flash, which has DeepSeek's architecture: multi-head latent attention (MLA) and experts.

Attention runs in the absorbed form, with one KV head: a RoPE key followed by the latent vector.
The matrices that expand the latent to each head's key and value move to the query and the output.
"""

import re
import threading
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from llmrun.core.config import ModelConfig, MoeConfig, compute_inverse_sqrt
from llmrun.core.quant_types import GROUP_SIZE
from llmrun.core.rope_scaling import LinearScaling, round_to_float32
from llmrun.core.tensor import Rows, Tensor, stack_tensors
from llmrun.graph import Buffer, Linear
from llmrun.models import hf_config, moe
from llmrun.models.architecture import ConfigSummary, Tensors
from llmrun.models.decoder import DenseDecoder
from llmrun.models.layers import LayerBuilder
from llmrun.models.metadata import MetadataReader
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_spec import TensorSpec
from llmrun.models.tensor_views import permute_to_neox, require_shape, transpose_matrices

_LATENT_NORM_EPS = round_to_float32(1e-6)  # transformers ignores `rms_norm_eps` in these norms
_ROUTING_EPS = round_to_float32(1e-20)
_MAX_RANK = 1 << 17
_MAX_HEAD_DIM = 1024
_MTP_PROJECTION = re.compile(r"((?:model\.layers|blk)\.\d+\.)(?:nextn\.)?eh_proj\.weight")
_HF_NAMES = moe.HfMoeNames(shared_expert="mlp.shared_experts")
_HF_DEFAULTS = {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
}


@dataclass(frozen=True, kw_only=True)
class MlaConfig(ModelConfig):
    """`head_dim` is that of the one KV head: `rope_dim` + `kv_lora_rank`."""

    q_lora_rank: int
    kv_lora_rank: int
    nope_dim: int  # the part of a query head without RoPE, before the absorption
    value_dim: int

    @property
    def rope_dim(self) -> int:
        return self.head_dim - self.kv_lora_rank


@register_architecture
class DeepSeek2(DenseDecoder):
    name = "deepseek2"
    hf_model_types: ClassVar = {"glm4_moe_lite": _HF_DEFAULTS}
    gguf_rope_scalings = (LinearScaling,)
    gguf_biases = ()
    gguf_applied_keys = ("attention.value_length", "nextn_predict_layers")

    def build_layer(self, layer: LayerBuilder, x: Buffer) -> Buffer:
        x = layer.graph.add(x, self.build_attention(layer, layer.rms_norm(x, "attention_norm")))
        normed = layer.rms_norm(x, "feed_forward_norm")
        return layer.graph.add(x, moe.build_feed_forward(layer, normed))

    def build_attention(self, layer: LayerBuilder, x: Buffer) -> Buffer:
        graph, config = layer.graph, layer.checkpoint.config
        assert isinstance(config, MlaConfig)
        key_rope_weight = permute_to_neox(layer.get_weight("key_rope"), config.rope_dim)
        linears = *map(layer.get_linear, ("query_down", "kv_down")), Linear(key_rope_weight)
        query, latent, key_rope = graph.linears(x, *linears)

        query = graph.rms_norm(query, layer.get_weight("query_latent_norm"), _LATENT_NORM_EPS)
        query = graph.linear(query, layer.get_linear("query_up"))
        query_weight = _build_query_weight(layer.get_weight("key_up"), config.rope_dim)
        query = graph.head_linear(query, query_weight, "query")

        latent = graph.rms_norm(latent, layer.get_weight("kv_latent_norm"), _LATENT_NORM_EPS)
        key = graph.concatenate(key_rope, latent)
        attn_output = layer.compute_attention(query, key, value=key)

        value_weight = _build_value_weight(layer.get_weight("value_up"), config.rope_dim)
        values = graph.head_linear(attn_output, value_weight, "value")
        return graph.linear(values, layer.get_linear("output"))

    def get_layer_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        """RoPE pairs are interleaved in `key_rope` and `query_up`, as in both file formats."""
        assert isinstance(config, MlaConfig)
        dim, head_count, spec = config.dim, config.n_heads, TensorSpec.from_module
        q_rank, kv_rank = config.q_lora_rank, config.kv_lora_rank
        query_dim = head_count * (config.nope_dim + config.rope_dim)
        attention_tensors = [
            ("query_down", (q_rank, dim), "q_a_proj", "ATTN_Q_A"),
            ("query_latent_norm", (q_rank,), "q_a_layernorm", "ATTN_Q_A_NORM"),
            ("query_up", (query_dim, q_rank), "q_b_proj", "ATTN_Q_B"),
            ("kv_down", (kv_rank, dim), "kv_a_proj_with_mqa", "ATTN_KV_A_MQA"),
            ("key_rope", (config.rope_dim, dim), "kv_a_proj_with_mqa", "ATTN_KV_A_MQA"),
            ("kv_latent_norm", (kv_rank,), "kv_a_layernorm", "ATTN_KV_A_NORM"),
            ("key_up", (head_count, kv_rank, config.nope_dim), "k_b_proj", "ATTN_K_B"),
            ("value_up", (head_count, config.value_dim, kv_rank), "v_b_proj", "ATTN_V_B"),
            ("output", (dim, head_count * config.value_dim), "o_proj", "ATTN_OUT"),
        ]
        return [
            spec("attention_norm", (dim,), "input_layernorm", "ATTN_NORM"),
            *(
                spec(name, shape, f"self_attn.{module}", member)
                for name, shape, module, member in attention_tensors
            ),
            spec("feed_forward_norm", (dim,), "post_attention_layernorm", "FFN_NORM"),
            *self.get_feed_forward_tensors(config, layer),
        ]

    def get_feed_forward_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        if moe_config := config.get_layer_moe(layer):
            return moe.get_moe_tensors(config.dim, moe_config, _HF_NAMES)
        return super().get_feed_forward_tensors(config, layer)

    def summarize_config(self, config: ModelConfig) -> list[ConfigSummary]:
        assert isinstance(config, MlaConfig)
        text = f"rank {config.q_lora_rank} for queries, {config.kv_lora_rank} for keys and values"
        values = {"q_lora_rank": config.q_lora_rank, "kv_lora_rank": config.kv_lora_rank}
        return [ConfigSummary("MLA", text, values)]

    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        rope_dim = _get_head_size(metadata, "qk_rope_head_dim")
        kv_rank = _get_head_size(metadata, "kv_lora_rank", _MAX_HEAD_DIM - rope_dim)
        metadata.require_values(
            {
                "attention_bias": (False,),
                "head_dim": (rope_dim,),  # an alias of qk_rope_head_dim
                "num_key_value_heads": (metadata.get("num_attention_heads"),),
                "rope_interleave": (True,),
            }
        )
        rope = MetadataReader(metadata.path, hf_config.get_rope_parameters(metadata))
        rope.require_values({"rope_type": ("default", "linear"), "mscale_all_dim": (0,)})
        overrides = {"head_dim": rope_dim, "num_key_value_heads": 1}
        config = super().parse_hf_config(metadata.with_overrides(overrides))
        config = MlaConfig(
            **vars(replace(config, head_dim=rope_dim + kv_rank)),
            q_lora_rank=metadata.get_int("q_lora_rank", max_value=_MAX_RANK),
            kv_lora_rank=kv_rank,
            nope_dim=_get_head_size(metadata, "qk_nope_head_dim"),
            value_dim=_get_head_size(metadata, "v_head_dim"),
        )
        moe_config = _parse_hf_moe(metadata, config.n_layers)
        return replace(
            config, attention_scale=self.get_gguf_attention_scale(config), moe=moe_config
        )

    def convert_hf_tensors(self, config: ModelConfig, tensors: Tensors) -> Tensors:
        """Split `kv_b_proj` as llama.cpp's converter does."""
        assert isinstance(config, MlaConfig)
        converted, cache = _drop_mtp_layers(tensors), threading.local()
        head_size = config.nope_dim + config.value_dim
        for name in [name for name in converted if name.endswith(".kv_b_proj.weight")]:
            stored_shape = config.n_heads * head_size, config.kv_lora_rank
            stored = require_shape(converted.pop(name), stored_shape)
            heads = replace(stored, shape=(config.n_heads, head_size, config.kv_lora_rank))
            key_up = transpose_matrices(heads.slice_matrix_rows(0, config.nope_dim), cache)
            value_up = heads.slice_matrix_rows(config.nope_dim, head_size)
            converted[name.replace("kv_b_proj", "k_b_proj")] = key_up
            converted[name.replace("kv_b_proj", "v_b_proj")] = value_up
        return converted

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        # Files without key_length_mla predate the absorbed form.
        query_head_dim = _get_head_size(metadata, "attention.key_length_mla")
        rope_dim = _get_head_size(metadata, "rope.dimension_count", query_head_dim - 1)
        kv_rank = _get_head_size(metadata, "attention.kv_lora_rank", _MAX_HEAD_DIM - rope_dim)
        metadata.require_values(
            {
                "attention.head_count_kv": (1,),
                "attention.key_length": (kv_rank + rope_dim,),
                "attention.temperature_scale": (0,),
                "attention.value_length": (kv_rank,),
                "rope.scaling.type": ("none", "linear"),
            }
        )
        overrides = {"attention.head_count_kv": 1, "attention.key_length": kv_rank + rope_dim}
        config = MlaConfig(
            **vars(super().parse_gguf_hyperparameters(metadata.with_overrides(overrides), tensors)),
            q_lora_rank=metadata.get_int("attention.q_lora_rank", max_value=_MAX_RANK),
            kv_lora_rank=kv_rank,
            nope_dim=query_head_dim - rope_dim,
            value_dim=_get_head_size(metadata, "attention.value_length_mla"),
        )
        moe_config = _parse_gguf_moe(metadata, tensors, config.n_layers)
        return replace(
            config, attention_scale=self.get_gguf_attention_scale(config), moe=moe_config
        )

    def convert_gguf_tensors(self, config: ModelConfig, tensors: Tensors) -> Tensors:
        return _drop_mtp_layers(tensors)

    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        assert isinstance(config, MlaConfig)
        assert config.moe
        return {
            **super().export_gguf_config(config),
            **moe.export_gguf_moe(config.moe),
            **moe.export_gguf_routing(config.moe),
            "expert_shared_count": config.moe.shared_hidden_dim // config.moe.hidden_dim,
            "leading_dense_block_count": len(config.moe.dense_layers),
            "attention.q_lora_rank": config.q_lora_rank,
            "attention.kv_lora_rank": config.kv_lora_rank,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.nope_dim + config.rope_dim,
            "attention.value_length_mla": config.value_dim,
        }

    def get_gguf_attention_scale(self, config: ModelConfig) -> float:
        assert isinstance(config, MlaConfig)
        return compute_inverse_sqrt(config.nope_dim + config.rope_dim)

    def find_unsupported_gguf_feature(self, config: ModelConfig) -> str | None:
        assert config.moe
        if config.moe.dense_layers != tuple(range(len(config.moe.dense_layers))):
            return "a dense layer after a layer with experts"
        if config.n_layers in (26, 27):
            return f"{config.n_layers} layers, for which llama.cpp ignores q_lora_rank"
        return super().find_unsupported_gguf_feature(config)


def _build_query_weight(key_up: Tensor, rope_dim: int) -> Tensor:
    """Return each head's [[0, P], [key_up, 0]], where P separates the interleaved RoPE pairs."""
    head_count, rank, nope_dim = key_up.shape
    shape = rope_dim + rank, nope_dim + rope_dim

    def read(head: int, start: int, stop: int) -> Rows:
        matrix = np.zeros(shape, np.float32)
        matrix[np.arange(rope_dim), nope_dim + np.r_[0:rope_dim:2, 1:rope_dim:2]] = 1
        matrix[rope_dim:, :nope_dim] = key_up.select(head).dequantize()
        return matrix[start:stop]

    heads = [Tensor(key_up.name, shape, "F32", None, partial(read, i)) for i in range(head_count)]
    return stack_tensors(heads)


def _build_value_weight(value_up: Tensor, rope_dim: int) -> Tensor:
    """Return each head's [0, value_up], which ignores the RoPE key's columns of a cached value."""

    def read(start: int, stop: int) -> Rows:
        return np.pad(value_up.dequantize(start, stop), ((0, 0), (rope_dim, 0)))

    shape = *value_up.shape[:-1], rope_dim + value_up.column_count
    return Tensor(value_up.name, shape, "F32", None, read)


def _get_head_size(metadata: MetadataReader, key: str, max_value: int = _MAX_HEAD_DIM) -> int:
    if (size := metadata.get_int(key, max_value=max_value)) % GROUP_SIZE:
        raise metadata.make_value_error(key, f"a multiple of {GROUP_SIZE}")
    return size


def _drop_mtp_layers(tensors: Tensors) -> dict[str, Tensor]:
    prefixes = tuple(match[1] for match in map(_MTP_PROJECTION.fullmatch, tensors) if match)
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}


def _parse_hf_moe(metadata: MetadataReader, layer_count: int) -> MoeConfig:
    metadata.require_values({"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)})
    dense_count = metadata.get_int("first_k_dense_replace", 1, min_value=0, max_value=layer_count)
    default_types = ["dense"] * dense_count + ["sparse"] * (layer_count - dense_count)
    layer_types = metadata.get_list("mlp_layer_types", str) or default_types
    if len(layer_types) != layer_count or not set(layer_types) <= {"dense", "sparse"}:
        raise metadata.make_value_error("mlp_layer_types", f"{layer_count} of dense and sparse")
    sizes = moe.parse_hf_moe(metadata)
    shared_count = metadata.get_int("n_shared_experts", max_value=moe.MAX_EXPERT_COUNT)
    return replace(
        sizes,
        scoring="sigmoid",
        normalize=metadata.get_bool("norm_topk_prob"),
        norm_eps=_ROUTING_EPS,
        scale=metadata.get_float("routed_scaling_factor"),
        has_selection_bias=True,
        shared_hidden_dim=shared_count * sizes.hidden_dim,
        dense_layers=tuple(layer for layer, each in enumerate(layer_types) if each == "dense"),
    )


def _parse_gguf_moe(metadata: MetadataReader, tensors: Tensors, layer_count: int) -> MoeConfig:
    """GLM's files lack `expert_gating_func`. Only models with sigmoid scores have a bias."""
    sizes = moe.parse_gguf_moe(metadata)
    shared_count = metadata.get_int("expert_shared_count", max_value=moe.MAX_EXPERT_COUNT)
    key = "leading_dense_block_count"
    has_bias = any(name.endswith(".exp_probs_b.bias") for name in tensors)
    defaults = replace(
        sizes,
        scoring="sigmoid" if has_bias else "softmax",
        normalize=False,
        norm_eps=_ROUTING_EPS,
        has_selection_bias=has_bias,
        shared_hidden_dim=shared_count * sizes.hidden_dim,
        dense_layers=tuple(range(metadata.get_int(key, 0, min_value=0, max_value=layer_count))),
    )
    return moe.parse_gguf_routing(metadata, defaults)
