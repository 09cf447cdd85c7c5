"""Readers and writers that convert between tokenizer files and `Vocabulary`."""

from pathlib import Path

from llmrun.core.vocabulary import Vocabulary
from llmrun.loader.vocabularies.gguf_keys import parse_gguf_vocabulary, write_gguf_vocabulary
from llmrun.loader.vocabularies.huggingface import (
    read_configured_tokenizer_json,
    read_vocabulary_directory,
)
from llmrun.loader.vocabularies.sentencepiece_model import read_sentencepiece_model
from llmrun.loader.vocabularies.tokenizer_bin import read_tokenizer_bin, serialize_tokenizer_bin

__all__ = [
    "parse_gguf_vocabulary",
    "read_vocabulary_directory",
    "read_vocabulary_file",
    "serialize_tokenizer_bin",
    "write_gguf_vocabulary",
]


def read_vocabulary_file(path: Path) -> Vocabulary:
    """Read a tokenizer.json, a SentencePiece .model or, for other suffixes, a tokenizer.bin."""
    readers = {".json": read_configured_tokenizer_json, ".model": read_sentencepiece_model}
    return readers.get(path.suffix.lower(), read_tokenizer_bin)(path)
