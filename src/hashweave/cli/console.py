"""Progress and the library's log, on stderr."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from rich.console import Console

from hashweave.terminal import printable

if TYPE_CHECKING:
    from hashweave.data.rows import Rows
    from hashweave.training.callbacks import Callback


class _Handler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        text = "warning: " * (record.levelno >= logging.WARNING) + printable(record.getMessage())
        self._console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextlib.contextmanager
def reporting(*, bar: bool = True, silent: bool = False) -> Iterator["Callback"]:
    """Print the log, above a bar if stderr is a terminal. Yield the callback that moves the bar."""
    from hashweave.training.progress import progress_bar

    console = Console(stderr=True, quiet=silent)
    logger = logging.getLogger("hashweave")
    handler = _Handler(console)
    with contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, handler)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        yield stack.enter_context(progress_bar(console, visible=bar and not silent))


def counting(bar: "Callback", stage: str, stream: Iterable["Rows"]) -> Iterator["Rows"]:
    bar.on_stage(stage, None)
    for rows in stream:
        yield rows
        bar.on_rows(len(rows))
