"""The command-line interface. `app.py` registers the commands.

Commands import slow modules inside their functions, so that `--help` and usage errors are fast.
"""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from llmrun.cli.output import prepare_streams, print_diagnostic
from llmrun.core.errors import Error
from llmrun.core.interrupts import allow_interrupts

EXIT_FAILURE, EXIT_INTERRUPTED = 1, 130


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit with its exit code. Only a bug in llmrun prints a traceback."""
    try:
        with allow_interrupts():
            atexit.register(gc.freeze)  # Skips a GC pass over numba's objects at exit.
            prepare_streams()
            from llmrun.cli.app import app

            app(arguments, prog_name="llmrun")
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except MemoryError:
        _exit_with_error("out of memory")
    except (Error, OSError) as error:
        _exit_with_error(str(error))


def _exit_with_error(message: str) -> NoReturn:
    with suppress(OSError):
        print_diagnostic(f"error: {message}")
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Otherwise the interpreter retries at exit and prints a traceback.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(EXIT_FAILURE)
