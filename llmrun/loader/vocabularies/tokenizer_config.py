"""The tokenizer_config.json keys that modify the tokenizer.json pipeline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llmrun.core.errors import Error
from llmrun.core.vocabulary import METASPACE
from llmrun.loader.files import read_json
from llmrun.loader.vocabularies.common import iterate_steps, make_unsupported_error
from llmrun.loader.vocabularies.pre_tokenizers import TEKKEN_PATTERN, make_split_step

# The classes whose pipelines transformers rebuilds from `add_prefix_space` and `legacy`.
GPT2_CLASSES = ("GPT2", "GPTNeoX", "CodeGen")
BYTE_LEVEL_CLASSES = (*GPT2_CLASSES, "Qwen2", "Qwen3_5")
METASPACE_CLASSES = ("Llama", "CodeLlama")
MISTRAL_MODEL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
BPE_CLEANUP_KEY = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_tokenizer_config(directory: Path) -> dict[str, Any]:
    path = directory / "tokenizer_config.json"
    config = read_optional_json(path)
    if "added_tokens_decoder" not in config:  # the layout before transformers 4.34
        config |= read_optional_json(directory / "special_tokens_map.json")
    if config.get("clean_up_tokenization_spaces") and config.get(BPE_CLEANUP_KEY):
        raise make_unsupported_error(path, BPE_CLEANUP_KEY, config[BPE_CLEANUP_KEY])
    if config.get("fast_tokenizer_files"):
        raise make_unsupported_error(path, "fast_tokenizer_files", config["fast_tokenizer_files"])
    if config.get("do_lower_case") and not (directory / "tokenizer.json").exists():
        raise Error(f"{path}: do_lower_case = True is supported only through a tokenizer.json")
    return config


def get_class_name(config: Mapping[str, Any]) -> str:
    """Return `tokenizer_class` without its suffix: "Llama" for "LlamaTokenizerFast"."""
    return str(config.get("tokenizer_class") or "").removesuffix("Fast").removesuffix("Tokenizer")


def override_pipeline(
    document: Mapping[str, Any], config: Mapping[str, Any], directory: Path
) -> dict[str, Any]:
    """Return the tokenizer.json `document` with the overrides in `config` applied."""
    normalizers = list(iterate_steps(document.get("normalizer")))
    pre_tokenizers = list(iterate_steps(document.get("pre_tokenizer")))
    decoders = list(iterate_steps(document.get("decoder")))
    class_name, add_prefix_space = get_class_name(config), config.get("add_prefix_space")

    if any(step["type"] == "ByteLevel" for step in pre_tokenizers):
        if class_name in BYTE_LEVEL_CLASSES and add_prefix_space is not None:
            override: dict[str, Any] = {"add_prefix_space": bool(add_prefix_space)}
            if add_prefix_space and class_name in GPT2_CLASSES:
                # As in transformers. After another split, each piece would get its own space.
                pre_tokenizers = [{"type": "ByteLevel", "trim_offsets": True}]
            pre_tokenizers = _update_steps(pre_tokenizers, "ByteLevel", override)
        if config.get("fix_mistral_regex") and pre_tokenizers[0]["type"] == "Split":
            model_type = read_optional_json(directory / "config.json").get("model_type")
            if model_type in MISTRAL_MODEL_TYPES:
                pre_tokenizers[0] = make_split_step(TEKKEN_PATTERN)
    elif class_name in METASPACE_CLASSES:
        prepend_step = {"type": "Prepend", "prepend": METASPACE}
        has_metaspace = any(step["type"] == "Metaspace" for step in pre_tokenizers)
        has_prefix = prepend_step in normalizers or any(
            step["type"] == "Metaspace" and step.get("prepend_scheme") != "never"
            for step in pre_tokenizers
        )
        prepend_scheme = "always" if config.get("legacy") else "first"
        if add_prefix_space is False:
            normalizers = [step for step in normalizers if step != prepend_step]
            override = {"prepend_scheme": "never"}
            pre_tokenizers = _update_steps(pre_tokenizers, "Metaspace", override)
            decoders = _update_steps(decoders, "Metaspace", override)
            decoders = _update_steps(decoders, "Strip", {"start": 0})
        elif add_prefix_space and not has_prefix:
            metaspace = {"replacement": METASPACE, "prepend_scheme": prepend_scheme, "split": False}
            pre_tokenizers = [{"type": "Metaspace", **metaspace}]
            decoders = []  # without a decoder, decoding inverts the prefix
        elif has_metaspace and has_prefix and config.get("legacy") is not None:
            override = {"prepend_scheme": prepend_scheme}
            pre_tokenizers = _update_steps(pre_tokenizers, "Metaspace", override)

    return {
        **document,
        "normalizer": _make_sequence("normalizers", normalizers),
        "pre_tokenizer": _make_sequence("pretokenizers", pre_tokenizers),
        "decoder": _make_sequence("decoders", decoders),
    }


def _update_steps(
    steps: list[Mapping[str, Any]], step_type: str, values: Mapping[str, Any]
) -> list[Mapping[str, Any]]:
    return [{**step, **values} if step["type"] == step_type else step for step in steps]


def _make_sequence(key: str, steps: list[Mapping[str, Any]]) -> dict[str, Any] | None:
    return {"type": "Sequence", key: steps} if steps else None
