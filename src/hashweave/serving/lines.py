"""Predictions as text, with a line for every row of the input."""

import collections
import re
from collections.abc import Iterable, Iterator

import numpy as np

from hashweave.data.schema import Schema
from hashweave.models.linear import output_count
from hashweave.serving.score import Scored, probabilities
from hashweave.terminal import printable

_FORMULA = r"[\s\"]*[-+=@]"  # as a spreadsheet takes the start of a cell


def _as_cell(name: str, is_csv: bool) -> str:
    """A class's name as one line that stays text, in a terminal or in a spreadsheet."""
    text = printable(" ".join(name.splitlines()))
    if re.match(_FORMULA, text) and not re.fullmatch(r"-[0-9]+", text):
        text = f"'{text}"
    if re.search(r'[,;"]' if is_csv else f"[,;]{_FORMULA}", text):
        # Where the other mark is the delimiter, quotes do not hold a cell together.
        text = re.sub(f"([,;])(?={_FORMULA})", r"\1'", text)
        text = '"{}"'.format(text.replace('"', '""')) if is_csv else text
    return text


def _lines(logits: np.ndarray, names: list[str] | None) -> list[str]:
    if names is not None:
        return [
            f"{names[best]}\n" for best in (logits > 0 if logits.ndim == 1 else logits.argmax(1)).tolist()
        ]
    if logits.ndim == 1:
        return [f"{value:.9g}\n" for value in probabilities(logits).tolist()]
    return ["\t".join(f"{value:.9g}" for value in row) + "\n" for row in probabilities(logits).tolist()]


def as_lines(
    batches: Iterable[Scored],
    schema: Schema,
    gaps: collections.deque[int],
    *,
    labels: bool,
    is_csv: bool = False,
) -> Iterator[str]:
    """`gaps` is the reader's record of skipped rows. Each gets `nan`, so that the lines match the input's."""
    gap, done = "\t".join(["nan"] * (1 if labels else output_count(schema))) + "\n", 0
    names = [_as_cell(name, is_csv) for name in schema.class_names] if labels else None
    for batch in batches:
        lines, start = _lines(batch.logits, names), 0
        while gaps and gaps[0] < done + len(lines):
            end = gaps.popleft() - done
            yield "".join([*lines[start:end], gap])
            start = end
        yield "".join(lines[start:])
        done += len(lines)
    yield gap * len(gaps)
