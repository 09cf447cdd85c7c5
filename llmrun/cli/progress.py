"""Progress on stderr: a transient bar on a terminal, otherwise one log line for each slow stage."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from llmrun.cli.output import create_console, print_diagnostic
from llmrun.core.progress import Progress
from llmrun.core.terminal import strip_control_characters

if TYPE_CHECKING:
    import rich.progress

SLOW_STAGE_SECONDS = 2.0


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a `Progress` callback. No bar is drawn between stages, so output is safe there."""
    if not sys.stderr.isatty():
        yield _ProgressLogger()
        return
    try:
        yield _PROGRESS_BAR
    finally:
        clear_progress()


def clear_progress() -> None:
    """Remove the bar, to write to the terminal during a stage or after a cancelled one."""
    _PROGRESS_BAR.clear()


class _ProgressLogger:
    def __init__(self) -> None:
        self._log_deadlines: dict[str, float] = {}

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done == total:
            self._log_deadlines.pop(stage, None)
        elif now > self._log_deadlines.setdefault(stage, now + SLOW_STAGE_SECONDS):
            self._log_deadlines[stage] = float("inf")
            print_diagnostic(f"{stage}...")


class _ProgressBar:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._display: rich.progress.Progress | None = None
        self._tasks: dict[str, rich.progress.TaskID] = {}

    def __call__(self, stage: str, done: int, total: int) -> None:
        with self._lock:
            if done < total:
                self._update_task(stage, done, total)
            elif self._tasks.keys() == {stage}:  # Stopping an empty display leaves a blank line.
                self.clear()
            elif self._display and stage in self._tasks:
                self._display.remove_task(self._tasks.pop(stage))

    def clear(self) -> None:
        with self._lock:
            if self._display:
                self._display.stop()
            self._display, self._tasks = None, {}

    def _update_task(self, stage: str, done: int, total: int) -> None:
        if self._display is None:
            self._display = _create_display()
            self._display.start()
        if stage not in self._tasks:
            self._tasks[stage] = self._display.add_task(strip_control_characters(stage), total=None)
        # Stages of unknown length report total == done + 1.
        known_total = total if total > done + 1 else None
        self._display.update(self._tasks[stage], completed=done, total=known_total)


_PROGRESS_BAR = _ProgressBar()  # Shared by all models, because there is one terminal.


def _create_display() -> "rich.progress.Progress":
    from rich import progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=create_console(stderr=True),
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
    )
