"""What both generating endpoints share: a response, or a stream of chunks, with `choices`."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import ClassVar

from fastapi.sse import EventSourceResponse, format_sse_event

from llmrun.api import Piece, Reply
from llmrun.server.errors import APIError
from llmrun.server.inference import InferenceRequest, OutputEvent, Usage
from llmrun.server.json_body import Json, encode_json
from llmrun.server.model_registry import ServedModel
from llmrun.server.protocols.adapter import GenerationAdapter
from llmrun.server.protocols.openai.errors import format_error
from llmrun.server.protocols.openai.schemas import GenerationBody
from llmrun.tokenizer.prompts import Prompt


class ChoiceFormatter(ABC):
    """Formats the output of one choice as entries of `choices`, without their `index`."""

    FIRST_CHUNK: ClassVar[Json | None] = None

    @abstractmethod
    def format_reply(self, reply: Reply) -> Json: ...

    @abstractmethod
    def iterate_chunks(self, piece: Piece) -> Iterator[Json]: ...


class ChoicesAdapter(GenerationAdapter):
    STREAM_MEDIA_TYPE = EventSourceResponse.media_type
    KEEP_ALIVE_FRAME = format_sse_event(comment="keep-alive")

    ID_PREFIX: ClassVar[str]
    RESPONSE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, body: GenerationBody, served: ServedModel, prompts: Sequence[Prompt], options: Json
    ) -> None:
        """`options` are the endpoint's own, and override the common ones."""
        seed = secrets.randbits(32) if body.seed is None else body.seed
        common_options = {"seed": seed, "schema": body.get_response_schema()}
        options = body.get_sampling_options() | common_options | options
        self.request = InferenceRequest(served.model, prompts, options, body.n, body.stream)
        self._envelope: Json = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": self.CHUNK_OBJECT if body.stream else self.RESPONSE_OBJECT,
            "created": int(time.time()),
            "model": served.name,
            "seed": seed,
        }
        self._include_usage = body.stream_options.include_usage
        if self._include_usage:
            self._envelope["usage"] = None
        self._formatters: list[ChoiceFormatter] = []
        self._has_sent_chunks = False

    @abstractmethod
    def create_formatter(self, prompt_token_ids: list[int]) -> ChoiceFormatter: ...

    def start_choices(self, prompt_token_ids: Sequence[list[int]]) -> None:
        self._formatters = [self.create_formatter(token_ids) for token_ids in prompt_token_ids]

    def format_response(self, replies: Sequence[Reply], usage: Usage) -> Json:
        def format_choice(index: int) -> Json:
            return {"index": index, **self._formatters[index].format_reply(replies[index])}

        # Evaluated one at a time by `encode_json`, which bounds memory and time holding the GIL.
        choices = [partial(format_choice, index) for index in range(len(replies))]
        return {**self._envelope, "choices": choices, "usage": _format_usage(usage)}

    def format_events(self, events: Sequence[OutputEvent]) -> bytes:
        return b"".join(
            _encode_event({**self._envelope, "choices": [{"index": index, **chunk}]})
            for index, chunk in self._iterate_chunks(events)
        )

    def format_stream_end(self, usage: Usage) -> bytes:
        usage_chunk = {**self._envelope, "choices": [], "usage": _format_usage(usage)}
        frames = _encode_event(usage_chunk) if self._include_usage else b""
        return frames + format_sse_event(data_str="[DONE]")

    def format_stream_error(self, error: APIError) -> bytes:
        return _encode_event(format_error(error))

    def _iterate_chunks(self, events: Sequence[OutputEvent]) -> Iterator[tuple[int, Json]]:
        if events and not self._has_sent_chunks:
            # The official client requires the choices to first appear in index order.
            self._has_sent_chunks = True
            for index, formatter in enumerate(self._formatters):
                if formatter.FIRST_CHUNK:
                    yield index, formatter.FIRST_CHUNK
        for index, piece in events:
            for chunk in self._formatters[index].iterate_chunks(piece):
                yield index, chunk


def _encode_event(data: Json) -> bytes:
    return format_sse_event(data_str=encode_json(data))


def _format_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_token_count,
        "completion_tokens": usage.output_token_count,
        "total_tokens": usage.prompt_token_count + usage.output_token_count,
        "prompt_tokens_details": {"cached_tokens": usage.cached_token_count},
    }
