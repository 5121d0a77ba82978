"""Judges one column by its name and by a sample of its values, whichever format they came from."""

import re
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.inference.integers import (
    are_in_the_range_of_times,
    are_times,
    could_number_the_rows,
    fill_their_range,
    why_ids,
)
from hashweave.data.inference.texts import OTHER_LIST, few_distinct, present_texts, trimmed
from hashweave.data.inference.words import Hint, hint_of, mentions_a_time, names_numbers
from hashweave.data.values.canonical import TRUTH
from hashweave.data.values.dates import TO_THE_HOUR, packed_dates, read_dates
from hashweave.data.values.lists import DEFAULT_SEPARATOR, IN_BRACKETS, read_lists
from hashweave.data.values.numbers import NUMBER, Mark, read_numbers
from hashweave.data.values.text import EXACT_FLOATS, bytes_of
from hashweave.data.values.vectors import SPARK_JSON, SPARSE_TEXT, read_vectors

Role = Literal["number", "id", "list", "date", "vector", "dropped"]

# As spreadsheets show numbers: $12, 5%, 12 kg or #DIV/0!
_DRESSED_NUMBER = (
    r"^[-+(]?[$€£]?\pZ?[-+]?\d+([,.'\pZ]\d{3})*([.,]\d+)?(\pZ?[%$€£]|\pZ\pL{1,3}|\))?$|^#[a-z/0]+[!?]$"
)
_INDEX_NAME = re.compile(r"__index_level_\d+__")
_SPARKS = f"{SPARSE_TEXT}|{SPARK_JSON}"
_ITEM = rf"(np\.\w+\()?({NUMBER}|null|none|na)\)?"
_NUMBER_LIST = rf"^[\[{{(]?\s*({_ITEM}([\s,;|]+(\.\.\.[\s,]*)?|\s*[\]}})]?$))+[\]}})]?$"
_MAY_BE_A_DATE = r"\d[-/.:年 ,]|\d{8}[t_]"
_SOME = 2000
_LONGEST_VECTOR = 4096
_JUDGED_VECTOR_BYTES = 2**23
_PAIRS_OF_LETTERS = ({"t", "f"}, {"y", "n"})
_THOUSANDS = r"^-?(\d+|\d{1,3}([, ]\d{3})+)([.,]\d+)?$"


class Verdict(NamedTuple):
    role: Role
    reason: str
    needs_repeats: bool = False  # it is dropped if it is unique to each row
    separator: str = DEFAULT_SEPARATOR
    length: int = 0  # of a vector, unless that varies
    order: str = ""  # of a date's digits


FRACTIONS = Verdict("number", "numbers with fractions")


def _holds(texts: pa.Array, marks: str) -> bool:
    """Whether any of these characters stands anywhere. It takes a hundredth of a pattern's time."""
    raw = bytes_of(texts).tobytes()
    return any(mark.encode() in raw for mark in marks)


def _share(texts: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(texts, pattern)).as_py()


def _some(texts: pa.Array) -> pa.Array:
    """Enough for a question that is about most of them."""
    return (
        texts.take(np.random.default_rng(0).integers(len(texts), size=_SOME)) if len(texts) > _SOME else texts
    )


def _all_match(texts: pa.Array, pattern: str) -> bool:
    return _share(texts[:100], pattern) == 1 and _share(texts, pattern) == 1


def _separates_items(texts: pa.Array, mark: str) -> bool:
    """Marks also stand inside ids, but then each has as many; and in prose, whose parts do not repeat."""
    if not _holds(texts, mark):
        return False
    counts = pc.count_substring(texts, mark).to_numpy()
    if np.mean(counts > (mark != DEFAULT_SEPARATOR)) < 0.2 or counts.min() == counts.max():
        return False
    items = read_lists(distinct := texts.unique(), mark).texts
    if mark == DEFAULT_SEPARATOR:
        return len(items.unique()) < 2 * len(distinct) + 50
    are_numbers = _share(texts, _THOUSANDS) > 0.95 and _share(texts, r"^-?\d\d?[, ]") > 0
    is_prose = mark == " " and _share(items, r"^\d+$") < 1
    return not are_numbers and not is_prose and 2 * len(items.unique()) < len(items)


