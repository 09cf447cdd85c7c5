"""llama2.c's tokenizer.bin: the maximum token length, then each token's score, length and text."""

import struct
from pathlib import Path

from llmrun.core.vocabulary import METASPACE, TokenType, Vocabulary
from llmrun.loader.vocabularies.common import (
    BYTE_TOKENS,
    collect_added_tokens,
    compute_merge_scores,
    make_export_error,
    read_bytes,
    report_invalid_file,
)
from llmrun.loader.vocabularies.sentencepiece_model import build_sentencepiece_model

HEADER = struct.Struct("<I")
ENTRY = struct.Struct("<fI")
BOS_ID, EOS_ID = 1, 2
RESERVED_TYPES = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL] + [TokenType.BYTE] * 256
BYTE_IDS = slice(3, len(RESERVED_TYPES))
LAYOUT_ERROR = "ids 0 to 258 are not <unk>, BOS, EOS and the 256 byte tokens"


def read_tokenizer_bin(path: Path) -> Vocabulary:
    with report_invalid_file(path, "llama2.c tokenizer"):
        data = read_bytes(path)
        tokens, scores = [], []
        offset = HEADER.size
        while offset + ENTRY.size <= len(data):
            score, length = ENTRY.unpack_from(data, offset)
            offset += ENTRY.size + length
            if not length or offset > len(data):
                break
            tokens.append(data[offset - length : offset].decode().replace(" ", METASPACE))
            scores.append(score)
        if offset != len(data):
            raise ValueError(f"it is truncated or corrupt at token {len(tokens)}")
        if tokens[BYTE_IDS] != BYTE_TOKENS:
            raise ValueError(LAYOUT_ERROR)
        for token_id in (BOS_ID, EOS_ID):
            tokens[token_id] = tokens[token_id].strip("\n")
        token_types = RESERVED_TYPES + [TokenType.NORMAL] * (len(tokens) - len(RESERVED_TYPES))
        return Vocabulary(
            source=str(path),
            tokens=tokens,
            token_types=token_types,
            model=build_sentencepiece_model(tokens, scores, token_types),
            added_tokens=collect_added_tokens(
                tokens, token_types, TokenType.CONTROL, TokenType.UNKNOWN
            ),
            prepend_scheme="always",
            strip_leading_space=True,
            bos_id=BOS_ID,
            end_ids=(EOS_ID, BOS_ID),  # llama2.c models end a text with BOS
            prefix_ids=(BOS_ID,),
            named_tokens={"bos_token": tokens[BOS_ID], "eos_token": tokens[EOS_ID]},
        )


def serialize_tokenizer_bin(vocabulary: Vocabulary) -> bytes:
    scores = compute_merge_scores(vocabulary, "tokenizer.bin")
    if reason := _find_unsupported_feature(vocabulary):
        raise make_export_error(vocabulary, "tokenizer.bin", reason)
    pieces = [token.replace(METASPACE, " ").encode() for token in vocabulary.tokens]
    for token_id in (BOS_ID, EOS_ID):
        pieces[token_id] = b"\n" + pieces[token_id] + b"\n"
    entries = (ENTRY.pack(score, len(piece)) + piece for score, piece in zip(scores, pieces))
    return HEADER.pack(max(map(len, pieces))) + b"".join(entries)


def _find_unsupported_feature(vocabulary: Vocabulary) -> str | None:
    """Describe the first of llama2.c's assumptions that `vocabulary` violates."""
    if list(vocabulary.tokens[BYTE_IDS]) != BYTE_TOKENS:
        return LAYOUT_ERROR
    if vocabulary.prefix_ids != (BOS_ID,):
        return "llama2.c starts every text with token 1"
    if vocabulary.suffix_ids:
        return "llama2.c appends no token to a prompt (add_eos_token)"
    if vocabulary.prepend_scheme == "never":
        return "llama2.c puts a space before every text"
    if not set(vocabulary.end_ids) <= {BOS_ID, EOS_ID}:
        return "llama2.c ends a text only on tokens 1 and 2"
    for token_id in range(len(RESERVED_TYPES), vocabulary.size):
        if vocabulary.token_types[token_id] != TokenType.NORMAL:
            return f"llama2.c has no added tokens, such as {vocabulary.tokens[token_id]!r}"
    return None
