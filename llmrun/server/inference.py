"""The internal request and its output events, shared by all protocols."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llmrun.api import Model, Piece
from llmrun.tokenizer.prompts import Prompt


@dataclass(frozen=True)
class InferenceRequest:
    """Choice `i` belongs to prompt `i // choices_per_prompt`."""

    model: Model
    prompts: Sequence[Prompt]
    options: Mapping[str, Any]  # keyword arguments of `Model.stream`
    choices_per_prompt: int = 1
    stream: bool = False  # whether output events are delivered before the request finishes

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.choices_per_prompt


class OutputEvent(NamedTuple):
    choice_index: int
    piece: Piece


@dataclass
class Usage:
    """A prompt is counted once, however many choices it has."""

    prompt_token_count: int = 0
    cached_token_count: int = 0
    output_token_count: int = 0
