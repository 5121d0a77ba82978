"""Infers a schema: the settings first, and then each column's name and values."""

import copy
import dataclasses
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.config import DEFAULT_LABEL
from hashweave.data.dataset import Dataset
from hashweave.data.inference.judge import Judgement, judge_columns
from hashweave.data.inference.overrides import find_overrides, revived_columns, with_date_order
from hashweave.data.inference.roles import Role, Verdict
from hashweave.data.inference.texts import present_texts
from hashweave.data.inference.words import is_of_an_edit, may_date_the_row
from hashweave.data.names import CRITEO_CATEGORICAL, CRITEO_NUMERIC, KEYS, NameIndex, fold, some
from hashweave.data.schema import CALENDAR, Schema
from hashweave.data.sources.table import Table, all_columns, chunks_of
from hashweave.data.values.date_spellings import DAY
from hashweave.data.values.dates import TO_THE_HOUR, date_order, read_dates
from hashweave.data.values.numbers import Mark, read_numbers
from hashweave.data.values.vectors import SPARK_FIELDS
from hashweave.errors import InputError, setting

logger = logging.getLogger(__name__)

_ROLES: dict[str, Role] = {"numeric": "number", "categorical": "id", "multi": "list"}


def _sparse_schema(dataset: Dataset) -> Schema:
    table = dataset.tables[0]
    config = dataset.config
    named = (config.numeric, config.categorical, config.multi, config.drop, config.weight, config.date_order)
    if any(named) or config.label_name != DEFAULT_LABEL:
        raise InputError(f"{table.path} is {table.kind}, which has no columns for a setting to name")
    reasons = {DEFAULT_LABEL: "libsvm's first word", KEYS: "libsvm's index:value pairs"}
    by_field = table.fields_share_indices
    return Schema(
        DEFAULT_LABEL, (), (), sparse=True, reasons=reasons, keys_by_field=by_field, task=config.task
    )


def _by_criteos_names(table: Table) -> dict[str, Verdict]:
    roles: dict[str, Role] = dict.fromkeys(CRITEO_NUMERIC, "number")
    roles |= dict.fromkeys(CRITEO_CATEGORICAL, "id")
    if not set(map(fold, roles)) <= set(map(fold, table.columns)):
        return {}
    return {own: Verdict(roles[name], "Criteo's layout") for name, own in table.require(list(roles)).items()}


def _read_spark_vectors_once(verdicts: dict[str, Verdict], overridden: Sequence[str]) -> None:
    """Each is there whole, and by its fields."""
    for name in list(verdicts):
        fields = [f"{name}.{part}" for part in SPARK_FIELDS if f"{name}.{part}" in verdicts]
        if f"{name}.values" in fields and f"{name}.type" in fields:
            verdicts |= {
                field: Verdict("dropped", f"part of {name}") for field in fields if field not in overridden
            }


def _order_of(name: str, verdict: Verdict, sample: pa.Array, tables: Sequence[Table]) -> str:
    if verdict.order or not read_dates(sample, "").in_doubt.any():
        return verdict.order or date_order([sample])
    return date_order([sample]) or date_order(chunk.columns[name] for chunk in chunks_of(tables, [name]))


def _with_shared_order(dates: dict[str, str], samples: dict[str, pa.Array]) -> dict[str, str]:
    """One program wrote them all, so a column in doubt takes the order on which the others agree."""
    known = set(dates.values()) - {"", TO_THE_HOUR}
    in_doubt = [name for name in dates if not dates[name] and read_dates(samples[name], "").in_doubt.any()]
    return dates | dict.fromkeys(in_doubt, known.pop()) if len(known) == 1 else dates


def _placeholders(sample: pa.Array) -> list[str]:
    """Words that recur in place of a date."""
    texts = present_texts(sample)
    words = Counter(texts.filter(pc.invert(pc.match_substring_regex(texts, r"\d"))).to_pylist())
    return sorted(word for word, count in words.most_common(10) if count > 1)


def _time_column(dates: dict[str, str], numeric: Sequence[str], samples: dict[str, pa.Array]) -> str | None:
    """The column that tells when a row happened. Of several dates that could, it is the latest."""
    medians = {}
    for name, order in dates.items():
        seconds = read_dates(samples[name], order).seconds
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


