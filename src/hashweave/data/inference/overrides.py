"""What the user's settings say of the columns."""

import dataclasses
from collections.abc import Iterable, Sequence

from hashweave.config import DEFAULT_LABEL, DataConfig
from hashweave.data.names import NameIndex, repeated, some
from hashweave.data.schema import Schema
from hashweave.data.sources.table import Table, all_columns
from hashweave.data.values.dates import ORDERS, TO_THE_HOUR
from hashweave.errors import InputError, setting

_ESCAPES = {"\\t": "\t", "tab": "\t", "space": " "}
_ROLES = {"numeric": "number", "categorical": "id", "drop": "dropped", "multi": "list of ids"}


def _named_columns(config: DataConfig, index: NameIndex) -> list[tuple[str, str]]:
    """Return each column that the config names, with the setting that does."""
    labels = index.split(config.label) if isinstance(config.label, str) else config.label or ()
    pairs = [(name, "label") for name in labels]
    for key in ("numeric", "categorical", "drop"):
        pairs += [(name, key) for value in getattr(config, key) for name in index.split(value)]
    for key in ("multi", "sequence"):
        pairs += [(name, key) for name in _separators(config, key, index)]
    return pairs if config.weight is None else [*pairs, (config.weight, "weight")]


def find_overrides(config: DataConfig, tables: list[Table], *, needs_label: bool) -> list[dict[str, str]]:
    """Return the setting that names each column, and the lists' separators, by the files' spellings.

    The first file must have the label and the weights. Any file may bring a feature.
    """
    first = tables[0]
    index = NameIndex(all_columns(tables))

    def spelled(name: str) -> str:
        later = index.matches(name)
        return later[0] if len(later) == 1 and not first.find(name) else first.require([name])[name]

    named = _named_columns(config, index)
    labels = [name for name, key in named if key == "label"]
    if not labels and (needs_label or first.find(DEFAULT_LABEL)):
        labels = [DEFAULT_LABEL]
    hint = f"Name the label's column with {setting('label')}."
    if config.label is None:
        hint += f" Interactions that have none need {setting('task', 'recommend')}."
    spellings = first.require(labels, hint) if labels else {}
    pairs = [(spellings[name], "label") for name in labels]
    pairs += [(spelled(name), key) for name, key in named if key != "label"]
    _refuse_repeats(name for name, _ in pairs)
    separators = _separators(config, "multi", index) | _separators(config, "sequence", index)
    return [dict(pairs), {spelled(name): separator for name, separator in separators.items()}]


def with_overrides(schema: Schema, config: DataConfig, present: Sequence[str] = ()) -> Schema:
    """Return a trained model's schema, with any new separators, weights and order of dates.

    No other setting may change it. `present` are the columns of the new files.
    """
    known = NameIndex(schema.roles)
    roles = schema.roles | {name: "dropped" for name in present if not known.matches(name)}
    index = NameIndex(roles)
    weight = schema.weight
    for name, key in _named_columns(config, index):
        if not index.matches(name):
            raise InputError(f"there is no column {name!r} among {some(roles)}")
        column = index.matches(name)[0]
        old = roles[column]
        new = _ROLES.get(key, key)
        if {old, new} == {"dropped", "weight"}:
            weight = column if new == "weight" else None
        elif old != new and (old, new) not in (("list of numbers", "number"), ("time", "dropped")):
            raise InputError(f"to the trained model, column {name!r} is {old!r}, and cannot become {new!r}")
    labels = {index.matches(name)[0] for name, key in _named_columns(config, index) if key == "label"}
    if labels and labels != set(schema.targets):
        raise InputError(f"the trained model's targets, {some(schema.targets)}, cannot change")
    candidates = NameIndex(sequence["candidate"] for sequence in schema.sequences.values())
    lengths = [sequence["length"] for sequence in schema.sequences.values()]
    if not all(map(candidates.matches, config.candidate)) or config.sequence_length not in (None, *lengths):
        raise InputError("the candidate and the length of a trained model's sequence cannot change")
    lists = schema.lists | _separators(config, "multi", index)
    sequences = dict(schema.sequences)
    for name, separator in _separators(config, "sequence", index).items():
        sequences[name] = sequences[name] | {"separator": separator}
    schema = dataclasses.replace(schema, lists=lists, sequences=sequences, weight=weight)
    return with_date_order(schema, config.date_order)


def revived_columns(schema: Schema, config: DataConfig) -> list[str]:
    """Return the columns that a trained model has dropped, and that the config names as features."""
    index = NameIndex(schema.roles)
    names = [name for name, key in _named_columns(config, index) if key not in ("label", "drop", "weight")]
    return [column for name in names for column in index.matches(name) if schema.roles[column] == "dropped"]


def with_date_order(schema: Schema, order: str | None) -> Schema:
    if order is None:
        return schema
    if order not in ORDERS:
        raise InputError(f"the order of dates must be one of {some(ORDERS)}, not {order!r}")
    dates = {name: saved if saved == TO_THE_HOUR else order for name, saved in schema.dates.items()}
    return dataclasses.replace(schema, dates=dates, time_order=None if schema.time_order is None else order)


def _refuse_repeats(names: Iterable[str]) -> None:
    twice = repeated(names)
    if twice:
        raise InputError(f"{twice} may stand only once among the label and the settings that name columns")


def _separators(config: DataConfig, key: str, index: NameIndex) -> dict[str, str]:
    """Split each COLUMN:SEPARATOR of a setting, of which either half may hold a colon."""
    pairs = []
    for value in getattr(config, key):
        halves = [(value[:at], value[at + 1 :]) for at, mark in enumerate(value[:-1]) if mark == ":"]
        if not halves:
            form = "a column and its separator, as in 'tags:|'"
            raise InputError(f"{setting(key)} takes {form}, not {value!r}")
        name, separator = next((half for half in halves if index.matches(half[0])), halves[0])
        spellings = index.matches(name)
        pairs.append((spellings[0] if len(spellings) == 1 else name, _ESCAPES.get(separator, separator)))
    _refuse_repeats(name for name, _ in pairs)
    return dict(pairs)
