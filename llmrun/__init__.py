"""Run small open language models fast, with bitwise identical logits on every backend."""

from typing import TYPE_CHECKING, Any

from llmrun.core.errors import Error

if TYPE_CHECKING:
    from llmrun.api import Model, Piece, Reply, Stream, ToolCall, load

__all__ = ["Error", "Model", "Piece", "Reply", "Stream", "ToolCall", "load"]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that `llmrun --help` does not wait for numpy."""
    if name not in __all__:
        raise AttributeError(f"module 'llmrun' has no attribute {name!r}")
    from llmrun import api

    return getattr(api, name)
