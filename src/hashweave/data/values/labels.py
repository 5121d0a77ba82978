"""Labels as class numbers. Of two classes, 1 is the one whose probability is predicted."""

import decimal
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.chunks import Chunk, field_bounds, text_kernel
from hashweave.data.names import some
from hashweave.data.values.ids import canonical_spaces, hash_ids, id_of
from hashweave.data.values.numbers import MISSING
from hashweave.data.values.text import as_text, distinct_texts
from hashweave.distributed import Ranks
from hashweave.errors import InputError, setting

MAX_CLASSES = 10_000
BLANK = 2 * MAX_CLASSES  # in place of a class number
_BLANKS = set(MISSING) - {"none", "?", "-", "."}  # which could be meant as classes
_NO_CLASS = "0.5e-999"
_MAX_NUMBERED_CLASSES = 100
_MAX_KERNEL_LABELS = 16  # each is tried in turn
_BINARY = {"0": 0, "-1": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}
_LETTERS = ({"f": 0, "t": 1}, {"n": 0, "y": 1})  # which are also classes like any other
_SPELLINGS = _BINARY | _LETTERS[0] | _LETTERS[1]
_OTHER_NEGATIVE = {"0": "-1", "-1": "0"}
_NUMERAL = re.compile(r"[-+]?[0-9]{1,30}([.,][0-9]{0,30})?(e[-+]?0*[0-9]{1,2})?")
_WHOLE = re.compile(r"-?[0-9]+")
_FRACTIONAL = re.compile(r"[-+]?[0-9]*[.,][0-9][0-9,]*(e[-+]?[0-9]+)?|[-+]?[0-9]+e-[0-9]+|[-+]?inf")
_STRAY_ROWS = 10
_STRAY_SHARE = 0.01
_STRAY_SHARE_BESIDE_BINARY = 0.1  # a third label beside 0 and 1 is likelier a mistake


def class_name(text: str) -> str:
    """Return a label's one spelling: +1 and 1.0 are 1, and TRUE is true."""
    text = canonical_spaces(text).replace("\u2212", "-")
    value = decimal.Decimal(text.replace(",", ".")) if _NUMERAL.fullmatch(text.lower()) else None
    if value is not None and value == int(value):
        return str(int(value))
    return text.lower() if text.lower() in _BINARY else text


@text_kernel
def _fill_known(
    text: np.ndarray, bounds: np.ndarray, column: int, known: np.ndarray, out: np.ndarray
) -> bool:
    """Number the labels where they lie in a text. Tell whether `known`, of ids and numbers, has them all."""
    for row in range(len(bounds)):
        start, end, _ = field_bounds(bounds, row, column)
        label = np.int64(id_of(text, start, end))
        number = -1
        for index in range(len(known)):
            number = known[index, 1] if known[index, 0] == label else number
        if number < 0:
            return False
        out[row] = number
    return True


