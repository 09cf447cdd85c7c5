"""The interface between a protocol and `handlers`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from llmrun.api import Reply
from llmrun.server.errors import APIError
from llmrun.server.inference import InferenceRequest, OutputEvent, Usage
from llmrun.server.json_body import Json


class GenerationAdapter(ABC):
    """Converts one HTTP request to an `InferenceRequest`, and its output to the wire format."""

    STREAM_MEDIA_TYPE: ClassVar[str]
    KEEP_ALIVE_FRAME: ClassVar[bytes]

    request: InferenceRequest

    @abstractmethod
    def start_choices(self, prompt_token_ids: Sequence[list[int]]) -> None:
        """Called once before any output, with the prompt of each choice."""

    @abstractmethod
    def format_response(self, replies: Sequence[Reply], usage: Usage) -> Json:
        """Return the body of a non-streaming response."""

    @abstractmethod
    def format_events(self, events: Sequence[OutputEvent]) -> bytes:
        """Return the stream's frames for `events`, possibly none."""

    @abstractmethod
    def format_stream_end(self, usage: Usage) -> bytes:
        """Return the last frames of a stream that succeeded."""

    @abstractmethod
    def format_stream_error(self, error: APIError) -> bytes:
        """Return the last frames of a stream that failed."""
