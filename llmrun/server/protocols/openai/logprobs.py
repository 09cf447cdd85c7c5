"""Log probabilities in the formats of the two endpoints."""

from collections.abc import Sequence

from llmrun.engine.outputs import Logprob
from llmrun.server.json_body import Json
from llmrun.tokenizer.detokenizer import IncrementalDetokenizer
from llmrun.tokenizer.tokenizer import Tokenizer


def format_token(tokenizer: Tokenizer, token_id: int) -> str:
    """Return the token's text. Control tokens and partial UTF-8 sequences stay distinguishable."""
    data = tokenizer.get_token_bytes(token_id)
    if not data:
        is_padding = token_id >= tokenizer.size
        return f"<{token_id}>" if is_padding else tokenizer.vocabulary.tokens[token_id]
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def format_chat_logprobs(tokenizer: Tokenizer, logprobs: Sequence[Logprob]) -> Json:
    def format_entry(token_id: int, logprob: float | None) -> Json:
        data = list(tokenizer.get_token_bytes(token_id)) or None
        return {"token": format_token(tokenizer, token_id), "logprob": logprob, "bytes": data}

    content = [
        {**format_entry(token_id, logprob), "top_logprobs": [format_entry(*pair) for pair in top]}
        for token_id, logprob, top in logprobs
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobsFormatter:
    """`text_offset` counts characters from the start of `prefix_ids`, which are not listed."""

    def __init__(self, tokenizer: Tokenizer, prefix_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = IncrementalDetokenizer(tokenizer)
        self._offset = sum(len(self._detokenizer.push(token_id)) for token_id in prefix_ids)

    def format_logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        """`logprobs` continue those of the previous call."""
        offsets = []
        for entry in logprobs:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.push(entry.token))
        return {
            "tokens": [format_token(self._tokenizer, entry.token) for entry in logprobs],
            "token_logprobs": [entry.logprob for entry in logprobs],
            "top_logprobs": [self._format_top_logprobs(entry) for entry in logprobs],
            "text_offset": offsets,
        }

    def _format_top_logprobs(self, entry: Logprob) -> dict[str, float] | None:
        """Includes the sampled token. Tokens with the same text share the highest logprob."""
        if entry.logprob is None:
            return None
        top: dict[str, float] = {}
        for token_id, logprob in (*entry.top, (entry.token, entry.logprob)):
            top.setdefault(format_token(self._tokenizer, token_id), logprob)
        return top