class Labels:
    """Numbers the labels of chunks. No `classes` stands for the usual spellings of two."""

    def __init__(
        self, column: str, classes: Sequence[str], hint: str = "", *, may_be_blank: bool = False
    ) -> None:
        self._column = column
        self._blanks = _BLANKS - {name.casefold() for name in classes} if may_be_blank else set()
        self._classes = list(classes)
        self._hint = hint and f". {hint}"
        self._numbers = {canonical_spaces(name).casefold(): index for index, name in enumerate(classes)}
        if self._numbers in _LETTERS:
            self._numbers = _BINARY | self._numbers
        self._negatives: set[tuple[str, str]] = set()  # a file, and "0" or "-1"
        self._accepted: dict[str, dict[str, int]] = {}  # by file and text
        self._plain: dict[str, np.ndarray] = {}  # some of the same, for a kernel

    def _files_with_both_negatives(self, ranks: Ranks) -> list[str]:
        pairs = set().union(*ranks.all_gather_object(self._negatives))
        return sorted(origin for origin, name in pairs if name == "0" and (origin, "-1") in pairs)

    def refuse_both_negatives(self, ranks: Ranks) -> None:
        """Raise if a file has both 0 and -1 for two classes, though no one rank has seen that."""
        for origin in self._files_with_both_negatives(ranks):
            raise InputError(f"{origin.rpartition(',')[0]} has both 0 and -1 as labels")

    def _number(self, name: str, origin: str) -> int | str:
        """Return a label's number, or what is wrong with it."""
        if self._classes:
            unknown = f"which is not among the model's classes, {some(self._classes, 10)}"
            return self._numbers.get(name.casefold(), unknown)
        if name.lower() not in _SPELLINGS:
            return "but a label must be 0/1, -1/1, true/false, t/f, yes/no or y/n"
        if name in _OTHER_NEGATIVE:
            if (origin, _OTHER_NEGATIVE[name]) in self._negatives:
                return f"but earlier rows have {_OTHER_NEGATIVE[name]} for the negative class"
            self._negatives.add((origin, name))
        return _SPELLINGS[name.lower()]

    def fill_known(self, chunk: Chunk, numbers: np.ndarray) -> list[str]:
        """Number the labels, on any thread. Return those that are new to the file, which get -1."""
        fields = chunk.fields
        if fields and chunk.origin in self._plain and not chunk.faults:
            place = fields.places[self._column]
            if _fill_known(fields.text, fields.bounds, place, self._plain[chunk.origin], numbers):
                return []
        column, refused = as_text(chunk.columns[self._column])
        if refused.any():  # such as a float with a fraction, which must not pass for a blank
            column = pc.if_else(pa.array(refused), _NO_CLASS, column)
        rows = chunk.are_good() if chunk.faults else slice(None)  # so that no bad row can bring a class
        distinct, indices = distinct_texts(column.filter(rows) if chunk.faults else column)
        known = [self._accepted.get(chunk.origin, {}).get(text, -1) for text in distinct]
        numbers[rows] = np.array(known, np.int32).take(indices)
        return [text for text, number in zip(distinct, known, strict=True) if number < 0]

    def fill_new(self, chunk: Chunk, texts: list[str], numbers: np.ndarray) -> None:
        """Number the labels that `fill_known` has returned. Chunks must come in their order."""
        names = {text: class_name(text) for text in texts}
        results = {
            text: BLANK if name.casefold() in self._blanks else self._number(name, chunk.origin)
            for text, name in names.items()
        }
        problems = [result for result in results.values() if isinstance(result, str)]
        accepted = self._accepted.setdefault(chunk.origin, {})
        accepted |= {text: result for text, result in results.items() if isinstance(result, int)}
        plain = [text for text in accepted if '"' not in text][:_MAX_KERNEL_LABELS]
        if plain and chunk.fields and self._column in chunk.fields:  # and is no folder's name
            known = np.array([accepted[text] for text in plain])
            self._plain[chunk.origin] = np.stack([hash_ids(pa.array(plain)), known], 1)
        if self.fill_known(chunk, numbers):
            chunk.reject(self._column, numbers < 0, problems[0] + self._hint)


def _without_strays(counts: Counter[str]) -> list[str]:
    """Return the labels that are classes. A typo, or a header that stands twice, must not become one."""
    max_strays = _STRAY_SHARE * counts.total()
    for are_numbers in (True, False):
        kept = [name for name in counts if bool(_WHOLE.fullmatch(name)) == are_numbers or name in _BINARY]
        if counts.total() - sum(counts[name] for name in kept) < max_strays:
            counts = Counter({name: counts[name] for name in kept})
            break
    others = {name: n for name, n in counts.most_common()[2:] if name not in ("true", "false", "yes", "no")}
    if all(name in _BINARY for name, _ in counts.most_common(2)):
        max_strays = _STRAY_SHARE_BESIDE_BINARY * counts.total()
    are_strays = sum(others.values()) < max_strays and max(others.values(), default=0) < _STRAY_ROWS
    return [name for name in counts if not (are_strays and name in others)]


def _spell_two_classes(names: Sequence[str]) -> bool:
    """Tell whether these are usual spellings of two classes. A pair of letters alone keeps its names."""
    others = {name.lower() for name in names} - set(_BINARY)
    return not others or (len(others) < len(names) and any(others == set(pair) for pair in _LETTERS))


def _in_order(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=int if all(map(_WHOLE.fullmatch, names)) else str.casefold))


