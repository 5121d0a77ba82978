"""Lets Ctrl-C and SIGTERM end a training with a checkpoint."""

import signal
import threading
from typing import Any

from hashweave.training.callbacks import Callback


class SignalHandler(Callback):
    """Once the steps begin, a signal waits for the end of one. A second Ctrl-C acts at once.

    A second SIGTERM does not, since schedulers may send two.
    """

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Any] = {}

    def _receive(self, number: int, _: Any) -> None:
        self.received = number
        if number == signal.SIGINT:
            self.close()

    def on_stage(self, name: str, rows: int | None) -> None:
        if rows is None or self._previous or threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (None, signal.SIG_IGN):  # as in a shell's background job
                self._previous[number] = signal.signal(number, self._receive)

    def on_step(self, trainer: Any) -> None:
        trainer.should_interrupt |= bool(self.received)

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
