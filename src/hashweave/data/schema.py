"""What each column is to a model."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from hashweave.data.names import KEYS, some
from hashweave.terminal import aligned

CALENDAR = ("hour", "weekday", "day", "month")
SUMMARIES = ("count", "mean", "min", "max", "last")


@dataclass(frozen=True)
class Schema:
    label: str
    numeric: tuple[str, ...]
    categorical: tuple[str, ...]
    lists: dict[str, str] = field(default_factory=dict)  # each with its separator, or "" for a vector's
    weight: str | None = None
    sparse: bool = False  # whether the features are libsvm's keys and values
    classes: tuple[str, ...] = ()  # none for the usual spellings of two
    tables: dict[str, str] = field(default_factory=dict)  # the name that is hashed, if not the column's own
    reasons: dict[str, str] = field(default_factory=dict, compare=False)  # for all columns, the dropped too
    dates: dict[str, str] = field(default_factory=dict)  # each with its order, such as "dmy", if one is known
    placeholders: dict[str, list[str]] = field(default_factory=dict)  # words among dates, such as "pending"
    vectors: dict[str, int] = field(default_factory=dict)  # each with its length, or 0 if that varies
    booleans: tuple[str, ...] = ()  # among the numeric and the categorical
    optional: tuple[str, ...] = ()  # features that a file may lack
    time: str | None = None  # the date or number that tells which rows are the latest
    keys_by_field: bool = False  # whether libffm's fields each count their indices anew
    verbatim_ids: bool = False  # whether an id is the hash of its text as it stands, as in format 3
    task: str = "classify"
    other_targets: dict[str, list[str]] = field(default_factory=dict)  # after `label`, each with its classes
    loss: str = ""  # where the targets are amounts
    tweedie_power: float | None = None
    scales: dict[str, list[float]] = field(default_factory=dict)  # each amount's centre and spread
    sequences: dict[str, dict[str, Any]] = field(default_factory=dict)  # separator, candidate and length
    time_order: str | None = None  # of a `time` that is no feature, and holds dates
    group: str | None = None  # the column within whose ids an evaluation ranks. None in a saved model

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {"verbatim_ids": True}
        fields |= {name: tuple(value) if isinstance(value, list) else value for name, value in saved.items()}
        return cls(**fields)

    @property
    def features(self) -> tuple[str, ...]:
        """The columns that the model reads."""
        named = (*self.numeric, *self.categorical, *self.lists, *self.dates, *self.vectors)
        return (KEYS,) if self.sparse else (*named, *self.sequences)

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.label, *self.other_targets)

    @property
    def has_one_class(self) -> bool:
        """Whether all that is predicted of a row is one class."""
        return not self.loss and not self.other_targets

    @property
    def heads(self) -> list[Self]:
        """A schema for each target alone."""
        classes = {self.label: self.classes, **self.other_targets}
        return [replace(self, label=name, classes=tuple(classes[name]), other_targets={}) for name in classes]

    def with_classes(self, classes: Sequence[tuple[str, ...]]) -> Self:
        """Take those of each target."""
        others = dict(zip(self.other_targets, map(list, classes[1:]), strict=True))
        return replace(self, classes=classes[0], other_targets=others)

    @property
    def has_time_aside(self) -> bool:
        """Whether the column of times is none of the model's numbers."""
        return self.time is not None and self.time not in self.number_inputs

    @functools.cached_property
    def number_inputs(self) -> tuple[str, ...]:
        """The model's numbers: the numeric columns, each date's seconds, and the vectors' elements."""
        names = [*self.numeric, *self.dates]
        for name, length in self.vectors.items():
            names += [f"{name}[{part}]" for part in range(length) or SUMMARIES]
        return tuple(names)

    @functools.cached_property
    def id_inputs(self) -> tuple[str, ...]:
        """The model's single ids: the categorical columns, each date's parts, and the sequences' items."""
        calendar = (f"{name}[{part}]" for name in self.dates for part in CALENDAR)
        return (*self.categorical, *calendar, *self.sequence_items)

    @functools.cached_property
    def sequence_items(self) -> dict[str, str]:
        """The input for each sequence's latest item, for the one before and so on, with that sequence."""
        lengths = {name: sequence["length"] for name, sequence in self.sequences.items()}
        return {f"{name}[{age}]": name for name, length in lengths.items() for age in range(length)}

    @property
    def separators(self) -> dict[str, str]:
        """Those of the lists, and then of the sequences."""
        return self.lists | {name: sequence["separator"] for name, sequence in self.sequences.items()}

    def sequence_span(self, name: str) -> slice:
        """Return where a sequence's items stand among the single ids."""
        start = self.id_inputs.index(f"{name}[0]")
        return slice(start, start + self.sequences[name]["length"])

    @property
    def id_tables(self) -> dict[str, str]:
        """For the single ids, and then for the lists. A sequence reads its candidate's."""
        columns = {name: name for name in (*self.id_inputs, *self.lists)}
        columns |= {item: self.sequences[name]["candidate"] for item, name in self.sequence_items.items()}
        return {name: self.tables.get(column, column) for name, column in columns.items()}

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes or ("0", "1")

    @property
    def output_counts(self) -> list[int]:
        """Each target's logits: one for an amount or two classes, and else one for each class."""
        return [head.class_count if head.class_count > 2 else 1 for head in self.heads]

    @property
    def class_count(self) -> int:
        return len(self.class_names)

    @property
    def roles(self) -> dict[str, str]:
        roles = dict.fromkeys(self.reasons, "dropped") | dict.fromkeys(filter(None, self.targets), "label")
        roles |= dict.fromkeys(self.sequences, "sequence") | (
            {str(self.time): "time"} if self.has_time_aside else {}
        )
        roles |= dict.fromkeys(self.numeric, "number") | dict.fromkeys(self.categorical, "id")
        roles |= dict.fromkeys(self.dates, "date") | dict.fromkeys(self.vectors, "list of numbers")
        roles |= dict.fromkeys(self.lists, "list of ids") | ({KEYS: "keys and values"} if self.sparse else {})
        return roles | ({} if self.weight is None else {self.weight: "weight"})

    def _note_on(self, name: str) -> str:
        notes = [self.reasons.get(name)]
        if self.lists.get(name):
            notes.append(f"in text, {self.lists[name]!r} separates them")
        if name in self.sequences:
            notes.append(
                "its last {length} items, by attention to {candidate!r}".format(**self.sequences[name])
            )
        if self.dates.get(name):
            notes.append(f"in the order {self.dates[name]}")
        if name == self.time:
            notes.append("it tells which rows are the latest")
        if name in self.optional:
            notes.append("blank in the files that lack it")
        return "; ".join(filter(None, notes))

    def describe(self, max_columns: int | None = None) -> str:
        """Return a table of the columns. Past `max_columns`, only the dropped ones are listed."""
        rows = [[name, role, self._note_on(name)] for name, role in self.roles.items() if name]
        shown = rows[:max_columns] + [row for row in rows[max_columns or len(rows) :] if row[1] == "dropped"]
        lines = aligned([["column", "read as", "why"], *shown])
        if len(rows) > len(shown):
            lines.append(f"and {len(rows) - len(shown):,} more, which `hashweave inspect` lists")
        return "\n".join(lines)

    def describe_classes(self, max_classes: int = 30) -> str:
        """Say what the probabilities are of, unless that goes without saying."""
        if self.other_targets:
            texts = {head.label: head.describe_classes(max_classes) for head in self.heads}
            return "\n".join(f"{name!r}: {text}" for name, text in texts.items() if text)
        if not self.classes:
            return ""
        if len(self.classes) == 2:
            return f"the probabilities are of class {self.classes[1]!r}, against {self.classes[0]!r}"
        return f"{len(self.classes):,} classes, in this order: {some(self.classes, max_classes)}"
