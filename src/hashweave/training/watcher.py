"""Where a job reports its progress."""

from typing import Protocol


class Watcher(Protocol):
    def start_stage(self, name: str, rows: int | None) -> None: ...
    def advance(self, rows: int) -> None: ...
    def note(self, message: str) -> None: ...


class Unwatched:
    def start_stage(self, name: str, rows: int | None) -> None:
        pass

    def advance(self, rows: int) -> None:
        pass

    def note(self, message: str) -> None:
        pass


class WithoutNotes(Unwatched):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def start_stage(self, name: str, rows: int | None) -> None:
        self._watcher.start_stage(name, rows)

    def advance(self, rows: int) -> None:
        self._watcher.advance(rows)
