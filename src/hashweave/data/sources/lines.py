"""Reads a text file as blocks of whole lines in UTF-8, and names the formats that are not read."""

import bz2
import codecs
import contextlib
import dataclasses
import functools
import gzip
import io
import itertools
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numba import int32, uint8, uint64

from hashweave.data.names import fold
from hashweave.data.prefetch import BufferPool, prefetch_map
from hashweave.errors import InputError, setting
from hashweave.jit import compile_kernel
from hashweave.sizes import format_size

BLOCK_BYTES = 2**22
MAX_ROW_BYTES = 16_000_000
RETURN, NEWLINE, QUOTE = b'\r\n"'
_HEAD_BYTES = 2**18
_HEAD_LINES = 3
_MARGIN = 2**16  # bytes before a piece, for the start of the line that it finishes
_READING_THREADS = 8
_FORMATS = "hashweave reads CSV, TSV, Criteo's layout, JSON Lines, libsvm, libffm and Parquet"

_COMPRESSIONS: dict[str, tuple[bytes, Callable[[IO[bytes]], Any]]] = {  # by their first bytes
    "gzip": (rb"\x1f\x8b", gzip.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", lambda file: pa.input_stream(file, "zstd")),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    "xz": (rb"\xfd7zXZ\0", lzma.open),
}
_BY_FIRST_BYTES = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"ARROW1|FEA1|\xff\xff\xff\xff": "an Arrow or Feather file. Save it as Parquet",
    rb"PAR1(\x15|$)": "Parquet inside a compressed file. Decompress it",
    rb".{257}ustar[\0 ]": "a tar archive. Unpack it",
    rb"7z\xbc\xaf": "a 7z archive. Unpack it",
    rb"Rar!\x1a": "a RAR archive. Unpack it",
    rb"\x04\x22\x4d\x18": "compressed with LZ4. Decompress it",
    rb"\x89LZO": "compressed with LZO. Decompress it",
    rb"\xff\x06\0\0sNaPpY": "compressed with Snappy. Decompress it",
    rb"Obj\x01": "an Avro file. Save it as Parquet",
    rb"ORC.{0,8}[\0-\x08\x11]": "an ORC file. Save it as Parquet",
    rb"SEQ[\x01-\x06]": "a Hadoop sequence file. Save it as Parquet",
    rb"\x89HDF": "an HDF5 file. Save it as Parquet",
    rb"\x93NUMPY": "a NumPy array. Save it as Parquet",
    rb"\x80[\x02-\x05]": "a Python pickle. Save it as Parquet",
    rb"SQLite format 3\0": "an SQLite database. Export the table as CSV",
    rb".{8}DUCK[\0-\x7f]\0": "a DuckDB database. Export the table as Parquet",
    rb"RD[AX][23]\n|X\n\0\0\0": "a file of R's. Save it as CSV",
    rb"%PDF-": "a PDF document, and no table",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with git lfs pull",
}
_TFRECORD = "a TFRecord file"
_BY_SUFFIX = {".tfrecord": _TFRECORD, ".tfrecords": _TFRECORD, ".snappy": "compressed with Snappy"}
# A label, an importance and a tag, and then a bar. Without those, a namespace and its features.
_VOWPAL_WABBIT = (
    r"(shared\s+|[-+]?\.?\d[-\d.,:e]*(\s+[\d.]+){0,2}(\s+[^\s|]*)?|'\S*\s*)\|(?![^\s|]*\|)"
    r"|\|[^\s|]*\s+[^|]+(\s\||$)"
)
_BY_FIRST_LINE = {
    r"(?i)@relation\s": "in Weka's ARFF format",
    r"%%MatrixMarket": "in the Matrix Market format",
    r"(?i)<(\?xml|!doctype|html)": "XML or HTML",
    r"__label__": "in fastText's format",
    _VOWPAL_WABBIT: "in Vowpal Wabbit's format",
}


