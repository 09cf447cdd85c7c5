"""The interface through which loaders, writers and backends use a model architecture."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from llmrun.core.checkpoint import Checkpoint
from llmrun.core.config import ModelConfig
from llmrun.core.tensor import Tensor
from llmrun.graph import Graph
from llmrun.models.gguf_config import export_rope_tensors
from llmrun.models.metadata import MetadataReader
from llmrun.models.tensor_spec import TensorSpec

Tensors = Mapping[str, Tensor]

# The encoders and projectors of a multimodal model, and legacy RoPE tables.
_UNUSED_HF_TENSOR = re.compile(
    r"model\.(visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector)\..+|.+inv_freq"
)


class ConfigSummary(NamedTuple):
    """A row of `llmrun inspect`. It replaces a default row that has the same label."""

    label: str
    text: str
    json_values: dict[str, Any]  # added to `config` in the `--json` output


class Architecture(ABC):
    name: ClassVar[str]  # `general.architecture` in GGUF, and `ModelConfig.family`
    # Each `model_type` of config.json, with the defaults of its config class in transformers.
    hf_model_types: ClassVar[Mapping[str, Mapping[str, Any]]]
    needs_target: ClassVar[bool] = False  # whether it is only a draft head for another model
    hf_layer_prefix: ClassVar[str] = "model.layers"
    hf_embedding_module: ClassVar[str] = "model.embed_tokens"
    hf_final_norm_module: ClassVar[str] = "model.norm"
    gguf_final_norm_member: ClassVar[str] = "OUTPUT_NORM"
    # Safetensors types of quantized data, which `convert_hf_tensors` must decode, such as "U8".
    hf_raw_dtypes: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def build_graph(self, checkpoint: Checkpoint) -> Graph:
        """Return the forward pass."""

    def build_draft_head(
        self, checkpoint: Checkpoint, target: Checkpoint, target_graph: Graph
    ) -> Graph | None:
        """Return the graph that drafts from `target`'s hidden state, if `checkpoint` has one.

        Both are the same checkpoint, unless `needs_target` is set.
        """
        return None

    @abstractmethod
    def parse_hf_config(self, metadata: MetadataReader) -> ModelConfig:
        """`metadata` holds config.json, or its `text_config`, over the `model_type`'s defaults.

        `model_type` is the top-level one, and `text_model_type` that of `text_config`. The result's
        `family` may be another architecture, which then loads the tensors.
        """

    @abstractmethod
    def parse_gguf_config(self, metadata: MetadataReader, tensors: Tensors) -> ModelConfig:
        """`metadata` holds the keys that start with the architecture's name."""

    @abstractmethod
    def export_gguf_config(self, config: ModelConfig) -> dict[str, Any]:
        """Return the keys from which `parse_gguf_config` restores `config`."""

    @abstractmethod
    def find_unsupported_gguf_feature(self, config: ModelConfig) -> str | None:
        """Describe a part of `config` that llama.cpp would reject or ignore, if there is one."""

    @abstractmethod
    def get_layer_tensors(self, config: ModelConfig, layer: int) -> list[TensorSpec]:
        """Describe one layer's weights, without the biases in `config.biased_projections`."""

    def get_global_tensors(self, config: ModelConfig) -> list[TensorSpec]:
        """Describe the weights outside the layers, embedding first. A tied `lm_head` is omitted."""
        spec, table_shape = TensorSpec.from_module, (config.vocab_size, config.dim)
        final_norm_names = self.hf_final_norm_module, self.gguf_final_norm_member
        specs = [
            spec("embedding", table_shape, self.hf_embedding_module, "TOKEN_EMBD"),
            spec("final_norm", (config.dim,), *final_norm_names),
        ]
        if not config.tie_word_embeddings:
            specs.append(spec("lm_head", table_shape, "lm_head", "OUTPUT"))
        return specs

    def iterate_tensor_specs(self, config: ModelConfig) -> Iterator[TensorSpec]:
        """Describe every weight."""
        embedding, *other_specs = self.get_global_tensors(config)
        yield embedding
        for layer in range(config.n_layers):
            for spec in self.get_layer_tensors(config, layer):
                spec = replace(spec.with_hf_prefix(f"{self.hf_layer_prefix}.{layer}"), layer=layer)
                yield spec
                if spec.local_name in config.biased_projections:
                    yield spec.to_bias()
        yield from other_specs

    def summarize_config(self, config: ModelConfig) -> list[ConfigSummary]:
        """Describe what `ModelConfig`'s own fields do not."""
        return []

    def check_hf_quantization(self, metadata: MetadataReader) -> None:
        """Reject a `quantization_config` that `convert_hf_tensors` cannot decode."""
        metadata.require_value("quantization_config")

    def rename_hf_tensor(self, stored_name: str) -> str:
        """A multimodal model nests its text model before or after the leading `model.`."""
        return stored_name.replace("language_model.", "", 1)

    def is_hf_tensor_used(self, config: ModelConfig, name: str) -> bool:
        """Whether to read a renamed tensor. One that is read but has no spec is an error.

        As in transformers, modules beside the model, such as a training head, are skipped.
        """
        root_modules = ("model", "lm_head", self.hf_layer_prefix.partition(".")[0])
        return name.partition(".")[0] in root_modules and not _UNUSED_HF_TENSOR.fullmatch(name)

    def update_hf_config(self, config: ModelConfig, tensors: Tensors) -> ModelConfig:
        """Adapt `config` to the optional tensors that the files have."""
        return config

    def convert_hf_tensors(self, config: ModelConfig, tensors: Tensors) -> Tensors:
        """Decode, rename or drop the safetensors' tensors to match the specs' `hf_names`."""
        return tensors

    def convert_hf_tensor(self, config: ModelConfig, spec: TensorSpec, tensor: Tensor) -> Tensor:
        """Convert a tensor that has `spec`'s shape to `Checkpoint`'s values."""
        return tensor

    def get_gguf_config_tensors(self, config: ModelConfig) -> dict[str, tuple[float, ...]]:
        """Return the parts of `config` that GGUF stores as tensors, by tensor name."""
        return export_rope_tensors(config)

    def convert_gguf_tensors(self, config: ModelConfig, tensors: Tensors) -> Tensors:
        """Split, rename or drop a GGUF's tensors to match the specs' `gguf_names`."""
        return tensors

    def convert_gguf_tensor(self, config: ModelConfig, spec: TensorSpec, tensor: Tensor) -> Tensor:
        """Convert a tensor from its GGUF layout to `Checkpoint`'s."""
        return tensor

    def export_gguf_tensor(self, config: ModelConfig, spec: TensorSpec, tensor: Tensor) -> Tensor:
        """The inverse of `convert_gguf_tensor`."""
        return tensor
