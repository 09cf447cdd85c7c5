"""Mamba-2, the recurrent layer of Granite 4 and Nemotron-H: its graph, weights and config keys.

The paper's x, B and C are the value, key and query here, and z is the gate. The weights of each
head and the norm's weight have GGUF's 2-D shapes, which llama.cpp requires.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from llmrun.core.tensor import Rows, Tensor
from llmrun.graph import Buffer
from llmrun.models.architecture import ConfigSummary, Tensors
from llmrun.models.gguf_constants import get_gguf_tensor_name
from llmrun.models.layers import LayerBuilder
from llmrun.models.metadata import MetadataReader
from llmrun.models.tensor_spec import TensorSpec
from llmrun.models.tensor_views import convert_log_to_decay_rate

_INPUTS = ("value", "key", "query")  # in the order of the fused weights
_MAX_SIZE = 1024  # of each size in `Mamba2Config`
_UNREACHABLE_TIME_STEP = 1e9  # some configs have a large number in place of infinity
_JSON_INFINITY = {"__float__": "Infinity"}  # as transformers writes it


@dataclass(frozen=True)
class Mamba2Config:
    head_count: int
    group_count: int  # consecutive heads share a key, a query and a norm
    state_size: int
    conv_kernel_size: int
    head_dim: int
    has_conv_bias: bool

    @property
    def inner_dim(self) -> int:
        return self.head_count * self.head_dim

    @property
    def group_dim(self) -> int:
        return self.inner_dim // self.group_count


def build_mamba(layer: LayerBuilder, config: Mamba2Config, x: Buffer) -> Buffer:
    graph, weight = layer.graph, layer.get_weight
    linears = (layer.get_linear(f"mamba_{name}") for name in ("gate", *_INPUTS))
    gate, *projections = graph.linears(x, *linears)
    value, key, query = (
        graph.causal_conv(each, weight(name), layer.find_weight(f"{name}_bias"), "silu")
        for name, each in zip((f"conv_{name}" for name in _INPUTS), projections)
    )
    heads = graph.selective_scan(
        query,
        key,
        value,
        key_head_dim=config.state_size,
        dt=graph.float_linear(x, layer.get_linear("dt")),
        dt_bias=weight("dt_bias"),
        decay_rate=_flatten_tensor(weight("decay_rate")),
        skip=_flatten_tensor(weight("skip")),
    )
    normed = graph.rms_norm(
        graph.activate(gate, "silu", heads),
        _flatten_tensor(weight("mamba_norm")),
        layer.checkpoint.config.norm_eps,
        config.group_dim,
    )
    return graph.linear(normed, layer.get_linear("mamba_output"))


def get_mamba_tensors(dim: int, config: Mamba2Config, hf_module: str) -> list[TensorSpec]:
    head_count, key_dim = config.head_count, config.group_count * config.state_size
    widths = dict(zip(_INPUTS, (config.inner_dim, key_dim, key_dim)))
    module, parameter = TensorSpec.from_module, TensorSpec.from_parameter
    taps, per_head = config.conv_kernel_size, (head_count, 1)
    norm_shape = config.group_count, config.group_dim
    specs = [
        module("mamba_gate", (config.inner_dim, dim), "in_proj", "SSM_IN"),
        *(module(f"mamba_{n}", (width, dim), "in_proj", "SSM_IN") for n, width in widths.items()),
        module("dt", (head_count, dim), "in_proj", "SSM_IN"),
        *(
            parameter(f"conv_{name}", (width, taps), "conv1d.weight", "SSM_CONV1D")
            for name, width in widths.items()
        ),
        *(
            parameter(f"conv_{n}_bias", (width,), "conv1d.bias", "SSM_CONV1D", gguf_suffix=".bias")
            for n, width in widths.items()
            if config.has_conv_bias
        ),
        parameter(
            "dt_bias",
            (head_count,),
            "dt_bias",
            "SSM_DT",
            gguf_suffix=".bias",
            random_range=(-5, -1),
        ),
        parameter(
            "decay_rate", per_head, "A_log", "SSM_A", gguf_suffix="", random_range=(-4, -0.1)
        ),
        parameter("skip", per_head, "D", "SSM_D", gguf_suffix="", random_range=(0.5, 1.5)),
        parameter("mamba_norm", norm_shape, "norm.weight", "SSM_NORM", random_range=(0.75, 1.25)),
        module("mamba_output", (dim, config.inner_dim), "out_proj", "SSM_OUT"),
    ]
    return [spec.with_hf_prefix(hf_module) for spec in specs]


def convert_hf_tensors(config: Mamba2Config, tensors: Tensors, hf_module: str) -> Tensors:
    """Give vectors their 2-D shapes, and convert `A_log`. A misshapen vector is unchanged."""
    shapes = {
        "A_log": (config.head_count, 1),
        "D": (config.head_count, 1),
        "norm.weight": (config.group_count, config.group_dim),
    }
    converted = dict(tensors)
    for name, tensor in tensors.items():
        member = name.partition(f".{hf_module}.")[2]
        if (shape := shapes.get(member)) and tensor.shape == (math.prod(shape),):
            values = convert_log_to_decay_rate(tensor) if member == "A_log" else tensor
            converted[name] = _reshape_tensor(values, shape)
    return converted


def _reshape_tensor(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Each read converts the whole tensor, which must be small."""

    def read(start: int, stop: int) -> Rows:
        return tensor.dequantize().reshape(-1, shape[-1])[start:stop]

    return replace(tensor, shape=shape, quant_type=None, read=read)


