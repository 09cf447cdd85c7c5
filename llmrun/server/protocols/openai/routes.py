"""The routes, and their authentication."""

from fastapi import APIRouter, Depends, Request, Response

from llmrun.server.access import AccessPolicy
from llmrun.server.errors import APIError
from llmrun.server.handlers import RequestHandler
from llmrun.server.json_body import Json, create_json_response
from llmrun.server.model_registry import ServedModel
from llmrun.server.protocols.openai.chat import ChatAdapter
from llmrun.server.protocols.openai.completions import CompletionAdapter
from llmrun.server.protocols.openai.tokenization import detokenize_ids, tokenize_prompt


def create_router(handler: RequestHandler, policy: AccessPolicy) -> APIRouter:
    async def check_api_key(request: Request) -> None:
        scheme, _, api_key = request.headers.get("authorization", "").partition(" ")
        if not policy.is_key_valid(api_key if scheme.lower() == "bearer" else ""):
            message = "the API key is invalid or missing; send it as 'Authorization: Bearer KEY'"
            raise APIError(message, 401, code="invalid_api_key")

    def format_model_card(served: ServedModel) -> Json:
        return {
            "id": served.name,
            "object": "model",
            "created": handler.registry.created_at,
            "owned_by": "llmrun",
            "max_model_len": served.model.context,
        }

    router = APIRouter(dependencies=[Depends(check_api_key)])

    @router.post("/v1/chat/completions")
    async def create_chat_completion(request: Request) -> Response:
        return await handler.handle_generation(request, ChatAdapter)

    @router.post("/v1/completions")
    async def create_completion(request: Request) -> Response:
        return await handler.handle_generation(request, CompletionAdapter)

    @router.get("/v1/models")
    async def list_models() -> Response:
        cards = [format_model_card(served) for served in handler.registry.list_models()]
        return create_json_response({"object": "list", "data": cards})

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return create_json_response(format_model_card(handler.registry.resolve_name(name)))

    @router.post("/tokenize")
    async def handle_tokenize(request: Request) -> Response:
        return await handler.handle_json(request, tokenize_prompt)

    @router.post("/detokenize")
    async def handle_detokenize(request: Request) -> Response:
        return await handler.handle_json(request, detokenize_ids)

    return router
