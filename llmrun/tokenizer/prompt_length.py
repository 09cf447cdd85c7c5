"""Rejecting oversized prompts at a cost bounded by the context length, not by the input size.

Tokenizing takes about a hundred times a text's size in memory. Long texts are therefore first
tokenized in chunks, which stops as soon as the token count exceeds the limit.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from llmrun.core.errors import ContextLengthError, Error
from llmrun.tokenizer.tokenizer import Tokenizer

CHUNK_CHARACTERS = 16_384
# A chunk boundary splits a word or an added token, which adds a few tokens. This many per chunk
# are not counted, so that the sum is a lower bound.
BOUNDARY_TOKEN_COUNT = 64
# Up to this many characters per context position, a text is tokenized whole without a pre-check.
UNCHECKED_CHARACTERS_PER_TOKEN = 8
# Smaller requests are cheap to render, so only their rendered text is checked.
UNCHECKED_REQUEST_CHARACTERS = 1_000_000


def check_text_length(
    text: str, tokenizer: Tokenizer, max_token_count: int, *, parse_special: bool = False
) -> None:
    """Raise ContextLengthError if `text` is long and has more than `max_token_count` tokens."""
    if len(text) > max(CHUNK_CHARACTERS, UNCHECKED_CHARACTERS_PER_TOKEN * max_token_count):
        chunks = _iterate_chunks([text])
        if _exceeds_token_count(chunks, tokenizer, max_token_count, parse_special):
            raise _make_length_error(max_token_count)


def check_request_length(request: object, tokenizer: Tokenizer, max_token_count: int) -> None:
    """Check all text in `request`, which is JSON-like data, before a template renders it.

    The template omits keys and some values, so the limit here is twice `max_token_count`.
    """
    chunks = _iterate_chunks(_iterate_texts(request))
    leading_chunks: list[str] = []
    try:
        for chunk in chunks:
            leading_chunks.append(chunk)
            if len(leading_chunks) * CHUNK_CHARACTERS > UNCHECKED_REQUEST_CHARACTERS:
                chunks = chain(leading_chunks, chunks)
                if _exceeds_token_count(chunks, tokenizer, 2 * max_token_count, False):
                    raise _make_length_error(max_token_count)
                return
    except RecursionError:
        raise Error("the messages, tools or template variables are nested too deeply") from None


def _make_length_error(max_token_count: int) -> ContextLengthError:
    return ContextLengthError(
        f"the prompt has more than {max_token_count} tokens, "
        f"but the context holds {max_token_count}"
    )


def _exceeds_token_count(
    chunks: Iterable[str], tokenizer: Tokenizer, max_token_count: int, parse_special: bool
) -> bool:
    token_count = 0
    for chunk in chunks:
        token_ids = tokenizer.encode(chunk, bos=False, special=parse_special)
        token_count += max(len(token_ids) - BOUNDARY_TOKEN_COUNT, 0)
        if token_count > max_token_count:
            return True
    return False


def _iterate_texts(value: object) -> Iterator[str]:
    """Yield the keys and scalar values in `value`, with a separator after each."""
    if isinstance(value, int | float):
        yield "0 "  # a number takes at least one character
        return
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_texts(item)
    elif isinstance(value, Mapping):
        for item in chain.from_iterable(value.items()):
            yield from _iterate_texts(item)
    yield " "


def _iterate_chunks(texts: Iterable[str]) -> Iterator[str]:
    """Yield the concatenation of `texts` in chunks of CHUNK_CHARACTERS."""
    buffered: list[str] = []
    free_count = CHUNK_CHARACTERS
    for text in texts:
        offset = 0
        while len(text) - offset >= free_count:
            yield "".join([*buffered, text[offset : offset + free_count]])
            offset += free_count
            buffered, free_count = [], CHUNK_CHARACTERS
        buffered.append(text[offset:])
        free_count -= len(text) - offset
    yield "".join(buffered)