def named_classes(labels: Sequence[str]) -> tuple[str, ...]:
    """Return a schema's classes for labels that are known to be distinct ones."""
    names = list(map(class_name, labels))
    if len({name.casefold() for name in names}) < len(names):
        problem = "must differ by more than case, spaces or a number's form"
        raise InputError(f"the classes {some(labels)} {problem}")
    if _spell_two_classes(names) and len({_SPELLINGS[name.lower()] for name in names}) == len(names):
        return ()
    return _in_order(names)


def class_number(label: str, classes: Sequence[str]) -> int | None:
    """Return the place of a label among a schema's classes, if it has one."""
    number = Labels("", classes)._number(class_name(label), "")
    return None if isinstance(number, str) else number


def if_amounts() -> str:
    return f"To predict an amount, use {setting('task', 'regress')}"


def refuse_amounts(label: str, classes: Sequence[str], *, may_fill_a_range: bool, remedy: str) -> None:
    """Raise for so many whole numbers that they are likely amounts, unless they may count the classes."""
    if len(classes) <= _MAX_NUMBERED_CLASSES or not all(map(_WHOLE.fullmatch, classes)):
        return
    numbers = sorted(map(int, classes))
    if not may_fill_a_range or numbers[-1] - numbers[0] >= len(numbers):
        problem = f"{label!r} has {len(classes):,} whole numbers, as an amount would"
        raise InputError(f"{problem}. {if_amounts()}. If they are classes, {remedy}")


def require_two_classes(what: str, counts: np.ndarray, classes: Sequence[str] = (), hint: str = "") -> None:
    if not counts.any():
        raise InputError(f"there are no {what}. {hint}".strip())
    if np.count_nonzero(counts) == 1:
        label = (classes or "01")[int(counts.argmax())]
        problem = f"all {counts.sum():,} {what} have label {label}: that is one class, and two are needed"
        raise InputError(f"{problem}. {hint}".strip())


class GatheredLabels(Labels):
    """Takes each new label for a class."""

    def __init__(self, column: str, *, may_be_blank: bool = False) -> None:
        super().__init__(column, (), may_be_blank=may_be_blank)
        # 0 and 1 are kept for their usual spellings, so that such rows need no second pass to renumber them.
        self._classes = ["", ""]

    def _number(self, name: str, origin: str) -> int | str:
        key = name.casefold()
        if name in _OTHER_NEGATIVE:
            self._negatives.add((origin, name))
        if key not in self._numbers:
            if key in MISSING or _FRACTIONAL.fullmatch(key):
                hint = f". {if_amounts()}" * (key not in MISSING)
                return f"but a label must be one class: a whole number or a word{hint}"
            if len(self._numbers) == MAX_CLASSES:
                return f"but there are already {MAX_CLASSES:,} classes, which is the limit. {if_amounts()}"
            is_free = key in _SPELLINGS and not self._classes[_SPELLINGS[key]]
            self._numbers[key] = _SPELLINGS[key] if is_free else len(self._classes)
            self._classes += [] if is_free else [""]
        number = self._numbers[key]
        self._classes[number] = max(self._classes[number], name)  # so that the rows' order does not choose
        return number

    def settled(self, counts: np.ndarray, ranks: Ranks) -> tuple[tuple[str, ...], np.ndarray | None]:
        """Return the classes, and the final number for each that was given out, or None if some are strays.

        `counts` are of the rows that got each number, but for those of weight 0.
        """
        counts = np.pad(counts, (0, len(self._classes)))
        local = [(self._classes[number], int(counts[number])) for number in self._numbers.values()]
        pairs = sorted(pair for share in ranks.all_gather_object(local) for pair in share)
        spellings = {name.casefold(): name for name, _ in pairs}
        if len(spellings) > MAX_CLASSES:
            raise InputError(f"there are {len(spellings):,} classes, and the limit is {MAX_CLASSES:,}")
        totals: Counter[str] = Counter()
        for name, count in pairs:
            totals[spellings[name.casefold()]] += count
        names = _without_strays(totals)
        is_mixed = self._files_with_both_negatives(ranks) and {"0", "-1"} <= set(names)
        classes = () if _spell_two_classes(names) and not is_mixed else _in_order(names)
        if len(names) < len(totals):
            return classes, None
        places = {name.casefold(): index for index, name in enumerate(classes)} or _SPELLINGS
        numbers = np.arange(len(self._classes), dtype=np.int32)
        numbers[list(self._numbers.values())] = [places[key] for key in self._numbers]
        return classes, numbers
