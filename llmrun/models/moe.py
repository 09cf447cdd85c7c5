"""Mixture-of-experts layers: their graph, their weights, and the keys of `MoeConfig`."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from llmrun.core.config import ModelConfig, MoeConfig
from llmrun.graph import Buffer
from llmrun.graph.ops import RoutingConfig
from llmrun.models.architecture import ConfigSummary
from llmrun.models.layers import LayerBuilder
from llmrun.models.metadata import MetadataReader
from llmrun.models.tensor_spec import TensorSpec

MAX_EXPERT_COUNT = 4096
_MAX_HIDDEN_DIM = 1 << 19
_GGUF_GATING_FUNCTIONS: dict[int, Literal["softmax", "sigmoid"]] = {1: "softmax", 2: "sigmoid"}


def build_feed_forward(layer: LayerBuilder, x: Buffer) -> Buffer:
    """Apply the routed experts and any shared expert, or the MLP in a dense layer."""
    if (moe := layer.checkpoint.config.get_layer_moe(layer.index)) is None:
        return layer.gated_mlp(x)
    routed = build_experts(layer, moe, x, build_routing(layer, moe, x))
    if not moe.shared_hidden_dim:
        return routed
    return layer.graph.add(routed, build_shared_expert(layer, moe, x))


def build_routing(layer: LayerBuilder, moe: MoeConfig, x: Buffer) -> tuple[Buffer, ...]:
    """Select experts. The weights `selection_bias` and `expert_scales` apply if they exist."""
    return layer.graph.route(
        layer.graph.float_linear(x, layer.get_linear("router")),
        RoutingConfig(moe.top_k, moe.scoring, moe.normalize, moe.norm_eps, moe.scale),
        layer.find_weight("selection_bias"),
        layer.find_weight("expert_scales"),
    )


def build_experts(
    layer: LayerBuilder, moe: MoeConfig, x: Buffer, routing: tuple[Buffer, ...]
) -> Buffer:
    gate = layer.get_linear("gate_experts") if moe.is_gated else None
    up, down = layer.get_linear("up_experts"), layer.get_linear("down_experts")
    return layer.graph.experts(x, routing, gate, up, down, layer.checkpoint.config.activation)


def build_shared_expert(layer: LayerBuilder, moe: MoeConfig, x: Buffer) -> Buffer:
    output = (layer.gated_mlp if moe.is_gated else layer.ungated_mlp)(x, "shared_")
    if not moe.has_shared_output_gate:
        return output
    gate = layer.graph.float_linear(x, layer.get_linear("shared_output_gate"))
    return layer.graph.activate(gate, "sigmoid", output)


@dataclass(frozen=True)
class HfMoeNames:
    """Names in safetensors, relative to a layer. Triples are for gate, up and down.

    Equal names are one fused tensor.
    """

    router: str = "mlp.gate.weight"
    selection_bias: str = "mlp.gate.e_score_correction_bias"
    experts: str = "mlp.experts"  # a list of modules, each with `projections`
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # The alternative to a list: 3-D tensors in `experts`.
    stacked_projections: tuple[str, str, str] = ("gate_up_proj", "gate_up_proj", "down_proj")
    shared_expert: str = "mlp.shared_expert"  # a module with `projections`
    shared_output_gate: str = "mlp.shared_expert_gate.weight"


def get_moe_tensors(
    dim: int, moe: MoeConfig, names: HfMoeNames | None = None, expert_dim: int | None = None
) -> list[TensorSpec]:
    """Describe the router and the experts. Routed ones read `expert_dim` columns, or `dim`."""
    names, parameter = names or HfMoeNames(), TensorSpec.from_parameter
    specs = [parameter("router", (moe.expert_count, dim), names.router, "FFN_GATE_INP")]
    if moe.has_selection_bias:
        arguments = (moe.expert_count,), names.selection_bias, "FFN_EXP_PROBS_B"
        specs.append(parameter("selection_bias", *arguments, gguf_suffix=".bias"))
    if moe.has_shared_output_gate:
        hf_name = names.shared_output_gate
        specs.append(parameter("shared_output_gate", (1, dim), hf_name, "FFN_GATE_INP_SHEXP"))
    projections = zip(("gate", "up", "down"), names.projections, names.stacked_projections)
    for name, hf_projection, hf_stacked in list(projections)[0 if moe.is_gated else 1 :]:
        member, axis_order = f"FFN_{name.upper()}", -1 if name == "down" else 1
        routed = TensorSpec.from_module(
            f"{name}_experts",
            (moe.expert_count, *(moe.hidden_dim, expert_dim or dim)[::axis_order]),
            f"{names.experts}.*.{hf_projection}",
            f"{member}_EXP",
            *(["FFN_GATE_UP_EXP"] if moe.is_gated and name != "down" else []),
        )
        specs.append(replace(routed, hf_aliases=(f"{names.experts}.{hf_stacked}",)))
        if moe.shared_hidden_dim:
            shape = (moe.shared_hidden_dim, dim)[::axis_order]
            module = f"{names.shared_expert}.{hf_projection}"
            specs.append(TensorSpec.from_module(f"shared_{name}", shape, module, f"{member}_SHEXP"))
    return specs


def parse_hf_moe(
    metadata: MetadataReader,
    *,
    top_k_key: str = "num_experts_per_tok",
    hidden_dim_key: str = "moe_intermediate_size",
) -> MoeConfig:
    """Read the sizes of the routed experts. The architecture sets the other fields."""
    metadata.require_values({"n_group": (1,), "topk_group": (1,)})
    count_key = metadata.find_key("num_local_experts", "n_routed_experts", "num_experts")
    return _parse_sizes(metadata, count_key, top_k_key, hidden_dim_key)


def parse_gguf_moe(metadata: MetadataReader) -> MoeConfig:
    """Read the sizes of the routed and shared experts. The architecture sets the other fields."""
    metadata.require_values({"expert_group_count": (0, 1), "expert_group_used_count": (0, 1)})
    hidden_dim_key = metadata.find_key("expert_feed_forward_length", "feed_forward_length")
    return replace(
        _parse_sizes(metadata, "expert_count", "expert_used_count", hidden_dim_key),
        shared_hidden_dim=metadata.get_int("expert_shared_feed_forward_length", 0, min_value=0),
    )


def _parse_sizes(
    metadata: MetadataReader, count_key: str, top_k_key: str, hidden_dim_key: str
) -> MoeConfig:
    expert_count = metadata.get_int(count_key, max_value=MAX_EXPERT_COUNT)
    top_k = metadata.get_int(top_k_key, max_value=expert_count)
    hidden_dim = metadata.get_int(hidden_dim_key, max_value=_MAX_HIDDEN_DIM)
    return MoeConfig(expert_count, top_k, hidden_dim)


def parse_gguf_routing(metadata: MetadataReader, defaults: MoeConfig) -> MoeConfig:
    """Apply the routing keys, which llama.cpp reads only for some architectures."""
    metadata.require_value("expert_gating_func", 0, *_GGUF_GATING_FUNCTIONS)
    return replace(
        defaults,
        scoring=_GGUF_GATING_FUNCTIONS.get(metadata.get("expert_gating_func"), defaults.scoring),
        normalize=metadata.get_bool("expert_weights_norm", defaults.normalize),
        scale=metadata.get_optional_float("expert_weights_scale") or defaults.scale,
    )


def export_gguf_moe(moe: MoeConfig) -> dict[str, Any]:
    """The inverse of `parse_gguf_moe`."""
    values = {
        "expert_count": moe.expert_count,
        "expert_used_count": moe.top_k,
        "expert_feed_forward_length": moe.hidden_dim,
    }
    if moe.shared_hidden_dim:
        values["expert_shared_feed_forward_length"] = moe.shared_hidden_dim
    return values


def export_gguf_routing(moe: MoeConfig) -> dict[str, Any]:
    """The inverse of `parse_gguf_routing`."""
    function_ids = {scoring: number for number, scoring in _GGUF_GATING_FUNCTIONS.items()}
    return {
        "expert_gating_func": function_ids[moe.scoring],
        "expert_weights_norm": moe.normalize,
        "expert_weights_scale": float(moe.scale),
    }


def summarize_moe(config: ModelConfig) -> list[ConfigSummary]:
    if (moe := config.moe) is None:
        return []
    layer_count = config.n_layers - len(moe.dense_layers)
    text = f"{moe.top_k} of {moe.expert_count}, each {moe.hidden_dim} wide, in {layer_count} layers"
    if moe.shared_hidden_dim:
        text += f", with a shared expert of {moe.shared_hidden_dim}"
    values = {
        "expert_count": moe.expert_count,
        "experts_per_token": moe.top_k,
        "expert_hidden_dim": moe.hidden_dim,
        "shared_expert_hidden_dim": moe.shared_hidden_dim,
    }
    summaries = [ConfigSummary("Experts", text, values)]
    if not moe.dense_layers:  # `hidden_dim` is usually unused
        summaries.append(ConfigSummary("Layers", f"{config.n_layers}, {config.dim} wide", {}))
    return summaries
