"""ASGI middleware that applies to every route."""

import time
from asyncio import CancelledError
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmrun.server.access import AccessPolicy
from llmrun.server.errors import APIError, logger


@dataclass
class HostOriginMiddleware:
    """Rejects DNS rebinding and cross-origin requests, by their Host and Origin headers."""

    app: ASGIApp
    policy: AccessPolicy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self.policy.is_host_allowed(host):
            raise APIError(f"the host {host!r} is not allowed; see --allow-host", 403)
        if origin is not None and not self.policy.is_origin_allowed(origin):
            raise APIError(f"the origin {origin!r} is not allowed; see --allow-origin", 403)
        await self.app(scope, receive, send)


@dataclass
class AccessLogMiddleware:
    """Converts exceptions to responses, and logs one line, without prompt or output text.

    Handlers may add `usage` to the scope, and `error_status` for an error that has no status line.
    """

    app: ASGIApp
    create_error_response: Callable[[APIError], Response]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, status = time.perf_counter(), None

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, send_and_record_status)
        except (Exception, CancelledError) as error:
            api_error = APIError.from_exception(error)
            if status is None:
                await self.create_error_response(api_error)(scope, receive, send_and_record_status)
            else:
                scope["error_status"] = api_error.status
        if scope["path"] != "/health":
            logger.info("%s", _format_log_line(scope, status, time.perf_counter() - start_time))


def _format_log_line(scope: Scope, status: int | None, seconds: float) -> str:
    error_status = scope.get("error_status")
    line = f"{scope['method']:.20} {quote(scope['path']):.60} {status or error_status}"
    line += f" {seconds:.2f} s"
    if usage := scope.get("usage"):
        line += f", {usage.prompt_token_count} tokens in ({usage.cached_token_count} cached)"
        line += f", {usage.output_token_count} out"
    if status and error_status:
        line += f", stream ended with {error_status}"
    return line
