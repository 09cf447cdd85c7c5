"""The GGUF hyperparameters that architectures share, read and written as in llama.cpp."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from llmrun.core.config import NO_ROPE, ModelConfig, RopeConfig, create_base_config
from llmrun.core.errors import Error
from llmrun.core.rope_scaling import (
    FreqFactorScaling,
    LinearScaling,
    LongRopeScaling,
    RopeScaling,
    YarnScaling,
    compute_yarn_attention_factor,
    round_to_float32,
)
from llmrun.core.tensor import Tensor
from llmrun.models.gguf_constants import get_gguf_tensor_name
from llmrun.models.metadata import MetadataReader

_FREQ_FACTORS, _SHORT_FACTORS, _LONG_FACTORS = (
    "ROPE_FREQS",
    "ROPE_FACTORS_SHORT",
    "ROPE_FACTORS_LONG",
)
# llmrun's own key. `attn_factor` is a ratio, from which this value can be restored only inexactly.
_EXACT_ATTENTION_FACTOR = "llmrun_attention_factor"


def parse_base_config(
    metadata: MetadataReader,
    tensors: Mapping[str, Tensor],
    family: str,
    *,
    default_window_period: int = 0,
    per_layer_keys: Collection[str] = (),
    has_rope: bool = True,
) -> ModelConfig:
    """Read the sizes, the norm epsilon, RoPE, the sliding windows and whether `lm_head` is tied.

    Each of `per_layer_keys` may be a list with a size for each block, whose maximum is used.
    `n_layers` excludes the blocks of a multi-token-prediction head.
    """
    if (embedding_name := get_gguf_tensor_name("TOKEN_EMBD")) not in tensors:
        raise Error(f"{metadata.path} lacks the tensor {embedding_name}")
    block_count = metadata.get_int("block_count")
    list_keys = [key for key in per_layer_keys if type(metadata.get(key)) is list]
    metadata = metadata.with_overrides(
        {key: max(metadata.get_layer_ints(key, block_count)) for key in list_keys}
    )
    dim, head_count = metadata.get_int("embedding_length"), metadata.get_int("attention.head_count")
    config = create_base_config(
        metadata.path,
        family,
        dim=dim,
        hidden_dim=metadata.get_int("feed_forward_length"),
        n_layers=block_count - metadata.get_int("nextn_predict_layers", 0, min_value=0),
        n_heads=head_count,
        n_kv_heads=metadata.get_int("attention.head_count_kv", head_count),
        head_dim=metadata.get_int("attention.key_length", dim // head_count),
        vocab_size=tensors[embedding_name].row_count,
        context=metadata.get_int("context_length"),
    )
    return replace(
        config,
        norm_eps=metadata.get_float("attention.layer_norm_rms_epsilon"),
        ropes=(parse_rope(metadata, tensors, config) if has_rope else NO_ROPE,) * config.n_layers,
        windows=_parse_windows(metadata, config.n_layers, default_window_period),
        tie_word_embeddings=get_gguf_tensor_name("OUTPUT") not in tensors,
    )


def check_dense_decoder_keys(
    metadata: MetadataReader, config: ModelConfig, applied_keys: Collection[str] = ()
) -> None:
    """Reject the keys that would make `config` more than a dense decoder with uniform heads.

    `applied_keys` are exempt.
    """
    metadata.require_values(
        {
            "attention.causal": (True,),
            "attention.clamp_kqv": (0,),
            "attention.key_length_swa": (config.head_dim,),
            "attention.max_alibi_bias": (0,),
            "attention.scale": (0, config.attention_scale),
            "attention.value_length": (config.head_dim,),
            "attention.value_length_swa": (config.head_dim,),
            "attn_logit_softcapping": (0,),
            "classifier_free_guidance": (False,),
            "embedding_length_out": (0, config.dim),
            "expert_count": (config.moe.expert_count if config.moe else 0,),
            "nextn_predict_layers": (0,),
            "rope.dimension_count_swa": (config.global_rope.dims,),
            "rope.scaling.alpha": (0,),
            "rope.scaling.yarn_log_multiplier": (0,),
        },
        skip=applied_keys,
    )


def get_sliding_pattern(layer_count: int, period: int) -> list[bool]:
    """All layers have a sliding window, except the last of each `period` if that is positive."""
    return [period == 0 or (layer + 1) % period != 0 for layer in range(layer_count)]


def _parse_windows(
    metadata: MetadataReader, layer_count: int, default_period: int
) -> tuple[int | None, ...]:
    if not (window := metadata.get_int("attention.sliding_window", 0, min_value=0)):
        return (None,) * layer_count
    key = "attention.sliding_window_pattern"
    if not isinstance(is_sliding := metadata.get(key), list):
        period = metadata.get_int(key, default_period, min_value=0)
        is_sliding = get_sliding_pattern(layer_count, period)
    if len(is_sliding) != layer_count:
        raise metadata.make_value_error(key, f"a list of {layer_count} booleans")
    return tuple(window if flag else None for flag in is_sliding)


def parse_rope(
    metadata: MetadataReader, tensors: Mapping[str, Tensor], config: ModelConfig
) -> RopeConfig:
    dims = metadata.get_int("rope.dimension_count", config.head_dim)
    if dims % 2 or dims > config.head_dim:
        expected = f"even and at most {config.head_dim}"
        raise metadata.make_value_error("rope.dimension_count", expected)
    if (theta := metadata.get_float("rope.freq_base", 10000)) <= 1:
        raise metadata.make_value_error("rope.freq_base", "greater than 1")
    scaling = _parse_rope_scaling(metadata, tensors, dims, config.trained_context)
    return RopeConfig.from_scaling(dims, theta, scaling)


def _parse_rope_scaling(
    metadata: MetadataReader, tensors: Mapping[str, Tensor], dims: int, context: int
) -> RopeScaling | None:
    def read_factors(member: str) -> tuple[float, ...]:
        tensor = tensors.get(name := get_gguf_tensor_name(member))
        if tensor is None or (tensor.row_count, tensor.column_count) != (1, dims // 2):
            raise Error(f"{metadata.path} lacks a tensor {name} with {dims // 2} elements")
        reader = MetadataReader(metadata.path, {name: tensor.dequantize()[0]})
        return reader.get_floats(name, dims // 2)

    reader = metadata.with_prefix("rope.scaling.")
    rope_type = reader.get_choice("type", ("none", "linear", "yarn", "longrope"), "linear")
    factor_key = "rope.scaling.factor" if reader.has("factor") else "rope.scale_linear"
    factor = metadata.get_optional_float(factor_key) or 1.0
    original_context = reader.get_int("original_context_length", 0, min_value=0) or context

    if rope_type == "longrope" or get_gguf_tensor_name(_LONG_FACTORS) in tensors:
        metadata.require_value(factor_key, 0, 1)
        short, long = read_factors(_SHORT_FACTORS), read_factors(_LONG_FACTORS)
        return LongRopeScaling(short, long, original_context, reader.get_float("attn_factor", 1))
    if rope_type == "yarn":
        reader.require_value("yarn_ext_factor", 1)
        return YarnScaling(
            factor,
            original_context,
            beta_fast=reader.get_float("yarn_beta_fast", 32),
            beta_slow=reader.get_float("yarn_beta_slow", 1),
            truncate=reader.get_bool("yarn_truncate", True),
            attention_factor=_parse_yarn_attention_factor(reader, factor),
        )
    reader.require_value("attn_factor", 1)
    if rope_type == "linear" and factor != 1:
        return LinearScaling(factor)
    if get_gguf_tensor_name(_FREQ_FACTORS) in tensors:
        return FreqFactorScaling(read_factors(_FREQ_FACTORS))
    return None


def _parse_yarn_attention_factor(reader: MetadataReader, factor: float) -> float:
    """llama.cpp multiplies the default by `attn_factor`, and ignores `yarn_attn_factor`.

    Its converter fills the latter from `attention_factor` or from `attn_factor`, which transformers
    ignores. llmrun 0.1.0 stored the final value there. Only that writer's files have
    `yarn_truncate` without `general.type`.
    """
    default = compute_yarn_attention_factor(factor)
    if reader.has("yarn_truncate") and "general.type" not in reader.values:
        default = reader.get_float("yarn_attn_factor", default)
    product = round_to_float32(default * reader.get_float("attn_factor", 1))
    return reader.get_float(_EXACT_ATTENTION_FACTOR, product)


def export_base_config(config: ModelConfig) -> dict[str, Any]:
    """The inverse of `parse_base_config`, together with `export_rope_tensors`."""
    rope = config.global_rope
    values: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "context_length": config.trained_context,
        "embedding_length": config.dim,
        "feed_forward_length": config.hidden_dim,
        "block_count": config.n_layers,
        "attention.head_count": config.n_heads,
        "attention.head_count_kv": config.n_kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.norm_eps,
    }
    if rope.dims:
        values |= {"rope.dimension_count": rope.dims, "rope.freq_base": float(rope.theta)}
    if window := next(filter(None, config.windows), None):
        values["attention.sliding_window"] = window
        values["attention.sliding_window_pattern"] = list(map(bool, config.windows))
    scaling_values = _export_rope_scaling(rope.scaling)
    return values | {f"rope.scaling.{key}": value for key, value in scaling_values.items()}


def _export_rope_scaling(scaling: RopeScaling | None) -> dict[str, Any]:
    match scaling:
        case LinearScaling():
            return {"type": "linear", "factor": scaling.factor}
        case LongRopeScaling():
            return {
                "type": "longrope",
                "original_context_length": scaling.original_context,
                "attn_factor": scaling.attention_factor,
            }
        case YarnScaling():
            values = {
                "type": "yarn",
                "factor": scaling.factor,
                "original_context_length": scaling.original_context,
                "yarn_beta_fast": scaling.beta_fast,
                "yarn_beta_slow": scaling.beta_slow,
                "yarn_truncate": scaling.truncate,
            }
            ratio = scaling.attention_factor / compute_yarn_attention_factor(scaling.factor)
            if ratio != 1:
                values |= {"attn_factor": ratio, _EXACT_ATTENTION_FACTOR: scaling.attention_factor}
            return values
    return {}


def export_rope_tensors(config: ModelConfig) -> dict[str, tuple[float, ...]]:
    """Return the parts of the RoPE scaling that GGUF stores as tensors, by tensor name."""
    match scaling := config.global_rope.scaling:
        case LongRopeScaling():
            factors = {_SHORT_FACTORS: scaling.short_factors, _LONG_FACTORS: scaling.long_factors}
        case FreqFactorScaling():
            factors = {_FREQ_FACTORS: scaling.freq_factors}
        case _:
            factors = {}
    return {get_gguf_tensor_name(member): values for member, values in factors.items()}
