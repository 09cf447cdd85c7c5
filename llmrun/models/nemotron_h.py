"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, an MLP and experts.

Attention has no position embedding, and MLPs have no gate.
"""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, ClassVar

from llmrun.core.config import NO_ROPE, ModelConfig, MoeConfig
from llmrun.graph import Buffer
from llmrun.models import gguf_config, hf_config, mamba2, moe
from llmrun.models.architecture import ConfigSummary, Tensors
from llmrun.models.decoder import get_attention_tensors, get_mlp_tensors
from llmrun.models.layers import LayerBuilder
from llmrun.models.llama import Llama
from llmrun.models.mamba2 import Mamba2Config
from llmrun.models.metadata import MetadataReader
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_spec import TensorSpec


class Mixer(StrEnum):
    """The values are the characters of `hybrid_override_pattern`."""

    MAMBA = "M"
    ATTENTION = "*"
    MLP = "-"
    EXPERTS = "E"


_ROUTING_EPS = 1e-20
_HF_MIXERS = {
    "linear_attention": Mixer.MAMBA,
    "mamba": Mixer.MAMBA,
    "full_attention": Mixer.ATTENTION,
    "attention": Mixer.ATTENTION,
    "mlp": Mixer.MLP,
    "moe": Mixer.EXPERTS,
}
_HF_DEFAULTS = {
    "intermediate_size": 21504,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "mamba_num_heads": 128,
    "n_groups": 8,
    "ssm_state_size": 128,
    "conv_kernel": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
}
_HF_MOE_NAMES = moe.HfMoeNames(
    router="mixer.gate.weight",
    selection_bias="mixer.gate.e_score_correction_bias",
    experts="mixer.experts",
    stacked_projections=("gate_proj", "up_proj", "down_proj"),
    shared_expert="mixer.shared_experts",
)


@dataclass(frozen=True)
class NemotronHConfig(ModelConfig):
    mixers: tuple[Mixer, ...] = field(kw_only=True)  # for each layer
    mamba: Mamba2Config = field(kw_only=True)
    latent_dim: int = field(kw_only=True)  # of the routed experts' input and output; 0 means `dim`


@register_architecture
class NemotronH(Llama):
    name = "nemotron_h"
    hf_model_types: ClassVar = {"nemotron_h": _HF_DEFAULTS}
    hf_embedding_module = "model.embeddings"
    hf_final_norm_module = "model.norm_f"
    gguf_applied_keys = ("nextn_predict_layers",)

    def build_layer(self, layer: LayerBuilder, x: Buffer) -> Buffer:
        config = _cast_config(layer.checkpoint.config)
        normed = layer.rms_norm(x, "mixer_norm")
        match config.mixers[layer.index]:
            case Mixer.MAMBA:
                output = mamba2.build_mamba(layer, config.mamba, normed)
            case Mixer.ATTENTION:
                output = layer.attention(normed)
            case Mixer.MLP:
                output = layer.ungated_mlp(normed)
            case Mixer.EXPERTS:
                output = self._build_experts(layer, config, normed)
        return layer.graph.add(x, output)

    def _build_experts(self, layer: LayerBuilder, config: NemotronHConfig, x: Buffer) -> Buffer:
        if not config.latent_dim:
            return moe.build_feed_forward(layer, x)
        assert config.moe
        graph, routing = layer.graph, moe.build_routing(layer, config.moe, x)
        latent = graph.linear(x, layer.get_linear("latent_down"))
        latent = moe.build_experts(layer, config.moe, latent, routing)
        routed = graph.linear(latent, layer.get_linear("latent_up"))
        return graph.add(routed, moe.build_shared_expert(layer, config.moe, x))

    def get_layer_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        config = _cast_config(config)
        match config.mixers[layer]:
            case Mixer.MAMBA:
                specs = mamba2.get_mamba_tensors(config.dim, config.mamba, "mixer")
            case Mixer.ATTENTION:
                specs = get_attention_tensors(config, "mixer")
            case Mixer.MLP:
                _, *specs = get_mlp_tensors(config.dim, config.hidden_dim, "mixer")  # no gate
            case Mixer.EXPERTS:
                specs = _get_expert_tensors(config)
        return [TensorSpec.from_module("mixer_norm", (config.dim,), "norm", "ATTN_NORM"), *specs]

    def summarize_config(self, config: ModelConfig) -> list[ConfigSummary]:
        config = _cast_config(config)
        return [mamba2.summarize_mamba(config.mamba, config.mixers.count(Mixer.MAMBA))]

    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        hf_config.check_dense_decoder_keys(metadata)
        metadata.require_values(
            {
                "attention_bias": (False,),
                "mlp_bias": (False,),
                "mlp_hidden_act": ("relu2",),
                "sliding_window": (),
            }
        )
        mixers, moe_config, latent_dim = _parse_hf_mixers(metadata), None, 0
        overrides = {
            "num_hidden_layers": len(mixers),
            "rms_norm_eps": metadata.get_float("layer_norm_epsilon", 1e-5),
        }
        if Mixer.EXPERTS in mixers:
            moe_config = replace(
                _with_sigmoid_routing(moe.parse_hf_moe(metadata), mixers),
                normalize=metadata.get_bool("norm_topk_prob", True),
                scale=metadata.get_float("routed_scaling_factor", 1),
                shared_hidden_dim=metadata.get_int("moe_shared_expert_intermediate_size"),
            )
            latent_dim = metadata.get_int("moe_latent_size", 0, min_value=0)
            if Mixer.MLP not in mixers:
                overrides["intermediate_size"] = moe_config.hidden_dim
        family = NemotronHMoe.name if moe_config else self.name
        config = hf_config.parse_base_config(metadata.with_overrides(overrides), family)
        config = replace(config, activation="relu2", ropes=(NO_ROPE,) * len(mixers), moe=moe_config)
        mamba = _parse_hf_mamba(metadata)
        return NemotronHConfig(**vars(config), mixers=mixers, mamba=mamba, latent_dim=latent_dim)

    def rename_hf_tensor(self, stored_name: str) -> str:
        return super().rename_hf_tensor(stored_name).replace("backbone.", "model.", 1)

    def convert_hf_tensors(self, config: ModelConfig, tensors: Tensors) -> Tensors:
        return mamba2.convert_hf_tensors(_cast_config(config).mamba, tensors, "mixer")

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        metadata.require_values({"attention.sliding_window": (0,), "expert_gating_func": (2,)})
        mtp_block_count = metadata.get_int("nextn_predict_layers", 0, min_value=0, max_value=1)
        rms_key = "attention.layer_norm_rms_epsilon"
        eps = metadata.get_float(metadata.find_key(rms_key, "attention.layer_norm_epsilon"))
        metadata = metadata.with_overrides({rms_key: eps})
        keys = "attention.head_count_kv", "feed_forward_length"
        config = gguf_config.parse_base_config(
            metadata, tensors, self.name, per_layer_keys=keys, has_rope=False
        )
        has_experts = metadata.get_int("expert_count", 0, min_value=0)
        feed_forward = Mixer.EXPERTS if has_experts else Mixer.MLP
        sizes = (metadata.get_layer_ints(key, config.n_layers + mtp_block_count) for key in keys)
        mixers = tuple(
            feed_forward if hidden_dim else Mixer.ATTENTION if head_count else Mixer.MAMBA
            for head_count, hidden_dim in zip(*sizes)
        )[: config.n_layers]
        moe_config = _parse_gguf_moe(metadata, mixers) if has_experts else None
        first_mamba_layer = (*mixers, Mixer.MAMBA).index(Mixer.MAMBA)
        return NemotronHConfig(
            **vars(replace(config, activation="relu2", moe=moe_config)),
            mixers=mixers,
            mamba=mamba2.parse_gguf_config(metadata, tensors, first_mamba_layer),
            latent_dim=metadata.get_int("moe_latent_size", 0, min_value=0),
        )

    def convert_gguf_tensors(self, config: ModelConfig, tensors: Tensors) -> Tensors:
        """Drop the block of a multi-token-prediction head."""
        prefix = f"blk.{config.n_layers}."
        if f"{prefix}nextn.eh_proj.weight" not in tensors:
            return tensors
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}

    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        config = _cast_config(config)
        head_counts = {Mixer.ATTENTION: config.n_kv_heads}
        hidden_dims = dict.fromkeys((Mixer.MLP, Mixer.EXPERTS), config.hidden_dim)
        values = super().export_gguf_config(config) | {
            "attention.head_count_kv": [head_counts.get(mixer, 0) for mixer in config.mixers],
            "feed_forward_length": [hidden_dims.get(mixer, 0) for mixer in config.mixers],
            "attention.layer_norm_epsilon": config.norm_eps,
        }
        if config.moe:
            values |= moe.export_gguf_moe(config.moe) | moe.export_gguf_routing(config.moe)
        if config.latent_dim:
            values["moe_latent_size"] = config.latent_dim
        return values | mamba2.export_gguf_config(config.mamba)

    def find_unsupported_gguf_feature(self, config: ModelConfig) -> str | None:
        config = _cast_config(config)
        mixers = config.mixers
        if not config.mamba.has_conv_bias:
            return "use_conv_bias = false"
        if Mixer.ATTENTION not in mixers or Mixer.MAMBA not in mixers:
            return "no attention layer or no Mamba-2 layer"
        if (Mixer.MLP in mixers) == (Mixer.EXPERTS in mixers):
            return "both MLP and expert layers" if config.moe else "no MLP or expert layer"
        return super().find_unsupported_gguf_feature(config)


@register_architecture
class NemotronHMoe(NemotronH):
    """GGUF's name for a model with experts."""

    name = "nemotron_h_moe"
    hf_model_types: ClassVar = {}


