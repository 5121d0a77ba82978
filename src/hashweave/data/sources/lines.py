"""Cuts a text file into blocks of whole lines."""

import codecs
import functools
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numba import int32, uint8, uint64

from hashweave.backends.cpu.jit import compile_kernel
from hashweave.data.files import open_bytes
from hashweave.data.prefetch import BufferPool, prefetch_map
from hashweave.errors import InputError
from hashweave.sizes import format_size

BLOCK_BYTES = 2**22
LONGEST_ROW_BYTES = 16_000_000
RETURN, NEWLINE = b"\r\n"
WINDOWS_NOTICE = "text that is not UTF-8 is read as Windows-1252"
_QUOTE = ord('"')
_HEAD_BYTES, _HEAD_LINES = 2**18, 3
_ROOM_BYTES = 2**16  # before a piece, for the start of the line that it finishes
_READING_THREADS = 8
_WIDE_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "UTF-32",  # first, as one of these starts like UTF-16's
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "UTF-16",
}


class Block(NamedTuple):
    text: np.ndarray  # bytes that end with a line's end
    first_line: int
    line_count: int
    may_have_quotes: bool = True

    def lines(self, keepends: bool = False) -> list[bytes]:
        return self.text.tobytes().splitlines(keepends)


class _Piece(NamedTuple):
    """Of the text, cut anywhere. The last two are about what comes before `cut`."""

    buffer: np.ndarray
    start: int  # of the piece in the buffer
    cut: int  # past its last whole line
    line_count: int
    has_quotes: bool


def as_codes(text: bytes) -> np.ndarray:
    """Writable, as all blocks are, so that one compiled kernel serves them."""
    return np.frombuffer(bytearray(text), np.uint8)


def decode(text: bytes) -> str:
    """Raises UnicodeDecodeError on text that is neither UTF-8 nor Windows-1252."""
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text.decode("cp1252")


def decode_or_replace(text: bytes) -> str:
    """For a look at a line. Bytes that are no text are for the reading of its row to report."""
    try:
        return decode(text)
    except UnicodeDecodeError:
        return text.decode(errors="replace")


@compile_kernel
def _survey(text: np.ndarray) -> tuple[int, int, bool]:
    cut = len(text)
    # A return at the very end may be half of a line's end.
    while cut and text[cut - 1] != NEWLINE and (text[cut - 1] != RETURN or cut == len(text)):
        cut -= 1
    count, quotes = int32(cut > 0), uint8(0)
    for at in range(cut - 1):
        byte, following = text[uint64(at)], text[uint64(at + 1)]
        count = int32(count + ((byte == NEWLINE) | ((byte == RETURN) & (following != NEWLINE))))
        quotes = uint8(quotes | (byte == _QUOTE))
    return cut, count, quotes != 0


def _surveyed(buffer: np.ndarray, start: int) -> _Piece:
    cut, count, has_quotes = _survey(buffer[start:])
    return _Piece(buffer, start, start + cut, count, has_quotes)


def _piece_of(text: bytes, buffers: BufferPool) -> _Piece:
    buffer = buffers.empty(_ROOM_BYTES + len(text))
    buffer[_ROOM_BYTES:] = np.frombuffer(text, np.uint8)
    return _surveyed(buffer, _ROOM_BYTES)


def _whole_pieces(file: IO[bytes], size: int, buffers: BufferPool) -> Iterator[_Piece]:
    """Read on threads, since one alone cannot copy a file as fast as the others parse it."""

    def read(offset: int) -> _Piece:
        buffer = buffers.empty(_ROOM_BYTES + size)
        count = os.preadv(file.fileno(), [buffer[_ROOM_BYTES:].data], offset)
        return _surveyed(buffer[: _ROOM_BYTES + count], _ROOM_BYTES)

    offsets = range(end := file.tell(), os.fstat(file.fileno()).st_size - size + 1, size)
    for piece in prefetch_map((functools.partial(read, offset) for offset in offsets), _READING_THREADS):
        if len(piece.buffer) - piece.start < size:  # a short read, which the next would leave a hole after
            break
        yield piece
        end += size
    file.seek(end)


def _pieces(path: Path, size: int) -> Iterator[_Piece]:
    """The text without its byte order mark, and in UTF-8 if that mark names another encoding."""
    buffers = BufferPool()
    with open_bytes(path) as file:
        text = file.read(max(size, 4))
        encoding = next((name for marks, name in _WIDE_ENCODINGS.items() if text.startswith(marks)), None)
        decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
        text = text.removeprefix(codecs.BOM_UTF8) or file.read(size)
        is_verbatim = isinstance(file, io.BufferedReader) and not decoder
        try:
            while text:
                yield _piece_of(decoder.decode(text).encode() if decoder else text, buffers)
                if is_verbatim and hasattr(os, "preadv"):
                    yield from _whole_pieces(file, size, buffers)
                text = file.read(size)
            if decoder:
                decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is damaged {encoding} text: {error.reason}") from None


def _first_line_length(text: bytes) -> int:
    return min((at for end in (b"\n", b"\r") if (at := text.find(end)) >= 0), default=len(text))


def _after(unfinished: bytes, piece: _Piece) -> np.ndarray:
    """The piece's whole lines, with the start of the first."""
    head = np.frombuffer(unfinished, np.uint8)
    if len(head) > piece.start:
        return np.concatenate([head, piece.buffer[piece.start : piece.cut]])
    piece.buffer[piece.start - len(head) : piece.start] = head
    return piece.buffer[piece.start - len(head) : piece.cut]


def read_blocks(path: Path, size: int | None = None) -> Iterator[Block]:
    unfinished, line = b"", 1
    for piece in _pieces(path, size or BLOCK_BYTES):
        text = piece.buffer[piece.start :].data
        if len(unfinished) + len(text) > LONGEST_ROW_BYTES < _first_line_length(unfinished + text):
            raise InputError(
                f"{path}, line {line}: the line is over the limit of {format_size(LONGEST_ROW_BYTES)}"
            )
        ends_at_return = unfinished.endswith(b"\r") and len(text) > 0 and text[0] != NEWLINE
        if not (count := piece.line_count + ends_at_return):
            unfinished += text
            continue
        yield Block(_after(unfinished, piece), line, count, piece.has_quotes or _QUOTE in unfinished)
        unfinished, line = piece.buffer[piece.cut :].tobytes(), line + count
    if unfinished:
        yield Block(as_codes(unfinished + b"\n"), line, 1)


def read_head(path: Path) -> list[bytes]:
    """The first lines, with their ends."""
    lines: list[bytes] = []
    size = filled = 0
    for block in read_blocks(path, _HEAD_BYTES):
        lines += (fresh := block.lines(keepends=True))
        size, filled = size + len(block.text), filled + sum(not line.isspace() for line in fresh)
        if size > LONGEST_ROW_BYTES or (2 * size > _HEAD_BYTES and filled >= _HEAD_LINES):
            break
    return lines
