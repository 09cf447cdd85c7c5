"""The dense pre-norm decoder. Llama-like architectures subclass it and override what differs."""

from dataclasses import replace
from typing import Any, ClassVar

from llmrun.core.checkpoint import Checkpoint
from llmrun.core.config import ModelConfig, RopeConfig, compute_inverse_sqrt
from llmrun.core.rope_scaling import LinearScaling, YarnScaling
from llmrun.graph import Buffer, Graph, GraphBuilder
from llmrun.models import gguf_config, hf_config
from llmrun.models.architecture import Architecture, Tensors
from llmrun.models.layers import LayerBuilder, build_lm_head
from llmrun.models.metadata import MetadataReader
from llmrun.models.tensor_spec import TensorSpec

QKV_PROJECTIONS = ("query", "key", "value")
ATTENTION_PROJECTIONS = (*QKV_PROJECTIONS, "output")
MLP_PROJECTIONS = ("gate", "up", "down")


class DenseDecoder(Architecture):
    # What llama.cpp implements for this architecture, which limits the files that can be written.
    gguf_rope_scalings: ClassVar[tuple[type, ...]] = (LinearScaling, YarnScaling)
    gguf_biases: ClassVar[tuple[str, ...]] = QKV_PROJECTIONS
    gguf_has_head_dim: ClassVar[bool] = True  # False if it assumes dim / n_heads
    # The keys that `gguf_config.check_dense_decoder_keys` must accept, since a subclass reads them.
    gguf_applied_keys: ClassVar[tuple[str, ...]] = ()

    def build_graph(self, checkpoint: Checkpoint) -> Graph:
        config = checkpoint.config
        graph = GraphBuilder(config.vocab_size, config.context)
        x = graph.embed(checkpoint.embedding, config.embedding_scale)
        for index in graph.iterate_layers(config.n_layers):
            x = self.build_layer(LayerBuilder(graph, checkpoint, index), x)
        return graph.build(build_lm_head(graph, checkpoint, x))

    def build_layer(self, layer: LayerBuilder, x: Buffer) -> Buffer:
        x = layer.graph.add(x, layer.attention(layer.rms_norm(x, "attention_norm")))
        return layer.graph.add(x, layer.gated_mlp(layer.rms_norm(x, "feed_forward_norm")))

    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        hf_config.check_dense_decoder_keys(metadata)
        metadata.require_value("hidden_act", "silu", "swish")
        config = hf_config.parse_base_config(metadata, self.name)
        return replace(
            config,
            ropes=(self.parse_hf_rope(metadata, config),) * config.n_layers,
            windows=self.parse_hf_windows(metadata, config.n_layers),
            biased_projections=self.parse_hf_biases(metadata),
        )

    def parse_hf_rope(self, metadata: MetadataReader, config: ModelConfig) -> RopeConfig:
        return hf_config.parse_rope(metadata, hf_config.get_rope_parameters(metadata), config)

    def parse_hf_windows(
        self, metadata: MetadataReader, layer_count: int
    ) -> tuple[int | None, ...]:
        return (None,) * layer_count

    def parse_hf_biases(self, metadata: MetadataReader) -> tuple[str, ...]:
        return ATTENTION_PROJECTIONS if metadata.get_bool("attention_bias") else ()

    def parse_gguf_config(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        config = self.parse_gguf_hyperparameters(metadata, tensors)
        gguf_config.check_dense_decoder_keys(metadata, config, self.gguf_applied_keys)
        biased_projections = tuple(
            spec.local_name
            for spec in self.get_layer_tensors(config, 0)
            if spec.is_matrix and tensors.keys() & replace(spec, layer=0).to_bias().gguf_names
        )
        return replace(config, biased_projections=biased_projections)

    def parse_gguf_hyperparameters(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        return gguf_config.parse_base_config(metadata, tensors, self.name)

    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        return gguf_config.export_base_config(config)

    def get_gguf_attention_scale(self, config: ModelConfig) -> float:
        """Return the scale that llama.cpp assumes, since no key stores it."""
        return compute_inverse_sqrt(config.head_dim)

    def find_unsupported_gguf_feature(self, config: ModelConfig) -> str | None:
        scaling = config.global_rope.scaling
        if config.attention_scale != self.get_gguf_attention_scale(config):
            return f"a non-default attention scale of {config.attention_scale:g}"
        if scaling and not isinstance(scaling, self.gguf_rope_scalings):
            return f"RoPE scaling of type {scaling.name} in the {self.name} architecture"
        if unsupported := set(config.biased_projections) - set(self.gguf_biases):
            return f"a bias on the {min(unsupported)} projection"
        if not self.gguf_has_head_dim and config.n_heads * config.head_dim != config.dim:
            return "n_heads * head_dim != dim"
        return None

    def get_layer_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        shape, spec = (config.dim,), TensorSpec.from_module
        return [
            spec("attention_norm", shape, "input_layernorm", "ATTN_NORM"),
            *get_attention_tensors(config),
            spec("feed_forward_norm", shape, "post_attention_layernorm", "FFN_NORM"),
            *self.get_feed_forward_tensors(config, layer),
        ]

    def get_feed_forward_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        return get_mlp_tensors(config.dim, config.hidden_dim)


def get_attention_tensors(config: ModelConfig, hf_module: str = "self_attn") -> list[TensorSpec]:
    dim, spec = config.dim, TensorSpec.from_module
    query_dim, kv_dim = config.n_heads * config.head_dim, config.n_kv_heads * config.head_dim
    return [  # ATTN_QKV is what the converter's --fuse-qkv writes
        spec("query", (query_dim, dim), f"{hf_module}.q_proj", "ATTN_Q", "ATTN_QKV"),
        spec("key", (kv_dim, dim), f"{hf_module}.k_proj", "ATTN_K", "ATTN_QKV"),
        spec("value", (kv_dim, dim), f"{hf_module}.v_proj", "ATTN_V", "ATTN_QKV"),
        spec("output", (dim, query_dim), f"{hf_module}.o_proj", "ATTN_OUT"),
    ]


def get_mlp_tensors(dim: int, hidden_dim: int, hf_module: str = "mlp") -> list[TensorSpec]:
    spec = TensorSpec.from_module
    return [
        spec("gate", (hidden_dim, dim), f"{hf_module}.gate_proj", "FFN_GATE"),
        spec("up", (hidden_dim, dim), f"{hf_module}.up_proj", "FFN_UP"),
        spec("down", (dim, hidden_dim), f"{hf_module}.down_proj", "FFN_DOWN"),
    ]


def get_qk_norm_tensors(head_dim: int) -> list[TensorSpec]:
    """Describe the RMSNorms that are applied to each query and key head before RoPE."""
    return [
        TensorSpec.from_module("query_norm", (head_dim,), "self_attn.q_norm", "ATTN_Q_NORM"),
        TensorSpec.from_module("key_norm", (head_dim,), "self_attn.k_norm", "ATTN_K_NORM"),
    ]
