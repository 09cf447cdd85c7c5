"""gpt-oss: attention with sinks and alternating windows, and MXFP4 experts with biases."""

import threading
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from llmrun.core.config import SWIGLU_ALPHA, SWIGLU_LIMIT, ModelConfig, RopeConfig
from llmrun.core.errors import Error
from llmrun.core.quant_types import GROUP_SIZE, MXFP4, QuantizedRows
from llmrun.core.tensor import Rows, Tensor, map_arrays
from llmrun.graph import Buffer
from llmrun.models import gguf_config, hf_config, moe
from llmrun.models.architecture import Tensors
from llmrun.models.decoder import ATTENTION_PROJECTIONS, DenseDecoder, get_attention_tensors
from llmrun.models.layers import LayerBuilder
from llmrun.models.metadata import MetadataReader
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_spec import TensorSpec
from llmrun.models.tensor_views import gather_column_blocks, require_shape, transpose_matrices

_WINDOW_PERIOD = 2
_EXPERT_PROJECTIONS = ("gate_experts", "up_experts", "down_experts")
# `convert_hf_tensors` creates the stacked projections, each with a `.bias`.
_HF_NAMES = moe.HfMoeNames(
    router="mlp.router.weight", stacked_projections=("gate_proj", "up_proj", "down_proj")
)
_HF_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "attention_bias": True,
    "num_experts": 128,
    "num_experts_per_tok": 4,
}
_HF_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


@register_architecture
class GptOss(DenseDecoder):
    name = "gpt-oss"
    hf_model_types: ClassVar = {"gpt_oss": _HF_DEFAULTS}
    hf_raw_dtypes = ("U8",)
    gguf_biases = ATTENTION_PROJECTIONS + _EXPERT_PROJECTIONS

    def build_layer(self, layer: LayerBuilder, x: Buffer) -> Buffer:
        x = layer.graph.add(x, layer.attention(layer.rms_norm(x, "attention_norm")))
        normed = layer.rms_norm(x, "feed_forward_norm")
        return layer.graph.add(x, moe.build_feed_forward(layer, normed))

    def get_layer_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        assert config.moe
        shape, spec = (config.dim,), TensorSpec.from_module
        router, *experts = moe.get_moe_tensors(config.dim, config.moe, _HF_NAMES)
        return [
            spec("attention_norm", shape, "input_layernorm", "ATTN_NORM"),
            *get_attention_tensors(config),
            TensorSpec.from_parameter("sinks", (config.n_heads,), "self_attn.sinks", "ATTN_SINKS"),
            spec("feed_forward_norm", shape, "post_attention_layernorm", "ATTN_POST_NORM"),
            router,
            router.to_bias(),
            *(replace(each, random_quant_type=MXFP4) for each in experts),
        ]

    def check_hf_quantization(self, metadata: MetadataReader) -> None:
        if metadata.get_object("quantization_config").get("quant_method") != "mxfp4":
            super().check_hf_quantization(metadata)

    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        metadata.require_values({"swiglu_alpha": (SWIGLU_ALPHA,), "swiglu_limit": (SWIGLU_LIMIT,)})
        moe_config = moe.parse_hf_moe(metadata, hidden_dim_key="intermediate_size")
        config = super().parse_hf_config(metadata)
        return replace(config, activation="clamped_swiglu", moe=moe_config)

    def parse_hf_rope(self, metadata: MetadataReader, config: ModelConfig) -> RopeConfig:
        if not metadata.has("rope_parameters"):
            metadata = metadata.with_overrides({"rope_parameters": _HF_DEFAULT_ROPE})
        return super().parse_hf_rope(metadata, config)

    def parse_hf_windows(
        self, metadata: MetadataReader, layer_count: int
    ) -> tuple[int | None, ...]:
        pattern = gguf_config.get_sliding_pattern(layer_count, _WINDOW_PERIOD)
        return hf_config.parse_windows(metadata, hf_config.parse_layer_types(metadata, pattern))

    def parse_hf_biases(self, metadata: MetadataReader) -> tuple[str, ...]:
        return super().parse_hf_biases(metadata) + _EXPERT_PROJECTIONS

    def convert_hf_tensors(self, config: ModelConfig, tensors: Tensors) -> Tensors:
        """Decode the experts, and separate gate and up, whose outputs are interleaved."""
        assert config.moe
        count, hidden_dim = config.moe.expert_count, config.moe.hidden_dim
        converted, cache = dict(tensors), threading.local()
        for layer in range(config.n_layers):
            prefix = f"{self.hf_layer_prefix}.{layer}.mlp.experts"
            shape = count, 2 * hidden_dim, config.dim
            fused, fused_bias = _pop_experts(converted, f"{prefix}.gate_up_proj", shape, cache)
            for parity, name in enumerate((f"{prefix}.gate_proj", f"{prefix}.up_proj")):
                converted[name] = _select_alternate_rows(fused, parity)
                columns = np.arange(parity, 2 * hidden_dim, 2)
                converted[f"{name}.bias"] = gather_column_blocks(fused_bias, 1, columns)
            name, shape = f"{prefix}.down_proj", (count, config.dim, hidden_dim)
            converted[name], converted[f"{name}.bias"] = _pop_experts(converted, name, shape, cache)
        return converted

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        # Earlier converters omitted this key, although the published models set it to false.
        key = "rope.scaling.yarn_truncate"
        metadata = metadata.with_overrides({key: metadata.get_bool(key, False)})
        config = gguf_config.parse_base_config(
            metadata, tensors, self.name, default_window_period=_WINDOW_PERIOD
        )
        metadata.require_values(
            {
                "expert_shared_feed_forward_length": (0,),
                "rope.dimension_count": (config.head_dim,),
                "rope.freq_base_swa": (config.global_rope.theta,),
            }
        )
        return replace(config, activation="clamped_swiglu", moe=moe.parse_gguf_moe(metadata))

    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        assert config.moe
        return super().export_gguf_config(config) | moe.export_gguf_moe(config.moe)

    def find_unsupported_gguf_feature(self, config: ModelConfig) -> str | None:
        if config.tie_word_embeddings:
            return "tie_word_embeddings = true"
        if "output" not in config.biased_projections:
            return "attention_bias = false"
        if all(config.windows) or not any(config.windows):
            return "only one type of attention layer"
        return super().find_unsupported_gguf_feature(config)


