"""A progress bar, for a terminal or a notebook."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from hashweave.training.callbacks import Callback, EvalResult

_NOTEBOOK_SECONDS = 0.5  # between redraws


class ProgressBar(Callback):
    def __init__(self, console: Console) -> None:
        texts = ("{task.description}", "{task.completed:,} rows", "{task.fields[metrics]}")
        stage, rows, metrics = map(TextColumn, texts)
        columns = (stage, BarColumn(20), rows, TimeElapsedColumn(), metrics)
        self.progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self.output: Any = None  # a notebook's handle
        self._task = self.progress.add_task("starting", total=None, metrics="")
        self._drawn = 0.0

    def on_stage(self, name: str, rows: int | None) -> None:
        self.progress.reset(self._task, description=name, total=rows)

    def on_rows(self, count: int) -> None:
        self.progress.advance(self._task, count)
        if self.output is not None and time.monotonic() > self._drawn + _NOTEBOOK_SECONDS:
            self._drawn = time.monotonic()
            self.output.update(self.progress)

    def on_evaluation(self, trainer: Any, result: EvalResult) -> None:
        self.progress.update(self._task, metrics=trainer.task.summary(result))


@contextlib.contextmanager
def progress_bar(console: Console, *, visible: bool = True) -> Iterator[ProgressBar]:
    """Show a bar while the context lasts, unless the console is a file or a pipe."""
    bar = ProgressBar(console)
    if visible and console.is_jupyter:  # where rich's own live display would need ipywidgets
        from IPython.display import display

        bar.output = display(bar.progress, display_id=True)
        yield bar
        bar.progress.update(bar._task, description="done", total=1)
        bar.output.update(bar.progress)
        return
    with bar.progress if visible and console.is_terminal else contextlib.nullcontext():
        yield bar
