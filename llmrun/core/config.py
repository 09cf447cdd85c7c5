"""A model's hyperparameters, independent of the file format."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from llmrun.core.errors import Error
from llmrun.core.rope_scaling import LongRopeScaling, RopeScaling, YarnScaling, round_to_float32

# gelu is the tanh approximation. clamped_swiglu is gpt-oss's, with the two constants below.
Activation = Literal["silu", "gelu", "relu2", "sigmoid", "clamped_swiglu"]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
L2_NORM_EPS = 1e-6  # of Gated DeltaNet's queries and keys

MAX_VOCAB_SIZE = 1 << 22
MAX_CONTEXT = 2**31 - 1

# Each is several times the value in the largest open models.
_SIZE_LIMITS = {
    "dim": 1 << 17,
    "hidden_dim": 1 << 19,
    "n_layers": 1024,
    "n_heads": 1024,
    "n_kv_heads": 1024,
    "head_dim": 1024,
    "vocab_size": MAX_VOCAB_SIZE,
    "context": MAX_CONTEXT,
}


@dataclass(frozen=True)
class RopeConfig:
    """Rotary position embedding, which rotates elements (i, i + dims / 2) of each head.

    The angle of pair i is position * theta ** (-2 * i / dims) / freq_factors[i]. All values are
    float32. Only writers read `scaling`, from which the two factor fields are derived.
    """

    dims: int
    theta: float = 10000.0
    freq_factors: tuple[float, ...] | None = None
    attention_factor: float = 1.0  # multiplies both cos and sin
    position_offset: int = field(default=0, kw_only=True, repr=False)  # added to each position
    scaling: RopeScaling | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_scaling(cls, dims: int, theta: float, scaling: RopeScaling | None) -> Self:
        if scaling is None:
            return cls(dims, theta)
        freq_factors = scaling.compute_freq_factors(dims, theta)
        return cls(dims, theta, freq_factors, scaling.attention_factor, scaling)

    def with_context(self, context: int) -> Self:
        if not isinstance(scaling := self.scaling, LongRopeScaling):
            return self
        is_long = context > scaling.original_context
        return replace(
            self, freq_factors=scaling.long_factors if is_long else scaling.short_factors
        )


NO_ROPE = RopeConfig(dims=0)  # for a layer without position embedding, or without attention


@dataclass(frozen=True)
class MoeConfig:
    """A mixture of experts, which replaces the MLP in every layer but `dense_layers`."""

    expert_count: int
    top_k: int  # experts for each token
    hidden_dim: int  # of one expert
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # divide the selected scores by their sum plus `norm_eps`
    norm_eps: float = 0.0
    scale: float = 1.0  # multiplies the routing weights
    has_selection_bias: bool = False  # added to the scores for the selection only
    is_gated: bool = True  # False if experts compute down(activation(up(x)))
    shared_hidden_dim: int = 0  # of an expert that every token uses; 0 if there is none
    has_shared_output_gate: bool = False  # a sigmoid that scales the shared expert's output
    dense_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class ModelConfig:
    """The hyperparameters that all architectures have. One that needs more subclasses this."""

    family: str  # the name of its `Architecture`
    dim: int
    hidden_dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    vocab_size: int
    context: int  # the maximum sequence length
    norm_eps: float
    attention_scale: float  # multiplies q . k
    ropes: tuple[RopeConfig, ...]  # for each layer
    windows: tuple[int | None, ...]  # for each layer, the sliding window; None is full attention
    activation: Activation = "silu"
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    max_position_embeddings: int | None = None  # as the files state it; None means `context`
    tie_word_embeddings: bool = False
    biased_projections: tuple[str, ...] = ()  # such as "query"
    moe: MoeConfig | None = None
    mtp_layer_count: int = 0  # of a multi-token-prediction head, in addition to `n_layers`

    def get_layer_moe(self, layer: int) -> MoeConfig | None:
        """Return None if `layer` has no experts."""
        return self.moe if self.moe and layer not in self.moe.dense_layers else None

    @property
    def trained_context(self) -> int:
        return self.max_position_embeddings or self.context

    @property
    def max_context(self) -> int:
        """YaRN is often added to a config without raising `max_position_embeddings`."""
        if isinstance(scaling := self.global_rope.scaling, YarnScaling):
            return max(int(scaling.original_context * scaling.factor), self.trained_context)
        return self.trained_context

    @property
    def global_rope(self) -> RopeConfig:
        """The RoPE of the first full-attention layer that has one, or else of any layer."""
        layers = [(rope, window) for rope, window in zip(self.ropes, self.windows) if rope.dims]
        return min(layers, key=lambda layer: bool(layer[1]))[0] if layers else NO_ROPE

    def with_context(self, context: int | None) -> Self:
        """None selects `trained_context`, or LongRoPE's original context if that is shorter."""
        if context is None:
            context = self.trained_context
            if isinstance(scaling := self.global_rope.scaling, LongRopeScaling):
                context = min(context, scaling.original_context)
        ropes = tuple(rope.with_context(context) for rope in self.ropes)
        return replace(
            self, context=context, ropes=ropes, max_position_embeddings=self.trained_context
        )


def compute_inverse_sqrt(value: float) -> float:
    return round_to_float32(1 / math.sqrt(value))  # both operations are correctly rounded


def create_base_config(
    path: Path,
    family: str,
    *,
    dim: int,
    hidden_dim: int,
    n_layers: int,
    n_heads: int,
    n_kv_heads: int,
    head_dim: int,
    vocab_size: int,
    context: int,
) -> ModelConfig:
    """Validate the sizes that were read from `path`. The other fields get Llama 2's values."""
    sizes = (dim, hidden_dim, n_layers, n_heads, n_kv_heads, head_dim, vocab_size, context)
    for size, (name, limit) in zip(sizes, _SIZE_LIMITS.items(), strict=True):
        if not 1 <= size <= limit:
            raise Error(f"{path}: {name} is {size:,}, but must be from 1 to {limit:,}")
    if n_heads % n_kv_heads:
        raise Error(f"{path}: {n_heads} heads are not a multiple of {n_kv_heads} KV heads")
    if head_dim % 2:
        raise Error(f"{path}: RoPE requires an even head_dim, got {head_dim}")
    return ModelConfig(
        family,
        *sizes,
        norm_eps=round_to_float32(1e-5),
        attention_scale=compute_inverse_sqrt(head_dim),
        ropes=(RopeConfig(head_dim),) * n_layers,
        windows=(None,) * n_layers,
        max_position_embeddings=context,
    )
