"""Incremental conversion of token ids to text."""

from codecs import utf_8_decode
from collections.abc import Mapping, Sequence

from llmrun.tokenizer.tokenizer import Tokenizer

MAX_INCOMPLETE_BYTES = 3  # of a UTF-8 sequence


class IncrementalDetokenizer:
    """Returns the text that generated tokens append to `prompt_ids`, in complete characters.

    Without `prompt_ids`, as for a chat reply, SentencePiece's dummy prefix space is removed.
    `marker_tokens` maps control tokens, which otherwise decode to nothing, to their text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int] = (),
        marker_tokens: Mapping[int, bytes] | None = None,
    ) -> None:
        self._get_token_bytes, self._marker_tokens = tokenizer.get_token_bytes, marker_tokens or {}
        suffix = b""
        for token_id in reversed(prompt_ids):
            suffix = self._get_token_bytes(token_id) + suffix
            if len(suffix) >= MAX_INCOMPLETE_BYTES:
                break
        self._strips_space = tokenizer.strips_leading_space and not suffix
        self._incomplete_bytes = suffix[utf_8_decode(suffix, "replace", False)[1] :]

    def push(self, token_id: int) -> str:
        token_bytes = self._marker_tokens.get(token_id) or self._get_token_bytes(token_id)
        data = self._incomplete_bytes + token_bytes
        if self._strips_space and data:
            self._strips_space = False
            data = data.removeprefix(b" ")
        text, consumed_count = utf_8_decode(data, "replace", False)
        self._incomplete_bytes = data[consumed_count:]
        return text

    def flush(self) -> str:
        """Return U+FFFD if the tokens ended inside a character."""
        data, self._incomplete_bytes = self._incomplete_bytes, b""
        return data.decode(errors="replace")
