"""The options of a backend. This is cheap to import, so that an invalid flag fails at once."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from llmrun.core.errors import Error

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BACKENDS = ("sequential", "batched", "threaded", "mpi", "cuda")
SPLITS, REDUCTIONS = ("rows", "columns"), ("ordered", "native")
ISAS = ("avx512-vnni", "avx-vnni", "avx2", "neon-dot", "portable")
MAX_THREADS = 1024
DEFAULT_BATCH_TOKENS, MAX_BATCH_TOKENS = 258, 16384  # the default is 43 tiles of six rows


@dataclass(frozen=True)
class BackendConfig:
    """Only `split` can change the logits."""

    backend: str = "threaded"
    threads: int | None = None  # None: one for each available core
    isa: str | None = None  # None: the best that this CPU has
    split: str = "rows"  # these three apply only to mpi
    shares: tuple[float, ...] | None = None  # one for each rank. None: all equal
    reduce: str = "ordered"
    max_batch_tokens: int = 0  # the row limit of a step. 0 derives it from the graph

    def __post_init__(self) -> None:
        require_choice("backend", self.backend, BACKENDS)
        require_choice("split", self.split, SPLITS)
        require_choice("reduce", self.reduce, REDUCTIONS)
        if self.backend != "mpi" and (self.shares or self.split != "rows"):
            raise Error("split and shares need the mpi backend")
        if self.reduce != "ordered" and self.split != "columns":
            raise Error("reduce needs the split by columns: the split by rows has no reduction")
        require_integer("max_batch_tokens", self.max_batch_tokens, 0, MAX_BATCH_TOKENS)
        if self.isa is not None:
            require_choice("isa", self.isa, ISAS)
        if self.threads is not None:
            require_integer("threads", self.threads, 1, MAX_THREADS)


def parse_shares(value: str | Iterable[float] | None) -> tuple[float, ...] | None:
    """Parse "3,1" or (3, 1)."""
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        shares = tuple(map(float, value.split(",") if isinstance(value, str) else value))
        if any(shares) and all(0 <= share < float("inf") for share in shares):
            return shares
    raise Error(f"shares must be numbers such as 3,1, none negative and not all 0, not {value!r}")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise Error(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def require_integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> None:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or value < minimum or (maximum is not None and value > maximum):
        bounds = f"{minimum} or more" if maximum is None else f"from {minimum} to {maximum}"
        raise Error(f"{name} must be an integer, {bounds}, not {value!r}")
