"""Incremental rendering of streamed Markdown on a terminal.

A top-level block (paragraph, list, code) is committed to the scrollback when the next one starts.
Until then a live preview shows at most one screen of it, because scrollback cannot be redrawn.
"""

import re
import time
from collections.abc import Iterable
from itertools import pairwise

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import Markdown, TableElement
from rich.segment import Segment, SegmentLines
from rich.table import Table

from llmrun.core.terminal import strip_control_characters

RENDER_TIME_FRACTION = 0.03  # Rendering blocks decoding.
MIN_REFRESH_SECONDS, MAX_REFRESH_SECONDS = 0.04, 0.5

# rich hides HTML, images and link definitions, so parse them as plain text.
_PARSER = MarkdownIt().enable(["strikethrough", "table"])
_PARSER.disable(["html_block", "html_inline", "image", "reference"])

Lines = list[list[Segment]]


def show_markdown(chunks: Iterable[str], console: Console, style: str = "none") -> None:
    """Render `chunks` as they arrive. All received text is printed even if iteration raises."""
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        renderer, next_refresh_time = _StreamRenderer(live, style), 0.0
        try:
            for chunk in chunks:
                renderer.pending_text += strip_control_characters(chunk)
                if time.monotonic() >= next_refresh_time:
                    start_time = time.thread_time()
                    renderer.refresh_preview()
                    interval = (time.thread_time() - start_time) / RENDER_TIME_FRACTION
                    interval = min(max(interval, MIN_REFRESH_SECONDS), MAX_REFRESH_SECONDS)
                    next_refresh_time = time.monotonic() + interval
        finally:
            renderer.commit_pending_text()


class _StreamRenderer:
    def __init__(self, live: Live, style: str) -> None:
        self._live, self._console, self._style = live, live.console, style
        self.pending_text = ""  # not yet committed to the scrollback
        self._separator: Lines = []  # a blank line, after the first block

    def refresh_preview(self) -> None:
        # Parse complete lines only: "2" starts a paragraph, but "2." continues a list.
        complete_lines = self.pending_text.rpartition("\n")[0]
        self._commit_blocks(_split_blocks(complete_lines)[:-1])
        width, height = self._console.size
        preview = self._render_lines(_truncate_preview(self.pending_text, width, height))
        self._live.update(SegmentLines(preview[-max(height - 2, 1) :], True), refresh=True)

    def commit_pending_text(self) -> None:
        self._commit_blocks(_split_blocks(self.pending_text))

    def _commit_blocks(self, blocks: list[str]) -> None:
        for block in blocks:
            lines = self._render_lines(block)
            self.pending_text = self.pending_text[len(block) :]
            self._live.update("")
            if lines:
                self._console.print(SegmentLines(lines, new_lines=True), end="")
                self._separator = [[]]

    def _render_lines(self, text: str) -> Lines:
        lines = self._console.render_lines(_Markdown(text, self._style), pad=False)
        for line in lines:  # Trailing padding wraps on resize and is copied with code.
            while line and not line[-1].text.strip():
                line.pop()
        nonempty_indices = [index for index, line in enumerate(lines) if line]
        if not nonempty_indices:
            return []
        return self._separator + lines[nonempty_indices[0] : nonempty_indices[-1] + 1]


class _WrappingTable(TableElement):
    """Folds long words, which rich's `TableElement` truncates."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for part in super().__rich_console__(console, options):
            for column in part.columns if isinstance(part, Table) else ():
                column.overflow = "fold"
            yield part


class _Markdown(Markdown):
    elements = Markdown.elements | {"table_open": _WrappingTable}

    def __init__(self, text: str, style: str) -> None:
        super().__init__("", code_theme="ansi_dark", hyperlinks=False, style=style)
        self.parsed = _PARSER.parse(text)
        for token in (child for block in self.parsed for child in block.children or ()):
            if token.type == "softbreak":  # Preserve single newlines, as in verse.
                token.type = "hardbreak"


def _split_blocks(text: str) -> list[str]:
    """Split `text` at the start of each top-level block."""
    lines = re.split(r"(?<=\n)", text)
    starts = [token.map[0] for token in _PARSER.parse(text) if token.map and not token.level]
    return ["".join(lines[start:end]) for start, end in pairwise([0, *starts[1:], len(lines)])]


def _truncate_preview(text: str, width: int, height: int) -> str:
    """Keep the last screen of `text`, and its first two lines, which determine the block type."""
    lines = text.split("\n")
    return "\n".join(line[-width * height :] for line in lines[:2] + lines[2:][-height:])
