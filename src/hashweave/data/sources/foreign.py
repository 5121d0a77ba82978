"""Names the formats that hashweave does not read, which might otherwise pass for CSV."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from hashweave.data.files import open_bytes, suffix_of
from hashweave.data.names import fold
from hashweave.errors import InputError

FORMATS = "hashweave reads CSV, TSV, Criteo's layout, JSON Lines, libsvm, libffm and Parquet"

_BY_FIRST_BYTES = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"ARROW1|FEA1|\xff\xff\xff\xff": "an Arrow or Feather file. Save it as Parquet",
    rb"PAR1(\x15|$)": "Parquet inside a compressed file. Decompress it",
    rb".{257}ustar[\0 ]": "a tar archive. Unpack it",
    rb"7z\xbc\xaf": "a 7z archive. Unpack it",
    rb"Rar!\x1a": "a RAR archive. Unpack it",
    rb"\x04\x22\x4d\x18": "compressed with LZ4. Decompress it",
    rb"\x89LZO": "compressed with LZO. Decompress it",
    rb"\xff\x06\0\0sNaPpY": "compressed with Snappy. Decompress it",
    rb"Obj\x01": "an Avro file. Save it as Parquet",
    rb"ORC.{0,8}[\0-\x08\x11]": "an ORC file. Save it as Parquet",
    rb"SEQ[\x01-\x06]": "a Hadoop sequence file. Save it as Parquet",
    rb"\x89HDF": "an HDF5 file. Save it as Parquet",
    rb"\x93NUMPY": "a NumPy array. Save it as Parquet",
    rb"\x80[\x02-\x05]": "a Python pickle. Save it as Parquet",
    rb"SQLite format 3\0": "an SQLite database. Export the table as CSV",
    rb".{8}DUCK[\0-\x7f]\0": "a DuckDB database. Export the table as Parquet",
    rb"RD[AX][23]\n|X\n\0\0\0": "a file of R's. Save it as CSV",
    rb"%PDF-": "a PDF document, and no table",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with git lfs pull",
}
_BY_SUFFIX = {
    ".tfrecord": "a TFRecord file",
    ".tfrecords": "a TFRecord file",
    ".snappy": "compressed with Snappy",
}
# A label, an importance and a tag, and then a bar. Without those, a namespace and its features.
_VOWPAL_WABBIT = (
    rb"(shared\s+|[-+]?\.?\d[-\d.,:e]*(\s+[\d.]+){0,2}(\s+[^\s|]*)?|'\S*\s*)\|(?![^\s|]*\|)"
    rb"|\|[^\s|]*\s+[^|]+(\s\||$)"
)
_BY_FIRST_LINE = {
    rb"(?i)@relation\s": "in Weka's ARFF format",
    rb"%%MatrixMarket": "in the Matrix Market format",
    rb"(?i)<(\?xml|!doctype|html)": "XML or HTML",
    rb"__label__": "in fastText's format",
    _VOWPAL_WABBIT: "in Vowpal Wabbit's format",
}


def refuse_binary_formats(path: Path) -> None:
    with open_bytes(path) as file:
        start = file.read(512)
    for pattern, what in _BY_FIRST_BYTES.items():
        if re.match(pattern, start, re.DOTALL):
            raise InputError(f"{path} is {what}")
    if suffix_of(path) in _BY_SUFFIX and b"\0" in start:
        raise InputError(f"{path} is {_BY_SUFFIX[suffix_of(path)]}. {FORMATS}")


def refuse_text_formats(path: Path, head: Sequence[bytes], wanted: Collection[str]) -> None:
    """Unless its first line is a header with one of the `wanted` names."""
    lines = (line.strip() for line in head)
    first = next((line for line in lines if line and not re.match(rb"#|%(?!%Matrix)", line)), b"")
    if not set(map(fold, re.split("[,;|\t]", first.decode(errors="replace")))).isdisjoint(map(fold, wanted)):
        return
    for pattern, what in _BY_FIRST_LINE.items():
        if re.match(pattern, first[:1000]):
            raise InputError(f"{path} is {what}. {FORMATS}")
