"""Gated DeltaNet, Qwen3.5's recurrent layer: its graph, its weights and its config keys.

`Checkpoint` has the value heads in GGUF's order, where head j uses key head j % key_head_count.
In safetensors, the value heads of each key head are consecutive.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from llmrun.core.tensor import Tensor
from llmrun.graph import Buffer
from llmrun.models.layers import LayerBuilder
from llmrun.models.metadata import MetadataReader
from llmrun.models.tensor_spec import TensorSpec
from llmrun.models.tensor_views import (
    convert_log_to_decay_rate,
    gather_column_blocks,
    gather_row_blocks,
)

_INPUTS = ("query", "key", "value")
_MAX_SIZE = 1024  # of each field of `DeltaNetConfig`
# Newer converters fuse these for dense models. The `gguf` package does not name them yet.
_GGUF_QKV_GATE, _GGUF_BETA_ALPHA = "blk.{bid}.attn_qkv_gate", "blk.{bid}.ssm_beta_alpha"


@dataclass(frozen=True)
class DeltaNetConfig:
    key_head_count: int
    value_head_count: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_size: int


def build_delta_net(layer: LayerBuilder, config: DeltaNetConfig, x: Buffer) -> Buffer:
    graph = layer.graph
    linears = (layer.get_linear(f"delta_{name}") for name in (*_INPUTS, "gate"))
    *projections, gate = graph.linears(x, *linears)
    query, key, value = (
        graph.causal_conv(projection, layer.get_weight(f"conv_{name}"), activation="silu")
        for name, projection in zip(_INPUTS, projections)
    )
    heads = graph.gated_delta_rule(
        query,
        key,
        value,
        key_head_dim=config.key_head_dim,
        dt=graph.float_linear(x, layer.get_linear("dt")),
        dt_bias=layer.get_weight("dt_bias"),
        decay_rate=layer.get_weight("decay_rate"),
        beta=graph.float_linear(x, layer.get_linear("beta")),
    )
    gated = graph.activate(gate, "silu", layer.rms_norm(heads, "delta_norm"))
    return graph.linear(gated, layer.get_linear("delta_output"))


def get_delta_net_tensors(dim: int, config: DeltaNetConfig) -> list[TensorSpec]:
    head_count, taps = config.value_head_count, config.conv_kernel_size
    key_dim = config.key_head_count * config.key_head_dim
    value_dim = head_count * config.value_head_dim
    widths = dict(zip(_INPUTS, (key_dim, key_dim, value_dim)))
    module, parameter = TensorSpec.from_module, TensorSpec.from_parameter
    specs = [
        *(
            module(f"delta_{name}", (width, dim), "in_proj_qkv", "ATTN_QKV", _GGUF_QKV_GATE)
            for name, width in widths.items()
        ),
        module("delta_gate", (value_dim, dim), "in_proj_z", "ATTN_GATE", _GGUF_QKV_GATE),
        *(
            parameter(f"conv_{name}", (width, taps), "conv1d.weight", "SSM_CONV1D")
            for name, width in widths.items()
        ),
        parameter("beta", (head_count, dim), "in_proj_b.weight", "SSM_BETA", _GGUF_BETA_ALPHA),
        parameter("dt", (head_count, dim), "in_proj_a.weight", "SSM_ALPHA", _GGUF_BETA_ALPHA),
        parameter(
            "dt_bias",
            (head_count,),
            "dt_bias",
            "SSM_DT",
            gguf_suffix=".bias",
            random_range=(-5, -1),
        ),
        parameter(
            "decay_rate", (head_count,), "A_log", "SSM_A", gguf_suffix="", random_range=(-4, -0.1)
        ),
        module("delta_norm", (config.value_head_dim,), "norm", "SSM_NORM"),
        module("delta_output", (dim, value_dim), "out_proj", "SSM_OUT"),
    ]
    return [spec.with_hf_prefix("linear_attn") for spec in specs]


def convert_hf_tensor(config: DeltaNetConfig, spec: TensorSpec, tensor: Tensor) -> Tensor:
    """Reorder the value heads, and convert `A_log`. Other layers' tensors are unchanged."""
    order = np.arange(config.value_head_count).reshape(config.key_head_count, -1).T.ravel()
    match spec.local_name:
        case "delta_value" | "delta_gate" | "conv_value" | "beta" | "dt":
            return gather_row_blocks(tensor, tensor.row_count // len(order), order)
        case "delta_output" | "dt_bias":
            return gather_column_blocks(tensor, tensor.column_count // len(order), order)
        case "decay_rate":
            return convert_log_to_decay_rate(gather_column_blocks(tensor, 1, order))
    return tensor


def parse_hf_config(metadata: MetadataReader) -> DeltaNetConfig:
    names = (
        "num_key_heads",
        "num_value_heads",
        "key_head_dim",
        "value_head_dim",
        "conv_kernel_dim",
    )
    return _parse_sizes(metadata.with_prefix("linear_"), *names)


def parse_gguf_config(metadata: MetadataReader) -> DeltaNetConfig:
    reader = metadata.with_prefix("ssm.")
    names = ("group_count", "time_step_rank", "state_size", "state_size", "conv_kernel")
    config = _parse_sizes(reader, *names)
    value_head_dim, remainder = divmod(reader.get_int("inner_size"), config.value_head_count)
    if remainder or value_head_dim > _MAX_SIZE:
        raise reader.make_value_error("inner_size", "time_step_rank times a head size")
    return replace(config, value_head_dim=value_head_dim)


def _parse_sizes(reader: MetadataReader, *keys: str) -> DeltaNetConfig:
    """`keys` are in the order of the fields."""
    config = DeltaNetConfig(*(reader.get_int(key, max_value=_MAX_SIZE) for key in keys))
    if config.value_head_count % config.key_head_count:
        raise reader.make_value_error(keys[1], f"a multiple of {config.key_head_count}")
    return config


def export_gguf_config(config: DeltaNetConfig) -> dict[str, Any]:
    return {
        "ssm.group_count": config.key_head_count,
        "ssm.time_step_rank": config.value_head_count,
        "ssm.state_size": config.key_head_dim,
        "ssm.inner_size": config.value_head_count * config.value_head_dim,
        "ssm.conv_kernel": config.conv_kernel_size,
    }
