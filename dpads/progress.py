"""A progress bar on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from dpads.interrupts import raise_if_interrupted

_SECONDS_BETWEEN_LINES, _NOTEBOOK_SECONDS = 30, 0.5


class Bar:
    """Counts steps, and shows nothing."""

    def __call__(self, steps: float = 1) -> None:
        raise_if_interrupted()

    def expect(self, steps: float) -> None:
        """Adds to the total."""


class _ShownBar(Bar):
    def __init__(self, bar: progress.Progress, task: progress.TaskID, in_notebook: bool) -> None:
        self._bar = bar
        self._task = task
        self._in_notebook = in_notebook
        self._last_line = time.monotonic()

    def __call__(self, steps: float = 1) -> None:
        raise_if_interrupted()
        bar, console = self._bar, self._bar.console
        bar.advance(self._task, steps)
        pause = _NOTEBOOK_SECONDS if self._in_notebook else _SECONDS_BETWEEN_LINES
        if time.monotonic() - self._last_line > pause and not (bar.finished or console.is_terminal):
            with console.capture() as line:
                console.print(bar.get_renderable())
            print(line.get().rstrip(), end="\r" if self._in_notebook else "\n", file=console.file)
            console.file.flush()
            self._last_line = time.monotonic()

    def expect(self, steps: float) -> None:
        self._bar.update(self._task, total=(self._bar.tasks[0].total or 0) + steps)


@contextmanager
def progress_bar(
    title: str, total: int | None, show: bool, done: int = 0, unit: str = ""
) -> Iterator[Bar]:
    """A log file gets a line now and then instead.

    In a notebook that line is rewritten in place, because rich's own bar there needs ipywidgets.
    """
    if not show:
        yield Bar()
        return
    in_notebook = Console().is_jupyter
    console = Console(
        stderr=True, force_jupyter=False, force_terminal=False if in_notebook else None
    )
    bar = progress.Progress(
        progress.TextColumn("{task.description:<10}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        *([progress.TextColumn(unit)] if unit else []),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=console,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    task = bar.add_task(title, total=total, completed=done)
    with bar:
        yield _ShownBar(bar, task, in_notebook)
        if total is None:  # What was expected on the way is an estimate.
            bar.update(task, total=bar.tasks[0].completed)
