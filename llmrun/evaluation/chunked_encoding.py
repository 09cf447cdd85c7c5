"""Encoding a long text in bounded memory: tokenizers use over 100 bytes for each input byte."""

from array import array
from collections.abc import Iterator

from llmrun.tokenizer.tokenizer import Tokenizer

CHUNK_LENGTH = 1 << 15  # characters
OVERLAP_TOKEN_COUNT = 256
MAX_ALIGNMENT_SHIFT = 16  # characters


def encode_in_chunks(tokenizer: Tokenizer, text: str, max_tokens: int | None) -> "array[int]":
    """Return the first `max_tokens` ids of the prefix tokens (BOS) and the encoded `text`.

    No character is a token boundary for every tokenizer and script. So each chunk overlaps the
    previous one, and they are spliced where their token ids agree.
    """
    end = CHUNK_LENGTH
    token_ids = array("i", tokenizer.encode(text[:end], bos=False))
    # The last tokens can still change when more text follows.
    while end < len(text) and (
        max_tokens is None or len(token_ids) < max_tokens + OVERLAP_TOKEN_COUNT
    ):
        _append_chunk(tokenizer, token_ids, text, end, end + CHUNK_LENGTH)
        end += CHUNK_LENGTH
    return (array("i", tokenizer.vocabulary.prefix_ids) + token_ids)[:max_tokens]


def _append_chunk(
    tokenizer: Tokenizer, token_ids: "array[int]", text: str, end: int, new_end: int
) -> None:
    """Update `token_ids` from the encoding of `text[:end]` to that of `text[:new_end]`."""
    for start in _iterate_overlap_starts(tokenizer, token_ids, end):
        overlap_ids = tokenizer.encode(text[start:end], bos=False)
        # The first half may differ because it lacks its left context, and the last quarter
        # because it lacks its right context. The tokens between them must agree.
        tail_count = len(overlap_ids) // 2
        splice_index = len(overlap_ids) - tail_count
        if tail_count < 2 or token_ids[-tail_count:].tolist() != overlap_ids[splice_index:]:
            continue
        chunk_ids = tokenizer.encode(text[start:new_end], bos=False)
        stable_count = splice_index + tail_count // 2
        if chunk_ids[:stable_count] == overlap_ids[:stable_count]:
            token_ids[-tail_count:] = array("i", chunk_ids[splice_index:])
            return
    token_ids[:] = array("i", tokenizer.encode(text[:new_end], bos=False))


def _iterate_overlap_starts(
    tokenizer: Tokenizer, token_ids: "array[int]", end: int
) -> Iterator[int]:
    """Yield character offsets near token boundaries, at increasing distances before `end`.

    In repetitive text, such as "aaaa", the encodings agree only if they start in the same phase.
    """
    token_count = OVERLAP_TOKEN_COUNT
    while token_count < len(token_ids):
        start = end - len(tokenizer.decode(token_ids[-token_count:]))
        yield from range(start, max(0, start - MAX_ALIGNMENT_SHIFT), -1)
        token_count *= 4
