"""Results as text: predictions, with a line for every row of the input, and tables as CSV."""

import collections
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hashweave.tasks.base import RowTask
from hashweave.terminal import printable

_FORMULA = r"[\s\"]*[-+=@]"  # as a spreadsheet takes the start of a cell


def _as_cell(name: str, is_csv: bool) -> str:
    """A user's name or id as one line that stays text, in a terminal or in a spreadsheet."""
    text = printable(" ".join(name.splitlines()))
    if re.match(_FORMULA, text) and not re.fullmatch(r"-[0-9]+", text):
        text = f"'{text}"
    if re.search(r'[,;"]' if is_csv else f"[,;]{_FORMULA}", text):
        # Where the other mark is the delimiter, quotes do not hold a cell together.
        text = re.sub(f"([,;])(?={_FORMULA})", r"\1'", text)
        text = '"{}"'.format(text.replace('"', '""')) if is_csv else text
    return text


def _likeliest(probabilities: np.ndarray, names: list[list[str]], widths: list[int]) -> list[str]:
    columns = []
    for each, part in zip(names, np.split(probabilities, np.cumsum(widths)[:-1], 1), strict=True):
        likeliest = part[:, 0] > 0.5 if len(each) == 2 else part.argmax(1)
        columns.append([each[best] for best in likeliest.tolist()])
    return ["\t".join(row) + "\n" for row in zip(*columns, strict=True)]


def _numbers(predictions: np.ndarray, digits: int) -> list[str]:
    line = "\t".join([f"%.{digits}g"] * predictions.shape[1]) + "\n"
    return [line % row for row in map(tuple, predictions.tolist())]


def as_lines(
    batches: Iterable[np.ndarray], task: RowTask, gaps: collections.deque[int], *, labels: bool, is_csv: bool
) -> Iterator[str]:
    """`gaps` records the dataset's skipped rows. Each gets `nan`, so that the lines match the input's."""
    names = [[_as_cell(name, is_csv) for name in head.class_names] for head in task.schema.heads]
    gap = "\t".join(["nan"] * (len(names) if labels else task.outputs)) + "\n"
    widths = task.schema.output_counts
    digits = 15 if task.schema.loss else 9  # an amount may be a timestamp
    done = 0
    for batch in batches:
        predictions = batch.reshape(len(batch), task.outputs)
        lines = _likeliest(predictions, names, widths) if labels else _numbers(predictions, digits)
        start = 0
        while gaps and gaps[0] < done + len(lines):
            end = gaps.popleft() - done
            yield "".join([*lines[start:end], gap])
            start = end
        yield "".join(lines[start:])
        done += len(lines)
    yield gap * len(gaps)


def _cells(column: pa.ChunkedArray) -> pa.Array:
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.combine_chunks().cast(pa.string())
    encoded = column.combine_chunks().cast(pa.binary()).dictionary_encode()
    texts = (raw.decode(errors="backslashreplace") for raw in encoded.dictionary.to_pylist())
    return pa.array([_as_cell(text, is_csv=True) for text in texts], pa.string()).take(encoded.indices)


def as_csv(tables: Iterable[pa.Table]) -> Iterator[str]:
    """Yield the first table's header, and the rows of all."""
    for number, table in enumerate(tables):
        lines = pc.binary_join_element_wise(*map(_cells, table.columns), ",").to_pylist()
        yield "\n".join([*[",".join(table.column_names)] * (number == 0), *lines, ""])
