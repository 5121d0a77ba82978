"""A progress bar and notes, on stderr."""

import contextlib
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from hashweave.terminal import printable

_Batch = TypeVar("_Batch", bound=Sized)


class ProgressBar:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task = progress.add_task("starting", total=None)

    def start_stage(self, name: str, rows: int | None) -> None:
        self._progress.reset(self._task, description=name, total=rows)

    def advance(self, rows: int) -> None:
        self._progress.advance(self._task, rows)

    def note(self, message: str) -> None:
        self._progress.console.print(
            printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def counting(self, name: str, stream: Iterable[_Batch]) -> Iterator[_Batch]:
        self.start_stage(name, None)
        for rows in stream:
            yield rows
            self.advance(len(rows))


@contextlib.contextmanager
def progress_bar(*, visible: bool = True, silent: bool = False) -> Iterator[ProgressBar]:
    """Without `visible` there are still notes, and with `silent` none."""
    console = Console(stderr=True, quiet=silent)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TextColumn("{task.completed:,} rows"),
        TimeElapsedColumn(),
    )
    progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    with progress if visible and not silent and console.is_terminal else contextlib.nullcontext():
        yield ProgressBar(progress)
