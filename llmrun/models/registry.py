"""The architecture registry. Each module of this package registers its own classes."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache

from llmrun.models.architecture import Architecture

_ARCHITECTURES: dict[str, Architecture] = {}


def register_architecture[T: Architecture](cls: type[T]) -> type[T]:
    if cls.name in _ARCHITECTURES:
        raise ValueError(f"{cls.__name__}.name must be unique, got {cls.name!r}")
    _ARCHITECTURES[cls.name] = cls()
    return cls


@cache
def get_architectures() -> Mapping[str, Architecture]:
    package = importlib.import_module("llmrun.models")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return _ARCHITECTURES


def get_architecture(name: str) -> Architecture:
    return get_architectures()[name]
