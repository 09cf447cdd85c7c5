"""Phi-3 and Phi-4-mini: `DenseDecoder`'s graph, with fused weights, partial RoPE and LongRoPE."""

from dataclasses import replace
from typing import ClassVar

from llmrun.core.config import ModelConfig, RopeConfig
from llmrun.core.rope_scaling import LinearScaling, LongRopeScaling, YarnScaling
from llmrun.models import hf_config
from llmrun.models.decoder import QKV_PROJECTIONS, DenseDecoder
from llmrun.models.metadata import MetadataReader
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_spec import TensorSpec


@register_architecture
class Phi3(DenseDecoder):
    name = "phi3"
    hf_model_types: ClassVar = {
        "phi3": {
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        }
    }
    gguf_rope_scalings = (LinearScaling, YarnScaling, LongRopeScaling)
    gguf_has_head_dim = False

    def parse_hf_rope(self, metadata: MetadataReader, config: ModelConfig) -> RopeConfig:
        parameters = hf_config.get_rope_parameters(metadata)
        if parameters["rope_type"] == "yarn":  # in Phi-3, a former name of longrope
            parameters["rope_type"] = "longrope"
        return hf_config.parse_rope(metadata, parameters, config, allow_partial=True)

    def parse_hf_windows(
        self, metadata: MetadataReader, layer_count: int
    ) -> tuple[int | None, ...]:
        return hf_config.parse_windows(metadata, [True] * layer_count)

    def parse_hf_biases(self, metadata: MetadataReader) -> tuple[str, ...]:
        return ()

    def get_layer_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        return [_to_fused(spec) for spec in super().get_layer_tensors(config, layer)]


def _to_fused(spec: TensorSpec) -> TensorSpec:
    if spec.local_name in QKV_PROJECTIONS:
        gguf_members = ("ATTN_QKV", spec.gguf_members[0])
        return replace(spec, hf_name="self_attn.qkv_proj.weight", gguf_members=gguf_members)
    if spec.local_name in ("gate", "up"):
        return replace(spec, hf_name="mlp.gate_up_proj.weight", gguf_members=("FFN_UP",))
    return spec
