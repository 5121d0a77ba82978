"""A synthetic click log in Criteo's layout, with a planted signal whose best possible AUC is known."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from hashweave.data.cardinalities import KAGGLE
from hashweave.data.names import CRITEO_NUMERIC

_EXPONENT = 1.05  # of the power law that ranks follow
_ROWS_PER_WRITE = 50_000
_BASE_LOGIT = -1.6
_ID_STD = 0.3
_NUMBER_STD = 0.15
_PAIR_STD = 0.5
_PAIRS = ((5, 13), (16, 21))  # columns whose ids also act together


def _scramble(ranks: np.ndarray, salt: int) -> np.ndarray:
    """Return distinct 32-bit words for distinct ranks."""
    word = ranks.astype(np.uint32) + np.uint32(salt * 0x9E3779B9 % 2**32)
    for _ in range(3):
        word = (word ^ (word >> 15)) * np.uint32(0x2C1B3C6D)
    return word


def _trait(ranks: np.ndarray, salt: int) -> np.ndarray:
    """Return a fixed number for each rank, with mean 0 and standard deviation 1."""
    return (_scramble(ranks, salt) / 2**32 - 0.5) * 12**0.5


def _draw_ranks(generator: np.random.Generator, size: int, count: int) -> np.ndarray:
    tail = (size + 1) ** (1 - _EXPONENT)
    ranks = (1 - generator.random(count) * (1 - tail)) ** (1 / (1 - _EXPONENT))
    return np.minimum(ranks.astype(np.int64), size)


def _as_hex(words: np.ndarray) -> pa.Array:
    return pa.array(np.frombuffer(words.astype(">u4").data.hex().encode(), "S8")).cast(pa.string())


def _draw_rows(generator: np.random.Generator, count: int) -> tuple[list[pa.Array], np.ndarray]:
    logits = np.full(count, _BASE_LOGIT)
    columns = []
    for index in range(len(CRITEO_NUMERIC)):
        values = np.exp(generator.normal(2, 1.2, count)).astype(np.int64)
        missing = generator.random(count) < 0.2
        logits += np.where(missing, 0, (np.log1p(values) - 2) * _NUMBER_STD * (-1) ** index)
        columns.append(pa.array(values, mask=missing))
    ranks = [_draw_ranks(generator, size, count) for size in KAGGLE]
    for index, column in enumerate(ranks):
        logits += _ID_STD * _trait(column, 100 + index)
        columns.append(_as_hex(_scramble(column, index)))
    for left, right in _PAIRS:
        logits += _PAIR_STD * _trait(ranks[left], 200 + left) * _trait(ranks[right], 200 + right)
    return columns, logits


def write_click_log(path: Path, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Write the log, and return each row's true logit and its label. Every seed has the same signal."""
    generator = np.random.default_rng(seed)
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    logits = np.empty(count, np.float32)
    labels = np.empty(count, np.int8)
    with path.open("wb") as file:
        for start in range(0, count, _ROWS_PER_WRITE):
            part = slice(start, min(start + _ROWS_PER_WRITE, count))
            columns, logits[part] = _draw_rows(generator, part.stop - start)
            labels[part] = generator.logistic(size=part.stop - start) < logits[part]
            table = pa.table([labels[part], *columns], names=[""] * (1 + len(columns)))
            pyarrow.csv.write_csv(table, file, options)
    return logits, labels
