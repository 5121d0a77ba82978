"""When a training writes a checkpoint: now and then, and when it is told to stop."""

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hashweave.errors import InputError
from hashweave.ranks import Ranks
from hashweave.serving.folder import outline_of
from hashweave.training.checkpoint import write_checkpoint
from hashweave.training.loop import Training
from hashweave.training.watcher import Watcher

_LEAST_SECONDS = 60
_SECONDS_FOR_EACH_OF_WRITING = 20
_STEPS_BETWEEN_VOTES = 16  # ranks must agree, and that costs them a round trip
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Safeguard:
    def __init__(self, path: Path, every: int | None, ranks: Ranks, watcher: Watcher) -> None:
        self._path = path
        self._every = every
        self._ranks = ranks
        self._watcher = watcher
        self._due = time.monotonic() + _LEAST_SECONDS
        self._signal = 0

    def _write(self, training: Training, record: dict[str, Any]) -> None:
        began = time.monotonic()
        progress, tensors = training.state()
        try:
            if self._ranks.is_first:
                write_checkpoint(
                    self._path, outline_of(training.model) | record | {"progress": progress}, tensors
                )
        except OSError as error:
            kept = "The last one is whole" if self._path.exists() else "There is no earlier one"
            raise InputError(
                f"cannot write {self._path}: {error.strerror}. {kept}. Mend that, and run again with --resume"
            ) from error
        self._ranks.wait_for_all()  # if one rank left now, torchrun would end the writer
        now = time.monotonic()
        self._due = now + max(_LEAST_SECONDS, _SECONDS_FOR_EACH_OF_WRITING * (now - began))

    def _between_steps(self, training: Training, record: dict[str, Any]) -> None:
        step, stops, is_late = training.step, 0, 0
        if self._ranks.size == 1 or step % _STEPS_BETWEEN_VOTES == 0:
            stops, is_late = self._ranks.sum([self._signal, time.monotonic() > self._due])
        if stops or (is_late if self._every is None else step % self._every == 0):
            self._write(training, record)
        if stops:
            self._watcher.note(
                f"stopped after step {step:,}. The same command with --resume goes on from there"
            )
            raise SystemExit(128 + (self._signal or signal.SIGTERM))

    def guard(self, training: Training, record: dict[str, Any]) -> Callable[[], None]:
        """What the training is to call between its steps. `record` goes into its checkpoints."""
        return functools.partial(self._between_steps, training, record)

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """They wait for the step's end, but for a second Ctrl-C. Schedulers may send SIGTERM twice."""
        caught = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        # One that is ignored, as in a shell's background job, stays so.
        previous = {
            number: own
            for number in caught
            if (own := signal.getsignal(number)) not in (None, signal.SIG_IGN)
        }

        def put_back() -> None:
            for number, handler in previous.items():
                signal.signal(number, handler)

        def stop_soon(number: int, _: Any) -> None:
            self._signal = number
            if number == signal.SIGINT:
                put_back()

        for number in previous:
            signal.signal(number, stop_soon)
        try:
            yield
        finally:
            put_back()
