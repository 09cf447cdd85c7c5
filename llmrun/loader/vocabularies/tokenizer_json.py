"""The tokenizer.json format of `tokenizers`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmrun.core.errors import Error
from llmrun.core.vocabulary import (
    METASPACE,
    AddedToken,
    BpeModel,
    PrependScheme,
    TokenType,
    Vocabulary,
)
from llmrun.loader.vocabularies.common import (
    BYTE_TOKENS,
    iterate_steps,
    make_unsupported_error,
    report_invalid_file,
    validate_token_id,
)

BPE_OPTIONS = ("unk_token", "fuse_unk", "byte_fallback", "ignore_merges")
# Any other key must be null or false. `truncation` and `padding` are batching options, which
# transformers also disables unless its caller requests them.
SUPPORTED_KEYS = (
    *("version", "truncation", "padding", "added_tokens", "normalizer", "pre_tokenizer"),
    *("model", "post_processor", "decoder"),
)
SUPPORTED_MODEL_KEYS = ("type", "vocab", "merges", *BPE_OPTIONS)


def parse_tokenizer_json(document: Mapping[str, Any], path: Path) -> Vocabulary:
    with report_invalid_file(path, "tokenizer.json"):
        _check_supported_keys(document, path)
        model = document["model"]
        token_ids = model["vocab"]
        tokens = _invert_vocabulary(token_ids)
        normalizer, pre_tokenizer = document.get("normalizer"), document.get("pre_tokenizer")
        encoder_steps = [*iterate_steps(normalizer), *iterate_steps(pre_tokenizer)]
        decoder_steps = list(iterate_steps(document.get("decoder")))
        byte_level = any(step["type"] == "ByteLevel" for step in encoder_steps)
        prepend_scheme = _get_prepend_scheme(encoder_steps, path)

        token_types = [TokenType.NORMAL if text else TokenType.UNUSED for text in tokens]
        decodes_bytes = any(step["type"] == "ByteFallback" for step in decoder_steps)
        if (model.get("byte_fallback") or decodes_bytes) and not byte_level:
            for text in token_ids.keys() & BYTE_TOKENS:
                token_types[token_ids[text]] = TokenType.BYTE
        if model.get("unk_token") in token_ids:
            token_types[token_ids[model["unk_token"]]] = TokenType.UNKNOWN
        options = {name: model[name] for name in BPE_OPTIONS if model.get(name) is not None}
        prefix_ids, suffix_ids = _parse_post_processor(document.get("post_processor"), path)
        vocabulary = Vocabulary(
            source=str(path),
            tokens=tokens,
            token_types=token_types,
            model=BpeModel(
                token_ids, model["merges"], options, normalizer, pre_tokenizer, byte_level
            ),
            added_tokens=(),
            prepend_scheme=prepend_scheme,
            strip_leading_space=(
                _parse_decoder(decoder_steps, byte_level, path)
                if decoder_steps
                else prepend_scheme != "never"
            ),
            bos_id=prefix_ids[0] if prefix_ids else None,
            end_ids=(),
            prefix_ids=prefix_ids,
            suffix_ids=suffix_ids,
        )
        entries = document.get("added_tokens") or ()
        return add_tokens(vocabulary, [parse_added_token(entry["id"], entry) for entry in entries])


def parse_added_token(token_id: int, entry: Mapping[str, Any]) -> AddedToken:
    text, is_control = entry["content"], bool(entry.get("special"))
    if not text.encode():
        raise ValueError(f"the added token {token_id} is empty")
    flags = {flag: bool(entry.get(flag)) for flag in ("lstrip", "rstrip", "single_word")}
    is_normalized = bool(entry.get("normalized", not is_control))
    return AddedToken(
        validate_token_id(token_id), text, is_control, normalized=is_normalized, **flags
    )


def add_tokens(vocabulary: Vocabulary, new_tokens: list[AddedToken]) -> Vocabulary:
    """Add `new_tokens`, replacing tokens with the same ids and extending the vocabulary."""
    added_tokens = {token.id: token for token in (*vocabulary.added_tokens, *new_tokens)}
    padding_count = max(added_tokens, default=0) + 1 - vocabulary.size
    tokens = [*vocabulary.tokens, *[""] * padding_count]
    token_types = [*vocabulary.token_types, *[TokenType.UNUSED] * padding_count]
    for token in new_tokens:
        tokens[token.id] = token.text
        if token_types[token.id] == TokenType.UNKNOWN:
            continue
        if token.control:
            token_types[token.id] = TokenType.CONTROL
        elif not _is_escaped_token(vocabulary, token):
            token_types[token.id] = TokenType.USER_DEFINED
    return replace(
        vocabulary,
        tokens=tokens,
        token_types=token_types,
        added_tokens=tuple(added_tokens.values()),
    )


def _is_escaped_token(vocabulary: Vocabulary, token: AddedToken) -> bool:
    """Whether `token` is also a byte token or a byte-level token, such as "ĠĠ" for two spaces."""
    model = vocabulary.model
    if not isinstance(model, BpeModel) or model.token_ids.get(token.text) != token.id:
        return False
    if model.byte_level:
        return not token.text.isascii() and max(token.text) < "\u0144"  # the byte alphabet's end
    return vocabulary.token_types[token.id] == TokenType.BYTE


def _check_supported_keys(document: Mapping[str, Any], path: Path) -> None:
    model = document["model"]
    for key, value, supported_value in (
        ("version", document.get("version"), "1.0"),
        ("model.type", model.get("type"), "BPE"),
    ):
        if value not in (None, supported_value):
            raise Error(f"{make_unsupported_error(path, key, value)} (only {supported_value})")
    for prefix, section, supported_keys in (
        ("", document, SUPPORTED_KEYS),
        ("model.", model, SUPPORTED_MODEL_KEYS),
    ):
        for key, value in section.items():
            if value and key not in supported_keys:
                raise make_unsupported_error(path, prefix + key, value)


def _invert_vocabulary(token_ids: Mapping[str, int]) -> list[str]:
    validate_token_id(min(token_ids.values()))
    tokens = [""] * (validate_token_id(max(token_ids.values())) + 1)
    for text, token_id in token_ids.items():
        tokens[token_id] = text
    return tokens


def _get_prepend_scheme(steps: Iterable[Mapping[str, Any]], path: Path) -> PrependScheme:
    for step in steps:
        match step:
            case {"type": "Metaspace", "replacement": replacement} if replacement != METASPACE:
                raise make_unsupported_error(path, "pre_tokenizer.replacement", replacement)
            case {"type": "Metaspace", "prepend_scheme": "first"}:
                return "first"
            case {"prepend_scheme": "never"} | {"add_prefix_space": False}:
                continue
            case {"type": "Metaspace"}:
                return "always"
            case {"type": "Prepend", "prepend": prefix} if prefix == METASPACE:
                return "always"
    return "never"


def _parse_post_processor(
    post_processor: Mapping[str, Any] | None, path: Path
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the token ids that are inserted before and after a single sequence."""
    prefix_ids: list[int] = []
    suffix_ids: list[int] = []
    for step in iterate_steps(post_processor):
        match step["type"]:
            case "ByteLevel":  # only adjusts offsets
                continue
            case "BertProcessing" | "RobertaProcessing":
                before, after = [step["cls"][1]], [step["sep"][1]]
            case "TemplateProcessing":
                groups: list[list[int]] = [[]]
                for item in step["single"]:
                    if "Sequence" in item:
                        groups.append([])
                    else:
                        groups[-1] += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
                if len(groups) != 2:
                    raise make_unsupported_error(path, "post_processor.single", step["single"])
                before, after = groups
            case step_type:
                raise make_unsupported_error(path, "post_processor.type", step_type)
        prefix_ids, suffix_ids = before + prefix_ids, suffix_ids + after
    return tuple(map(validate_token_id, prefix_ids)), tuple(map(validate_token_id, suffix_ids))


def _parse_decoder(steps: Iterable[Mapping[str, Any]], byte_level: bool, path: Path) -> bool:
    """Check that `Tokenizer.decode` implements `steps`. Return whether they strip a space."""
    is_fused = strips_space = False
    for step in steps:
        match step:
            case {"type": "ByteLevel"} if byte_level:
                is_fused = True
            case {"type": "Fuse"}:
                is_fused = True
            case {"type": "Strip", "start": 0, "stop": 0}:
                pass
            case {"type": "Strip", "content": " ", "start": 1, "stop": 0} if (
                is_fused and not strips_space  # before Fuse, it would strip every token
            ):
                strips_space = True
            case {"type": "ByteFallback"} if not byte_level:
                pass
            case {"type": "Replace", "pattern": {"String": "▁"}, "content": " "} if not byte_level:
                pass
            case {"type": "Metaspace", "replacement": "▁"} if not byte_level:
                strips_space = _get_prepend_scheme([step], path) != "never"
            case _:
                raise Error(f"{path}: the decoder step {step!r:.120} is not supported")
    return strips_space
