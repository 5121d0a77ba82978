"""Tells from a file's first row how it is laid out."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hashweave.data.records import BYTE_ORDER_MARK, open_bytes
from hashweave.errors import InputError

DEFAULT_LABEL = "label"
CRITEO_NUMERIC = tuple(f"I{number}" for number in range(1, 14))
CRITEO_CATEGORICAL = tuple(f"C{number}" for number in range(1, 27))
_DELIMITERS = ",\t;|"
_HEAD_BYTES = 2**20


@dataclass(frozen=True)
class Layout:
    path: Path
    columns: tuple[str, ...]
    delimiter: str
    header_line: int  # 0 in Criteo's layout, which has no header and no quoting

    @property
    def is_criteo(self) -> bool:
        return self.header_line == 0

    def split_names(self, values: Sequence[str]) -> list[str]:
        """Column names from flags, each a list with commas, unless a column has that very name."""
        return [
            name.strip()
            for value in values
            for name in ([value] if value in self.columns else value.split(","))
        ]

    def require(self, names: tuple[str, ...], hint: str = "") -> None:
        missing = [name for name in names if name not in self.columns]
        if missing:
            present = f"Its columns are {_some(list(self.columns))}"
            raise InputError(f"{self.path} has no column {_some(missing)}. {present}. {hint}".strip())


def _some(names: list[str], most: int = 30) -> str:
    return ", ".join(repr(name[:60]) for name in names[:most]) + (", ..." if len(names) > most else "")


def _criteo_columns(line: str) -> tuple[str, ...] | None:
    fields, features = line.split("\t"), CRITEO_NUMERIC + CRITEO_CATEGORICAL
    if fields == list(map(str, range(len(fields)))):  # the header that pandas gives unnamed columns
        return None
    numbers = fields[: -len(CRITEO_CATEGORICAL)]
    # By the majority, so that a bad value in the first row is reported as that, and not as a strange header.
    if 2 * sum(re.fullmatch(r"[-+.0-9]*", field) is not None for field in numbers) <= len(numbers):
        return None
    return {len(features): features, len(features) + 1: (DEFAULT_LABEL, *features)}.get(len(fields))


def _header(path: Path, head: str) -> tuple[tuple[str, ...], str]:
    try:
        splits = {
            mark: next(csv.reader(io.StringIO(head, newline=""), delimiter=mark)) for mark in _DELIMITERS
        }
    except csv.Error as error:
        raise InputError(f"{path} does not start with a CSV header: {error}") from error
    delimiter = max(_DELIMITERS, key=lambda mark: len(splits[mark]))
    names = tuple(name.strip() or f"unnamed {index}" for index, name in enumerate(splits[delimiter], 1))
    if any("\ufffd" in name or "\0" in name for name in names):
        raise InputError(f"{path} is not UTF-8 text. hashweave reads CSV and Criteo files, plain or gzipped")
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(
            f"{path} must start with a header of distinct names, but {_some(repeated)} repeats. "
            "Only Criteo's layout, with tabs and 40 columns, needs none"
        )
    return names, delimiter


def detect_layout(path: Path) -> Layout:
    with open_bytes(path) as file:
        start = file.read(_HEAD_BYTES)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{path} is UTF-16 text: save it as UTF-8")
    text = start.removeprefix(BYTE_ORDER_MARK).decode(errors="replace")
    head = text.lstrip("\r\n")
    blank_start = text[: len(text) - len(head)]
    if not head:
        raise InputError(f"{path} is empty")
    if columns := _criteo_columns(re.split(r"[\r\n]", head, maxsplit=1)[0]):
        return Layout(path, columns, "\t", header_line=0)
    return Layout(path, *_header(path, head), header_line=1 + len(blank_start.splitlines()))
