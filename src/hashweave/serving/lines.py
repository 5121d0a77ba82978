"""Predictions as text, with a line for every row of the input."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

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


def _lines(probabilities: np.ndarray, names: list[str] | None) -> list[str]:
    if names is not None:
        likeliest = probabilities > 0.5 if probabilities.ndim == 1 else probabilities.argmax(1)
        return [f"{names[best]}\n" for best in likeliest.tolist()]
    if probabilities.ndim == 1:
        return [f"{value:.9g}\n" for value in probabilities.tolist()]
    return ["\t".join(f"{value:.9g}" for value in row) + "\n" for row in probabilities.tolist()]


def as_lines(
    batches: Iterable[np.ndarray],
    classes: Sequence[str],
    gaps: collections.deque[int],
    *,
    labels: bool,
    is_csv: bool,
) -> Iterator[str]:
    """`gaps` records the dataset's skipped rows. Each gets `nan`, so that the lines match the input's."""
    gap = "\t".join(["nan"] * (1 if labels or len(classes) == 2 else len(classes))) + "\n"
    names = [_as_cell(name, is_csv) for name in classes] if labels else None
    done = 0
    for batch in batches:
        lines = _lines(batch, names)
        start = 0
        while gaps and gaps[0] < done + len(lines):
            end = gaps.popleft() - done
            yield "".join([*lines[start:end], gap])
            start = end
        yield "".join(lines[start:])
        done += len(lines)
    yield gap * len(gaps)
