"""/v1/chat/completions."""

from collections.abc import Iterator

from llmrun.api import Piece, Reply
from llmrun.server.errors import APIError
from llmrun.server.json_body import Json
from llmrun.server.model_registry import ModelRegistry
from llmrun.server.protocols.openai.choices import ChoiceFormatter, ChoicesAdapter
from llmrun.server.protocols.openai.logprobs import format_chat_logprobs
from llmrun.server.protocols.openai.schemas import ChatRequest
from llmrun.tokenizer.tokenizer import Tokenizer


class ChatAdapter(ChoicesAdapter):
    ID_PREFIX = "chatcmpl"
    RESPONSE_OBJECT, CHUNK_OBJECT = "chat.completion", "chat.completion.chunk"

    def __init__(self, data: Json, registry: ModelRegistry) -> None:
        body = ChatRequest.from_json(data)
        if body.top_logprobs and not body.logprobs:
            raise APIError("top_logprobs requires logprobs to be true", param="top_logprobs")
        options = body.get_template_options()
        options["logprobs"] = body.top_logprobs if body.logprobs else None
        if body.max_completion_tokens is not None:
            options["max_tokens"] = body.max_completion_tokens
        super().__init__(body, registry.resolve_name(body.model), [body.messages], options)
        self._include_logprobs = body.logprobs

    def create_formatter(self, prompt_token_ids: list[int]) -> ChoiceFormatter:
        return _MessageFormatter(self.request.model.tokenizer, self._include_logprobs)


def _format_chunk(
    delta: Json, logprobs: Json | None = None, finish_reason: str | None = None
) -> Json:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}


class _MessageFormatter(ChoiceFormatter):
    FIRST_CHUNK = _format_chunk({"role": "assistant", "content": ""})

    def __init__(self, tokenizer: Tokenizer, include_logprobs: bool) -> None:
        self._tokenizer, self._include_logprobs = tokenizer, include_logprobs
        self._call_count = 0

    def format_reply(self, reply: Reply) -> Json:
        defaults = {
            "role": "assistant",
            "content": None if reply.tool_calls else "",
            "refusal": None,
        }
        return {
            "message": defaults | self._format_delta(reply),
            "logprobs": self._format_logprobs(reply),
            "finish_reason": self._get_finish_reason(reply),
        }

    def iterate_chunks(self, piece: Piece) -> Iterator[Json]:
        delta = self._format_delta(piece)
        if delta or piece.logprobs:
            yield _format_chunk(delta, self._format_logprobs(piece))
        if piece.finish_reason:
            yield _format_chunk({}, finish_reason=self._get_finish_reason(piece))

    def _format_delta(self, output: Piece | Reply) -> Json:
        tool_calls = [
            {
                "index": index,
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for index, call in enumerate(output.tool_calls, self._call_count)
        ]
        self._call_count += len(tool_calls)
        delta = {
            "reasoning_content": output.reasoning,
            "content": output.content,
            "tool_calls": tool_calls,
        }
        return {name: value for name, value in delta.items() if value}

    def _format_logprobs(self, output: Piece | Reply) -> Json | None:
        if not self._include_logprobs:
            return None
        return format_chat_logprobs(self._tokenizer, output.logprobs or ())

    def _get_finish_reason(self, output: Piece | Reply) -> str | None:
        if self._call_count and output.finish_reason == "stop":
            return "tool_calls"
        return output.finish_reason
