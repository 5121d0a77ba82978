"""Judges all columns: by the input's first rows, and again by rows from all over it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hashweave.data.dataset import Dataset
from hashweave.data.inference.roles import (
    FRACTIONS,
    Verdict,
    are_booleans,
    has_true_and_false,
    is_unnamed,
    judge,
    judge_vectors,
)
from hashweave.data.inference.sample import first_rows, is_unique, later_values, spread_rows
from hashweave.data.inference.texts import few_distinct, present_texts
from hashweave.data.prefetch import prefetch_map
from hashweave.data.sources.table import Table, all_columns
from hashweave.data.values.labels import class_name
from hashweave.data.values.text import distinct_texts

# A role that is later here can hold the values of an earlier one.
_GENERALITY = {"dropped": 0, "date": 1, "number": 2, "id": 3, "list": 4, "vector": 4}


class Judgement(NamedTuple):
    verdicts: dict[str, Verdict]  # also of any columns that came to light on the way
    samples: dict[str, pa.Array]  # from the whole input
    booleans: list[str]


def _is_of_the_first_class(labels: pa.Array) -> np.ndarray:
    distinct, indices = distinct_texts(labels)
    names = np.array([class_name(text)[:100] for text in distinct])
    return (names == names[0])[indices]


def _judge_sample(
    dataset: Dataset, table: Table, sample: dict[str, pa.Array], names: Sequence[str], label: str | None
) -> dict[str, Verdict]:
    if not names:
        return {}
    is_positive = (
        np.zeros(len(sample[names[0]]), bool) if label is None else _is_of_the_first_class(sample[label])
    )
    marks = {name: dataset.mark_of(table, [sample[name]]) for name in names}
    tasks = (functools.partial(judge, name, sample[name], marks[name], is_positive) for name in names)
    verdicts = dict(zip(names, prefetch_map(tasks), strict=True))
    # A column such as 1.234 and 17 needs the others to tell its decimal mark.
    numeric = [name for name in names if verdicts[name].role == "number"]
    mark = dataset.mark_of(table, [sample[name] for name in numeric])
    for name in numeric:
        if mark != marks[name]:
            again = judge(name, sample[name], mark, is_positive)
            verdicts[name] = verdicts[name] if again.reason == "text" else again
    return verdicts


def _is_blank(sample: pa.Array) -> bool:
    return not len(present_texts(few_distinct(sample)))


def _for_the_whole(first: Verdict, first_texts: pa.Array, spread: Verdict, spread_texts: pa.Array) -> Verdict:
    """The first rows stand unless they say too little, since only they show which values come in runs."""
    if _is_blank(spread_texts):
        return first
    says_little = len(set(present_texts(few_distinct(first_texts)).to_pylist()) - {"0", "-1"}) <= 1
    if says_little or spread == FRACTIONS or _GENERALITY[spread.role] > _GENERALITY[first.role]:
        return spread
    return spread if spread.role == "vector" and not spread.length else first


def judge_columns(
    dataset: Dataset,
    tables: Sequence[Table],
    names: Sequence[str],
    flagged: dict[str, Verdict],
    label: str | None,
) -> Judgement:
    """`names` are to be judged. Of the `flagged` numbers and ids, only the form of the values is open."""
    sampled = [*filter(None, [label]), *names, *flagged]
    first = first_rows(tables, sampled)
    verdicts = _judge_sample(dataset, tables[0], first.columns, names, label)
    unique = [name for name in names if verdicts[name].needs_repeats and is_unique(first.columns[name])]
    whole = first
    if not first.is_all and (names or flagged):
        whole, unique = spread_rows(tables, first, unique, dataset.ranks)
        for name, spread in _judge_sample(dataset, tables[0], whole.columns, names, label).items():
            verdicts[name] = _for_the_whole(verdicts[name], first.columns[name], spread, whole.columns[name])
    for name in unique:
        if verdicts[name].needs_repeats:
            verdicts[name] = Verdict("dropped", "unique to each row, so nothing can be learned from it")

    samples = {name: pa.concat_arrays([first.columns[name][:1000], whole.columns[name]]) for name in sampled}
    new_columns = all_columns(tables, [*first.new_columns, *whole.new_columns])[len(all_columns(tables)) :]
    blank = [name for name in names if not first.is_all and not is_unnamed(name) and _is_blank(samples[name])]
    for name, texts in later_values(tables, [*blank, *new_columns]).items():
        samples[name] = texts
        verdicts |= _judge_sample(dataset, tables[0], {name: texts}, [name], None)

    for name, verdict in flagged.items():
        texts = present_texts(samples[name])
        vectors = judge_vectors(texts, may_be_ids=False) if verdict.role == "number" and len(texts) else None
        verdicts[name] = vectors or verdict
    booleans = [
        name
        for name, verdict in verdicts.items()
        if (verdict.role in ("number", "id") and are_booleans(samples[name]))
        or (verdict.role == "id" and has_true_and_false(samples[name]))
    ]
    return Judgement(verdicts, samples, booleans)
