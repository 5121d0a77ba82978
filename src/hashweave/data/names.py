"""Column names. People retype them, so case, spaces and the marks between words do not tell them apart."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

CRITEO_NUMERIC = tuple(f"I{number}" for number in range(1, 14))
CRITEO_CATEGORICAL = tuple(f"C{number}" for number in range(1, 27))
KEYS = "features"  # the column of a libsvm file's pairs
WEIGHT = "weight"


@functools.lru_cache(2**16)
def fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).casefold().strip())


def parents_of(name: str) -> list[str]:
    """Return the names of the records that a nested field lies in: a and a.b for a.b.c."""
    return [name[:at] for at, mark in enumerate(name) if mark == "."]


def some(names: Iterable[str], limit: int = 30) -> str:
    """List the first few names, for a message."""
    listed = list(names)
    return ", ".join(repr(name[:60]) for name in listed[:limit]) + (", ..." if len(listed) > limit else "")


def repeated(names: Iterable[str]) -> str:
    """List the names that occur more than once, for a message. It is blank if none does."""
    return some(name for name, count in Counter(names).items() if count > 1)


class NameIndex:
    def __init__(self, names: Iterable[str]) -> None:
        self._by_fold: dict[str, list[str]] = {}
        for name in names:
            self._by_fold.setdefault(fold(name), []).append(name)

    def matches(self, name: str) -> list[str]:
        """Return the very name, or else all that are written nearly so."""
        alike = self._by_fold.get(fold(name), [])
        return [name] if name in alike else alike

    def split(self, value: str) -> list[str]:
        """Return the names in a,b,c. A column's own name may have commas."""
        return [value] if self.matches(value) else [name.strip() for name in value.split(",")]
