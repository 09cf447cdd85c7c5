"""The in-memory representation of a tokenizer, shared by all file formats."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

METASPACE = "▁"  # SentencePiece's escape for a space

# Which text segments between added tokens get a space prepended (Metaspace's `prepend_scheme`).
PrependScheme = Literal["never", "first", "always"]


class TokenType(IntEnum):
    """The values are those of both SentencePiece and GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched as a whole before BPE. The flags are those of `tokenizers`."""

    id: int
    text: str
    control: bool  # not matched in plain text, and omitted from decoded text
    lstrip: bool = False  # consumes the whitespace before it
    rstrip: bool = False  # consumes the whitespace after it
    single_word: bool = False  # not matched next to a word character
    normalized: bool = False  # matched after normalization, in the text between the other tokens


@dataclass(frozen=True)
class SentencePieceModel:
    """A model that `sentencepiece` runs: merges are ordered by score."""

    scores: Sequence[float]
    serialized_proto: bytes  # a ModelProto
    is_plain_bpe: bool = True  # BPE without a character map, so `scores` determines the ids


@dataclass(frozen=True)
class BpeModel:
    """A model that `tokenizers` runs: merges are ordered by rank. Fields follow tokenizer.json."""

    token_ids: Mapping[str, int]  # may omit added tokens
    merges: Sequence[str | Sequence[str]]  # "left right" or [left, right]
    options: Mapping[str, Any]  # keyword arguments of `tokenizers.models.BPE`
    normalizer: Mapping[str, Any] | None
    pre_tokenizer: Mapping[str, Any] | None
    byte_level: bool  # one character for each byte; otherwise METASPACE and <0xNN> tokens

    def iterate_merge_pairs(self) -> Iterator[tuple[str, str]]:
        for merge in self.merges:
            left, right = merge.split(" ") if isinstance(merge, str) else merge
            yield left, right


@dataclass(frozen=True, repr=False)
class Vocabulary:
    source: str  # the file path, for error messages
    tokens: Sequence[str]  # indexed by token id
    token_types: Sequence[int]  # `TokenType`s, indexed by token id
    model: SentencePieceModel | BpeModel
    added_tokens: tuple[AddedToken, ...]
    prepend_scheme: PrependScheme
    strip_leading_space: bool  # whether decoding removes one space from the start of a text
    bos_id: int | None
    end_ids: tuple[int, ...]  # end-of-generation tokens, EOS first
    prefix_ids: tuple[int, ...] = ()  # prepended to every prompt, usually BOS
    suffix_ids: tuple[int, ...] = ()  # appended to every prompt that is not a chat
    split_special_tokens: bool = False  # control tokens are never matched, even in templates
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # "eos_token": "</s>", ...
    templates: Mapping[str, str] = field(default_factory=dict)  # "default", "tool_use", ...

    @property
    def size(self) -> int:
        return len(self.tokens)

    @property
    def add_bos(self) -> bool:
        return bool(self.prefix_ids)
