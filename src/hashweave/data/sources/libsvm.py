"""libsvm: a label or label:weight, an optional qid, and index:value pairs. libffm has field:index:value."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import uint64

from hashweave.backends.cpu.jit import compile_kernel, helper
from hashweave.config import DEFAULT_LABEL
from hashweave.data.chunks import MAX_IDS_IN_A_ROW, Chunk, Fault
from hashweave.data.names import KEYS, WEIGHT
from hashweave.data.sources.fields import copy_column, ends_line, next_line
from hashweave.data.sources.lines import Block, read_blocks
from hashweave.data.sources.table import PendingChunk, Table
from hashweave.data.values.labels import class_name
from hashweave.data.values.numbers import NUMBER
from hashweave.errors import InputError

SUFFIXES = (".svm", ".libsvm", ".svmlight", ".ffm", ".libffm")
_SPACE, _TAB, _COLON, _HASH, _ZERO, _Q, _I, _D = b" \t:#0qid"
_LARGEST_TENTH, _LARGEST_LAST_DIGIT = map(np.uint64, divmod(2**64 - 1, 10))
_GOOD, _NO_PAIR, _HUGE_INDEX, _TOO_MANY = range(4)
_PROBLEMS = {
    _NO_PAIR: "{!r} is not index:value, with a whole index of 0 or more",
    _HUGE_INDEX: "the index in {!r} is over 2^64 - 1",
    _TOO_MANY: f"the row has more than the limit of {MAX_IDS_IN_A_ROW:,} entries",
}
_LABEL_ALONE = re.compile(rb"\s*[-+]?[0-9.]+\s*(#.*)?", re.DOTALL)
_STARTS_WITH_A_PAIR = re.compile(
    rb"\s*(([^\s:,;]+(:[0-9.e+-]+)?|[0-9,]+)\s+)?(qid|[0-9]+|[0-9]+:[0-9]+):[^\s:,;]+(\s|#|$)"
)
_FIRST_TWO_PAIRS = re.compile(rb"\s*(?!qid:)([^\s:#]+):([^\s:]+)(?:\s+(qid|[0-9]+):(\S+:)?|\s*(?:#|$))")
_WITH_A_FIELD = re.compile(rb"\s*(\S+\s+)?[0-9]+:[0-9]+:")
_FIELD_AND_INDEX = re.compile(rb"(?<!\S)([0-9]+):([0-9]+):")
_ROWS_FOR_A_DOUBT = 10  # fewer may well start with 0 and 1 by chance
_FIELD_SHIFT = 40
_TWO_CLASSES = {"0", "1", "-1"}


def looks_like_libsvm(head: Sequence[bytes]) -> bool:
    rows = [line for line in head[:1000] if line.strip()[:1] not in (b"", b"#")]
    votes = [bool(_STARTS_WITH_A_PAIR.match(line)) for line in rows if not _LABEL_ALONE.fullmatch(line)]
    return votes[0] and 2 * sum(votes) >= len(votes) if votes else bool(rows)


@helper
def _is_gap(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB)


@helper
def _ends_row(byte: int) -> bool:
    return ends_line(byte) | (byte == _HASH)


@helper
def _index(text: np.ndarray, start: int, colon: int) -> tuple[int, int]:
    """Its value, and its problem."""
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
def _scan(
    text: np.ndarray,
    line: int,
    weighted: bool,
    has_fields: bool,
    by_field: bool,
    rows: np.ndarray,
    keys: np.ndarray,
    value_bounds: np.ndarray,
) -> tuple[int, int]:
    """Each row is its line, problem, count of entries, and the bounds of its label or of its bad word.

    The bounds of its weight follow, which are empty if it has none.
    """
    at = row_count = used = 0
    while at < len(text):
        words, filled, problem, shown_start, shown_end = 0, used, _GOOD, at, at
        weight_start = weight_end = at
        while problem == _GOOD:
            while _is_gap(text[uint64(at)]):
                at += 1
            if _ends_row(text[uint64(at)]):
                break
            start, colon, words = at, -1, words + 1
            index_start = start
            while not (_is_gap(text[uint64(at)]) | _ends_row(text[uint64(at)])):
                if text[uint64(at)] == _COLON and (colon < 0 or (has_fields and index_start == start)):
                    index_start = max(start, colon + 1)  # past libffm's field
                    colon = at
                at += 1
            if colon < 0 and words == 1:
                shown_start, shown_end = start, at
            elif (
                (index_start > start and _index(text, start, index_start - 1)[1] != _GOOD)
                or colon < 0
                or colon + 1 == at
            ):
                problem = _NO_PAIR
            elif colon - start == 3 and text[start] == _Q and text[start + 1] == _I and text[start + 2] == _D:
                continue
            elif weighted and words == 1 and index_start == start:
                shown_start, shown_end = start, colon
                weight_start, weight_end = colon + 1, at
            elif filled - used == MAX_IDS_IN_A_ROW:
                problem = _TOO_MANY
            else:
                keys[filled], problem = _index(text, index_start, colon)
                if by_field and index_start > start:
                    keys[filled] += _index(text, start, index_start - 1)[0] << uint64(_FIELD_SHIFT)
                value_bounds[filled, 0, 0], value_bounds[filled, 0, 1] = colon + 1, at
                filled += 1
            if problem != _GOOD:
                shown_start, shown_end, filled = start, at, used
        if words:
            rows[row_count, 0], rows[row_count, 1], rows[row_count, 2] = line, problem, filled - used
            rows[row_count, 3], rows[row_count, 4] = shown_start, shown_end
            rows[row_count, 5], rows[row_count, 6] = weight_start, weight_end
            row_count, used = row_count + 1, filled
        at, line = next_line(text, at), line + 1
    return row_count, used


def _values(chunk: Chunk, texts: pa.Array, offsets: np.ndarray) -> pa.Array:
    try:
        return texts.view(pa.string()).cast(pa.float64())
    except (pa.ArrowInvalid, UnicodeDecodeError):
        is_number = pc.match_substring_regex(texts, f"^({NUMBER})$", ignore_case=True)
    wrong = np.flatnonzero(~is_number.to_numpy(False))
    if len(wrong):
        shown = texts[int(wrong[0])].as_py()[:60].decode(errors="replace")
        rows = np.unique(np.searchsorted(offsets, wrong, "right") - 1)
        chunk.faults.append(Fault(chunk.lines[rows], f"the value {shown!r} is not a number such as 1234.5"))
    return pc.if_else(is_number, texts, b"0").cast(pa.string()).cast(pa.float64())


class LibsvmTable(Table):
    """A first word such as 1:2.5 is a label and its weight, or else the first pair of a row with no label."""

    is_sparse = True

    def __init__(self, path: Path, head: Sequence[bytes]) -> None:
        self._has_fields = 2 * sum(map(bool, map(_WITH_A_FIELD.match, head))) > sum(
            b":" in line for line in head
        )
        super().__init__(path, "libffm" if self._has_fields else "libsvm", (DEFAULT_LABEL, KEYS, WEIGHT))
        starts = [match.groups() for match in map(_FIRST_TWO_PAIRS.match, head) if match]
        self._firsts = {class_name(first.decode(errors="replace")) for first, *_ in starts}
        # Indices have no sign, rise within a row, and follow any qid.
        self._are_no_indices = any(
            not first.isdigit() or second == b"qid" or is_ffm or (second and int(second) <= int(first))
            for first, _, second, is_ffm in starts
        )
        seconds = {second.decode() for _, _, second, _ in starts if second}
        are_all_one = {class_name(weight.decode(errors="replace")) for _, weight, *_ in starts} <= {"1"}
        self._seem_labels = len(self._firsts) > 1 and self._firsts.isdisjoint(seconds) and not are_all_one
        self._are_many = len(starts) >= _ROWS_FOR_A_DOUBT
        could_be_classes = self._firsts <= _TWO_CLASSES or len(self._firsts) < len(starts) / 5
        self.has_weights = could_be_classes and (self._are_no_indices or self._seem_labels)
        pairs = set(_FIELD_AND_INDEX.findall(b"".join(head))) if self._has_fields else set()
        self.fields_share_indices = len({index for _, index in pairs}) < 0.9 * len(pairs)

    def expect_unlabelled(self, classes: Collection[str], was_weighted: bool) -> None:
        """Settles the first word for `predict`, by the model's classes and how its rows were written."""
        could_be_labels = bool(self._firsts) and self._firsts <= (set(classes) or _TWO_CLASSES)
        self.has_weights = could_be_labels and (self._are_no_indices or (self._seem_labels and was_weighted))
        in_doubt = was_weighted or (self._seem_labels and self._are_many)
        if could_be_labels and in_doubt and not self.has_weights:
            raise InputError(
                f"{self.path}: rows start with {min(self._firsts)}:..., which may be label:weight or "
                "index:value. Start each row with a plain label, such as 0"
            )

    def _chunk(self, block: Block, spellings: Mapping[str, str]) -> Chunk:
        text, room = block.text, len(block.text) // 3 + 1
        rows, keys = np.empty((block.line_count, 7), np.int64), np.empty(room, np.uint64)
        value_bounds = np.empty((room, 1, 2), np.int32)
        count, used = _scan(
            text,
            block.first_line,
            self.has_weights,
            self._has_fields,
            self.keys_by_field,
            rows,
            keys,
            value_bounds,
        )
        rows = rows[:count]
        good = rows[rows[:, 1] == _GOOD]
        chunk = Chunk(f"{self.path}, line", good[:, 0], {})
        for problem, message in _PROBLEMS.items():
            if len(bad := rows[rows[:, 1] == problem]):
                word = text[bad[0, 3] : bad[0, 4]][:60].tobytes().decode(errors="replace")
                chunk.faults.append(Fault(bad[:, 0], message.format(word)))
        offsets = np.concatenate([[0], good[:, 2].cumsum()]).astype(np.int32)
        values = _values(chunk, copy_column(text, value_bounds[:used], 0), offsets)
        bounds = good[:, 3:].astype(np.int32, order="C").reshape(-1, 2, 2)
        labels = copy_column(text, bounds, 0)
        weights = pc.if_else(good[:, 5] < good[:, 6], copy_column(text, bounds, 1), b"1")
        entries = pa.StructArray.from_arrays([pa.array(keys[:used]), values], ["key", "value"])
        columns = {DEFAULT_LABEL: labels, WEIGHT: weights, KEYS: pa.ListArray.from_arrays(offsets, entries)}
        chunk.columns = {name: columns[own] for name, own in spellings.items()}
        return chunk

    def read(self, spellings: Mapping[str, str]) -> Iterator[PendingChunk]:
        return (functools.partial(self._chunk, block, spellings) for block in read_blocks(self.path))
