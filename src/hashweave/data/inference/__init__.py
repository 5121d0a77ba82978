"""Infers a schema: from the settings, and then from each column's name, first rows and random rows."""

import copy
import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.data.dataset import Dataset, scan_date_order
from hashweave.data.inference import sample as sampling
from hashweave.data.inference.overrides import find_overrides, revived_columns, with_date_order
from hashweave.data.inference.roles import FRACTIONS, Role, Verdict, are_booleans, judge, judge_vectors
from hashweave.data.inference.sample import few_distinct, present_texts
from hashweave.data.inference.sequences import find_sequences
from hashweave.data.inference.words import UNNAMED, is_of_an_edit, may_date_the_row
from hashweave.data.names import CRITEO_CATEGORICAL, CRITEO_NUMERIC, KEYS, NameIndex, fold, some
from hashweave.data.prefetch import prefetch_map
from hashweave.data.schema import CALENDAR, Schema
from hashweave.data.sources.table import Table, all_columns
from hashweave.data.values.dates import DAY, TO_THE_HOUR, DateColumn, date_order
from hashweave.data.values.labels import class_name
from hashweave.data.values.lists import SPARK_FIELDS
from hashweave.data.values.numbers import Mark, read_numbers
from hashweave.data.values.text import distinct_texts
from hashweave.errors import InputError, setting

_Texts = dict[str, pa.Array]
_Verdicts = dict[str, Verdict]

# A role that is later here can hold the values of an earlier one.
_GENERALITY = {"dropped": 0, "date": 1, "number": 2, "id": 3, "list": 4, "vector": 4}

logger = logging.getLogger(__name__)

_ROLES: dict[str, Role] = {"numeric": "number", "categorical": "id", "multi": "list"}


