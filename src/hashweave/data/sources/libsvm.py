"""libsvm: a label or label:weight, an optional qid, and index:value pairs. libffm has field:index:value."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import uint64

from hashweave.config import DEFAULT_LABEL
from hashweave.data.chunks import MAX_IDS_IN_A_ROW, Chunk, Fault, copy_column
from hashweave.data.names import KEYS, WEIGHT
from hashweave.data.sources.lines import Block, InputFile, read_blocks
from hashweave.data.sources.scanner import ends_line, next_line
from hashweave.data.sources.table import PendingChunk, Table
from hashweave.data.values.labels import class_name
from hashweave.data.values.numbers import NUMBER
from hashweave.errors import InputError
from hashweave.jit import compile_kernel, helper

_SUFFIXES = (".svm", ".libsvm", ".svmlight", ".ffm", ".libffm")
_SPACE, _TAB, _COLON, _HASH, _ZERO, _Q, _I, _D = b" \t:#0qid"
_LARGEST_TENTH, _LARGEST_LAST_DIGIT = map(np.uint64, divmod(2**64 - 1, 10))
_GOOD, _NO_PAIR, _HUGE_INDEX, _TOO_MANY = range(4)
_PROBLEMS = {
    _NO_PAIR: "{!r} is not index:value, with a whole index of 0 or more",
    _HUGE_INDEX: "the index in {!r} is over 2^64 - 1",
    _TOO_MANY: f"the row has more than the limit of {MAX_IDS_IN_A_ROW:,} entries",
}
_LABEL_ALONE = re.compile(r"\s*[-+]?[0-9.]+\s*(#.*)?", re.DOTALL)
_LABEL = r"[^\s:,;]+(:[0-9.e+-]+)?|[0-9,]+"
_STARTS_WITH_A_PAIR = re.compile(rf"\s*(({_LABEL})\s+)?(qid|[0-9]+|[0-9]+:[0-9]+):[^\s:,;]+(\s|#|$)")
_FIRST_TWO_PAIRS = re.compile(r"\s*(?!qid:)([^\s:#]+):([^\s:]+)(?:\s+(qid|[0-9]+):(\S+:)?|\s*(?:#|$))")
_WITH_A_FIELD = re.compile(r"\s*(\S+\s+)?[0-9]+:[0-9]+:")
_FIELD_AND_INDEX = re.compile(r"(?<!\S)([0-9]+):([0-9]+):")
_ROWS_FOR_A_DOUBT = 10  # fewer may well start with 0 and 1 by chance
_FIELD_SHIFT = 40
_TWO_CLASSES = {"0", "1", "-1"}


@helper
def _is_gap(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB)


@helper
def _ends_row(byte: int) -> bool:
    return ends_line(byte) | (byte == _HASH)


@helper
def _index(text: np.ndarray, start: int, colon: int) -> tuple[int, int]:
    """Return the value of an index, and its problem."""
    value = uint64(0)
    for at in range(start, colon):
        digit = uint64(text[uint64(at)]) - uint64(_ZERO)
        if digit > uint64(9):
            return value, _NO_PAIR
        if value > _LARGEST_TENTH or (value == _LARGEST_TENTH and digit > _LARGEST_LAST_DIGIT):
            return value, _HUGE_INDEX
        value = value * uint64(10) + digit
    return value, _GOOD if start < colon else _NO_PAIR


@compile_kernel
def _scan(text: np.ndarray, line: int, line_count: int, layout: tuple[bool, bool, bool]) -> Any:
    """Return the rows, all their keys, and the bounds of all their values.

    A row is its line, its problem, its count of entries, the bounds of its label or of its bad word, and the
    bounds of its weight, which are empty if it has none.
    """
    weighted, has_fields, by_field = layout
    rows = np.empty((line_count, 7), np.int64)
    keys = np.empty(len(text) // 3 + 1, np.uint64)
    value_bounds = np.empty((len(keys), 1, 2), np.int32)
    at = row_count = used = 0
    while at < len(text):
        words = 0
        filled = used
        problem = _GOOD
        shown = weight = (at, at)
        while problem == _GOOD:
            while _is_gap(text[uint64(at)]):
                at += 1
            if _ends_row(text[uint64(at)]):
                break
            start = index_start = at
            colon = -1
            words += 1
            while not (_is_gap(text[uint64(at)]) | _ends_row(text[uint64(at)])):
                if text[uint64(at)] == _COLON and (colon < 0 or (has_fields and index_start == start)):
                    index_start = max(start, colon + 1)  # past libffm's field
                    colon = at
                at += 1
            field, field_problem = _index(text, start, index_start - 1)
            if colon < 0 and words == 1:
                shown = (start, at)
            elif colon < 0 or colon + 1 == at or (index_start > start and field_problem != _GOOD):
                problem = _NO_PAIR
            elif colon - start == 3 and text[start] == _Q and text[start + 1] == _I and text[start + 2] == _D:
                continue
            elif weighted and words == 1 and index_start == start:
                shown = (start, colon)
                weight = (colon + 1, at)
            elif filled - used == MAX_IDS_IN_A_ROW:
                problem = _TOO_MANY
            else:
                keys[filled], problem = _index(text, index_start, colon)
                if by_field:
                    keys[filled] += field << uint64(_FIELD_SHIFT)
                value_bounds[filled, 0, 0] = colon + 1
                value_bounds[filled, 0, 1] = at
                filled += 1
            if problem != _GOOD:
                shown = (start, at)
                filled = used
        if words:
            for place, value in enumerate((line, problem, filled - used, *shown, *weight)):
                rows[row_count, place] = value
            row_count += 1
            used = filled
        at = next_line(text, at)
        line += 1
    return rows[:row_count], keys[:used], value_bounds[:used]


def _values(chunk: Chunk, texts: pa.Array, offsets: np.ndarray) -> pa.Array:
    try:
        return texts.cast(pa.float64())
    except pa.ArrowInvalid:
        is_number = pc.match_substring_regex(texts, f"^({NUMBER})$", ignore_case=True)
    wrong = np.flatnonzero(~is_number.to_numpy(False))
    if len(wrong):
        shown = texts[int(wrong[0])].as_py()[:60]
        rows = np.unique(np.searchsorted(offsets, wrong, "right") - 1)
        chunk.faults.append(Fault(chunk.lines[rows], f"the value {shown!r} is not a number such as 1234.5"))
    return pc.if_else(is_number, texts, "0").cast(pa.float64())


class LibsvmTable(Table):
    """A first word such as 1:2.5 is a label and its weight, or else the first pair of a row with no label."""

    is_sparse = True

    @staticmethod
    def recognizes(file: InputFile) -> bool:
        rows = [line for line in file.head[:1000] if line.strip()[:1] not in ("", "#")]
        votes = [bool(_STARTS_WITH_A_PAIR.match(line)) for line in rows if not _LABEL_ALONE.fullmatch(line)]
        has_pairs = votes[0] and 2 * sum(votes) >= len(votes) if votes else bool(rows)
        return has_pairs or file.suffix in _SUFFIXES

    def __init__(self, file: InputFile) -> None:
        head = file.head
        self._encoding = file.encoding
        with_fields = sum(bool(_WITH_A_FIELD.match(line)) for line in head)
        self._has_fields = 2 * with_fields > sum(":" in line for line in head)
        super().__init__(file.path, "libffm" if self._has_fields else "libsvm", (DEFAULT_LABEL, KEYS, WEIGHT))
        starts = [match.groups() for match in map(_FIRST_TWO_PAIRS.match, head) if match]
        self._firsts = {class_name(first) for first, *_ in starts}
        # Indices have no sign, rise within a row, and follow any qid.
        self._are_no_indices = any(
            not first.isdecimal() or second == "qid" or is_ffm or (second and int(second) <= int(first))
            for first, _, second, is_ffm in starts
        )
        seconds = {second for _, _, second, _ in starts if second}
        are_all_one = {class_name(weight) for _, weight, *_ in starts} <= {"1"}
        self._seem_labels = len(self._firsts) > 1 and self._firsts.isdisjoint(seconds) and not are_all_one
        self._are_many = len(starts) >= _ROWS_FOR_A_DOUBT
        could_be_classes = self._firsts <= _TWO_CLASSES or len(self._firsts) < len(starts) / 5
        self.has_weights = could_be_classes and (self._are_no_indices or self._seem_labels)
        pairs = set(_FIELD_AND_INDEX.findall("".join(head))) if self._has_fields else set()
        self.fields_share_indices = len({index for _, index in pairs}) < 0.9 * len(pairs)

    def expect_unlabelled(self, classes: Collection[str], was_weighted: bool) -> None:
        """Settle the first word for `predict`, by the model's classes and how its rows were written."""
        could_be_labels = bool(self._firsts) and self._firsts <= (set(classes) or _TWO_CLASSES)
        self.has_weights = could_be_labels and (self._are_no_indices or (self._seem_labels and was_weighted))
        in_doubt = was_weighted or (self._seem_labels and self._are_many)
        if could_be_labels and in_doubt and not self.has_weights:
            problem = f"rows start with {min(self._firsts)}:..., which may be label:weight or index:value"
            raise InputError(f"{self.path}: {problem}. Start each row with a plain label, such as 0")

    def _chunk(self, block: Block, spellings: Mapping[str, str]) -> Chunk:
        text = block.text
        layout = (self.has_weights, self._has_fields, self.keys_by_field)
        rows, keys, value_bounds = _scan(text, block.first_line, block.line_count, layout)
        good = rows[rows[:, 1] == _GOOD]
        chunk = Chunk(f"{self.path}, line", good[:, 0], {})
        for problem, message in _PROBLEMS.items():
            bad = rows[rows[:, 1] == problem]
            if len(bad):
                word = text[bad[0, 3] : bad[0, 4]].tobytes().decode()[:60]
                chunk.faults.append(Fault(bad[:, 0], message.format(word)))
        offsets = np.concatenate([[0], good[:, 2].cumsum()]).astype(np.int32)
        values = _values(chunk, copy_column(text, value_bounds, 0), offsets)
        bounds = good[:, 3:].astype(np.int32, order="C").reshape(-1, 2, 2)
        labels = copy_column(text, bounds, 0)
        weights = pc.if_else(good[:, 5] < good[:, 6], copy_column(text, bounds, 1), "1")
        entries = pa.StructArray.from_arrays([pa.array(keys), values], ["key", "value"])
        columns = {DEFAULT_LABEL: labels, WEIGHT: weights, KEYS: pa.ListArray.from_arrays(offsets, entries)}
        chunk.columns = {name: columns[key] for name, key in spellings.items()}
        return chunk

    def _read(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        for block in read_blocks(self.path, self._encoding):
            yield functools.partial(self._chunk, block, spellings)
