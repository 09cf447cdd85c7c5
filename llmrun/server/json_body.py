"""Reads and writes JSON bodies."""

import json
import operator
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from llmrun.core.sizes import format_size
from llmrun.server.errors import APIError, ClientDisconnectedError

Json = dict[str, Any]

# The output is ASCII, since an error message may quote a lone surrogate, which UTF-8 cannot encode.
# A callable value is replaced by its result. The C encoder yields the GIL only during such calls.
encode_json = json.JSONEncoder(
    separators=(",", ":"), check_circular=False, default=operator.call
).encode


def create_json_response(
    body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode_json(body), status, headers, "application/json")


def get_max_body_bytes(context: int) -> int:
    """Return a size limit that admits any prompt of up to `context` tokens."""
    return 1_000_000 + 32 * context


async def read_body(request: Request, max_bytes: int) -> bytearray:
    data, declared_size = bytearray(), int(request.headers.get("content-length", 0))
    chunks = request.stream()
    try:
        while max(declared_size, len(data)) <= max_bytes:
            if not (chunk := await anext(chunks, b"")):
                return data
            data += chunk
        # Closing a socket with unread data resets it, and the client loses the response.
        is_closing = request.headers.get("connection", "").lower() == "close"
        if is_closing and "expect" not in request.headers:
            data.clear()
            async for _ in chunks:
                pass
    except ClientDisconnect:
        raise ClientDisconnectedError from None
    message = f"the body is larger than the limit for this context, {format_size(max_bytes)}"
    raise APIError(message, 413, code="context_length_exceeded")


def parse_json_object(data: bytearray) -> Json:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise APIError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise APIError("the body must be a JSON object")
    return body
