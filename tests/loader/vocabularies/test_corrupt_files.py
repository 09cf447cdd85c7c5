"""A corrupt tokenizer file either works or raises `Error`."""

import json
import random
from contextlib import suppress

import pytest

from llmrun.core.errors import Error
from llmrun.loader.vocabularies import (
    parse_gguf_vocabulary,
    read_vocabulary_directory,
    read_vocabulary_file,
)
from llmrun.tokenizer.tokenizer import Tokenizer
from tests.loader.vocabularies.builders import TEXTS, save_and_load, write_gguf_metadata

INVALID_VALUES = [None, -1, 10**12, 1.5, "x", "\ud800", [], [[]], [-1], {}, {"type": 1}, True]


def is_usable(load_vocabulary, *args):
    with suppress(Error):
        tokenizer = Tokenizer(load_vocabulary(*args))
        tokenizer.decode([*tokenizer.encode(" ".join(TEXTS), special=True), *range(300)])
        return True
    return False


def corrupt_value(value, rng):
    """Return a copy in which one value, at any depth, is invalid."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.3:
        return rng.choice(INVALID_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy = value.copy()
    copy[key] = corrupt_value(value[key], rng)
    return copy


@pytest.mark.parametrize("name", ["t.bin", "t.model", "t.json"])
@pytest.mark.parametrize("data", [None, b"", b"\xff" * 99, b"version https://git-lfs.github.com/"])
def test_error_names_invalid_file(tmp_path, name, data):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(Error, match=name):
        read_vocabulary_file(tmp_path / name)


@pytest.mark.parametrize("name", ["tok512.bin", "tok512.model"])
def test_corrupt_bytes(samples, tmp_path, name):
    rng = random.Random(0)
    outcomes = set()
    for _ in range(150):
        data = bytearray((samples / name).read_bytes())
        offset = rng.randrange(len(data))
        data[offset : rng.choice([offset + 1, offset + 1, len(data)])] = rng.randbytes(1)
        (tmp_path / name).write_bytes(data)
        outcomes.add(is_usable(read_vocabulary_file, tmp_path / name))
    assert outcomes == {True, False}


def test_corrupt_values(tmp_path):
    added_tokens = {"2": {"content": "</s>", "special": True}}
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "legacy": True,
        "bos_token": "<s>",
        "eos_token": added_tokens["2"],
        "extra_special_tokens": ["<unk>"],
        "added_tokens_decoder": added_tokens,
    }
    vocabulary = save_and_load(tmp_path, tokenizer_config=config, config={"eos_token_id": [2]})
    metadata = {
        key: value.tolist() if hasattr(value, "tolist") else value
        for key, value in write_gguf_metadata(vocabulary, tmp_path).items()
    }
    paths = sorted(tmp_path.glob("*.json"))
    rng = random.Random(0)
    outcomes = set()
    for _ in range(500):
        key = rng.choice(list(metadata))
        corrupt_metadata = metadata | {key: corrupt_value(metadata[key], rng)}
        outcomes.add(is_usable(parse_gguf_vocabulary, corrupt_metadata, tmp_path))
        path = rng.choice(paths)
        original = path.read_bytes()
        path.write_text(json.dumps(corrupt_value(json.loads(original), rng)))
        outcomes.add(is_usable(read_vocabulary_directory, tmp_path))
        path.write_bytes(original)
    assert outcomes == {True, False}
