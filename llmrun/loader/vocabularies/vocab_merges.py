"""GPT-2's vocab.json and merges.txt, whose pipeline is implied by the tokenizer class."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llmrun.core.errors import Error
from llmrun.core.text_files import decode_text
from llmrun.loader.files import read_json
from llmrun.loader.vocabularies.common import make_unsupported_error, read_bytes
from llmrun.loader.vocabularies.pre_tokenizers import get_pre_tokenizer
from llmrun.loader.vocabularies.tokenizer_config import get_class_name, read_optional_json

# Tokenizer class -> (pre-tokenizer name, whether it applies NFC)
PIPELINES = {
    "GPT2": ("gpt-2", False),
    "CodeGen": ("gpt-2", False),
    "GPTNeoX": ("gpt-2", True),
    "Qwen2": ("qwen2", True),
    "Qwen3_5": ("qwen35", True),
}
END_OF_TEXT = "<|endoftext|>"


def get_default_config(directory: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tokenizer class, inferred from config.json if necessary, and its defaults."""
    class_name = get_class_name(config)
    if not class_name:
        model_config = read_optional_json(directory / "config.json")
        model_type = str(model_config.get("model_type"))
        class_name = get_class_name(model_config) or (
            "Qwen3_5" if model_type.startswith("qwen3_5")
            else "Qwen2" if model_type.startswith("qwen")
            else "GPT2"
        )  # fmt: skip
    if class_name not in PIPELINES:
        path = directory / "tokenizer_config.json"
        error = make_unsupported_error(path, "tokenizer_class", class_name + "Tokenizer")
        raise Error(f"{error} without a tokenizer.json")
    other_role = "pad_token" if class_name.startswith("Qwen") else "bos_token"
    roles = ("eos_token", "unk_token", other_role)
    return {"tokenizer_class": class_name, **dict.fromkeys(roles, END_OF_TEXT)}


def build_tokenizer_json(directory: Path, class_name: str) -> dict[str, Any]:
    """Return the tokenizer.json document that is equivalent to the two files."""
    pre_tokenizer_name, applies_nfc = PIPELINES[class_name]
    pre_tokenizer = get_pre_tokenizer(pre_tokenizer_name)
    assert pre_tokenizer is not None
    merges_path = directory / "merges.txt"
    lines = decode_text(read_bytes(merges_path), str(merges_path)).split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    # In GPT-2's pipeline ByteLevel does the splitting, so `add_prefix_space` applies only once.
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "normalizer": {"type": "NFC"} if applies_nfc else None,
        "pre_tokenizer": (
            byte_level
            if pre_tokenizer_name == "gpt-2"
            else pre_tokenizer.build_model((), ()).pre_tokenizer
        ),
        "model": {"vocab": read_json(directory / "vocab.json"), "merges": merges},
    }
