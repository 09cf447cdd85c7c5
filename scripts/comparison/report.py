"""The results of a comparison as a Markdown table and as a chart."""

import json
import sys
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from statistics import median

COLORS = {
    "llmrun": "#d9480f", "llama.cpp": "#adb5bd", "ik_llama.cpp": "#495057",
    "OpenVINO GenAI": "#4c8bc9", "runq.c": "#5c940d", "llmrun, 1 thread": "#f2b28d",
}  # fmt: skip
_LABEL_WIDTH, _MAX_BAR_WIDTH, _WIDTH, _BAR_HEIGHT = 290, 330, 760, 12  # pixels


@dataclass
class Row:
    """Its fields are the keys of a --json file."""

    model: str
    work: str
    threads: int
    rates: dict[str, list[float]] = field(default_factory=dict)  # by engine, for each round
    shares: list[float] = field(default_factory=list)  # llmrun's, of the roofline

    @property
    def key(self) -> tuple[str, str, int]:
        return self.model, self.work, self.threads

    def get_max_rates(self) -> dict[str, float]:
        """Return each engine's fastest round, since host load can only lower a rate."""
        return {name: max(self.rates[name]) for name in COLORS if name in self.rates}


def read_rows(path: Path) -> list[Row]:
    try:
        return [Row(**row) for row in json.loads(path.read_bytes())]
    except (ValueError, TypeError) as error:
        sys.exit(f"{path} is not a results file: {error}")


def _list_engines(rows: list[Row]) -> list[str]:
    return [name for name in COLORS if any(name in row.rates for row in rows)]


def _format_rate(rate: float) -> str:
    return f"{rate:.{int(rate < 100)}f}"


def format_markdown(rows: list[Row]) -> str:
    """Show tokens per second, and after each baseline's rate, llmrun's speedup over it."""
    baselines = _list_engines(rows)[1:]
    header = ["Model", "Workload", "Threads", "llmrun", "Of roofline", *baselines]
    lines = [header, ["---", "---", *["---:"] * (len(header) - 2)]]
    for row in rows:
        rates = row.get_max_rates()
        limit = "peak" if row.work.startswith("prefill") else "bandwidth"
        llmrun_rate = rates["llmrun"]
        cells = [*map(str, row.key), _format_rate(llmrun_rate), f"{median(row.shares):.0%} {limit}"]
        for rate in map(rates.get, baselines):
            cells.append(f"{_format_rate(rate)} ({llmrun_rate / rate:.2f}x)" if rate else "")
        lines.append(cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def render_svg(rows: list[Row]) -> str:
    """Draw a group of bars for each row, scaled to the row's highest rate."""
    shapes = [_render_text(10, 20, "Tokens per second; higher is better", 'font-weight="bold"')]
    y = 36
    for row in rows:
        shapes.append(_render_text(10, y + _BAR_HEIGHT - 2, f"{row.model}, {row.work}"))
        for name, rate in row.get_max_rates().items():
            length = round(_MAX_BAR_WIDTH * rate / max(row.get_max_rates().values()))
            size = f'width="{length}" height="{_BAR_HEIGHT - 1}"'
            shapes.append(f'<rect x="{_LABEL_WIDTH}" y="{y}" {size} fill="{COLORS[name]}"/>')
            label = f"{_format_rate(rate)} {name}"
            shapes.append(_render_text(_LABEL_WIDTH + length + 5, y + _BAR_HEIGHT - 2, label))
            y += _BAR_HEIGHT
        y += _BAR_HEIGHT
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}" '
        'font-family="sans-serif" font-size="11">',
        '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n",
    ])  # fmt: skip


def _render_text(x: int, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
