"""Validation and conversion helpers shared by the tokenizer readers and writers."""

import reprlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llmrun.core.config import MAX_VOCAB_SIZE
from llmrun.core.errors import Error
from llmrun.core.vocabulary import (
    METASPACE,
    AddedToken,
    SentencePieceModel,
    TokenType,
    Vocabulary,
)
from llmrun.loader.files import DataFile

MAX_FILE_BYTES = 64 << 20
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


@contextmanager
def report_invalid_file(path: Path, format_name: str) -> Iterator[None]:
    """Convert the exceptions that malformed values cause into an `Error` that names `path`."""
    try:
        yield
    except OSError as error:
        raise Error(f"cannot read {error.filename or path}: {error.strerror}") from error
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise Error(f"{path} is not a valid {format_name}: {cause}") from error
    except (ValueError, struct.error) as error:
        raise Error(f"{path} is not a valid {format_name}: {error}") from error


def make_unsupported_error(path: Path, key: str, value: object) -> Error:
    return Error(f"{path}: {key} = {reprlib.repr(value)} is not supported")


def make_export_error(vocabulary: Vocabulary, format_name: str, reason: str) -> Error:
    return Error(f"{format_name} cannot store the tokenizer of {vocabulary.source}: {reason}")


def read_bytes(path: Path) -> bytes:
    file = DataFile(path)
    if file.size > MAX_FILE_BYTES:
        raise Error(f"{path} has {file.size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
    return file.read_bytes(0, file.size)


def validate_token_id(value: object, vocab_size: int = MAX_VOCAB_SIZE) -> int:
    if type(value) is not int or not 0 <= value < vocab_size:
        raise ValueError(f"token id {value!r:.40} is not in [0, {vocab_size - 1}]")
    return value


def collect_added_tokens(
    tokens: Sequence[str], token_types: Sequence[int], *selected_types: TokenType
) -> tuple[AddedToken, ...]:
    return tuple(
        AddedToken(token_id, tokens[token_id], control=token_type != TokenType.USER_DEFINED)
        for token_id, token_type in enumerate(token_types)
        if token_type in selected_types and tokens[token_id]
    )


def iterate_steps(component: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    """Yield the steps of a tokenizer.json component, such as `normalizer`, flattening sequences."""
    if component and component["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "processors", "decoders"):
            for step in component.get(key, ()):
                yield from iterate_steps(step)
    elif component:
        yield component


def compute_merge_scores(vocabulary: Vocabulary, format_name: str) -> Sequence[float]:
    """Return SentencePiece scores that reproduce the vocabulary's merge order."""
    model = vocabulary.model
    if isinstance(model, SentencePieceModel):
        if not model.is_plain_bpe:
            reason = "its model_type is not BPE, or it has a precompiled_charsmap"
            raise make_export_error(vocabulary, format_name, reason)
        return model.scores
    if model.byte_level:
        raise make_export_error(vocabulary, format_name, "it is byte-level BPE, not SentencePiece")
    for step in (*iterate_steps(model.normalizer), *iterate_steps(model.pre_tokenizer)):
        if not _is_sentencepiece_step(step, vocabulary.tokens):
            raise make_export_error(vocabulary, format_name, f"it has a {step['type']} step")
    ranks: dict[str, int] = {}
    for pair in model.iterate_merge_pairs():
        ranks.setdefault("".join(pair), len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in vocabulary.tokens]


def _is_sentencepiece_step(step: Mapping[str, Any], tokens: Sequence[str]) -> bool:
    """Whether a score-based model reproduces `step`, apart from the documented approximations."""
    match step:
        case {"type": "Metaspace"} if step.get("split", True):
            return not any(METASPACE in token.lstrip(METASPACE) for token in tokens)
        case {"type": "Prepend", "prepend": text}:
            return bool(text == METASPACE)
        case {"type": "Replace", "pattern": {"String": " "}, "content": text}:
            return bool(text == METASPACE)
        case {"type": "Split", "pattern": {"String": " "}}:  # Gemma: spaces are already escaped
            return True
    return step["type"] in ("Metaspace", "NFC")
