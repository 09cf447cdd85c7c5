"""The result of opening a model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from llmrun.core.checkpoint import Checkpoint
from llmrun.core.vocabulary import Vocabulary
from llmrun.loader.sampling_defaults import SamplingDefaults

__all__ = ["ModelFiles", "SamplingDefaults"]


@dataclass(frozen=True)
class ModelFiles:
    """A model whose headers have been read and validated. Its weights are still on disk."""

    name: str  # for display and for serving
    checkpoint: Checkpoint
    paths: tuple[Path, ...]  # the weight files
    load_vocabulary: Callable[[], Vocabulary | None]  # returns None if there is no tokenizer
    defaults: SamplingDefaults = field(default_factory=SamplingDefaults)
