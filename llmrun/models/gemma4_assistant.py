"""Gemma 4's drafter: a few Gemma 4 layers that attend to the target model's KV caches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from llmrun.core.checkpoint import Checkpoint
from llmrun.core.config import ModelConfig
from llmrun.core.errors import Error
from llmrun.graph import Buffer, Graph, GraphBuilder, Linear
from llmrun.graph.caches import KVCache
from llmrun.graph.ops import Attention
from llmrun.models.architecture import Tensors
from llmrun.models.gemma4 import Gemma4, build_decoder_layer, get_gemma4_config
from llmrun.models.gemma4_config import HF_DEFAULTS, HF_UNIFIED_DEFAULTS, Gemma4Config
from llmrun.models.layers import LayerBuilder
from llmrun.models.metadata import MetadataReader
from llmrun.models.registry import register_architecture
from llmrun.models.tensor_spec import TensorSpec

_PROJECTIONS = ("pre_projection", "post_projection")


@dataclass(frozen=True, kw_only=True)
class Gemma4AssistantConfig(Gemma4Config):
    target_dim: int


@register_architecture
class Gemma4Assistant(Gemma4):
    name = "gemma4-assistant"
    needs_target = True
    hf_model_types: ClassVar = {
        "gemma4_assistant": HF_DEFAULTS | {"backbone_hidden_size": 1536},
        "gemma4_unified_assistant": HF_UNIFIED_DEFAULTS | {"backbone_hidden_size": 3840},
    }
    gguf_applied_keys = (*Gemma4.gguf_applied_keys, "embedding_length_out", "nextn_predict_layers")

    def build_graph(self, checkpoint: Checkpoint) -> Graph:
        raise Error(
            "this model is a drafter, which cannot run alone; pass it as --draft to Gemma 4"
        )

    def build_draft_head(
        self, checkpoint: Checkpoint, target: Checkpoint, target_graph: Graph
    ) -> Graph:
        """A step runs at the target's last position, and so RoPE is one position ahead."""
        config = _get_assistant_config(checkpoint.config)
        ropes = tuple(replace(rope, position_offset=1) for rope in config.ropes)
        checkpoint = replace(checkpoint, config=replace(config, ropes=ropes))
        graph = GraphBuilder(config.vocab_size, target.config.context)
        caches = [op.cache for op in target_graph.ops if isinstance(op, Attention)]
        hidden = graph.read_hidden_state(config.target_dim)
        outputs = self.build_draft_step(graph, checkpoint, target, hidden, caches)
        return graph.build_draft_head(*outputs, target_graph)

    def build_draft_step(
        self, graph: GraphBuilder, checkpoint: Checkpoint, target: Checkpoint, hidden: Buffer,
        target_caches: Sequence[KVCache],
    ) -> tuple[Buffer, Buffer]:  # fmt: skip
        """Return the logits of one draft token, and the `hidden` of the next step.

        Suppose that the target has computed positions 0 to n - 1, and has chosen the token of
        position n from its logits at n - 1. transformers then feeds the drafter:

        - At the first step, that token, and as `hidden` the target's state at position n - 1 after
          its final norm. The logits predict position n + 1.
        - At each later step, the argmax of the previous step's logits and its second result.
        - At every step, position n for RoPE: the position does not advance.

        The token is embedded with the target's table and scale. The drafter writes no cache: each
        layer attends to positions 0 to n - 1 of the target's last cache of its own attention type,
        or to the last window of those. (transformers' window can be one position longer, and after
        a rejection it also leaves the rejected token's entry at position n visible.)

        The logits are not capped. Drafters with `use_ordered_embeddings` compute only those of the
        best token clusters in transformers; here, as in llama.cpp, all are computed.
        """
        config, weights = _get_assistant_config(checkpoint.config), checkpoint.weights
        caches = _select_target_caches(config, target.config, target_caches)
        embedded = graph.embed(target.embedding, target.config.embedding_scale)
        x = graph.linear(graph.concatenate(embedded, hidden), Linear(weights["pre_projection"]))
        for index in graph.iterate_layers(config.n_layers):
            x, _ = build_decoder_layer(LayerBuilder(graph, checkpoint, index), x, caches[index])
        normed = graph.rms_norm(x, weights["final_norm"], config.norm_eps)
        logits = graph.linear(normed, Linear(checkpoint.lm_head))
        return logits, graph.linear(normed, Linear(weights["post_projection"], name="hidden"))

    def get_global_tensors(self, config: ModelConfig) -> list[TensorSpec]:
        target_dim = _get_assistant_config(config).target_dim
        shapes = (config.dim, 2 * target_dim), (target_dim, config.dim)
        return super().get_global_tensors(config) + [
            TensorSpec.from_module(name, shape, name, f"nextn.{name}")
            for name, shape in zip(_PROJECTIONS, shapes)
        ]

    def is_hf_tensor_used(self, config: ModelConfig, name: str) -> bool:
        return name.partition(".")[0] in _PROJECTIONS or super().is_hf_tensor_used(config, name)

    def convert_gguf_tensors(self, config: ModelConfig, tensors: Tensors) -> Tensors:
        return {name: each for name, each in tensors.items() if not name.startswith("masked_embd_")}

    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        metadata.require_values(
            {
                "enable_moe_block": (False,),
                "hidden_size_per_layer_input": (0,),
                "num_kv_shared_layers": (0, metadata.get("num_hidden_layers")),
                "use_double_wide_mlp": (False,),
            }
        )
        config = super().parse_hf_config(metadata.with_overrides({"num_kv_shared_layers": 0}))
        return _create_assistant_config(config, metadata.get_int("backbone_hidden_size"))

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        layer_count_keys = "attention.shared_kv_layers", "nextn_predict_layers"
        metadata.require_values(dict.fromkeys(layer_count_keys, (0, metadata.get("block_count"))))
        metadata.require_values({"embedding_length_per_layer_input": (0,), "expert_count": (0,)})
        overridden = metadata.with_overrides(dict.fromkeys(layer_count_keys, 0))
        config = super().parse_gguf_hyperparameters(overridden, tensors)
        return _create_assistant_config(config, metadata.get_int("embedding_length_out"))

    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        return super().export_gguf_config(config) | {
            "embedding_length_out": _get_assistant_config(config).target_dim,
            "nextn_predict_layers": config.n_layers,
        }

    def find_unsupported_gguf_feature(self, config: ModelConfig) -> str | None:
        if not config.tie_word_embeddings:
            return "an lm_head that is not tied to the embedding"
        if _get_assistant_config(config).target_dim == config.dim:
            return "the same hidden size as its target"
        return super().find_unsupported_gguf_feature(config)


