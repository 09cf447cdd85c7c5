"""Gemma 4's hyperparameters, and their keys in config.json and GGUF."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from llmrun.core.config import ModelConfig, RopeConfig, create_base_config
from llmrun.core.rope_scaling import FreqFactorScaling, round_to_float32
from llmrun.models import gguf_config, hf_config, moe
from llmrun.models.architecture import Tensors
from llmrun.models.gemma3 import apply_gemma_config
from llmrun.models.gguf_constants import get_gguf_tensor_name
from llmrun.models.metadata import MetadataReader

HF_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
}
HF_UNIFIED_DEFAULTS = HF_DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
_HF_DEFAULT_ROPES: dict[str, Any] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
    },
}
_WINDOW_PERIOD = 6
_MAX_PER_LAYER_DIM = 1 << 14
_UNROTATED_FREQ_FACTOR = round_to_float32(1e30)  # as in GGUF; the angle is 0 within rounding


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(ModelConfig):
    """`head_dim` and `n_kv_heads` are those of the sliding-window layers."""

    global_head_dim: int  # of the full-attention layers
    global_kv_head_count: int
    global_value_is_key: bool  # full-attention layers take V from K's projection
    shared_kv_layer_count: int  # the last layers, which attend to earlier layers' caches
    has_double_wide_mlp: bool  # in the layers that share a cache
    per_layer_dim: int  # of each layer's own token embedding; 0 if there is none

    @property
    def first_shared_kv_layer(self) -> int:
        return self.n_layers - self.shared_kv_layer_count

    def is_sliding(self, layer: int) -> bool:
        return self.windows[layer] is not None

    def find_last_kv_layer(self, is_sliding: bool) -> int | None:
        """Return the last layer of one attention type that writes a KV cache."""
        layers = reversed(range(self.first_shared_kv_layer))
        return next((layer for layer in layers if self.is_sliding(layer) == is_sliding), None)

    def get_layer_config(self, layer: int) -> Self:
        """Return a copy whose `head_dim`, `n_kv_heads` and `hidden_dim` are those of `layer`."""
        is_double_wide = self.has_double_wide_mlp and layer >= self.first_shared_kv_layer
        config = replace(self, hidden_dim=self.hidden_dim * (2 if is_double_wide else 1))
        if self.is_sliding(layer):
            return config
        return replace(config, head_dim=self.global_head_dim, n_kv_heads=self.global_kv_head_count)


def parse_hf_config(metadata: MetadataReader, family: str) -> Gemma4Config:
    applied_keys = "per_layer_config", "use_bidirectional_attention"
    hf_config.check_dense_decoder_keys(metadata, applied_keys)
    metadata.require_values(
        {
            "attention_bias": (False,),
            "hidden_activation": ("gelu_pytorch_tanh",),
            "partial_rotary_factor": (),
            "rope_scaling": (),
            "use_bidirectional_attention": (False, "vision"),  # only among an image's tokens
        }
    )
    base = apply_gemma_config(hf_config.parse_base_config(metadata, family), metadata)
    default_pattern = gguf_config.get_sliding_pattern(base.n_layers, _WINDOW_PERIOD)
    # transformers gives the last layer full attention, whatever `layer_types` says.
    is_sliding = [*hf_config.parse_layer_types(metadata, default_pattern)[:-1], False]
    head_dim, kv_head_count = _parse_hf_global_heads(metadata, base, is_sliding)
    _check_head_sizes(metadata, base, head_dim, kv_head_count)
    sliding_rope, global_rope = _parse_hf_ropes(metadata, base.head_dim, head_dim)
    window = metadata.get_int("sliding_window")
    base = replace(
        base,
        attention_scale=1.0,
        ropes=tuple(sliding_rope if flag else global_rope for flag in is_sliding),
        windows=tuple(window if flag else None for flag in is_sliding),
    )
    if metadata.get_bool("enable_moe_block"):
        key = metadata.find_key("moe_intermediate_size", "expert_intermediate_size")
        moe_config = moe.parse_hf_moe(metadata, top_k_key="top_k_experts", hidden_dim_key=key)
        base = replace(base, moe=moe_config)
    if per_layer_dim := _parse_per_layer_dim(metadata, "hidden_size_per_layer_input"):
        metadata.require_value("vocab_size_per_layer_input", base.vocab_size)
    shared_count = _parse_shared_kv_layer_count(metadata, "num_kv_shared_layers", base)
    return Gemma4Config(
        **vars(base),
        global_head_dim=head_dim,
        global_kv_head_count=kv_head_count,
        global_value_is_key=metadata.get_bool("attention_k_eq_v"),
        shared_kv_layer_count=shared_count,
        has_double_wide_mlp=metadata.get_bool("use_double_wide_mlp") and shared_count > 0,
        per_layer_dim=per_layer_dim,
    )


def _parse_hf_global_heads(
    metadata: MetadataReader, base: ModelConfig, is_sliding: Sequence[bool]
) -> tuple[int, int]:
    """Return the head size and KV head count of the full-attention layers.

    Published configs have a key for each. transformers saves them as `per_layer_config`.
    """
    if not metadata.has(key := "per_layer_config"):
        kv_head_count = base.n_kv_heads
        if metadata.get_bool("attention_k_eq_v"):
            kv_head_count = metadata.get_int("num_global_key_value_heads", kv_head_count)
        return metadata.get_int("global_head_dim", 512), kv_head_count

    defaults = {"head_dim": base.head_dim, "num_key_value_heads": base.n_kv_heads}
    overrides = MetadataReader(metadata.path, metadata.get_object(key))
    by_index = {index.lstrip("0") or "0": overrides.get_object(index) for index in overrides.values}
    layers = [defaults | by_index.get(str(layer), {}) for layer in range(base.n_layers)]
    expected = [defaults if flag else layers[-1] for flag in is_sliding]
    if layers != expected or layers[-1].keys() != defaults.keys():
        raise metadata.make_unsupported_error(key)
    reader = MetadataReader(metadata.path, layers[-1])
    return reader.get_int("head_dim"), reader.get_int("num_key_value_heads")


def _parse_hf_ropes(
    metadata: MetadataReader, sliding_head_dim: int, global_head_dim: int
) -> tuple[RopeConfig, RopeConfig]:
    """Proportional RoPE has the frequencies of the whole head, but rotates only the first pairs."""
    nested = metadata.get_object("rope_parameters") or _HF_DEFAULT_ROPES
    if not all(type(nested.get(layer_type)) is dict for layer_type in _HF_DEFAULT_ROPES):
        raise metadata.make_value_error("rope_parameters", "an object for each layer type")
    sliding, full = (MetadataReader(metadata.path, nested[name]) for name in _HF_DEFAULT_ROPES)
    sliding.get_choice("rope_type", ["default"], "default")
    if full.get_choice("rope_type", ["default", "proportional"], "default") == "default":
        full.require_values({"partial_rotary_factor": (1,), "factor": (1,)})
    if full.get_float("partial_rotary_factor", 1) > 1:
        raise full.make_value_error("partial_rotary_factor", "at most 1")
    pair_count = int(full.get("partial_rotary_factor", 1) * global_head_dim // 2)
    factors = (full.get_float("factor", 1),) * pair_count
    factors += (_UNROTATED_FREQ_FACTOR,) * (global_head_dim // 2 - pair_count)
    for reader in (sliding, full):
        if reader.get_float("rope_theta") <= 1:
            raise reader.make_value_error("rope_theta", "greater than 1")
    global_theta, scaling = full.get_float("rope_theta"), FreqFactorScaling(factors)
    return (
        RopeConfig(sliding_head_dim, sliding.get_float("rope_theta")),
        RopeConfig.from_scaling(global_head_dim, global_theta, scaling),
    )


def parse_gguf_config(metadata: MetadataReader, tensors: Tensors, family: str) -> Gemma4Config:
    metadata.require_values(
        {
            "rope.scale_linear": (0, 1),
            "rope.scaling.factor": (0, 1),
            "rope.scaling.type": ("none", "linear"),
        }
    )
    base = gguf_config.parse_base_config(
        metadata,
        tensors,
        family,
        default_window_period=_WINDOW_PERIOD,
        per_layer_keys=("feed_forward_length", "attention.head_count_kv"),
    )
    if base.windows[-1]:
        raise metadata.make_unsupported_error("attention.sliding_window_pattern")
    hidden_dims = metadata.get_layer_ints("feed_forward_length", base.n_layers)
    kv_head_counts = metadata.get_layer_ints("attention.head_count_kv", base.n_layers, base.n_heads)
    first_sliding = next((layer for layer, window in enumerate(base.windows) if window), 0)
    global_head_dim, head_dim = base.head_dim, metadata.get_int("attention.key_length_swa")
    for count in (kv_head_counts[first_sliding], kv_head_counts[-1]):
        _check_head_sizes(metadata, base, head_dim, count)
    sliding_rope = RopeConfig(head_dim, metadata.get_float("rope.freq_base_swa", 1e4))
    base = replace(
        apply_gemma_config(base, metadata),
        hidden_dim=min(filter(None, hidden_dims)),
        n_kv_heads=kv_head_counts[first_sliding],
        head_dim=head_dim,
        attention_scale=1.0,
        ropes=tuple(sliding_rope if window else base.global_rope for window in base.windows),
        moe=moe.parse_gguf_moe(metadata) if metadata.get("expert_count") else None,
    )
    first_global = base.windows.index(None)
    value_names = {get_gguf_tensor_name(member, first_global) for member in ("ATTN_V", "ATTN_QKV")}
    config = Gemma4Config(
        **vars(base),
        global_head_dim=global_head_dim,
        global_kv_head_count=kv_head_counts[-1],
        global_value_is_key=not value_names & tensors.keys(),
        shared_kv_layer_count=_parse_shared_kv_layer_count(
            metadata, "attention.shared_kv_layers", base
        ),
        has_double_wide_mlp=hidden_dims[-1] != base.hidden_dim,
        per_layer_dim=_parse_per_layer_dim(metadata, "embedding_length_per_layer_input"),
    )
    metadata.require_value("expert_shared_feed_forward_length", 0)
    for key, expected in _export_layer_sizes(config).items():
        # A list of equal sizes means the same as one size.
        metadata.require_value(key, expected, [expected] * config.n_layers)
    return config


def export_gguf_config(config: Gemma4Config) -> dict[str, Any]:
    """Return the keys in which Gemma 4 differs from Gemma 3."""
    values = _export_layer_sizes(config) | {
        "attention.shared_kv_layers": config.shared_kv_layer_count,
        "embedding_length_per_layer_input": config.per_layer_dim,
    }
    return values | (moe.export_gguf_moe(config.moe) if config.moe else {})


def _export_layer_sizes(config: Gemma4Config) -> dict[str, Any]:
    def collapse_equal(sizes: list[int]) -> int | list[int]:
        return sizes if len(set(sizes)) > 1 else sizes[0]

    layers = [config.get_layer_config(layer) for layer in range(config.n_layers)]
    values = {
        "feed_forward_length": collapse_equal([each.hidden_dim for each in layers]),
        "attention.head_count_kv": collapse_equal([each.n_kv_heads for each in layers]),
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        values |= {key: config.global_head_dim, f"{key}_swa": config.head_dim}
    return values


def _check_head_sizes(
    metadata: MetadataReader, base: ModelConfig, head_dim: int, kv_head_count: int
) -> None:
    """Validate the heads of the attention type that `base` does not describe."""
    names = "dim", "hidden_dim", "n_layers", "n_heads", "vocab_size", "context"
    sizes = {name: getattr(base, name) for name in names}
    create_base_config(
        metadata.path, base.family, head_dim=head_dim, n_kv_heads=kv_head_count, **sizes
    )


def _parse_per_layer_dim(metadata: MetadataReader, key: str) -> int:
    return metadata.get_int(key, 0, min_value=0, max_value=_MAX_PER_LAYER_DIM)


def _parse_shared_kv_layer_count(metadata: MetadataReader, key: str, base: ModelConfig) -> int:
    count = metadata.get_int(key, 0, min_value=0, max_value=base.n_layers)
    if set(base.windows[: base.n_layers - count]) != set(base.windows):
        raise metadata.make_value_error(key, "low enough that each layer type writes a KV cache")
    return count
