"""Results go to stdout and diagnostics to stderr. Text is never interpreted as rich markup."""

import io
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmrun.core.errors import Error
from llmrun.core.terminal import strip_control_characters

if TYPE_CHECKING:
    from rich.console import Console


def prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The parent process closed it.
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def write_stdout(text: str) -> None:
    """Write to stdout and flush. Control characters are removed only if stdout is a terminal."""
    try:
        print(strip_control_characters(text) if sys.stdout.isatty() else text, end="", flush=True)
    except BrokenPipeError:
        raise  # typer exits silently on EPIPE.
    except OSError as error:
        raise Error(f"cannot write the output: {error.strerror}") from None


def write_json(value: Any) -> None:
    write_stdout(json.dumps(value, ensure_ascii=False) + "\n")


def print_diagnostic(text: str, end: str = "\n") -> None:
    """Write a diagnostic line to stderr, without control characters."""
    print(strip_control_characters(text), end=end, file=sys.stderr, flush=True)


def create_console(*, stderr: bool = False) -> "Console":
    """Create a rich console. Pass untrusted text through `strip_control_characters` first."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
