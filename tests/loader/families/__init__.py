"""What the shared tests need to know about each family: a module that defines `FAMILY`."""

import importlib
import pkgutil
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """Keys that the dense decoders' tables classify need not be repeated, unless they differ.

    GGUF keys omit the architecture's prefix.
    """

    fixtures: Collection[str]
    llama_cpp_sources: Collection[str]  # the stems of its files in src/models
    rejected_config_keys: Collection[tuple] = ()  # (fixture, key, rejected value, neutral value)
    config_keys_checked_against_shapes: Collection[str] = ()
    config_keys_without_effect: Collection[str] = ()
    rejected_gguf_keys: Collection[tuple] = ()  # (fixture, key, rejected value, neutral value)
    applied_gguf_keys: Collection[tuple] = ()  # (fixture, key, a value that changes the config)
    gguf_keys_checked_against_shapes: Collection[str] = ()
    gguf_keys_without_effect: Collection[str] = ()
    # The GGUF tensors that only one of llmrun and the converter writes, without "blk.N.".
    differing_gguf_tensors: Collection[str] = ()


def load_families():
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return {name: importlib.import_module(f"{__name__}.{name}").FAMILY for name in names}
