"""The life cycle of a POST request in any protocol, from its body to the end of its response."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from llmrun.api import Piece
from llmrun.server.async_engine import AsyncEngine, RequestGroup
from llmrun.server.errors import APIError, ClientDisconnectedError
from llmrun.server.json_body import (
    Json,
    create_json_response,
    get_max_body_bytes,
    parse_json_object,
    read_body,
)
from llmrun.server.model_registry import ModelRegistry
from llmrun.server.protocols.adapter import GenerationAdapter
from llmrun.server.workers import WorkerPool

KEEP_ALIVE_SECONDS = 2.0
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # for nginx
# Estimates of serialized sizes, which select the thread that serializes.
_BYTES_PER_TOKEN, _BYTES_PER_CHUNK, _BYTES_PER_LOGPROB = 4, 200, 50
_MAX_INLINE_BYTES = 16_384  # below this, a worker thread would cost more than it saves


@dataclass(frozen=True)
class RequestHandler:
    """The event loop only performs I/O. Work that grows with a request's size runs on `workers`."""

    registry: ModelRegistry
    engine: AsyncEngine
    workers: WorkerPool

    async def handle_json(
        self, request: Request, compute_response: Callable[[Json, ModelRegistry], Json]
    ) -> Response:
        """Handle a request that needs no generation."""
        data = await self._read_body(request)

        def create_response() -> Response:
            return create_json_response(compute_response(parse_json_object(data), self.registry))

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            response = await self.workers.run_job(create_response, len(data), can_reject=True)
            await response(scope, receive, send)

        return _CancellableResponse(respond)

    async def handle_generation(
        self, request: Request, create_adapter: Callable[[Json, ModelRegistry], GenerationAdapter]
    ) -> Response:
        data = await self._read_body(request)

        def submit(group: RequestGroup) -> GenerationAdapter:
            adapter = create_adapter(parse_json_object(data), self.registry)
            self.engine.submit(group, adapter.request)
            adapter.start_choices([stream.prompt_tokens for stream in group.streams])
            return adapter

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with self.engine.open_group() as group:
                job = partial(submit, group)
                adapter = await self.workers.run_job(job, len(data), can_reject=True)
                scope["usage"] = group.usage
                if adapter.request.stream:
                    frames = self._iterate_frames(adapter, group, scope)
                    await StreamingResponse(
                        frames, headers=_STREAM_HEADERS, media_type=adapter.STREAM_MEDIA_TYPE
                    ).stream_response(send)
                else:
                    response = await self._create_final_response(adapter, group)
                    await response(scope, receive, send)

        return _CancellableResponse(respond)

    async def _read_body(self, request: Request) -> bytearray:
        return await read_body(request, get_max_body_bytes(self.registry.max_context))

    async def _create_final_response(
        self, adapter: GenerationAdapter, group: RequestGroup
    ) -> Response:
        def create_response() -> Response:
            replies = [stream.reply for stream in group.streams]
            return create_json_response(adapter.format_response(replies, group.usage))

        await group.wait_until_finished()
        request, token_count = adapter.request, group.usage.output_token_count
        if request.options.get("echo"):
            token_count += group.usage.prompt_token_count * request.choices_per_prompt
        top_count = request.options.get("logprobs")
        token_size = _BYTES_PER_TOKEN if top_count is None else _BYTES_PER_LOGPROB * (top_count + 1)
        return await self.workers.run_job(create_response, token_count * token_size)

    async def _iterate_frames(
        self, adapter: GenerationAdapter, group: RequestGroup, scope: Scope
    ) -> AsyncIterator[bytes]:
        last_write_time = time.monotonic()
        try:
            async for events in group.iterate_event_batches(KEEP_ALIVE_SECONDS):
                job = partial(adapter.format_events, events)
                size = sum(_estimate_chunk_size(event.piece) for event in events)
                frames = (
                    job() if size <= _MAX_INLINE_BYTES else await self.workers.run_job(job, size)
                )
                # Events may produce no frame for a long time, as while a tool call is buffered.
                if frames or not events or time.monotonic() - last_write_time >= KEEP_ALIVE_SECONDS:
                    yield frames or adapter.KEEP_ALIVE_FRAME
                    last_write_time = time.monotonic()
            yield adapter.format_stream_end(group.usage)
        except Exception as error:
            api_error = APIError.from_exception(error, 500)
            scope["error_status"] = api_error.status
            yield adapter.format_stream_error(api_error)


def _estimate_chunk_size(piece: Piece) -> int:
    entry_size = len(piece.logprobs[-1].top) + 1 if piece.logprobs else 0
    return (
        _BYTES_PER_CHUNK + len(piece.text) + _BYTES_PER_LOGPROB * entry_size * len(piece.logprobs)
    )


class _CancellableResponse(Response):
    """Runs `respond`, and cancels it when the client disconnects."""

    def __init__(self, respond: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        cancel_scope = asyncio.timeout(None)

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            cancel_scope.reschedule(0)

        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            async with cancel_scope:
                await self._respond(scope, receive, send)
        except TimeoutError:
            if not cancel_scope.expired():
                raise
            scope["error_status"] = ClientDisconnectedError().status
        finally:
            watcher.cancel()
