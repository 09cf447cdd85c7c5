"""The tokenizer of a Hugging Face model directory, with its special tokens and chat templates."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmrun.core.errors import Error
from llmrun.core.text_files import decode_text
from llmrun.core.vocabulary import AddedToken, PrependScheme, SentencePieceModel, Vocabulary
from llmrun.loader.files import read_json
from llmrun.loader.vocabularies.common import read_bytes, report_invalid_file, validate_token_id
from llmrun.loader.vocabularies.end_tokens import find_end_token_ids
from llmrun.loader.vocabularies.sentencepiece_model import read_sentencepiece_model
from llmrun.loader.vocabularies.tokenizer_config import (
    get_class_name,
    override_pipeline,
    read_optional_json,
    read_tokenizer_config,
)
from llmrun.loader.vocabularies.tokenizer_json import (
    add_tokens,
    parse_added_token,
    parse_tokenizer_json,
)
from llmrun.loader.vocabularies.vocab_merges import build_tokenizer_json, get_default_config

SpecialToken = str | Mapping[str, Any]  # a token's text, or a serialized AddedToken


def read_vocabulary_directory(directory: Path) -> Vocabulary | None:
    if (directory / "tokenizer.json").exists():
        return read_configured_tokenizer_json(directory / "tokenizer.json")
    if (directory / "tokenizer.model").exists():
        return _read_configured_sentencepiece_model(directory / "tokenizer.model")
    if (directory / "vocab.json").exists():
        config = read_tokenizer_config(directory)
        defaults = get_default_config(directory, config)
        config = defaults | config | {"tokenizer_class": defaults["tokenizer_class"]}
        document = build_tokenizer_json(directory, get_class_name(config))
        return _parse_configured_document(document, config, directory / "vocab.json")
    return None


def read_configured_tokenizer_json(path: Path) -> Vocabulary:
    """Read a tokenizer.json and the configuration files in its directory."""
    return _parse_configured_document(read_json(path), read_tokenizer_config(path.parent), path)


def _parse_configured_document(
    document: Mapping[str, Any], config: Mapping[str, Any], path: Path
) -> Vocabulary:
    with report_invalid_file(path, "tokenizer.json"):
        document = override_pipeline(document, config, path.parent)
    return _apply_config(parse_tokenizer_json(document, path), config, path.parent)


def _read_configured_sentencepiece_model(path: Path) -> Vocabulary:
    vocabulary, config = read_sentencepiece_model(path), read_tokenizer_config(path.parent)
    add_prefix_space = config.get("add_prefix_space")
    if add_prefix_space is None:
        add_prefix_space = vocabulary.prepend_scheme != "never"
    prepend_scheme: PrependScheme = "never"
    if add_prefix_space:
        prepend_scheme = "always" if config.get("legacy") else "first"
    vocabulary = replace(
        vocabulary,
        prepend_scheme=prepend_scheme,
        strip_leading_space=bool(add_prefix_space),
        end_ids=(),  # only llama2.c models end on BOS
    )
    return _apply_config(vocabulary, config, path.parent)


def _apply_config(vocabulary: Vocabulary, config: Mapping[str, Any], directory: Path) -> Vocabulary:
    configured_end_ids = _read_eos_token_ids(directory)
    with report_invalid_file(directory / "tokenizer_config.json", "tokenizer configuration"):
        vocabulary = add_tokens(vocabulary, _collect_added_tokens(vocabulary, config, directory))
        named_tokens = dict(vocabulary.named_tokens) | {
            name: _get_text(token) for name, token in _get_named_tokens(config).items()
        }
        token_ids = {token.text: token.id for token in vocabulary.added_tokens}
        bos_id = token_ids.get(named_tokens.get("bos_token", ""), vocabulary.bos_id)
        eos_id = token_ids.get(named_tokens.get("eos_token", ""))
        end_ids = [*([] if eos_id is None else [eos_id]), *configured_end_ids] or [
            token_id
            for token_id in find_end_token_ids(vocabulary.tokens, vocabulary.token_types)
            if vocabulary.tokens[token_id] in token_ids
        ]
        if bos_id is not None:
            bos_token = vocabulary.tokens[validate_token_id(bos_id, vocabulary.size)]
            named_tokens.setdefault("bos_token", bos_token)
        if end_ids and end_ids[0] < vocabulary.size:
            named_tokens.setdefault("eos_token", vocabulary.tokens[end_ids[0]])
        prefix_ids = vocabulary.prefix_ids
        if isinstance(vocabulary.model, SentencePieceModel) and prefix_ids and bos_id is not None:
            prefix_ids = (bos_id,)  # `bos_token` replaces a tokenizer.model's `bos_piece`
        return replace(
            vocabulary,
            bos_id=bos_id,
            end_ids=tuple(dict.fromkeys(end_ids)),
            prefix_ids=_resolve_affix(config.get("add_bos_token"), bos_id, prefix_ids),
            suffix_ids=_resolve_affix(
                config.get("add_eos_token"), next(iter(end_ids), None), vocabulary.suffix_ids
            ),
            split_special_tokens=bool(config.get("split_special_tokens")),
            named_tokens=named_tokens,
            templates=_read_templates(directory, config),
        )


def _resolve_affix(
    is_enabled: object, token_id: int | None, default_ids: tuple[int, ...]
) -> tuple[int, ...]:
    """Apply `add_bos_token` or `add_eos_token` to the ids that the post-processor inserts."""
    if is_enabled is None or token_id is None:
        return default_ids
    if is_enabled:
        return default_ids or (token_id,)
    return tuple(default_id for default_id in default_ids if default_id != token_id)


def _get_text(token: SpecialToken) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _get_named_tokens(config: Mapping[str, Any]) -> dict[str, SpecialToken]:
    tokens = {name: value for name, value in config.items() if name.endswith("_token")}
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(key), dict):
            tokens |= config[key]
    return {
        name: token
        for name, token in tokens.items()
        if (token.get("content") if isinstance(token, dict) else isinstance(token, str) and token)
    }


def _collect_added_tokens(
    vocabulary: Vocabulary, config: Mapping[str, Any], directory: Path
) -> list[AddedToken]:
    """Merge the added tokens of all files. Special tokens, such as EOS, become control tokens."""
    special_tokens = list(_get_named_tokens(config).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(key), list):
            special_tokens += config[key]
    special_entries: dict[str, Mapping[str, Any]] = {
        _get_text(token): {"content": token} if isinstance(token, str) else token
        for token in special_tokens
    }
    added_tokens = {token.text: token for token in vocabulary.added_tokens}
    for text, token_id in read_optional_json(directory / "added_tokens.json").items():
        entry: Mapping[str, Any] = {"content": text, "special": text in special_entries}
        added_tokens.setdefault(text, parse_added_token(token_id, entry))
    for token_id, entry in (config.get("added_tokens_decoder") or {}).items():
        added_tokens[entry["content"]] = parse_added_token(int(token_id), entry)
    for text, entry in special_entries.items():
        if text in added_tokens:
            added_tokens[text] = replace(added_tokens[text], control=True)
        elif text and text in vocabulary.tokens:
            token_id = vocabulary.tokens.index(text)
            added_tokens[text] = parse_added_token(token_id, {**entry, "special": True})
    return list(added_tokens.values())


def _read_eos_token_ids(directory: Path) -> list[int]:
    for path in (directory / "generation_config.json", directory / "config.json"):
        with report_invalid_file(path, "configuration"):
            config = read_optional_json(path)
            value = config.get("eos_token_id")
            if value is None:
                value = (config.get("text_config") or {}).get("eos_token_id")
            if value not in (None, []):
                return list(map(validate_token_id, value if isinstance(value, list) else [value]))
    return []


def _read_templates(directory: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Templates are validated on first use, so that an invalid one disables only chat."""
    paths = {path.stem: path for path in directory.glob("additional_chat_templates/*.jinja")}
    if (directory / "chat_template.jinja").exists():
        paths["default"] = directory / "chat_template.jinja"
    if paths:
        return {name: _read_template(path) for name, path in paths.items()}
    value = config.get("chat_template")
    value = value or read_optional_json(directory / "chat_template.json").get("chat_template")
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        return {str(entry.get("name")): entry.get("template") for entry in value}
    if isinstance(value, dict) and value:
        return value
    return {"default": value} if value else {}


def _read_template(path: Path) -> str | None:
    """Return None for a file that is not text, which `ChatTemplate` reports on first use."""
    data = read_bytes(path)
    try:
        return decode_text(data, str(path))
    except Error:
        return None
