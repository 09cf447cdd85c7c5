"""Typed, validated access to the keys of a JSON config or a GGUF header."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from llmrun.core.errors import Error
from llmrun.core.rope_scaling import round_to_float32

_MAX_INT = 2**31 - 1


@dataclass(frozen=True)
class MetadataReader:
    """A null value counts as missing. A missing key without a default is an error."""

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""  # prepended to every key

    def with_prefix(self, prefix: str) -> "MetadataReader":
        return replace(self, prefix=self.prefix + prefix)

    def with_overrides(self, overrides: Mapping[str, Any]) -> "MetadataReader":
        """Replace values, for example to present a key under the name that a parser reads."""
        prefixed = {self.prefix + key: value for key, value in overrides.items()}
        return replace(self, values={**self.values, **prefixed})

    def find_key(self, *aliases: str) -> str:
        """Return the first of `aliases` that has a value, or else the first."""
        return next(filter(self.has, aliases), aliases[0])

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(self.prefix + key)
        if isinstance(value, np.ndarray):
            return value.tolist()
        return default if value is None else value

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def get_int(
        self, key: str, default: int | None = None, *, min_value: int = 1, max_value: int = _MAX_INT
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or not min_value <= value <= max_value:
            raise self.make_value_error(key, f"an integer from {min_value} to {max_value:,}")
        return value

    def get_layer_ints(
        self, key: str, layer_count: int, default: int | None = None
    ) -> tuple[int, ...]:
        """Read a list with a non-negative integer for each layer, or one for all layers."""
        if type(values := self.get(key)) is not list:
            return (self.get_int(key, default, min_value=0),) * layer_count
        is_valid = all(type(value) is int and 0 <= value <= _MAX_INT for value in values)
        if not is_valid or len(values) != layer_count:
            raise self.make_value_error(key, f"a list of {layer_count} non-negative integers")
        return tuple(values)

    def get_float(self, key: str, default: float | None = None) -> float:
        """Return a positive value, rounded to float32."""
        value = self.get(key, default)
        if not _is_positive(value):
            raise self.make_value_error(key, "a positive number")
        return round_to_float32(value)

    def get_optional_float(self, key: str) -> float | None:
        """Return None if the key is missing or 0."""
        return self.get_float(key) if self.get(key) else None

    def get_floats(self, key: str, length: int) -> tuple[float, ...]:
        values = self.get(key)
        if not (type(values) is list and len(values) == length and all(map(_is_positive, values))):
            raise self.make_value_error(key, f"a list of {length} positive numbers")
        return tuple(map(round_to_float32, values))

    def get_list(self, key: str, item_type: type) -> list[Any]:
        values = self.get(key, [])
        if type(values) is not list or any(type(value) is not item_type for value in values):
            raise self.make_value_error(key, f"a list of {item_type.__name__} values")
        return values

    def get_bool(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if type(value) is not bool:
            raise self.make_value_error(key, "true or false")
        return value

    def get_choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.get(key, default)
        if type(value) is not str:
            raise self.make_value_error(key, "a string")
        if value not in choices:
            raise Error(f"{self.make_unsupported_error(key)} (only {', '.join(choices)})")
        return value

    def get_object(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if type(value) is not dict:
            raise self.make_value_error(key, "an object")
        return value

    def require_value(self, key: str, *supported_values: Any) -> None:
        """Reject `key` unless it is missing or has one of `supported_values`."""
        if self.has(key) and self.get(key) not in supported_values:
            raise self.make_unsupported_error(key)

    def require_values(
        self, supported_values_by_key: Mapping[str, tuple[Any, ...]], skip: Collection[str] = ()
    ) -> None:
        for key, supported_values in supported_values_by_key.items():
            if key not in skip:
                self.require_value(key, *supported_values)

    def make_unsupported_error(self, key: str) -> Error:
        value = reprlib.repr(self.get(key))
        return Error(f"{self.path}: {self.prefix}{key} = {value} is not supported")

    def make_value_error(self, key: str, expected: str) -> Error:
        actual = reprlib.repr(self.get(key)) if self.has(key) else "missing"
        return Error(f"{self.path}: {self.prefix}{key} must be {expected}, but is {actual}")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 < value < 1e31  # Gemma 4 has factors of 1e30
