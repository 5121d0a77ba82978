"""Labels as class numbers. Of two classes, 1 is the one whose probability is predicted."""

import decimal
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hashweave.data.chunks import Chunk
from hashweave.data.names import some
from hashweave.data.values.canonical import canonical_spaces
from hashweave.data.values.numbers import MISSING
from hashweave.data.values.plain_fields import fill_plain_labels, plain_labels
from hashweave.data.values.text import as_text, distinct_texts
from hashweave.errors import InputError
from hashweave.ranks import Ranks

MOST_CLASSES = 10_000
_BINARY = {"0": 0, "-1": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}
_LETTERS = ({"f": 0, "t": 1}, {"n": 0, "y": 1})  # which are also classes like any other
_SPELLINGS = _BINARY | _LETTERS[0] | _LETTERS[1]
_OTHER_NEGATIVE = {"0": "-1", "-1": "0"}
_NUMERAL = re.compile(r"[-+]?[0-9]{1,30}([.,][0-9]{0,30})?(e[-+]?0*[0-9]{1,2})?")
_WHOLE = re.compile(r"-?[0-9]+")
_FRACTIONAL = re.compile(r"[-+]?[0-9]*[.,][0-9][0-9,]*(e[-+]?[0-9]+)?|[-+]?[0-9]+e-[0-9]+|[-+]?inf")
_STRAY_ROWS, _STRAY_SHARE = 10, 0.01


def class_name(text: str) -> str:
    """+1 and 1.0 are 1, and TRUE is true."""
    text = canonical_spaces(text).replace("\u2212", "-")
    if _NUMERAL.fullmatch(text.lower()) and (value := decimal.Decimal(text.replace(",", "."))) == int(value):
        return str(int(value))
    return text.lower() if text.lower() in _BINARY else text


def _is_number(name: str) -> bool:
    return _WHOLE.fullmatch(name) is not None


class LabelTexts(NamedTuple):
    """Of the rows that are good so far, so that no other can bring a class."""

    distinct: list[str]
    indices: np.ndarray
    rows: np.ndarray | slice


class Labels:
    """Numbers the labels of chunks. No `classes` stands for the usual spellings of two."""

    def __init__(self, column: str, classes: Sequence[str], hint: str = "") -> None:
        self._column, self._classes, self._hint = column, list(classes), hint and f". {hint}"
        self._numbers = {canonical_spaces(name).casefold(): index for index, name in enumerate(classes)}
        if self._numbers in _LETTERS:
            self._numbers = _BINARY | self._numbers
        self._negatives: set[tuple[str, str]] = set()  # a file, and "0" or "-1"
        self._accepted: dict[str, dict[str, int]] = {}  # by file and text
        self._plain: dict[str, np.ndarray] = {}  # some of the same, for a kernel

    def files_with_both_negatives(self, ranks: Ranks) -> list[str]:
        pairs = {(origin, name) for own in ranks.values(list(self._negatives)) for origin, name in own}
        return sorted(origin for origin, name in pairs if name == "0" and (origin, "-1") in pairs)

    def _number(self, name: str, origin: str) -> int | str:
        """Or what is wrong with it."""
        if self._classes:
            unknown = f"which is not among the model's classes, {some(self._classes, 10)}"
            return self._numbers.get(name.casefold(), unknown)
        if name.lower() not in _SPELLINGS:
            return "but a label must be 0/1, -1/1, true/false, t/f, yes/no or y/n"
        if other := _OTHER_NEGATIVE.get(name):
            if (origin, other) in self._negatives:
                return f"but earlier rows have {other} for the negative class"
            self._negatives.add((origin, name))
        return _SPELLINGS[name.lower()]

    def fill_if_known(self, chunk: Chunk, numbers: np.ndarray) -> LabelTexts | None:
        """For any thread. If some text is new to the file, `fill` must follow, with what this returns."""
        plain = None if chunk.faults else self._plain.get(chunk.origin)
        if (
            plain is not None
            and chunk.fields
            and fill_plain_labels(chunk.fields, self._column, plain, numbers)
        ):
            return None
        column, accepted = as_text(chunk.columns[self._column])[0], self._accepted.get(chunk.origin, {})
        rows = chunk.are_good() if chunk.faults else slice(None)
        texts = LabelTexts(*distinct_texts(column.filter(rows) if chunk.faults else column), rows)
        known = [accepted.get(text, -1) for text in texts.distinct]
        if -1 in known:
            return texts
        numbers[rows] = np.array(known, np.int32).take(texts.indices)
        return None

    def fill(self, chunk: Chunk, texts: LabelTexts, numbers: np.ndarray) -> None:
        """Chunk after chunk, in their order."""
        known, problems, accepted = [], [], self._accepted.setdefault(chunk.origin, {})
        for text in texts.distinct:
            if isinstance(number := self._number(class_name(text), chunk.origin), str):
                problems.append(number)
            else:
                accepted[text] = number
            known.append(accepted.get(text, -1))
        numbers[texts.rows] = np.array(known, np.int32).take(texts.indices)
        if chunk.fields and self._column in chunk.fields.places:  # and is no folder's name
            self._plain[chunk.origin] = plain_labels(accepted)
        if problems:
            chunk.reject(self._column, numbers < 0, problems[0] + self._hint)


