"""Formatting and parsing of byte counts with SI and binary prefixes."""

import re

from llmrun.core.errors import Error

_PREFIXES = "kmgt"


def format_size(size: float) -> str:
    power = sum(size >= 1000**n for n in range(1, len(_PREFIXES) + 1))
    return f"{size / 1000**power:.{1 if power else 0}f} {('', 'k', 'M', 'G', 'T')[power]}B"


def parse_size(text: str) -> int:
    """Return a byte count. "512MB" and "2G" use powers of 1000, and "2GiB" powers of 1024."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise Error(f"{text!r} is not a size; expected a value such as 512MB or 2GiB")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)
