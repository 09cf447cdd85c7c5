"""The tokenizer and chat templates in GGUF metadata."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmrun.core.errors import Error
from llmrun.core.vocabulary import (
    METASPACE,
    AddedToken,
    BpeModel,
    PrependScheme,
    SentencePieceModel,
    TokenType,
    Vocabulary,
)
from llmrun.loader.vocabularies.common import (
    collect_added_tokens,
    compute_merge_scores,
    iterate_steps,
    make_export_error,
    make_unsupported_error,
    report_invalid_file,
    validate_token_id,
)
from llmrun.loader.vocabularies.end_tokens import find_end_token_ids
from llmrun.loader.vocabularies.pre_tokenizers import find_pre_tokenizer_name, get_pre_tokenizer
from llmrun.loader.vocabularies.sentencepiece_model import build_sentencepiece_model

if TYPE_CHECKING:
    import gguf

PREFIX = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
END_IDS_KEY = "llmrun.end_token_ids"  # the standard keys hold at most three
END_ROLES = ("eos", "eot", "eom")
FIM_END_ROLES = ("fim_pad", "fim_rep", "fim_sep")
NAMED_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {}, "gemma4": {}}
NORMALIZER_KEYS = {
    "normalizer.nfc": "NFC",
    "normalizer.lowercase": "Lowercase",
    "normalizer.strip_accents": "StripAccents",
}
# GGUF has no per-token flags, so llama.cpp derives `lstrip` and `rstrip` from these names.
PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
PHI3_UNSTRIPPED_TOKENS = ("<unk>", "<s>", "<|endoftext|>")
MASK_LSTRIP_PRE_TOKENIZERS = ("jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert")


def parse_gguf_vocabulary(metadata: Mapping[str, Any], path: Path) -> Vocabulary | None:
    with report_invalid_file(path, "GGUF tokenizer"):
        fields = {
            key.removeprefix(PREFIX): _convert_array(metadata[key])
            for key in metadata
            if key.startswith(PREFIX)
        }
        model_type = fields.get("model", "none")
        if model_type in ("none", "no_vocab"):
            return None
        if model_type not in DEFAULT_IDS:
            error = make_unsupported_error(path, PREFIX + "model", model_type)
            raise Error(f"{error} (only {', '.join(DEFAULT_IDS)})")
        tokens = fields["tokens"]
        token_types = list(fields.get("token_type", [TokenType.NORMAL] * len(tokens)))
        if not isinstance(tokens, list) or set(map(type, tokens)) != {str}:
            raise ValueError(f"{PREFIX}tokens is not a list of strings")
        if len(token_types) != len(tokens) or not set(token_types) <= {0, *TokenType}:
            raise ValueError(f"{PREFIX}token_type must have a valid type for each token")
        role_ids = DEFAULT_IDS[model_type] | {
            role: token_id
            for role in (*NAMED_ROLES.values(), *END_ROLES, *FIM_END_ROLES)
            if (token_id := fields.get(f"{role}_token_id", -1)) in range(len(tokens))
        }
        named_tokens = {
            f"{name}_token": tokens[role_ids[role]]
            for name, role in NAMED_ROLES.items()
            if role in role_ids
        }
        if END_IDS_KEY in metadata:
            end_ids = _convert_array(metadata[END_IDS_KEY])
        else:
            end_ids = [role_ids[role] for role in END_ROLES + FIM_END_ROLES if role in role_ids]
            for token_id in find_end_token_ids(tokens, token_types):
                token_types[token_id] = TokenType.CONTROL  # some converters wrote another type
                end_ids.append(token_id)

        model: SentencePieceModel | BpeModel
        prepend_scheme: PrependScheme
        if model_type == "llama":
            scores = fields.get("scores", [0.0] * len(tokens))
            model = build_sentencepiece_model(tokens, scores, token_types)
            prepend_scheme = "always" if fields.get("add_space_prefix", True) else "never"
            add_bos = fields.get("add_bos_token", True)
        else:
            prepend_scheme = fields.get("metaspace.prepend_scheme", "never")
            model, add_bos = _build_bpe_model(fields, named_tokens.get("unk_token"), path)
        bos_id, eos_id = role_ids.get("bos"), role_ids.get("eos")
        return Vocabulary(
            source=str(path),
            tokens=tokens,
            token_types=token_types,
            model=model,
            added_tokens=_collect_added_tokens(metadata, tokens, token_types),
            prepend_scheme=prepend_scheme,
            strip_leading_space=prepend_scheme != "never",
            bos_id=bos_id,
            end_ids=tuple(dict.fromkeys(map(validate_token_id, end_ids))),
            prefix_ids=(bos_id,) if bos_id is not None and add_bos else (),
            suffix_ids=(eos_id,) if eos_id is not None and fields.get("add_eos_token") else (),
            named_tokens=named_tokens,
            templates={
                key.removeprefix(TEMPLATE_KEY).removeprefix(".") or "default": metadata[key]
                for key in metadata
                if key == TEMPLATE_KEY or key.startswith(TEMPLATE_KEY + ".")
            },
        )


def _convert_array(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _build_bpe_model(
    fields: Mapping[str, Any], unknown_token: str | None, path: Path
) -> tuple[BpeModel, bool]:
    """Return the model, and whether BOS is prepended to prompts."""
    name = "gemma4" if fields["model"] == "gemma4" else fields.get("pre") or "default"
    pre_tokenizer = get_pre_tokenizer(name)
    if pre_tokenizer is None:
        raise make_unsupported_error(path, PREFIX + "pre", name)
    if "merges" not in fields and name == "kimi-k2":
        raise Error(f"{path}: a kimi-k2 tokenizer without {PREFIX}merges is not supported")
    prepend_scheme = fields.get("metaspace.prepend_scheme", "never")
    if prepend_scheme != "never" and (prepend_scheme != "first" or pre_tokenizer.byte_level):
        raise make_unsupported_error(path, PREFIX + "metaspace.prepend_scheme", prepend_scheme)
    model = pre_tokenizer.build_model(
        fields["tokens"],
        fields.get("merges", []),
        normalizers=[{"type": step} for key, step in NORMALIZER_KEYS.items() if fields.get(key)],
        prepend_space=prepend_scheme == "first",
        unknown_token=unknown_token,
    )
    add_bos = bool(fields.get("add_bos_token", pre_tokenizer.add_bos))
    return model, add_bos or pre_tokenizer.requires_bos


def _collect_added_tokens(
    metadata: Mapping[str, Any], tokens: list[str], token_types: list[int]
) -> tuple[AddedToken, ...]:
    added_tokens = collect_added_tokens(
        tokens, token_types, TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED
    )
    if metadata.get(PREFIX + "pre") in MASK_LSTRIP_PRE_TOKENIZERS:
        return tuple(replace(token, lstrip=token.text == "<mask>") for token in added_tokens)
    # The architecture covers names such as "Phi 3 Mini", and the name covers Phi-3 models that
    # were converted to Llama. Phi-4 has the same architecture but byte-level BPE.
    is_phi3 = metadata.get("general.architecture") == "phi3" or PHI3_NAME.search(
        str(metadata.get("general.name"))
    )
    if not is_phi3 or metadata[PREFIX + "model"] != "llama":
        return added_tokens
    return tuple(
        replace(token, rstrip=token.text not in PHI3_UNSTRIPPED_TOKENS) for token in added_tokens
    )


def has_phi3_added_tokens(vocabulary: Vocabulary) -> bool:
    """Whether Phi-3's `rstrip` convention describes most of the vocabulary's added tokens."""
    rstrip_flags = {token.text: token.rstrip for token in vocabulary.added_tokens}
    if not rstrip_flags.keys() >= {"</s>", *PHI3_UNSTRIPPED_TOKENS}:  # llama.cpp requires these
        return False
    return 2 * sum(rstrip_flags.values()) >= len(rstrip_flags) - len(PHI3_UNSTRIPPED_TOKENS)


def write_gguf_vocabulary(
    vocabulary: Vocabulary, writer: "gguf.GGUFWriter", vocab_size: int
) -> None:
    """Write the tokenizer's metadata with exactly `vocab_size` tokens, one per embedding row."""
    if reason := _find_unsupported_feature(vocabulary, vocab_size):
        raise make_export_error(vocabulary, "GGUF", reason)
    tokens = [*vocabulary.tokens, *[""] * vocab_size][:vocab_size]
    token_types = [*vocabulary.token_types, *[TokenType.UNUSED] * vocab_size][:vocab_size]
    model = vocabulary.model
    pre_tokenizer_name = None
    if isinstance(model, BpeModel):
        pre_tokenizer_name = find_pre_tokenizer_name(model, vocabulary.add_bos)
    if isinstance(model, BpeModel) and (model.byte_level or pre_tokenizer_name):
        if pre_tokenizer_name is None:
            reason = f"no {PREFIX}pre value matches its normalizer and pre_tokenizer"
            raise make_export_error(vocabulary, "GGUF", reason)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer_name)
        writer.add_token_merges([" ".join(pair) for pair in model.iterate_merge_pairs()])
        if any(step["type"] == "NFC" for step in iterate_steps(model.normalizer)):
            writer.add_bool(PREFIX + "normalizer.nfc", True)
    else:
        scores = compute_merge_scores(vocabulary, "GGUF")
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores([*scores, *[0.0] * vocab_size][:vocab_size])
        writer.add_add_space_prefix(vocabulary.prepend_scheme != "never")
        tokens = [  # user-defined tokens are matched before spaces are escaped
            text.replace(METASPACE, " ") if token_type == TokenType.USER_DEFINED else text
            for text, token_type in zip(tokens, token_types)
        ]
    writer.add_token_list([text or f"[PAD{token_id}]" for token_id, text in enumerate(tokens)])
    writer.add_token_types([int(token_type) for token_type in token_types])
    writer.add_add_bos_token(vocabulary.add_bos)
    if vocabulary.suffix_ids:
        writer.add_add_eos_token(True)
    _write_role_ids(vocabulary, writer, vocab_size)
    _write_templates(vocabulary, writer)


