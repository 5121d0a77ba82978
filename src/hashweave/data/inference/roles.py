"""Judges one column by its name and by a sample of its values, whichever format they came from."""

import math
import re
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.inference.sample import OTHER_LIST, few_distinct, trimmed
from hashweave.data.inference.words import UNNAMED, Hint, hint_of, mentions_a_time, names_numbers
from hashweave.data.values.dates import TO_THE_HOUR, DateColumn, packed_dates
from hashweave.data.values.ids import TRUTH
from hashweave.data.values.lists import DEFAULT_SEPARATOR, IN_BRACKETS, SPARK_TEXT, read_lists, read_vectors
from hashweave.data.values.numbers import NUMBER, Mark, read_numbers
from hashweave.data.values.text import EXACT_FLOATS, holds

_MIN_DISTINCT = 20
_MIN_ROWS_EACH = 2
_UNIX_TIMES = (9e8, 2.3e9)  # in seconds
_MAX_LOG_SECONDS = 7e8
_CLIPPED_SQUARE = 9.0  # so that one step or peak in a number's effect does not pass for an id's

Role = Literal["number", "id", "list", "date", "vector", "dropped"]

# As spreadsheets show numbers: $12, 5%, 12 kg or #DIV/0!
_AMOUNT = r"[-+]?\d+([,.'\pZ]\d{3})*([.,]\d+)?"
_DRESSED_NUMBER = rf"^[-+(]?[$€£]?\pZ?{_AMOUNT}(\pZ?[%$€£]|\pZ\pL{{1,3}}|\))?$|^#[a-z/0]+[!?]$"
_INDEX_NAME = re.compile(r"__index_level_\d+__")
_ITEM = rf"(np\.\w+\()?({NUMBER}|null|none|na)\)?"
_NUMBER_LIST = rf"^[\[{{(]?\s*({_ITEM}([\s,;|]+(\.\.\.[\s,]*)?|\s*[\]}})]?$))+[\]}})]?$"
_MAY_BE_A_DATE = r"\d[-/.:年 ,]|\d{8}[t_]"
_SUBSAMPLE_ROWS = 2000
_MAX_VECTOR_LENGTH = 4096
_JUDGED_VECTOR_BYTES = 2**23
_PAIRS_OF_LETTERS = ({"t", "f"}, {"y", "n"})
_THOUSANDS = r"^-?(\d+|\d{1,3}([, ]\d{3})+)([.,]\d+)?$"


def _neighbours_differ(values: np.ndarray, counts: np.ndarray, positives: np.ndarray) -> bool:
    """Tell whether a value's share of positives is further from its two neighbours' than chance explains."""
    rate = positives.sum() / counts.sum()
    values, counts, shares = np.stack([values, counts, positives / counts])[:, counts >= _MIN_ROWS_EACH]
    if len(values) < 7 or not 0 < rate < 1:
        return False
    toward_next = (values[1:-1] - values[:-2]) / (values[2:] - values[:-2])
    residuals = shares[1:-1] - (1 - toward_next) * shares[:-2] - toward_next * shares[2:]
    chance = 1 / counts[1:-1] + (1 - toward_next) ** 2 / counts[:-2] + toward_next**2 / counts[2:]
    squares = np.minimum(residuals**2 / (chance * rate * (1 - rate)), _CLIPPED_SQUARE)
    return bool(squares.mean() > 1.2 + 8 / math.sqrt(len(squares)))


def _repeat_in_isolation(values: np.ndarray, counts: np.ndarray) -> bool:
    steps = np.diff(values)
    is_far = steps > 3 * np.gcd.reduce(steps)  # round numbers have neighbours too
    is_alone = np.append(True, is_far) & np.append(is_far, True)
    repeats = counts - 1
    return bool(repeats.sum() > 0.1 * counts.sum() and repeats[is_alone].sum() > 0.5 * repeats.sum())


def _repeat_unevenly(values: np.ndarray, counts: np.ndarray) -> bool:
    """Tell whether many integers are far more common than the next ones, though they are not round."""
    is_next = np.diff(values) == 1
    neighbours = np.maximum(np.append(0, counts[:-1] * is_next), np.append(counts[1:] * is_next, 0))
    # Amounts heap at round numbers, at prices that end in 9, and at whole packs, minutes or bytes.
    is_round = (values[:, None] % [5, 10, 6, 8] == [0, 9, 0, 0]).any(1)
    stands_out = (counts >= 4 * (neighbours + 1)) & ~is_round
    return bool(stands_out.sum() >= 50 and counts[stands_out].sum() > 0.2 * counts[counts > 1].sum())