def _get_expert_tensors(config: NemotronHConfig) -> list[TensorSpec]:
    assert config.moe
    dim, latent_dim, spec = config.dim, config.latent_dim, TensorSpec.from_module
    specs = moe.get_moe_tensors(dim, config.moe, _HF_MOE_NAMES, latent_dim)
    if latent_dim:
        specs += [
            spec("latent_down", (latent_dim, dim), "mixer.fc1_latent_proj", "MOE_LATENT_DOWN"),
            spec("latent_up", (dim, latent_dim), "mixer.fc2_latent_proj", "MOE_LATENT_UP"),
        ]
    return specs


def _parse_hf_mixers(metadata: MetadataReader) -> tuple[Mixer, ...]:
    key = metadata.find_key("layer_types", "layers_block_type", "hybrid_override_pattern")
    if key == "hybrid_override_pattern":
        pattern = metadata.get(key)
        if type(pattern) is not str or not set(pattern) <= set(Mixer):
            raise metadata.make_value_error(key, f"a string of the characters {''.join(Mixer)}")
        return tuple(map(Mixer, pattern))
    names = metadata.get_list(key, str)
    if not names or not set(names) <= _HF_MIXERS.keys():
        raise metadata.make_value_error(key, f"a list of {', '.join(_HF_MIXERS)}")
    return tuple(_HF_MIXERS[name] for name in names)


