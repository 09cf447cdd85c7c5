"""Printing of a streamed reply: content to stdout and reasoning to stderr."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING

from llmrun.cli.output import print_diagnostic, write_stdout

if TYPE_CHECKING:
    from llmrun.api import Piece


def iterate_sections(pieces: Iterable["Piece"]) -> Iterator[tuple[bool, Iterator[str]]]:
    """Yield (is_reasoning, text chunks) for each contiguous run of reasoning or of content."""
    chunks = (
        (is_reasoning, text)
        for piece in pieces
        for is_reasoning, text in ((True, piece.reasoning), (False, piece.content))
        if text
    )
    for is_reasoning, section in groupby(chunks, itemgetter(0)):
        yield is_reasoning, map(itemgetter(1), section)


def print_plain_reply(pieces: Iterable["Piece"]) -> None:
    """Print each chunk as it arrives. The caller terminates the content with a newline."""
    for is_reasoning, chunks in iterate_sections(pieces):
        for chunk in chunks:
            if is_reasoning:
                print_diagnostic(chunk, end="")
            else:
                write_stdout(chunk)
        if is_reasoning:
            print_diagnostic("")
