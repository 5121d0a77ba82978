"""What every backend's kernels for a hashed matrix are given.

The matrix is cut into tiles. A tile is a run of the memory, row by row, and a scheme finds it as it finds a
chunk: the number of the tile's row of tiles is the id, and that of its column the chunk's index.
"""

from typing import NamedTuple


class Matrix(NamedTuple):
    scheme: str  # a name in each backend's SCHEMES
    rows: int
    columns: int
    tile_rows: int
    tile_columns: int
    align: int
    signed: bool
    scale: float
    wraps: bool = False  # a tile may start anywhere, and go on at the memory's start. No kernel sees this


class Corner(NamedTuple):
    """Where a panel, a dense block of the matrix, starts. That is always where a tile does."""

    row: int = 0
    column: int = 0


def tile_size(matrix: Matrix) -> int:
    return matrix.tile_rows * matrix.tile_columns


def tile_slots(matrix: Matrix, numel: int) -> int:
    """Return the number of starts at which a whole tile fits."""
    return (numel - tile_size(matrix)) // matrix.align + 1


def outputs_and_depth(matrix: Matrix, flipped: bool) -> tuple[int, int]:
    """The widths of the result and of the inputs: of `inputs @ W` if flipped, else of `inputs @ W.T`."""
    return (matrix.columns, matrix.rows) if flipped else (matrix.rows, matrix.columns)
