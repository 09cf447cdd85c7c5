"""OpenAI's error format."""

from fastapi import Response

from llmrun.server.errors import APIError
from llmrun.server.json_body import Json, create_json_response

_TYPES_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def format_error(error: APIError) -> Json:
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": str(error),
            "type": _TYPES_BY_STATUS.get(error.status, default_type),
            "param": error.param,
            "code": error.code,
        }
    }


def create_error_response(error: APIError) -> Response:
    return create_json_response(format_error(error), error.status, error.headers)
