"""Model files: a reader for each format, all of which return a `Checkpoint`, and the writers."""

from llmrun.core.backend_config import DEFAULT_MODEL
from llmrun.loader.load import open_model
from llmrun.loader.model_files import ModelFiles
from llmrun.loader.random_weights import create_random_checkpoint
from llmrun.loader.sampling_defaults import SamplingDefaults

__all__ = [
    "DEFAULT_MODEL",
    "ModelFiles",
    "SamplingDefaults",
    "create_random_checkpoint",
    "open_model",
]