def _flatten_tensor(tensor: Tensor) -> Tensor:
    return _reshape_tensor(tensor, (tensor.element_count,))


def parse_sizes(
    metadata: MetadataReader, *keys: str, head_dim: int, has_conv_bias: bool
) -> Mamba2Config:
    """`keys` are those of the head count, group count, state size and kernel size."""
    head_count, group_count, state_size, kernel_size = (
        metadata.get_int(key, max_value=_MAX_SIZE) for key in keys
    )
    if head_count % group_count:
        raise metadata.make_value_error(keys[1], f"a divisor of the {head_count} heads")
    return Mamba2Config(head_count, group_count, state_size, kernel_size, head_dim, has_conv_bias)


def check_time_step_limit(metadata: MetadataReader, key: str) -> None:
    """transformers clamps the time step to this range. llama.cpp and `SelectiveScan` do not."""
    match metadata.get(key):
        case None:
            return
        case [int() | float() as low, high] if low <= 0 and (
            high == _JSON_INFINITY
            or (type(high) in (int, float) and high >= _UNREACHABLE_TIME_STEP)
        ):
            return
    raise metadata.make_unsupported_error(key)


def parse_gguf_config(metadata: MetadataReader, tensors: Tensors, layer: int) -> Mamba2Config:
    """`layer` is the index of a Mamba-2 layer."""
    reader = metadata.with_prefix("ssm.")
    head_dim, remainder = divmod(reader.get_int("inner_size"), reader.get_int("time_step_rank"))
    if remainder:
        raise reader.make_value_error("inner_size", "time_step_rank times a head size")
    has_conv_bias = get_gguf_tensor_name("SSM_CONV1D", layer, ".bias") in tensors
    keys = "time_step_rank", "group_count", "state_size", "conv_kernel"
    return parse_sizes(reader, *keys, head_dim=head_dim, has_conv_bias=has_conv_bias)


def export_gguf_config(config: Mamba2Config) -> dict[str, Any]:
    return {
        "ssm.time_step_rank": config.head_count,
        "ssm.group_count": config.group_count,
        "ssm.state_size": config.state_size,
        "ssm.conv_kernel": config.conv_kernel_size,
        "ssm.inner_size": config.inner_dim,
    }


def summarize_mamba(config: Mamba2Config, layer_count: int) -> ConfigSummary:
    text = (
        f"Mamba-2 in {layer_count} layers: {config.head_count} heads of size {config.head_dim}, "
        f"with a state size of {config.state_size}"
    )
    return ConfigSummary("Recurrent", text, {"recurrent_layer_count": layer_count})