def _pop_experts(
    tensors: dict[str, Tensor], name: str, shape: tuple[int, int, int], cache: threading.local
) -> tuple[Tensor, Tensor]:
    """Remove a projection's tensors, and return its [expert, output, input] weight and its bias."""

    def pop_tensor(suffix: str, expected_shape: tuple[int, ...], is_packed: bool = False) -> Tensor:
        if not (tensor := tensors.pop(name + suffix, None)):
            raise Error(f"the model lacks the tensor {name}{suffix}")
        if (tensor.dtype_name == "U8") != is_packed:
            raise Error(f"tensor {tensor.name!r} has the unexpected type {tensor.dtype_name}")
        return require_shape(tensor, expected_shape)

    expert_count, output_count, input_count = shape
    bias = pop_tensor("_bias", (expert_count, output_count))
    if f"{name}_blocks" not in tensors:
        transposed = pop_tensor("", (expert_count, input_count, output_count))
        return transpose_matrices(transposed, cache), bias
    scales_shape = expert_count, output_count, input_count // GROUP_SIZE
    blocks = pop_tensor("_blocks", (*scales_shape, GROUP_SIZE // 2), is_packed=True)
    return _decode_mxfp4(blocks, pop_tensor("_scales", scales_shape, is_packed=True)), bias


def _decode_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Unlike in GGUF, a byte of `blocks` holds adjacent quants, the first in its low bits."""
    group_count = scales.column_count
    column_count = group_count * GROUP_SIZE

    def read(start: int, stop: int) -> Rows:
        packed = np.asarray(blocks.read(start * group_count, stop * group_count))
        quants = np.stack([packed & 15, packed >> 4], axis=-1).reshape(stop - start, column_count)
        return QuantizedRows(MXFP4, quants, np.asarray(scales.read(start, stop)))

    return Tensor(blocks.name, (*scales.shape[:-1], column_count), MXFP4.name, MXFP4, read)


def _select_alternate_rows(tensor: Tensor, parity: int) -> Tensor:
    """Return a view of `[:, parity::2]` of a 3-D tensor."""

    def read(start: int, stop: int) -> Rows:
        return map_arrays(lambda array: array[parity::2].copy(), tensor.read(2 * start, 2 * stop))

    matrix_count, row_count, column_count = tensor.shape
    return replace(tensor, shape=(matrix_count, row_count // 2, column_count), read=read)
