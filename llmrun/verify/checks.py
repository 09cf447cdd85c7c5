"""The result of one check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from llmrun.core.errors import Error

type Status = Literal["passed", "failed", "skipped", "simulated"]  # simulated: on no real device


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str


class MismatchError(Error):
    """Fails the running check. The message locates the first difference."""


class SkipCheck(Exception):
    """Skips the running check. The message gives the reason."""


def run_check(name: str, check: Callable[[], str]) -> Check:
    """`check` returns a description of what it verified, or raises."""
    try:
        return Check(name, "passed", check())
    except SkipCheck as reason:
        return Check(name, "skipped", str(reason))
    except Error as error:  # a `MismatchError`, or the engine rejecting non-finite logits
        return Check(name, "failed", str(error))