def _get_assistant_config(config: ModelConfig) -> Gemma4AssistantConfig:
    assert isinstance(config, Gemma4AssistantConfig)
    return config


def _create_assistant_config(config: ModelConfig, target_dim: int) -> Gemma4AssistantConfig:
    config = replace(
        get_gemma4_config(config),
        shared_kv_layer_count=config.n_layers,
        global_value_is_key=False,
        logit_cap=None,
    )
    return Gemma4AssistantConfig(**vars(config), target_dim=target_dim)


def _select_target_caches(
    config: Gemma4AssistantConfig, target: ModelConfig, target_caches: Sequence[KVCache]
) -> list[KVCache]:
    """Return the cache for each of the drafter's layers. Reject a target that does not fit."""

    def require_equal(name: str, expected: int, actual: int) -> None:
        if actual != expected:
            raise Error(f"the drafter requires a model whose {name} is {expected}, not {actual}")

    if not isinstance(target, Gemma4Config):
        raise Error(f"the drafter requires a Gemma 4 model, not {target.family}")
    require_equal("hidden size", config.target_dim, target.dim)
    require_equal("vocabulary size", config.vocab_size, target.vocab_size)
    caches = []
    for layer in range(config.n_layers):
        if (source := target.find_last_kv_layer(config.is_sliding(layer))) is None:
            raise Error("the drafter requires a model with sliding and full-attention layers")
        cache, layer_config = target_caches[source], config.get_layer_config(layer)
        require_equal("head size", layer_config.head_dim, cache.head_dim)
        require_equal("KV head count", layer_config.n_kv_heads, cache.kv_head_count)
        caches.append(cache)
    return caches