class Block(NamedTuple):
    text: np.ndarray  # bytes that end with a line's end
    first_line: int
    line_count: int
    may_have_quotes: bool = True

    def lines(self) -> list[bytes]:
        return self.text.tobytes().splitlines(keepends=True)


def as_codes(text: bytes) -> np.ndarray:
    """Return the bytes as a writable array, as all blocks are, so that one compiled kernel serves them."""
    return np.frombuffer(bytearray(text), np.uint8)


def _encoding_error(place: object, encoding: str | None) -> InputError:
    examples = f"{setting('encoding', 'cp1252')} or {setting('encoding', 'utf-16')}"
    return InputError(f"{place}: the text is not {encoding or 'UTF-8'}. Name its encoding, as in {examples}")


@contextlib.contextmanager
def _decompressed(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        for name, (magic, decompress) in _COMPRESSIONS.items():
            if re.match(magic, file.peek(10)):
                try:
                    yield decompress(file)
                except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                    raise InputError(f"{path} is a damaged {name} file: {error}") from error
                return
        yield file


@compile_kernel
def _survey(text: np.ndarray) -> tuple[int, int, bool, bool]:
    """Return the end of the last whole line, the count of lines, and if they have quotes or are ASCII."""
    cut = len(text)
    # A return at the very end may be half of a line's end.
    while cut and text[cut - 1] != NEWLINE and (text[cut - 1] != RETURN or cut == len(text)):
        cut -= 1
    count = int32(cut > 0)
    quotes = bits = uint8(0)
    for at in range(cut - 1):
        byte = text[uint64(at)]
        count = int32(count + ((byte == NEWLINE) | ((byte == RETURN) & (text[uint64(at + 1)] != NEWLINE))))
        quotes = uint8(quotes | (byte == QUOTE))
        bits = uint8(bits | byte)
    return cut, count, quotes != 0, bits < 128


def _pieces(path: Path, encoding: str | None, size: int) -> Iterator[tuple[np.ndarray, Any]]:
    """Yield the text in UTF-8, cut anywhere. Each piece stands behind a margin, and comes with its survey."""
    buffers = BufferPool()

    def read(offset: int | None = None) -> tuple[np.ndarray, Any]:
        buffer = buffers.empty(_MARGIN + size)
        text = buffer[_MARGIN:]
        count = file.readinto(text.data) if offset is None else os.preadv(file.fileno(), [text.data], offset)
        return buffer[: _MARGIN + count], _survey(text[:count])

    with _decompressed(path) as file:
        if encoding not in (None, "utf-8"):
            file = pa.transcoding_input_stream(pa.input_stream(file), encoding, "utf-8")
        if isinstance(file, io.BufferedReader) and isinstance(path, Path) and hasattr(os, "preadv"):
            # On threads, since one alone cannot copy a file as fast as the others parse it.
            tasks = (functools.partial(read, at) for at in range(0, path.stat().st_size - size + 1, size))
            for piece in prefetch_map(tasks, _READING_THREADS):
                if len(piece[0]) < _MARGIN + size:  # a short read, after which the next would leave a hole
                    break
                yield piece
                file.seek(size, os.SEEK_CUR)
        try:
            yield from itertools.takewhile(lambda piece: len(piece[0]) > _MARGIN, iter(read, None))
        except UnicodeError:
            raise _encoding_error(path, encoding) from None


def _checked(block: Block, path: Path) -> Block:
    """Return the block without the file's byte order mark. Raise unless it is UTF-8."""
    try:
        text = str(block.text.data, "utf-8")
    except UnicodeDecodeError as error:
        line = block.first_line + len(error.object[: error.start + 1].splitlines()) - 1
        raise _encoding_error(f"{path}, line {line}", None) from None
    has_mark = block.first_line == 1 and text.startswith("\ufeff")
    return block._replace(text=block.text[len(codecs.BOM_UTF8) :]) if has_mark else block


def read_blocks(path: Path, encoding: str | None, max_bytes: float = np.inf) -> Iterator[Block]:
    """Yield a file's text, whatever its compression, in blocks of about BLOCK_BYTES or `max_bytes`."""
    rest = b""  # the start of a line that an earlier piece has left unfinished
    line = 1
    size = int(min(BLOCK_BYTES, max_bytes))
    for buffer, (cut, count, has_quotes, is_ascii) in _pieces(path, encoding, size):
        text = buffer[_MARGIN:]
        if len(rest) + len(text) > MAX_ROW_BYTES < len((rest + text.data).splitlines()[0]):
            limit = format_size(MAX_ROW_BYTES)
            raise InputError(f"{path}, line {line}: the line is over the limit of {limit}")
        count += rest.endswith(b"\r") and bool(text[0] != NEWLINE)
        if count:
            if len(rest) > _MARGIN:
                whole = np.concatenate([as_codes(rest), text[:cut]])
            else:
                whole = buffer[_MARGIN - len(rest) : _MARGIN + cut]
                whole[: len(rest)] = as_codes(rest)
            block = Block(whole, line, count, has_quotes or QUOTE in rest)
            yield block if is_ascii and rest.isascii() else _checked(block, path)
            rest = b""
            line += count
        rest += text[cut:].data
    if rest:
        yield _checked(Block(as_codes(rest + b"\n"), line, 1), path)


@dataclasses.dataclass
class InputFile:
    """A file whose format is still to be told."""

    path: Path
    encoding: str | None
    names: Sequence[str]  # of the label, and then of other columns that it should have

    @property
    def suffix(self) -> str:
        """The suffix in lower case, without that of a compression."""
        return os.path.splitext(re.sub(r"\.(gz|gzip|zst|zstd|bz2|xz)$", "", self.path.name.lower()))[1]

    @functools.cached_property
    def head(self) -> list[str]:
        """The first lines, with their ends. Raises if the file is no text, or of a foreign format."""
        self._refuse_binary_formats()
        lines: list[str] = []
        size = 0
        for block in read_blocks(self.path, self.encoding, _HEAD_BYTES):
            lines += map(bytes.decode, block.lines())
            size += len(block.text)
            if size > MAX_ROW_BYTES or (2 * size > _HEAD_BYTES and len(_filled(lines)) >= _HEAD_LINES):
                break
        self._refuse_text_formats(_filled(lines))
        return lines

    def _refuse_binary_formats(self) -> None:
        with _decompressed(self.path) as file:
            start = file.read(512)
        for pattern, what in _BY_FIRST_BYTES.items():
            if re.match(pattern, start, re.DOTALL):
                raise InputError(f"{self.path} is {what}")
        if start.startswith(codecs.BOM_UTF8) and self.encoding not in (None, "utf-8", "utf-8-sig"):
            raise InputError(f"{self.path} starts with UTF-8's byte order mark, so it is not {self.encoding}")
        if self.suffix in _BY_SUFFIX and b"\0" in start:
            raise InputError(f"{self.path} is {_BY_SUFFIX[self.suffix]}. {_FORMATS}")

    def _refuse_text_formats(self, lines: list[str]) -> None:
        if not lines:
            raise InputError(f"{self.path} is empty")
        if "\0" in lines[0]:
            raise InputError(f"{_encoding_error(self.path, self.encoding)}, if it is text. {_FORMATS}")
        first = next((line for line in lines if not re.match("#|%(?!%Matrix)", line)), "")
        is_header = set(map(fold, re.split("[,;|\t]", first))) & set(map(fold, self.names))
        for pattern, what in _BY_FIRST_LINE.items():
            if not is_header and re.match(pattern, first[:1000]):
                raise InputError(f"{self.path} is {what}. {_FORMATS}")


def _filled(lines: list[str]) -> list[str]:
    return list(filter(None, map(str.strip, lines)))
