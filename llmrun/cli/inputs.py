"""Reading of text files and stdin. The file name `-` means stdin."""

import io
import json
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from select import select
from typing import Any, cast

from llmrun.cli.mpi_ranks import has_mpi_launcher
from llmrun.cli.output import print_diagnostic
from llmrun.core.errors import Error
from llmrun.core.sizes import format_size
from llmrun.core.text_files import decode_text, iterate_text_lines

STDIN = "-"
MAX_BYTES = 256_000_000
STDIN_IDLE_SECONDS = 2.0
_CHUNK_BYTES = 1 << 20


def get_source_name(file: str) -> str:
    return "stdin" if file == STDIN else file


def is_stdin(file: str | None) -> bool:
    """Whether `file` is `-` or another name of stdin, such as /dev/stdin."""
    if file is None or file == STDIN:
        return file == STDIN
    try:
        return os.path.samestat(Path(file).stat(), os.fstat(sys.stdin.fileno()))
    except OSError:
        return False


def read_text(file: str) -> str:
    """Read and decode a whole file of at most `MAX_BYTES`."""
    try:
        if file == STDIN:
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with Path(file).open("rb") as binary_file:
                data = binary_file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Error(f"cannot read {get_source_name(file)}: {error.strerror}") from None
    return _decode_bounded(data, get_source_name(file))


def read_redirected_stdin() -> str:
    """Read stdin if it is a pipe, socket or regular file. Returns "" for a terminal or device."""
    try:
        descriptor = sys.stdin.fileno()
    except io.UnsupportedOperation:
        return ""
    status = os.fstat(descriptor)
    if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
        return _decode_bounded(_read_pipe(descriptor), "stdin")
    if not stat.S_ISREG(status.st_mode):
        return ""
    offset = os.lseek(descriptor, 0, os.SEEK_CUR)
    if 0 < offset < status.st_size:  # As in `while read line; do llmrun ...; done < file`.
        print_diagnostic(
            "note: ignoring stdin, a file that another process is reading; -f - reads the rest"
        )
    return "" if offset else read_text(STDIN)


def iterate_stdin_lines() -> Iterator[str]:
    """Yield each line as soon as it arrives, so that another process can drive a chat."""
    return iterate_text_lines(cast(io.BufferedReader, sys.stdin.buffer), "stdin", MAX_BYTES)


def parse_json(text: str, source: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{source} is not valid JSON: {error}") from None


def _read_pipe(descriptor: int) -> bytes:
    """Read until EOF. An idle pipe may have a slow writer, so it is reported but not abandoned."""
    data = bytearray()
    timeout: float | None = STDIN_IDLE_SECONDS
    while len(data) <= MAX_BYTES:
        if select([descriptor], [], [], timeout)[0]:
            if not (chunk := os.read(descriptor, _CHUNK_BYTES)):
                break
            data += chunk
        elif not data and has_mpi_launcher():  # mpiexec relays even a terminal through a pipe.
            print_diagnostic(
                "note: ignoring stdin, which is idle; -f - waits for it, and --no-stdin does not"
            )
            break
        else:
            print_diagnostic("note: waiting for stdin to close; --no-stdin ignores it")
            timeout = None
    return bytes(data)


def _decode_bounded(data: bytes, source: str) -> str:
    if len(data) > MAX_BYTES:
        raise Error(f"{source} is larger than the limit of {format_size(MAX_BYTES)}")
    return decode_text(data, source)