def has_true_and_false(sample: pa.Array) -> bool:
    """Beside a few other values, such as unknown."""
    spellings = set(present_texts(few_distinct(sample)).to_pylist())
    return {"true", "false"} <= spellings and len(spellings) <= 5


def are_booleans(sample: pa.Array) -> bool:
    """Letters alone may be codes, such as F for female, so a pair of them must be whole."""
    spellings = set(present_texts(few_distinct(sample)).to_pylist())
    letters = spellings & set().union(*_PAIRS_OF_LETTERS)
    if not spellings <= set(TRUTH) or (letters and letters not in _PAIRS_OF_LETTERS):
        return False
    return len({TRUTH[text] for text in spellings}) == 2 or not spellings.isdisjoint({"true", "false"})


def judge_vectors(texts: pa.Array, *, may_be_ids: bool = True) -> Verdict | None:
    """`texts` are in lower case, and none is missing."""
    texts = texts[:: 1 + texts.nbytes // _JUDGED_VECTOR_BYTES]
    is_sparks = _share(texts, _SPARKS) > 0
    if not is_sparks and _share(texts, rf"{_NUMBER_LIST}|^(\[\]|\{{\}})$") < 0.9:
        return None
    if _share(texts, r"^[\[{(]") < 0.5 and np.mean(read_numbers(texts, Mark.UNKNOWN).wrong) < 0.5:
        return None  # such as 1,234.5
    vectors = read_vectors(texts)
    lengths = vectors.lengths[vectors.lengths > 0]
    if not len(lengths):
        return None
    usual = int(np.median(lengths))
    if is_sparks and usual > _LONGEST_VECTOR:
        return Verdict("list", f"the places among {usual:,} at which a vector is not 0", separator="")
    is_fixed = np.mean(lengths == usual) > 0.999 and usual <= _LONGEST_VECTOR
    has_fractions = len(np.unique(vectors.rows[vectors.values % 1 > 0])) > 0.2 * len(lengths)
    distinct = np.unique(np.nan_to_num(vectors.values))
    # Padding may be negative, but no other id is. Nor would a long list of ids repeat two of them.
    are_no_ids = np.count_nonzero(distinct < 0) > 1 and abs(distinct).max(initial=0) < 2**15
    if may_be_ids and not (
        is_sparks or has_fractions or (is_fixed and (are_no_ids or len(distinct) <= 2 < usual))
    ):
        return None
    if is_fixed:
        return Verdict("vector", f"{usual:,} numbers in each row", length=usual)
    return Verdict(
        "vector", "lists of many lengths, or very long, so it reads their count, mean, ends and last"
    )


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
    if are_in_the_range_of_times(values) if is_named else are_times(values):
        return Verdict("date", "numbers in the range of Unix times")
    return None


def _are_dates(hint: Hint | None, texts: pa.Array) -> bool:
    some = _some(texts)
    if _share(some, _MAY_BE_A_DATE) < 0.9 or _share(some, f"^({NUMBER})$") > 0.5:
        return False
    if hint in ("number", "entity") and not _share(some, r"\d{4}"):  # a duration of 12:30, version 10.12.11
        return False
    if _share(some, r"^\d+:\d\d$") == 1:  # or minutes and seconds, which only some values would show
        return not read_dates(texts.unique(), "").wrong.any()
    return bool(np.mean(read_dates(some, "").wrong) < 0.1)


def _judge_integers(hint: Hint | None, values: np.ndarray, is_positive: np.ndarray) -> Verdict:
    if hint == "entity":
        return Verdict("id", "integers, under a name for things that are numbered", True)
    if hint == "time":
        return Verdict("number", "integers, under a name for a time")
    if hint == "number":
        return Verdict("number", "integers, under a name for a quantity", fill_their_range(values))
    if np.abs(values).max() >= EXACT_FLOATS:
        return Verdict("id", "integers too long for a quantity", True)
    if reason := why_ids(values.astype(np.int64), is_positive):
        return Verdict("id", reason, True)
    reason = f"integers from {values.min():,.0f} to {values.max():,.0f}, with no sign of ids"
    return Verdict("number", reason, could_number_the_rows(values, is_positive))


def _least_numeric_share(hint: Hint | None, has_fractions: bool) -> float:
    """Numbers with a few typos, or with units, must not quietly become ids.

    Reading them as numbers names the first bad value, and the flag that settles it.
    """
    if hint == "number":
        return 0.5
    return 0.9 if has_fractions and hint != "entity" else 0.99


def _judge_values(name: str, texts: pa.Array, mark: Mark, is_positive: np.ndarray) -> Verdict:
    """`texts` are in lower case, and none is missing."""
    hint = hint_of(name)
    if are_booleans(texts) and not _all_match(texts, "^[01]$"):
        return Verdict("number", "true or false")
    if _holds(texts, "e") and _all_match(texts, "^[0-9a-f]{6,}$") and not _all_match(texts, r"^\d+e\d\d?$"):
        return Verdict("id", "hexadecimal digits", True)
    values, wrong, in_doubt = read_numbers(texts, mark)
    is_digits = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-")).to_numpy(False)
    is_whole = is_digits | ((values == np.floor(values)) & (abs(values) < EXACT_FLOATS))
    # Among text, one code such as 12E-3 is no sign of a quantity.
    has_fractions = bool(np.mean(~wrong & ~is_whole) > (0.1 if wrong.any() else 0))
    if hint not in ("number", "time") and _share(texts, r"^0\d+$") > (0.01 if has_fractions else 0):
        return Verdict("id", "digits with leading zeros", True)
    dressed = pc.match_substring_regex(texts.filter(wrong), _DRESSED_NUMBER).true_count
    if (np.sum(~wrong) + dressed) / len(texts) < _least_numeric_share(hint, has_fractions):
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
    if not _holds(texts, "[{"):
        return False
    some = _some(texts)
    has_lists = _share(some, r"^\[|,") > 0  # a GUID stands in braces too
    return _share(some, _SPARKS) > 0 or (has_lists and _share(some, IN_BRACKETS) > 0.5)


def is_unnamed(name: str) -> bool:
    return re.fullmatch(r"unnamed:? \d+", name.lower()) is not None


def judge(name: str, sample: pa.Array, mark: Mark, is_positive: np.ndarray) -> Verdict:
    if _INDEX_NAME.fullmatch(name):
        return Verdict("dropped", "the index of a pandas frame")
    texts, is_present = trimmed(sample)
    hint = hint_of(name)
    if not is_present.any():
        if is_unnamed(name):
            return Verdict("dropped", "no name, and no values")
        return Verdict("number" if hint in ("number", "time") else "id", "no values so far, so by its name")
    texts = texts.filter(is_present)
    if _are_in_brackets(texts):
        if pc.mean(pc.equal(texts, OTHER_LIST)).as_py() > 0.2:
            return Verdict("dropped", "maps, or lists of records or of lists")
        return judge_vectors(texts, may_be_ids=not names_numbers(name)) or Verdict(
            "list", "its values are lists"
        )
    if hint != "id" and _are_dates(hint, texts):
        return Verdict("date", "dates or times")
    if separator := next(
        (own for own in (DEFAULT_SEPARATOR, ";", ",", " ") if _separates_items(texts, own)), None
    ):
        return Verdict("list", "several items, which recur in other rows", separator=separator)
    if hint == "id":
        by_values = (
            _judge_values(name, texts, mark, is_positive[is_present]) if mentions_a_time(name) else None
        )
        return by_values if by_values and by_values.role == "date" else Verdict("id", "its name", True)
    vectors = judge_vectors(texts) if _share(_some(texts), r"\d[\s,;|]+[-+.\d]") > 0.5 else None
    return vectors or _judge_values(name, texts, mark, is_positive[is_present])
