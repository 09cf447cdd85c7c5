"""Encoding the text between added tokens, with `sentencepiece` or `tokenizers`."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol

from llmrun.core.errors import Error
from llmrun.core.vocabulary import AddedToken, BpeModel, SentencePieceModel, Vocabulary


class Encoder(Protocol):
    normalized_texts: Mapping[int, str]
    """The added tokens that the encoder matches itself, as token id -> text after normalization."""

    def encode(self, text: str, *, is_first: bool, match_control: bool) -> list[int]:
        """Encode one segment. `is_first` means that it starts the sequence."""


def create_encoder(vocabulary: Vocabulary) -> Encoder:
    with _convert_library_errors(f"the tokenizer in {vocabulary.source} is invalid"):
        if isinstance(vocabulary.model, SentencePieceModel):
            return _SentencePieceEncoder(vocabulary, vocabulary.model)
        return _BpeEncoder(vocabulary, vocabulary.model)


@contextmanager
def _convert_library_errors(message: str) -> Iterator[None]:
    """`tokenizers` raises plain `Exception`s, and Rust panics that derive from `BaseException`."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise Error(f"{message}: {error}") from error


class _SentencePieceEncoder:
    def __init__(self, vocabulary: Vocabulary, model: SentencePieceModel) -> None:
        self.normalized_texts: Mapping[int, str] = {}
        self._serialized_proto = model.serialized_proto
        self._prepend_scheme = vocabulary.prepend_scheme
        self._first_processor = self._load_processor(self._prepend_scheme != "never")

    def encode(self, text: str, *, is_first: bool, match_control: bool) -> list[int]:
        processor = self._first_processor if is_first else self._continuation_processor
        return list(processor.encode(text))

    @cached_property
    def _continuation_processor(self) -> Any:
        if self._prepend_scheme == "first":
            return self._load_processor(add_dummy_prefix=False)
        return self._first_processor

    def _load_processor(self, add_dummy_prefix: bool) -> Any:
        from sentencepiece import SentencePieceProcessor
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        # Concatenated protobuf messages are merged, and the last value of a field takes effect.
        override = ModelProto(normalizer_spec={"add_dummy_prefix": add_dummy_prefix})
        return SentencePieceProcessor(
            model_proto=self._serialized_proto + override.SerializeToString()
        )


class _BpeEncoder:
    def __init__(self, vocabulary: Vocabulary, model: BpeModel) -> None:
        self._source = vocabulary.source
        normalized_tokens = [token for token in vocabulary.added_tokens if token.normalized]
        # The library treats a segment as a continuation only if an added token precedes it.
        self._sentinel = secrets.token_hex(16) if vocabulary.prepend_scheme == "first" else ""
        sentinels = [AddedToken(vocabulary.size, self._sentinel, False)] if self._sentinel else []

        bpe = _build_bpe(vocabulary, model)
        # `encode_special_tokens` is mutable state, so each value has its own pipeline.
        self._pipelines = {
            match_control: _build_pipeline(model, bpe, normalized_tokens + sentinels, match_control)
            for match_control in (False, True)
        }
        normalizer = self._pipelines[True].normalizer
        self.normalized_texts: Mapping[int, str] = {
            token.id: normalizer.normalize_str(token.text) if normalizer else token.text
            for token in normalized_tokens
        }

    def encode(self, text: str, *, is_first: bool, match_control: bool) -> list[int]:
        sentinel = "" if is_first else self._sentinel
        with _convert_library_errors(f"the tokenizer in {self._source} cannot encode the text"):
            # Unlike `encode`, this releases the GIL. Encoding takes about a second per megabyte.
            (encoding,) = self._pipelines[match_control].encode_batch_fast(
                [sentinel + text], add_special_tokens=False
            )
        token_ids: list[int] = encoding.ids
        return token_ids[1:] if sentinel else token_ids


def _build_bpe(vocabulary: Vocabulary, model: BpeModel) -> Any:
    """Omit control tokens, so that neither a merge nor `ignore_merges` produces one from text."""
    from tokenizers.models import BPE

    control_texts = {token.text for token in vocabulary.added_tokens if token.control}
    omitted_texts = {text for text in control_texts if len(text) > 1}
    token_ids = dict(model.token_ids)
    for text in omitted_texts:
        token_ids.pop(text, None)
    merges = [
        (left, right)
        for left, right in model.iterate_merge_pairs()
        if left + right in token_ids and left not in omitted_texts and right not in omitted_texts
    ]
    if (unknown_token := model.options.get("unk_token", "")) in model.token_ids:
        token_ids[unknown_token] = model.token_ids[unknown_token]
    return BPE(token_ids, merges, **model.options)


def _build_pipeline(
    model: BpeModel, bpe: Any, added_tokens: Sequence[AddedToken], match_control: bool
) -> Any:
    from tokenizers import Tokenizer

    # Texts are encoded one at a time, so the library's thread pool is of no use. It starts on first
    # use, and if that fails under a memory limit, every later call panics.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    flags = ("lstrip", "rstrip", "single_word", "normalized")
    document = {
        "normalizer": model.normalizer,
        "pre_tokenizer": model.pre_tokenizer,
        "added_tokens": [
            {"id": token.id, "content": token.text, "special": token.control}
            | {flag: getattr(token, flag) for flag in flags}
            for token in added_tokens
        ],
        # The library takes added tokens' ids from the model. This placeholder supplies them, and
        # avoids serializing the full vocabulary again.
        "model": {
            "type": "BPE",
            "vocab": {token.text: token.id for token in added_tokens},
            "merges": [],
        },
    }
    pipeline = Tokenizer.from_str(json.dumps(document))
    pipeline.model = bpe
    pipeline.encode_special_tokens = not match_control
    return pipeline
