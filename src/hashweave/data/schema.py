"""What each column is to a model."""

from dataclasses import dataclass, field
from typing import Any, Self

from hashweave.data.names import KEYS, some
from hashweave.terminal import aligned


@dataclass(frozen=True)
class Schema:
    label: str
    numeric: tuple[str, ...]
    categorical: tuple[str, ...]
    lists: dict[str, str] = field(default_factory=dict)  # each with its separator in text
    weight: str | None = None
    sparse: bool = False  # whether the features are libsvm's keys and values
    classes: tuple[str, ...] = ()  # none for the usual spellings of two
    tables: dict[str, str] = field(default_factory=dict)  # the name that is hashed, if not the column's own
    reasons: dict[str, str] = field(default_factory=dict, compare=False)  # for all columns, the dropped too

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {
            name: tuple(own) if isinstance(own, list) else own for name, own in saved.items()
        }
        return cls(**fields)

    @property
    def features(self) -> tuple[str, ...]:
        return (KEYS,) if self.sparse else (*self.numeric, *self.categorical, *self.lists)

    @property
    def id_tables(self) -> dict[str, str]:
        """For the columns of ids, and then for those of lists."""
        return {name: self.tables.get(name, name) for name in (*self.categorical, *self.lists)}

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes or ("0", "1")

    @property
    def class_count(self) -> int:
        return len(self.class_names)

    @property
    def roles(self) -> dict[str, str]:
        roles = dict.fromkeys(self.reasons, "dropped") | {self.label: "label"}
        roles |= dict.fromkeys(self.numeric, "number") | dict.fromkeys(self.categorical, "id")
        roles |= dict.fromkeys(self.lists, "list of ids") | ({KEYS: "keys and values"} if self.sparse else {})
        return roles | ({} if self.weight is None else {self.weight: "weight"})

    def _note_on(self, name: str) -> str:
        separator = f"; in text, {self.lists[name]!r} separates them" if name in self.lists else ""
        return (self.reasons.get(name, "") + separator).removeprefix("; ")

    def describe(self, most: int | None = None) -> str:
        """Past `most` columns, only the dropped ones are listed."""
        rows = [[name, role, self._note_on(name)] for name, role in self.roles.items() if name]
        shown = rows[:most] + [row for row in rows[most or len(rows) :] if row[1] == "dropped"]
        lines = aligned([["column", "read as", "why"], *shown])
        if len(rows) > len(shown):
            lines.append(f"and {len(rows) - len(shown):,} more, which `hashweave inspect` lists")
        return "\n".join(lines)

    def describe_classes(self, most: int = 30) -> str:
        if len(self.classes) == 2:
            return f"the probabilities are of class {self.classes[1]!r}, against {self.classes[0]!r}"
        return f"{len(self.classes):,} classes, in this order: {some(self.classes, most)}"
