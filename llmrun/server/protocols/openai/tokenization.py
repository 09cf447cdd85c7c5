"""/tokenize and /detokenize."""

from llmrun.engine.sampler import check_token_id
from llmrun.server.errors import APIError
from llmrun.server.json_body import Json
from llmrun.server.model_registry import ModelRegistry
from llmrun.server.protocols.openai.schemas import DetokenizeRequest, TokenizeRequest


def tokenize_prompt(data: Json, registry: ModelRegistry) -> Json:
    """Return the ids that /v1/completions or /v1/chat/completions would use for the same fields."""
    body = TokenizeRequest.from_json(data)
    model = registry.resolve_name(body.model).model
    if body.prompt is not None and body.messages is None:
        token_ids = model.tokenizer.encode(
            body.prompt, bos=body.add_special_tokens, special=body.parse_special
        )
    elif body.messages is not None and body.prompt is None:
        token_ids = model.encode_prompt(body.messages, **body.get_template_options())
    else:
        raise APIError("the request must have either prompt or messages")
    return {"tokens": token_ids, "count": len(token_ids), "max_model_len": model.context}


def detokenize_ids(data: Json, registry: ModelRegistry) -> Json:
    body = DetokenizeRequest.from_json(data)
    model = registry.resolve_name(body.model).model
    for token_id in (min(body.tokens, default=0), max(body.tokens, default=0)):
        check_token_id(token_id, model.config.vocab_size)
    text = model.tokenizer.decode(body.tokens)
    return {"prompt": text, "content": text}  # vLLM's key and llama.cpp's