def _parse_hf_mamba(metadata: MetadataReader) -> Mamba2Config:
    """As in transformers, a legacy key with the prefix `mamba_` overrides the current one."""
    find_key = metadata.find_key
    metadata.require_values({"mamba_hidden_act": ("silu", "swish"), "use_bias": (False,)})
    mamba2.check_time_step_limit(metadata, find_key("mamba_dt_limit", "time_step_limit"))
    return mamba2.parse_sizes(
        metadata,
        "mamba_num_heads",
        find_key("mamba_n_groups", "n_groups"),
        "ssm_state_size",
        find_key("mamba_d_conv", "conv_kernel"),
        head_dim=metadata.get_int("mamba_head_dim", 64),
        has_conv_bias=metadata.get_bool(find_key("mamba_conv_bias", "use_conv_bias"), True),
    )


def _parse_gguf_moe(metadata: MetadataReader, mixers: tuple[Mixer, ...]) -> MoeConfig:
    defaults = replace(
        _with_sigmoid_routing(moe.parse_gguf_moe(metadata), mixers),
        normalize=False,
        shared_hidden_dim=metadata.get_int("expert_shared_feed_forward_length"),
    )
    return moe.parse_gguf_routing(metadata, defaults)


def _with_sigmoid_routing(sizes: MoeConfig, mixers: tuple[Mixer, ...]) -> MoeConfig:
    return replace(
        sizes,
        scoring="sigmoid",
        norm_eps=_ROUTING_EPS,
        has_selection_bias=True,
        is_gated=False,
        dense_layers=tuple(i for i, mixer in enumerate(mixers) if mixer != Mixer.EXPERTS),
    )


def _cast_config(config: ModelConfig) -> NemotronHConfig:
    assert isinstance(config, NemotronHConfig)
    return config
