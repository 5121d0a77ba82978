"""A reader for each format. A file's content tells which it is."""

from collections.abc import Sequence
from pathlib import Path

from hashweave.data.files import suffix_of
from hashweave.data.sources import libsvm, parquet
from hashweave.data.sources.delimited import DelimitedTable
from hashweave.data.sources.foreign import FORMATS, refuse_binary_formats, refuse_text_formats
from hashweave.data.sources.header import find_header
from hashweave.data.sources.json_lines import JsonLinesTable
from hashweave.data.sources.lines import decode_or_replace, read_head
from hashweave.data.sources.table import Table
from hashweave.errors import InputError


def open_table(path: Path, label: str, others: Sequence[str] = ()) -> Table:
    """The names of columns that the file should have help to tell its header from a title."""
    with path.open("rb") as file:
        if file.read(len(parquet.MAGIC) + 1) in (parquet.MAGIC + b"\x15", parquet.MAGIC):
            return parquet.ParquetTable(path)
    refuse_binary_formats(path)
    head = read_head(path)
    first = next((line for line in head if decode_or_replace(line).strip()), None)
    if first is None:
        raise InputError(f"{path} is empty")
    if b"\0" in first:
        raise InputError(f"{path} is not text, or is UTF-16 without its byte order mark. {FORMATS}")
    refuse_text_formats(path, head, [label, *others])
    opening = b"".join(b"".join(head[:100]).split(maxsplit=3)[:3])
    if opening.startswith(b"[{"):
        raise InputError(f"{path} is one JSON array. Write JSON Lines, with one object on each line")
    if opening.startswith((b'{"', b"{}")) or suffix_of(path) in (".jsonl", ".ndjson"):
        return JsonLinesTable(path, head)
    if suffix_of(path) in libsvm.SUFFIXES or libsvm.looks_like_libsvm(head):
        return libsvm.LibsvmTable(path, head)
    return DelimitedTable(
        path, find_header(path, list(map(decode_or_replace, head)), [label, *others]), label
    )
