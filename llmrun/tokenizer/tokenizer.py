"""Encoding text and chats to token ids, and decoding token ids to text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llmrun.core.errors import Error
from llmrun.core.vocabulary import METASPACE, AddedToken, BpeModel, TokenType, Vocabulary
from llmrun.tokenizer.added_tokens import AddedTokenMatcher
from llmrun.tokenizer.chat_template import ChatTemplate
from llmrun.tokenizer.encoders import create_encoder

# Byte-level BPE maps printable Latin-1 bytes to themselves, and the others to U+0100 and above.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_CHARACTER_TO_BYTE = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE_BYTES}))
}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# Unicode's White_Space, which `lstrip` and `rstrip` consume. `str.strip()` adds U+001C to U+001F.
_WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)


class Tokenizer:
    """Thread-safe."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.size = vocabulary.size
        self.end_ids = frozenset(vocabulary.end_ids)
        self.has_template = bool(vocabulary.templates)
        self.strips_leading_space = vocabulary.strip_leading_space
        self.template = ChatTemplate(vocabulary)  # first: its sandbox starts in the background
        self._encoder = create_encoder(vocabulary)
        self._matcher = AddedTokenMatcher(
            token
            for token in vocabulary.added_tokens
            if token.id not in self._encoder.normalized_texts
        )
        self._token_bytes_cache: dict[int, bytes] = {}

    def encode(self, text: str, *, bos: bool = True, special: bool = False) -> list[int]:
        """Encode `text`. Control tokens in it are plain text unless `special` is set.

        With `bos`, add the tokens that the model expects around a text: BOS, and rarely EOS.
        """
        match_control = special and not self.vocabulary.split_special_tokens
        parts = self._matcher.split_text(_validate_text(text), match_control=match_control)
        token_ids = self._encode_parts(parts, match_control=match_control)
        return [*self._add_prefix(token_ids), *self.vocabulary.suffix_ids] if bos else token_ids

    def encode_continuation(self, text: str) -> list[int]:
        """Encode plain text that does not start a sequence."""
        parts = self._matcher.split_text(_validate_text(text), match_control=False)
        return self._encode_parts(parts, is_first=False)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        /,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **template_kwargs: Any,
    ) -> list[int]:
        """Encode the prompt for the next assistant turn. Only the template emits control tokens."""
        return self.encode_rendered(self.template.render(messages, tools, template_kwargs))

    def encode_rendered(self, rendered: Iterable[str | AddedToken]) -> list[int]:
        """Encode the output of `ChatTemplate.render`: plain text and control tokens."""
        if self.vocabulary.split_special_tokens:
            rendered = ["".join(part if isinstance(part, str) else part.text for part in rendered)]
        parts: list[str | AddedToken] = []
        for part in rendered:
            if isinstance(part, str):
                parts += self._matcher.split_text(_validate_text(part), match_control=False)
            else:
                parts.append(part)
        return self._add_prefix(self._encode_parts(parts))

    def decode(self, ids: Iterable[int]) -> str:
        """Decode `ids`, omitting control tokens. Invalid UTF-8 becomes U+FFFD."""
        data = b"".join(map(self.get_token_bytes, ids))
        return (data.removeprefix(b" ") if self.strips_leading_space else data).decode(
            errors="replace"
        )

    def get_token_bytes(self, token: int) -> bytes:
        """Return a token's decoded bytes: empty for control tokens and ids beyond `size`."""
        data = self._token_bytes_cache.get(token)
        if data is None:
            if token < 0:
                raise Error(f"{token} is not a token id")
            if token >= self.size:
                return b""
            data = self._token_bytes_cache[token] = self._decode_token(token)
        return data

    def _decode_token(self, token_id: int) -> bytes:
        model, token_type = self.vocabulary.model, self.vocabulary.token_types[token_id]
        if token_type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED):
            return b""
        text = self.vocabulary.tokens[token_id]
        if token_type == TokenType.USER_DEFINED:
            text = self._encoder.normalized_texts.get(token_id, text)
        if token_type == TokenType.BYTE and (match := _BYTE_TOKEN.fullmatch(text)):
            return bytes.fromhex(match[1])
        if not (isinstance(model, BpeModel) and model.byte_level):
            text = text.replace(METASPACE, " ")
        elif token_type != TokenType.USER_DEFINED and _CHARACTER_TO_BYTE.keys() >= set(text):
            return bytes(map(_CHARACTER_TO_BYTE.__getitem__, text))
        return text.encode(errors="replace")

    def _encode_parts(
        self,
        parts: Iterable[str | AddedToken],
        *,
        is_first: bool = True,
        match_control: bool = False,
    ) -> list[int]:
        """`parts` alternates text and added tokens, and starts and ends with text."""
        padded_parts = [None, *parts, None]
        token_ids: list[int] = []
        for previous, part, following in zip(padded_parts, padded_parts[1:], padded_parts[2:]):
            if isinstance(part, AddedToken):
                token_ids.append(part.id)
            elif part:
                if isinstance(previous, AddedToken) and previous.rstrip:
                    part = part.lstrip(_WHITESPACE)
                if isinstance(following, AddedToken) and following.lstrip:
                    part = part.rstrip(_WHITESPACE)
                token_ids += self._encoder.encode(
                    part, is_first=is_first and previous is None, match_control=match_control
                )
        return token_ids

    def _add_prefix(self, token_ids: list[int]) -> list[int]:
        """Prepend BOS, unless the text or the template already starts with it."""
        prefix_ids = self.vocabulary.prefix_ids
        return token_ids if tuple(token_ids[:1]) == prefix_ids[:1] else [*prefix_ids, *token_ids]


def _validate_text(text: str) -> str:
    if not isinstance(text, str):
        raise Error(f"expected text, found {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise Error(f"the text is not valid Unicode: it has a lone surrogate, U+{code:X}") from None
    return text
