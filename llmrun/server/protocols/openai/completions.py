"""/v1/completions: raw prompts, without the chat template."""

from collections.abc import Iterator
from typing import Any

from llmrun.api import Piece, Reply
from llmrun.server.errors import APIError
from llmrun.server.json_body import Json
from llmrun.server.model_registry import ModelRegistry
from llmrun.server.protocols.openai.choices import ChoiceFormatter, ChoicesAdapter
from llmrun.server.protocols.openai.logprobs import CompletionLogprobsFormatter
from llmrun.server.protocols.openai.schemas import CompletionRequest
from llmrun.tokenizer.prompts import Prompt
from llmrun.tokenizer.tokenizer import Tokenizer


class CompletionAdapter(ChoicesAdapter):
    ID_PREFIX = "cmpl"
    RESPONSE_OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, data: Json, registry: ModelRegistry) -> None:
        self._body = body = CompletionRequest.from_json(data)
        options = {
            "raw": True,
            "parse_special": body.parse_special,
            "echo": body.echo,
            "logprobs": body.logprobs,
            "ignore_eos": body.ignore_eos or _is_scoring_request(body),
        }
        served = registry.resolve_name(body.model)
        super().__init__(body, served, _parse_prompts(body.prompt), options)

    def create_formatter(self, prompt_token_ids: list[int]) -> ChoiceFormatter:
        return _TextFormatter(self.request.model.tokenizer, self._body, prompt_token_ids)


def _parse_prompts(value: Any) -> list[Prompt]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and {*map(type, item)} <= {int})

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(is_prompt, value)):
        return value
    raise APIError("prompt must be text, a list of token ids, or a list of either", param="prompt")


def _is_scoring_request(body: CompletionRequest) -> bool:
    """Evaluation harnesses score a prompt by generating one token and dropping the last logprob.

    That token must be listed even if it is an EOS token, or they would drop a prompt token.
    """
    return body.max_tokens == 1 and body.logprobs is not None and not body.ignore_eos


class _TextFormatter(ChoiceFormatter):
    def __init__(
        self, tokenizer: Tokenizer, body: CompletionRequest, prompt_token_ids: list[int]
    ) -> None:
        self._tokenizer, self._is_scoring = tokenizer, _is_scoring_request(body)
        self._logprobs_formatter = None
        if body.logprobs is not None:
            prefix_ids = () if body.echo else prompt_token_ids
            self._logprobs_formatter = CompletionLogprobsFormatter(tokenizer, prefix_ids)

    def format_reply(self, reply: Piece | Reply) -> Json:
        text, finish_reason, logprobs = reply.text, reply.finish_reason, None
        if self._is_scoring and self._tokenizer.end_ids.intersection(reply.tokens):
            eos_text = self._tokenizer.get_token_bytes(reply.tokens[0]).decode(errors="replace")
            text, finish_reason = text.removesuffix(eos_text), "stop"
        if self._logprobs_formatter:
            logprobs = self._logprobs_formatter.format_logprobs(reply.logprobs or ())
        return {"text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def iterate_chunks(self, piece: Piece) -> Iterator[Json]:
        if piece.text or piece.logprobs or piece.finish_reason:
            yield self.format_reply(piece)