class Settled(NamedTuple):
    classes: tuple[str, ...]
    numbers: np.ndarray | None  # the final one for each that was given out; None if some labels are strays


def _without_strays(counts: Counter[str]) -> list[str]:
    """A typo, or a header that stands twice, must not turn into a class."""
    most = _STRAY_SHARE * counts.total()
    for is_kept in (_is_number, lambda name: not _is_number(name)):
        if sum(count for name, count in counts.items() if not is_kept(name) and name not in _BINARY) < most:
            counts = Counter(
                {name: count for name, count in counts.items() if is_kept(name) or name in _BINARY}
            )
            break
    others = {
        name: count for name, count in counts.most_common()[2:] if name not in ("true", "false", "yes", "no")
    }
    are_strays = sum(others.values()) < most and max(others.values(), default=0) < _STRAY_ROWS
    return [name for name in counts if not (are_strays and name in others)]


def _spell_two_classes(names: Sequence[str]) -> bool:
    """A pair of letters alone keeps its names. Beside a word or a digit, it is another spelling of those."""
    others = {name.lower() for name in names} - set(_BINARY)
    return not others or (len(others) < len(names) and any(others == set(pair) for pair in _LETTERS))


class GatheredLabels(Labels):
    """Takes each new label for a class."""

    def __init__(self, column: str) -> None:
        super().__init__(column, ())

    def _number(self, name: str, origin: str) -> int | str:
        if name in _OTHER_NEGATIVE:
            self._negatives.add((origin, name))
        if (key := name.casefold()) not in self._numbers:
            if key in MISSING or _FRACTIONAL.fullmatch(key):
                return "but a label must be one class: a whole number or a word"
            if len(self._classes) == MOST_CLASSES:
                return f"but there are already {MOST_CLASSES:,} classes, which is the limit"
            self._numbers[key] = len(self._classes)
            self._classes.append(name)
        number = self._numbers[key]
        self._classes[number] = max(
            self._classes[number], name
        )  # so that the order of the rows does not choose
        return number

    def settled(self, counts: np.ndarray, ranks: Ranks) -> Settled:
        """`counts` are of the rows that got each number, but for those of weight 0."""
        own = list(zip(self._classes, np.pad(counts, (0, len(self._classes))).tolist(), strict=False))
        pairs = sorted(pair for share in ranks.values(own) for pair in share)
        spellings = {name.casefold(): name for name, _ in pairs}
        if len(spellings) > MOST_CLASSES:
            raise InputError(f"there are {len(spellings):,} classes, and the limit is {MOST_CLASSES:,}")
        totals: Counter[str] = Counter()
        for name, count in pairs:
            totals[spellings[name.casefold()]] += count
        names, is_mixed = _without_strays(totals), self.files_with_both_negatives(ranks)
        if _spell_two_classes(names) and not (is_mixed and {"0", "-1"} <= set(names)):
            classes: tuple[str, ...] = ()
            places = _SPELLINGS
        else:
            classes = tuple(sorted(names, key=int if all(map(_is_number, names)) else str.casefold))
            places = {name.casefold(): index for index, name in enumerate(classes)}
        if len(names) < len(totals):
            return Settled(classes, None)
        return Settled(classes, np.array([places[key] for key in self._numbers], np.int32))
