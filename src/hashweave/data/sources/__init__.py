"""A reader for each format. A file's content tells which it is."""

from hashweave.data.sources.delimited import DelimitedTable
from hashweave.data.sources.json_lines import JsonLinesTable
from hashweave.data.sources.libsvm import LibsvmTable
from hashweave.data.sources.lines import InputFile
from hashweave.data.sources.parquet import ParquetTable
from hashweave.data.sources.table import Table


def open_table(file: InputFile) -> Table:
    """Open a file with the first reader that recognizes it, or else as delimited text."""
    # Binary formats come first, since a look at `file.head` refuses all that is no text.
    readers = (ParquetTable, JsonLinesTable, LibsvmTable)
    return next((reader for reader in readers if reader.recognizes(file)), DelimitedTable)(file)
