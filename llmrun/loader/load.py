"""Resolving a model name or path, and opening it with the reader for its format."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from llmrun.core.checkpoint import Checkpoint
from llmrun.core.config import MAX_CONTEXT
from llmrun.core.errors import Error
from llmrun.core.progress import Progress, ignore_progress
from llmrun.core.vocabulary import Vocabulary
from llmrun.loader import gguf_container, hub
from llmrun.loader.files import DataFile
from llmrun.loader.gguf_model import open_gguf
from llmrun.loader.huggingface import open_hf_directory
from llmrun.loader.llama2c import open_llama2c
from llmrun.loader.model_files import ModelFiles
from llmrun.loader.random_weights import open_random_model
from llmrun.loader.vocabularies import read_vocabulary_file

FormatReader = Callable[[Path, int | None], ModelFiles]

MAX_PADDING_ROWS = 1024  # embedding rows beyond the last token of an external tokenizer
MAX_EXTRA_TOKENS = 16  # tokens beyond the last row: Gemma 3's text models keep an image token


def open_model(
    name: str | os.PathLike[str],
    *,
    context: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    random_weights: bool = False,
    progress: Progress = ignore_progress,
) -> ModelFiles:
    """Read and validate a model's headers. `name` is a path or a hub repository."""
    if context is not None and not 1 <= context <= MAX_CONTEXT:
        raise Error(f"context must be from 1 to {MAX_CONTEXT:,} tokens, not {context:,}")
    tokenizer_path = None if tokenizer is None else _resolve_path(tokenizer)
    try:
        is_local = random_weights or not isinstance(name, str) or _is_path(name)
        path = _resolve_path(name) if is_local else hub.fetch_model(str(name), progress)
        if random_weights and path.is_dir():
            path /= "config.json"
        reader = open_random_model if random_weights else _select_reader(path)
        files = reader(path, context)
    except OSError as error:
        raise Error(f"cannot read {error.filename or name}: {error.strerror}") from None
    if not is_local:
        files = replace(files, name=str(name))

    max_context = files.checkpoint.config.max_context
    if context and context > max_context and not random_weights:
        raise Error(f"context = {context:,} exceeds the maximum of {files.name}, {max_context:,}")

    load_vocabulary = cache(partial(_load_vocabulary, files, tokenizer_path, reader))
    origin = partial(_open_checkpoint, name=name, context=context, random_weights=random_weights)
    checkpoint = replace(files.checkpoint, origin=origin)
    return replace(files, checkpoint=checkpoint, load_vocabulary=load_vocabulary)


def _open_checkpoint(**kwargs: Any) -> Checkpoint:
    return open_model(**kwargs).checkpoint


def _is_path(name: str) -> bool:
    return (
        name.startswith((".", "/", "~"))
        or name.endswith((".bin", ".gguf", ".json"))
        or os.path.lexists(name.partition("/")[0])
    )


def _resolve_path(name: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises on an unknown user)
    if not os.path.exists(path):  # noqa: PTH110 (pathlib raises on a name that is too long)
        raise Error(f"{path}: no such file or directory")
    return path


def _select_reader(path: Path) -> FormatReader:
    if path.is_dir():
        return open_hf_directory
    first_bytes = DataFile(path).first_bytes
    if first_bytes.startswith(gguf_container.MAGIC) or path.suffix == ".gguf":
        return open_gguf
    if path.suffix == ".json":
        raise Error(f"{path} has no weights: pass its directory, or use random weights")
    if path.suffix == ".safetensors":
        directory = path.absolute().parent
        raise Error(f"{path} is only a part of a model: pass its directory, {directory}")
    if first_bytes.startswith(b"PK\x03\x04"):
        raise Error(f"{path} is a zip or PyTorch file; use safetensors, GGUF or a llama2.c export")
    return open_llama2c


def _load_vocabulary(
    files: ModelFiles, tokenizer_path: Path | None, reader: FormatReader
) -> Vocabulary | None:
    """Load the tokenizer, and check its size against the embedding's."""
    vocabulary = read_vocabulary_file(tokenizer_path) if tokenizer_path else files.load_vocabulary()
    if vocabulary is None:
        return None
    row_count = files.checkpoint.config.vocab_size
    if reader is open_llama2c:
        min_size, max_size = row_count, row_count
    elif tokenizer_path and reader is not open_random_model:
        min_size, max_size = row_count - MAX_PADDING_ROWS, row_count + MAX_EXTRA_TOKENS
    else:
        min_size, max_size = 1, row_count + MAX_EXTRA_TOKENS
    if not min_size <= vocabulary.size <= max_size:
        raise Error(
            f"{vocabulary.source} has {vocabulary.size} tokens, "
            f"but {files.name} has {row_count}; it belongs to another model"
        )
    return vocabulary
