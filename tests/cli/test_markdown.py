"""Streamed Markdown, checked on a terminal emulator."""

import io
import random

import pyte
import pytest
from rich.console import Console

from llmrun.cli.chat import markdown

WIDTH, HEIGHT = 40, 8
BLOCKS = [
    "# Title",
    "Some **bold** words, and enough others to need a second line.\n#hashtag",
    "\n\n".join(f"{n}. item" for n in range(1, 13)),
    "```python\n" + "".join(f"x = {n}\n\n" for n in range(12)) + "```",
    "| a | b |\n| - | - |\n" + "\n".join(f"| {n} | {'w' * n} |" for n in range(12)),
    "> quoted\n> twice",
    "word " * 90,
    "Heading\n---",
]


@pytest.fixture(autouse=True)
def refresh_on_every_chunk(monkeypatch):
    monkeypatch.setattr(markdown, "MAX_REFRESH_SECONDS", 0)


def render_ansi(chunks):
    file = io.StringIO()
    console = Console(file=file, force_terminal=True, width=WIDTH, height=HEIGHT, _environ={})
    markdown.show_markdown(chunks, console)
    return file.getvalue()


def render_screen(chunks):
    """Return the scrollback followed by the visible lines."""
    screen = pyte.HistoryScreen(WIDTH, HEIGHT, history=10_000)
    pyte.Stream(screen).feed(render_ansi(chunks).replace("\n", "\r\n"))
    rows = [*screen.history.top, *(screen.buffer[y] for y in range(HEIGHT))]
    return "\n".join("".join(row[x].data for x in range(WIDTH)).rstrip() for row in rows).rstrip()


@pytest.mark.parametrize("seed", range(3))
def test_chunked_rendering_equals_whole_text_rendering(seed):
    rng = random.Random(seed)
    text = "\n\n".join(rng.sample(BLOCKS, len(BLOCKS)))
    offsets = sorted(rng.sample(range(len(text)), 60))
    streamed = render_screen(text[start:end] for start, end in zip([0, *offsets], [*offsets, None]))
    assert streamed == render_screen([text])
    assert (streamed.count("item"), streamed.count("x ="), streamed.count("word")) == (12, 12, 91)


def test_list_continues_when_item_number_is_a_separate_chunk():
    assert render_screen(["1. a\n\n", "1", ". b\n"]).split() == ["1", "a", "2", "b"]


@pytest.mark.parametrize(
    "text", ["List<int> and <b>", "<div>\nhi\n</div>", "[1]: http://a.b", "[red]x[/red] :smile:"]
)
def test_html_references_and_rich_markup_render_literally(text):
    assert render_screen([text]) == text


def test_long_word_in_table_is_not_truncated():
    assert render_screen([f"| a | b |\n|-|-|\n| {'q' * 60} | c |"]).count("q") == 60


def test_escape_sequences_are_stripped():
    raw = render_ansi(["\x1b", "]0;t\x07 &#27;]0;t&#7; &#155;2J [a](http://b.c)"])
    assert not [code for code in ("\x1b]", "\x07", "\x9b") if code in raw]


def test_output_size_is_linear_in_block_length():
    small, large = (len(render_ansi(["```\n", *["line\n" * 5] * count])) for count in (10, 100))
    assert large < 12 * small