def _optional(features: Sequence[str], tables: Sequence[Table]) -> tuple[str, ...]:
    """Those that some file lacks. Not one that a file has traded for another, which may be a new name."""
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
    """A header in another letter case gives the same model, unless that would make two columns one."""
    counts = Counter(map(fold, names))
    return {name: fold(name) for name in names if fold(name) != name and counts[fold(name)] == 1}


def infer_schema(dataset: Dataset, *, needs_label: bool = True) -> Schema:
    """Choose a role for each column. Without a label, the schema's is blank."""
    config = dataset.config
    if dataset.tables[0].is_sparse:
        return _sparse_schema(dataset)
    tables = [table for table in dataset.tables if not table.is_sparse]  # which the reading refuses
    named = find_overrides(config, tables, needs_label=needs_label)
    by_setting = {key: name for name, key in named.settings.items()}
    overridden = {
        name: Verdict(_ROLES.get(key, "dropped"), setting(key)) for name, key in named.settings.items()
    }
    verdicts = _by_criteos_names(tables[0]) | overridden
    open_names = [name for name in all_columns(tables) if name not in verdicts]
    judgement = Judgement({}, {}, [])
    if open_names or "label" in by_setting:
        single_values = {
            name: verdict for name, verdict in overridden.items() if verdict.role in ("number", "id")
        }
        judgement = judge_columns(dataset, tables, open_names, single_values, by_setting.get("label"))
    verdicts |= judgement.verdicts
    _read_spark_vectors_once(verdicts, list(overridden))
    verdicts = {name: verdicts[name] for name in all_columns(tables, list(verdicts))}
    if config.label is None and "label" in by_setting:
        verdicts[by_setting["label"]] = Verdict("dropped", "its name")

    def having(role: Role) -> tuple[str, ...]:
        return tuple(name for name, verdict in verdicts.items() if verdict.role == role)

    samples = judgement.samples
    dates = {name: _order_of(name, verdicts[name], samples[name], tables) for name in having("date")}
    dates = _with_shared_order(dates, samples)
    placeholders = {name: _placeholders(samples[name]) for name in dates}
    calendar = [f"{name}[{part}]" for name in dates for part in CALENDAR]
    schema = Schema(
        label=by_setting.get("label", ""),
        numeric=having("number"),
        categorical=having("id"),
        lists={name: named.separators.get(name, verdicts[name].separator) for name in having("list")},
        weight=by_setting.get("weight"),
        tables=_tables([*having("id"), *having("list"), *calendar]),
        reasons={name: verdict.reason for name, verdict in verdicts.items()},
        dates=dates,
        placeholders={name: words for name, words in placeholders.items() if words},
        vectors={name: verdicts[name].length for name in having("vector")},
        booleans=tuple(name for name in judgement.booleans if verdicts[name].role != "dropped"),
        time=_time_column(dates, having("number"), samples),
        task=config.task,
    )
    schema = dataclasses.replace(schema, optional=_optional(schema.features, tables))
    return with_date_order(schema, config.date_order)


def with_new_columns(schema: Schema, dataset: Dataset) -> Schema:
    """Add the columns that a trained model has not met. Earlier inputs lack them, so they are optional."""
    known = NameIndex(schema.roles)
    new = [name for name in all_columns(dataset.tables) if not known.matches(name)]
    wanted = NameIndex([*new, *revived_columns(schema, dataset.config)])
    if schema.sparse or not any(map(wanted.matches, all_columns(dataset.tables))):
        return schema
    judged = copy.copy(dataset)
    judged.config = dataset.config.model_copy(update={"label": schema.label})
    inferred = infer_schema(judged)
    added = tuple(filter(wanted.matches, inferred.features))
    if added:
        logger.warning(f"the model gains the columns {some(added)}. {setting('drop')} would leave them out")
    old_ids = NameIndex(schema.id_tables)
    tables = {name: table for name, table in inferred.tables.items() if not old_ids.matches(name)}
    changes: dict[str, Any] = {"optional": schema.optional + added, "tables": tables | schema.tables}
    for field in ("numeric", "categorical", "booleans"):
        changes[field] = getattr(schema, field) + tuple(filter(wanted.matches, getattr(inferred, field)))
    for field in ("lists", "dates", "placeholders", "vectors", "reasons"):
        values = getattr(inferred, field)
        changes[field] = getattr(schema, field) | {
            name: values[name] for name in filter(wanted.matches, values)
        }
    return dataclasses.replace(schema, **changes)
