"""SentencePiece's tokenizer.model: a serialized ModelProto."""

from collections.abc import Sequence
from pathlib import Path

from llmrun.core.vocabulary import SentencePieceModel, TokenType, Vocabulary
from llmrun.loader.vocabularies.common import (
    collect_added_tokens,
    make_unsupported_error,
    read_bytes,
    report_invalid_file,
)


def read_sentencepiece_model(path: Path) -> Vocabulary:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    serialized_proto = read_bytes(path)
    with report_invalid_file(path, "SentencePiece model"):
        try:
            proto = ModelProto.FromString(serialized_proto)
        except DecodeError as error:
            raise ValueError("it is truncated or not a serialized ModelProto") from error
        if not (proto.pieces and proto.HasField("trainer_spec")):
            raise ValueError("it has no pieces or no trainer_spec")
        pieces = list(proto.pieces)
        tokens = [piece.piece for piece in pieces]
        if set(map(type, tokens)) != {str}:  # protobuf returns invalid UTF-8 as bytes
            raise ValueError("a piece is not valid UTF-8")
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    # These fields change how pieces are decoded, which `Tokenizer` does without the library.
    if trainer.treat_whitespace_as_suffix:
        raise make_unsupported_error(path, "treat_whitespace_as_suffix", True)
    if not normalizer.escape_whitespaces:
        raise make_unsupported_error(path, "escape_whitespaces", False)
    if proto.denormalizer_spec.precompiled_charsmap:
        raise make_unsupported_error(path, "denormalizer_spec", proto.denormalizer_spec.name)

    token_types = [piece.type for piece in pieces]
    # The library matches user-defined pieces itself.
    added_tokens = collect_added_tokens(tokens, token_types, TokenType.CONTROL, TokenType.UNKNOWN)
    token_ids = {token.text: token.id for token in added_tokens}
    bos, eos = trainer.bos_piece, trainer.eos_piece
    is_plain_bpe = trainer.model_type == TrainerSpec.BPE and not normalizer.precompiled_charsmap
    return Vocabulary(
        source=str(path),
        tokens=tokens,
        token_types=token_types,
        model=SentencePieceModel([piece.score for piece in pieces], serialized_proto, is_plain_bpe),
        added_tokens=added_tokens,
        prepend_scheme="always" if normalizer.add_dummy_prefix else "never",
        strip_leading_space=normalizer.add_dummy_prefix,
        bos_id=token_ids.get(bos),
        # llama2.c models end a text with BOS.
        end_ids=tuple(token_ids[text] for text in (eos, bos) if text in token_ids),
        prefix_ids=(token_ids[bos],) if bos in token_ids else (),
        named_tokens={
            name: text
            for name, text in (("bos_token", bos), ("eos_token", eos))
            if text in token_ids
        },
    )


def build_sentencepiece_model(
    tokens: Sequence[str], scores: Sequence[float], token_types: Sequence[int]
) -> SentencePieceModel:
    """Build a BPE model without normalization, equivalent to llama2.c's and llama.cpp's."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    has_byte_tokens = TokenType.BYTE in token_types
    has_unknown_token = TokenType.UNKNOWN in token_types
    if not (has_byte_tokens or has_unknown_token):
        raise ValueError("it has neither byte tokens nor an unknown token")
    proto = ModelProto(
        trainer_spec={"model_type": TrainerSpec.BPE, "byte_fallback": has_byte_tokens},
        normalizer_spec={"name": "identity", "remove_extra_whitespaces": False},
    )
    # The library requires exactly one unknown piece, which byte fallback never emits.
    unknown_id = token_types.index(TokenType.UNKNOWN) if has_unknown_token else len(tokens)
    mergeable_types = (TokenType.NORMAL, TokenType.BYTE)
    seen_texts = {""}
    add_piece = proto.pieces.add

    def add_placeholder(token_id: int) -> None:
        # No input matches a piece with a space: spaces are escaped before merging.
        token_type = TokenType.UNKNOWN if token_id == unknown_id else TokenType.CONTROL
        add_piece(piece=f" {token_id}", type=token_type)

    for token_id, (text, score, token_type) in enumerate(
        zip(tokens, scores, token_types, strict=True)
    ):
        if token_type in mergeable_types and text not in seen_texts and "\0" not in text:
            seen_texts.add(text)
            add_piece(piece=text, score=score, type=token_type)
        else:  # an added token, or a piece that the library rejects
            add_placeholder(token_id)
    if not has_unknown_token:
        add_placeholder(unknown_id)
    return SentencePieceModel(scores, proto.SerializeToString())
