"""Assembles the ASGI application."""

from fastapi import FastAPI, Request, Response
from fastapi.middleware import Middleware
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from llmrun.core.errors import Error
from llmrun.server.access import AccessPolicy
from llmrun.server.errors import APIError
from llmrun.server.handlers import RequestHandler
from llmrun.server.json_body import create_json_response
from llmrun.server.middleware import AccessLogMiddleware, HostOriginMiddleware
from llmrun.server.protocols.openai.errors import create_error_response
from llmrun.server.protocols.openai.routes import create_router


def create_app(handler: RequestHandler, policy: AccessPolicy) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        middleware=[
            Middleware(AccessLogMiddleware, create_error_response),
            Middleware(HostOriginMiddleware, policy),
            Middleware(
                CORSMiddleware,
                allow_origins=policy.allowed_origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Retry-After"],
            ),
        ],
        # These run inside the CORS middleware, so that a browser can read their responses.
        exception_handlers={Error: _handle_error, HTTPException: _handle_routing_error},
    )

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def get_health() -> Response:
        await handler.engine.check_health()
        return create_json_response({"status": "ok", "replies": handler.engine.count_choices()})

    app.include_router(create_router(handler, policy))
    return app


async def _handle_error(request: Request, error: Error) -> Response:
    return create_error_response(APIError.from_exception(error))


async def _handle_routing_error(request: Request, error: HTTPException) -> Response:
    api_error = APIError(
        f"no route for {request.method} {request.scope['path']}", error.status_code
    )
    api_error.headers.update(error.headers or {})
    return create_error_response(api_error)