def _judge_sample(dataset: Dataset, sample: _Texts, names: list[str], label: str | None) -> _Verdicts:
    is_positive = np.zeros(len(next(iter(sample.values()))), bool)
    if label is not None and dataset.config.loss:
        amounts = np.nan_to_num(
            read_numbers(sample[label], dataset.mark_of(dataset.tables[0], [sample[label]]))[0]
        )
        is_positive = amounts > np.sort(amounts)[len(amounts) // 2]
    elif label is not None:  # any one class will do
        distinct, indices = distinct_texts(sample[label])
        classes = np.array([class_name(text)[:100] for text in distinct])
        is_positive = (classes == classes[0])[indices]
    marks = {name: dataset.mark_of(dataset.tables[0], [sample[name]]) for name in names}
    tasks = (functools.partial(judge, name, sample[name], marks[name], is_positive) for name in names)
    verdicts = dict(zip(names, prefetch_map(tasks), strict=True))
    # A column such as 1.234 and 17 needs the others to tell its decimal mark.
    numeric = [name for name in names if verdicts[name].role == "number"]
    mark = dataset.mark_of(dataset.tables[0], [sample[name] for name in numeric])
    for name in numeric:
        if mark != marks[name]:
            again = judge(name, sample[name], mark, is_positive)
            verdicts[name] = verdicts[name] if again.reason == "text" else again
    return verdicts


def _for_the_whole(first: Verdict, first_texts: pa.Array, later: Verdict, later_texts: pa.Array) -> Verdict:
    """Keep the first rows' verdict unless they say too little, since only they show runs of values."""
    if not few_distinct(later_texts):
        return first
    says_little = len(few_distinct(first_texts) - {"0", "-1"}) <= 1
    if says_little or later == FRACTIONS or _GENERALITY[later.role] > _GENERALITY[first.role]:
        return later
    return later if later.role == "vector" and not later.length else first


def _judge_columns(
    dataset: Dataset, tables: Sequence[Table], names: list[str], given: _Verdicts, label: str | None
) -> tuple[_Verdicts, _Texts]:
    """Judge `names`, and any columns that come to light on the way. Return the samples too.

    Of the numbers and ids whose roles are `given`, only the form of the values is open.
    """
    sampled = [*filter(None, [label]), *names, *given]
    if not names and label is None:
        return {}, {}
    first = sampling.first_rows(tables, sampled)
    verdicts = _judge_sample(dataset, first.columns, names, label)
    must_repeat = (name for name in names if verdicts[name].needs_repeats)
    unique = [name for name in must_repeat if sampling.is_unique(first.columns[name])]
    whole = first
    if not first.is_all and (names or given):
        whole = sampling.random_rows(tables, first, unique, dataset.ranks)
        for name, later in _judge_sample(dataset, whole.columns, names, label).items():
            verdicts[name] = _for_the_whole(verdicts[name], first.columns[name], later, whole.columns[name])
    for name in unique:
        if verdicts[name].needs_repeats:
            verdicts[name] = Verdict("dropped", "unique to each row, so nothing can be learned from it")

    samples = {name: pa.concat_arrays([first.columns[name][:1000], whole.columns[name]]) for name in sampled}
    new_columns = all_columns(tables, [*first.new_columns, *whole.new_columns])[len(all_columns(tables)) :]
    named = [] if first.is_all else [name for name in names if not UNNAMED.fullmatch(name)]
    blank = [name for name in named if not few_distinct(samples[name])]
    for name, texts in sampling.later_values(tables, [*blank, *new_columns]).items():
        samples[name] = texts
        verdicts |= _judge_sample(dataset, {name: texts}, [name], None)

    for name, verdict in given.items():
        texts = present_texts(samples[name])
        vectors = judge_vectors(texts, may_be_ids=False) if verdict.role == "number" and len(texts) else None
        verdicts[name] = vectors or verdict
    return verdicts, samples


def _sparse_schema(dataset: Dataset) -> Schema:
    table = dataset.tables[0]
    config = dataset.config
    named = (
        "numeric",
        "categorical",
        "multi",
        "sequence",
        "candidate",
        "drop",
        "weight",
        "time",
        "date_order",
    )
    labels = config.named_targets
    if any(getattr(config, name) for name in named) or not all(map(table.find, labels)):
        raise InputError(f"{table.path} is {table.kind}, which has no columns for a setting to name")
    reasons = dict.fromkeys(labels, "libsvm's first word") | {KEYS: "libsvm's index:value pairs"}
    schema = Schema(labels[0], (), (), sparse=True, reasons=reasons, task=config.task)
    others: dict[str, list[str]] = {name: [] for name in labels[1:]}
    return dataclasses.replace(schema, other_targets=others, keys_by_field=table.fields_share_indices)


def _by_criteos_names(table: Table) -> _Verdicts:
    roles = dict.fromkeys(CRITEO_NUMERIC, Verdict("number", "Criteo's layout"))
    roles |= dict.fromkeys(CRITEO_CATEGORICAL, Verdict("id", "Criteo's layout"))
    is_criteos = all(map(table.index.matches, roles))
    return {key: roles[name] for name, key in table.require(list(roles)).items()} if is_criteos else {}


def _date_orders(columns: dict[str, DateColumn], verdicts: _Verdicts, tables: list[Table]) -> dict[str, str]:
    orders = {name: verdicts[name].order or date_order([column]) for name, column in columns.items()}
    doubts = [name for name in orders if not orders[name] and columns[name].needs_an_order]
    orders |= {name: scan_date_order(tables, name) for name in doubts}
    # One program wrote them all, so a column that is still in doubt takes the order on which others agree.
    known = set(orders.values()) - {"", TO_THE_HOUR}
    return orders | {name: min(known) for name in doubts if len(known) == 1}


def _placeholders(sample: pa.Array) -> list[str]:
    """Return the words that recur in place of a date."""
    texts = present_texts(sample)
    words = Counter(texts.filter(pc.invert(pc.match_substring_regex(texts, r"\d"))).to_pylist())
    return sorted(word for word, count in words.most_common(10) if count > 1)


def _time_column(dates: dict[str, np.ndarray], numeric: Sequence[str], samples: _Texts) -> str | None:
    """Return the column that tells when a row happened. Of several dates that could, it is the latest."""
    medians = {}
    for name, seconds in dates.items():
        if may_date_the_row(name) and np.mean(seconds > 2 * DAY) > 0.5:  # more than a time of day
            medians[name] = (not is_of_an_edit(name), np.nanmedian(seconds))
    if medians:
        return max(medians, key=lambda name: medians[name])
    for name in numeric:
        # A clock that starts at 0. Days up to 31 may be those of a month.
        is_a_clock = name in samples and fold(name) in ("timestamp", "ts", "date", "datetime", "day")
        if is_a_clock and np.any(read_numbers(samples[name], Mark.LIKELY_POINT).values > 31):
            return name
    return None


def with_time(schema: Schema, dataset: Dataset) -> Schema:
    """Take the column of times that the config names, if it does. That need be no feature."""
    given = dataset.config.time
    if given is None:
        return schema
    name = (NameIndex(schema.roles).matches(given) or [given])[0]
    dataset.tables[0].require([name])
    if name in schema.targets:
        raise InputError(f"{setting('time')} cannot be a target, as {name!r} is")
    schema = dataclasses.replace(schema, time=name, time_order=None)
    if not schema.has_time_aside:
        return schema
    texts = present_texts(sampling.first_rows(dataset.tables, [name]).columns[name])
    is_numeral = pc.match_substring_regex(texts, r"^[-+]?[0-9]*[.,]?[0-9]+(e[-+]?[0-9]+)?$")
    if is_numeral.true_count >= is_numeral.false_count:
        return schema
    column = DateColumn(texts)
    order = dataset.config.date_order or date_order([column])
    if not order and column.needs_an_order:
        order = scan_date_order(dataset.tables, name)
    return dataclasses.replace(schema, time_order=order)


def _optional(features: Sequence[str], tables: Sequence[Table]) -> tuple[str, ...]:
    """Return the features that some file lacks, unless it has a new one, which may be their new name."""
    of_the_first = set(Table.locate(tables[0], features))
    lacking: set[str] = set()
    traded: set[str] = set()
    for table in tables:
        present = set(Table.locate(table, features))
        lacking |= set(features) - present
        if present - of_the_first or not present:
            traded |= of_the_first - set(table.locate(features))
    return tuple(name for name in features if name in lacking - traded)


def _tables(names: Sequence[str]) -> dict[str, str]:
    """Return the names to hash, so that a header's case changes no model, unless two columns become one."""
    counts = Counter(map(fold, names))
    return {name: fold(name) for name in names if fold(name) != name and counts[fold(name)] == 1}


def infer_schema(dataset: Dataset, *, needs_label: bool = True) -> Schema:
    """Choose a role for each column. Without a label, the schema's is blank."""
    config = dataset.config
    if dataset.tables[0].is_sparse:
        return _sparse_schema(dataset)
    tables = [table for table in dataset.tables if not table.is_sparse]  # which the reading refuses
    settings, separators = find_overrides(config, tables, needs_label=needs_label)
    labels = [name for name, key in settings.items() if key == "label"]
    by_setting = {key: name for name, key in reversed(settings.items())}
    overridden = {name: Verdict(_ROLES.get(key, "dropped"), setting(key)) for name, key in settings.items()}
    verdicts = _by_criteos_names(tables[0]) | overridden
    open_names = [name for name in all_columns(tables) if name not in verdicts]
    given = {name: verdict for name, verdict in overridden.items() if verdict.role in ("number", "id")}
    judged, samples = _judge_columns(dataset, tables, open_names, given, by_setting.get("label"))
    verdicts |= judged
    for name in list(verdicts):  # a Spark vector is there whole, and by its fields
        if f"{name}.values" in verdicts and f"{name}.type" in verdicts:
            fields = ({f"{name}.{part}" for part in SPARK_FIELDS} & verdicts.keys()) - overridden.keys()
            verdicts |= dict.fromkeys(fields, Verdict("dropped", f"part of {name}"))
    verdicts = {name: verdicts[name] for name in all_columns(tables, list(verdicts))}
    if config.label is None and "label" in by_setting:
        verdicts[by_setting["label"]] = Verdict("dropped", "its name")
    # A candidate's integers may have been taken for numbers, or in a small sample for unique.
    kinds = ("id", "number", "dropped")
    possible = [name for name, verdict in verdicts.items() if verdict.role in kinds]
    possible = [name for name in possible if settings.get(name, "categorical") == "categorical"]
    of_sequences = {name: separators[name] for name, key in settings.items() if key == "sequence"}
    sequences = find_sequences(dataset, of_sequences, possible)
    for name, sequence in sequences.items():
        verdicts[sequence["candidate"]] = Verdict("id", f"the candidate of {name!r}")

    def having(role: Role) -> tuple[str, ...]:
        return tuple(name for name, verdict in verdicts.items() if verdict.role == role)

    columns = {name: DateColumn(samples[name]) for name in having("date")}
    dates = _date_orders(columns, verdicts, tables)
    seconds = {name: columns[name].read(order).values for name, order in dates.items()}
    singles = [name for name in judged if verdicts[name].role in ("number", "id")]
    placeholders = {name: _placeholders(samples[name]) for name in dates}
    calendar = [f"{name}[{part}]" for name in dates for part in CALENDAR]
    schema = Schema(
        label=by_setting.get("label", ""),
        numeric=having("number"),
        categorical=having("id"),
        lists={name: separators.get(name, verdicts[name].separator) for name in having("list")},
        weight=by_setting.get("weight"),
        tables=_tables([*having("id"), *having("list"), *calendar]),
        reasons={name: verdict.reason for name, verdict in verdicts.items()},
        dates=dates,
        placeholders={name: words for name, words in placeholders.items() if words},
        vectors={name: verdicts[name].length for name in having("vector")},
        booleans=tuple(name for name in singles if are_booleans(samples[name], verdicts[name].role == "id")),
        time=_time_column(seconds, having("number"), samples),
        task=config.task,
        other_targets={name: [] for name in labels[1:]},
        sequences=sequences,
    )
    schema = dataclasses.replace(schema, optional=_optional(schema.features, tables))
    return with_time(with_date_order(schema, config.date_order), dataset)


def with_new_columns(schema: Schema, dataset: Dataset) -> Schema:
    """Add the columns that a trained model has not met. Earlier inputs lack them, so they are optional."""
    known = NameIndex(schema.roles)
    new = [name for name in all_columns(dataset.tables) if not known.matches(name)]
    wanted = NameIndex([*new, *revived_columns(schema, dataset.config)])
    if schema.sparse or not any(map(wanted.matches, all_columns(dataset.tables))):
        return schema
    judged = copy.copy(dataset)
    judged.config = dataset.config.model_copy(update={"label": schema.targets, "loss": schema.loss or None})
    inferred = infer_schema(judged)
    added = tuple(filter(wanted.matches, inferred.features))
    if added:
        logger.warning(f"the model gains the columns {some(added)}. {setting('drop')} would leave them out")
    old_ids = NameIndex(schema.id_tables)
    tables = {name: table for name, table in inferred.tables.items() if not old_ids.matches(name)}
    changes: dict[str, Any] = {"optional": schema.optional + added, "tables": tables | schema.tables}
    for field in ("numeric", "categorical", "booleans"):
        changes[field] = getattr(schema, field) + tuple(filter(wanted.matches, getattr(inferred, field)))
    for field in ("lists", "dates", "placeholders", "vectors", "sequences", "reasons"):
        values = getattr(inferred, field)
        changes[field] = getattr(schema, field) | {key: values[key] for key in values if wanted.matches(key)}
    for name, sequence in changes["sequences"].items():
        candidates = NameIndex(changes["categorical"]).matches(sequence["candidate"])
        if not candidates:
            raise InputError(f"the candidate of {name!r} is no id to the trained model. Train anew")
        changes["sequences"][name] = sequence | {"candidate": candidates[0]}
    return dataclasses.replace(schema, **changes)
