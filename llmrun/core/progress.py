"""The callback through which long operations report progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with (stage, done, total), from any thread. `done == total` ends the stage."""


def ignore_progress(stage: str, done: int, total: int) -> None:
    """The no-op `Progress` callback."""