def _are_uniform(integers: np.ndarray, within: float) -> bool:
    low, *quartiles, high = np.quantile(integers, [0, 0.25, 0.5, 0.75, 1])
    return bool(np.abs((np.array(quartiles) - low) / max(high - low, 1) - [0.25, 0.5, 0.75]).max() < within)


def _are_in_order(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool(max(np.sum(steps >= 0), np.sum(steps <= 0)) > 0.9 * len(steps))


def _are_times(values: np.ndarray, is_named: bool) -> bool:
    """Tell Unix times from account numbers, which are not in order, and are far apart or repeat."""
    first, last = _UNIX_TIMES
    readings = (values / unit for unit in (1, 1e3, 1e6, 1e9))
    spans = [np.ptp(seconds) for seconds in readings if first < seconds.min() and seconds.max() < last]
    if not spans or is_named:
        return bool(spans)
    share = len(np.unique(values)) / len(values)
    return share > 0.01 if _are_in_order(values) else share > 0.5 and spans[0] < _MAX_LOG_SECONDS


def _fill_their_range(values: np.ndarray) -> bool:
    return bool(np.ptp(values) < 2 * len(values))


def _could_number_the_rows(values: np.ndarray, is_positive: np.ndarray) -> bool:
    """Tell row numbers from large amounts, which are skewed, or tell something of the label."""
    if _fill_their_range(values) or _are_in_order(values):
        return True
    centred = values - values.mean()
    labels = is_positive - is_positive.mean()
    tells = abs(centred @ labels) > 4 * math.sqrt(len(values)) * centred.std() * labels.std()
    return not tells and _are_uniform(values, within=0.15)


def _why_ids(integers: np.ndarray, is_positive: np.ndarray) -> str | None:
    """Return why these integers seem to be ids, or None if they seem to be quantities.

    An id taken for a number loses all its signal, and a number taken for an id little. So doubt favours ids.
    """
    values, inverse, counts = np.unique(integers, return_inverse=True, return_counts=True)
    if len(values) >= _MIN_DISTINCT and _repeat_in_isolation(values, counts):
        return "integers that repeat, while those next to them do not occur"
    if _repeat_unevenly(values, counts):
        return "integers that are far more common than the next ones"
    if _neighbours_differ(values, counts, np.bincount(inverse, is_positive)):
        return "integers whose labels are unlike those of the next integers"
    if 2 * len(values) > len(integers):
        return None
    low, high = np.quantile(integers, [0.1, 0.9])
    if low >= 1000 and high < 10 * low and len(integers) > 20 * len(values) and np.gcd.reduce(values) % 10:
        return "repeating integers of about one length, as codes are"
    if len(values) > 200 and values[0] >= 0 and _are_uniform(integers, within=0.05):
        return "many integers, evenly spread"
    return None


class Verdict(NamedTuple):
    role: Role
    reason: str
    needs_repeats: bool = False  # it is dropped if it is unique to each row
    separator: str = DEFAULT_SEPARATOR
    length: int = 0  # of a vector, unless that varies
    order: str = ""  # of a date's digits


FRACTIONS = Verdict("number", "numbers with fractions")
_SUMMARIZED = "lists of many lengths, or very long, so it reads their count, mean, ends and last"


def _share(texts: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(texts, pattern)).as_py()


def _subsample(texts: pa.Array) -> pa.Array:
    """Return enough of the texts for a question that is about most of them."""
    rows = np.random.default_rng(0).integers(len(texts), size=_SUBSAMPLE_ROWS)
    return texts.take(rows) if len(texts) > _SUBSAMPLE_ROWS else texts


def _all_match(texts: pa.Array, pattern: str) -> bool:
    return _share(texts[:100], pattern) == 1 and _share(texts, pattern) == 1


def _separates_items(texts: pa.Array, mark: str) -> bool:
    """Tell a separator from a mark in ids, which each have as many, or in prose, whose parts are unique."""
    if not holds(texts, mark):
        return False
    counts = pc.count_substring(texts, mark).to_numpy()
    if np.mean(counts > (mark != DEFAULT_SEPARATOR)) < 0.2 or counts.min() == counts.max():
        return False
    items = read_lists(texts.unique(), mark).texts
    if mark == DEFAULT_SEPARATOR:
        return len(items.unique()) < 2 * len(texts.unique()) + 50
    are_numbers = _share(texts, _THOUSANDS) > 0.95 and _share(texts, r"^-?\d\d?[, ]") > 0
    is_prose = mark == " " and _share(items, r"^\d+$") < 1
    return not are_numbers and not is_prose and 2 * len(items.unique()) < len(items)


def are_booleans(sample: pa.Array, allows_others: bool = False) -> bool:
    """Tell whether the values spell true and false, perhaps beside a few others, such as unknown."""
    spellings = few_distinct(sample)
    if allows_others and {"true", "false"} <= spellings and len(spellings) <= 5:
        return True
    # Letters alone may be codes, such as F for female, so a pair of them must be whole.
    letters = spellings & set().union(*_PAIRS_OF_LETTERS)
    if not spellings <= set(TRUTH) or (letters and letters not in _PAIRS_OF_LETTERS):
        return False
    return len({TRUTH[text] for text in spellings}) == 2 or not spellings.isdisjoint({"true", "false"})


def judge_vectors(texts: pa.Array, *, may_be_ids: bool = True) -> Verdict | None:
    """Return a verdict if the texts are lists of numbers. They are in lower case, and none is missing."""
    texts = texts[:: 1 + texts.nbytes // _JUDGED_VECTOR_BYTES]
    is_sparks = _share(texts, SPARK_TEXT) > 0
    if not is_sparks and _share(texts, rf"{_NUMBER_LIST}|^(\[\]|\{{\}})$") < 0.9:
        return None
    if _share(texts, r"^[\[{(]") < 0.5 and np.mean(read_numbers(texts, Mark.UNKNOWN).wrong) < 0.5:
        return None  # such as 1,234.5
    vectors = read_vectors(texts)
    lengths = vectors.lengths[vectors.lengths > 0]
    if not len(lengths):
        return None
    usual = int(np.median(lengths))
    if is_sparks and usual > _MAX_VECTOR_LENGTH:
        return Verdict("list", f"the places among {usual:,} at which a vector is not 0", separator="")
    is_fixed = np.mean(lengths == usual) > 0.999 and usual <= _MAX_VECTOR_LENGTH
    has_fractions = len(np.unique(vectors.rows[vectors.values % 1 > 0])) > 0.2 * len(lengths)
    distinct = np.unique(np.nan_to_num(vectors.values))
    # Padding may be negative, but no other id is. Nor would a long list of ids repeat two of them.
    are_no_ids = np.count_nonzero(distinct < 0) > 1 and abs(distinct).max(initial=0) < 2**15
    are_numbers = is_sparks or has_fractions or (is_fixed and (are_no_ids or len(distinct) <= 2 < usual))
    if may_be_ids and not are_numbers:
        return None
    reason = f"{usual:,} numbers in each row" if is_fixed else _SUMMARIZED
    return Verdict("vector", reason, length=usual if is_fixed else 0)


def _judge_times(name: str, hint: Hint | None, values: np.ndarray) -> Verdict | None:
    values = values[(values != 0) & (values != -1)]
    is_named = hint == "time" or mentions_a_time(name)
    if not len(values) or values.min() < 10**7 or (hint == "number" and not is_named):  # 8 digits at least
        return None
    if hint == "entity" and not is_named and len(np.unique(values)) < 0.95 * len(values):  # last_order is one
        return None
    if not np.isnan(packed_dates(values)).any():
        return Verdict("date", "digits of a year, a month and a day")
    if (is_named or values.min() > 10**9) and not np.isnan(packed_dates(values, TO_THE_HOUR)).any():
        return Verdict("date", "digits of a year, a month, a day and an hour", order=TO_THE_HOUR)
    return Verdict("date", "numbers in the range of Unix times") if _are_times(values, is_named) else None


def _are_dates(hint: Hint | None, texts: pa.Array) -> bool:
    some = _subsample(texts)
    if _share(some, _MAY_BE_A_DATE) < 0.9 or _share(some, f"^({NUMBER})$") > 0.5:
        return False
    if hint in ("number", "entity") and not _share(some, r"\d{4}"):  # a duration of 12:30, version 10.12.11
        return False
    if _share(some, r"^\d+:\d\d$") == 1:  # or minutes and seconds, which only some values would show
        return not DateColumn(texts.unique()).read("").wrong.any()
    return bool(np.mean(DateColumn(some).read("").wrong) < 0.1)


def _judge_integers(hint: Hint | None, values: np.ndarray, is_positive: np.ndarray) -> Verdict:
    if hint == "entity":
        return Verdict("id", "integers, under a name for things that are numbered", True)
    if hint == "time":
        return Verdict("number", "integers, under a name for a time")
    if hint == "number":
        return Verdict("number", "integers, under a name for a quantity", _fill_their_range(values))
    if np.abs(values).max() >= EXACT_FLOATS:
        return Verdict("id", "integers too long for a quantity", True)
    reason = _why_ids(values.astype(np.int64), is_positive)
    if reason:
        return Verdict("id", reason, True)
    reason = f"integers from {values.min():,.0f} to {values.max():,.0f}, with no sign of ids"
    return Verdict("number", reason, _could_number_the_rows(values, is_positive))


def _judge_values(name: str, texts: pa.Array, mark: Mark, is_positive: np.ndarray) -> Verdict:
    """Judge a column of single values. `texts` are in lower case, and none is missing."""
    hint = hint_of(name)
    if are_booleans(texts) and not _all_match(texts, "^[01]$"):
        return Verdict("number", "true or false")
    if holds(texts, "e") and _all_match(texts, "^[0-9a-f]{6,}$") and not _all_match(texts, r"^\d+e\d\d?$"):
        return Verdict("id", "hexadecimal digits", True)
    values, wrong, in_doubt = read_numbers(texts, mark)
    is_digits = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-")).to_numpy(False)
    is_whole = is_digits | ((values == np.floor(values)) & (abs(values) < EXACT_FLOATS))
    # Among text, one code such as 12E-3 is no sign of a quantity.
    has_fractions = bool(np.mean(~wrong & ~is_whole) > (0.1 if wrong.any() else 0))
    if hint not in ("number", "time") and _share(texts, r"^0\d+$") > (0.01 if has_fractions else 0):
        return Verdict("id", "digits with leading zeros", True)
    dressed = pc.match_substring_regex(texts.filter(wrong), _DRESSED_NUMBER).true_count
    # Numbers with typos or units must not quietly become ids. As numbers, the first bad one is reported.
    min_share = 0.5 if hint == "number" else 0.9 if has_fractions and hint != "entity" else 0.99
    if (np.sum(~wrong) + dressed) / len(texts) < min_share:
        return Verdict("id", "text", True)
    is_finite = ~wrong & ~in_doubt & np.isfinite(values)
    times = _judge_times(name, hint, values[is_finite])
    if times is not None:
        return times
    if has_fractions:
        return FRACTIONS
    if not is_finite.any():
        return Verdict("number", "numbers, as a spreadsheet shows them")
    return _judge_integers(hint, values[is_finite], is_positive[is_finite])


def _are_in_brackets(texts: pa.Array) -> bool:
    if not holds(texts, "[{"):
        return False
    some = _subsample(texts)
    has_lists = _share(some, r"^\[|,") > 0  # a GUID stands in braces too
    return _share(some, SPARK_TEXT) > 0 or (has_lists and _share(some, IN_BRACKETS) > 0.5)


def judge(name: str, sample: pa.Array, mark: Mark, is_positive: np.ndarray) -> Verdict:
    if _INDEX_NAME.fullmatch(name):
        return Verdict("dropped", "the index of a pandas frame")
    texts, is_present = trimmed(sample)
    hint = hint_of(name)
    if not is_present.any():
        if UNNAMED.fullmatch(name):
            return Verdict("dropped", "no name, and no values")
        return Verdict("number" if hint in ("number", "time") else "id", "no values so far, so by its name")
    texts = texts.filter(is_present)
    if _are_in_brackets(texts):
        if pc.mean(pc.equal(texts, OTHER_LIST)).as_py() > 0.2:
            return Verdict("dropped", "maps, or lists of records or of lists")
        vectors = judge_vectors(texts, may_be_ids=not names_numbers(name))
        return vectors or Verdict("list", "its values are lists")
    if hint != "id" and _are_dates(hint, texts):
        return Verdict("date", "dates or times")
    for separator in (DEFAULT_SEPARATOR, ";", ",", " "):
        if _separates_items(texts, separator):
            return Verdict("list", "several items, which recur in other rows", separator=separator)
    if hint == "id":
        verdict = _judge_values(name, texts, mark, is_positive[is_present]) if mentions_a_time(name) else None
        return verdict if verdict and verdict.role == "date" else Verdict("id", "its name", True)
    vectors = judge_vectors(texts) if _share(_subsample(texts), r"\d[\s,;|]+[-+.\d]") > 0.5 else None
    return vectors or _judge_values(name, texts, mark, is_positive[is_present])
