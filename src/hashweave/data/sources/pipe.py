"""Standard input or a named pipe, in the place of a file's path."""

import functools
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hashweave.errors import InputError, setting
from hashweave.sizes import format_size

STANDARD_INPUT = Path("-")
_KEPT_BYTES = 64_000_000


class Pipe:
    """It is read once. Its start is kept, since telling a format and a header takes several looks."""

    parent = Path("/")

    def __init__(self, path: Path) -> None:
        self._path = path
        self.name = "standard input" if path == STANDARD_INPUT else path.name
        self._start = bytearray()
        self._position = 0

    def __str__(self) -> str:
        return self.name if self._path == STANDARD_INPUT else str(self._path)

    @functools.cached_property
    def _file(self) -> io.BufferedReader:
        is_standard = self._path == STANDARD_INPUT
        return open(0 if is_standard else self._path, "rb", closefd=not is_standard)

    def stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def read_at(self, position: int, size: int) -> bytes:
        if position < len(self._start):
            return bytes(self._start[position : position + size])
        if position != self._position:
            raise InputError(
                f"{self} is a pipe, and over {format_size(_KEPT_BYTES)} of it must be read twice, to find a "
                f"rare key or the order of its dates. Pass {setting('date_order')}, or save it as a file"
            )
        content = self._file.read(size)
        if position < _KEPT_BYTES:
            self._start += content
        self._position += len(content)
        return content

    def open(self, mode: str = "rb") -> io.BufferedReader:
        return io.BufferedReader(_Reading(self))

    @functools.cached_property
    def content(self) -> bytes:
        """All of it, for a format that cannot be read from the start on."""
        return self.open().read()


class _Reading(io.RawIOBase):
    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._pipe.read_at(self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def is_pipe(path: Any) -> bool:
    return path == STANDARD_INPUT or (
        isinstance(path, Path) and (path.is_fifo() or path.is_char_device() or path.is_socket())
    )


def with_pipes(paths: Sequence[Any]) -> list[Any]:
    """Return the paths, with a `Pipe` for `-` and for each that names one."""
    if paths.count(STANDARD_INPUT) > 1:
        raise InputError("- stands for standard input, which can be read only once")
    return [Pipe(path) if is_pipe(path) else path for path in paths]
