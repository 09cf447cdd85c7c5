"""A model's config and weights, independent of the file format."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from llmrun.core.config import ModelConfig
from llmrun.core.tensor import Tensor


@dataclass(frozen=True)
class Checkpoint:
    """`weights` has the names and shapes of the architecture's `TensorSpec`s.

    Query and key rows are in NeoX order, and norm weights include any offset.
    """

    config: ModelConfig
    weights: Mapping[str, Tensor]
    origin: "partial[Checkpoint] | None" = None  # picklable; reopens it in any process

    @property
    def embedding(self) -> Tensor:
        return self.weights["embedding"]

    @property
    def lm_head(self) -> Tensor:
        """The same object as `embedding` if they are tied."""
        return self.weights.get("lm_head", self.embedding)

    def replace_weights(self, replacements: Mapping[str, Tensor]) -> "Checkpoint":
        return replace(self, weights={**self.weights, **replacements})
