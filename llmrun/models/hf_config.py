"""The config.json keys that architectures share, interpreted as in transformers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from llmrun.core import rope_scaling
from llmrun.core.config import ModelConfig, RopeConfig, create_base_config
from llmrun.core.rope_scaling import RopeScaling, compute_yarn_attention_factor, round_to_float32
from llmrun.models.metadata import MetadataReader

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")
_LAYER_TYPES = ("sliding_attention", "full_attention")


def check_dense_decoder_keys(metadata: MetadataReader, applied_keys: Collection[str] = ()) -> None:
    """Reject the keys that would make a model more than a causal decoder with uniform layers.

    `applied_keys` are exempt.
    """
    metadata.require_values(
        {
            "attention_chunk_size": (),
            "attn_logit_softcapping": (0,),
            "is_causal": (True,),
            "kv_sharing_modes": (),
            "per_layer_config": ({},),
            "use_bidirectional_attention": (False,),
        },
        skip=applied_keys,
    )


def parse_base_config(metadata: MetadataReader, family: str) -> ModelConfig:
    """Read the sizes, `rms_norm_eps` and `tie_word_embeddings`."""
    dim, head_count = metadata.get_int("hidden_size"), metadata.get_int("num_attention_heads")
    config = create_base_config(
        metadata.path,
        family,
        dim=dim,
        hidden_dim=metadata.get_int("intermediate_size"),
        n_layers=metadata.get_int("num_hidden_layers"),
        n_heads=head_count,
        n_kv_heads=metadata.get_int("num_key_value_heads", head_count),
        head_dim=metadata.get_int("head_dim", dim // head_count),
        vocab_size=metadata.get_int("vocab_size"),
        context=metadata.get_int("max_position_embeddings"),
    )
    return replace(
        config,
        norm_eps=metadata.get_float("rms_norm_eps", 1e-6),
        tie_word_embeddings=metadata.get_bool("tie_word_embeddings"),
    )


def parse_layer_types(
    metadata: MetadataReader, default: Sequence[bool], layer_type: str = "sliding_attention"
) -> Sequence[bool]:
    """Return whether each of `layer_types` is `layer_type` or full attention, or else `default`."""
    if not metadata.has("layer_types"):
        return default
    layer_types = metadata.get_list("layer_types", str)
    if len(layer_types) != len(default):
        raise metadata.make_value_error("layer_types", f"a list of {len(default)} strings")
    if not set(layer_types) <= {layer_type, "full_attention"}:
        raise metadata.make_unsupported_error("layer_types")
    return [each == layer_type for each in layer_types]


def parse_windows(metadata: MetadataReader, is_sliding: Sequence[bool]) -> tuple[int | None, ...]:
    has_window = any(is_sliding) and metadata.has("sliding_window")
    window = metadata.get_int("sliding_window") if has_window else None
    return tuple(window if flag else None for flag in is_sliding)


def get_rope_parameters(metadata: MetadataReader) -> dict[str, Any]:
    """Merge the RoPE parameters that all layers share with their legacy top-level keys."""
    key = "rope_scaling" if metadata.get_object("rope_scaling") else "rope_parameters"
    parameters = metadata.get_object(key)
    if parameters.keys() & _LAYER_TYPES:
        raise metadata.make_value_error(key, "one set of parameters for all layer types")
    merged = {name: metadata.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    merged |= {"rope_type": parameters.get("type"), **parameters}
    if metadata.has(key := "original_max_position_embeddings"):  # overrides the nested value
        merged[key] = metadata.get(key)
    return merged


def parse_rope(
    metadata: MetadataReader,
    parameters: Mapping[str, Any],
    config: ModelConfig,
    *,
    allow_partial: bool = False,
) -> RopeConfig:
    reader = MetadataReader(metadata.path, parameters)
    reader.require_value("mrope_section")
    if not allow_partial:
        reader.require_value("partial_rotary_factor", 1)
    reader.get_float("partial_rotary_factor", 1)  # validated, but used unrounded: 0.7 * 80 is 56
    dims = int(config.head_dim * reader.get("partial_rotary_factor", 1))
    if dims % 2 or not 0 < dims <= config.head_dim:
        expected = f"a fraction that selects an even part of head_dim = {config.head_dim}"
        raise reader.make_value_error("partial_rotary_factor", expected)
    if (theta := reader.get_float("rope_theta", 10000)) <= 1:
        raise reader.make_value_error("rope_theta", "greater than 1")
    scaling = _parse_rope_scaling(reader, dims, theta, config.trained_context)
    return RopeConfig.from_scaling(dims, theta, scaling)


def _parse_rope_scaling(
    reader: MetadataReader, dims: int, theta: float, context: int
) -> RopeScaling | None:
    is_su = reader.get("rope_type") == "su"  # the former name of longrope
    rope_type = "longrope" if is_su else reader.get_choice("rope_type", _ROPE_TYPES, "default")
    if rope_type == "default":
        return None
    if rope_type == "linear":
        return rope_scaling.LinearScaling(reader.get_float("factor"))

    original_context = reader.get_int("original_max_position_embeddings", context, min_value=2)
    if rope_type == "llama3":
        low, high = reader.get_float("low_freq_factor"), reader.get_float("high_freq_factor")
        if high <= low:
            raise reader.make_value_error("high_freq_factor", "greater than low_freq_factor")
        return rope_scaling.FreqFactorScaling.from_llama3(
            dims, theta, reader.get_float("factor"), low, high, original_context
        )

    factor = reader.get_float("factor", context / original_context)
    if rope_type == "longrope":
        default = rope_scaling.compute_longrope_attention_factor(factor, original_context)
        return rope_scaling.LongRopeScaling(
            reader.get_floats("short_factor", dims // 2),
            reader.get_floats("long_factor", dims // 2),
            original_context,
            reader.get_float("attention_factor", default),
        )

    default = compute_yarn_attention_factor(factor)
    mscale, mscale_all_dim = map(reader.get_optional_float, ("mscale", "mscale_all_dim"))
    if mscale and mscale_all_dim:
        default = round_to_float32(
            compute_yarn_attention_factor(factor, mscale)
            / compute_yarn_attention_factor(factor, mscale_all_dim)
        )
    return rope_scaling.YarnScaling(
        factor,
        original_context,
        beta_fast=reader.get_optional_float("beta_fast") or 32.0,
        beta_slow=reader.get_optional_float("beta_slow") or 1.0,
        truncate=reader.get_bool("truncate", True),
        attention_factor=reader.get_float("attention_factor", default),
    )
