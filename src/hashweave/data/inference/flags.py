"""What the user says of the columns."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hashweave.data.names import DEFAULT_LABEL, NameIndex, some
from hashweave.data.readers.table import Table, all_columns
from hashweave.data.schema import Schema
from hashweave.data.values.date_spellings import ORDERS
from hashweave.data.values.dates import TO_THE_HOUR
from hashweave.errors import InputError

_ESCAPES = {"\\t": "\t", "tab": "\t", "space": " "}


class Named(NamedTuple):
    """In a file's own spelling."""

    flags: dict[str, str]  # by column
    separators: dict[str, str]


@dataclass(frozen=True)
class ColumnFlags:
    label: str | None = None
    numeric: Sequence[str] = ()
    categorical: Sequence[str] = ()
    drop: Sequence[str] = ()
    multi: Sequence[str] = ()
    weight: str | None = None
    date_order: str | None = None

    @property
    def label_name(self) -> str:
        return DEFAULT_LABEL if self.label is None else self.label

    def resolve(self, tables: Sequence[Table], *, needs_label: bool) -> Named:
        """The first file must have the label and the weights. Any file may bring a feature."""
        first = tables[0]
        index = NameIndex(all_columns(tables))

        def spelled(name: str) -> str:
            later = index.matches(name)
            return later[0] if len(later) == 1 and not first.find(name) else first.require([name])[name]

        pairs = []
        if needs_label or self.label is not None or first.find(DEFAULT_LABEL):
            hint = "Name the label's column with --label."
            pairs.append((first.require([self.label_name], hint)[self.label_name], "--label"))
        lists = [_list_and_separator(index, value) for value in self.multi]
        for flag, names in {
            "--numeric": _split(index, self.numeric),
            "--categorical": _split(index, self.categorical),
            "--drop": _split(index, self.drop),
            "--multi": [name for name, _ in lists],
            "--weight": [] if self.weight is None else [self.weight],
        }.items():
            pairs += [(spelled(name), flag) for name in names]
        _refuse_repeats(name for name, _ in pairs)
        return Named(dict(pairs), {spelled(name): separator for name, separator in lists})

    def agreeing(self, schema: Schema, present: Sequence[str] = ()) -> Schema:
        """A trained model's schema, with any new separators, weights and order of dates.

        No other flag may change it. `present` are the columns of the new files.
        """
        known = NameIndex(schema.roles)
        roles = schema.roles | {name: "dropped" for name in present if not known.matches(name)}
        index, weight = NameIndex(roles), schema.weight
        lists = [_list_and_separator(index, value) for value in self.multi]
        for role, names in {
            "label": [] if self.label is None else [self.label],
            "number": _split(index, self.numeric),
            "id": _split(index, self.categorical),
            "list of ids": [name for name, _ in lists],
            "dropped": _split(index, self.drop),
            "weight": [] if self.weight is None else [self.weight],
        }.items():
            for name in names:
                if (own := next(iter(index.matches(name)), None)) is None:
                    raise InputError(f"there is no column {name!r} among {some(roles)}")
                if {roles[own], role} == {"dropped", "weight"}:
                    weight = own if role == "weight" else None
                elif roles[own] != role and (roles[own], role) != ("list of numbers", "number"):
                    raise InputError(
                        f"to the trained model, column {name!r} is {roles[own]!r}, and cannot become {role!r}"
                    )
        _refuse_repeats(index.matches(name)[0] for name, _ in lists)
        separators = {index.matches(name)[0]: separator for name, separator in lists}
        schema = dataclasses.replace(schema, lists=schema.lists | separators, weight=weight)
        return with_date_order(schema, self.date_order)


def with_date_order(schema: Schema, order: str | None) -> Schema:
    if order is None:
        return schema
    if order not in ORDERS:
        raise InputError(f"the order of dates must be one of {some(ORDERS)}, not {order!r}")
    dates = {name: saved if saved == TO_THE_HOUR else order for name, saved in schema.dates.items()}
    return dataclasses.replace(schema, dates=dates)


def _refuse_repeats(names: Iterable[str]) -> None:
    twice = [name for name, count in Counter(names).items() if count > 1]
    if twice:
        raise InputError(f"{some(twice)} may stand only once among the label and the flags that name columns")


def _split(index: NameIndex, values: Sequence[str]) -> list[str]:
    """Each is a list with commas, unless a column has that very name."""
    return [
        name.strip() for value in values for name in ([value] if index.matches(value) else value.split(","))
    ]


def _list_and_separator(index: NameIndex, value: str) -> tuple[str, str]:
    """Either half may hold a colon."""
    halves = [(value[:at], value[at + 1 :]) for at, mark in enumerate(value[:-1]) if mark == ":"]
    if not halves:
        raise InputError(f"--multi takes a column and its separator, as in 'tags:|', not {value!r}")
    name, separator = next((half for half in halves if index.matches(half[0])), halves[0])
    return name, _ESCAPES.get(separator, separator)
