"""Finds the column of candidates whose ids a sequence holds."""

import itertools
import logging
import re

import numpy as np

from hashweave.data.dataset import Dataset
from hashweave.data.names import NameIndex, some
from hashweave.data.sources.table import all_columns, chunks_of
from hashweave.data.values.ids import BLANK_ID, canonical_ids, id_texts
from hashweave.data.values.lists import read_lists
from hashweave.errors import InputError, setting

logger = logging.getLogger(__name__)

DEFAULT_LENGTH = 50
_CHUNKS = 2
_MIN_OVERLAP = 0.05
_CLEAR_LEAD = 1.5


def _overlap(values: np.ndarray, items: np.ndarray) -> float:
    """Return the share of the values that are items, times the share of the items that are values."""
    values = values[values != BLANK_ID]
    return float(np.isin(values, items).mean() * np.isin(items, values).mean()) if len(values) else 0


def _stems(name: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[^\W\d_]+", name.casefold())} - {"id", "user"}


def _overlaps(dataset: Dataset, name: str, separator: str, columns: list[str]) -> dict[str, float]:
    """Return each column's with the sequence, in the first rows. There are none if those have no items."""
    chunks = list(itertools.islice(chunks_of(dataset.tables, [name, *columns]), _CHUNKS))
    lists = (read_lists(chunk.columns[name], separator).texts for chunk in chunks)
    items = np.concatenate([np.empty(0, np.int64), *map(canonical_ids, lists)])
    if not len(items):
        return {}
    ids = {
        column: [canonical_ids(id_texts(chunk.columns[column])[0]) for chunk in chunks] for column in columns
    }
    return {column: _overlap(np.concatenate(ids[column]), items) for column in columns}


def _guess(name: str, separator: str, overlaps: dict[str, float]) -> str:
    bar = max([_MIN_OVERLAP, *(overlap / _CLEAR_LEAD for overlap in overlaps.values())])
    likely = [column for column, overlap in overlaps.items() if overlap >= bar]
    # Users and items that are both numbered from 1 look alike.
    named = [column for column in likely if _stems(column) & _stems(name)]
    if len(likely) == 1 or len(named) == 1:
        return (named or likely)[0]
    unlike = f"are not plainly those of any other column, if {separator!r} separates them"
    found = f"could be those of {some(likely)}" if likely else unlike
    hint = f"Name the column of the item that is to be scored with {setting('candidate')}"
    raise InputError(f"the items of {name!r} {found}. {hint}")


def find_sequences(dataset: Dataset, separators: dict[str, str], columns: list[str]) -> dict[str, dict]:
    """Return the schema's `sequences`, whose candidates are among `columns`."""
    config = dataset.config
    if not separators and (config.candidate or config.sequence_length):
        raise InputError(
            f"{setting('candidate')} and {setting('sequence_length')} need a {setting('sequence')}"
        )
    if len(config.candidate) not in (0, len(separators)):
        raise InputError(
            f"{setting('candidate')} must be given once for each {setting('sequence')}, in order"
        )
    index = NameIndex(all_columns(dataset.tables))
    sequences = {}
    for (name, separator), given in itertools.zip_longest(separators.items(), config.candidate):
        overlaps = _overlaps(dataset, name, separator, columns)
        candidates = [_guess(name, separator, overlaps)] if given is None else index.matches(given)
        if len(candidates) != 1 or candidates[0] not in columns:
            raise InputError(f"{setting('candidate', given)} must be one of the columns {some(columns)}")
        if overlaps.get(candidates[0]) == 0:
            doubt = f"in the first rows, no item of {name!r} is among those of {candidates[0]!r}"
            logger.warning(f"{doubt}. Does {separator!r} separate them?")
        length = config.sequence_length or DEFAULT_LENGTH
        sequences[name] = {"separator": separator, "candidate": candidates[0], "length": length}
    return sequences