def _find_unsupported_feature(vocabulary: Vocabulary, vocab_size: int) -> str | None:
    if TokenType.NORMAL in vocabulary.token_types[vocab_size:]:
        return f"it has {vocabulary.size} tokens and the model only {vocab_size}"
    if vocabulary.prefix_ids not in ((), (vocabulary.bos_id,)):
        return f"its post_processor prepends {list(vocabulary.prefix_ids)} instead of BOS"
    if vocabulary.suffix_ids not in ((), vocabulary.end_ids[:1]):
        return f"its post_processor appends {list(vocabulary.suffix_ids)} instead of EOS"
    if vocabulary.split_special_tokens:
        return "it sets split_special_tokens"
    for token in vocabulary.added_tokens:
        if token.single_word and not token.control:
            return f"the added token {token.text!r} sets single_word"
    return None


def _write_role_ids(vocabulary: Vocabulary, writer: "gguf.GGUFWriter", vocab_size: int) -> None:
    end_ids = [token_id for token_id in vocabulary.end_ids if token_id < vocab_size]
    added_token_ids = {token.text: token.id for token in vocabulary.added_tokens}
    role_ids = {
        role: added_token_ids.get(vocabulary.named_tokens.get(f"{name}_token", ""))
        for name, role in NAMED_ROLES.items()
    }
    role_ids |= {"bos": vocabulary.bos_id} | dict(zip(END_ROLES, end_ids))
    for role, token_id in role_ids.items():
        if token_id is not None and token_id < vocab_size:
            writer.add_uint32(f"{PREFIX}{role}_token_id", token_id)
    writer.add_array(END_IDS_KEY, end_ids)


def _write_templates(vocabulary: Vocabulary, writer: "gguf.GGUFWriter") -> None:
    for name, source in vocabulary.templates.items():
        try:
            source.encode()
        except (AttributeError, UnicodeError) as error:
            raise make_export_error(vocabulary, "GGUF", "its chat template is not text") from error
        writer.add_string(TEMPLATE_KEY if name == "default" else f"{TEMPLATE_KEY}.{name}", source)
    extra_names = [name for name in vocabulary.templates if name != "default"]
    writer.add_array(TEMPLATE_KEY + "s", extra_names)
